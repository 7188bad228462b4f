"""The program of a block that multiplies by `mma.sync`. All warps do all of it.

bring what stays for the whole kernel
for each tile (one, unless something stays for the whole kernel):
    bring what stays through the tile
    for each stream, for each step: bring a later step's operands, and do this one's work
    the epilogue, and the writes
"""

from contextlib import nullcontext
from dataclasses import replace

from egfuse.codegen import ir
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.tile.fragments import Fragments
from egfuse.codegen.lower.tile.panels import Stores, lay_out
from egfuse.codegen.lower.tile.places import Place, Thread, each_tile, place_of
from egfuse.codegen.lower.tile.warps.cores import WarpCores
from egfuse.codegen.lower.tile.warps.feed import Feed
from egfuse.codegen.lower.tile.warps.stores import PieceStores
from egfuse.codegen.lower.tile.warps.streams import WarpStreams
from egfuse.codegen.lower.tile.writes import Writer
from egfuse.extract.loops.body import Body
from egfuse.extract.schedule.tile.program import Delivery
from egfuse.extract.schedule.tile.warps.schedule import EVERY_TILE, WarpSchedule
from egfuse.ir.dtypes import DType, int32
from egfuse.ir.index import Index

_ALL_BANKS = 128  # bytes; the swizzle avoids conflicts if a panel's rows start at a multiple of it


def lower(context: Context, body: Body, s: WarpSchedule, block: Index) -> None:
    builder, program = context.builder, s.program(body)
    builder.emit(ir.Position(warp := builder.value("warp", int32), "warp"))
    thread = Thread(s, context.indices.variable(warp, s.threads // 32), context.thread % 32)
    cores, dtype = WarpCores(context, program, thread), next(iter(program.nest.products.values())).b.dtype

    def allocate(hint: str, size: int) -> ir.Shared:
        return context.allocate(hint, dtype, size, _ALL_BANKS)

    def bring(hint: str, delivery: Delivery, place: Place) -> None:
        if delivery.staged:
            matrices = lay_out(s, delivery.staged, allocate(hint, s.delivered(delivery)), 0)
            Feed(context, program).bring(matrices, place, {})
            cores.panels |= matrices
            cores.is_arriving = True

    ring = allocate("ring", s.stages * s.stage_elements(program)) if s.stage_elements(program) else None
    stores: dict[DType, Stores] = {}
    if program.boxed:
        memory = ring if ring and s.stores_through_ring(program) else allocate("outgoing", s.outgoing_elements(program))
        stores = {write.buffer.dtype: PieceStores(context, memory) for write in program.boxed}
    writer, is_persistent = Writer(context, program, thread, stores), s.most_blocks != EVERY_TILE
    bring("kept", program.for_kernel, Place(s, {}, {}, 0))
    with each_tile(context, s, block) if is_persistent else nullcontext((0, place_of(context, s, block))) as (_, tile):
        bring("tile", program.for_tile, tile)
        values = Fragments(context, program, thread, cores, _of_warp(tile, thread))
        writer.read_ahead(values)
        if ring:
            WarpStreams(context, program, cores, writer, ring, s, tile).run(values)
        builder.emit(ir.Comment("the epilogue"))
        writer.write(values, program.writes)
        if is_persistent:
            cores.wait(0)


def _of_warp(tile: Place, thread: Thread) -> Place:
    """The tile of a warp's column of warps."""
    s = tile.schedule
    if s.grid is None:
        return tile
    own = tile.numbers[s.grid] * s.sharers(s.grid) + thread.warp // s.row_warps
    return replace(tile, numbers=tile.numbers | {s.grid: own})
