"""PyTorch's functions that make, convert, view, join and split tensors."""

import copy
from itertools import accumulate, pairwise
from typing import Any

from egfuse.graph.complex_numbers import is_complex
from egfuse.ir.dtypes import any_dtype
from egfuse.ir.extents import as_axes
from egfuse.ir.index import product
from egfuse.jit.arrays import TracedArray, TracedComplex, in_memory, nonzero, real_part
from egfuse.jit.promotion import converted
from egfuse.jit.table import shapes
from egfuse.jit.table.creation import meshgrid, require_device
from egfuse.jit.table.entries import Function, cast, contiguous, covers, f, recorder, require, row_major_copy
from egfuse.jit.table.pytorch.common import listed_axes, overwrite, require_nonnegative, spread, torch
from egfuse.jit.table.shapes import along, axis_of
from egfuse.jit.table.ufuncs import COMPOSED


def _meshgrid(*tensors: Any, indexing: str | None = None) -> Any:
    return meshgrid(*spread(tensors), copy=False, indexing=indexing or "ij")


def _repeat_interleave(x: Any, repeats: Any, dim: Any = None) -> Any:
    covers(isinstance(repeats, int), "a tensor of counts")
    return shapes.repeat(x, repeats, dim)


def _unfold(x: Any, dimension: int, size: int, step: int) -> Any:
    require(step > 0, "the step must be positive")
    return along(shapes.sliding_window_view(x, size, dimension), axis_of(x, dimension), step=step)


def _nonzero(x: Any, *, as_tuple: bool = False) -> Any:
    covers(as_tuple and x.ndim, "nonzero without as_tuple=True, whose shape depends on the data,")
    return nonzero(x != 0)


def to(x: Any, *args: Any, copy: bool = False, non_blocking: bool = False, **keywords: Any) -> Any:
    covers(keywords.keys() <= {"dtype", "device"}, "this conversion")
    dtype = None
    for value in (*args, *keywords.values()):
        if isinstance(value, torch().dtype) or hasattr(value, "dtype"):
            dtype = getattr(value, "dtype", value)
        else:
            require_device(value)
    return converted(x, dtype or x.dtype, recorder().dialect) if copy else cast(x, dtype)


def _filled(x: Any, shape: Any, value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    require_device(device)
    if shape is None:
        return f.full_like(x, value, dtype=dtype)
    return recorder().call("full", (shape, value), {"dtype": dtype or x.dtype})


def _flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = (axis_of(x, start_dim), axis_of(x, end_dim) + 1) if x.ndim else (0, 0)
    require(start < end or not x.ndim, "start_dim cannot come after end_dim")
    return f.reshape(x, (*x.shape[:start], product(x.shape[start:end]), *x.shape[end:]))


def _view(x: Any, *shape: Any) -> Any:
    covers(not any(isinstance(each, torch().dtype) for each in shape), "a view as another dtype")
    result = f.reshape(x, spread(shape))
    is_copy = real_part(x)._strides is not None and real_part(result)._storage is not real_part(x)._storage
    require(not is_copy, f"the strides of {x} allow no view of that shape: use reshape")
    return result


def _expand(x: Any, *shape: Any) -> Any:
    shape = spread(shape)
    return f.broadcast_to(x, [x.shape[n - len(shape)] if extent == -1 else extent for n, extent in enumerate(shape)])


def _split(x: Any, split_size: Any, dim: int = 0) -> Any:
    extent = x.shape[dim]
    cuts = (
        [*range(0, max(1, extent), split_size), extent] if isinstance(split_size, int) else [0, *accumulate(split_size)]
    )
    require(cuts[-1] == extent, f"the sizes must add up to {extent}")
    return tuple(along(x, dim, start, stop) for start, stop in pairwise(cuts))


def _chunk(x: Any, chunks: int, dim: int = 0) -> Any:
    require(chunks > 0, "the number of chunks must be positive")
    return _split(x, [0] * chunks if x.shape[dim] == 0 else -(-x.shape[dim] // chunks), dim)


def _narrow(x: Any, dim: int, start: int, length: int) -> Any:
    start = start + x.shape[dim] if start < 0 else start
    require(start >= 0 and 0 <= length <= x.shape[dim] - start, "the range does not fit its axis")
    return along(x, dim, start, start + length)


def _gather(x: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Any:
    require_nonnegative(index)
    part = x[tuple(slice(None if n == axis_of(x, dim) else extent) for n, extent in enumerate(index.shape))]
    return f.take_along_axis(part, index, dim)


def _view_as_complex(x: Any) -> Any:
    require(
        x.shape[-1:] == (2,) and x.dtype in (torch().float32, torch().float64), "the last axis must hold two floats"
    )
    return TracedComplex(x[..., 0], x[..., 1], x)


def _view_as_real(z: Any) -> Any:
    """Unless the pairs are in memory already this is a copy, so neither may be used once the other has changed."""
    if isinstance(stored := in_memory(z), TracedArray):
        return stored[...]
    pairs = row_major_copy(f.stack(z.parts, axis=-1))
    for part in z.parts:
        pairs._storage.join(part._storage)
    return pairs


def _cat(tensors: Any, dim: int = 0) -> Any:
    return f.concat(tensors, dim)


def _repeat(x: Any, *counts: Any) -> Any:
    require(len(spread(counts)) >= x.ndim, f"repeat needs a count for each axis of {x}")
    return shapes.tile(x, spread(counts))


def _read_only(view: Any, source: Any) -> Any:
    """PyTorch's conjugate is a view. This is a copy, so it takes no write, and cannot be used after one to `source`."""
    for part, other in zip(view.parts, source.parts, strict=True):
        part._is_read_only = True
        other._storage.join(part._storage)
    return view


NEW: dict[str, Function] = {
    "cat": _cat,
    "clone": copy.deepcopy,
    "concat": _cat,
    "empty_like": lambda x, **keywords: _filled(x, None, 0, **keywords),
    "flip": lambda x, *dims, **keywords: f.flip(x, spread((*dims, *keywords.values()))),
    "full_like": lambda x, fill_value, **keywords: _filled(x, None, fill_value, **keywords),
    "gather": _gather,
    "hstack": lambda tensors: shapes.hstack(tensors),
    "index_select": lambda x, dim, index: f.take(x, require_nonnegative(f.reshape(index, (-1,))), dim),
    "new_full": _filled,
    "new_ones": lambda x, *size, **keywords: _filled(x, spread(size), 1, **keywords),
    "new_zeros": lambda x, *size, **keywords: _filled(x, spread(size), 0, **keywords),
    "ones_like": lambda x, **keywords: _filled(x, None, 1, **keywords),
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "roll": lambda x, shifts, dims=None: shapes.roll(x, shifts, listed_axes(dims)),
    "stack": lambda tensors, dim=0: f.stack(tensors, dim),
    "tile": lambda x, *dims: shapes.tile(x, spread(dims)),
    "tril": lambda x, diagonal=0: shapes.tril(x, diagonal),
    "triu": lambda x, diagonal=0: shapes.triu(x, diagonal),
    "vstack": lambda tensors: shapes.vstack(tensors),
    "zeros_like": lambda x, **keywords: _filled(x, None, 0, **keywords),
}
OTHERS: dict[str, Function] = {
    "broadcast_to": _expand,
    "chunk": _chunk,
    "conj": lambda x: _read_only(COMPOSED["conjugate"](x), x) if is_complex(x) else x,
    "contiguous": contiguous,
    "copy_": lambda x, src: overwrite(x, src),
    "cpu": lambda x: to(x, "cpu"),
    "detach": lambda x: x[...],
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: shapes.diagonal_view(x, offset, dim1, dim2, is_read_only=False),
    "dim": lambda x: x.ndim,
    "expand": _expand,
    "expand_as": lambda x, other: f.broadcast_to(x, other.shape),
    "fill_": overwrite,
    "flatten": _flatten,
    "is_complex": is_complex,
    "is_floating_point": lambda x: any_dtype(x.dtype).is_float,
    "item": lambda x: x._number(),
    "meshgrid": _meshgrid,
    "movedim": f.moveaxis,
    "narrow": _narrow,
    "nonzero": _nonzero,
    "numel": lambda x: product(x.shape),
    "permute": lambda x, *dims, **keywords: f.permute_dims(x, spread((*dims, *keywords.values()))),
    "reshape": lambda x, *shape: f.reshape(x, spread(shape)),
    "reshape_as": lambda x, other: f.reshape(x, other.shape),
    "select": lambda x, dim, index: f.moveaxis(x, dim, 0)[index],
    "split": _split,
    "squeeze": lambda x, dim=None: f.squeeze(x, [n for n in as_axes(dim, x.ndim) if x.shape[n] == 1]),
    "swapaxes": lambda x, axis0, axis1: shapes.swapaxes(x, axis0, axis1),
    "t": lambda x: x.T if x.ndim < 3 else require(False, "t needs at most two axes"),
    "to": to,
    "transpose": lambda x, dim0, dim1: shapes.swapaxes(x, dim0, dim1),
    "type_as": lambda x, other: to(x, other.dtype),
    "unbind": lambda x, dim=0: tuple(f.moveaxis(x, dim, 0)),
    "unflatten": lambda x, dim, sizes: f.reshape(
        x, (*x.shape[: axis_of(x, dim)], *sizes, *x.shape[axis_of(x, dim) + 1 :])
    ),
    "unfold": _unfold,
    "unsqueeze": lambda x, dim: f.expand_dims(x, dim),
    "view": _view,
    "view_as": lambda x, other: _view(x, other.shape),
    "view_as_complex": _view_as_complex,
    "view_as_real": _view_as_real,
    "zero_": lambda x: overwrite(x, 0),
}
