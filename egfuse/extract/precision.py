"""What the numerics mode lets a kernel do with each term.

This is decided once for the whole graph, so a term that several kernels compute has the same bits in each.
"""

from collections import Counter
from collections.abc import Sequence

from egfuse.extract.body import Accuracy
from egfuse.graph.jumps import before_jumps, has_shortcut, passes_errors_on
from egfuse.graph.ops import OPS
from egfuse.graph.signature import Numerics
from egfuse.graph.terms import Input, Pointwise, Term

_ADDITIONS = Pointwise("add"), Pointwise("subtract")


class Precision:
    def __init__(self, terms: Sequence[Term], roots: Sequence[Term], numerics: Numerics) -> None:
        """`terms` are all those under `roots`, operands first."""
        self._strict = numerics == "strict"
        self._uses = Counter([*roots, *(operand for term in terms for operand in term.operands)])
        self._last_user = {operand: term for term in terms for operand in term.operands}
        self._seen_whole = {root for root in roots if not root.dtype.is_narrow}
        for term in reversed(terms):
            if term in self._seen_whole or not passes_errors_on(term):
                self._seen_whole.update(operand for operand in term.operands if not operand.dtype.is_narrow)
        self._exact = before_jumps(terms)
        # An output that is one such op of whole tensors waits for memory in any case.
        self._exact |= {
            root
            for root in roots
            if has_shortcut(root) and not root.dtype.is_narrow and isinstance(root.operands[-1].head, Input)
        }

    def accuracy(self, term: Term) -> Accuracy:
        return "exact" if self._strict or term in self._exact else "single" if term in self._seen_whole else "narrow"

    def facts(self, term: Term) -> tuple[Accuracy, bool]:
        """All that the other methods know of `term`."""
        return self.accuracy(term), self._uses[term] == 1

    def rounding(self, term: Term) -> tuple[object, ...]:
        """Terms that agree in this give their users the same bits for the same operands."""
        if not isinstance(term.head, Pointwise):
            return (term.head,)
        op = OPS[term.head.op]
        accuracy = self.accuracy(term) if op.has_shortcut or op.is_transcendental else None
        return term.head, accuracy, *map(self._is_unrounded, (term, *term.operands))

    def _is_unrounded(self, term: Term) -> bool:
        if (user := self._last_user.get(term)) is None or not self.may_skip_rounding(user, term):
            return False
        return term.dtype.is_narrow or (term.head == Pointwise("multiply") and user.head in _ADDITIONS)

    def may_skip_rounding(self, user: Term, operand: Term) -> bool:
        """Whether `user` may take `operand` unrounded: a product for a fused multiply-add, or a 16-bit result."""
        match user.head, operand.head:
            case Pointwise(op), Pointwise():
                return not self._strict and OPS[op].smooth and self._uses[operand] == 1 and operand.dtype.itemsize > 1
        return False
