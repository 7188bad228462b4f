"""The two statements that legalizing for a GPU adds to the IR. Both printers write them as inline PTX."""

from dataclasses import dataclass
from typing import TypeAlias

from egfuse.codegen import ir
from egfuse.ir.dtypes import bool_, float32, float64, int32, int64

CONSTRAINTS = {bool_: "r", int32: "r", int64: "l", float32: "f", float64: "d"}

ElementOf: TypeAlias = tuple[ir.Operand, int]  # a vector, and a position in it


@dataclass(frozen=True)
class Instruction:
    """A pure function, element by element like `Let`. In `text`, %0 is the result and the operands follow."""

    result: ir.Value
    name: str  # equal names have equal texts
    text: str
    operands: tuple[ir.Operand, ...]


@dataclass(frozen=True)
class Effect:
    """Runs once, in order with all other effects. In `text`, the result's elements come first, and the inputs follow.

    An address is passed as 64 bits in global memory and 32 in shared memory, and a bool as the int32 0 or 1.
    """

    name: str
    text: str
    inputs: tuple[ElementOf | ir.Address, ...] = ()
    result: ir.Value | None = None
    zeroed: bool = False  # the result is 0 unless the text writes it


Statement: TypeAlias = ir.Statement | Instruction | Effect
