"""The values that the checker tries a rule on."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from egfuse.ir.dtypes import DType, convert
from egfuse.ir.reference import Array
from egfuse.ir.rounding import finfo
from egfuse.rules.language.ranges import Range, kind_of, widest

STYLES = ("special", "whole", "sparse", "ordinary", "offset", "huge", "tiny", "spread", "constants")
REAL_STYLES = ("whole", "sparse", "ordinary", "constants")  # where the algebra of real numbers nearly holds
_EDGES = (0.0, -0.0, np.inf, -np.inf, np.nan)
_PERIOD = 65521  # a larger array repeats itself, since drawing is slow. It is prime, so that rows differ


@cache
def special_values(dtype: DType) -> Array:
    if dtype.is_float:
        info = finfo(dtype)
        tiny, most, step = float(info.smallest_normal), float(info.max), float(info.eps)
        sizes = [float(info.smallest_subnormal), tiny / 2, tiny, tiny**0.5 / 4, most**0.5 * 4, most / 2, most]
        sizes += [0.1, 0.5, 1 - step / 2, 1, 1 + step, 2, 2.5, 3, 49, 100, 1 / step, 4 / step]
        return convert(np.array([*_EDGES, *sizes, *(-size for size in sizes)]), dtype)
    low, high = int(dtype.lowest), int(dtype.highest)
    wanted = [0, 1, 2, 3, 7, 8, 31, 32, 64, 2**24 + 1, 2**53 + 1, -1, -2, -7]
    wanted += [low, low + 1, high // 2 + 1, high - 1, high]
    return np.array([value for value in wanted if low <= value <= high], dtype.numpy)


def draw(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: DType, kinds: Range, style: str, constants: Sequence[float]
) -> Array:
    """An array of values of `kinds`, or of small counts if there are none. `constants` are those in the rule."""
    if math.prod(shape) > _PERIOD:
        return np.resize(draw(rng, (_PERIOD,), dtype, kinds, style, constants), shape)
    whole = rng.integers(-4, 5, shape).astype(np.float64)
    if not kinds:
        return convert(abs(whole) + 1, dtype)
    info = finfo(dtype) if dtype.is_float else None
    with np.errstate(all="ignore"):
        if style == "special" or (info is None and style in ("huge", "sparse")):
            values = rng.choice(special_values(dtype), shape)
        elif style == "constants":  # at, beside and beyond each, since a comparison or a limit may change there
            values = rng.choice([0, *constants], shape) * rng.choice([1, 1, -1, 2, -2], shape) + whole // 3
        elif info is None and style == "spread":
            values = rng.integers(-(2**63), 2**63, shape) >> rng.integers(0, 64, shape)
        elif info is None or style == "whole":
            values = whole
        elif style == "sparse":  # one kind of edge at a time, so that a NaN does not hide the others
            values = np.where(rng.random(shape) < rng.choice([0.2, 0.8]), rng.choice(_EDGES), whole)
        elif style == "offset":
            values = whole * rng.uniform(0.5, 1) + 0.1 * float(info.eps) ** -0.7
        elif style in ("huge", "tiny"):
            values = whole * (2.0 ** (info.maxexp - 3) if style == "huge" else float(info.smallest_subnormal))
        else:
            low, high = (-2, 3) if style == "ordinary" else (info.minexp - 4, info.maxexp)
            values = rng.standard_normal(shape) * 2.0 ** rng.integers(low, high, shape)
    array = convert(values, dtype)
    if kinds >= widest(dtype):
        return array
    allowed = np.array([kind_of(value) in kinds for value in array.flat], bool).reshape(shape)
    sign = 1 if "positive" in kinds else -1 if "negative" in kinds else 0
    return np.where(allowed, array, convert((abs(whole) + 1) * sign, dtype))
