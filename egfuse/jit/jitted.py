"""`jit`: a Python function over tensors, traced into a fusion for the arguments that it is called with."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

from egfuse import nesting
from egfuse.graph.errors import Error
from egfuse.graph.fusion import Fusion
from egfuse.graph.tensor import Tensor
from egfuse.jit.leaves import (
    Leaf,
    is_number,
    key_of,
    kind_of,
    numbers_of,
    static,
    with_symbols,
)
from egfuse.jit.surroundings import Read, Surroundings, has_changed
from egfuse.jit.tracing import Trace, Tracer, agrees
from egfuse.nesting import Structure
from egfuse.options import parse_options
from egfuse.program import Program
from egfuse.runtime.calls import MISS, miss
from egfuse.runtime.compiling import keeping_interrupts
from egfuse.runtime.launchers import Call
from egfuse.runtime.memo import Memo

_MOST_ENTRIES, _MOST_PROGRAMS = 4096, 1024  # of one function; many shapes may share a program


@dataclass
class _Entry:
    """How calls with certain shapes, dtypes and static values are run."""

    trace: Trace
    is_direct: bool  # the function takes and returns just what its program does
    reads: tuple[Read, ...]  # it holds while these do not change
    warm: Call = miss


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
        self._function, self._signature, self._options = function, inspect.signature(function), parse_options(options)
        self._given_options = options
        self._tracer = Tracer(function, self._options)
        self._entries: Memo[Hashable, _Entry] = Memo(_MOST_ENTRIES)
        self._histories: Memo[Hashable, _History] = Memo(256)
        self._warm: Call = miss

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (results := self._warm(args)) is not MISS:
            return results
        out = kwargs.pop("out") if "out" in kwargs and "out" not in self._signature.parameters else None
        leaves: list[Any] = []
        structure = nesting.flatten((args, kwargs), leaves)
        key = (structure, *map(key_of, leaves))
        if (entry := self._entries.get(key)) is None or (entry.reads and has_changed(entry.reads)):
            if any(isinstance(leaf, Tensor) for leaf in leaves):
                return self._function(*args, **kwargs)  # it becomes part of the fusion that is being built
            entry = self._entry(structure, leaves, key)
        trace = entry.trace
        arguments = tuple(map(leaves.__getitem__, trace.inputs))
        if out is not None:
            destinations: list[Any] = []
            nesting.flatten_like(out, trace.structure, destinations)
            results = trace.program(*arguments, out=destinations)
        elif (results := entry.warm(arguments)) is MISS:
            entry.warm, results = trace.program._call_anew(arguments)
        if entry.is_direct:
            self._warm = functools.partial(_unless_changed, entry.reads, entry.warm) if entry.reads else entry.warm
            return results
        if trace.structure is None and isinstance(trace.returned[0], Tensor):
            return results
        outputs = iter((results,) if len(trace.program.fusion.results) == 1 else results)
        returned = (next(outputs) if isinstance(leaf, Tensor) else leaf for leaf in trace.returned)
        return nesting.unflatten(trace.structure, returned)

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
        return name if found is self else (Jitted, (self._function, self._given_options))

    def compile(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for such a call. It takes the call's arrays and scalars, in order and not nested."""
        leaves: list[Any] = []
        structure = nesting.flatten((args, kwargs), leaves)
        key = (structure, *map(key_of, leaves))
        trace = self._entry(structure, leaves, key).trace
        if any(type(leaves[position]) is int for position in trace.inputs):
            trace, _ = self._tracer.plain(structure, leaves)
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
    def _entry(self, structure: Structure, leaves: Sequence[Any], key: Hashable) -> _Entry:
        by_value = (key, *(static(leaf) for leaf in leaves if is_number(leaf)))
        if (known := self._entries.get(key) or self._entries.get(by_value)) is not None:
            if not has_changed(known.reads):
                return known
            self._entries.clear()
            self._histories.clear()
        surroundings = Surroundings(self._function, leaves)
        plain, given = self._tracer.plain(structure, leaves)
        # `type(p) is float and p > 0` can be told from a tensor's answer only at some values, so each is traced.
        checks_each = surroundings.asks_types and any(map(is_number, leaves))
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
        entry = _Entry(replace(plain, program=trace.program, inputs=trace.inputs), is_direct, surroundings.unchanged())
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


def _unless_changed(reads: tuple[Read, ...], call: Call, arguments: tuple[Any, ...]) -> Any:
    return MISS if has_changed(reads) else call(arguments)


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Jitted: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compiles `function` for the arrays that it is called with. It takes the options of `compile`."""
    return functools.partial(Jitted, options=options) if function is None else Jitted(function, options)
