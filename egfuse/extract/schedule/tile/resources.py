"""What a tile schedule takes of a multiprocessor: shared memory, and the registers of a thread."""

import math
from collections import Counter
from typing import NamedTuple

from egfuse.extract.buffers import Buffer
from egfuse.extract.loops.body import Read, Scalar
from egfuse.extract.loops.op_costs import state_words
from egfuse.extract.loops.space import size_of
from egfuse.extract.schedule.tile.axes import Product
from egfuse.extract.schedule.tile.matrices import PANEL
from egfuse.extract.schedule.tile.program import TileProgram
from egfuse.extract.schedule.tile.schedule import GROUP_WARPS, STORE_BUFFERS, WARP_ROWS, GroupSchedule, TileSchedule
from egfuse.ir.index import product as elements
from egfuse.ir.index import typical

BARRIER_BYTES = 1024  # for all barriers, and for what the panels' alignment wastes
OVERHEAD_REGISTERS = 26  # for addresses, counters, and the values in flight of pointwise work
PIPELINE_REGISTERS = 8  # more, for a second step's place in the rings
FOLD_REGISTERS = 20  # more, for reductions in the epilogue
EPILOGUE_REGISTERS = 12  # more, before reads are issued ahead


class SharedBytes(NamedTuple):
    """Of a block, whatever its numbers of stages."""

    stage: int  # one of every ring of the streams
    tile_stage: int
    fixed: int

    def total(self, stages: int, tile_stages: int) -> int:
        return stages * self.stage + tile_stages * self.tile_stage + self.fixed


def shared_bytes(program: TileProgram, s: GroupSchedule) -> SharedBytes:
    elements = s.delivered(program.for_kernel)
    dtypes = {write.buffer.dtype for write in program.boxed}
    elements += len(dtypes) * s.groups * GROUP_WARPS * STORE_BUFFERS * WARP_ROWS * PANEL
    columns = sum(
        s.width_of[stream.axis] * x.dtype.itemsize for stream in program.streams for x in stream.column_values
    )
    fixed = 2 * elements + s.groups * GROUP_WARPS * columns + BARRIER_BYTES
    return SharedBytes(2 * sum(s.rings(program)), 2 * s.delivered(program.for_tile), fixed)


def is_chunked(product: Product, s: TileSchedule) -> bool:
    """Whether a product that is computed where it is used is done a panel's width and a slab at a time."""
    return product.columns == s.grid


def registers(program: TileProgram, s: TileSchedule) -> int:
    """The accumulators of the streams, and the peak of the temporary sums and operands of other products."""
    nest, rows = program.nest, program.nest.axes.rows.set

    def sums(product: Product) -> int:
        is_piecewise = is_chunked(product, s) and product.combine not in program.accumulated
        return PANEL // 2 if is_piecewise else s.slabs * s.width_of[product.columns] // 2

    def operand(product: Product) -> int:
        return 0 if program.staged_a(product) else s.slabs * s.width_of[product.summed] // 4

    held = sum(sums(nest.products[owner]) for owner in set(program.accumulator_of.values()))
    held += sum(2 * s.slabs * state_words(fold) for fold in nest.folds if fold in program.accumulated)
    temporary = 0
    for stream in program.streams:
        inner = [nest.products[scalar] for scalar in stream.scalars if scalar in nest.products]
        # The sums' registers are freed as the next operand is made from them, so only half of that counts.
        made = sum(map(operand, stream.products))
        own = sum(map(sums, inner)) + sum(map(operand, inner)) + (made // 2 if inner and not s.pipelined else made)
        columns = (x for x in stream.scalars if isinstance(x.kind, Read) and x.loops & stream.axis.set)
        each = [(x, s.width_of[stream.axis] // (32 if x in stream.column_work else 4)) for x in columns]
        loaded = sum(count * max(2, x.dtype.itemsize) // 4 for x, count in each if not x.loops & rows)
        temporary = max(temporary, own + loaded + PIPELINE_REGISTERS * s.pipelined)
    for product in (nest.products[scalar] for scalar in program.epilogue if scalar in nest.products):
        temporary = max(temporary, sums(product) + operand(product))
    folding = (
        FOLD_REGISTERS
        if any(fold in program.epilogue and fold not in program.accumulated for fold in nest.folds)
        else 0
    )
    return held + temporary + folding + OVERHEAD_REGISTERS


def direct_reads(program: TileProgram, scalars: list[Scalar]) -> list[Scalar]:
    """The reads over the rows and a column axis that are not staged, so each thread loads its own elements."""
    rows = program.nest.axes.rows.set
    reads = (s for s in scalars if isinstance(s.kind, Read) and s.loops & rows and program.nest.axis_of[s])
    return [read for read in reads if not program.staged_read(read)]


def pieces(program: TileProgram, s: TileSchedule) -> int:
    """How many pieces the epilogue has, each one slab high and one panel wide."""
    axes = (program.nest.axis_of[scalar] for scalar in program.epilogue)
    return s.slabs * max((-(-s.width_of[axis] // PANEL) for axis in axes if axis), default=1)


def read_words(program: TileProgram, s: TileSchedule) -> dict[Buffer, float]:
    """The registers for all direct reads of the epilogue. An element that several columns read is loaded once."""
    nest, columns, most = program.nest, Counter[Buffer](), dict[Buffer, int]()
    for read in direct_reads(program, program.epilogue):
        axis, buffer = nest.axis_of[read], read.read.buffer
        assert axis is not None
        columns[buffer] += math.ceil(s.width_of[axis] * program.shares[read])
        row = typical(elements(buffer.shape)) // max(1, typical(size_of(read.loops - axis.set)))
        most[buffer] = max(8, row, most.get(buffer, 0))
    return {b: s.slabs * min(count, most[b]) / 2 * max(2, b.dtype.itemsize) / 4 for b, count in columns.items()}


def chunks_ahead(program: TileProgram, s: TileSchedule) -> int:
    """For how many pieces of the epilogue the direct reads fit in spare registers."""
    spare = max(0, s.register_room(program) - registers(program, s) - EPILOGUE_REGISTERS)
    if (words := sum(read_words(program, s).values())) <= spare:
        return pieces(program, s)
    reads = direct_reads(program, program.epilogue)
    first = sum(PANEL // 2 * max(2, read.dtype.itemsize) / 4 * program.shares[read] for read in reads)
    return min(pieces(program, s), int(spare / min(words, first)))
