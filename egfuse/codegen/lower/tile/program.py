"""The two programs of a block on sm_90: the producer's, which starts copies, and that of the warps that multiply.

producer                                    each warpgroup
for each tile:                              for each of its tiles:
    deliver what stays through the tile         for each stream, for each step:
    for each stream, for each step:                 wait for the step's deliveries, do its work, release them
        deliver its operands                    the epilogue, and the writes
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from egfuse.codegen import ir
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.tile.boxes import BoxStores, deliver
from egfuse.codegen.lower.tile.fragments import Fragments
from egfuse.codegen.lower.tile.group_cores import GroupCores
from egfuse.codegen.lower.tile.group_streams import GroupStreams
from egfuse.codegen.lower.tile.panels import Stores
from egfuse.codegen.lower.tile.places import GroupThread, Place, each_tile, fresh, tiles_of_block
from egfuse.codegen.lower.tile.rings import Ring, Turns
from egfuse.codegen.lower.tile.steps import Steps, Uses
from egfuse.codegen.lower.tile.writes import Writer
from egfuse.extract.loops.body import Body
from egfuse.extract.schedule.tile.program import Delivery
from egfuse.extract.schedule.tile.schedule import GROUP_WARPS, REGISTERS, GroupSchedule
from egfuse.ir.dtypes import DType, bool_, int32
from egfuse.ir.index import Index


def lower(context: Context, body: Body, schedule: GroupSchedule, block: Index) -> None:
    _Block(context, body, schedule, block).run()


class _Block:
    def __init__(self, context: Context, body: Body, s: GroupSchedule, block: Index) -> None:
        self._context, self._builder, self._schedule, self._block = context, context.builder, s, block
        self._program = program = s.program(body)
        dtype, warps = next(iter(program.nest.products.values())).b.dtype, GROUP_WARPS * s.tile_groups
        self._rings = [Ring(context, "ring", dtype, size, s.stages, warps) for size in s.rings(program)]
        self._resident: dict[Delivery, Ring] = {
            delivery: Ring(context, hint, dtype, s.delivered(delivery), stages, warps)
            for hint, delivery, stages in (("tile", program.for_tile, s.tile_stages), ("kept", program.for_kernel, 1))
            if delivery.staged
        }
        dtypes = dict.fromkeys(write.buffer.dtype for write in program.boxed)
        self._boxes: dict[DType, Stores] = {dtype: BoxStores(context, s, dtype) for dtype in dtypes}
        self._turns = Turns(context) if s.ping_pong else None

    def run(self) -> None:
        s, builder = self._schedule, self._builder
        builder.emit(ir.Position(warp := builder.value("warp", int32), "warp"))
        self._warp, (producer_registers, registers) = warp, REGISTERS[s.groups]
        consumers = self._role(GROUP_WARPS * s.groups, registers if producer_registers else None, self._consume)
        producer = self._role(s.threads // 32 - consumers.warps, producer_registers, self._produce)
        builder.emit(ir.Roles((consumers, producer)))

    def _role(self, warps: int, registers: int | None, emit: Callable[[], None]) -> ir.Role:
        with self._builder.collected() as body:
            emit()
        return ir.Role(warps, registers, tuple(body))

    def _produce(self) -> None:
        builder, s, program = self._builder, self._schedule, self._program
        builder.emit(ir.Comment("the producer: one thread starts all copies into shared memory"))
        with builder.when(builder.apply("equal", self._warp, GROUP_WARPS * s.groups)):
            builder.emit(ir.Elect(elected := builder.value("elected", bool_)))
            # The whole warp is needed to find a tile's steps, if they depend on data.
            by_warp = any(limit.data for stream in program.streams for limit in s.limits(stream))
            with nullcontext() if by_warp else builder.when(elected):
                self._deliver_all(partial(builder.when, elected) if by_warp else nullcontext)

    def _deliver_all(self, by_one_thread: Callable[[], AbstractContextManager[None]]) -> None:
        context, s, program = self._context, self._schedule, self._program
        if ring := self._resident.get(program.for_kernel):
            with by_one_thread():
                deliver(context, Place(s, {}, {}, 0), program.for_kernel, ring, 0)
        uses, tile_ring = Uses(context, program, s, 0), self._resident.get(program.for_tile)
        with each_tile(context, s, self._block) as (number, place):
            if tile_ring:
                with by_one_thread():
                    deliver(context, place, program.for_tile, tile_ring, number)
            for stream in program.streams:
                steps = Steps(context, stream, place)
                first = uses.take(stream, steps.count)
                with by_one_thread(), context.repeat("step", steps.count, steps.most) as step:
                    at = steps.place(step)
                    for delivery, ring, use in zip(stream.deliveries, self._rings, first, strict=False):
                        deliver(context, at, delivery, ring, use + step)
        with by_one_thread():
            for ring, use in zip(self._rings, uses.current(), strict=True):
                ring.drain(use)
            if tile_ring:
                tile_ring.drain(fresh(context, tiles_of_block(s, self._block), s.tiles + 1))

    def _consume(self) -> None:
        context, s, program = self._context, self._schedule, self._program
        self._builder.emit(ir.Comment("the warpgroups that multiply"))
        thread = GroupThread(s, context.indices.variable(self._warp, GROUP_WARPS * s.groups), context.thread % 32)
        cores, writer = GroupCores(context, program, thread), Writer(context, program, thread, self._boxes)
        if ring := self._resident.get(program.for_kernel):
            cores.open(program.for_kernel, ring, 0)
            cores.receive(program.for_kernel)
        first, stride = (thread.group, s.groups) if s.ping_pong else (0, 1)
        uses = Uses(context, program, s, first)
        with each_tile(context, s, self._block, first, stride) as (number, place):
            if ring := self._resident.get(program.for_tile):
                cores.open(program.for_tile, ring, number)
            values = Fragments(context, program, thread, cores, place)
            writer.read_ahead(values)
            GroupStreams(context, program, thread, cores, writer, self._rings, uses, self._turns, number).run(values)
            uses.skip(stride - 1)
            if program.streams and not program.epilogue_needs(program.for_tile):
                cores.close(program.for_tile)
            self._builder.emit(ir.Comment("the epilogue"))
            writer.write(values, program.writes)
            cores.finish()
            cores.close(program.for_tile)
        if self._boxes:
            self._builder.emit(ir.WaitBoxes())
