"""What the numerics mode lets a kernel do with each term.

This is decided once for the whole graph, so a term that several kernels compute has the same bits in each.
"""

from collections import Counter
from collections.abc import Sequence

from egfuse.extract.body import Accuracy
from egfuse.graph.ops import OPS
from egfuse.graph.signature import Numerics
from egfuse.graph.terms import Cast, Gather, Input, Pointwise, Reduce, Select, Term, View, walk


class Precision:
    def __init__(self, terms: Sequence[Term], roots: Sequence[Term], numerics: Numerics) -> None:
        """`terms` are all those under `roots`, operands first."""
        self._strict = numerics == "strict"
        self._uses = Counter([*roots, *(operand for term in terms for operand in term.operands)])
        self._seen_whole = {root for root in roots if not root.dtype.is_narrow}
        for term in reversed(terms):
            if term in self._seen_whole or not _passes_errors_on(term):
                self._seen_whole.update(operand for operand in term.operands if not operand.dtype.is_narrow)
        # A quotient or a root is often a whole number, and one ulp less would cross a jump such as `floor`.
        jumps = (operand for term in terms if not _passes_errors_on(term) for operand in term.operands)
        near = walk(jumps, lambda term: not isinstance(term.head, View | Select | Gather | Cast))
        self._exact = {term for term in near if _is_rounded_once(term)}
        # An output that is one such op of whole tensors waits for memory in any case.
        self._exact |= {
            root
            for root in roots
            if _is_rounded_once(root) and not root.dtype.is_narrow and isinstance(root.operands[-1].head, Input)
        }

    def accuracy(self, term: Term) -> Accuracy:
        return "exact" if self._strict or term in self._exact else "single" if term in self._seen_whole else "narrow"

    def facts(self, term: Term) -> tuple[Accuracy, bool]:
        """All that the other methods know of `term`."""
        return self.accuracy(term), self._uses[term] == 1

    def may_skip_rounding(self, user: Term, operand: Term) -> bool:
        """Whether `user` may take `operand` unrounded: a product for a fused multiply-add, or a 16-bit result."""
        match user.head, operand.head:
            case Pointwise(op), Pointwise():
                return not self._strict and OPS[op].smooth and self._uses[operand] == 1 and operand.dtype.itemsize > 1
        return False


def _is_rounded_once(term: Term) -> bool:
    return isinstance(term.head, Pointwise) and OPS[term.head.op].has_shortcut


def _passes_errors_on(term: Term) -> bool:
    """Whether a small error in a float operand stays a small error."""
    match term.head:
        case Pointwise(op):
            return OPS[op].smooth or op == "where"
        case Cast(dtype):
            return dtype.is_float
        case Reduce() | Gather():
            return all(dtype.is_float for dtype in term.type.dtypes)
    return True
