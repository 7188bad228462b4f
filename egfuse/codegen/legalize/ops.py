"""Expands the ops that have no spelling, and the conversions that the machine lacks."""

from collections.abc import Collection
from dataclasses import replace

from egfuse.codegen import ir
from egfuse.codegen.legalize.rewriter import Rewriter
from egfuse.codegen.math import Emitter, formula
from egfuse.codegen.math.casts import cast
from egfuse.codegen.math.expression import Expression
from egfuse.ir.dtypes import DType, bool_, uint8


def expand_ops(kernel: ir.Kernel, gpu: bool, native: Collection[DType]) -> ir.Kernel:
    """Afterwards a `Convert` means the machine's own conversion, which `casts.cast` describes."""
    rewriter = Rewriter("a")
    emitter = Emitter(rewriter, "exact", gpu)

    def expand(statement: ir.Statement) -> None:
        match statement:
            case ir.Let(result, op, operands) if formula(op, operands[-1].dtype, "exact", gpu):
                rewriter.define(result, emitter.compute(op, operands))
            case ir.Convert(result, operand, False):
                rewriter.define(result, cast(Expression(operand, emitter), result.dtype, native).operand)
            case ir.Convert(result, operand) if bool_ in (result.dtype, operand.dtype):
                source = Expression(operand, emitter)
                byte = source.astype(uint8) if source.dtype is bool_ else source.bits()
                converted = byte.not_equal(0) if result.dtype is bool_ else byte.view(result.dtype)
                rewriter.define(result, converted.operand)
            case _:
                rewriter.emit(statement)

    return replace(kernel, body=rewriter.rewrite(kernel.body, expand))
