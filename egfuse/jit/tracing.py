"""Runs a Python function on tensors in place of its arrays, which records a fusion."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from egfuse import nesting
from egfuse.graph.dtypes import int64
from egfuse.graph.errors import Error
from egfuse.graph.fusion import Fusion
from egfuse.graph.index import Expr
from egfuse.graph.tensor import Tensor
from egfuse.graph.terms import full
from egfuse.jit.arrays import Recorder
from egfuse.jit.dialects import NUMPY
from egfuse.jit.eager import TRACING
from egfuse.jit.instances import is_instance
from egfuse.jit.leaves import (
    Array,
    Leaf,
    Scalar,
    Static,
    is_number,
    is_static,
    leaf_of,
    static,
)
from egfuse.jit.results import TracedProgram, program_of
from egfuse.nesting import Structure
from egfuse.options import Options


@dataclass(frozen=True)
class Trace:
    program: TracedProgram
    inputs: tuple[int, ...]  # the leaves that are the program's arguments
    structure: Structure  # of what the function returned
    returned: tuple[Any, ...]  # its leaves; each tensor is an output
    written: tuple[int, ...]  # the leaves that it changes with in-place operators or item assignment


class Tracer:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._function, self._signature, self._options = function, inspect.signature(function), options

    def plain(self, structure: Structure, leaves: Sequence[Any]) -> tuple[Trace, tuple[Leaf, ...]]:
        """The trace with every extent and int as it is, which defines what the call means."""
        given = tuple(map(leaf_of, self._names(structure), leaves))
        if not any(isinstance(leaf, Scalar) for leaf in given):
            return self.trace(structure, given), given
        fixed = tuple(static(value) if is_number(value) else leaf for value, leaf in zip(leaves, given, strict=True))
        try:
            opened = self.trace(structure, given)
        except Exception:  # it may need a scalar's value, as `math.sqrt` and `if` do; any other error comes again
            opened = None
        if opened is None:
            return self.trace(structure, fixed), fixed
        # Code such as `type(eps) is float` tells a tensor from a number with no error, so the numbers are tried too.
        try:
            plain = self.trace(structure, fixed, like=opened)
        except Exception:  # it uses a number as a tensor, or Python refuses `1 / 0.0`
            return opened, given
        is_alike = opened.structure == plain.structure and _plain_values(opened) == _plain_values(plain)
        return (opened, given) if is_alike and agrees(opened, plain, fixed) else (plain, fixed)

    def trace(self, structure: Structure, leaves: Sequence[Leaf], like: Trace | None = None) -> Trace:
        """A number that is returned where `like` returns a scalar is an output too."""
        fusion, values = Fusion(), []
        recorder = Recorder(fusion, next((leaf.kind.dialect for leaf in leaves if isinstance(leaf, Array)), NUMPY))
        for name, leaf in zip(self._names(structure), leaves, strict=True):
            match leaf:
                case Array(dtype, shape, kind, strides):
                    values.append(recorder.argument(fusion.input(shape, dtype, strides=strides, name=name), kind))
                case Scalar(dtype, kind):
                    values.append(recorder.argument(fusion.scalar(dtype, name=name), kind))
                case Static():
                    values.append(leaf.value)
        args, kwargs = nesting.unflatten(structure, iter(values))
        returned: list[Any] = []
        token = TRACING.set(recorder)
        try:
            returned_structure = nesting.flatten(self._function(*args, **kwargs), returned)
        finally:
            TRACING.reset(token)
        returned = recorder.adopt(returned)
        for position, (result, other) in enumerate(zip(returned, like.returned if like else (), strict=False)):
            if isinstance(other, Tensor) and (is_number(result) or isinstance(result, int | np.bool_)):
                returned[position] = Tensor(full((), result, other.term.dtype))
        for result in returned:
            if not (is_static(result) or isinstance(result, Tensor | float | np.generic | Expr)):
                raise Error(f"{self.name} returns a {type(result).__name__}, which is no tensor or plain value")
        inputs = tuple(position for position, leaf in enumerate(leaves) if not isinstance(leaf, Static))
        assigned, written = list(fusion.updates), []
        for position, declared in zip(inputs, fusion.inputs, strict=True):
            if (latest := values[position].term) is not declared.term:
                fusion.update(declared, Tensor(latest))
                written.append(position)
        program = program_of(fusion, [x for x in returned if isinstance(x, Tensor)], assigned, self._options)
        return Trace(program, inputs, returned_structure, tuple(returned), tuple(written))

    def _names(self, structure: Structure) -> list[str]:
        """A name for each leaf, from the function's parameters."""
        match structure:
            case (_, _, ((_, _, positional), (_, tuple(keywords), by_keyword))):
                try:
                    self._signature.bind(*positional, **dict.fromkeys(keywords))
                except TypeError as error:
                    raise Error(f"the arguments do not fit {self.name}{self._signature}: {error}") from None
        parameters = self._signature.parameters.values()
        heads = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(positional)]
        heads += [
            f"{p.name}_{n}"
            for p in parameters
            if p.kind is p.VAR_POSITIONAL
            for n in range(len(positional) - len(heads))
        ]
        parts = zip((*positional, *by_keyword), (*heads, *keywords), strict=True)
        return [name for part, head in parts for name in nesting.names(part, head)]

    @property
    def name(self) -> str:
        return getattr(self._function, "__name__", "the function")


def _plain_values(trace: Trace) -> list[Static | None]:
    return [None if isinstance(leaf, Tensor) else static(leaf) for leaf in trace.returned]


def _aliases(trace: Trace) -> list[tuple[int | None, bool]]:
    """By leaves, since two traces may take different ones as arguments. The computed arrays count from -1."""
    sources = (*trace.inputs, *range(-1, -1 - len(trace.returned), -1))
    return [(sources[alias.source], alias.is_view) for alias in trace.program.aliases]


def agrees(general: Trace, plain: Trace, given: Sequence[Leaf]) -> bool:
    if _aliases(general) != _aliases(plain):
        return False
    arguments = zip(plain.inputs, plain.program.fusion.arguments, strict=True)
    terms = {position: argument.term for position, argument in arguments}
    for position, leaf in enumerate(given):
        if isinstance(leaf, Static) and position in general.inputs:
            dtype = general.program.fusion.arguments[general.inputs.index(position)].term.dtype
            if dtype is int64 and not int64.lowest <= leaf.value <= int64.highest:
                return False
            terms[position] = full((), leaf.value, dtype)
    return is_instance(general.program.fusion, [terms[position] for position in general.inputs], plain.program.fusion)
