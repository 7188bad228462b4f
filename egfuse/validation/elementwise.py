"""The bounds of casts and of elementwise ops."""

import itertools
from collections.abc import Sequence

import numpy as np

from egfuse.ir.dtypes import DType, bool_, convert, float64
from egfuse.ir.ops import Op
from egfuse.ir.reference import Array
from egfuse.ir.rounding import epsilon
from egfuse.ir.terms import Term
from egfuse.validation.intervals import EITHER_ZERO, Bounded, anything, distance, either_zero, exact, rounded

_ULPS = 6  # of the computed type, for one op
_NARROW_ULPS = 1 << 10  # for a function that is compiled at the accuracy "narrow"
_CANCELLED_ULPS = 4  # of the terms that cancel


def cast_bound(operand: Bounded, source: DType, dtype: DType) -> Bounded:
    value, error = operand
    plain = exact(convert(convert(value, source), dtype), dtype)
    if not (doubtful := error > 0).any():
        return plain
    if dtype.is_float:
        wide = convert(value, float64)
        return Bounded(np.where(doubtful, wide, plain.value), np.where(doubtful, rounded(wide, error, dtype, 1), 0))
    if dtype is bool_:
        return Bounded(value != 0, anything((error > EITHER_ZERO) & ~(abs(convert(value, float64)) > error), dtype))
    result = convert(value, dtype)
    if not source.is_float:
        inside = (value - error >= dtype.lowest) & (value + error <= dtype.highest)
        return Bounded(result, np.where(inside, error, anything(doubtful, dtype)))
    ends = (distance(convert(value + sign * error, dtype), result) for sign in (-1, 1))
    return Bounded(result, np.where(np.isinf(error), np.inf, np.maximum(*ends)))


def pointwise_bound(term: Term, op: Op, operands: Sequence[Bounded], is_narrow: bool) -> Bounded:
    """`is_narrow` says that the op is compiled at the accuracy "narrow"."""
    values, errors = [x.value for x in operands], [x.error for x in operands]
    if op.name == "where":
        either = np.maximum(errors[1], errors[2]) + distance(values[1], values[2])
        return Bounded(np.where(*values), np.where(errors[0] > 0, either, np.where(values[0], *errors[1:])))
    if (dtype := term.operands[0].dtype).is_float:
        return _float_op(op, values, errors, dtype, _NARROW_ULPS if is_narrow else _ULPS)
    error = np.maximum.reduce(errors)
    value = convert(op.numpy(*values), term.dtype)
    return Bounded(value, error if _is_exact(op) and op.arity == 2 else anything(error > 0, term.dtype))


def _is_exact(op: Op) -> bool:
    """Whether the result is one of the operands, but for its sign."""
    return op.smooth and not op.ulps


def _float_op(op: Op, values: Sequence[Array], errors: Sequence[Array], dtype: DType, ulps: int) -> Bounded:
    ideal = np.asarray(op.numpy(*values))
    if _is_exact(op):
        return Bounded(ideal, either_zero(ideal, np.maximum(*errors)) if op.arity == 2 else errors[0])
    if op.name == "nextafter":
        ideal = convert(op.numpy(*(convert(x, dtype) for x in values)), float64)
        error = np.where(np.isinf(errors[1]), np.inf, errors[0])  # a goal that could be anything could be NaN
        return Bounded(ideal, np.where(errors[0] + errors[1] > 0, rounded(ideal, error, dtype, _ULPS), 0))
    if op.predicate and op.arity == 2:
        doubt = _of_number(errors[0]) + _of_number(errors[1])
        return Bounded(ideal, anything((doubt > 0) & (distance(*values) <= doubt), bool_))
    if op.monotonic and not op.ulps and op.arity == 1:  # a step, such as `floor`
        spread = _spread(op, ideal, values, [_of_number(errors[0])])
        return Bounded(ideal, np.where(errors[0] > 0, either_zero(ideal, spread), 0))
    if op.sees_sign and not op.ulps:
        # The sign of a NaN is left open, as is that of a zero with a bound.
        flipped = [np.where(np.isnan(x), -x, x) for x in values]
        spreads = (_spread(op, ideal, signed, errors) for signed in (values, flipped))
        spread = np.maximum.reduce([*spreads, distance(np.asarray(op.numpy(*flipped)), ideal)])
        is_open = (errors[-1] > 0) | np.isnan(values[-1])
        return Bounded(ideal, spread if op.predicate else np.where(is_open, either_zero(ideal, spread), spread))
    if op.predicate:
        return Bounded(ideal, _spread(op, ideal, values, errors))
    if op.name in ("add", "subtract", "multiply") and np.isfinite(ideal).all():
        (a, b), (first, second) = values, errors
        error = (abs(a) + first) * second + abs(b) * first if op.name == "multiply" else first + second
        return Bounded(ideal, rounded(ideal, np.where(np.isnan(error), np.inf, error), dtype, 2))
    if op.smooth:  # approximations such as exp2(x * log2(e)) act as an error in the operand
        slack = epsilon(dtype)
        errors = [e + slack * np.where(np.isfinite(x), abs(x), 0) for x, e in zip(values, errors, strict=True)]
    spread = _spread(op, ideal, values, errors)
    if op.singular is not None:
        spread = np.where(op.singular(*values, *errors), np.inf, spread)
    if op.smooth and not op.monotonic:  # an extreme may lie between the ends
        spread = spread + np.minimum(sum(errors), 1) ** 2
    spread = spread + _CANCELLED_ULPS * op.cancels * epsilon(dtype)
    return Bounded(ideal, rounded(ideal, spread, dtype, ulps if op.cost > 1 else _ULPS))


def _of_number(error: Array) -> Array:
    """`error`, for an op to which the two zeros are one number."""
    return np.where(error > EITHER_ZERO, error, 0)


def _spread(op: Op, ideal: Array, values: Sequence[Array], errors: Sequence[Array]) -> Array:
    """How far `op` moves when its operands go to the ends of their bounds."""
    spread = np.where(np.isinf(sum(errors)), np.inf, 0)
    for signs in itertools.product((-1, 1), repeat=op.arity) if any(error.any() for error in errors) else ():
        moved = (np.where(e > 0, x + sign * e, x) for x, e, sign in zip(values, errors, signs, strict=True))
        spread = np.maximum(spread, distance(np.asarray(op.numpy(*moved)), ideal))
    return np.minimum(spread, 1) if op.predicate else spread
