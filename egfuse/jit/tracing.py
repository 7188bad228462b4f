"""Runs a Python function on tensors in place of its arrays, which records a fusion."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from egfuse.compiler.options import Options
from egfuse.graph.fusion import Fusion
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import int64
from egfuse.ir.index import Expr
from egfuse.ir.terms import full
from egfuse.jit import nesting
from egfuse.jit.arguments import Array, Leaf, Same, Scalar, Static, is_number, is_static, leaf_of, static
from egfuse.jit.arrays import Recorder, TracedArray
from egfuse.jit.containers import Changed, changes, containers, contents, store
from egfuse.jit.dialects import NUMPY
from egfuse.jit.eager import TRACING
from egfuse.jit.nesting import Structure
from egfuse.jit.results import Alias, TracedProgram, aliases_of
from egfuse.jit.specialization import specializes_to
from egfuse.support.errors import Error
from egfuse.support.lazy import cached_property


@dataclass(frozen=True)
class Trace:
    program: TracedProgram
    inputs: tuple[int, ...]  # the leaves that are the program's arguments
    structure: Structure  # of what the function returned
    returned: tuple[Any, ...]  # its leaves; each tensor is an output
    written: tuple[int, ...]  # the leaves that it changes with in-place operators or item assignment
    changed: Changed  # the lists and dicts that it changes; their leaves follow those of its result in `returned`
    has_only_floats: bool  # so that it is the same under any default dtype

    @cached_property
    def _returns_only_outputs(self) -> bool:
        return not self.changed and all(isinstance(leaf, Tensor) for leaf in self.returned)

    def rebuilt(self, results: Any, arguments: Any, leaves: Sequence[Any]) -> Any:
        """What the function returns for `arguments`, whose `leaves` gave the program's `results`."""
        outputs = iter((results,) if len(self.program.fusion.results) == 1 else results)
        if self._returns_only_outputs:
            return nesting.unflatten(self.structure, outputs)
        returned = (next(outputs) if isinstance(leaf, Tensor) else leaf for leaf in self.returned)
        if not self.changed:
            return nesting.unflatten(self.structure, returned)
        values = list(leaves)
        for leaf, value in zip(self.returned, returned, strict=True):
            if isinstance(leaf, TracedArray) and not leaf._kind.is_array:
                value = leaf._kind.type(value.item())
            values.append(values[value.position] if isinstance(value, Same) else value)
        result = nesting.unflatten(self.structure, returned_values := iter(values[len(leaves) :]))
        store(arguments, self.changed, returned_values)
        return result


class Tracer:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._function, self._signature, self._options = function, inspect.signature(function), options
        self.name: str = getattr(function, "__name__", "the function")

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
        is_alike = _visible(opened) == _visible(plain)
        return (opened, given) if is_alike and agrees(opened, plain, fixed) else (plain, fixed)

    def once(self, structure: Structure, leaves: Sequence[Any]) -> Trace:
        """With every number as it is, so that the function runs once, and sees what it would see unjitted."""
        names = self._names(structure)
        given = [static(x) if is_number(x) else leaf_of(name, x) for name, x in zip(names, leaves, strict=True)]
        try:
            return self.trace(structure, given)
        except (AttributeError, TypeError, ZeroDivisionError, Error):  # it may use a number as a tensor
            if not any(map(is_number, leaves)):
                raise
        return self.plain(structure, leaves)[0]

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
                case Static(_, Same(position)):
                    values.append(values[position])
                case Static():
                    values.append(leaf.value)
        args, kwargs = nesting.unflatten(structure, iter(values))
        returned: list[Any] = []
        before = [(container, contents(container)) for container in containers((args, kwargs))]
        token = TRACING.set(recorder)
        try:
            returned_structure = nesting.flatten(self._function(*args, **kwargs), returned)
        finally:
            TRACING.reset(token)
        for result in returned:
            if not (is_static(result) or isinstance(result, Tensor | float | np.generic | Expr)):
                raise Error(f"{self.name} returns a {type(result).__name__}, which is no tensor or plain value")
        changed, items = changes(before, [*values, *returned])
        returned = recorder.adopt(returned + items)
        for position, (result, other) in enumerate(zip(returned, like.returned if like else (), strict=False)):
            if isinstance(other, Tensor) and (is_number(result) or isinstance(result, int | np.bool_)):
                returned[position] = Tensor(full((), result, other.term.dtype))
        inputs = tuple(position for position, leaf in enumerate(leaves) if not isinstance(leaf, Static))
        assigned, written = list(fusion.updates), []
        for position, declared in zip(inputs, fusion.inputs, strict=True):
            if (latest := values[position].term) is not declared.term:
                fusion.update(declared, Tensor(latest))
                written.append(position)
        for result in (results := [leaf for leaf in returned if isinstance(leaf, Tensor)]):
            fusion.output(result)
        program = TracedProgram(fusion.copy(), self._options, aliases_of(results, assigned))
        only_floats = recorder.has_only_floats
        return Trace(program, inputs, returned_structure, tuple(returned), tuple(written), changed, only_floats)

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


def _visible(trace: Trace) -> object:
    """All that a caller sees, but for the outputs."""
    values = [None if isinstance(leaf, Tensor) else static(leaf) for leaf in trace.returned]
    return trace.structure, trace.changed, values


def _aliases(trace: Trace) -> list[Alias]:
    """With sources counted among the leaves, since two traces may take different leaves as arguments."""
    return [replace(a, source=trace.inputs[a.source]) if a.is_argument else a for a in trace.program.aliases]


def agrees(general: Trace, plain: Trace, given: Sequence[Leaf]) -> bool:
    """Whether `general`, which leaves sizes or numbers open, means for the leaves `given` what `plain` does."""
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
    inputs = [terms[position] for position in general.inputs]
    return specializes_to(general.program.fusion, inputs, plain.program.fusion)
