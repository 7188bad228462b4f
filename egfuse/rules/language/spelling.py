"""One way in which a graph spells the left side of an equation.

`sum(-x)` is two nodes if `x` is float32, and four if it is bfloat16, which is summed between two casts. A spelling has
the ops of one such term, which the array functions themselves made, and none of its extents, axes or maps. So its query
finds candidates. One is a match if running the left side on the tensors found there gives exactly that term.

>>> from egfuse.graph import functions as eg
>>> from egfuse.ir.dtypes import bfloat16
>>> x = AnyTensor("x")
>>> bindings = {AS_WRITTEN: True, x: Term(Input(0, (8,), bfloat16))}
>>> [slot.constructor for slot in Spelling(Equation(eg.sum(-x), -eg.sum(x)), bindings).slots[1:]]
['Pointwise1', 'Pointwise1', 'Reduce1', 'Pointwise1']
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, permutations, product
from typing import Any

import numpy as np

from egfuse.ir.terms import Full, Head, Input, Pointwise, Reduce, Term, walk
from egfuse.rules.language.attributes import Axes, Axis, Bindings, ElementType, NoMatch, Variable
from egfuse.rules.language.equation import MISSES, OTHER_TERM, Equation, Miss, bare_variables
from egfuse.rules.language.patterns import AS_WRITTEN, HeadPattern, Node, TensorPattern
from egfuse.rules.language.variables import AnyTensor, Argument, Constant

_MOST_PERMUTED = 6  # axes


def candidates(variable: Variable, terms: Sequence[Term]) -> list[Any]:
    """The values that an axis, a dtype or an extent may have had, if array functions were given it and made `terms`."""
    rank = max((len(term.shape) for term in terms), default=0)
    match variable:
        case Axis():
            return list(range(rank))
        case Axes():
            subsets = [axes for size in range(rank) for axes in combinations(range(rank), size + 1)]
            orders = [axes for size in range(min(rank, _MOST_PERMUTED)) for axes in permutations(range(size + 1))]
            return list(dict.fromkeys([*subsets, *orders]))
        case ElementType():
            return list(dict.fromkeys(term.dtype for term in terms))
    extents = list(dict.fromkeys(extent for term in terms for extent in term.shape))
    differences = (abs(a - b) for a, b in combinations([e for e in extents if isinstance(e, int)], 2))
    return list(dict.fromkeys([*extents, *differences]))


class Spelling(Equation):
    def __init__(self, source: Equation, bindings: Bindings, is_incidental: bool = False) -> None:
        """`bindings` give each variable of `source` a value, and each `Constant` one that no other constant has.

        Raises `NoMatch` if a match could not tell what some variable is.
        """
        vars(self).update(vars(source))
        self.source, self.is_incidental, self.slots, self._places = source, is_incidental, [], {}
        sides = [side.build(bindings) for side in source.sides]
        self._given = {
            term: pattern
            for pattern, term in bindings.items()
            if isinstance(pattern, AnyTensor | Argument) or (isinstance(pattern, Node) and pattern.call is None)
        }
        self._constants = {term.head.value: c for c, term in bindings.items() if isinstance(c, Constant)}
        self._patterns: dict[Term, TensorPattern] = {}
        for term in walk(sides):
            if isinstance(term.head, Input) or not self._patterns.keys().isdisjoint(term.operands):
                self._patterns[term] = self._pattern(term)
        self.roots = [self._place(self._pattern(term)) for term in sides]
        asked = {f: f.tensor if f.tensor.scalar else self._patterns.get(bindings[f.tensor]) for f in source.facts}
        known = bare_variables(self.slots)
        self.unknowns = [v for v in source.variables if v not in known and v not in source.defined]
        if not self.slots[self.roots[0]].operands or not all(pattern in self._places for pattern in asked.values()):
            raise NoMatch
        if not all(isinstance(variable, Equation.SOLVABLE) for variable in self.unknowns):
            raise NoMatch
        self.facts = {fact: self._places[pattern] for fact, pattern in asked.items() if pattern is not None}
        self.query = self._query()
        terms = dict(zip(self.roots, sides, strict=True))
        for place in reversed(range(len(self.slots))):
            terms.update(zip(self.slots[place].operands, terms[place].operands, strict=True))
        self.heads = [terms[place].head for place in range(len(self.slots))]  # of the term that it was made from

    def _pattern(self, term: Term) -> TensorPattern:
        """A term that no tensor variable reaches gets a new pattern at each use: it may be shared by chance."""
        given = self._given.get(term)
        if term in self._patterns or isinstance(given, Variable):
            return given if isinstance(given, AnyTensor | Argument) else self._patterns[term]
        if isinstance(term.head, Full) and term.head.value in self._constants:
            return self._constants[term.head.value]
        match term.head:
            case _ if isinstance(given, Node):
                head = given.head
            case Pointwise(op=name) | Reduce(monoid=name):
                head = HeadPattern(type(term.head), name)
            case _:
                head = HeadPattern(type(term.head))
        return Node(head, *map(self._pattern, term.operands))

    @np.errstate(all="ignore")
    def attempt(self, heads: Sequence[Head], facts: Sequence[bool]) -> tuple[list[Term], Term] | Miss:
        misses = [OTHER_TERM]
        try:
            matched, found = {**self._bind(heads, facts), AS_WRITTEN: True}, self._terms(heads)
        except MISSES:
            return OTHER_TERM
        for values in product(*(candidates(variable, found) for variable in self.unknowns)):
            bindings: Bindings = {**matched, **dict(zip(self.unknowns, values, strict=True))}
            if self.define(bindings) and self._builds(bindings, found):
                outcome = self.unmet(bindings) or self.conclude(bindings, found[self.roots[0]])
                if isinstance(outcome, Miss):
                    misses.append(outcome)
                elif outcome.shape == found[self.roots[0]].shape:
                    return found, outcome
                else:
                    misses.append(Miss(len(self.conditions) + 2, f"the right side has the shape {list(outcome.shape)}"))
        return max(misses)
