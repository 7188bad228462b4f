"""`jit`: a Python function over tensors, traced into a fusion for the arguments that it is called with."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, overload

from egfuse.compiler.options import parse_options
from egfuse.compiler.program import Program
from egfuse.graph.complex_numbers import is_complex
from egfuse.graph.fusion import Fusion
from egfuse.graph.tensor import Tensor
from egfuse.jit import nesting, table
from egfuse.jit.arguments import Leaf, is_array, is_number, key_of, numbers_of, static, with_symbols, without_numbers
from egfuse.jit.captured import Captured
from egfuse.jit.dialects import as_pairs, device_of, dialect_of, overrides_torch_functions
from egfuse.jit.guards import Guard, Site
from egfuse.jit.nesting import Structure
from egfuse.jit.overlap import into, merge_repeats, overlap
from egfuse.jit.programs import Programs
from egfuse.jit.results import ProgramWithOutside
from egfuse.jit.traced import NoValue
from egfuse.jit.tracing import Trace, Tracer, agrees
from egfuse.runtime.arrays.dlpack import is_jax_tracer
from egfuse.runtime.calls import MISS, miss
from egfuse.runtime.interpreter_state import keeping_interrupts
from egfuse.runtime.launchers import Call
from egfuse.runtime.memo import Memo
from egfuse.support.dynamo import is_traced_by_dynamo, outside_dynamo
from egfuse.support.errors import Error

T = TypeVar("T")
_MOST_ENTRIES, _MOST_PROGRAMS = 4096, 1024  # of one function; many shapes may share a program


@dataclass
class _Entry:
    """How calls with certain shapes, dtypes and static values are run."""

    trace: Trace
    constants: tuple[Any, ...]  # its program takes them after the arguments
    guard: Guard = field(default_factory=Guard)  # of the captured state
    is_direct: bool = False  # the function takes and returns just what its program does
    distinct: tuple[int, ...] = ()  # the positions of arrays that the function may compare by identity
    warm: Call = miss  # the program's last call
    direct: Call = miss  # the same, inside the guard

    def __post_init__(self) -> None:
        self.check: Callable[[Any], Any] = self.guard.around(bool)  # the guard alone: it gives `MISS` or a bool

    def is_current(self, leaves: Sequence[Any] = ()) -> bool:
        return self.check(tuple(leaves)) is not MISS


@dataclass
class _History:
    """The calls that differ only in their extents and their ints."""

    first: tuple[Leaf, ...]
    changed: set[tuple[int, int]] = field(default_factory=set)  # a leaf, and an axis of it (0 for an int)
    traces: Memo[tuple[Leaf, ...], Trace | None] = field(default_factory=lambda: Memo(16))  # None if it failed


class Jitted:
    """A function that is compiled for its arguments when it is called."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any], pure: bool = False) -> None:
        if not callable(function):
            raise Error(f"jit takes a function, and got a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        if not isinstance(pure, bool):
            raise Error(f"pure must be True or False, and is {pure!r}")
        self._function, self._signature, self._is_pure = function, inspect.signature(function), pure
        self._given_options, self._options = options, parse_options(options, ("pure",))
        self._tracer, self._programs = Tracer(function, self._options), Programs(_MOST_PROGRAMS)
        self._entries: Memo[Hashable, _Entry] = Memo(_MOST_ENTRIES)
        self._histories: Memo[Hashable, _History] = Memo(256)
        self._warm: Call = miss
        self._state_has_changed = self._refuses_stand_ins = False
        self._warnings: set[str] = set()  # each is given once

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced_by_dynamo():
            return outside_dynamo(self.__call__, *args, **kwargs)
        if not kwargs and (results := self._warm(args)) is not MISS:
            return results
        out = kwargs.pop("out") if "out" in kwargs and "out" not in self._signature.parameters else None
        leaves: list[Any] = []
        if kwargs:
            structure = nesting.flatten((args, kwargs), leaves)
        else:  # the same, in half the time
            structure = (tuple, None, (nesting.flatten(args, leaves), (dict, (), ())))
        entry = self._entries.get((structure, *map(key_of, leaves)))
        if entry is None or entry.check(leaves) is MISS or (entry.distinct and merge_repeats(leaves)):
            if any(isinstance(leaf, Tensor) or is_jax_tracer(leaf) for leaf in leaves):
                return self._function(*args, **kwargs)  # it becomes part of what is being traced, by egfuse or JAX
            if (entry := self._entry(structure, leaves, merge_repeats(leaves))) is None:
                return into(out, self._function(*args, **kwargs))
        trace = entry.trace
        arguments = tuple(map(leaves.__getitem__, trace.inputs)) + entry.constants
        if trace.takes_complex:
            arguments = tuple(map(as_pairs, arguments))
        if out is not None or (results := entry.warm(arguments)) is MISS:  # it misses if what it changes overlaps
            if trace.written and self._overlap(arguments, trace.written):
                return into(out, self._function(*args, **kwargs))
            if out is not None and not trace.takes_out:
                return into(out, trace.rebuilt(trace.program(*arguments), (args, kwargs), leaves))
            if out is None:
                entry.warm, results = trace.program._call_anew(arguments)
                if entry.is_direct:
                    entry.direct = entry.guard.around(entry.warm, entry.constants, entry.distinct)
            else:
                destinations: list[Any] = []
                nesting.flatten_like(out, trace.structure, destinations)
                results = trace.program(*arguments, out=destinations)
        if entry.is_direct:
            self._warm = entry.direct
            return results
        return results if trace.returns_result else trace.rebuilt(results, (args, kwargs), leaves)

    def __get__(self, instance: object, owner: type | None = None) -> Jitted:
        """Refuses to be a method: `self` would not be passed, and the first argument would take its place."""
        if instance is not None and inspect.isfunction(self._function):
            name = self._tracer.name
            raise Error(
                f"jit cannot decorate the method {name}: write self.{name} = jit(self.{name}) in "
                "__init__, or put @staticmethod above it"
            )
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is pickled by its name, as Python pickles any function. Programs are left out."""
        name: str = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self._function, self._given_options, self._is_pure))

    def compile(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for such a call. It takes the call's arrays and scalars, in order and not nested."""
        leaves: list[Any] = []
        structure = nesting.flatten((args, kwargs), leaves)
        entry = self._entry(structure, leaves)
        is_usable = entry is not None and len(entry.constants) == len(entry.trace.outside)
        if entry is None or not is_usable or any(type(leaves[position]) is int for position in entry.trace.inputs):
            trace = self._plain(structure, leaves)
        else:
            trace = entry.trace
        program = trace.program._for_arguments(arguments := trace.arguments(leaves))
        return ProgramWithOutside(program, arguments[len(trace.inputs) :]) if trace.outside else program

    def trace(self, /, *args: Any, **kwargs: Any) -> Fusion:
        """The fusion for just these shapes and strides. Nothing is compiled."""
        return self._flattened(args, kwargs)[0]

    def _flattened(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Fusion, list[Any]]:
        """That fusion, and the arguments that it takes for this call."""
        leaves: list[Any] = []
        trace = self._plain(nesting.flatten((args, kwargs), leaves), leaves)
        return trace.program.fusion, list(trace.arguments(leaves))

    def _plain(self, structure: Structure, leaves: list[Any]) -> Trace:
        captured = Captured(self._function, leaves, self._is_pure)
        return self._with_tracer(structure, leaves, captured, lambda tracer: tracer.plain(structure, leaves)[0])

    @keeping_interrupts()
    def _entry(self, structure: Structure, leaves: list[Any], merged: list[Any] | None = None) -> _Entry | None:
        """None if no fusion is sure to mean this call. `merged` is given if `leaves` has an array twice."""
        known = self._known(structure, merged) if merged else None
        if known is None and (known := self._known(structure, leaves)) and merged and known.distinct:
            known = None
        if known is not None and known.is_current(leaves):
            return known
        if known or not all(latest.is_current() for latest in list(self._entries.values())[-1:]):
            self._forget()
        captured = Captured(self._function, leaves, self._is_pure)
        if captured.calls_type and captured.names_array_class:
            self._warn("is run uncompiled, as it may test `type` of an array: use `isinstance`")
            return None
        if any(is_jax_tracer(array) for array, _ in captured.arrays):
            return None
        if any(map(overrides_torch_functions, (*leaves, *(array for array, _ in captured.arrays)))):
            self._warn("is run uncompiled, as a tensor's class has its own `__torch_function__`: use `as_subclass`")
            return None
        if not captured.compared_arrays.isdisjoint(map(id, leaves)):
            self._warn("is run uncompiled where an argument is also a captured array, as it may compare the two")
            return None
        if merged and (captured.compares_identity or captured.obstacle):
            leaves = merged
        return self._with_tracer(structure, leaves, captured, lambda t: self._traced(t, structure, leaves, captured))

    def _with_tracer(
        self, structure: Structure, leaves: list[Any], captured: Captured, use: Callable[[Tracer], T]
    ) -> T:
        """`use` of a tracer with stand-ins, if the function needs any and can take them. Else arrays are obstacles."""
        failure: Exception | None = None
        needs_them = captured.arrays or captured.names(table.CONVERSIONS)
        if needs_them and not (captured.obstacle or self._refuses_stand_ins) and _are_at_home(captured, leaves):
            tracer = Tracer(self._function, self._options, captured)
            if tracer.reaches_every_array(leaves):
                try:
                    tracer.once(structure, leaves)
                except Exception as error:  # it may need the elements of a captured array
                    failure = error
                if captured.guard.changed():
                    captured.undo_writes()
                elif failure is None:
                    return use(tracer)
        captured.obstacle = captured.obstacle or next((site for _, site in captured.arrays), None)
        try:
            result = use(self._tracer)
        except NoValue:
            if failure is not None and tracer.steps > self._tracer.steps:
                raise failure from None
            raise
        self._refuses_stand_ins |= failure is not None
        return result

    def _traced(self, tracer: Tracer, structure: Structure, leaves: list[Any], captured: Captured) -> _Entry | None:
        # A function with effects must run just once, so it cannot be traced first and run after all.
        if captured.obstacle:
            trace = None if self._overlap(leaves, range(len(leaves))) else tracer.once(structure, leaves)
            self._warn_of(captured.obstacle, "may read or change state that cannot be watched")
            return None if trace is None else self._uncached_entry(trace)
        if captured.may_write:
            trace = tracer.once(structure, leaves)
            if site := captured.guard.changed():
                self._warn_of(site, "is changed by the function")
                if not self._overlap(trace.arguments(leaves), trace.written):
                    return self._uncached_entry(trace)
                captured.undo_writes()
                return None
        return self._cached_entry(tracer, structure, leaves, captured)

    def _known(self, structure: Structure, leaves: Sequence[Any]) -> _Entry | None:
        return self._entries.get(key := (structure, *map(key_of, leaves))) or self._entries.get(_by_value(key, leaves))

    def _forget(self) -> None:
        """Drops the traces, since the captured state has changed."""
        if not self._state_has_changed:
            for stale in list(self._entries.values()):
                self._programs.find(stale.trace.program)  # so that the next trace can be compared with it
        self._state_has_changed = True
        self._entries.clear()
        for history in list(self._histories.values()):
            history.traces.clear()

    def _overlap(self, values: Sequence[Any], written: Sequence[int]) -> bool:
        if found := overlap(values, written):
            self._warn("is run uncompiled where an argument that it may change shares memory with another")
        return found

    def _warn_of(self, site: Site, what: str) -> None:
        where = f", at {os.path.basename(site.file)}:{site.line}," if site.line else ""
        self._warn(
            "is traced at each call",
            f", which is slow, since `{site.text}`{where} {what}. "
            "Pass what changes as an argument, or promise that nothing does with jit(..., pure=True)",
        )

    def _warn(self, what: str, why: str = "") -> None:
        if what not in self._warnings:
            self._warnings.add(what)
            warnings.warn(f"{self._tracer.name} {what}{why}", stacklevel=2)

    def _uncached_entry(self, trace: Trace) -> _Entry:
        program, constants = self._programs.find(trace.program)
        return _Entry(replace(trace, program=program), (*trace.outside, *constants))

    def _cached_entry(self, tracer: Tracer, structure: Structure, leaves: Sequence[Any], captured: Captured) -> _Entry:
        """Later calls use it without tracing, while the captured state stays as it is."""
        plain, given = tracer.plain(structure, leaves)
        captured.watch_default_dtypes(plain.has_only_floats)
        captured.watch_arrays(plain.names_device)
        # `type(p) is float and p > 0` can be told from a tensor's answer only at some values, so each is traced.
        traces_each_value = captured.calls_type and any(map(is_number, leaves))
        is_tuned = self._options.tuning.knows(plain.program.fusion)  # at just these sizes
        trace = (None if is_tuned else self._general_trace(tracer, structure, given, plain)) or plain
        if traces_each_value and trace is plain:
            self._history(structure, given).traces.keep(given, plain)  # for the next value to share its program
        is_direct = not traces_each_value and _is_flat(plain, structure, len(leaves))
        fixes_scalars = any(is_number(leaf) and n not in plain.inputs for n, leaf in enumerate(leaves))
        program, constants = (
            self._programs.find(trace.program) if self._state_has_changed and not is_tuned else (trace.program, ())
        )
        arrays = tuple(n for n, leaf in enumerate(leaves) if is_array(leaf))
        distinct = arrays if captured.compares_identity and len(arrays) > 1 else ()
        shared = replace(plain, program=program, inputs=trace.inputs, written=trace.written)
        entry = _Entry(shared, (*map(as_pairs, plain.outside), *constants), captured.guard, is_direct, distinct)
        key = (structure, *map(key_of, leaves))
        limit = _MOST_PROGRAMS if trace is plain else None
        return self._entries.keep(_by_value(key, leaves) if fixes_scalars or traces_each_value else key, entry, limit)

    def _history(self, structure: Structure, given: tuple[Leaf, ...]) -> _History:
        family = (structure, *map(without_numbers, given))
        return self._histories.get(family) or self._histories.keep(family, _History(given))

    def _general_trace(
        self, tracer: Tracer, structure: Structure, given: tuple[Leaf, ...], plain: Trace
    ) -> Trace | None:
        """A trace that agrees with `plain`, and leaves open what has been seen to change."""
        history = self._history(structure, given)
        for position, (first, leaf) in enumerate(zip(history.first, given, strict=True)):
            pairs = enumerate(zip(numbers_of(first), numbers_of(leaf), strict=True))
            history.changed.update([(position, axis) for axis, (a, b) in pairs if a != b])

        def candidates() -> Iterator[Trace | None]:
            yield from list(history.traces.values())
            for with_ints in (True, False):
                opened = with_symbols(given, history.changed, with_ints)
                if opened != given and opened not in history.traces:
                    try:
                        trace = tracer.trace(structure, opened)
                    except Exception:  # the function needs those numbers, as `range` does
                        trace = None
                    yield history.traces.keep(opened, trace)

        return next((trace for trace in candidates() if trace is not None and agrees(trace, plain, given)), None)


def _is_flat(trace: Trace, structure: Structure, arguments: int) -> bool:
    """Whether the function takes its program's arguments in order, and returns its results as it does."""
    results = len(trace.program.fusion.outputs)
    return (
        not (trace.takes_complex or any(map(is_complex, trace.returned)))
        and structure == (tuple, None, ((tuple, None, (None,) * arguments), (dict, (), ())))
        and trace.structure == (None if results == 1 else (tuple, None, (None,) * results))
        and (len(trace.inputs), len(trace.returned)) == (arguments, results)
    )


def _are_at_home(captured: Captured, leaves: Sequence[Any]) -> bool:
    """Whether the captured arrays are of the library and on the device of the first array."""
    arrays = [*[leaf for leaf in leaves if is_array(leaf)][:1], *(array for array, _ in captured.arrays)]
    return len({(dialect_of(array), str(device_of(array))) for array in arrays}) <= 1


def _by_value(key: Hashable, leaves: Sequence[Any]) -> Hashable:
    """The key of an entry that serves only these values of the floats."""
    return key, *(static(leaf) for leaf in leaves if is_number(leaf))


@overload
def jit(function: Callable[..., Any], /, *, pure: bool = False, **options: Any) -> Jitted: ...
@overload
def jit(*, pure: bool = False, **options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, *, pure: bool = False, **options: Any) -> Any:
    """Compiles `function` for the arrays that it is called with. It takes the options of `compile`.

    `pure=True` promises that nothing which it reads besides its arguments changes.
    """
    decorate = functools.partial(Jitted, options=options, pure=pure)
    return decorate if function is None else decorate(function)
