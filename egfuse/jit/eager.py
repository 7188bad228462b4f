"""egfuse's functions on plain arrays, so that a function can be run line by line, and is its own reference.

A call is traced alone, which settles its dtype and whether it is a view just as `jit` does. A view is then made of
the argument's own memory, and any other result is computed by the reference, on the host.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from egfuse.graph.functions import calls
from egfuse.graph.functions.calls import flattened
from egfuse.graph.fusion import Fusion
from egfuse.graph.reference import reference
from egfuse.graph.registry import FUNCTIONS
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import DType
from egfuse.jit import layouts
from egfuse.jit.arguments import is_array
from egfuse.jit.arrays import TracedArray, TracedComplex, in_memory, real_part
from egfuse.jit.constants import Constant, Recipe, is_constant, mapped, replay
from egfuse.jit.dialects import Kind, as_complex, as_pairs, device_of, dialect_of, is_complex_array
from egfuse.jit.jax_functions import jax_namesake
from egfuse.jit.promotion import CREATING
from egfuse.jit.recorder import ELEMENTWISE, VIEWS, Recorder
from egfuse.jit.results import viewer
from egfuse.jit.traced import Traced
from egfuse.runtime.arguments import Operand
from egfuse.runtime.arrays.dlpack import is_jax_tracer
from egfuse.runtime.arrays.library import NativeLibrary
from egfuse.runtime.transfer import to_numpy
from egfuse.support.errors import Error, user_line
from egfuse.support.frames import is_subscript

TRACING: ContextVar[Recorder | None] = ContextVar("tracing", default=None)


class EagerConstant(Constant):
    """A constant whose operators, and the functions of NumPy and PyTorch, compute at once if it meets an array."""

    __slots__ = ()

    def _operator(self, name: str, function: Callable[..., Any] | None, operands: Sequence[Any]) -> Any:
        return call(name, operands, {}, function)

    def _in_place(self, name: str, function: Callable[..., Any], other: Any) -> Any:
        """With only numbers it rebinds, since this may be for a hand-built fusion."""
        if self.weak or (like := array_in([self, other])) is None:
            return NotImplemented
        return function(_materialize(self, like), as_arrays(other, like))

    def __setitem__(self, key: Any, value: Any) -> None:
        if TRACING.get() or any(type(x) in (Tensor, TracedArray) for x in flattened([key, value])):
            raise Error(f"the tensor {self} was made outside a trace, and cannot be assigned to, at {user_line()}")
        like = array_in([self, key, value])
        key, value = as_arrays((key, value), like)
        _materialize(self, like)[key] = value

    def __len__(self) -> int:
        """In `tensor[constant]`, PyTorch asks for this, and takes a short sequence for a tuple of indices."""
        if is_subscript(sys._getframe(1)):
            raise TypeError("a tensor is no sequence of indices")
        return super().__len__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(as_arrays(self), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if array_in((*inputs, *keywords.values())) is None:
            return super().__array_ufunc__(ufunc, method, *inputs, **keywords)
        return _call_library(getattr(ufunc, method), inputs, keywords)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if array_in((*args, *kwargs.values())) is None:
            return super().__array_function__(function, types, args, kwargs)
        return _call_library(function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if array_in((*args, *(kwargs or {}).values())) is None:
            return super().__torch_function__(function)
        return _call_library(function, args, kwargs or {})


def array_in(arguments: Sequence[Any]) -> Any:
    """The first array among `arguments`, or None."""
    arrays = (x._array if is_constant(x) else x for x in flattened(arguments))
    return next((array for array in arrays if is_array(array)), None)


def call(name: str, args: Sequence[Any], kwargs: dict[str, Any], function: Callable[..., Any] | None = None) -> Any:
    """A call whose arguments belong to no fusion, unless it is an operator's."""
    recipe = Recipe(name, args, kwargs, function)
    arguments = list(flattened((*args, *kwargs.values())))
    like = array_in(arguments)
    if any(isinstance(x, Tensor) and not is_constant(x) for x in arguments):
        if traced := [x for x in arguments if issubclass(type(x), Traced)]:
            return traced[0]._recorder.call(*recipe)
        return FUNCTIONS[name](*args, **kwargs)
    if like is None and (recorder := TRACING.get()):
        return recorder.call(*recipe)
    if any(map(is_jax_tracer, arguments)):
        return _in_jax(*recipe)
    operands = () if name in CREATING else arguments if name in ELEMENTWISE else list(flattened(args[:1]))
    if like is None and not any(isinstance(x, Tensor) for x in arguments):
        like = next((x for x in operands if isinstance(x, np.generic)), None)
    if like is None:
        return EagerConstant(FUNCTIONS[name](*args, **kwargs), recipe)
    return _run(like, name, as_arrays(args, like), as_arrays(kwargs, like), function)


calls.on_plain_values = call


def as_arrays(value: Any, like: Any = None) -> Any:
    """`value`, with an array of the library of `like`, or of NumPy, for each constant in it."""
    return mapped(value, lambda x: replay(x, partial(_run, like)) if is_constant(x) else x)


def _in_jax(name: str, args: Sequence[Any], kwargs: dict[str, Any], function: Callable[..., Any] | None) -> Any:
    def converted(x: Any) -> Any:
        return replay(x, _in_jax) if is_constant(x) else x.numpy if isinstance(x, DType) else x

    return (function or jax_namesake(name))(*mapped(args, converted), **mapped(kwargs, converted))


def _call_library(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = as_arrays((args, kwargs), array_in((*args, *kwargs.values())))
    return function(*args, **kwargs)


def _run(like: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], function: Callable[..., Any] | None) -> Any:
    if function is not None:
        return function(*args)
    fusion, dialect, operands = Fusion(), dialect_of(like), list[Operand]()
    recorder = Recorder(fusion, dialect)

    def traced(value: Any) -> Any:
        if not is_array(value):
            return value
        operands.append(Operand(f"an argument of {name} at {user_line()}", as_pairs(value)))
        found = operands[-1].describe()
        declared = fusion.input(found.shape, found.dtype, strides=found.strides)
        return recorder.argument(declared, Kind.of(value), is_complex_array(value))

    given = [as_pairs(x) for x in flattened((*args, *kwargs.values())) if is_array(x)]
    result = recorder.call(name, *mapped((args, kwargs), traced))
    part, stored = real_part(result), in_memory(result)
    restored = as_complex if isinstance(result, TracedComplex) else lambda array: array
    is_view = isinstance(stored, TracedArray) and stored._storage.position is not None
    if is_view and isinstance(operands[0].library, NativeLibrary) and result.size:
        viewed = viewer(stored._path, operands[0], {})(operands[0].value)
        if part._is_read_only:
            viewed = viewed.view()
            viewed.flags.writeable = False
        return restored(viewed)
    fusion.updates.clear()
    fusion.output(Tensor(stored.term))
    values = reference(fusion, *map(to_numpy, given))
    if not result._kind.is_array:
        return restored(values).item() if result._kind.is_python else restored(values)[()]
    moving = [] if part._strides is None else layouts.memory_order(result.shape, part._strides)
    order = [*(axis for axis in range(result.ndim) if axis not in moving), *moving, *range(result.ndim, values.ndim)]
    values = values.transpose(order).copy().transpose(np.argsort(order))
    array = restored(dialect.from_numpy(values, device_of(like)))
    if name == "assign":
        args[0][...] = array
    return array


def _materialize(target: Constant, like: Any) -> Any:
    """The array that `target` is from now on. Its views must share it, and all else must not see a write to it."""
    root = target
    while root._array is None and root._recipe.name in (*VIEWS, "getitem"):
        root = root._recipe.args[0]
    pending = [root]
    while pending:
        if (constant := pending.pop(0))._array is None:
            constant._array = as_arrays(constant, like)
            constant.fusion = Fusion()  # its term is out of date, so no other fusion may take it
            pending += constant._users.values()
    return target._array
