"""What the numerics mode lets a kernel do with each term.

This is decided once for the whole graph, so a term that several kernels compute has the same bits in each.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, TypeAlias

from egfuse.ir.discontinuities import before_discontinuities, exact_quotients, is_discontinuous, sees_last_bits
from egfuse.ir.graph import Numerics
from egfuse.ir.monoids import MONOIDS
from egfuse.ir.ops import OPS
from egfuse.ir.scans import SCANS
from egfuse.ir.terms import Contract, Input, Pointwise, Reduce, Scan, Scatter, Term, walk

Accuracy: TypeAlias = Literal["exact", "single", "narrow"]

_ADDITIONS = Pointwise("add"), Pointwise("subtract")
_PRODUCTS = Pointwise("multiply"), Pointwise("square"), Pointwise("pow")


class Precision:
    def __init__(self, terms: Sequence[Term], roots: Sequence[Term], numerics: Numerics) -> None:
        """`terms` are all those under `roots`, operands first."""
        self._strict = numerics == "strict"
        self._uses = Counter([*roots, *(operand for term in terms for operand in term.operands)])
        self._last_user = {operand: term for term in terms for operand in term.operands}
        self._seen_whole = {root for root in roots if not root.dtype.is_narrow}
        for term in reversed(terms):
            if term in self._seen_whole or sees_last_bits(term):
                self._seen_whole.update(operand for operand in term.operands if not operand.dtype.is_narrow)
        self._exact = exact_quotients(terms, roots)
        self._always_rounded = before_discontinuities(terms)
        self._sums_of_products: set[Term] = set()
        self._round_products_alike(terms)

    def _round_products_alike(self, terms: Sequence[Term]) -> None:
        """`a * b - c * d` is 0 for equal products only if both are rounded, or neither is.

        An argument may be a product that was computed earlier, so `a * b - p` counts too. `a * b + p` does not.
        """
        arguments: set[Term] = set()  # and their copies
        products: set[Term] = set()  # and their copies
        rounded: set[Term] = set()  # those of them that have a rounding on the way, which cannot be skipped
        for term in terms:
            inner = [operand for operand in term.operands if operand in products]
            has_rounding = any(o in rounded or not self.may_skip_rounding(term, o) for o in inner)
            has_argument = not arguments.isdisjoint(term.operands)
            if term.type.dtypes[0].is_float and (
                isinstance(term.head, Input) or (has_argument and _copies_elements(term))
            ):
                arguments.add(term)
            if term.head in _PRODUCTS or (inner and _copies_elements(term)):
                products.add(term)
                if has_rounding:
                    rounded.add(term)
            elif term.head in _ADDITIONS and inner and (len(inner) == 2 or (has_argument and _subtracts(term))):
                self._sums_of_products.add(term)
                if has_rounding or has_argument:
                    rounded.update(inner)
        uneven = [o for term in self._sums_of_products for o in term.operands if not rounded.isdisjoint(term.operands)]
        self._always_rounded |= products.intersection(walk(uneven, stop=lambda term: term not in products))

    def accuracy(self, term: Term) -> Accuracy:
        return "exact" if self._strict or term in self._exact else "single" if term in self._seen_whole else "narrow"

    def facts(self, term: Term) -> tuple[Accuracy, bool, bool]:
        """All that the other methods know of `term`."""
        return self.accuracy(term), self._may_stay_unrounded(term), self.adds_two_products(term)

    def rounding(self, term: Term) -> tuple[object, ...]:
        """Terms that agree in this give their users the same bits for the same operands."""
        if isinstance(term.head, Reduce | Scan | Scatter | Contract):
            return (term,)  # each may get a schedule of its own, and so another order
        if not isinstance(term.head, Pointwise):
            return (term.head,)
        op = OPS[term.head.op]
        accuracy = self.accuracy(term) if op.has_shortcut or op.is_transcendental else None
        return term.head, accuracy, *map(self._is_unrounded, (term, *term.operands))

    def adds_two_products(self, term: Term) -> bool:
        """Then it takes both operands unrounded or neither, and is never contracted."""
        return term in self._sums_of_products

    def may_skip_rounding(self, user: Term, operand: Term) -> bool:
        """Whether `user` may take `operand` unrounded: a product for a fused multiply-add, or a 16-bit result."""
        match user.head, operand.head:
            case Pointwise(op), Pointwise():
                return OPS[op].smooth and self._may_stay_unrounded(operand) and operand.dtype.itemsize > 1
        return False

    def _may_stay_unrounded(self, term: Term) -> bool:
        return not self._strict and self._uses[term] == 1 and term not in self._always_rounded

    def _is_unrounded(self, term: Term) -> bool:
        if (user := self._last_user.get(term)) is None or not self.may_skip_rounding(user, term):
            return False
        is_contracted = term.head == Pointwise("multiply") and user.head in _ADDITIONS
        return term.dtype.is_narrow or (is_contracted and not self.adds_two_products(user))


def _subtracts(term: Term) -> bool:
    return term.head == Pointwise("subtract") or any(operand.head == Pointwise("negative") for operand in term.operands)


def _copies_elements(term: Term) -> bool:
    """Whether each of its elements is one of an operand's, but for its sign or its dtype."""
    match term.head:
        case Pointwise(op):
            return not OPS[op].ulps and not is_discontinuous(term)
        case Scan(monoid=monoid):
            return SCANS[monoid].selects
        case Reduce(monoid):
            return MONOIDS[monoid].stages[0].op in ("maximum", "minimum")
        case Contract():
            return False
    return term.type.dtypes[0].is_float
