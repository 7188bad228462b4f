"""Where a pointwise expression that is too large for one kernel is cut.

A kernel issues all its loads before it computes, so each takes registers. And compilers take more than twice as long
over a kernel of twice the length. So in a sum of 100 inputs, the sum of the first 64 is stored. Of the pieces of a
concat only one is loaded at a time, so those are limited by the room for a kernel's parameters.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from egfuse.ir.terms import Contract, Gather, Input, Reduce, Scan, Select, ShortSort, Term, View

BRANCHED = 4  # times as many reads may lie in the pieces of concats


@dataclass(frozen=True)
class Limits:
    reads: int = 64
    depth: int = 1024  # ops, one after another

    def tighter(self) -> "Limits | None":
        """The depth falls further than the reads, since a read counts once even if views repeat it."""
        return Limits(max(4, self.reads // 2), max(2, self.depth // 3)) if self.depth > 2 else None


def cuts(terms: Sequence[Term], stored: Collection[Term], limits: Limits) -> set[Term]:
    """The terms to store, so that no other has more under it than `limits`. `terms` come operands first."""
    found: set[Term] = set()
    reads: dict[Term, frozenset[Hashable]] = {}
    depths: dict[Term, int] = {}
    at_once: dict[Term, int] = {}  # of its reads

    def is_loaded(term: Term) -> bool:
        return isinstance(term.head, Input | Reduce | Scan | ShortSort | Contract) or term in stored or term in found

    def measure(term: Term) -> None:
        moves = isinstance(term.head, View | Select | Gather)  # so each reads its operand at other places
        own = (((term, side) if moves else x) for side, x in enumerate(term.operands) if is_loaded(x))
        inlined = [operand for operand in term.operands if not is_loaded(operand)]
        reads[term] = frozenset(own).union(*(reads[operand] for operand in inlined))
        each = [1 if is_loaded(x) else at_once[x] for x in term.operands]
        is_concat = isinstance(term.head, Select) and all(x.shape for x in term.operands)
        at_once[term] = min(len(reads[term]), max(each) if is_concat else sum(each))
        depths[term] = 1 + max((depths[operand] for operand in inlined), default=0)

    def is_wide(term: Term) -> bool:
        return at_once[term] > limits.reads or len(reads[term]) > BRANCHED * limits.reads

    for term in terms:
        if 0 in term.shape:  # nothing under it is computed
            reads[term], depths[term], at_once[term] = frozenset(), 0, 0
            continue
        measure(term)
        while is_wide(term) or depths[term] > limits.depth:
            inlined = [operand for operand in term.operands if not is_loaded(operand)]
            found.add(max(inlined, key=lambda operand: len(reads[operand]) if is_wide(term) else depths[operand]))
            measure(term)
    return found
