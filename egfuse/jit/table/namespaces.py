"""Modules that stand in for NumPy in a trace, where its own functions would not hand a traced array over.

One is the namespace of the array API standard. The other is NumPy with `asarray` and its kin, which `jit` gives to a
function in place of the `np` that it captures.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from egfuse.jit.constants import mapped
from egfuse.jit.dialects import Dialect
from egfuse.jit.table.dispatch import array_function
from egfuse.jit.table.entries import Function, asarray, cast, covers, has_traced, leaves_of, operand
from egfuse.jit.traced import Traced

_CONVERTING = ("array", "asanyarray", "asarray", "ascontiguousarray", "asfortranarray", "full")
CONVERSIONS = (*_CONVERTING, "c_", "r_")
_CREATING = {*_CONVERTING, "arange", "empty", "eye", "from_dlpack", "linspace", "ones", "zeros"}


class _StandIn(ModuleType):
    """Each attribute is `change` of the name and of the attribute of `module`."""

    def __init__(self, module: Any, change: Callable[[str, Any], Any]) -> None:
        super().__init__(module.__name__)
        self._module, self._change = module, change

    def __getattr__(self, name: str) -> Any:
        return self._change(name, getattr(self._module, name))


def as_in_library(function: Function, dialect: Dialect) -> Function:
    """`function`, called from here. Its results have dtypes that the library has: JAX may have none of 64 bits."""

    def narrowed(x: Any) -> Any:
        return cast(x, dialect.xp.result_type(x.dtype)) if isinstance(x, Traced) else x

    def call(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        return results if dialect.xp is np else mapped(results, narrowed)

    return call


@functools.cache
def _namespace(dialect: Dialect, module: Any, of_numpy: Any) -> ModuleType:
    def change(name: str, own: Any) -> Any:
        namesake: Any = getattr(of_numpy, name, None)
        if isinstance(own, ModuleType):
            return own if name not in ("linalg", "fft") else _namespace(dialect, own, namesake)
        is_dispatched = isinstance(namesake, np.ufunc | type(np.sum))
        if not (is_dispatched or name in _CREATING) or isinstance(own, np.ufunc):
            return own

        def call(*args: Any, **kwargs: Any) -> Any:
            if name not in _CREATING and not has_traced((args, kwargs)):
                return own(*args, **kwargs)
            if isinstance(namesake, np.ufunc):
                return namesake(*args, **kwargs)
            return array_function(namesake, args, kwargs)

        return as_in_library(call, dialect)

    return _StandIn(module, change)


def namespace(dialect: Dialect, api_version: str | None) -> ModuleType:
    np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
    if dialect.is_torch:
        raise AttributeError("a tensor of PyTorch has no __array_namespace__")
    return _namespace(dialect, dialect.xp, np)


def _converting(function: Function) -> Function:
    @functools.wraps(function)
    def convert(*args: Any, **kwargs: Any) -> Any:
        traced = [x for x in leaves_of((args, kwargs)) if isinstance(x, Traced)]
        if not traced or "like" in kwargs or not all(x._kind.dialect.has_scalars and not x.weak for x in traced):
            return function(*args, **kwargs)
        return array_function(function, args, kwargs)

    return convert


class _Joining:
    """`np.r_` or `np.c_`, which is `own`. It gives each part its axes by `raised`, and joins them along `axis`."""

    def __init__(self, own: Any, raised: Function, axis: int) -> None:
        self._own, self._raised, self._axis = own, raised, axis

    def __getitem__(self, key: Any) -> Any:
        if not has_traced(key):
            return self._own[key]
        items = key if isinstance(key, tuple) else (key,)
        covers(not any(isinstance(item, str) for item in items), "np.r_ or np.c_ with a string")
        parts = [np.r_[item] if isinstance(item, slice) else operand(item) for item in items]
        dtype = np.result_type(*parts)  # a Python number takes the dtype of the arrays
        return np.concatenate([self._raised(cast(asarray(part), dtype)) for part in parts], self._axis)


def _as_columns(x: Any) -> Any:
    return x if x.ndim > 1 else np.atleast_2d(x).T


# What stands in for NumPy and its conversions, by the id of each.
CONVERTING: dict[int, Any] = {id(getattr(np, name)): _converting(getattr(np, name)) for name in _CONVERTING}
CONVERTING |= {id(np.r_): _Joining(np.r_, np.atleast_1d, 0), id(np.c_): _Joining(np.c_, _as_columns, -1)}
CONVERTING[id(np)] = _StandIn(np, lambda name, own: CONVERTING.get(id(own), own))
