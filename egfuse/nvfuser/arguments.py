"""Checks what a script passes to an op against the op's annotations, and turns it into what the op builds with."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import numpy as np

from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import DType
from egfuse.ir.extents import as_axis
from egfuse.nvfuser.builder import Builder, Operand, Quantity
from egfuse.nvfuser.checks import is_integer, is_list
from egfuse.nvfuser.enums import DataType, own_dtype
from egfuse.nvfuser.errors import BadArgument
from egfuse.nvfuser.ops.table import Axes, Extent, Flags, Integers, Op, Vector
from egfuse.nvfuser.values import Scalar, TensorView, Val
from egfuse.support.errors import Error

# Keywords that other versions of nvFuser have, and what they are called here.
_KEYWORDS = {
    "axes": "dims",
    "axis": "dims",
    "dim": "dims",
    "keep_dim": "keepdim",
    "output_shape": "shape",
    "size": "shape",
    "shape": "new_shape",
    "arg": "fill_value",
    "arg0": "input",
}


_KINDS: dict[Any, tuple[str, Callable[[Any], bool]]] = {
    Tensor: ("a tensor", lambda x: isinstance(x, TensorView)),
    Quantity: ("a scalar", lambda x: isinstance(x, Scalar)),
    Extent: ("a scalar", lambda x: isinstance(x, Scalar)),
    Operand: ("a tensor or a scalar", lambda x: isinstance(x, Val)),
    list[Tensor]: ("a list of tensors", lambda x: is_list(x, lambda each: isinstance(each, TensorView))),
    Vector: ("a list of integers and scalars", lambda x: is_list(x, lambda v: isinstance(v, Scalar) or is_integer(v))),
    Integers: ("a list of integers", lambda x: is_list(x, is_integer)),
    Axes: ("an axis or a list of them", lambda x: is_integer(x) or is_list(x, is_integer)),
    Flags: ("a list of bools", lambda x: is_list(x, is_integer)),
    int: ("an integer", is_integer),
    bool: ("a bool", is_integer),
    DType: ("a DataType", lambda x: isinstance(x, DataType)),
}


SCALAR_KINDS = (Quantity, Extent, Operand)  # a Python number may stand for these


def _is_optional(op: Op, name: str) -> bool:
    return type(None) in get_args(op.signature.parameters[name].annotation)


def kind_of(op: Op, name: str) -> Any:
    annotation = op.signature.parameters[name].annotation
    return get_args(annotation)[0] if _is_optional(op, name) else annotation


def checked(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], constant: Callable[[Any], Val]) -> dict[str, Any]:
    """The arguments by name, in the op's order. Those that are None, or DataType.Null, are left to their defaults."""
    names = op.signature.parameters
    args, kwargs = _modern(op, list(args), {k if k in names else _KEYWORDS.get(k, k): v for k, v in kwargs.items()})
    try:
        given = op.signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise BadArgument(f"{error}; the parameters are {', '.join(names)}") from None
    arguments: dict[str, Any] = {}
    for name, value in given.items():
        if (value is None or value is DataType.Null) and names[name].default is not names[name].empty:
            continue
        if value is None and _is_optional(op, name):
            arguments[name] = None
            continue
        wanted, fits = _KINDS[kind := kind_of(op, name)]
        if kind in SCALAR_KINDS and isinstance(value, int | float | complex | np.number):
            value = constant(value)
        if not fits(value):
            raise BadArgument(f"{name} must be {wanted}, not {value!r:.80}")
        if kind is Extent and not value.draft.dtype.is_integer:
            raise Error(f"{name} must be an integer, not {value.dtype()}")
        arguments[name] = [_extent(x) for x in value] if kind is Vector else _plain(value)
        if kind is Axes:  # nvFuser lets a tensor of no axes be reduced along axis 0
            listed = value if isinstance(value, Sequence) else [value]
            arguments[name] = sorted({as_axis(axis, max(1, arguments["arg"].ndim)) for axis in listed})
    return arguments


def _modern(op: Op, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Overloads and older forms, as the one signature has them."""
    if op.name in ("reshape", "squeeze") and kwargs.pop("original_shape", None) is None:
        lists = [x for x in (*args[1:], *kwargs.values()) if isinstance(x, Sequence)]
        if len(lists) == 2 and len(args) > 1:
            del args[1]
    if len(args) > 1 and isinstance(args[-1], DataType) and "dtype" not in kwargs:
        kwargs["dtype"] = args.pop()
    return args, kwargs


def _extent(value: Any) -> Any:
    """A constant is just its integer."""
    return Builder().index(value.draft) if isinstance(value, Scalar) and value.is_literal else _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, Sequence):
        return [_plain(each) for each in value]
    return value if isinstance(value, Val | DataType | bool) else operator.index(value)


def build(b: Builder, op: Op, arguments: Mapping[str, Any], built: Callable[[Val], Any]) -> tuple[Operand, ...]:
    """The results of `op`, where `built` gives what each value stands for."""

    def converted(value: Any, is_index: bool) -> Any:
        if isinstance(value, list):
            return [converted(each, is_index) for each in value]
        if isinstance(value, Val):
            return b.index(built(value)) if is_index else built(value)
        return own_dtype(value) if isinstance(value, DataType) else value

    results = op.build(b, **{k: converted(v, kind_of(op, k) in (Vector, Extent)) for k, v in arguments.items()})
    return results if isinstance(results, tuple) else (results,)
