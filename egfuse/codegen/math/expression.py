"""Operands with Python's operators, so that a formula reads as mathematics while it emits IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from egfuse.codegen import ir
from egfuse.codegen.builder import Builder, constant
from egfuse.ir.dtypes import DType, Number, int16, int32, int64, uint8
from egfuse.ir.ops import OPS

BITS_OF_SIZE = {1: uint8, 2: int16, 4: int32, 8: int64}


class Context(Protocol):
    @property
    def builder(self) -> Builder: ...

    @property
    def gpu(self) -> bool: ...

    def compute(self, op: str, operands: Sequence[ir.Operand | Number]) -> ir.Operand: ...


def _operator(op: str, reflected: bool = False) -> Callable[[Expression, Argument], Expression]:
    return lambda self, other: self.apply(op, other, self) if reflected else self.apply(op, self, other)


class Expression:
    """Each row of the op table is a method: `x.maximum(0)`, `(x < 0).where(a, b)`."""

    def __init__(self, operand: ir.Operand, context: Context) -> None:
        self.operand = operand
        self.context = context
        self.dtype = operand.dtype
        self.bit_width = 8 * operand.dtype.itemsize

    def __getattr__(self, op: str) -> Callable[..., Expression]:
        if op not in OPS:
            raise AttributeError(op)
        return lambda *others: self.apply(op, self, *others)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __neg__(self) -> Expression:
        return self.negative()

    def __abs__(self) -> Expression:
        return self.abs()

    def __invert__(self) -> Expression:
        return self.bitwise_invert()

    @property
    def known(self) -> Number | None:
        return self.operand.value if isinstance(self.operand, ir.Constant) else None

    def wrap(self, operand: ir.Operand) -> Expression:
        return Expression(operand, self.context)

    def like(self, value: Number) -> Expression:
        return self.wrap(constant(value, self.dtype))

    def apply(self, op: str, *arguments: Argument) -> Expression:
        return self.wrap(self.context.compute(op, [a.operand if isinstance(a, Expression) else a for a in arguments]))

    def astype(self, dtype: DType) -> Expression:
        return self.wrap(self.context.builder.convert(self.operand, dtype))

    def view(self, dtype: DType) -> Expression:
        return self.wrap(self.context.builder.convert(self.operand, dtype, bitwise=True))

    def bits(self) -> Expression:
        return self.view(BITS_OF_SIZE[self.dtype.itemsize])

    def polynomial(self, coefficients: Sequence[float]) -> Expression:
        """The constant term comes first."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.fma(self, coefficient)
        return total

    def repeat(self, count: int, step: Callable[..., Sequence[Expression]], *others: Expression) -> Expression:
        """A loop that applies `step` to the state `(self, *others)`. The result is the last state's first value."""
        builder = self.context.builder
        state = [expression.operand for expression in (self, *others)]
        width = max(operand.width for operand in state)
        variables = [builder.declare("state", builder.widen(operand, width)) for operand in state]
        with builder.block(lambda body: ir.For(builder.value("step", int32), constant(count, int32), body)):
            stepped = step(*(self.wrap(builder.read(variable)) for variable in variables))
            for variable, value in zip(variables, stepped, strict=True):
                builder.emit(ir.Assign(variable, value.operand))
        return self.wrap(builder.read(variables[0]))

    def rarely(self, costly: Callable[[], Sequence[Expression]], *usual: Expression) -> list[Expression]:
        """`where(self, costly(), usual)` for several values, with `costly` behind a branch that no element may need."""
        builder = self.context.builder
        variables = [builder.declare("usual", value.operand) for value in usual]
        needed = self.wrap(builder.element(self.operand, 0))
        for element in range(1, self.operand.width):
            needed |= self.wrap(builder.element(self.operand, element))
        with builder.block(lambda body: ir.If(needed.operand, body)):
            for variable, rare, common in zip(variables, costly(), usual, strict=True):
                builder.emit(ir.Assign(variable, self.where(rare, common).operand))
        return [self.wrap(builder.read(variable)) for variable in variables]


Argument: TypeAlias = Expression | Number
