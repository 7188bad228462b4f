"""The values that a script holds while it writes a definition."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from egfuse.graph.tensor import Tensor
from egfuse.nvfuser.builder import Operand, Quantity
from egfuse.nvfuser.enums import DataType
from egfuse.nvfuser.errors import Refused
from egfuse.nvfuser.schedules import Schedulable
from egfuse.support.errors import user_line

if TYPE_CHECKING:
    from egfuse.nvfuser.record import Fusion, Statement


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.fusion.call(name, (self, *others), {})


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: self.fusion.call(name, (other, self), {})


class Val:
    def __init__(self, fusion: Fusion, name: str, draft: Operand, statement: Statement | None) -> None:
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


class TensorView(Val, Schedulable):
    draft: Tensor

    @property
    def ndim(self) -> int:
        return self.draft.ndim

    def size(self, dim: int) -> Scalar:
        size: Scalar = self.fusion.call("size", (self, dim), {})
        return size

    def shape(self) -> list[Scalar]:
        return [self.size(axis) for axis in range(self.ndim)]
