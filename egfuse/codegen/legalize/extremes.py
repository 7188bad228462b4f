"""Finds the integer minima and maxima that need no guard against a fault of ptxas.

ptxas joins two 32-bit minima or maxima into one instruction of three operands, and can lose an operand's negation
there. It does not see through `prmt`, so each is followed by one that changes nothing. That would double the cost of a
sorting network, inside which nothing is negated.
"""

from collections.abc import Iterable

from egfuse.codegen import ir
from egfuse.codegen.legalize.dead_code import mentioned

GUARD = " prmt.b32 %0, %0, %0, 0x3254;"


def unguarded_extremes(statements: Iterable[ir.Statement]) -> set[ir.Value]:
    """Those of loaded values and of other extremes, whose results are only stored or used by more of their kind."""
    plain: set[ir.Value] = set()
    found: set[ir.Value] = set()
    for statement in statements:
        match statement:
            case ir.Load(result):
                plain.add(result)
            case ir.Let(result, "minimum" | "maximum", operands) if result.dtype.is_integer:
                if plain.issuperset(operands):
                    found.add(result)
                else:
                    found.difference_update(operands)
                plain.add(result)
            case _ if found and not isinstance(statement, ir.Store):
                found.difference_update(mentioned(statement))
    return found
