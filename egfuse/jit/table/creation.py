"""NumPy's functions that make or convert arrays, or tell of their shapes and dtypes.

Those that take no array are reached through `like=`, or through the array API's namespace.
"""

from __future__ import annotations

import copy as copying
from typing import Any

import numpy as np

from egfuse.graph.complex_numbers import is_complex
from egfuse.ir.index import Expr
from egfuse.jit import promotion
from egfuse.jit.table.entries import (
    Array,
    Arrays,
    asarray,
    asked,
    cast,
    contiguous,
    covers,
    create,
    entry,
    f,
    fresh,
    has_traced,
    operand,
    recorder,
    require,
    row_major_copy,
)
from egfuse.jit.traced import Traced
from egfuse.support.errors import Error, user_line


def require_device(device: Any) -> None:
    if device is not None:
        recorder().names_device = True
        if str(device) != str(own := recorder().device or "cpu") and not (device == getattr(own, "type", None)):
            raise Error(f"a jitted function runs on one device, {own}, and {user_line()} names {device}")


def _laid_out(x: Any, order: Any, kept: Any = None) -> Any:
    """A copy of `x`. The order "K" is that of `kept`."""
    require(order in (None, *"CFAKcfak"), f"the order must be 'C', 'F', 'A' or 'K', not {order!r}")
    if order in ("K", "k", None):
        return copying.deepcopy(x) if kept is None else kept
    return row_major_copy(x) if order in "Cc" else row_major_copy(x.T).T if order in "Ff" else fresh(x)


@entry(is_new=False)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Any:
    require_device(device)
    dtype = dtype if dtype is None else np.dtype(dtype)
    shape = shape.tolist() if isinstance(shape, np.ndarray) else shape
    if isinstance(fill_value, Expr):
        return create("full", shape, fill_value, dtype=dtype)
    filler = (
        fill_value if has_traced(fill_value) else recorder().dialect.xp.full(np.shape(fill_value), fill_value, dtype)
    )
    return _laid_out(f.broadcast_to(cast(asarray(filler), dtype), shape), order or "C")


@entry("zeros", "empty", is_new=False)
def zeros(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Any:
    return full(shape, 0.0, dtype, order, device=device)


@entry(is_new=False)
def ones(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Any:
    return full(shape, 1.0, dtype, order, device=device)


@entry(is_new=False)
def full_like(
    a: Array,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    **keywords: Any,
) -> Any:
    filled = full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype, **keywords)
    if filled.shape != a.shape:
        return filled if order in ("C", "K") and (filled.ndim != a.ndim or order == "C") else fresh(filled)
    like = copying.deepcopy(f.zeros_like(a.real, dtype=filled.dtype))
    like._replace(filled)
    return _laid_out(filled, order, like)


@entry("zeros_like", "empty_like", is_new=False)
def zeros_like(a: Any, *args: Any, **keywords: Any) -> Any:
    return full_like(a, 0, *args, **keywords)


@entry(is_new=False)
def ones_like(a: Any, *args: Any, **keywords: Any) -> Any:
    return full_like(a, 1, *args, **keywords)


@entry(is_new=False)
def arange(start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None) -> Any:
    require_device(device)
    if all(type(end) in (int, Expr, type(None)) for end in (start, stop, step)) and dtype is None:
        return create("arange", start, stop, step)
    return fresh(asarray(asked(recorder().dialect.xp.arange, start, stop, step, dtype=dtype)))


@entry()
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None, device: Any = None
) -> Any:
    require_device(device)
    if not has_traced((start, stop)):
        return asarray(asked(recorder().dialect.xp.linspace, start, stop, num, endpoint, dtype=dtype))
    covers(num > 1 and (dtype is None or np.issubdtype(dtype, np.inexact)), "this linspace")
    start, stop = operand(start), operand(stop)
    span = asarray(stop * 1.0 - start * 1.0)
    steps = create("arange", num)[(slice(None), *[None] * span.ndim)]
    points = cast(steps, span.dtype) * (span / (num - endpoint)) + start
    return cast(f.where(steps == num - 1, stop, points) if endpoint else points, dtype)


def offsets(rows: Any, columns: Any) -> Any:
    """How far each element of a matrix is above the diagonal."""
    return create("arange", columns) - create("arange", rows)[:, None]


@entry()
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, device: Any = None) -> Any:
    return cast(offsets(N, N if M is None else M) == k, zeros((), dtype, device=device).dtype)


@entry(is_new=False)
def array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = "K", ndmin: int = 0, device: Any = None
) -> Any:
    require_device(device)
    if ndmin:
        made = array(object, dtype, copy=copy, order=order)
        return made if made.ndim >= ndmin else made[(None,) * (ndmin - made.ndim)]
    if not has_traced(object):
        made = asarray(asked(recorder().dialect.xp.asarray, object, dtype))
        return made if isinstance(object, np.ndarray) and not copy and made.dtype == object.dtype else fresh(made)
    if isinstance(object, list | tuple) and dtype is not None:  # each item is cast alone, not by way of a common dtype
        object = [array(item, dtype) for item in object]
    converted = cast(x := asarray(object), dtype)
    require(copy is not False or converted is x, "a copy cannot be avoided")
    if copy or converted is not x:
        return _laid_out(converted, order)
    covers(order in (None, "K", "C", "F"), f"the order {order}")
    return contiguous(x) if order == "C" else contiguous(x.T).T if order == "F" else x


@entry("asarray", "asanyarray", "from_dlpack", is_new=False)
def asarray_(a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None) -> Any:
    return array(a, dtype, copy=copy, order=order, device=device)


@entry(is_new=False)
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return np.atleast_1d(asarray_(a, dtype, "C"))


@entry(is_new=False)
def asfortranarray(a: Any, dtype: Any = None) -> Any:
    return np.atleast_1d(asarray_(a, dtype, "F"))


@entry(is_new=False)
def copy(a: Array, order: Any = "K", subok: bool = False) -> Any:
    return _laid_out(a, order)


@entry(is_new=False)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    require_device(device)
    return promotion.converted(x, np.dtype(dtype), recorder().dialect) if copy else cast(x, dtype)


@entry(is_new=False)
def meshgrid(*xi: Arrays, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    require(indexing in ("xy", "ij"), "indexing must be 'xy' or 'ij'")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else list(range(len(xi)))
    grids = [f.reshape(x, [-1 if n == axis else 1 for n in range(len(xi))]) for x, axis in zip(xi, axes, strict=True)]
    return tuple(row_major_copy(x) if copy else x for x in (grids if sparse else np.broadcast_arrays(*grids)))


@entry(is_new=False)
def shape(a: Array) -> Any:
    return a.shape


@entry(is_new=False)
def ndim(a: Array) -> Any:
    return a.ndim


@entry(is_new=False)
def size(a: Array, axis: int | None = None) -> Any:
    return a.size if axis is None else a.shape[axis]


@entry(is_new=False)
def result_type(*arrays_and_dtypes: Any) -> Any:
    def described(x: Any) -> Any:
        return x if not isinstance(x, Traced) else x._kind.type(1) if x.weak else x.dtype

    return asked(recorder().dialect.xp.result_type, *map(described, arrays_and_dtypes))


@entry(is_new=False)
def can_cast(from_: Array, to: Any, casting: Any = "safe") -> Any:
    return np.can_cast(from_.dtype, to, casting)


@entry(is_new=False)
def iscomplexobj(x: Array) -> Any:
    return is_complex(x)


@entry(is_new=False)
def isrealobj(x: Array) -> Any:
    return not is_complex(x)
