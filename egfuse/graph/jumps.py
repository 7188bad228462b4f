"""Where a small error in a float becomes a large one: in `floor`, a comparison, a cast to an integer and the like."""

from collections.abc import Iterable

from egfuse.graph.ops import OPS
from egfuse.graph.terms import Cast, Gather, Pointwise, Reduce, Select, Term, View, walk


def passes_errors_on(term: Term) -> bool:
    """Whether a small error in a float operand stays a small error."""
    match term.head:
        case Pointwise(op):
            return OPS[op].smooth or op == "where"
        case Cast(dtype):
            return dtype.is_float
        case Reduce() | Gather():
            return all(dtype.is_float for dtype in term.type.dtypes)
    return True


def has_shortcut(term: Term) -> bool:
    return isinstance(term.head, Pointwise) and OPS[term.head.op].has_shortcut


def before_jumps(terms: Iterable[Term]) -> set[Term]:
    """The quotients and roots that go straight into a jump among `terms`.

    One of those is often a whole number, and one ulp less would cross the jump. So no mode approximates them.
    """
    operands = (operand for term in terms if not passes_errors_on(term) for operand in term.operands)
    near = walk(operands, lambda term: not isinstance(term.head, View | Select | Gather | Cast))
    return set(filter(has_shortcut, near))
