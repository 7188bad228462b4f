"""A value with a bound on its error, and what one rounding adds to that."""

from typing import Any, NamedTuple

import numpy as np

from egfuse.ir.dtypes import DType, bool_, convert, float64
from egfuse.ir.reference import Array
from egfuse.ir.rounding import finfo

EITHER_ZERO = 1e-320  # less than any error: the bound of a zero whose sign is open


class Bounded(NamedTuple):
    value: Any  # float64 for any float; a tuple of arrays for a reduction whose monoid has several values
    error: Any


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


def exact(value: Array, dtype: DType) -> Bounded:
    return Bounded(convert(value, float64) if dtype.is_float else value, np.broadcast_to(0.0, value.shape))


def anything(where: Array, dtype: DType) -> Array:
    return np.where(where, 1.0 if dtype is bool_ else np.inf, 0.0)


def rounded(ideal: Array, error: Array, dtype: DType, ulps: float) -> Array:
    """`error`, and that of rounding `ideal` to `dtype`. An infinity or a NaN that is certain must come out as it is."""
    stored, computed = finfo(dtype), finfo(dtype.computed)
    size = abs(ideal) + error
    relative = ulps * float(computed.eps) + float(stored.eps) / 2 * dtype.is_narrow
    total: Array = error + relative * size + max(float(stored.smallest_subnormal), 4 * float(computed.tiny))
    if (inside := size < float(stored.max) * (1 - relative)).all():
        return total
    if dtype.name == "float8_e4m3fn":
        error = np.where(np.isinf(ideal), np.inf, error)  # it has no infinity, but skipped roundings keep one
    return np.where(inside, total, np.where(np.isfinite(ideal) | ~np.isfinite(error), np.inf, 0))


def either_zero(value: Array, error: Array) -> Array:
    """Which of 0.0 and -0.0 is the larger is left open, and a division would show it."""
    return np.where(value == 0, np.maximum(error, EITHER_ZERO), error)
