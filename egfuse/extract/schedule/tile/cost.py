"""Estimates the time of a tile schedule: waves of tiles, each some steps and an epilogue, against main memory.

A step takes the longest of its products, its traffic in shared memory and the arrival of its operands, and most of its
other instructions add to that. 128 x 256 x 64 moves 128 KB through shared memory, in 0.63 us. So 8192 x 8192 x 2048, in
16 waves of 32 steps and an epilogue, takes about 350 us.
"""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from typing import Generic, TypeVar

from egfuse.extract.buffers import Buffer
from egfuse.extract.loops.accesses import footprint
from egfuse.extract.loops.body import Body, Combine, Read, Scalar, Write
from egfuse.extract.loops.op_costs import instructions
from egfuse.extract.loops.space import multiple_of, size_of, strides_in
from egfuse.extract.machines.description import Machine
from egfuse.extract.machines.tensor_cores import TensorCores
from egfuse.extract.schedule.family import Estimate, Occupancy
from egfuse.extract.schedule.roofline import moved_bytes
from egfuse.extract.schedule.tile.axes import Axis, Product
from egfuse.extract.schedule.tile.matrices import ALIGNED, PANEL
from egfuse.extract.schedule.tile.program import Stream, TileProgram
from egfuse.extract.schedule.tile.resources import (
    chunks_ahead,
    direct_reads,
    is_chunked,
    pieces,
    read_words,
    shared_bytes,
)
from egfuse.extract.schedule.tile.schedule import SLAB, WARP_ROWS, WIDEST, GroupSchedule, TileSchedule
from egfuse.ir.index import Index, Loop, Variable, typical
from egfuse.support.lazy import cached_on_first

ONLINE_INSTRUCTIONS = 6  # for each element: its maximum, exponential, sum and rounding
S = TypeVar("S", bound=TileSchedule)
_OVERLAP = 6  # limits add as a norm of this order
_USUAL_REUSE = 128 * 256 / (2 * (128 + 256))  # multiply-adds for each byte of operands
_SEEN_SHARE = 0.7  # of the steps, which limits that are read at run time are taken to leave
_TWO_STAGE_DRAG = 1.4  # how many times longer a step takes with so few; measured
_COPY_SHARE = 0.92  # of the rate of main memory, which a stream of boxes reaches


def estimate(body: Body, s: GroupSchedule, machine: Machine) -> Estimate:
    program, cores = s.program(body), machine.tensor_cores
    assert cores is not None
    model = _Tile(program, s, cores)
    steps = {stream: mean_steps(s, stream) for stream in program.streams}
    delivered = 2 * typical(s.tiles) * sum(n * s.delivered(x) for stream, n in steps.items() for x in stream.deliveries)
    # What a tile brings from main memory, and not from L2, takes longer, and the ring must cover that.
    latency_us = cores.miss_us * min(1, 2 * moved_bytes(body) / max(1, delivered)) / max(1, s.stages - 1)
    step_us = {stream: max(model.step_us(stream), latency_us) for stream in steps}
    streams_us = sum(step_us[stream] * (n + cores.edge_share * _edges(s, stream)) for stream, n in steps.items())
    streams_us += bool(steps) * cores.read_us_per_byte * 4 * 32 * s.row_warps * sum(read_words(program, s).values())
    products_us, work_us, waits_us = model.work_us(program.epilogue, program.writes, (), None)
    waits_us += cores.epilogue_us * (pieces(program, s) * s.tile_groups + 4) / 12
    ahead = chunks_ahead(program, s)
    waits_us += cores.late_read_us * (pieces(program, s) - ahead) / max(1, ahead)
    waves = s.run * -(-typical(s.tiles) // (s.run * typical(s.blocks)))
    if s.run == 1 and any(map(s.limits, program.streams)):  # the block with the longest tiles ends last
        most_us = [max(_sampled_steps(s, stream)) * us for stream, us in step_us.items()]
        streams_us += max(0, sum(most_us) - streams_us) / math.sqrt(waves)
    if s.ping_pong:
        alone_us = cores.lone_warp_drag * work_us + products_us + waits_us
        busy_us = streams_us + products_us + cores.interference * work_us
        us = waves * longest(busy_us, (streams_us + alone_us) / 2, order=2 * _OVERLAP) + work_us + waits_us
    elif program.streams:
        us = waves * (streams_us + products_us + s.groups * work_us + waits_us)
    else:
        us = waves * model.shared_us(products_us / s.groups, work_us, waits_us + cores.load_us * (s.tile_stages < 2))
    filled = 2 * typical(s.tiles) * sum(n * _filled(s, stream) for stream, n in steps.items())
    us, traffic = with_memory(max(us, filled / cores.fill_bytes_per_us), program, s, machine)
    shared = shared_bytes(program, s).total(s.stages, s.tile_stages)
    return Estimate(machine.launch_us + cores.start_us + us, traffic, Occupancy(1, shared))


def with_memory(us: float, program: TileProgram, s: TileSchedule, machine: Machine) -> tuple[float, int]:
    """The time once main memory limits it too, and the bytes moved."""
    body = program.nest.body
    partial_bytes = sum(_bytes(write) for write in body.writes if program.nest.partial_under(write.value))
    extra = partial_bytes and (typical(s.partial_results(body)) - 1) * partial_bytes
    moved = moved_bytes(body) + _read_again(program, machine.cache_bytes)
    assert machine.tensor_cores is not None
    stores_us = _partial_sectors(program, machine.sector_bytes) / machine.tensor_cores.partial_sectors_per_us
    us = longest(us, stores_us, moved / (_COPY_SHARE * machine.memory_bytes_per_us), order=2 * _OVERLAP)
    return us + machine.partial_cost * extra / machine.memory_bytes_per_us, moved + extra


@cached_on_first
def _partial_sectors(program: TileProgram, sector_bytes: int) -> float:
    """The sectors that direct stores to unaligned rows touch.

    Neighbouring lanes store a run of 8 elements. Along the columns each has a pair: at an odd pitch, two stores.
    """
    nest, count = program.nest, 0.0
    for write in (write for write in nest.body.writes if write not in program.boxed):
        if not ((columns := nest.axis_in(write.loops)) and write.loops & nest.axes.rows.set):
            continue
        for axis in (axis for axis in (columns, nest.axes.rows) if strides_in(write.offset).get(axis.loops[-1]) == 1):
            if (aligned := math.gcd(ALIGNED, multiple_of(write.offset - axis.loops[-1].expr))) < ALIGNED:
                sectors = 1 + (ALIGNED - aligned) * write.buffer.dtype.itemsize / sector_bytes
                stores = 2 if aligned == 1 and axis == columns else 1
                count += typical(size_of(write.loops)) / ALIGNED * sectors * stores
    return count


def _filled(s: TileSchedule, stream: Stream) -> float:
    """The elements in a step's boxes that lie beyond the last row or column of the result, as a mean over the tiles."""
    outside = {
        axis: 1 - typical(axis.extent) / max(1, typical(s.count(axis)) * s.span(axis))
        for axis in filter(None, (s.axes.rows, s.grid))
    }
    return sum(s.elements(x) * outside.get(x.outer, 0) for delivery in stream.deliveries for x in delivery.staged)


def _edges(s: TileSchedule, stream: Stream) -> float:
    """About how many of a tile's steps are slower than the others."""
    return len(s.limits(stream)) * max(1, s.tile_rows / s.width_of[stream.axis]) + (not stream.only_multiplies)


@cached_on_first
def _read_again(program: TileProgram, cache_bytes: int) -> int:
    """The bytes of operands that L2 cannot keep from one value of the batch to the next."""
    again = 0
    for read in (x.scalar for x in program.staged.values() if isinstance(x.scalar.kind, Read)):
        outer = takewhile(lambda loop: loop not in read.loops, program.nest.axes.batch)  # noqa: B023 - it is used at once
        if (times := typical(size_of(outer))) > 1 and (size := footprint(read)) > cache_bytes:
            again += (times - 1) * size
    return again


def mean_steps(s: TileSchedule, stream: Stream) -> float:
    return statistics.fmean(_sampled_steps(s, stream))


def _sampled_steps(s: TileSchedule, stream: Stream) -> list[float]:
    """The steps that some evenly spaced tiles take."""
    if not s.limits(stream):
        return [typical(s.steps(stream.axis))]
    if (key := (s.tile_rows, s.width_of[stream.axis], s.parts)) not in stream.samples:
        stream.samples[key] = _visible_steps(s, stream)
    return stream.samples[key]


def _visible_steps(s: TileSchedule, stream: Stream) -> list[float]:
    batch: dict[Variable, Index] = {loop: loop.extent // 2 for loop in s.axes.batch}
    tiles, outer = -(-typical(s.axes.rows.loops[-1].extent) // s.tile_rows), typical(size_of(stream.axis.loops[:-1]))
    seen = (s.visible(stream, batch, (tiles - 1) * n // 4 * s.tile_rows, {}) for n in range(5))
    share = _SEEN_SHARE if any(limit.data for limit in s.limits(stream)) else 1
    taken = (share * (min(map(typical, x.ends)) - max(map(typical, x.starts))) for x in seen)
    return [outer * max(1, steps / s.parts) for steps in taken]


def _bytes(write: Write) -> int:
    return typical(size_of(write.loops)) * write.buffer.dtype.itemsize


def longest(*limits: float, order: int = _OVERLAP) -> float:
    return float(sum(limit**order for limit in limits) ** (1 / order))


class TileWork(ABC, Generic[S]):
    """Counts the work on one tile."""

    def __init__(self, program: TileProgram, s: S, cores: TensorCores) -> None:
        self._program, self._nest, self._s, self._cores = program, program.nest, s, cores

    def work_us(
        self, scalars: Sequence[Scalar], writes: Sequence[Write], summing: Sequence[Product], axis: Axis | None
    ) -> tuple[float, float, float]:
        """A tile's time on the tensor cores; a warp's for other instructions; and its waits for products."""
        nest, s, cores = self._nest, self._s, self._cores
        here = [x for x in scalars if axis is None or x.loops & axis.set or isinstance(x.kind, Combine)]
        inner = [nest.products[x] for x in here if x in nest.products and x not in self._program.accumulated]
        shared = {p.a for p in summing if p.is_online}  # sums of the same exponentials cost an addition
        here = [x for x in here if not (x in nest.folds and x.operands[0] in shared)]
        plain = (x for x in here if x not in nest.products and x not in self._program.conditions)
        count = sum(self._instructions(x) * self._program.shares[x] for x in plain)
        for p in (p for p in summing if p.is_online):
            count += ONLINE_INSTRUCTIONS * self._elements(p.a.loops) + self._elements(p.combine.loops)
        for write in writes:
            is_boxed = write in self._program.boxed
            each = cores.box_access_instructions if is_boxed else self._access(write.buffer, write.offset, write.loops)
            count += each * self._elements(write.loops)
        waits = sum(s.slabs * -(-s.width_of[p.columns] // PANEL) if is_chunked(p, s) else 1 for p in inner)
        products_us = sum(self._product_us(p, sum(p.a is q.a for q in summing)) for p in (*inner, *summing))
        return products_us, count / cores.instructions_per_us, waits * cores.wait_us

    @abstractmethod
    def _product_us(self, product: Product, siblings: int) -> float:
        """Of one of so many products that share their first operand."""

    def _instructions(self, scalar: Scalar) -> float:
        if isinstance(scalar.kind, Read):
            is_staged = self._program.staged_read(scalar)
            each = (
                self._cores.box_access_instructions
                if is_staged
                else self._access(scalar.read.buffer, scalar.read.offset, scalar.loops)
            )
            return each * self._elements(scalar.loops)
        if isinstance(scalar.kind, Combine) and scalar in self._program.accumulated and scalar.kind.over:
            return instructions(scalar) * self._elements(scalar.kind.over | self._s.axes.rows.set)
        over = scalar.kind.over if isinstance(scalar.kind, Combine) else frozenset()
        return instructions(scalar) * self._elements(scalar.loops | over)

    def _access(self, buffer: Buffer, offset: Index, loops: frozenset[Loop]) -> float:
        axis, cores = self._nest.axis_in(loops), self._cores
        if not (axis and loops & self._s.axes.rows.set):
            return 1  # a warp's lanes share a few lines
        drag = 1 if strides_in(offset).get(axis.loops[-1]) == 1 else cores.scattered_access_drag
        return cores.direct_access_instructions * math.sqrt(buffer.dtype.itemsize / 2) * drag

    def _elements(self, loops: frozenset[Loop]) -> float:
        """That a thread has of a value over these loops."""
        s, axis = self._s, self._nest.axis_in(loops)
        rows = s.slabs * WARP_ROWS / 8 if loops & s.axes.rows.set else 1
        return rows * (s.width_of[axis] / 4 if axis else 1)


class _Tile(TileWork[GroupSchedule]):
    def step_us(self, stream: Stream) -> float:
        s, cores = self._s, self._cores
        scalars = [scalar for scalar in (*stream.scalars, *stream.folds) if scalar not in stream.column_work]
        products_us, work_us, waits_us = self.work_us(scalars, stream.writes, stream.products, stream.axis)
        # A lane computes an eighth of its columns' values, and loads all of them from shared memory, 16 bytes at once.
        count = sum(self._instructions(x) / 8 for x in stream.column_work)
        count += sum(self._elements(x.loops) * x.dtype.itemsize / 16 for x in stream.column_values)
        work_us += count / cores.instructions_per_us
        if direct_reads(self._program, stream.scalars):
            waits_us += cores.load_us
        delivered = 2 * sum(map(s.delivered, stream.deliveries))
        arrival_us, share = delivered / cores.box_bytes_per_us, cores.delivery_share
        products_us = (1 - share) * products_us + share * delivered * _USUAL_REUSE / cores.peak_multiply_adds_per_us
        products = [*stream.products, *filter(None, map(self._nest.products.get, stream.scalars))]
        fed = sum(
            self._fed_bytes(p, sum(p.a is q.a for q in stream.products))
            for p in products
            if p.b.loops & stream.axis.set
        )
        products_us = max(products_us, (fed + delivered) / cores.shared_bytes_per_us)
        if not work_us:
            busy_us = products_us + (0 if s.ping_pong else cores.step_us)
            return max(busy_us, arrival_us) * {2: _TWO_STAGE_DRAG, 3: cores.three_stage_drag}.get(s.stages, 1)
        if s.pipelined:  # the stream's own products no longer wait for the warpgroup's work
            waits_us -= sum(self._product_us(product, 1) for product in stream.products) / s.groups
        else:
            waits_us += cores.wait_us * bool(stream.products)
        return longest(self.shared_us(products_us / s.groups, work_us, waits_us), arrival_us)

    def shared_us(self, products_us: float, work_us: float, waits_us: float) -> float:
        """Of warpgroups that each alternate between products and other work, from the times of one."""
        groups, cores = self._s.groups, self._cores
        alone_us = products_us + work_us * cores.lone_warp_drag / 2 + waits_us
        delaying = groups * cores.pipelined_interference if self._s.pipelined else min(groups, cores.lockstep_groups)
        busy_us = groups * products_us + delaying * work_us
        return max(longest(busy_us, alone_us, order=2 * _OVERLAP), groups * work_us)

    def _product_us(self, product: Product, siblings: int) -> float:
        """Shared memory must feed the cores, and limits a narrow product whose first operand is there too."""
        s, cores = self._s, self._cores
        multiply_adds = s.tile_rows * s.width_of[product.columns] * s.width_of[product.summed]
        fed_us = self._fed_bytes(product, siblings) / cores.shared_bytes_per_us
        return max(multiply_adds / cores.peak_multiply_adds_per_us, fed_us)

    def _fed_bytes(self, product: Product, siblings: int) -> float:
        """Each slab reads the second operand. Siblings that fit one instruction read the first together."""
        s, columns = self._s, self._s.width_of[product.columns]
        rows = SLAB / max(1, min(siblings, WIDEST // columns)) if self._program.staged_a(product) else 0
        return 2 * (rows + columns) * s.width_of[product.summed] * s.tile_rows / SLAB
