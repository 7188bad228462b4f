"""Conversions that a target lacks, or defines otherwise than the reference does, in terms of those that it has."""

import math
from collections.abc import Collection

import ml_dtypes
import numpy as np

from egfuse.codegen.math.expression import BITS_OF_SIZE, Expression
from egfuse.ir.dtypes import DType, bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, int16, int32

_E4M3_LIMIT = 464.0  # halfway from the largest value to the next; the tie rounds down
_E5M2_LIMIT = 61440.0  # here the tie rounds up


def cast(x: Expression, dtype: DType, native: Collection[DType]) -> Expression:
    """`x` as `dtype`, through the machine's own conversions.

    Those turn a float into an integer only within its range, and lead to and from a narrow float only if it is
    `native`: to it from float32 (saturating, for a float8), and from it to float32 (to float16, for a float8).
    """
    if x.dtype is dtype:
        return x
    if x.dtype.is_narrow:
        return cast(_widen(x, native), dtype, native)
    if dtype.is_narrow:
        return _narrow(x.astype(float32), dtype, native)
    if dtype.number_kind == "bool":
        return x.not_equal(0)
    if x.dtype.is_float and dtype.is_integer:
        return _saturate(x, dtype)
    return x.astype(dtype)


def _saturate(x: Expression, dtype: DType) -> Expression:
    highest = x.dtype.numpy.type(dtype.highest)
    top = float(highest if int(highest) == dtype.highest else np.nextafter(highest, 0))
    inside = x.isnan().where(0, x)
    inside = (inside < dtype.lowest).where(dtype.lowest, inside)
    whole = (inside > top).where(top, inside).astype(dtype)
    return whole if top == dtype.highest else (x > top).where(dtype.highest, whole)


def _widen(x: Expression, native: Collection[DType]) -> Expression:
    if x.dtype is float8_e5m2:  # the upper half of a float16
        return _widen((x.bits().astype(int16) << 8).view(float16), native)
    if x.dtype in native:
        return (x.astype(float16) if x.dtype is float8_e4m3fn else x).astype(float32)
    if x.dtype is bfloat16:
        return (x.bits().astype(int32) << 16).view(float32)
    if x.dtype is float8_e4m3fn:  # moved into a float16, whose bias is greater by 8
        code = x.bits().astype(int16)
        half = (code & 0x7F).equal(0x7F).where(0x7E00, ((code << 8) >> 1) & ~0x4000)
        return _widen(half.view(float16), native) * 256
    code = x.bits().astype(int32)
    magnitude = code & 0x7FFF
    normal = ((magnitude << 13) + (magnitude >= 0x7C00).where(code.like(224 << 23), 112 << 23)).view(float32)
    return (magnitude < 0x400).where(magnitude.astype(float32) * 2.0**-24, normal).copysign(code.view(float32))


def _narrow(x: Expression, dtype: DType, native: Collection[DType]) -> Expression:
    if dtype not in native:
        code = _bfloat16_code(x) if dtype is bfloat16 else _code(x, dtype)
        return code.astype(BITS_OF_SIZE[dtype.itemsize]).view(dtype)
    if dtype is float8_e4m3fn:
        return (abs(x) > _E4M3_LIMIT).where(math.nan, x).astype(dtype)
    if dtype is float8_e5m2:  # the code after the largest value's is infinity's
        saturated = x.astype(dtype).bits()
        return (saturated + (abs(x) >= _E5M2_LIMIT).astype(saturated.dtype)).view(dtype)
    return x.astype(dtype)


def _round_off(bits: Expression, count: int) -> Expression:
    """`bits` without its last `count`, to nearest and ties to even."""
    return (bits + (((bits >> count) & 1) + ((1 << count - 1) - 1))) >> count


def _bfloat16_code(x: Expression) -> Expression:
    return _round_off(x.isnan().where(math.nan, x).bits(), 16)


def _code(x: Expression, dtype: DType) -> Expression:
    """The bits of the nearest `dtype`, a float with fewer exponent bits than float32."""
    format_ = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    magnitude = abs(x)
    normal = _round_off(magnitude.bits() - ((126 + format_.minexp) << 23), 23 - format_.nmant)
    # Beside this number float32 has the spacing of the subnormals, so the addition does the rounding.
    anchor = 2.0 ** (format_.minexp - format_.nmant + 23)
    subnormal = (magnitude + anchor).bits() - float32.to_bits(anchor)
    code = (magnitude < 2.0**format_.minexp).where(subnormal, normal.minimum(dtype.to_bits(math.inf)))
    sign = 1 << (8 * dtype.itemsize - 1)
    if dtype.to_bits(math.nan) != dtype.to_bits(math.inf):  # with no infinity, all that is too large is NaN already
        code = x.isnan().where(dtype.to_bits(math.nan), code)
    return code | ((x.bits() >> 31) & sign)
