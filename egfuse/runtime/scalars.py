"""Numbers that are passed to kernels by value."""

import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from egfuse.ir.dtypes import DTYPES, DType, float32, float64
from egfuse.support.errors import Error

_NUMPY_KINDS = {dtype.numpy.type: dtype.number_kind for dtype in DTYPES.values()}
_KINDS: tuple[tuple[Any, str], ...] = (
    (bool | np.bool_, "bool"),
    (int | np.integer, "int"),
    (float | np.floating, "float"),
)
_ACCEPTED = {"bool": ("bool",), "int": ("bool", "int"), "uint": ("bool", "int"), "float": ("bool", "int", "float")}


def accepts(dtype: DType, value: object) -> bool:
    """Whether numbers of the type of `value` may be given for a scalar of `dtype`."""
    kind = next((kind for types, kind in _KINDS if isinstance(value, types)), _NUMPY_KINDS.get(type(value)))
    return kind in _ACCEPTED[dtype.number_kind]


@cache
def packer(dtype: DType) -> Callable[[Any], bytes]:
    """Gives the little-endian bytes of a number as a `dtype`."""
    size, signed = dtype.itemsize, dtype.number_kind == "int"
    pack = struct.Struct("<d" if dtype is float64 else "<f").pack

    def integer(value: Any) -> bytes:
        try:
            return int(value).to_bytes(size, "little", signed=signed)
        except OverflowError:
            raise Error(f"the scalar {value} does not fit in {dtype}") from None

    def rounded(value: Any) -> bytes:
        try:
            return dtype.to_bits(float(value)).to_bytes(size, "little")
        except OverflowError:
            raise Error(f"the scalar {value} does not fit in {dtype}") from None

    def wide(value: Any) -> bytes:
        try:
            return pack(value)
        except (OverflowError, struct.error):  # `struct` does not round to infinity
            return rounded(value)

    return wide if dtype in (float32, float64) else rounded if dtype.is_float else integer
