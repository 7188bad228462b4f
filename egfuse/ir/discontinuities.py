"""Finds the floats whose last bit matters, because they reach `floor`, a comparison, a cast to an integer or the like.

`41 / 41` is 1, but `41 * (1 / 41)` is 0.99999994, whose floor is 0. So in `floor(clip(x / 41 - 1, 0, 9))` the division
must be a true one, and the subtraction must round as it was written. The path back from a discontinuity ends at a sum
or a transcendental function, whose own last bits are unspecified.
"""

import math
from collections.abc import Iterable, Sequence

from egfuse.ir.monoids import MONOIDS
from egfuse.ir.ops import OPS
from egfuse.ir.scans import SCANS
from egfuse.ir.terms import (
    Cast,
    Component,
    Contract,
    Full,
    Gather,
    Input,
    Pointwise,
    Reduce,
    Scan,
    Scatter,
    Term,
    View,
    walk,
)


def is_discontinuous(term: Term) -> bool:
    """Whether a small error in a float operand may become a large one."""
    match term.head:
        case Pointwise(op):
            return not OPS[op].smooth and op != "where"
        case Cast() | Reduce() | Gather() | Component():  # a `Component` may be the positions that a sort finds
            return not all(dtype.is_float for dtype in term.type.dtypes)
    return False


def sees_last_bits(term: Term) -> bool:
    return is_discontinuous(term) and not _tests_for_nan_or_infinity(term)


def before_discontinuities(terms: Sequence[Term]) -> set[Term]:
    """The floats among `terms` that must be computed as they are written."""
    return _paths_to(operand for term in filter(sees_last_bits, terms) for operand in term.operands)


def gathered_before_discontinuities(terms: Sequence[Term]) -> set[Term]:
    """The terms whose path to a discontinuity runs through a gather."""
    return _paths_to(term for term in before_discontinuities(terms) if isinstance(term.head, Gather))


def exact_quotients(terms: Sequence[Term], roots: Sequence[Term]) -> set[Term]:
    """The quotients and roots that no mode approximates. `terms` are all those under `roots`, operands first.

    The caller may take the floor of an output. So besides those before a discontinuity, these are the ones that reach
    an output of 32 bits or more, unless a sum or a transcendental function has made their operands inexact already.
    """
    inexact: set[Term] = set()
    for term in terms:
        if term.dtype.is_float and (not _is_reproducible(term) or not inexact.isdisjoint(term.operands)):
            inexact.add(term)
    wide = [root for root in roots if not root.dtype.is_narrow]
    # An output that is one such op of an input is bound by memory, so the exact op costs nothing.
    free = {root for root in wide if root.operands and isinstance(root.operands[-1].head, Input)}
    found = before_discontinuities(terms) | (_paths_to(wide) - inexact) | free
    # `x / 3 - max(x) / 3` is 0 at the maximum only if both are exact, or neither is.
    for term in terms:
        if term.head in (Pointwise("subtract"), Pointwise("add")):
            sides = [_source(operand) for operand in term.operands]
            if all(side.head == Pointwise("divide") for side in sides) and not found.isdisjoint(sides):
                found.update(sides)
    return {term for term in found if isinstance(term.head, Pointwise) and OPS[term.head.op].has_shortcut}


def _source(term: Term) -> Term:
    while isinstance(term.head, View | Cast) or term.head == Pointwise("negative"):
        term = term.operands[0]
    return term


def _paths_to(ends: Iterable[Term]) -> set[Term]:
    found = walk(ends, stop=lambda term: not (term.dtype.is_float and _is_reproducible(term)))
    return {term for term in found if term.dtype.is_float}


def _is_reproducible(term: Term) -> bool:
    """Whether its operands' bits decide its own, on any target and in any order of evaluation."""
    match term.head:
        case Pointwise(op):
            return not OPS[op].is_transcendental or OPS[op].has_shortcut
        case Scan(monoid=monoid):
            return SCANS[monoid].selects
        case Reduce(monoid):
            return _is_extreme(monoid, 0)
        case Component(position) if isinstance(head := term.operands[0].head, Reduce):
            return _is_extreme(head.monoid, position)
        case Scatter(op=combine):
            return combine not in ("add", "multiply")
        case Contract():
            return False
    return True


def _is_extreme(monoid: str, position: int) -> bool:
    return MONOIDS[monoid].stages[position].op in ("maximum", "minimum")


def _tests_for_nan_or_infinity(term: Term) -> bool:
    """No approximation changes the answer to such a test, short of an overflow."""
    if not isinstance(term.head, Pointwise) or not (op := OPS[term.head.op]).predicate:
        return False
    constants = [operand.head.value for operand in term.operands if isinstance(operand.head, Full)]
    return not op.sees_sign if op.arity == 1 else any(map(math.isinf, constants))
