"""Tensors that are made from numbers alone outside a trace, such as `eg.arange(5) / 2`.

Nothing says which library they belong to, and they may yet join a hand-built fusion. So each remembers the call that
made it, and is made again in the library of the array that it meets.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from egfuse.graph.functions.calls import flattened
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import DType, as_dtype
from egfuse.ir.terms import postorder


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
    """Once it is written to, it is the `_array` for good, and so is each of its `_users`, which were made from it."""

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
        return [x for x in given if is_constant(x)]

    @property
    def dtype(self) -> DType:
        return self.term.dtype if self._array is None else as_dtype(self._array.dtype)


def is_constant(value: Any) -> bool:
    return issubclass(type(value), Constant)  # `isinstance` would ask a traced array for its `__class__`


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
            array = call(name, *mapped((args, kwargs), lambda x: made[id(x)] if is_constant(x) else x), function)
        made[key] = array
    return made[id(constant)]
