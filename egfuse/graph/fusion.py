"""A graph of tensor operations, with its inputs and outputs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from egfuse.graph.schedules import Loops, Step, replay, scheduled_part
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import as_dtype
from egfuse.ir.extents import Constraint, as_indices, is_negative, overlaps, require_shape
from egfuse.ir.graph import Argument, Check, Output
from egfuse.ir.index import Index, is_nonnegative, row_major
from egfuse.ir.terms import Input, Shape, Term
from egfuse.support.atomic import write_files
from egfuse.support.errors import Error, located, within


class Fusion:
    """Declare inputs, apply egfuse's functions to them, and mark the results as outputs."""

    def __init__(self) -> None:
        self.arguments: list[Argument] = []
        self.results: list[Output] = []
        self.updates: dict[int, Term] = {}  # the new value of some arguments, by position
        self.checks: dict[Term, Check] = {}
        self.constraints: dict[Index, Constraint] = {}
        self.schedules: dict[Term, tuple[Step, ...]] = {}
        self.unproved: tuple[Term, ...] = ()  # symbolic terms from a file, whose ranges each call must check

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(argument.term, self, is_scalar(argument)) for argument in self.arguments)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(result.term, self) for result in self.results)

    @property
    def roots(self) -> tuple[Term, ...]:
        """The terms that a call must compute."""
        return (*(result.term for result in self.results), *self.checks, *self.updates.values())

    def input(self, shape: Any, dtype: Any, *, strides: Any = None, name: str | None = None) -> Tensor:
        """The next argument, an array. `strides`, in elements, are assumed until a call shows others."""
        with located("input"):
            extents = as_indices(shape, "an extent")
            if any(map(is_negative, extents)):
                raise Error(f"the shape {extents} has a negative extent")
            require_shape(extents)
            head = Input(len(self.arguments), extents, as_dtype(dtype))
            return self._declare(head, row_major(extents) if strides is None else _strides(strides, extents), name)

    def scalar(self, dtype: Any, *, name: str | None = None) -> Tensor:
        """The next argument, a number. Like a Python number, it takes the dtype of the tensor that it meets."""
        with located("scalar"):
            return self._declare(Input(len(self.arguments), (), as_dtype(dtype), scalar=True), (), name)

    def _declare(self, head: Input, strides: tuple[Index, ...], name: str | None) -> Tensor:
        self.arguments.append(Argument(_name(name, f"in{head.position}"), Term(head), strides, 16))
        return Tensor(self.arguments[-1].term, self, head.scalar)

    def output(
        self, tensor: Tensor, /, *, strides: Any = None, name: str | None = None, into: Tensor | None = None
    ) -> None:
        """Makes `tensor` the next result, laid out with `strides`, in elements, if they are given.

        With `into`, an input, it is written there and not returned. Every read of that input sees its old value.
        """
        with located("output"):
            self._require_own(tensor)
            if into is not None:
                if strides is not None or name is not None:
                    raise Error("an output that is written into an input has that input's strides and name")
                self.update(into, tensor)
                return
            if strides is not None:
                strides = _strides(strides, tensor.shape)
                if any(map(is_negative, strides)) or _always_overlap(tensor.shape, strides):
                    raise Error(f"the strides {strides} of {tensor} are negative, or overlap")
            self.results.append(Output(_name(name, f"out{len(self.results)}"), tensor.term, strides))
            self.assume(tensor.conditions)

    def update(self, target: Tensor, tensor: Tensor) -> None:
        self._require_own(target)
        if not isinstance(head := target.term.head, Input) or head.scalar:
            raise Error(f"only an array input can be written into, and {target} is not one")
        if tensor.term.type != target.term.type:
            raise Error(f"{tensor} does not have the shape and the dtype of the input {target}")
        if head.position in self.updates:
            raise Error(f"the input {self.arguments[head.position].name!r} is written into twice")
        self.updates[head.position] = tensor.term
        self.assume(tensor.conditions)

    def schedule(self, tensor: Tensor, /) -> Loops:
        """The loops that compute `tensor`, a reduction or an elementwise result, to be arranged by hand."""
        with located("schedule"):
            self._require_own(tensor)
            term = scheduled_part(tensor.term)
            replay(term, ())
        self.schedules.setdefault(term, ())
        return Loops(self, term)

    def _require_own(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise Error(f"a tensor of this fusion is needed, not {type(tensor).__name__}")
        if tensor.fusion not in (self, None):
            raise Error(f"the tensor {tensor} belongs to another fusion")

    def assume(self, conditions: Iterable[Constraint | Check]) -> None:
        """Adds conditions that every call must meet."""
        for condition in conditions:
            if isinstance(condition, Check):
                self.checks.setdefault(condition.failed, condition)
            elif not is_nonnegative(condition.slack):
                self.constraints.setdefault(condition.slack, condition)

    def copy(self) -> Fusion:
        """The fusion as it is now, untouched by what is done to this one later."""
        other = Fusion()
        other.arguments, other.results = list(self.arguments), list(self.results)
        other.updates = dict(self.updates)
        other.checks, other.constraints = dict(self.checks), dict(self.constraints)
        other.schedules, other.unproved = dict(self.schedules), self.unproved
        return other

    def to_json(self) -> str:
        """The text that `save` writes. Fusions that were built alike give the same text."""
        from egfuse.graph.files import to_json  # the format is built on Fusion

        return to_json(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `load` reads. A fusion beyond the limits of a file is refused, and nothing is written."""
        from egfuse.graph.files import from_json

        with within(f"cannot save to {path}"):
            from_json(text := self.to_json())
            try:
                write_files({Path(path): text.encode()})
            except OSError as error:
                raise Error(error.strerror) from None
            except (TypeError, ValueError) as error:
                raise Error(f"it is not a path: {error}") from None

    def __repr__(self) -> str:
        return f"<Fusion {list(self.inputs)} -> {list(self.outputs)}>"


def is_scalar(argument: Argument) -> bool:
    return isinstance(argument.term.head, Input) and argument.term.head.scalar


def _name(name: str | None, default: str) -> str:
    if not isinstance(name, str | None):
        raise Error(f"a name must be a string, not {name!r}")
    return default if name is None else name


def _strides(strides: Any, shape: Shape) -> tuple[Index, ...]:
    given = as_indices(strides, "a stride")
    if len(given) != len(shape):
        raise Error(f"the strides {given} do not have the rank of the shape {shape}")
    return given


def _always_overlap(shape: Shape, strides: tuple[Index, ...]) -> bool:
    """Judges the axes that are constant. The rest are judged at each call."""
    known = [(e, s) for e, s in zip(shape, strides, strict=True) if isinstance(e, int) and isinstance(s, int)]
    return 0 not in shape and overlaps([extent for extent, _ in known], [stride for _, stride in known])
