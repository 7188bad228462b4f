"""Ops that rearrange the elements of a tensor, and those that give its shape."""

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import category, int64
from egfuse.ir.extents import as_axis
from egfuse.nvfuser.builder import Builder, Quantity, as_tensor
from egfuse.nvfuser.layouts import may_repeat, ranks_of
from egfuse.nvfuser.ops.table import Axes, Flags, Integers, Vector, op
from egfuse.support.errors import Error


@op("size")
def _size(b: Builder, arg: Tensor, dim: int) -> Quantity:
    return Quantity(int64, arg.shape[as_axis(dim, arg.ndim)])


@op("reshape")
def _reshape(b: Builder, arg: Tensor, new_shape: Vector) -> Tensor:
    return eg.reshape(arg, new_shape)


@op("permute")
def _permute(b: Builder, arg: Tensor, dims: Integers) -> Tensor:
    return eg.permute_dims(arg, dims)


@op("stride_order")
def _stride_order(b: Builder, arg: Tensor, stride_order: Integers) -> Tensor:
    """Only an output has a layout."""
    ranks_of(stride_order, arg.ndim)
    return arg


@op("broadcast")
def _broadcast(b: Builder, arg: Tensor, is_broadcast_dim: Flags) -> Tensor:
    if is_broadcast_dim.count(False) != arg.ndim:
        raise Error(f"{is_broadcast_dim} must have one False for each of {arg.ndim} axes")
    return eg.expand_dims(arg, [axis for axis, is_new in enumerate(is_broadcast_dim) if is_new])


@op("expand")
def _expand(b: Builder, arg: Tensor, shape: Vector) -> Tensor:
    if len(shape) < arg.ndim:
        raise Error(f"the shape {shape} has too few axes")
    own = [*[1] * (len(shape) - arg.ndim), *arg.shape]
    return eg.broadcast_to(arg, [old if new == -1 else new for old, new in zip(own, shape, strict=True)])


@op("broadcast_in_dim")
def _broadcast_in_dim(b: Builder, arg: Tensor, shape: Vector, broadcast_dims: Integers) -> Tensor:
    kept = [axis in broadcast_dims or axis - len(shape) in broadcast_dims for axis in range(len(shape))]
    places = [as_axis(axis, len(shape)) for axis in broadcast_dims]
    if len(places) != arg.ndim or places != sorted(set(places)):
        raise Error(f"{broadcast_dims} must be ascending, and place each of {arg.ndim} axes")
    return _expand(b, _broadcast(b, arg, [not is_kept for is_kept in kept]), shape)


@op("squeeze")
def _squeeze(b: Builder, arg: Tensor, dims: Axes, squeeze_expanded: bool = False) -> Tensor:
    if dims and not arg.ndim:
        raise Error("there is no axis to squeeze")
    if squeeze_expanded:
        if not b.is_draft and (whole := [axis for axis in dims if not may_repeat(b.fusion, arg.term, axis)]):
            raise Error(f"axis {whole[0]} of {arg} is neither 1 long nor expanded")
        return arg[tuple(0 if axis in dims else slice(None) for axis in range(arg.ndim))]
    return eg.squeeze(arg, dims)


@op("slice")
def _slice(
    b: Builder,
    arg: Tensor,
    start_indices: Vector,
    end_indices: Vector,
    strides: Vector | None = None,
    manual_normalization: bool = False,
) -> Tensor:
    if not len(start_indices) == len(end_indices) == len(start_indices if strides is None else strides) == arg.ndim:
        raise Error(f"a start, an end and a stride are needed for each of {arg.ndim} axes")
    if any(stride != 1 for stride in strides or ()):
        raise Error(f"each stride must be 1, as in nvFuser, and they are {strides}")
    for start, end in zip(start_indices, end_indices, strict=True):
        if b.is_draft and isinstance(start, int) and (start < 0 or (isinstance(end, int) and end < start)):
            raise Error(f"a constant range must have 0 <= start <= end, and one is from {start} to {end}")
    return arg[tuple(map(slice, start_indices, end_indices))]


@op("pad")
def _pad(b: Builder, arg: Tensor, pad_widths: Vector, value: Quantity | None = None) -> Tensor:
    if len(pad_widths) % 2 or len(pad_widths) > 2 * arg.ndim:
        raise Error(f"{pad_widths} must be pairs of widths, for at most {arg.ndim} axes")
    if value is not None and category(value.dtype) != category(arg.dtype):
        raise Error(f"a tensor of {arg.dtype} cannot be padded with a value of {value.dtype}")
    widths = [*pad_widths, *[0] * (2 * arg.ndim - len(pad_widths))]
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return eg.pad(arg, pairs, constant_values=0 if value is None else as_tensor(value, arg.dtype))


@op("cat")
def _cat(b: Builder, tensors: list[Tensor], dim: int = 0, manual_padding: bool = False) -> Tensor:
    if len({x.dtype for x in tensors}) > 1:
        raise Error("the tensors must have one dtype")
    if not manual_padding or not tensors:
        return eg.concat(tensors, dim)
    return sum(tensors[1:], tensors[0])  # each is padded with zeros to the whole length already


@op("triu")
def _triu(b: Builder, arg: Tensor, diagonal: int = 0) -> Tensor:
    if arg.ndim < 2:
        raise Error("at least two axes are needed")
    rows, columns = map(eg.arange, arg.shape[-2:])
    return eg.where(columns - rows[:, None] >= diagonal, arg, eg.zeros((), dtype=arg.dtype))
