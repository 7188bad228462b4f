"""nvFuser's ops, each a function that builds it from egfuse's. Its annotations say what a script may pass for it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from egfuse.ir.index import Index

Integers = list[int]
Axes = Annotated[list[int], "of the first operand"]
Flags = list[bool]
Vector = Annotated[list[Index], "a script gives integers and scalars"]
Extent = Annotated[Index, "a script gives a scalar"]

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Op:
    name: str
    build: Callable[..., Any]  # takes a `Builder`, and then the arguments
    signature: inspect.Signature  # as scripts call it


OPS: dict[str, Op] = {}


def op(name: str) -> Callable[[Function], Function]:
    def register(build: Function) -> Function:
        parameters = [*inspect.signature(build).parameters.values()][1:]
        OPS[name] = Op(name, build, inspect.Signature(parameters))
        return build

    return register
