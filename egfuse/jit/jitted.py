"""`jit`: a Python function over tensors, traced into a fusion for the arguments that it is called with."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any, overload

from egfuse.compiler.options import parse_options
from egfuse.compiler.program import Program
from egfuse.graph.fusion import Fusion
from egfuse.graph.tensor import Tensor
from egfuse.jit import nesting
from egfuse.jit.captured import Captured
from egfuse.jit.guards import Guard, Site
from egfuse.jit.leaves import (
    Array,
    Leaf,
    is_number,
    key_of,
    kind_of,
    leaf_of,
    numbers_of,
    static,
    with_symbols,
)
from egfuse.jit.nesting import Structure
from egfuse.jit.overlap import has_repeats, into, overlap
from egfuse.jit.programs import Programs
from egfuse.jit.tracing import Trace, Tracer, agrees
from egfuse.runtime.calls import MISS, miss
from egfuse.runtime.interpreter_state import keeping_interrupts
from egfuse.runtime.launchers import Call
from egfuse.runtime.memo import Memo
from egfuse.support.errors import Error

_MOST_ENTRIES, _MOST_PROGRAMS = 4096, 1024  # of one function; many shapes may share a program


@dataclass
class _Entry:
    """How calls with certain shapes, dtypes and static values are run."""

    trace: Trace
    constants: tuple[Any, ...]  # its program takes them after the arguments
    is_direct: bool = False  # the function takes and returns just what its program does
    guard: Guard | None = None  # of the captured state
    compares_identity: bool = False
    warm: Call = miss

    def is_current(self) -> bool:
        return self.guard is None or self.guard(bool, True) is not MISS

    def direct_call(self) -> Call:
        call = self.warm
        if self.constants:
            call = functools.partial(_with_constants, call, self.constants)
        if self.compares_identity:
            call = MethodType(_if_distinct, call)
        return MethodType(self.guard, call) if self.guard else call  # Python calls a method faster than a partial


@dataclass
class _History:
    """The calls that differ only in their extents and their ints."""

    first: tuple[Leaf, ...]
    changed: set[tuple[int, int]] = field(default_factory=set)  # a leaf, and an axis of it (0 for an int)
    traces: Memo[tuple[Leaf, ...], Trace | None] = field(default_factory=lambda: Memo(16))  # None: it cannot be


class Jitted:
    """A function that is compiled for its arguments when it is called."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(function):
            raise Error(f"jit takes a function, and got a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._signature, self._given_options = function, inspect.signature(function), dict(options)
        self._is_pure = self._given_options.pop("pure", False)
        self._options = parse_options(self._given_options)
        if not isinstance(self._is_pure, bool):
            raise Error(f"pure must be True or False, and is {self._is_pure!r}")
        self._tracer, self._programs = Tracer(function, self._options), Programs(_MOST_PROGRAMS)
        self._entries: Memo[Hashable, _Entry] = Memo(_MOST_ENTRIES)
        self._histories: Memo[Hashable, _History] = Memo(256)
        self._warm: Call = miss
        self._has_changed = False  # whether its captured state has
        self._has_warned = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (results := self._warm(args)) is not MISS:
            return results
        out = kwargs.pop("out") if "out" in kwargs and "out" not in self._signature.parameters else None
        leaves: list[Any] = []
        if kwargs:
            structure = nesting.flatten((args, kwargs), leaves)
        else:  # the same, in half the time
            structure = (tuple, None, (nesting.flatten(args, leaves), (dict, (), ())))
        key = (structure, *map(key_of, leaves))
        if (entry := self._entries.get(key)) is None or (entry.guard and entry.guard(bool, True) is MISS):
            if any(isinstance(leaf, Tensor) for leaf in leaves):
                return self._function(*args, **kwargs)  # it becomes part of the fusion that is being built
            entry = self._entry(structure, leaves, key)
        if entry is None or (entry.compares_identity and has_repeats(leaves)):
            return into(out, self._function(*args, **kwargs))
        trace = entry.trace
        arguments = tuple(map(leaves.__getitem__, trace.inputs)) + entry.constants
        if out is not None or (results := entry.warm(arguments)) is MISS:  # it misses if what it changes overlaps
            if overlap(leaves, trace.written):
                return into(out, self._function(*args, **kwargs))
            if out is None:
                entry.warm, results = trace.program._call_anew(arguments)
            else:
                destinations: list[Any] = []
                nesting.flatten_like(out, trace.structure, destinations)
                results = trace.program(*arguments, out=destinations)
        if entry.is_direct:
            self._warm = entry.direct_call()
            return results
        if trace.structure is None and isinstance(trace.returned[0], Tensor) and not trace.changed:
            return results
        return trace.rebuilt(results, (args, kwargs), leaves)

    def __get__(self, instance: object, owner: type | None = None) -> Jitted:
        """It would not be given `self`, and each argument would take the place of the one before."""
        if instance is not None and inspect.isfunction(self._function):
            name = self._tracer.name
            raise Error(
                f"jit cannot decorate the method {name}: write self.{name} = jit(self.{name}) in "
                "__init__, or put @staticmethod above it"
            )
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where it has taken its function's, as Python pickles a function. No program goes with it."""
        name: str = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self._function, {**self._given_options, "pure": self._is_pure}))

    def compile(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for such a call. It takes the call's arrays and scalars, in order and not nested."""
        leaves: list[Any] = []
        structure = nesting.flatten((args, kwargs), leaves)
        entry = self._entry(structure, leaves, (structure, *map(key_of, leaves)))
        if entry is None or entry.constants or any(type(leaves[position]) is int for position in entry.trace.inputs):
            trace, _ = self._tracer.plain(structure, leaves)
        else:
            trace = entry.trace
        return trace.program._for_arguments([leaves[position] for position in trace.inputs])

    def trace(self, /, *args: Any, **kwargs: Any) -> Fusion:
        """The fusion for just these shapes and strides. Nothing is compiled."""
        return self._flattened(args, kwargs)[0]

    def _flattened(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Fusion, list[Any]]:
        """That fusion, and the arguments that it takes for this call."""
        leaves: list[Any] = []
        trace, _ = self._tracer.plain(nesting.flatten((args, kwargs), leaves), leaves)
        return trace.program.fusion, [leaves[position] for position in trace.inputs]

    @keeping_interrupts()
    def _entry(self, structure: Structure, leaves: Sequence[Any], key: Hashable) -> _Entry | None:
        """None if no fusion is sure to mean this call, so that the function itself must run."""
        by_value = (key, *(static(leaf) for leaf in leaves if is_number(leaf)))
        if (known := self._entries.get(key) or self._entries.get(by_value)) is not None and known.is_current():
            return known
        if known or not all(latest.is_current() for latest in list(self._entries.values())[-1:]):
            for stale in () if self._has_changed else list(self._entries.values()):
                self._programs.find(stale.trace.program)  # so that the next trace can be compared with it
            self._has_changed = True
            self._entries.clear()
            for history in list(self._histories.values()):
                history.traces.clear()
        captured = Captured(self._function, leaves, self._is_pure)
        if captured.asks_array_types:
            self._warn(f"{self._tracer.name} is run uncompiled, as it may test `type` of an array: use `isinstance`")
            return None
        if captured.obstacle:
            self._warn_of(captured.obstacle, "may read or change state that cannot be watched")
        # The function must run just once if it has effects, so it cannot be traced first and run after all.
        has_effects = bool(captured.obstacle) or captured.may_write
        if (captured.compares_identity and has_repeats(leaves)) or (
            has_effects and overlap(leaves, range(len(leaves)))
        ):
            return None
        if has_effects:
            once = self._trace_once(structure, leaves)
            if not captured.obstacle and (site := captured.conditions.changed()):
                self._warn_of(site, "is changed by the function")
            if captured.obstacle or site:
                program, constants = self._programs.find(once.program)
                return _Entry(replace(once, program=program), constants)
        return self._lasting_entry(structure, leaves, captured, key, by_value)

    def _trace_once(self, structure: Structure, leaves: Sequence[Any]) -> Trace:
        """With every number as it is, so that the function runs once, and sees what it would see unjitted."""
        names = self._tracer._names(structure)
        given = [static(x) if is_number(x) else leaf_of(name, x) for name, x in zip(names, leaves, strict=True)]
        try:
            return self._tracer.trace(structure, given)
        except (AttributeError, TypeError, ZeroDivisionError, Error):  # it may use a number as a tensor
            if not any(map(is_number, leaves)):
                raise
        return self._tracer.plain(structure, leaves)[0]

    def _warn_of(self, site: Site, what: str) -> None:
        where = f", at {os.path.basename(site.file)}:{site.line}," if site.line else ""
        self._warn(
            f"{self._tracer.name} is traced at each call, which is slow, since `{site.text}`{where} {what}. "
            "Pass what changes as an argument, or promise that nothing does with jit(..., pure=True)"
        )

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=2)

    def _lasting_entry(
        self, structure: Structure, leaves: Sequence[Any], captured: Captured, key: Hashable, by_value: Hashable
    ) -> _Entry:
        """One that later calls use without tracing, while the captured state stays as it is."""
        plain, given = self._tracer.plain(structure, leaves)
        # `type(p) is float and p > 0` can be told from a tensor's answer only at some values, so each is traced.
        checks_each = captured.asks_types and any(map(is_number, leaves))
        is_tuned = self._options.tuning.knows(plain.program.fusion)  # at just these sizes
        trace = (None if is_tuned else self._general_trace(structure, given, plain)) or plain
        if checks_each and trace is plain:
            self._history(structure, given).traces.keep(given, plain)  # for the next value to share its program
        count = len(plain.returned)
        is_direct = (
            not checks_each
            and structure == (tuple, None, ((tuple, None, (None,) * len(leaves)), (dict, (), ())))
            and len(plain.inputs) == len(leaves)
            and plain.structure == (None if count == 1 else (tuple, None, (None,) * count))
            and len(plain.program.fusion.results) == count
        )
        fixes_scalars = any(is_number(leaf) and n not in plain.inputs for n, leaf in enumerate(leaves))
        program, constants = (
            self._programs.find(trace.program) if self._has_changed and not is_tuned else (trace.program, ())
        )
        minds_repeats = captured.compares_identity and sum(isinstance(leaf, Array) for leaf in given) > 1
        entry = _Entry(
            replace(plain, program=program, inputs=trace.inputs),
            constants,
            is_direct,
            captured.conditions.guard(),
            minds_repeats,
        )
        limit = _MOST_PROGRAMS if trace is plain else None
        return self._entries.keep(by_value if fixes_scalars or checks_each else key, entry, limit)

    def _history(self, structure: Structure, given: tuple[Leaf, ...]) -> _History:
        family = (structure, *map(kind_of, given))
        return self._histories.get(family) or self._histories.keep(family, _History(given))

    def _general_trace(self, structure: Structure, given: tuple[Leaf, ...], plain: Trace) -> Trace | None:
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
                        trace = self._tracer.trace(structure, opened)
                    except Exception:  # the function needs those numbers, as `range` does
                        trace = None
                    yield history.traces.keep(opened, trace)

        return next((trace for trace in candidates() if trace is not None and agrees(trace, plain, given)), None)


def _with_constants(call: Call, constants: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    return call(arguments + constants)


def _if_distinct(call: Call, arguments: tuple[Any, ...]) -> Any:
    return call(arguments) if len({*map(id, arguments)}) == len(arguments) else MISS


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Jitted: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compiles `function` for the arrays that it is called with. It takes `pure`, and the options of `compile`."""
    return functools.partial(Jitted, options=options) if function is None else Jitted(function, options)
