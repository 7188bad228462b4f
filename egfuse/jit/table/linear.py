"""NumPy's products, norms and covariances."""

from __future__ import annotations

import math
import string
from functools import reduce
from typing import Any

import numpy as np

from egfuse.ir.extents import as_axes
from egfuse.jit.arrays import each_part
from egfuse.jit.table.entries import Array, Arrays, asarray, cast, covers, entry, f, fresh, into, require
from egfuse.jit.table.library_calls import library_call
from egfuse.jit.table.reductions import squared
from egfuse.jit.table.shapes import listed

_MOST_TAPS = 32  # of a convolution that is written out as a sum of slices, which fuses with its neighbours


@entry()
def dot(a: Array, b: Array, out: Any = None) -> Any:
    return f.tensordot(a, b, (-1, max(0, b.ndim - 2))) if a.ndim and b.ndim else a * b


@entry()
def inner(a: Array, b: Array, /) -> Any:
    return f.tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@entry()
def vdot(a: Array, b: Array, /) -> Any:
    return f.vecdot(f.reshape(a, (a.size,)), f.reshape(b, (b.size,)))


@entry("outer", "linalg.outer")
def outer(a: Array, b: Array, out: Any = None) -> Any:
    return f.reshape(a, (a.size, 1)) * f.reshape(b, (b.size,))


@entry("tensordot", "linalg.tensordot")
def tensordot(a: Array, b: Array, axes: Any = 2) -> Any:
    return asarray(f.tensordot(a, b, listed(axes)))


@entry("linalg.matmul")
def matmul(x1: Array, x2: Array, /) -> Any:
    return x1 @ x2


@entry("linalg.vecdot")
def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Any:
    return f.vecdot(x1, x2, axis=axis)


@entry("linalg.multi_dot")
def multi_dot(arrays: Arrays, *, out: Any = None) -> Any:
    return reduce(dot, arrays)


@entry("linalg.matrix_power", is_new=False)
def matrix_power(a: Array, n: int) -> Any:
    require(a.ndim > 1 and a.shape[-1] == a.shape[-2], "the matrices must be square")
    if n < 2:
        identity = f.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype, like=a), a.shape)
        return a if n == 1 else matrix_power(np.linalg.inv(a), -n) if n else fresh(identity)
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@entry(is_new=False)
def einsum(*operands: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Any:
    """Of one operand, with nothing to sum, it gives a view."""
    if not isinstance(operands[0], str):  # each array is followed by the numbers of its axes
        letters = string.ascii_uppercase + string.ascii_lowercase
        labels = ["".join("..." if n is ... else letters[n] for n in each) for each in (*operands[1::2], operands[-1])]
        output = f"->{labels[-1]}" if len(operands) % 2 else ""
        operands = (",".join(labels[:-1]) + output, *operands[:-1:2])
    arrays = [asarray(x) for x in operands[1:]]
    require(dtype is None or all(np.can_cast(x.dtype, dtype) for x in arrays), f"the cast to {dtype} is not safe")
    result = f.einsum(operands[0], *(cast(x, dtype) for x in arrays))
    return result if out is None else into(out, result)


@entry()
def kron(a: Array, b: Array) -> Any:
    rank = max(a.ndim, b.ndim)
    a, b = (x[(*[None] * (rank - x.ndim), ...)] for x in (a, b))
    product = f.expand_dims(a, range(1, 2 * rank, 2)) * f.expand_dims(b, range(0, 2 * rank, 2))
    return f.reshape(product, [m * n for m, n in zip(a.shape, b.shape, strict=True)])


@entry("cross", "linalg.cross")
def cross(a: Array, b: Array, *, axis: int = -1) -> Any:
    covers(a.shape[axis] == b.shape[axis] == 3, "a cross product of other than three elements")
    (a0, a1, a2), (b0, b1, b2) = f.moveaxis(a, axis, 0), f.moveaxis(b, axis, 0)
    return f.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis)


@entry()
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@entry("linalg.trace")
def matrix_trace(x: Array, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return trace(x, offset, -2, -1, dtype)


@entry("linalg.vector_norm")
def vector_norm(x: Array, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    covers(isinstance(ord := listed(ord), int | float) and x.size, f"the norm {ord} of {x}")
    x = cast(x, np.float64) if x.dtype.kind in "biu" else x
    if abs(ord) == math.inf:
        return (f.max if ord > 0 else f.min)(abs(x), axis, keepdims=keepdims)
    sizes = squared(x) if ord == 2 else f.astype(x != 0, x.real.dtype) if ord == 0 else abs(x) ** ord
    total = f.sum(sizes, axis, keepdims=keepdims)
    return f.sqrt(total) if ord == 2 else total if ord in (0, 1) else total ** (1 / ord)


@entry("linalg.norm")
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = as_axes(axis, x.ndim)
    if (ord is None and (axis is None or len(axes) < 3)) or (ord == "fro" and len(axes) == 2) or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None or len(axes) > 1 else ord)
    covers(len(axes) == 2 and ord in (1, -1, math.inf, -math.inf), f"the norm {ord}")
    sums = vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    return (f.max if ord > 0 else f.min)(sums, axes, keepdims=keepdims)


@entry("linalg.matrix_norm")
def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@entry("linalg.lstsq", is_new=False)
def lstsq(a: Array, b: Array, rcond: Any = None) -> Any:
    """The residuals are empty unless the rank is full, so they are a selection, as `x[mask]` is."""
    solution, residuals, is_given, rank, singular = library_call("linalg.lstsq", _padded_lstsq, (a, b, rcond), {})
    return solution, residuals[is_given], rank, singular


def _padded_lstsq(a: Any, b: Any, rcond: Any) -> Any:
    solution, residuals, rank, singular = np.linalg.lstsq(a, b, rcond)
    columns = math.prod(b.shape[1:])
    return solution, np.resize(residuals, columns), np.full(columns, residuals.size > 0), rank, singular


@entry()
def cov(m: Array, y: Array = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Any:
    given = [x for x in (m, y) if x is not None]
    covers(all(x.ndim in (1, 2) and x.size and (rowvar or x.shape[0] > 1) for x in given), "this covariance")
    dtype = np.result_type(*given, np.float64)
    rows = f.concat([cast(x[None] if x.ndim == 1 else x if rowvar else x.T, dtype) for x in given])
    centred = rows - f.mean(rows, 1, keepdims=True)
    freedom = max(0, rows.shape[1] - (int(not bias) if ddof is None else ddof))
    return np.squeeze(centred @ np.conjugate(centred).T / float(freedom))


@entry()
def corrcoef(x: Array, y: Array = None, rowvar: bool = True) -> Any:
    if not (covariance := cov(x, y, rowvar)).ndim:
        return covariance / covariance
    deviations = f.sqrt(np.diagonal(covariance).real)
    return each_part(covariance / deviations[:, None] / deviations, lambda part: f.clip(part, -1, 1))


@entry()
def convolve(a: Array, v: Array, mode: str = "full") -> Any:
    covers(a.ndim == v.ndim == 1 and a.size and v.size and mode in ("full", "same", "valid"), "this convolution")
    a, v = (cast(x, np.result_type(a, v)) for x in ((a, v) if a.size >= v.size else (v, a)))
    covers(v.size <= _MOST_TAPS and a.dtype.itemsize >= 4, "a long convolution")
    last = v.size - 1
    start, end = {"full": (0, 0), "same": (last // 2, last - last // 2), "valid": (last, last)}[mode]
    return reduce(f.add, (f.pad(a * v[n], (n - start, last - n - end)) for n in range(v.size)))


@entry()
def correlate(a: Array, v: Array, mode: str = "valid") -> Any:
    covers(a.ndim == v.ndim == 1 and a.size >= v.size, "this correlation")
    return convolve(a, cast(np.conjugate(v), v.dtype)[::-1], mode)
