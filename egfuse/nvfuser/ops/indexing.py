"""Gathers and scatters."""

import math

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import bool_, int64
from egfuse.ir.extents import as_axis
from egfuse.ir.terms import Input
from egfuse.nvfuser.builder import Builder, Operand, Quantity, as_tensor
from egfuse.nvfuser.ops.table import op
from egfuse.support.errors import Error


@op("index_select")
def _index_select(b: Builder, arg: Tensor, index: Tensor, dim: int) -> Tensor:
    if index.ndim > 1:
        raise Error("the indices must have one axis, or none")
    return eg.take(arg, index if index.ndim else index[None], dim)


@op("select")
def _select(b: Builder, arg: Tensor, index: Quantity, dim: int) -> Tensor:
    if not index.dtype.is_integer:
        raise Error(f"the index must be an integer, not {index.dtype}")
    picked = as_tensor(index, int64) if isinstance(index.value, Tensor) else index.value
    return arg[(*[slice(None)] * as_axis(dim, arg.ndim), picked)]


@op("take_along_axis")
def _take_along_axis(b: Builder, arg: Tensor, index: Tensor, dim: int) -> Tensor:
    return eg.take_along_axis(arg, index, dim)


def _corner(b: Builder, x: Tensor, index: Tensor, but: int | None) -> Tensor:
    """`x`, cut to the shape of `index` along every axis but one."""
    if x.ndim != index.ndim:
        raise Error("the tensors and the indices must have the same number of axes")
    for axis, (have, need) in enumerate(zip(x.shape, index.shape, strict=True)):
        if axis != but and have != need:
            b.require(have - need, f"along axis {axis} there are {need} indices, and only {have} elements")
            x = eg.pad(x, [(0, need - have if k == axis else 0) for k in range(x.ndim)])
    return x


@op("gather")
def _gather(b: Builder, arg: Tensor, index: Tensor, dim: int) -> Tensor:
    return eg.take_along_axis(_corner(b, arg, index, as_axis(dim, arg.ndim)), index, dim)


@op("scatter")
def _scatter(b: Builder, arg: Tensor, index: Tensor, src: Operand, dim: int) -> Tensor:
    values = _corner(b, src, index, None) if isinstance(src, Tensor) else src
    changed = eg.scatter(_corner(b, arg, index, as_axis(dim, arg.ndim)), index, as_tensor(values, arg.dtype), dim)
    if changed.shape == arg.shape:
        return changed
    rest = [(0, whole - part) for whole, part in zip(arg.shape, changed.shape, strict=True)]
    return eg.where(eg.pad(eg.full(changed.shape, True), rest), eg.pad(changed, rest), arg)


@op("index_put_accumulate")
def _index_put_accumulate(b: Builder, acc: Tensor, index: Tensor, value: Tensor) -> Tensor:
    if acc.dtype is bool_:
        return _index_put_accumulate(b, eg.astype(acc, int64), index, eg.astype(value, int64)) != 0
    return eg.scatter_add(acc, eg.reshape(index, (index.size, *[1] * (acc.ndim - 1))), value, 0)


@op("embedding_fwd")
def _embedding(
    b: Builder,
    input: Tensor,
    weight: Tensor,
    padding_idx: Quantity | None = None,
    max_norm: Quantity | None = None,
    norm_type: Quantity | None = None,
    scale_grad_by_freq: Quantity | None = None,
    sparse: Quantity | None = None,
) -> Tensor:
    """The padding and the last two arguments matter only to gradients."""
    if weight.ndim != 2:
        raise Error("the weight must have two axes")
    rows = eg.take(weight, input, 0)
    if max_norm is None:
        return rows
    wide = eg.astype(rows, rows.dtype.computed)
    limit, power = (as_tensor(x, wide.dtype) for x in (max_norm, norm_type or Quantity(int64, 2)))
    norm = eg.sum(abs(wide) ** power, -1, keepdims=True) ** (1 / power)
    norm = eg.where(power == math.inf, eg.max(abs(wide), -1, keepdims=True), norm)
    rows = eg.astype(eg.where(norm > limit, wide * (limit / (norm + 1e-7)), wide), rows.dtype)
    if isinstance(weight.term.head, Input) and not b.is_draft:  # as in PyTorch, the weight is changed too
        places, changed = eg.reshape(input, (input.size, 1)), eg.reshape(rows, (input.size, weight.shape[1]))
        eg.assign(weight, eg.scatter(weight, places, changed, 0))
    return rows
