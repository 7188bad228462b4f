"""Hand schedules in nvFuser's spelling. The steps are checked as they are taken, and taken again in each build."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, Self

from egfuse.graph import functions
from egfuse.graph.fusion import Fusion
from egfuse.graph.schedules import Loop, Loops, scheduled_part
from egfuse.graph.tensor import Tensor
from egfuse.ir.bindings import Binding
from egfuse.ir.extents import as_axes, as_axis
from egfuse.ir.index import Expr
from egfuse.ir.terms import Reduce
from egfuse.nvfuser.checks import is_list
from egfuse.nvfuser.enums import ParallelType
from egfuse.nvfuser.errors import BadArgument, Unsupported, refusing
from egfuse.support.errors import Error

if TYPE_CHECKING:
    from egfuse.nvfuser import record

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
        """As far as egfuse has such loops. A schedule never changes the values, so the rest is only warned of."""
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
                        Loops(fusion, term, number).bind(position, binding)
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


class Schedulable:
    """The methods of a tensor that arrange its loops."""

    fusion: record.Fusion
    name: str
    draft: Tensor
    statement: record.Statement | None
    _place: tuple[Schedule, Stage] | None = None

    def _schedule(self) -> tuple[Schedule, Stage]:
        if self._place is None:
            drafted = self.statement.drafted[0] if self.statement and len(self.statement.drafted) == 1 else self.draft
            assert isinstance(drafted, Tensor)
            schedule = self.fusion.schedules[self] = Schedule(self.name, drafted)
            self._place = schedule, schedule.stages[0]
        return self._place

    @property
    def _loops(self) -> Loops:
        return self._schedule()[1].loops

    def get_loop_domain(self) -> list[IterDomain]:
        return self._schedule()[1].domain()

    def get_logical_domain(self) -> list[IterDomain]:
        return list(self._schedule()[0].logical)

    def axis(self, index: int) -> IterDomain:
        with refusing(f"{self.name}.axis"):
            return self.get_loop_domain()[as_axis(index, len(self._loops.extents))]

    def split(self, axis: int, factor: int, inner_split: bool = True) -> Self:
        with refusing(self.name):
            self._loops.split(axis, factor, inner=inner_split)
        return self

    def inner_split(self, axis: int, factor: int) -> Self:
        return self.split(axis, factor)

    def outer_split(self, axis: int, factor: int) -> Self:
        return self.split(axis, factor, inner_split=False)

    def merge(self, axis_o: int, axis_i: int | None = None) -> Self:
        with refusing(self.name):
            self._loops.merge(axis_o, axis_o + 1 if axis_i is None else axis_i)
        return self

    def reorder(self, old2new: Mapping[int, int]) -> Self:
        """The loops that are not named keep their order."""
        with refusing(f"{self.name}.reorder"):
            count = len(self._loops.extents)
            moved = dict(zip(as_axes([*old2new.values()], count), as_axes([*old2new], count), strict=True))
            others = (old for old in range(count) if old not in moved.values())
            self._loops.reorder([moved[new] if new in moved else next(others) for new in range(count)])
        return self

    def rfactor(self, axes: Sequence[int]) -> Self:
        """The tensor that reduces just `axes`. It can be scheduled, and cannot be an operand."""
        schedule, stage = self._schedule()
        with refusing(self.name):
            loops = stage.loops.rfactor(axes)
        partial: Self = self.fusion.new(self.draft)
        schedule.stages.append(Stage(partial.name, loops, dict(stage.bindings)))
        partial._place = schedule, schedule.stages[-1]
        return partial

    def cache_after(self, *_: Any, **__: Any) -> Self:
        """egfuse decides where values wait, so the steps that are taken on a cache change nothing."""
        cache: Self = self.fusion.new(self.draft)
        return cache

    cache_before = cache_after

    def set_memory_type(self, memory_type: object) -> None:
        """egfuse decides this."""

    def set_allocation_domain(self, new_allocation_domain: Sequence[IterDomain], new_contiguity: Any = True) -> None:
        """An order of an output's own axes, slowest first, is its layout. Pieces of axes stay where the whole is."""
        with refusing(f"{self.name}.set_allocation_domain"):
            loops = new_allocation_domain
            if not is_list(loops, lambda x: isinstance(x, IterDomain) and x._stage is self._schedule()[1]):
                raise BadArgument(f"a list of this tensor's axes is needed, not {loops!r:.80}")
        given, own = ([x._loop.axis for x in xs if not x.is_reduction()] for xs in (loops, self.get_logical_domain()))
        if len(given) == len(own) == self.draft.ndim and all(axis in given for axis in own):
            self.fusion.lay_out(self, [len(own) - 1 - given.index(axis) for axis in own])
        elif any(output.name == self.name for output in self.fusion.outputs()):
            left_open(f"the layout of {self.name}", "it is not an order of the tensor's own axes")

    def set_device_mesh(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(f"{self.name}.set_device_mesh is not supported: egfuse has no device meshes")


class Scheduler:
    """`fd.sched`."""

    def split(self, arg: Schedulable, dim: int, factor: int, inner_split: bool = True) -> None:
        arg.split(dim, factor, inner_split)

    def merge(self, arg: Schedulable, dim: int) -> None:
        arg.merge(dim)

    def reorder(self, arg: Schedulable, old2new: Mapping[int, int]) -> None:
        arg.reorder(old2new)

    def rfactor(self, arg: Schedulable, dims: Sequence[int]) -> Schedulable:
        return arg.rfactor(dims)

    reduction_factor = rfactor

    def parallelize(self, arg: Schedulable, axis: int, parallel_type: ParallelType) -> None:
        arg.axis(axis).parallelize(parallel_type)

    def cache_after(self, arg: Schedulable, *_: Any, **__: Any) -> Schedulable:
        return arg.cache_after()

    cache_before = cache_after

    def inline_most(self, *_: Any, **__: Any) -> None:
        """Other work always takes the loops of the kernel that it joins, so there is nothing to pass on."""

    inline_at = transform_like = parallelize_like = bounded_transform_backward = set_memory_type = inline_most

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") and "mesh" not in name:
            raise AttributeError(name)
        raise Unsupported(f"fd.sched.{name} is not supported: egfuse has no device meshes, nor nvFuser's schedulers")
