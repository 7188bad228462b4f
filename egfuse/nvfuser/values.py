"""The tensors and scalars that a script holds while it writes a definition, and schedules it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol, Self

from egfuse.graph.schedules import Loops
from egfuse.graph.tensor import Tensor
from egfuse.ir.extents import as_axes, as_axis
from egfuse.nvfuser.builder import Operand, Quantity
from egfuse.nvfuser.checks import is_list
from egfuse.nvfuser.enums import DataType
from egfuse.nvfuser.errors import BadArgument, Refused, Unsupported, refusing
from egfuse.nvfuser.ops.table import Op
from egfuse.nvfuser.schedules import IterDomain, Schedule, Stage, left_open
from egfuse.support.errors import user_line


class Recorder(Protocol):
    """What a value needs from the definition that it belongs to."""

    schedules: dict[Any, Schedule]

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...
    def new(self, draft: Operand) -> Any: ...
    def outputs(self) -> list[Val]: ...
    def lay_out(self, tensor: object, stride_order: Sequence[int]) -> None: ...


@dataclass(eq=False)
class Statement:
    """One call of an op."""

    op: Op
    arguments: dict[str, Any]
    line: str
    results: list[Val] = field(default_factory=list)
    drafted: tuple[Operand, ...] = ()  # the results, as terms over placeholders for the operands

    @property
    def operands(self) -> list[Val]:
        listed = (x if isinstance(x, list) else [x] for x in self.arguments.values())
        return [x for values in listed for x in values if isinstance(x, Val)]


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.fusion.call(name, (self, *others), {})


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: self.fusion.call(name, (other, self), {})


class Val:
    def __init__(self, fusion: Recorder, name: str, draft: Operand, statement: Statement | None) -> None:
        """`draft` has the dtype, and as much of the shape as is known. An input has no `statement`."""
        self.fusion, self.name, self.draft, self.statement = fusion, name, draft, statement

    def __repr__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        """A script may write `if bias:` for `if bias is not None:`, but `if x > 0:` would always hold."""
        if self.statement is not None and self.dtype() is DataType.Bool:
            raise Refused(f"{self} has no value while its definition is written, at {user_line()}: use fd.ops.where")
        return True

    def dtype(self) -> DataType:
        return DataType(self.draft.dtype.name)

    def is_tensor(self) -> bool:
        return isinstance(self, TensorView)

    def is_symbolic(self) -> bool:
        return not (isinstance(self.draft, Quantity) and isinstance(self.draft.value, int | float))

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __truediv__, __mod__, __pow__ = _operator("truediv"), _operator("mod"), _operator("pow")
    __radd__, __rsub__, __rmul__ = _reflected("add"), _reflected("sub"), _reflected("mul")
    __rtruediv__, __rmod__, __rpow__ = _reflected("truediv"), _reflected("mod"), _reflected("pow")
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")


class Scalar(Val):
    draft: Quantity

    @property
    def is_literal(self) -> bool:
        return self.statement is None and not self.is_symbolic()


class TensorView(Val):
    draft: Tensor
    _place: tuple[Schedule, Stage] | None = None  # of its loops, once a script has asked for them

    @property
    def ndim(self) -> int:
        return self.draft.ndim

    def size(self, dim: int) -> Scalar:
        size: Scalar = self.fusion.call("size", (self, dim), {})
        return size

    def shape(self) -> list[Scalar]:
        return [self.size(axis) for axis in range(self.ndim)]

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
