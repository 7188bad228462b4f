"""PyTorch's reductions, scans, norms and sorts."""

import math
from typing import Any

from egfuse.ir.dtypes import any_dtype
from egfuse.jit.table import shapes
from egfuse.jit.table.entries import Function, cast, covers, f, fresh, require, result_dtype
from egfuse.jit.table.ordering import is_short
from egfuse.jit.table.pytorch.common import listed_axes, torch, widened
from egfuse.jit.table.reductions import diff, fold, moments
from egfuse.jit.table.shapes import axis_of


def _accumulating(name: str) -> Function:
    def total(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        return fold(name, cast(x, dtype or result_dtype("sum", x)), listed_axes(dim), keepdim)

    return total


def _mean(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    result_dtype("mean", x, dtype=dtype)  # it refuses integers
    return moments(cast(x, dtype), listed_axes(dim), keepdim, True)


def _var(x: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None) -> Any:
    result_dtype("mean", x)  # it refuses integers
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    return moments(x, listed_axes(dim), keepdim, True, correction=int(unbiased) if correction is None else correction)


def _std(x: Any, *args: Any, **keywords: Any) -> Any:
    """The variance may be too large for a narrow float where its root is not."""
    return f.astype(f.sqrt(_var(widened(x), *args, **keywords)), x.real.dtype)


def _extreme(name: str) -> Function:
    def extreme(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None or not isinstance(dim, int):
            return fold(name, x, None, False) if dim is None else getattr(f, f"{name}imum")(x, dim)
        results = [getattr(f, prefix + name)(x, dim, keepdims=keepdim) for prefix in ("", "arg")]
        return getattr(torch().return_types, name)(results)

    return extreme


def _sort(x: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    covers(x.ndim and is_short(x, axis_of(x, dim)), "a sort of a long row")
    return torch().return_types.sort([each(x, dim, descending=descending) for each in (f.sort, f.argsort)])


def _topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    covers(x.ndim and x.dtype != torch().bool, "such a tensor")
    require(0 <= k <= x.shape[axis_of(x, dim)], "k is out of range")
    covers(is_short(x, dim) or 64 * k <= x.shape[dim], "a sort of a long row")
    return torch().return_types.topk([each(x, k, dim, largest=largest) for each in (f.top_k, f.argtop_k)])


def _truth(name: str) -> Function:
    def truth(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        return cast(fold(name, x != 0, dim, keepdim), result_dtype(name, x))

    return truth


def _logsumexp(x: Any, dim: Any, keepdim: bool = False) -> Any:
    wide = widened(x := cast(x, result_dtype("exp", x)))
    largest = f.max(wide, dim, keepdims=True)
    largest = f.where(f.isinf(largest), 0, largest)
    total = f.astype(f.log(f.sum(f.exp(wide - largest), dim, keepdims=True)) + largest, x.dtype)
    return total if keepdim else f.squeeze(total, dim)


def norm(x: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None) -> Any:
    covers(p in ("fro", 1, 2, math.inf) and dtype is None and any_dtype(x.dtype).is_float, "this norm")
    sizes = f.square(widened(x)) if p in ("fro", 2) else abs(widened(x))
    total = (f.max if p == math.inf else f.sum)(sizes, listed_axes(dim), keepdims=keepdim)
    return f.astype(f.sqrt(total) if p in ("fro", 2) else total, x.dtype)


def _linalg_norm(x: Any, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    covers(ord is None or isinstance(dim, int), "this norm")
    return norm(x, 2 if ord is None else ord, dim, keepdim)


def _diff(x: Any, n: int = 1, dim: int = -1) -> Any:
    covers(x.dtype != torch().bool, "a difference of bools")
    return fresh(diff(x, n, dim))


NEW: dict[str, Function] = {
    "all": _truth("all"),
    "amax": lambda x, dim=(), keepdim=False: fold("max", x, listed_axes(dim), keepdim),
    "amin": lambda x, dim=(), keepdim=False: fold("min", x, listed_axes(dim), keepdim),
    "any": _truth("any"),
    "argmax": lambda x, dim=None, keepdim=False: f.argmax(x, dim, keepdims=keepdim),
    "argmin": lambda x, dim=None, keepdim=False: f.argmin(x, dim, keepdims=keepdim),
    "argsort": lambda *args, **keywords: _sort(*args, **keywords).indices,
    "count_nonzero": lambda x, dim=None: _accumulating("sum")(x != 0, dim),
    "cumprod": lambda x, dim, *, dtype=None: f.cumulative_prod(cast(x, dtype), dim, dtype=dtype),
    "cumsum": lambda x, dim, *, dtype=None: f.cumulative_sum(cast(x, dtype), dim, dtype=dtype),
    "diff": _diff,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False: norm(x, ord, dim, keepdim),
    "logsumexp": _logsumexp,
    "max": _extreme("max"),
    "mean": _mean,
    "min": _extreme("min"),
    "nansum": lambda x, *args, **keywords: _accumulating("sum")(f.where(x != x, f.zeros_like(x), x), *args, **keywords),
    "norm": norm,
    "prod": _accumulating("prod"),
    "sort": _sort,
    "std": _std,
    "sum": _accumulating("sum"),
    "topk": _topk,
    "trace": lambda x: _accumulating("sum")(shapes.diagonal(x)),
    "var": _var,
}
