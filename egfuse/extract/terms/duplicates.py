"""Finds duplicated computation: a view or a gather moved through an op may leave two terms for the same elements.

A value has the same bits at each of its uses. So where the two would round differently, the view must stay outside.
"""

from collections import defaultdict
from collections.abc import Mapping

from egfuse.extract.terms.precision import Precision
from egfuse.ir.graph import Numerics
from egfuse.ir.terms import (
    Cast,
    Component,
    Contract,
    Gather,
    Pointwise,
    Reduce,
    Scan,
    Scatter,
    ShortSort,
    Term,
    View,
    walk,
)
from egfuse.rules.egraph import EGraph

Nodes = set[tuple[int, int]]  # each a class, and a position in it
_Computes = Pointwise | Cast | Reduce | Scan | Scatter | ShortSort | Contract | Component


class Duplicates:
    def __init__(self, egraph: EGraph, numerics: Numerics) -> None:
        self._egraph, self._numerics = egraph, numerics
        links: defaultdict[int, list[int]] = defaultdict(list)
        for number, eclass in enumerate(egraph.classes):
            for node in eclass.nodes:
                if isinstance(node.head, View | Gather) and eclass.type.dtypes[0].is_float:
                    links[number].append(node.operands[0])
                    links[node.operands[0]].append(number)
        self._families: list[list[int]] = []  # of classes that are views or gathers of each other
        while links:
            family, pending = [], [next(reversed(links))]
            while pending:
                if (number := pending.pop()) in links:
                    family.append(number)
                    pending += links.pop(number)
            self._families.append(family)

    def unlike(self, terms: Mapping[int, Term]) -> Nodes:
        """The nodes that compute, in each family whose chosen `terms` would not all round alike."""
        computed = {number: term for number, term in terms.items() if isinstance(term.head, _Computes)}
        if not (families := [family for family in self._families if sum(n in computed for n in family) > 1]):
            return set()
        roots = [terms[root] for root in self._egraph.roots]
        precision = Precision(walk(roots), roots, self._numerics)
        return {
            (number, position)
            for family in families
            if len({precision.rounding(computed[number]) for number in family if number in computed}) > 1
            for number in family
            for position, node in enumerate(self._egraph.classes[number].nodes)
            if isinstance(node.head, _Computes)
        }
