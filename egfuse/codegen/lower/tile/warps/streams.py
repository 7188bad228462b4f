"""Streams whose operands the warps bring themselves, through a ring with one barrier a step.

With 3 stages, steps 0 and 1 are brought before the loop. In step `n` the block fills the stage of step `n + 2`, which
is that of step `n - 1`: all warps had read it before the last barrier.
"""

from collections.abc import Sequence

from egfuse.codegen import ir
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.tile.cores import DEPTH
from egfuse.codegen.lower.tile.fragments import Fragments
from egfuse.codegen.lower.tile.panels import Panels, lay_out
from egfuse.codegen.lower.tile.places import Place
from egfuse.codegen.lower.tile.step_work import StepWork
from egfuse.codegen.lower.tile.steps import Steps
from egfuse.codegen.lower.tile.streams import Streams
from egfuse.codegen.lower.tile.warps.cores import WarpCores
from egfuse.codegen.lower.tile.warps.feed import Feed, Work
from egfuse.codegen.lower.tile.writes import Writer
from egfuse.extract.schedule.tile.axes import Product
from egfuse.extract.schedule.tile.program import Staged, Stream, TileProgram
from egfuse.extract.schedule.tile.warps.schedule import WarpSchedule
from egfuse.ir.index import Index

Slice = dict[tuple[Staged, int], ir.Operand]  # the fragments for 16 of the summed axis, by their slab or first column


class WarpStreams(Streams):
    _cores: WarpCores

    def __init__(
        self,
        context: Context,
        program: TileProgram,
        cores: WarpCores,
        writer: Writer,
        ring: ir.Shared,
        s: WarpSchedule,
        block: Place,
    ) -> None:
        super().__init__(context, program, cores, writer)
        self._ring, self._schedule, self._block, self._feed = ring, s, block, Feed(context, program)

    def _stage(self, stream: Stream, step: Index) -> dict[Staged, Panels]:
        s, matrices = self._schedule, [staged for delivery in stream.deliveries for staged in delivery.staged]
        return lay_out(s, matrices, self._ring, step % s.stages * s.stage_elements(self._program))

    def _plan(self, stream: Stream, steps: Steps, step: Index) -> tuple[list[Work], list[Work]]:
        place = self._block.at_step(stream.axis, steps.place(step).numbers[stream.axis])
        return self._feed.plan(self._stage(stream, step), place, {stream.axis: (steps.count - 1 - step,)})

    def _fill(self, stream: Stream, steps: Steps) -> None:
        """Starts all stages but one."""
        self._feed.prepare(list(self._stage(stream, 0)), self._block, stream.axis)
        with self._context.repeat("stage", self._schedule.stages - 1) as step:
            _run(*self._plan(stream, steps, step))
            self._builder.emit(ir.CommitCopies())

    def _work(self, values: Fragments, stream: Stream, steps: Steps, joints: Sequence[Sequence[Product]]) -> None:
        cores, stages = self._cores, self._schedule.stages
        work = StepWork(self._context, cores, self._writer, values, stream, self._joint_sums(joints))

        def run(step: Index, is_edge: bool) -> None:
            cores.wait(stages - 2)
            copies, stores = self._plan(stream, steps, step + stages - 1)
            _run(copies)
            self._builder.emit(ir.CommitCopies())
            cores.panels |= self._stage(stream, step)
            work.step(work.values_at(steps, step, is_edge))
            _run(stores)

        self._fill(stream, steps)
        self._each_step(steps, 0, run)
        cores.wait(0)
        work.publish()

    def _multiply(self, values: Fragments, stream: Stream, steps: Steps, joints: Sequence[Sequence[Product]]) -> None:
        """Before each slice of 16 is multiplied, the next one's fragments are loaded, and a share of the copies is
        started. So a step's barrier comes before its last slice."""
        builder, cores, s = self._builder, self._cores, self._schedule
        slices = s.width_of[stream.axis] // DEPTH
        self._fill(stream, steps)
        cores.wait(s.stages - 2)
        carried = {key: builder.declare("fragment", value) for key, value in self._slice(stream, 0, 0).items()}
        sums = {product: self._sums_of(product) for product in stream.products}
        with self._context.repeat("step", steps.count, steps.most) as step:
            now: Slice = {key: builder.read(variable) for key, variable in carried.items()}
            tiles = {value: cores.tiles(value) for each in sums.values() for value in each.values()}
            copies, stores = self._plan(stream, steps, step + s.stages - 1)
            share = len(copies) if s.stages == 2 else -(-len(copies) // slices)
            for number in range(slices):
                _run(copies[number * share : (number + 1) * share])
                if number == slices - 1:
                    builder.emit(ir.CommitCopies())
                    _run(stores)
                    cores.wait(s.stages - 2)
                ahead = self._slice(stream, step + (number + 1) // slices, (number + 1) % slices * DEPTH)
                for product, each in sums.items():
                    a, b = self._operands(product)
                    for slab, value in each.items():
                        for column in range(0, s.width_of[product.columns], 16):
                            cores.multiply(tiles[value], now[a, slab], now[b, column], column)
                now = ahead
            for key, variable in carried.items():
                builder.emit(ir.Assign(variable, now[key]))
            for value, each_tile in tiles.items():
                cores.assign(value, each_tile)
        cores.wait(0)

    def _operands(self, product: Product) -> tuple[Staged, Staged]:
        a = self._program.staged_a(product)
        assert a is not None
        return a, self._program.staged_b(product)

    def _slice(self, stream: Stream, step: Index, depth: int) -> Slice:
        cores, s = self._cores, self._schedule
        cores.panels |= self._stage(stream, step)
        found: Slice = {}
        for product in stream.products:
            a, b = self._operands(product)
            if (a, 0) not in found:
                found |= {(a, slab): cores.first(a, stream.axis, slab, depth) for slab in range(s.slabs)}
            if (b, 0) not in found:
                found |= {(b, n): cores.second(product, depth, n) for n in range(0, s.width_of[product.columns], 16)}
        return found


def _run(*lists: Sequence[Work]) -> None:
    for each in lists:
        for work in each:
            work()
