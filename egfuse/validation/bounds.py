"""A fusion's values in float64, and how far each element of a right result may be from them.

A bound is carried through the graph beside each value: what the operands' errors do to the result, plus the op's own
rounding. It is 0 where the result is exact, and infinite where anything could come out, as next to a pole or an
overflow. An integer or a bool has a bound too, where it comes from a float that could fall on either side of a jump.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from egfuse.extract.precision import Precision
from egfuse.graph.dtypes import DType, bool_, convert, float64
from egfuse.graph.errors import Error
from egfuse.graph.ops import OPS, Op
from egfuse.graph.reference import evaluate_term, scatter_arrays
from egfuse.graph.signature import Numerics
from egfuse.graph.terms import (
    Cast,
    Component,
    Gather,
    Input,
    Pointwise,
    Reduce,
    Scan,
    Scatter,
    Select,
    Term,
    View,
    walk,
)
from egfuse.rules.ranges import limits

Array = NDArray[Any]

_ULPS = 6  # of the computed type, for one op
_NARROW_ULPS = 1 << 10  # for a function that is compiled at the accuracy "narrow"
_EITHER_ZERO = 1e-320  # less than any error: the bound of a zero whose sign is open
_SCAN_CHAIN = 2048  # additions that lead to one element of a running sum, over all its levels
_CANCELLED_ULPS = 4  # of the terms that cancel
_EXACT = ("maximum", "minimum", "negative", "abs")


class Bounded(NamedTuple):
    value: Any  # float64 for any float; a tuple of arrays for a reduction whose monoid has several values
    error: Any


def bounded(
    roots: Sequence[Term], inputs: Sequence[Any], sizes: Mapping[str, int], numerics: Numerics
) -> list[Bounded]:
    order = walk(roots)
    precision = Precision(order, roots, numerics)
    uses = Counter([*roots, *(operand for term in order for operand in term.operands)])
    known: dict[Term, Bounded] = {}
    with np.errstate(all="ignore"):
        for term in order:
            if isinstance(term.head, Input):
                known[term] = _exact(convert(inputs[term.head.position], term.dtype), term.dtype)
            else:
                ulps = _NARROW_ULPS if precision.accuracy(term) == "narrow" else _ULPS
                known[term] = _step(term, [known[operand] for operand in term.operands], sizes, ulps)
            for operand in term.operands:
                uses[operand] -= 1
                if not uses[operand]:
                    del known[operand]
    return [known[root] for root in roots]


def distance(actual: Array, ideal: Array) -> Array:
    """0 between two NaNs or equal infinities, and infinite between one of those and anything else."""
    with np.errstate(all="ignore"):
        a, b = convert(actual, float64), convert(ideal, float64)
        if ideal.dtype.kind in "biu":  # float64 cannot tell all integers apart
            return np.where(actual == ideal, 0, np.maximum(abs(a - b), 1))
        gap = np.asarray(abs(a - b))
        if not (undefined := np.isnan(gap)).any():
            return gap
        return np.where(undefined, np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf), gap)


def _exact(value: Array, dtype: DType) -> Bounded:
    return Bounded(convert(value, float64) if dtype.is_float else value, np.broadcast_to(0.0, value.shape))


def _step(term: Term, operands: Sequence[Bounded], sizes: Mapping[str, int], ulps: int) -> Bounded:
    values, errors = [x.value for x in operands], [x.error for x in operands]
    match term.head:
        case View() | Select():
            value = evaluate_term(term, values, sizes)
            if not any(error.any() for error in errors):
                return _exact(value, term.dtype)
            return Bounded(value, evaluate_term(term, errors, sizes))
        case Gather():
            error = evaluate_term(term, [errors[0], values[1]], sizes)
            return Bounded(evaluate_term(term, values, sizes), np.where(errors[1] > 0, np.inf, error))
        case Scatter() as head:
            return _scatter(term, head, operands, sizes)
        case Scan(axis, "sum"):
            return _scan(operands[0], axis, term.dtype)
        case Scan(axis, "prod") if term.dtype.is_float:
            return _product(values[0], errors[0], term.dtype, lambda fold, x: fold.accumulate(x, axis))
        case Scan(axis, monoid):
            value, worst = evaluate_term(term, values, sizes), np.maximum.accumulate(errors[0], axis)
            if term.dtype.is_float:
                return Bounded(value, _either_zero(value, worst))
            return Bounded(value, _anything(worst > 0, term.dtype) if monoid == "prod" else worst)
        case Component(position):
            return Bounded(values[0][position], errors[0][position])
        case Cast():
            return _cast(operands[0], term.operands[0].dtype, term.dtype)
        case Pointwise("where"):
            either = np.maximum(errors[1], errors[2]) + distance(values[1], values[2])
            return Bounded(np.where(*values), np.where(errors[0] > 0, either, np.where(values[0], *errors[1:])))
        case Pointwise(op) if term.operands[0].dtype.is_float:
            return _float_op(OPS[op], values, errors, term.operands[0].dtype, ulps)
        case Pointwise(op):
            error = np.maximum.reduce(errors)
            error = error if op in ("maximum", "minimum") else _anything(error > 0, term.dtype)
            return Bounded(evaluate_term(term, values, sizes), error)
        case Reduce():
            return _reduce(term, term.head, operands, sizes)
    return _exact(evaluate_term(term, values, sizes), term.dtype)


def _scatter(term: Term, head: Scatter, operands: Sequence[Bounded], sizes: Mapping[str, int]) -> Bounded:
    (base, base_error), (picks, doubt), (values, errors) = operands

    def scatter(base: Array, values: Array, add: bool = head.add) -> Array:
        return scatter_arrays(replace(head, add=add), [base, picks, values], sizes)

    value, counts = scatter(base, values), scatter(np.zeros(base.shape), np.ones(values.shape), add=True)
    error = scatter(base_error, errors) + (np.inf if doubt.any() else 0)
    if not head.add:
        return Bounded(value, np.where(counts > 1, np.inf, error))
    return _added(value, error, scatter(_size(base), _size(values)), counts, term.dtype)


def _scan(x: Bounded, axis: int, dtype: DType) -> Bounded:
    value, count = np.cumsum(x.value, axis, x.value.dtype), min(x.value.shape[axis], _SCAN_CHAIN)
    return _added(value, x.error.cumsum(axis), _size(x.value).cumsum(axis), np.asarray(count), dtype)


def _size(values: Array) -> Array:
    return np.where(np.isfinite(values), abs(convert(values, float64)), 0)


def _added(total: Array, error: Array, size: Array, count: Array, dtype: DType) -> Bounded:
    """A sum in any order of `count` additions, where `size` is that of the magnitudes."""
    if not dtype.is_float:
        return Bounded(total, error)
    info = np.finfo(dtype.numpy)
    error = error + np.minimum(count, 4 * np.sqrt(count)) * float(info.eps) * size + count * float(info.tiny)
    return Bounded(total, _rounded(total, np.where(size < float(info.max) / 2, error, np.inf), dtype, 1))


def _anything(where: Array, dtype: DType) -> Array:
    return np.where(where, 1.0 if dtype is bool_ else np.inf, 0.0)


def _cast(operand: Bounded, source: DType, dtype: DType) -> Bounded:
    value, error = operand
    plain = _exact(convert(convert(value, source), dtype), dtype)
    if not (doubtful := error > 0).any():
        return plain
    if dtype.is_float:
        wide = convert(value, float64)
        return Bounded(np.where(doubtful, wide, plain.value), np.where(doubtful, _rounded(wide, error, dtype, 1), 0))
    if dtype is bool_:
        return Bounded(value != 0, _anything((error > _EITHER_ZERO) & ~(abs(convert(value, float64)) > error), dtype))
    result = convert(value, dtype)
    if not source.is_float:
        inside = (value - error >= dtype.lowest) & (value + error <= dtype.highest)
        return Bounded(result, np.where(inside, error, _anything(doubtful, dtype)))
    ends = (distance(convert(value + sign * error, dtype), result) for sign in (-1, 1))
    return Bounded(result, np.where(np.isinf(error), np.inf, np.maximum(*ends)))


def _rounded(ideal: Array, error: Array, dtype: DType, ulps: float) -> Array:
    """`error`, and that of rounding `ideal` to `dtype`. An infinity or a NaN that is certain must come out as it is."""
    stored, computed = limits(dtype), np.finfo(dtype.computed.numpy)
    size = abs(ideal) + error
    relative = ulps * float(computed.eps) + float(stored.eps) / 2 * dtype.is_narrow
    total: Array = error + relative * size + max(float(stored.smallest_subnormal), 4 * float(computed.tiny))
    if (inside := size < float(stored.max) * (1 - relative)).all():
        return total
    if dtype.name == "float8_e4m3fn":
        error = np.where(np.isinf(ideal), np.inf, error)  # it has no infinity, but skipped roundings keep one
    return np.where(inside, total, np.where(np.isfinite(ideal) | ~np.isfinite(error), np.inf, 0))


def _either_zero(value: Array, error: Array) -> Array:
    """Which of 0.0 and -0.0 is the larger is left open, and a division would show it."""
    return np.where(value == 0, np.maximum(error, _EITHER_ZERO), error)


def _of_number(error: Array) -> Array:
    """`error`, for an op to which the two zeros are one number."""
    return np.where(error > _EITHER_ZERO, error, 0)


def _float_op(op: Op, values: Sequence[Array], errors: Sequence[Array], dtype: DType, ulps: int) -> Bounded:
    ideal = np.asarray(op.numpy(*values))
    if op.name in _EXACT:
        return Bounded(ideal, _either_zero(ideal, np.maximum(*errors)) if op.arity == 2 else errors[0])
    if op.name == "nextafter":
        ideal = convert(op.numpy(*(convert(x, dtype) for x in values)), float64)
        error = np.where(np.isinf(errors[1]), np.inf, errors[0])  # a goal that could be anything could be NaN
        return Bounded(ideal, np.where(errors[0] + errors[1] > 0, _rounded(ideal, error, dtype, _ULPS), 0))
    if op.predicate and op.arity == 2:
        doubt = _of_number(errors[0]) + _of_number(errors[1])
        return Bounded(ideal, _anything((doubt > 0) & (distance(*values) <= doubt), bool_))
    if op.monotonic and not op.ulps and op.arity == 1:  # a step, such as `floor`
        spread = _spread(op, ideal, values, [_of_number(errors[0])])
        return Bounded(ideal, np.where(errors[0] > 0, _either_zero(ideal, spread), 0))
    if op.sees_sign and not op.ulps:
        # The sign of a NaN is left open, as is that of a zero with a bound.
        flipped = np.asarray(op.numpy(*(np.where(np.isnan(x), -x, x) for x in values)))
        spread = np.maximum(_spread(op, ideal, values, errors), distance(flipped, ideal))
        is_open = (errors[-1] > 0) | np.isnan(values[-1])
        return Bounded(ideal, spread if op.predicate else np.where(is_open, _either_zero(ideal, spread), spread))
    if op.predicate:
        return Bounded(ideal, _spread(op, ideal, values, errors))
    if op.name in ("add", "subtract", "multiply") and np.isfinite(ideal).all():
        (a, b), (first, second) = values, errors
        error = (abs(a) + first) * second + abs(b) * first if op.name == "multiply" else first + second
        return Bounded(ideal, _rounded(ideal, np.where(np.isnan(error), np.inf, error), dtype, 2))
    if op.smooth:  # approximations such as exp2(x * log2(e)) act as an error in the operand
        slack = float(np.finfo(dtype.computed.numpy).eps)
        errors = [e + slack * np.where(np.isfinite(x), abs(x), 0) for x, e in zip(values, errors, strict=True)]
    spread = _spread(op, ideal, values, errors)
    if op.turns is not None:
        spread = np.where(op.turns(*values, *errors), np.inf, spread)
    if op.name in ("sin", "cos"):  # an extreme may lie between the ends
        spread = spread + errors[0] ** 2
    spread = spread + _CANCELLED_ULPS * op.cancels * float(np.finfo(dtype.computed.numpy).eps)
    return Bounded(ideal, _rounded(ideal, spread, dtype, ulps if op.cost > 1 else _ULPS))


def _spread(op: Op, ideal: Array, values: Sequence[Array], errors: Sequence[Array]) -> Array:
    """How far `op` moves when its operands go to the ends of their bounds."""
    spread = np.where(np.isinf(sum(errors)), np.inf, 0)
    for signs in itertools.product((-1, 1), repeat=op.arity) if any(error.any() for error in errors) else ():
        moved = (np.where(e > 0, x + sign * e, x) for x, e, sign in zip(values, errors, signs, strict=True))
        spread = np.maximum(spread, distance(np.asarray(op.numpy(*moved)), ideal))
    return np.minimum(spread, 1) if op.predicate else spread


def _reduce(term: Term, head: Reduce, operands: Sequence[Bounded], sizes: Mapping[str, int]) -> Bounded:
    def rows(array: Array) -> Array:
        moved = np.moveaxis(array, head.axes, range(-len(head.axes), 0))
        kept = moved.shape[: array.ndim - len(head.axes)]
        return moved.reshape((*kept, math.prod(moved.shape[len(kept) :])))

    values, errors, dtype = rows(operands[0].value), rows(operands[0].error), term.dtype
    worst = errors.max(-1, initial=0)
    match head.monoid:
        case "argmax" | "argmin":
            native = [convert(x.value, source.dtype) for x, source in zip(operands, term.operands, strict=True)]
            extreme, position = evaluate_term(term, native, sizes)
            extreme = _exact(extreme, dtype).value
            rivals = (distance(values, extreme[..., None]) <= errors + worst[..., None]).sum(-1) > 1
            return Bounded((extreme, position), (worst, np.where(rivals & (worst > _EITHER_ZERO), np.inf, 0)))
        case "max" | "min" if dtype.is_float:
            fold, start = (np.max, -np.inf) if head.monoid == "max" else (np.min, np.inf)
            extreme = np.asarray(fold(values, -1, initial=start))
            return Bounded(extreme, _either_zero(extreme, worst))
        case "sum" if dtype.is_float:
            return _sum(values, errors, dtype)
        case "prod" if dtype.is_float:
            return _product(values, errors, dtype, lambda fold, x: fold.reduce(x, -1))
        case "sum" | "prod" | "max" | "min":
            error = {"sum": errors.sum(-1), "prod": _anything(worst > 0, dtype)}.get(head.monoid, worst)
            return Bounded(evaluate_term(term, [operands[0].value], sizes), np.asarray(error))
    raise Error(f"there is no error bound for a reduction over {head.monoid!r}")


def _sum(values: Array, errors: Array, dtype: DType) -> Bounded:
    """Allows a tree its worst case, and a chain of additions a random walk with steps as large as its partial sums.

    A chain's own worst case is so large that, for a long row, it would excuse any result.
    """
    count, info = values.shape[-1], np.finfo(dtype.numpy)
    finite = np.where(np.isfinite(values), values, 0)
    size = abs(finite).sum(-1)
    partial = np.minimum(size, abs(finite.cumsum(-1)).max(-1, initial=0) + 4 * np.sqrt((finite * finite).sum(-1)))
    rounding = (2 + count.bit_length() / 2) * size + min(count / 4, 4 * math.sqrt(count)) * partial
    error = errors.sum(-1) + float(info.eps) * rounding + count * float(info.tiny)
    total = np.asarray(values.sum(-1))
    return Bounded(total, _rounded(total, np.where(size < float(info.max) / 2, error, np.inf), dtype, 1))


def _product(values: Array, errors: Array, dtype: DType, over: Callable[[np.ufunc, Array], Any]) -> Bounded:
    """`over` folds an array as the product does: in rows, or running."""
    count, info = over(np.add, np.ones(values.shape)), np.finfo(dtype.numpy)
    size = np.where(np.isfinite(values), abs(values), 0)
    largest = over(np.multiply, size + errors)
    error = largest - over(np.multiply, size) + count * float(info.eps) * largest
    # In some order the partial products may overflow or vanish.
    swing = sum(over(np.add, abs(np.log(np.where(x > 0, x, 1)))) for x in (size, size + errors)) / 2
    is_plain = over(np.logical_and, np.isfinite(values)) | over(np.logical_and, errors < size)
    sure = (swing < 0.8 * math.log(info.max)) & is_plain
    total = np.asarray(over(np.multiply, values))
    return Bounded(total, _rounded(total, np.where(sure, error, np.inf), dtype, 1))
