"""A graph of tensor operations, with its inputs and outputs."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

from egfuse.graph.definition import Definition
from egfuse.graph.schedules import Loops, replay, scheduled_part
from egfuse.graph.serialization.reader import read_into
from egfuse.graph.serialization.writer import to_json
from egfuse.graph.tensor import Tensor
from egfuse.ir.graph import Argument
from egfuse.ir.terms import Input
from egfuse.support.atomic import write_files
from egfuse.support.errors import Error, located, within


class Fusion(Definition):
    """Declare inputs, apply egfuse's functions to them, and mark the results as outputs."""

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(self.arguments[n].term, self, is_scalar(self.arguments[n])) for n in self.given)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        passed = {operand.position for call in self.calls for operand in call.operands}
        return tuple(Tensor(result.term, self) for n, result in enumerate(self.results) if n not in passed)

    def input(self, shape: Any, dtype: Any, *, strides: Any = None, name: str | None = None) -> Tensor:
        """The next argument, an array. `strides`, in elements, are assumed until a call shows others."""
        with located("input"):
            return Tensor(self.add_input(shape, dtype, strides, name), self)

    def scalar(self, dtype: Any, *, name: str | None = None) -> Tensor:
        """The next argument, a number. Like a Python number, it takes the dtype of the tensor that it meets."""
        with located("scalar"):
            return Tensor(self.add_input((), dtype, None, name, scalar=True), self, weak=True)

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
            else:
                self.add_output(tensor.term, strides, name)
                self.assume(tensor.conditions)

    def update(self, target: Tensor, tensor: Tensor) -> None:
        self._require_own(target)
        self.add_update(target.term, tensor.term)
        self.assume(tensor.conditions)

    def schedule(self, tensor: Tensor, /) -> Loops:
        """The loops that compute `tensor`, a reduction or an elementwise result, to be arranged by hand."""
        with located("schedule"):
            self._require_own(tensor)
            term = scheduled_part(tensor.term)
            replay(term, ())
        self.schedules.setdefault(term, ())
        return Loops(self.schedules, term)

    def _require_own(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise Error(f"a tensor of this fusion is needed, not {type(tensor).__name__}")
        if tensor.fusion not in (self, None):
            raise Error(f"the tensor {tensor} belongs to another fusion")

    def copy(self) -> Fusion:
        """The fusion as it is now, untouched by what is done to this one later."""
        other = Fusion()
        vars(other).update({name: copy.copy(field) for name, field in vars(self).items()})
        return other

    def to_json(self) -> str:
        """The text that `save` writes. Fusions that were built alike give the same text."""
        self.require_no_calls("write out")
        return to_json(self)

    def portable(self) -> tuple[str, dict[str, Any]]:
        """All that compiling depends on, for a cache key or another process: the JSON, and the fields that it lacks.

        Of a call it has the signature, and not the function.
        """
        return to_json(self), {"calls": self.calls, "donated": self.donated}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `load` reads. A fusion beyond the limits of a file is refused, and nothing is written."""
        with within(f"cannot save to {path}"):
            read_into(Definition(), data := self.to_json().encode())
            try:
                write_files({Path(path): data})
            except OSError as error:
                raise Error(error.strerror) from None
            except (TypeError, ValueError) as error:
                raise Error(f"it is not a path: {error}") from None

    def __repr__(self) -> str:
        return f"<Fusion {list(self.inputs)} -> {list(self.outputs)}>"


def is_scalar(argument: Argument) -> bool:
    return isinstance(argument.term.head, Input) and argument.term.head.scalar
