"""The table itself, and what its rows share.

A row takes the `Result` that PyTorch inferred, then the op's arguments. A tensor arrives as a `Tensor`, a symbolic
size as an `Expr`, and any other number that is known only at the call as a weak `Tensor`. A row raises `Error`
for arguments that it cannot translate, and the op then runs in PyTorch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

import egfuse as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import view
from egfuse.ir.dtypes import DTYPES, DType
from egfuse.ir.index import Index, product
from egfuse.ir.terms import Shape
from egfuse.support.errors import Error

Row = Callable[..., Any]
Function = TypeVar("Function", bound=Row)

ROWS: dict[str, Row] = {}


@dataclass(frozen=True)
class Result:
    """The shape and the dtype of an op's first result."""

    shape: Shape
    dtype: DType
    in_place: bool = False  # the op's first operand is part of an input that the fusion updates
    others: tuple[Shape, ...] = ()  # the shapes of its further results


def row(names: str) -> Callable[[Function], Function]:
    """Registers a translation. `add` names all overloads of `aten.add`, and `max.dim` one; `prims::` leaves ATen."""

    def register(function: Function) -> Function:
        ROWS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def row_for(op: object) -> Row | None:
    if not isinstance(op, OpOverload) or op._schema.is_mutable:
        return None
    name = op._schema.name.removeprefix("aten::")
    return ROWS.get(f"{name}.{op._schema.overload_name or 'default'}") or ROWS.get(name)


def dtype_of(dtype: torch.dtype) -> DType:
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise Error(f"egfuse has no dtype {name}")
    return DTYPES[name]


def common_dtype(first: Any, second: Any) -> DType:
    """PyTorch's promotion, for the ops whose result does not show it."""

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value if isinstance(value, bool | float) else 0
        if value.weak:
            return value.dtype.from_bits(0)
        return torch.empty([1] * min(1, value.ndim), dtype=getattr(torch, value.dtype.name), device="meta")

    return dtype_of(torch.result_type(stand_in(first), stand_in(second)))


def convert(value: Any, dtype: DType) -> Tensor:
    """A tensor or a number as a tensor of `dtype`. An integer that does not fit wraps, as in PyTorch's arithmetic."""
    if isinstance(value, complex):
        raise Error("egfuse has no complex numbers")
    if isinstance(value, Tensor):
        return Tensor(_cast(value, dtype).term, value.fusion, conditions=value.conditions)
    if isinstance(value, bool | int | float) and (dtype.is_float or dtype.lowest <= value <= dtype.highest):
        return eg.full((), value if dtype.is_float or dtype is eg.bool else int(value), dtype=dtype)
    return eg.astype(value, dtype)


def _cast(x: Tensor, dtype: DType) -> Tensor:
    """`eg.astype`, but where PyTorch defines another result for a float that does not fit."""
    if dtype is eg.uint8 and x.dtype.is_float:
        x = eg.astype(x, eg.int32)
    elif dtype is eg.float8_e4m3fn and x.dtype is not dtype and _float8_saturates():
        largest = torch.finfo(torch.float8_e4m3fn).max
        x = eg.clip(eg.astype(x, eg.float32), -largest, largest)
    return eg.astype(x, dtype)


@cache
def _float8_saturates() -> bool:
    """In older versions of PyTorch an overflow gives NaN, as it does in egfuse."""
    with _disable_current_modes():
        return not torch.tensor(1e9, device="cpu").to(torch.float8_e4m3fn).isnan()


def axis_of(dim: int, x: Tensor) -> int:
    return dim % max(1, x.ndim)


def axes_of(dims: int | Sequence[int] | None, x: Tensor) -> tuple[int, ...]:
    """No `dims` stand for all. A tensor with no axes accepts 0 and -1, and has none to give."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(dim % x.ndim for dim in listed) if x.ndim else ()


def viewed(x: Tensor, shape: Sequence[Index], at: Sequence[Index]) -> Tensor:
    """A view that PyTorch has already checked. Its guards know more of the sizes than egfuse could prove."""
    return Tensor(view(x.term, shape, at), x.fusion, conditions=x.conditions)


def with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


def without_wrapping(picks: Tensor, extent: Index) -> Tensor:
    """Moves negative indices past the end, where the op's own check refuses them."""
    picks = convert(picks, eg.int64)
    return eg.where(picks < 0, extent, picks)


def flat_picks(indices: Sequence[Tensor], extents: Shape) -> Tensor:
    """The indices along several axes as one, which is out of range if any of them is."""
    flat, outside = convert(0, eg.int64), convert(False, eg.bool)
    for picks, extent in zip(indices, extents, strict=True):
        wide = convert(picks, eg.int64)
        wrapped = eg.where(wide < 0, wide + extent, wide)
        flat, outside = flat * extent + wrapped, outside | (wrapped < 0) | (wrapped >= extent)
    return eg.where(outside, product(extents), flat)
