"""Tensors that are made from numbers alone outside a trace, such as `eg.arange(5) / 2`.

Nothing says which library they belong to, and they may yet join a hand-built fusion. So each remembers the call that
made it, and is made again in the library of the array that it meets.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from egfuse.graph.functions.calls import flattened
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import DType, as_dtype
from egfuse.ir.terms import postorder
from egfuse.support.frames import is_subscript


class Recipe(NamedTuple):
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    function: Callable[..., Any] | None = None  # the operator or the ufunc that was called, if any


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Arguments of a call, with `change` applied to each item of the tuples, lists and dicts among them."""
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(item, change) for item in value)
    return change(value)


class Constant(Tensor):
    """Once it is written to, it is one array for good, and so is each tensor that was made from it."""

    __slots__ = ("__weakref__", "_array", "_recipe", "_users")

    def __init__(self, tensor: Tensor, recipe: Recipe) -> None:
        super().__init__(tensor.term, None, tensor.weak, tensor.conditions)
        self._recipe = recipe
        self._array: Any = None
        self._users: WeakValueDictionary[int, Constant] = WeakValueDictionary()
        for operand in self._operands():
            operand._users[id(self)] = self

    def _operands(self) -> list[Constant]:
        given = () if self._array is not None else flattened((*self._recipe.args, *self._recipe.kwargs.values()))
        return [x for x in given if type(x) is Constant]

    @property
    def dtype(self) -> DType:
        return self.term.dtype if self._array is None else as_dtype(self._array.dtype)

    def _operator(self, name: str, function: Callable[..., Any] | None, operands: Sequence[Any]) -> Any:
        return _eager().call(Recipe(name, operands, {}, function))

    def _in_place(self, name: str, function: Callable[..., Any], other: Any) -> Any:
        return _eager().write(self, function, other)

    def __setitem__(self, key: Any, value: Any) -> None:
        _eager().assign(self, key, value)

    def __len__(self) -> int:
        """In `tensor[constant]`, PyTorch asks for this, and takes a short sequence for a tuple of indices."""
        if is_subscript(sys._getframe(1)):
            raise TypeError("a tensor is no sequence of indices")
        return super().__len__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(_eager().as_arrays(self), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if _eager().array_in((*inputs, *keywords.values())) is None:
            return super().__array_ufunc__(ufunc, method, *inputs, **keywords)
        return _eager().natively(getattr(ufunc, method), inputs, keywords)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if _eager().array_in((*args, *kwargs.values())) is None:
            return super().__array_function__(function, types, args, kwargs)
        return _eager().natively(function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _eager().array_in((*args, *(kwargs or {}).values())) is None:
            return super().__torch_function__(function)
        return _eager().natively(function, args, kwargs or {})


def _eager() -> Any:
    from egfuse.jit import eager  # it is built on this module

    return eager


def replay(constant: Constant, call: Callable[..., Any]) -> Any:
    """`constant`, as `call(name, args, kwargs, function)` makes it."""
    made: dict[int, Any] = {}
    known = {id(constant): constant}

    def operands(key: int) -> list[int]:
        found = {id(operand): operand for operand in known[key]._operands()}
        known.update(found)
        return list(found)

    for key in postorder([id(constant)], operands):  # by id, since `==` builds a tensor
        name, args, kwargs, function = known[key]._recipe
        if (array := known[key]._array) is None:
            array = call(name, *mapped((args, kwargs), lambda x: made[id(x)] if type(x) is Constant else x), function)
        made[key] = array
    return made[id(constant)]
