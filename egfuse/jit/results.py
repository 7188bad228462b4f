"""Gives the results of a jitted function the memory that those of the plain function have.

A returned argument is the caller's own array. A view of an argument, or of another result, is made after the kernels
have run, and costs them nothing. Every other result has memory of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from egfuse.graph.extents import value_of, values_of
from egfuse.graph.fusion import Fusion
from egfuse.graph.sizes import measure
from egfuse.graph.tensor import Tensor
from egfuse.jit.aliasing import Path, window_of
from egfuse.jit.arrays import TracedArray
from egfuse.options import Options
from egfuse.pipeline import Pipeline
from egfuse.program import Program, Request
from egfuse.runtime.arguments import Home, Operand
from egfuse.runtime.arrays import library_of
from egfuse.runtime.arrays.library import NativeLibrary
from egfuse.runtime.calls import MISS
from egfuse.runtime.launchers import Call


@dataclass(frozen=True)
class Alias:
    """Where one result comes from."""

    source: int  # a position among the arguments, followed by the arrays that kernels compute
    is_view: bool = False
    path: Path = field(default=(), compare=False)  # it is spelled otherwise where sizes are symbolic


def viewer(path: Path, source: Operand, sizes: Mapping[str, int]) -> Callable[[Any], Any]:
    """Makes the view at `path` of arrays that are laid out like `source`."""
    if not path:
        return lambda array: array
    assert isinstance(source.library, NativeLibrary)
    found = source.describe()
    offset, strides = window_of(path, found.strides)
    wanted = replace(found, shape=values_of(path[-1].head.map.shape, sizes), strides=values_of(strides, sizes))
    return source.library.viewer(wanted, value_of(offset, sizes))


def program_of(fusion: Fusion, results: Sequence[Tensor], assigned: Sequence[int], options: Options) -> TracedProgram:
    """`fusion` has no outputs yet. The arguments that `eg.assign` has `assigned` are returned as they were."""
    whole, computed = fusion.copy(), fusion.copy()
    arrays = {n: x for n, x in enumerate(results) if isinstance(x, TracedArray) and _can_be_viewed(x)}
    sources = {x._storage: x._storage.position for x in arrays.values() if x._storage.position not in (None, *assigned)}
    aliases: dict[int, Alias] = {}
    for n in sorted(range(len(results)), key=lambda n: n in arrays and bool(arrays[n]._path)):  # whole arrays first
        if (x := arrays.get(n)) is not None and (source := sources.get(x._storage)) is not None:
            aliases[n] = Alias(source, bool(x._path), x._path)
            continue
        aliases[n], strides = Alias(len(fusion.arguments) + len(computed.results)), None
        if x is not None and not x._path:
            sources[x._storage] = aliases[n].source
            if any(step.is_reshape for y in arrays.values() if y._storage is x._storage for step in y._path):
                strides = x._strides
        computed.output(Tensor(results[n].term), strides=strides)
    for result in results:
        whole.output(Tensor(result.term, whole if result.fusion is fusion else result.fusion))
    program = TracedProgram(Pipeline(whole, options))
    if len(computed.results) < len(results):
        program.aliases = tuple(aliases[n] for n in range(len(results)))
        program._computing = TracedProgram(Pipeline(computed, options))
    return program


def _can_be_viewed(x: TracedArray) -> bool:
    is_plain = 0 not in x.shape and not any(step.picks for step in x._path)
    is_at_home = x._kind.is_array and x._kind.dialect == x._recorder.dialect  # results are of the first array's library
    return is_plain and is_at_home and isinstance(library_of(x._kind.type), NativeLibrary)


class TracedProgram(Program):
    """Its fusion has an output for every result. A call with no `out=` computes only those that are no views."""

    aliases: tuple[Alias, ...] = ()
    _computing: Program | None = None

    def _showing(self, request: Request) -> Program:
        """The program that a user is given runs the kernels that it shows."""
        program = super()._showing(request)
        vars(program)["_computing"] = None
        return program

    def _request(self, operands: Sequence[Operand], home: Home, into: bool = False) -> tuple[Request, dict[str, int]]:
        """Rules may find that a result only rearranges an argument, as `x.T * 1` does."""
        request, sizes = super()._request(operands, home, into)
        if not self.aliases and any(result.buffer.role != "output" for result in self._executable(request).results):
            request = replace(request, row_major=True)
        return request, sizes

    def _call_anew(self, arguments: Sequence[Any]) -> tuple[Call, Any]:
        if self._computing is None:
            return super()._call_anew(arguments)
        call, first = self._computing._call_anew(arguments)
        is_bare, operands = len(self._computing.fusion.results) == 1, self._operands(arguments)
        sizes = measure(self.fusion, [x.describe().shape if x.library else () for x in operands])
        given = (*arguments, *((first,) if is_bare else first))
        sources = [Operand("a result", given[alias.source]) for alias in self.aliases]
        makers = [(a.source, viewer(a.path, source, sizes)) for a, source in zip(self.aliases, sources, strict=True)]

        def warm(arguments: tuple[Any, ...]) -> Any:
            if (computed := call(arguments)) is MISS:
                return MISS
            arrays = (*arguments, computed) if is_bare else arguments + computed
            if len(makers) == 1:
                return makers[0][1](arrays[makers[0][0]])
            return tuple([make(arrays[source]) for source, make in makers])

        made = [
            make(source.value) if alias.is_view else given[alias.source]
            for alias, source, (_, make) in zip(self.aliases, sources, makers, strict=True)
        ]
        return warm, made[0] if len(made) == 1 else tuple(made)
