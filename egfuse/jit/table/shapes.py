"""NumPy's functions that rearrange, join, split and pad arrays."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from egfuse.graph.functions.calls import Call
from egfuse.graph.functions.promotion import common_shape
from egfuse.ir.builders import view
from egfuse.ir.extents import as_axes, as_axis
from egfuse.ir.terms import coordinates
from egfuse.jit.table.creation import offsets
from egfuse.jit.table.entries import (
    Array,
    Arrays,
    asarray,
    asked,
    cast,
    contiguous,
    covers,
    entry,
    f,
    fresh,
    has_traced,
    operand,
    require,
    row_major_copy,
    viewed,
)
from egfuse.support.errors import located


def listed(value: Any) -> Any:
    """Shapes, axes and widths may come as arrays."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def axis_of(a: Any, axis: Any) -> int:
    with located(f"an axis of {a}"):
        return as_axis(axis, a.ndim)


def along(a: Any, axis: int, start: Any = None, stop: Any = None, step: Any = None) -> Any:
    return a[(*[slice(None)] * axis_of(a, axis), slice(start, stop, step))]


def flat_if_none(a: Any, axis: Any) -> tuple[Any, int]:
    return (f.reshape(a, (a.size,)), 0) if axis is None else (a, axis_of(a, axis))


@entry(is_new=False)
def reshape(a: Array, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    covers(order in ("C", "F", None), f"the order {order}")
    if order == "F":
        return reshape(a.T, np.atleast_1d(shape)[::-1], copy=copy).T
    result = f.reshape(row_major_copy(a) if copy else a, listed(shape))
    covers(copy is not False or result.real._storage is a.real._storage, "a reshape that may need a copy")
    return result


@entry(is_new=False)
def ravel(a: Array, order: Any = "C") -> Any:
    covers(order in ("C", "F", None), f"the order {order}")
    return f.reshape(contiguous(a.T if order == "F" else a), (a.size,))


@entry(is_new=False)
def transpose(a: Array, axes: Any = None) -> Any:
    return a.T if axes is None else f.permute_dims(a, listed(axes))


@entry("matrix_transpose", "linalg.matrix_transpose", is_new=False)
def matrix_transpose(x: Array, /) -> Any:
    return x.mT


@entry(is_new=False)
def swapaxes(a: Array, axis1: int, axis2: int) -> Any:
    exchanged = {axis_of(a, axis1): axis2, axis_of(a, axis2): axis1}
    return f.permute_dims(a, [exchanged.get(axis, axis) for axis in range(a.ndim)])


@entry(is_new=False)
def moveaxis(a: Array, source: Any, destination: Any) -> Any:
    return f.moveaxis(a, listed(source), listed(destination))


@entry(is_new=False)
def rollaxis(a: Array, axis: int, start: int = 0) -> Any:
    require(-a.ndim <= start <= a.ndim, "start is out of range")
    axis, start = axis_of(a, axis), start + a.ndim if start < 0 else start
    return f.moveaxis(a, axis, start - 1 if axis < start else start)


@entry(is_new=False)
def squeeze(a: Array, axis: Any = None) -> Any:
    return f.squeeze(a, [n for n, extent in enumerate(a.shape) if extent == 1] if axis is None else axis)


@entry(is_new=False)
def expand_dims(a: Array, axis: Any = 0) -> Any:
    return f.expand_dims(a, axis)


def _one_or_all(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


@entry(is_new=False)
def atleast_1d(*arys: Arrays) -> Any:
    return _one_or_all([a if a.ndim else a[None] for a in arys])


@entry(is_new=False)
def atleast_2d(*arys: Arrays) -> Any:
    return _one_or_all([a if a.ndim > 1 else a[(None,) * (2 - a.ndim)] for a in arys])


@entry(is_new=False)
def atleast_3d(*arys: Arrays) -> Any:
    return _one_or_all([a if a.ndim > 2 else atleast_2d(a)[..., None] for a in arys])


@entry(is_new=False)
def broadcast_to(array: Array, shape: Any, subok: bool = False) -> Any:
    return f.broadcast_to(array, listed(shape))


@entry(is_new=False)
def broadcast_arrays(*args: Arrays, subok: bool = False) -> Any:
    with located("broadcast_arrays"):
        shape = common_shape(Call("broadcast_arrays", ()), [a.shape for a in args])
    return tuple(a if a.shape == shape else f.broadcast_to(a, shape) for a in args)


@entry(is_new=False)
def flip(m: Array, axis: Any = None) -> Any:
    return f.flip(m, axis)


@entry(is_new=False)
def flipud(m: Array) -> Any:
    return f.flip(m, 0)


@entry(is_new=False)
def fliplr(m: Array) -> Any:
    return f.flip(m, 1)


@entry(is_new=False)
def rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Any:
    for _ in range(k % 4):
        m = swapaxes(f.flip(m, axes[1]), *axes)
    return m[...]


@entry()
def roll(a: Array, shift: Any, axis: Any = None) -> Any:
    """Two slices side by side are read as vectors, where an index that wraps round is not."""
    covers(not has_traced(shift), "a traced shift")
    flat, _ = flat_if_none(a, axis if axis is None else 0)
    for distance, each in asked(np.broadcast, shift, 0 if axis is None else axis):
        if distance := int(distance) % (flat.shape[axis_of(flat, each)] or 1):
            flat = f.concat([along(flat, each, -distance), along(flat, each, None, -distance)], each)
    return f.reshape(flat, a.shape)


@entry("fft.fftshift")
def fftshift(x: Array, axes: Any = None, *, sign: int = 1) -> Any:
    chosen = as_axes(listed(axes), x.ndim)
    return roll(x, [sign * (x.shape[axis] // 2) for axis in chosen], chosen)


@entry("fft.ifftshift")
def ifftshift(x: Array, axes: Any = None) -> Any:
    return fftshift(x, axes, sign=-1)


@entry()
def concatenate(arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Any:
    if axis is None and dtype is None:  # a Python number takes the dtype of the arrays
        common = np.result_type(*map(operand, arrays))
        return f.concat([cast(asarray(a), common) for a in arrays], None)
    arrays = list(map(asarray, arrays))
    require(dtype is None or all(np.can_cast(a.dtype, dtype, "same_kind") for a in arrays), "the cast is not same_kind")
    return f.concat([cast(a, dtype) for a in arrays], axis)


@entry()
def stack(arrays: Arrays, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Any:
    return concatenate([f.expand_dims(a, axis) for a in arrays], axis, dtype=dtype)


@entry()
def vstack(tup: Arrays, *, dtype: Any = None) -> Any:
    return concatenate(list(map(atleast_2d, tup)), 0, dtype=dtype)


@entry()
def hstack(tup: Arrays, *, dtype: Any = None) -> Any:
    return concatenate(list(map(atleast_1d, tup)), int(tup[0].ndim > 1), dtype=dtype)


@entry()
def dstack(tup: Arrays) -> Any:
    return concatenate(list(map(atleast_3d, tup)), 2)


@entry()
def column_stack(tup: Arrays) -> Any:
    return concatenate([a if a.ndim > 1 else atleast_2d(a).T for a in tup], 1)


@entry()
def append(arr: Array, values: Array, axis: Any = None) -> Any:
    return f.concat([arr, values], axis)


@entry(is_new=False)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> Any:
    if isinstance(cuts := listed(indices_or_sections), int):
        require(cuts > 0, "the number of sections must be positive")
        size, extra = divmod(ary.shape[axis], cuts)
        cuts = accumulate(size + (n < extra) for n in range(cuts - 1))
    return [along(ary, axis, start, stop) for start, stop in pairwise([0, *cuts, None])]


@entry(is_new=False)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> Any:
    count = listed(indices_or_sections)
    require(not isinstance(count, int) or (count and ary.shape[axis] % count == 0), "the sections would not be equal")
    return array_split(ary, indices_or_sections, axis)


@entry(is_new=False)
def hsplit(ary: Array, indices_or_sections: Any) -> Any:
    return split(ary, indices_or_sections, int(ary.ndim > 1))


@entry(is_new=False)
def vsplit(ary: Array, indices_or_sections: Any) -> Any:
    require(ary.ndim > 1, "vsplit needs two axes")
    return split(ary, indices_or_sections)


@entry(is_new=False)
def dsplit(ary: Array, indices_or_sections: Any) -> Any:
    require(ary.ndim > 2, "dsplit needs three axes")
    return split(ary, indices_or_sections, 2)


@entry(is_new=False)
def apply_along_axis(func1d: Any, axis: int, arr: Array, *args: Any, **keywords: Any) -> Any:
    """The loop over the rows is unrolled."""
    require(arr.size, "apply_along_axis needs elements")
    rows, axis = f.moveaxis(arr, axis, -1), axis_of(arr, axis)
    results = [fresh(asarray(func1d(rows[index], *args, **keywords))) for index in np.ndindex(rows.shape[:-1])]
    first = results[0]
    joined = f.reshape(f.stack([cast(each, first.dtype) for each in results]), (*rows.shape[:-1], *first.shape))
    return fresh(f.moveaxis(joined, range(arr.ndim - 1, joined.ndim), range(axis, axis + first.ndim)))


@entry(is_new=False)
def unstack(x: Array, /, *, axis: int = 0) -> Any:
    return tuple(f.moveaxis(x, axis, 0))


@entry()
def tile(A: Array, reps: Any) -> Any:
    counts = np.atleast_1d(reps).tolist()
    a, counts = A[(None,) * (len(counts) - A.ndim) + (...,)], [1] * (A.ndim - len(counts)) + counts
    pairs = list(zip(counts, a.shape, strict=True))
    repeated = f.broadcast_to(f.expand_dims(a, range(0, 2 * a.ndim, 2)), [n for pair in pairs for n in pair])
    return f.reshape(repeated, [count * extent for count, extent in pairs])


@entry()
def repeat(a: Array, repeats: Any, axis: Any = None) -> Any:
    a, axis = flat_if_none(a, axis)
    if not isinstance(count := listed(repeats), int):
        return f.take(a, asked(np.repeat, np.arange(a.shape[axis]), np.asarray(repeats)), axis)
    before, extent, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    repeated = f.broadcast_to(f.expand_dims(a, axis + 1), (*before, extent, count, *after))
    return f.reshape(repeated, (*before, extent * count, *after))


def _pairs(values: Any, rank: int) -> list[Any]:
    covers(not isinstance(values, dict), "a dict of widths")
    return list(asked(np.broadcast_to, np.asarray(values), (rank, 2)).tolist())


@entry()
def pad(array: Array, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    covers(mode in ("constant", "empty", "edge", "reflect", "symmetric", "wrap"), f"the mode {mode}")
    is_traced = hasattr(constant_values, "_recorder") and not constant_values.ndim
    values = [(constant_values,) * 2] * array.ndim if is_traced else _pairs(constant_values, array.ndim)
    for axis, (before, after) in enumerate(_pairs(pad_width, array.ndim)):
        require(min(before, after) >= 0, "a width cannot be negative")
        extent, skipped = array.shape[axis], int(mode == "reflect")
        shapes = [(*array.shape[:axis], width, *array.shape[axis + 1 :]) for width in (before, after)]
        if mode in ("constant", "empty"):
            ends = [np.full(shapes[n], values[axis][n], array.dtype, like=array) for n in range(2)]
        elif mode == "edge":
            covers(extent, "padding an empty axis")
            ends = [
                f.broadcast_to(along(array, axis, n * (extent - 1), n * (extent - 1) + 1), shapes[n]) for n in (0, 1)
            ]
        else:
            covers(max(before, after) <= extent - skipped, "padding that is wider than its axis")
            source = array if mode == "wrap" else f.flip(array, axis)
            ends = [
                along(source, axis, start, start + width)
                for start, width in [(extent - skipped - before, before), (skipped, after)]
            ]
        array = f.concat([*(ends[:1] if before else ()), array, *(ends[1:] if after else ())], axis)
    return array


@entry("lib.stride_tricks.sliding_window_view", is_new=False)
def sliding_window_view(x: Array, window_shape: Any, axis: Any = None, *, subok: bool = False) -> Any:
    window = np.atleast_1d(window_shape).tolist()
    axes = range(x.ndim) if axis is None else [axis_of(x, each) for each in np.atleast_1d(axis).tolist()]
    require(len(axes) == len(window), "there must be one length of a window for each axis")
    shape, index = list(x.shape), list(coordinates(x.ndim + len(window)))
    for step, (each, length) in enumerate(zip(axes, window, strict=True), x.ndim):
        require(0 < length <= shape[each], "a window must have elements, and fit its axis")
        shape[each], index[each] = shape[each] - length + 1, index[each] + index[step]
    return viewed(x, lambda term: view(term, (*shape, *window), index[: x.ndim]), is_read_only=True)


def diagonal_view(a: Any, offset: int, axis1: int, axis2: int, is_read_only: bool) -> Any:
    require(axis_of(a, axis1) != axis_of(a, axis2), "a diagonal needs two different axes")
    matrices = f.moveaxis(a, (axis1, axis2), (-2, -1))[..., max(0, -offset) :, max(0, offset) :]
    shape, index = (*matrices.shape[:-2], min(matrices.shape[-2:])), coordinates(a.ndim - 1)
    return viewed(matrices, lambda term: view(term, shape, (*index, index[-1])), is_read_only)


@entry(is_new=False)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return diagonal_view(a, offset, axis1, axis2, is_read_only=True)


@entry("linalg.diagonal", is_new=False)
def matrix_diagonal(x: Array, /, *, offset: int = 0) -> Any:
    return diagonal(x, offset, -2, -1)


@entry(is_new=False)
def diag(v: Array, k: int = 0) -> Any:
    require(v.ndim in (1, 2), "diag needs one axis or two")
    if v.ndim == 2:
        return diagonal(v, k)
    columns = f.pad(v, (max(0, k), max(0, -k)))
    return f.where(offsets(*columns.shape * 2) == k, columns, asarray(np.zeros((), v.dtype)))


@entry()
def diagflat(v: Array, k: int = 0) -> Any:
    return diag(f.reshape(v, (v.size,)), k)


@entry()
def tril(m: Array, k: int = 0) -> Any:
    return f.where(offsets(*(m.shape * 2)[-2:]) <= k, m, f.zeros_like(m))


@entry()
def triu(m: Array, k: int = 0) -> Any:
    return f.where(offsets(*(m.shape * 2)[-2:]) >= k, m, f.zeros_like(m))
