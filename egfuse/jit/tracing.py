"""Runs a Python function on tensors in place of its arrays, which records a fusion."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from egfuse.compiler.options import Options
from egfuse.graph.complex_numbers import is_complex
from egfuse.graph.fusion import Fusion
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import int64
from egfuse.ir.index import Expr
from egfuse.ir.terms import full
from egfuse.jit import nesting, table
from egfuse.jit.arguments import Array, Leaf, Same, Scalar, Static, is_array, is_number, is_static, leaf_of, static
from egfuse.jit.arrays import TracedArray, TracedComplex, in_memory, real_part
from egfuse.jit.captured import Captured
from egfuse.jit.containers import Changed, changes, containers, contents, store
from egfuse.jit.dialects import NUMPY, as_complex, as_pairs, is_complex_array
from egfuse.jit.eager import TRACING
from egfuse.jit.nesting import Structure
from egfuse.jit.recorder import Recorder, TooLong
from egfuse.jit.results import Alias, TracedProgram, aliases_of
from egfuse.jit.specialization import specializes_to
from egfuse.jit.stand_ins import StandIns
from egfuse.jit.traced import NoValue, Traced
from egfuse.runtime.arrays.dlpack import outside_jax_traces
from egfuse.support.errors import Error, user_line
from egfuse.support.lazy import cached_property


@dataclass(frozen=True)
class Trace:
    program: TracedProgram
    inputs: tuple[int, ...]  # the leaves that are the program's arguments
    structure: Structure  # of what the function returned
    returned: tuple[Any, ...]  # its leaves; each tensor is an output
    written: tuple[int, ...]  # the program's arguments that it changes with in-place operators or item assignment
    changed: Changed  # the lists and dicts that it changes; their leaves follow those of its result in `returned`
    has_only_floats: bool  # so that it is the same under any default dtype

    outside: tuple[Any, ...]  # the program's further arguments: the captured arrays, and then the snapshots
    digests: tuple[Hashable, ...]  # of the snapshots
    takes_complex: bool
    names_device: bool

    @cached_property
    def _returns_only_outputs(self) -> bool:
        return not self.changed and all(isinstance(x, Tensor) and not is_complex(x) for x in self.returned)

    @cached_property
    def _has_one_output(self) -> bool:
        return len(self.program.fusion.outputs) == 1

    @cached_property
    def returns_result(self) -> bool:
        """Whether the function returns just what its program does."""
        return self.structure is None and self._returns_only_outputs

    @property
    def takes_out(self) -> bool:
        """Whether its program can write its results into given arrays."""
        return not self.program.fusion.calls and not any(map(is_complex, self.returned))

    def arguments(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(as_pairs, (*(leaves[position] for position in self.inputs), *self.outside)))

    def _result(self, leaf: Tensor, output: Any, leaves: Sequence[Any]) -> Any:
        if not isinstance(leaf, TracedComplex):
            return output
        position = None if leaf._whole is None or leaf._whole._path else leaf._whole._storage.position
        argument = None if position is None else [*(leaves[n] for n in self.inputs), *self.outside][position]
        return argument if is_complex_array(argument) else as_complex(output)

    def rebuilt(self, results: Any, arguments: Any, leaves: Sequence[Any]) -> Any:
        """What the function returns for `arguments`, whose `leaves` gave the program's `results`."""
        outputs = iter((results,) if self._has_one_output else results)
        if self._returns_only_outputs:
            return nesting.unflatten(self.structure, outputs)
        returned = (self._result(x, next(outputs), leaves) if isinstance(x, Tensor) else x for x in self.returned)
        if not self.changed:
            return nesting.unflatten(self.structure, returned)
        values = list(leaves)
        for leaf, value in zip(self.returned, returned, strict=True):
            if isinstance(leaf, Traced) and not leaf._kind.is_array:
                value = leaf._kind.type(value.item())
            values.append(values[value.position] if isinstance(value, Same) else value)
        result = nesting.unflatten(self.structure, returned_values := iter(values[len(leaves) :]))
        store(arguments, self.changed, returned_values)
        return result


class Tracer:
    """With `captured`, traced arrays stand in for the captured ones, and NumPy's conversions take traced arrays."""

    def __init__(self, function: Callable[..., Any], options: Options, captured: Captured | None = None) -> None:
        self._captured = captured
        self.steps = 0  # that the last trace took, whether it failed or not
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
        except TooLong:
            raise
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
        except (AttributeError, TypeError, ZeroDivisionError, Error) as error:  # it may use a number as a tensor
            if isinstance(error, TooLong) or not any(map(is_number, leaves)):
                raise
        return self.plain(structure, leaves)[0]

    def trace(self, structure: Structure, leaves: Sequence[Leaf], like: Trace | None = None) -> Trace:
        """A number that is returned where `like` returns a scalar is an output too."""
        captured = [array for array, _ in self._captured.arrays] if self._captured else []
        names = [*self._names(structure), *(f"captured_array{n}" for n in range(len(captured)))]
        everything = [*leaves, *map(leaf_of, names[len(leaves) :], captured)]
        first = next((leaf for leaf in everything if isinstance(leaf, Array)), None)
        recorder = Recorder(Fusion(), first.kind.dialect if first else NUMPY, table, first and first.device)
        fusion, values = recorder.fusion, _declare(recorder, names, everything)
        replacements = dict(zip(map(id, captured), values[len(leaves) :], strict=True))
        stand_ins = self._stand_ins(values[: len(leaves)], replacements)
        declared, values = values, [stand_ins.of(value) for value in values[: len(leaves)]]
        args, kwargs = nesting.unflatten(structure, iter(values))
        returned: list[Any] = []
        before = [(container, contents(container)) for container in containers((args, kwargs))]
        with self._recording(recorder):
            returned_structure = nesting.flatten(stand_ins.of(self._function)(*args, **kwargs), returned)
        if stand_ins.were_changed:
            raise Error(f"{self.name} changes a list or a dict that holds a captured array")
        for result in returned:
            if not (is_static(result) or is_array(result) or isinstance(result, Tensor | float | np.generic | Expr)):
                raise Error(f"{self.name} returns a {type(result).__name__}, which is no tensor or plain value")
            if isinstance(result, Traced) and real_part(result)._mask is not None:
                raise Error(
                    f"{self.name}, called at {user_line()}, returns x[mask] or its indices, whose size depends on the "
                    "data: return np.where(mask, x, 0), or the mask itself"
                )
        changed, items = changes(before, [*values, *returned])
        returned = recorder.adopt(returned + items)
        for position, (result, other) in enumerate(zip(returned, like.returned if like else (), strict=False)):
            if isinstance(other, TracedArray) and (is_number(result) or isinstance(result, int | np.bool_)):
                returned[position] = Tensor(full((), result, other.term.dtype))
        inputs = tuple(position for position, leaf in enumerate(leaves) if not isinstance(leaf, Static))
        assigned, written = list(fusion.updates), []
        arrays = [x for x, leaf in zip(declared, everything, strict=True) if not isinstance(leaf, Static)]
        for position, (array, original) in enumerate(zip(arrays, fusion.inputs, strict=False)):
            if (latest := in_memory(array).term) is not original.term:
                fusion.update(original, Tensor(latest))
                written.append(position)
        for result in (results := [in_memory(leaf) for leaf in returned if isinstance(leaf, Tensor)]):
            fusion.output(result)
        recorder.origins.clear()  # the trace is kept, and must not keep the function's temporaries alive
        recorder.followed.clear()
        snapshots = [recorder.dialect.from_numpy(each, recorder.device) for each in recorder.snapshots.values.values()]
        return Trace(
            TracedProgram(fusion.copy(), self._options, aliases_of(results, assigned)),
            inputs,
            returned_structure,
            tuple(returned),
            tuple(written),
            changed,
            recorder.has_only_floats,
            outside=(*captured, *snapshots),
            digests=tuple(recorder.snapshots.inputs),
            takes_complex=any(isinstance(leaf, Array) and leaf.is_complex for leaf in leaves),
            names_device=recorder.dialect is not NUMPY and (recorder.names_device or bool(snapshots)),
        )

    @contextmanager
    def _recording(self, recorder: Recorder) -> Iterator[None]:
        token = TRACING.set(recorder)
        try:
            with nullcontext() if recorder.dialect.xp is np else outside_jax_traces():
                yield
            if recorder.missed_value is not None:  # it was caught, so the trace took a path that the data may not
                raise recorder.missed_value
        except (IndexError, TypeError, ValueError) as error:  # NumPy rewords it in `array[0] = x`
            raise error.__cause__ if isinstance(error.__cause__, NoValue) else error  # noqa: B904
        finally:
            TRACING.reset(token)
            self.steps = recorder.steps

    def _stand_ins(self, arguments: Sequence[Any], replacements: dict[int, Any]) -> StandIns:
        if self._captured is None:
            return StandIns((), {}, {})
        converting = table.CONVERTING if self._captured.names(table.CONVERSIONS) else {}
        return StandIns(
            [self._function, *filter(is_static, arguments)], self._captured.taken, replacements | converting
        )

    def reaches_every_array(self, leaves: Sequence[Any]) -> bool:
        """Whether a stand-in takes the place of each captured array, however the function gets to it."""
        if self._captured is None or not self._captured.arrays:
            return True
        stand_ins = StandIns(
            [self._function, *leaves], self._captured.taken, {id(array): None for array, _ in self._captured.arrays}
        )
        rest = Captured(stand_ins.of(self._function), [stand_ins.of(leaf) for leaf in leaves], is_pure=False)
        return not rest.arrays and not rest.obstacle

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


def _declare(recorder: Recorder, names: Sequence[str], leaves: Sequence[Leaf]) -> list[Any]:
    """What the function gets for each leaf."""
    fusion, values = recorder.fusion, list[Any]()
    for name, leaf in zip(names, leaves, strict=True):
        match leaf:
            case Array(dtype, shape, kind, strides):
                declared = fusion.input(shape, dtype, strides=strides, name=name)
                values.append(recorder.argument(declared, kind, leaf.is_complex))
            case Scalar(dtype, kind):
                values.append(recorder.argument(fusion.scalar(dtype, name=name), kind))
            case Static(_, Same(position)):
                values.append(values[position])
            case Static():
                values.append(leaf.value)
    return values


def _visible(trace: Trace) -> object:
    """All that a caller sees, but for the outputs."""
    values = [is_complex(leaf) if isinstance(leaf, Tensor) else static(leaf) for leaf in trace.returned]
    return trace.structure, trace.changed, values


def _aliases(trace: Trace) -> list[Alias]:
    """With sources counted among the leaves, since two traces may take different leaves as arguments."""
    sources = (*trace.inputs, *range(-len(trace.outside), 0))
    return [replace(a, source=sources[a.source]) if a.is_argument else a for a in trace.program.aliases]


def agrees(general: Trace, plain: Trace, given: Sequence[Leaf]) -> bool:
    """Whether `general`, which leaves sizes or numbers open, means for the leaves `given` what `plain` does."""
    further = [[x.term for x in each.program.fusion.arguments[len(each.inputs) :]] for each in (general, plain)]
    if [x.type for x in further[0]] != [x.type for x in further[1]]:
        return False
    if _aliases(general) != _aliases(plain) or general.digests != plain.digests:
        return False
    arguments = zip(plain.inputs, plain.program.fusion.arguments, strict=False)
    terms = {position: argument.term for position, argument in arguments}
    for position, leaf in enumerate(given):
        if isinstance(leaf, Static) and position in general.inputs:
            dtype = general.program.fusion.arguments[general.inputs.index(position)].term.dtype
            if dtype is int64 and not int64.lowest <= leaf.value <= int64.highest:
                return False
            terms[position] = full((), leaf.value, dtype)
    inputs = [terms[position] for position in general.inputs] + further[1]
    return specializes_to(general.program.fusion, inputs, plain.program.fusion)
