"""Loads a thread's elements of a matrix from global memory.

As a fragment lies, a lane has 4 bytes of a row, so a warp's load touches 8 lines for 128 bytes. Where it can, a lane
loads 16 bytes in their place, and the four lanes of a row then exchange pairs: that takes a quarter of the loads.
"""

from functools import partial

from egfuse.codegen import ir
from egfuse.codegen.lower import access
from egfuse.codegen.lower.access import Vector
from egfuse.codegen.lower.context import Context
from egfuse.extract.buffers import Buffer
from egfuse.ir.index import Index

WIDE = 8  # 16-bit elements in a lane's load


def is_wide(context: Context, buffer: Buffer, vector: Vector) -> bool:
    """Whether the elements are whole loads of 16 bytes."""
    runs = list(access.runs(context, context.memories[buffer], buffer.alignment, [vector]))
    return all(len(run.uses) == WIDE for run in runs) and sum(len(run.uses) for run in runs) == len(vector)


def load(context: Context, buffer: Buffer, vector: Vector) -> ir.Operand:
    """Several columns may read one element, as the heads of a rotation do. It is loaded once."""
    emit = partial(access.load, context, context.memories[buffer], [vector], buffer.alignment)
    return context.builder.once((buffer, tuple(vector)), emit)[0]


def as_fragment(context: Context, lane: Index, value: ir.Operand) -> ir.Operand:
    """Transposes each 4 x 4 of pairs among a row's lanes: pair `p` of lane `l` becomes pair `l` of lane `p`."""
    builder = context.builder

    def exchanged(value: ir.Operand, distance: int) -> ir.Operand:
        sides = [[k for k in range(value.width) if k // 2 // distance % 2 == side] for side in (0, 1)]
        low, high = (builder.pack([(value, k) for k in side]) for side in sides)
        keeps_high = context.indices.test(lane // distance % 2 - 1)
        taken = builder.shuffle(builder.apply("where", keeps_high, low, high), distance)
        halves = builder.apply("where", keeps_high, taken, low), builder.apply("where", keeps_high, high, taken)
        places = {k: (half, n) for half, side in zip(halves, sides, strict=True) for n, k in enumerate(side)}
        return builder.pack([places[k] for k in range(value.width)])

    return builder.once((value, as_fragment), lambda: exchanged(exchanged(value, 1), 2))
