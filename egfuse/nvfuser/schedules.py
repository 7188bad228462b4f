"""Hand schedules in nvFuser's spelling. The steps are checked as they are taken, and taken again in each build."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from egfuse.graph import functions
from egfuse.graph.fusion import Fusion
from egfuse.graph.schedules import Loop, Loops, scheduled_part
from egfuse.graph.tensor import Tensor
from egfuse.ir.bindings import Binding
from egfuse.ir.index import Expr
from egfuse.ir.terms import Reduce
from egfuse.nvfuser.enums import ParallelType
from egfuse.nvfuser.errors import BadArgument, Unsupported, refusing
from egfuse.support.errors import Error

_BINDINGS: dict[str, Binding | None] = {
    "grid": "grid",
    "block": "thread",
    "vectorize": "vector",
    "unroll": "unroll",
    "unswitch": None,
    "serial": None,
}


def _binding(parallel_type: ParallelType) -> Binding | None:
    if not isinstance(parallel_type, ParallelType):
        raise BadArgument(f"a ParallelType is needed, not {parallel_type!r}")
    if (kind := parallel_type.name.partition("_")[0]) not in _BINDINGS:
        raise Unsupported(f"{parallel_type} is not supported: egfuse has no device meshes, stream loops or TMA")
    return _BINDINGS[kind]


def _loops_of(loops: Loops) -> tuple[Loop, ...]:
    return loops._stages()[loops._stage].loops


def left_open(what: str, reason: object) -> None:
    warnings.warn(f"{what} is left to egfuse's cost model: {reason}", stacklevel=2)


@dataclass(eq=False)
class Stage:
    name: str  # of its tensor
    loops: Loops
    bindings: dict[str, ParallelType] = field(default_factory=dict)  # by the name of a loop, such as "i1.inner"

    def domain(self) -> list[IterDomain]:
        return [IterDomain(self, *pair) for pair in zip(_loops_of(self.loops), self.loops.extents, strict=True)]

    def bound(self) -> list[tuple[int, ParallelType]]:
        names = [str(loop.axis) for loop in _loops_of(self.loops)]
        return [(position, self.bindings[name]) for position, name in enumerate(names) if name in self.bindings]


class Schedule:
    """Of one tensor, and of those that its rfactors make."""

    def __init__(self, name: str, drafted: Tensor) -> None:
        self._reduced = head.axes if isinstance(head := scheduled_part(drafted.term).head, Reduce) else ()
        if not self._reduced:  # a view has loops too, in nvFuser
            drafted = functions.exp(drafted)
        self._scratch = Fusion()
        self.stages = [Stage(name, self._scratch.schedule(Tensor(drafted.term)))]
        self.logical = self.stages[0].domain()  # before any step

    @property
    def _steps(self) -> Any:
        return next(iter(self._scratch.schedules.values()))

    def lines(self) -> Iterator[str]:
        later = iter(self.stages[1:])
        for step in self._steps:
            name, arguments = self.stages[step.stage].name, step.arguments
            if step.action == "rfactor":
                yield f"{next(later).name} = {name}.rfactor({list(arguments)})"
            elif step.action == "reorder":
                yield f"{name}.reorder({ {old: new for new, old in enumerate(arguments)} })"
            else:
                yield f"{name}.{step.action.replace('split_outer', 'outer_split')}{arguments}"
        for stage in self.stages:
            yield from (f"{stage.name}.axis({position}).parallelize({kind})" for position, kind in stage.bound())

    def apply(self, fusion: Fusion, tensor: Tensor) -> None:
        """As far as egfuse has such loops. A schedule never changes the values, so the rest only warns."""
        if not self._steps and not any(stage.bindings for stage in self.stages):
            return
        term = scheduled_part(tensor.term)
        try:
            if (term.head.axes if isinstance(term.head, Reduce) else ()) != self._reduced:
                raise Error("it runs in the loops of the reduction that it comes from")
            fusion.schedule(tensor)
        except Error as error:
            return left_open(f"the schedule of {self.stages[0].name}", error)
        fusion.schedules[term] = self._steps
        for number, stage in enumerate(self.stages):
            for position, kind in stage.bound():
                try:
                    if binding := _binding(kind):
                        Loops(fusion.schedules, term, number).bind(position, binding)
                except Error as error:
                    left_open(f"{kind} on axis {position} of {stage.name}", error)


@dataclass(frozen=True)
class IterDomain:
    """One loop of a tensor."""

    _stage: Stage
    _loop: Loop
    _extent: Expr

    def __repr__(self) -> str:
        return f"{'r' if self._loop.reduced else 'i'}{{{self._extent}}}"

    def extent(self) -> Expr:
        return self._extent

    def is_reduction(self) -> bool:
        return self._loop.reduced

    def parallelize(self, parallel_type: ParallelType) -> None:
        with refusing("parallelize"):
            _binding(parallel_type)
        self._stage.bindings[str(self._loop.axis)] = parallel_type
