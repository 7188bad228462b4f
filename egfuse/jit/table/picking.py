"""NumPy's functions that read or write the elements which indices or masks pick."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from egfuse.jit import arrays
from egfuse.jit.arrays import unwrapped
from egfuse.jit.table.creation import offsets
from egfuse.jit.table.entries import (
    Array,
    Arrays,
    asarray,
    asked,
    cast,
    covers,
    create,
    entry,
    f,
    fresh,
    operand,
    recorder,
    require,
    require_traced,
)
from egfuse.jit.table.shapes import axis_of, flat_if_none
from egfuse.support.errors import Error, user_line


@entry(is_new=False)
def nonzero(a: Array) -> Any:
    """Like `x[mask]`, they can be reduced, and cannot be returned. As indices they stand for the mask."""
    require(a.ndim, "nonzero needs an axis")
    return arrays.nonzero(cast(a, np.bool_))


@entry(is_new=False)
def flatnonzero(a: Array) -> Any:
    return nonzero(f.reshape(a, (a.size,)))[0]


@entry("ix_", is_new=False)
def ix_(*args: Arrays) -> Any:
    require(all(x.ndim == 1 for x in args), "each index of ix_ must have one axis")
    covers(all(x.dtype != np.bool_ for x in args), "ix_ of a mask")
    return np.meshgrid(*args, copy=False, sparse=True, indexing="ij")


@entry(is_new=False)
def diag_indices_from(arr: Array) -> Any:
    require(arr.ndim > 1 and len(set(arr.shape)) == 1, "the array must have two axes or more, all of one extent")
    return np.diag_indices(arr.shape[0], arr.ndim)


@entry(is_new=False)
def tril_indices_from(arr: Array, k: int = 0) -> Any:
    require(arr.ndim == 2, "the array must have two axes")
    return np.tril_indices(arr.shape[0], k, arr.shape[1])


@entry(is_new=False)
def triu_indices_from(arr: Array, k: int = 0) -> Any:
    require(arr.ndim == 2, "the array must have two axes")
    return np.triu_indices(arr.shape[0], k, arr.shape[1])


@entry(is_new=False)
def piecewise(x: Array, condlist: Any, funclist: Any, *args: Any, **keywords: Any) -> Any:
    """Each function gets `x[mask]`, and not all of `x`, since it may reduce what it gets."""
    covers(x.ndim, "piecewise of a number")
    masks = [cast(asarray(each), np.bool_) for each in (condlist if isinstance(condlist, list | tuple) else [condlist])]
    require(len(funclist) - len(masks) in (0, 1), "there must be a function for each condition, and at most one more")
    covers(all(mask.shape == x.shape for mask in masks), "piecewise with conditions of another shape")
    result = f.zeros_like(x)
    for mask, piece in zip([*masks, ~reduce(f.logical_or, masks)], funclist, strict=False):
        result[mask] = piece(x[mask], *args, **keywords) if callable(piece) else piece
    return result


@entry()
def where(condition: Array, x: Any = None, y: Any = None, /) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    return f.where(cast(condition, np.bool_), operand(x), operand(y))


@entry()
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    require(len(condlist) == len(choicelist) > 0, "there must be one choice for each condition")
    choices = [operand(choice) for choice in (*choicelist, default)]
    dtype = np.result_type(*choices)
    result = cast(asarray(choices.pop()), dtype)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = f.where(asarray(condition), cast(asarray(choice), dtype), result)
    return result


@entry()
def take(a: Array, indices: Array, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    require(mode in ("raise", "wrap", "clip"), f"there is no mode {mode!r}")
    a, axis = flat_if_none(a, axis)
    if mode != "raise" or indices.dtype == np.bool_ or not indices.size:
        indices = f.astype(indices, np.int64)
    if mode != "raise":
        indices = indices % a.shape[axis] if mode == "wrap" else f.clip(indices, 0, a.shape[axis] - 1)
    return f.take(a, indices, axis)


@entry()
def take_along_axis(arr: Array, indices: Array, axis: Any = -1) -> Any:
    arr, axis = flat_if_none(arr, axis)
    return f.take_along_axis(arr, indices, axis)


@entry(is_new=False)
def put_along_axis(arr: Any, indices: Array, values: Any, axis: int) -> None:
    require_traced(arr)
    require(indices.ndim == arr.ndim, "the array and the indices must have the same number of axes")
    key = list(np.indices(arr.shape, sparse=True))
    key[axis_of(arr, axis)] = indices
    arr[tuple(key)] = values


@entry(is_new=False)
def put(a: Any, ind: Array, v: Array) -> None:
    require_traced(a)
    covers(v.size in (1, ind.size), "put with values that repeat")
    Flat(a)[f.reshape(ind, (ind.size,))] = f.reshape(v, (v.size,))


class Flat:
    """`x.flat`, to read and assign by index."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array.flatten())

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return fresh(self._array.flatten()[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        elements, key = self._array.flatten(), operand(key) if isinstance(key, list) else key
        if np.ndim(key) > 1:  # NumPy takes the values in order, and does not broadcast them
            key, value = np.ravel(key), np.ravel(asarray(value))
        elements[key] = value
        self._array[...] = f.reshape(elements, self._array.shape)

    def __eq__(self, other: object) -> Any:
        return self._array.flatten() == other

    def __ne__(self, other: object) -> Any:
        return self._array.flatten() != other

    def __array__(self, *_: Any, **__: Any) -> Any:
        return self._array.__array__()


@entry(is_new=False)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Array = None) -> None:
    require_traced(dst)
    src = operand(src)
    asked(np.copyto, np.ones((), dst.dtype), np.ones((), src.dtype) if hasattr(src, "dtype") else src, casting)
    dst[...] = src if where is None else f.where(where, cast(asarray(src), dst.dtype), dst)


@entry(is_new=False)
def putmask(a: Any, /, mask: Array, values: Array) -> None:
    require_traced(a)
    covers(values.size in (1, a.size), "putmask with values that repeat")
    filler = f.reshape(cast(values, a.dtype), a.shape if values.size == a.size else ())
    a[...] = f.where(f.reshape(cast(mask, np.bool_), a.shape), filler, a)


@entry(is_new=False)
def fill_diagonal(a: Any, val: Array) -> None:
    require_traced(a)
    covers(
        a.ndim == 2 and val.size in (1, min(a.shape)), "fill_diagonal, but of a matrix with one value or a diagonal,"
    )
    values = f.reshape(cast(val, a.dtype), (-1,))
    values = values if val.size == 1 else f.pad(values, (0, a.shape[1] - val.size))
    a[...] = f.where(offsets(*a.shape) == 0, values, a)


@entry()
def bincount(x: Array, /, weights: Array = None, minlength: int = 0) -> Any:
    """Its length depends on the data, unless `minlength` settles it."""
    require(x.ndim == 1, "bincount needs one axis")
    if not minlength:
        raise Error(f"the length of np.bincount depends on the data, at {user_line()}: give a minlength that holds all")
    x = f.astype(x, np.int64) if x.dtype == np.bool_ else x
    recorder().check(unwrapped((x < 0) | (x >= minlength)), "a value of bincount is negative, or not below minlength")
    totals = create("zeros", minlength, dtype=np.int64 if weights is None else np.float64)
    return f.scatter_add(totals, x, 1 if weights is None else weights)
