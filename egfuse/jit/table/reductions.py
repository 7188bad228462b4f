"""NumPy's reductions and scans, with their `nan` forms. `x[mask]` is reduced as `x` is with `where=mask`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from egfuse.graph.complex_numbers import is_complex
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import as_dtype
from egfuse.ir.extents import as_axes
from egfuse.jit.arrays import selection, unwrapped
from egfuse.jit.table.entries import (
    Array,
    Function,
    asarray,
    cast,
    covers,
    create,
    entry,
    f,
    fresh,
    recorder,
    require,
    result_dtype,
)
from egfuse.jit.table.shapes import along, axis_of, flat_if_none
from egfuse.support.errors import located

_MERGES = {"sum": f.add, "prod": f.multiply, "max": f.maximum, "min": f.minimum}


def _reduced_elements(a: Any, axis: Any, keepdims: bool, where: Any) -> tuple[Any, Any, Any]:
    """The array to reduce, its axes, and the mask of the elements that count, or None if all do."""
    whole, mask = selection(a)
    if mask is None:
        return a, axis, None if where is True else f.broadcast_to(cast(asarray(where), np.bool_), a.shape)
    first, last = whole.ndim - len(mask.term.shape), whole.ndim - mask.later
    with located("a reduction of x[mask]"):
        axes = as_axes(axis, first + 1 + mask.later)
    if keepdims or where is not True or first not in axes:
        _ = a.real.term  # raises, since the size of the result depends on the data
    own = [*range(first, last), *(n if n < first else n + last - first - 1 for n in axes if n != first)]
    selects = recorder().new(Tensor(mask.term), whole.real._kind, (), is_elementwise=False)
    return whole, own, f.broadcast_to(selects, whole.shape)


def fold(name: str, a: Any, axis: Any, keepdims: bool, initial: Any = None, where: Any = True) -> Any:
    """egfuse's reduction `name`, in the dtype of `a`."""
    require(name not in ("max", "min") or where is True or initial is not None, "`where` needs an `initial`")
    a, axis, mask = _reduced_elements(a, axis, keepdims, where)
    if a.dtype == np.bool_ and name in ("sum", "prod"):
        name = "max" if name == "sum" else "min"
        initial = name == "min" if initial is None else initial
    covers(not is_complex(a) or name in ("sum", "any", "all"), f"{name} of complex numbers")
    if mask is not None:
        own = as_dtype(a.real.dtype)
        identity = {"max": own.lowest, "min": own.highest}.get(name, name in ("prod", "all"))
        a = f.where(mask, a, create("full", (), identity, dtype=a.dtype))
        if name in ("max", "min") and initial is None:
            recorder().check(unwrapped(~f.any(mask, axis)), f"the mask selects no element for {name}")
    keywords = {"dtype": a.dtype} if name in ("sum", "prod") else {}
    if initial is None:
        return getattr(f, name)(a, axis, keepdims=keepdims, **keywords)
    start = cast(asarray(initial), a.dtype)
    if a.size == 0:
        return f.full_like(f.any(a, axis, keepdims=keepdims), start, dtype=a.dtype)[()]
    return _MERGES[name](getattr(f, name)(a, axis, keepdims=keepdims, **keywords), start)


def _replace_nans(a: Any, filler: Any) -> Any:
    """`a`, with `filler` for each NaN."""
    return a if a.dtype.kind in "biu" else f.where(f.isnan(a), filler, a)


def _accumulating(name: str, filler: int) -> None:
    @entry(name)
    def total(
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        return fold(name, cast(a, result_dtype(name, a, dtype=dtype)), axis, keepdims, initial, where)

    @entry(f"cum{name}")
    def running(a: Array, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        a, axis = flat_if_none(a if a.ndim else a[None], axis)
        covers((dtype := result_dtype(name, a, dtype=dtype)) != np.bool_, "a scan of bools")
        return getattr(f, f"cumulative_{name}")(cast(a, dtype), axis, dtype=dtype)

    @entry(f"cumulative_{name}")
    def cumulative(
        x: Array, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
    ) -> Any:
        require(axis is not None or x.ndim < 2, "an axis is needed, unless the array has just one")
        result = running(x, axis, dtype)
        widths = [(int(include_initial and n == axis_of(result, axis or 0)), 0) for n in range(result.ndim)]
        return f.pad(result, widths, constant_values=filler)

    for prefix, function in ("nan", total), ("nancum", running):
        _without_nans(prefix + name, function, filler)


def _without_nans(name: str, function: Function, filler: int) -> None:
    @entry(name)
    def without_nans(
        a: Array, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **keywords: Any
    ) -> Any:
        return function(_replace_nans(a, filler), axis, dtype, None, *args, **keywords)


def _extreme(name: str, filler: float) -> None:
    @entry(name, f"a{name}")
    def extreme(
        a: Array, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        return fold(name, a, axis, keepdims, initial, where)

    @entry(f"nan{name}")
    def of_numbers(a: Array, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        result = fold(name, _replace_nans(a, filler), axis, keepdims)
        return (
            result if a.dtype.kind in "biu" else f.where(fold("all", f.isnan(a), axis, keepdims), math.nan, result)[()]
        )

    @entry(f"arg{name}")
    def position(a: Array, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return getattr(f, f"arg{name}")(a, axis, keepdims=keepdims)

    @entry(f"nanarg{name}")
    def position_of_number(a: Array, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        recorder().check(unwrapped(f.all(a != a, axis)), f"nanarg{name} met a slice that is all NaN")
        return position(_replace_nans(a, filler), axis, keepdims=keepdims)


def _truth(name: str) -> None:
    @entry(name)
    def truth(a: Array, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
        return fold(name, cast(a, np.bool_), axis, keepdims, None, where)


def moments(a: Any, axis: Any, keepdims: bool, where: Any, skips_nan: bool = False, correction: Any = None) -> Any:
    """The mean of the floats `a`, or their variance if there is a `correction` to subtract from the count."""
    a, axis, mask = _reduced_elements(a, axis, keepdims, where)
    if skips_nan:
        mask = a == a if mask is None else mask & (a == a)
    if mask is None:
        return (
            f.mean(a, axis, keepdims=keepdims)
            if correction is None
            else f.var(a, axis, correction=correction, keepdims=keepdims)
        )
    own = a.real.dtype
    a = a if is_complex(a) else f.astype(a, as_dtype(own).computed)
    count = f.astype(f.sum(mask, axis, keepdims=True), a.real.dtype)
    result = f.sum(f.where(mask, a, 0), axis, keepdims=True) / count
    if correction is not None:
        squares = f.sum(f.where(mask, squared(a - result), 0), axis, keepdims=True)
        result = f.where(count > correction, squares / (count - correction), math.nan if skips_nan else squares / 0)
    result = result if is_complex(result) else f.astype(result, own)
    return result if keepdims else f.squeeze(result, as_axes(axis, a.ndim))[()]


def squared(x: Any) -> Any:
    return f.square(x.real) + f.square(x.imag) if is_complex(x) else f.square(x)


def _averaging(prefix: str) -> None:
    def floats(a: Any, dtype: Any) -> Any:
        covers(dtype is None or (np.issubdtype(dtype, np.floating) and not is_complex(a)), "this dtype")
        return cast(a, result_dtype("mean", a, dtype=dtype))

    @entry(f"{prefix}mean")
    def mean(
        a: Array, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        return moments(floats(a, dtype), axis, keepdims, where, bool(prefix) and a.dtype.kind not in "biu")

    @entry(f"{prefix}var")
    def var(
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        correction: Any = None,
    ) -> Any:
        correction = ddof if correction is None else correction
        return moments(floats(a, dtype), axis, keepdims, where, bool(prefix) and a.dtype.kind not in "biu", correction)

    @entry(f"{prefix}std")
    def std(a: Array, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **keywords: Any) -> Any:
        return f.sqrt(var(a, axis, dtype, None, *args, **keywords))


_accumulating("sum", 0)
_accumulating("prod", 1)
_extreme("max", -math.inf)
_extreme("min", math.inf)
_truth("any")
_truth("all")
_averaging("")
_averaging("nan")


@entry()
def ptp(a: Array, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return fold("max", a, axis, keepdims) - fold("min", a, axis, keepdims)


@entry()
def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(cast(a, np.bool_), axis, keepdims=keepdims)


@entry()
def average(a: Array, axis: Any = None, weights: Array = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    if weights.shape != a.shape:
        covers(isinstance(axis, int) and weights.shape == (a.shape[axis],), "weights of this shape")
        weights = weights[(..., *[None] * (a.ndim - 1 - axis_of(a, axis)))]
    dtype = np.result_type(a.dtype, weights.dtype, *["f8"] * (a.dtype.kind in "biu"))
    weights = f.broadcast_to(cast(weights, dtype), a.shape)
    total = f.sum(weights, axis, keepdims=keepdims)
    recorder().check(unwrapped(total == 0), "the weights of an average sum to zero")
    return f.sum(cast(a, dtype) * weights, axis, keepdims=keepdims) / total


@entry(is_new=False)
def diff(a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None) -> Any:
    require(n >= 0, "the order of a difference cannot be negative")
    if n == 0:
        return a
    shape = (*a.shape[: axis_of(a, axis)], 1, *a.shape[axis_of(a, axis) + 1 :])
    parts = [x if x.ndim else f.broadcast_to(x, shape) for x in (prepend, a, append) if x is not None]
    a = f.concat(parts, axis)
    for _ in range(n):
        a = (f.not_equal if a.dtype == np.bool_ else f.subtract)(along(a, axis, 1), along(a, axis, None, -1))
    return fresh(a)


@entry()
def gradient(f_: Array, /, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    axes = as_axes(axis, f_.ndim)
    steps = list(varargs) * len(axes) if len(varargs) == 1 else list(varargs) or [1.0] * len(axes)
    covers(edge_order == 1 and len(steps) == len(axes) and not any(map(np.ndim, steps)), "this gradient")
    a, slopes = cast(f_, np.float64) if f_.dtype.kind in "iu" else f_, []
    for each, step in zip(axes, steps, strict=True):
        require(a.shape[each] > 1, "a gradient needs two elements along each axis")
        inner = (along(a, each, 2) - along(a, each, None, -2)) / (2.0 * step)
        first, last = (diff(along(a, each, *ends), axis=each) / step for ends in [(0, 2), (-2, None)])
        slopes.append(cast(f.concat([first, inner, last], each), a.dtype))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@entry()
def trapezoid(y: Array, x: Array = None, dx: Any = 1.0, axis: int = -1) -> Any:
    if x is not None:
        dx = diff(x, axis=axis) if x.ndim > 1 else diff(x)[(..., *[None] * (y.ndim - 1 - axis_of(y, axis)))]
    return np.sum(dx * (along(y, axis, 1) + along(y, axis, None, -1)) / 2.0, axis)
