"""Estimates the time of a schedule by `mma.sync`.

A step keeps a multiprocessor busy for the longest of its products, its traffic in shared memory, its instructions and
the arrival of its operands. A block also waits: for its first operands, for loads, and in its epilogue. Other blocks on
the multiprocessor fill those waits. 128 x 256 x 64 takes 1.2 us on an H100, so 8192 x 8192 x 2048 takes about 640 us.
"""

from collections.abc import Sequence

from egfuse.extract.loops.body import Body, Scalar, Write
from egfuse.extract.machines.description import Machine
from egfuse.extract.machines.tensor_cores import TensorCores
from egfuse.extract.schedule.family import Estimate, Occupancy
from egfuse.extract.schedule.roofline import moved_bytes, multiply_adds
from egfuse.extract.schedule.tile.axes import Product
from egfuse.extract.schedule.tile.cost import TileWork, longest, mean_steps, with_memory
from egfuse.extract.schedule.tile.program import Delivery, Stream, TileProgram
from egfuse.extract.schedule.tile.resources import direct_reads, is_chunked
from egfuse.extract.schedule.tile.schedule import WARP_ROWS
from egfuse.extract.schedule.tile.warps.feeding import feeding_of
from egfuse.extract.schedule.tile.warps.schedule import WarpSchedule
from egfuse.ir.index import typical

_SCHEDULERS = 4  # of a multiprocessor, each with a quarter of the tensor cores
_SHARP = 16  # the order of the norm of limits that overlap well


def estimate(body: Body, s: WarpSchedule, machine: Machine) -> Estimate:
    program, cores = s.program(body), machine.tensor_cores
    assert cores is not None
    steps = {stream: mean_steps(s, stream) for stream in program.streams}
    delivered = 2 * typical(s.tiles) * sum(n * s.delivered(x) for stream, n in steps.items() for x in stream.deliveries)
    # Operands from main memory take longer than those from L2, and the ring must cover that.
    missing = min(1, 2 * moved_bytes(body) / max(1, delivered))
    model = _Block(program, s, cores, max(cores.load_us, missing * cores.miss_us))
    busy_us, alone_us = model.phase_us(program.epilogue, program.writes, [program.for_tile], None)
    alone_us += cores.epilogue_us
    for stream, count in steps.items():
        step_us = model.phase_us([*stream.scalars, *stream.folds], stream.writes, stream.deliveries, stream)
        busy_us, alone_us = busy_us + count * step_us[0], alone_us + count * step_us[1] + cores.load_us
    tiles = max(1, -(-typical(s.tiles) // machine.multiprocessors))  # of the busiest multiprocessor
    us, traffic = with_memory(
        longest(tiles * busy_us, -(-tiles // s.resident) * alone_us, order=_SHARP), program, s, machine
    )
    us += machine.launch_us + cores.start_us - cores.load_us  # the first wait for operands is in both
    return Estimate(us, traffic, Occupancy(s.resident, s.shared_bytes(program)))


class _Block(TileWork[WarpSchedule]):
    def __init__(self, program: TileProgram, s: WarpSchedule, cores: TensorCores, fetch_us: float) -> None:
        super().__init__(program, s, cores)
        self._warps, self._fetch_us = s.threads // 32, fetch_us

    def phase_us(
        self, scalars: Sequence[Scalar], writes: Sequence[Write], deliveries: Sequence[Delivery], stream: Stream | None
    ) -> tuple[float, float]:
        """Of a step or the epilogue: how long it keeps the multiprocessor busy, and how long a lone block takes."""
        program, s, cores = self._program, self._s, self._cores
        summing, axis = (stream.products, stream.axis) if stream else ([], None)
        products_us, work_us, _ = self.work_us(scalars, writes, summing, axis)
        feedings = [(s.pieces(x), feeding_of(x)) for each in deliveries for x in each.staged]
        feed_us = sum(pieces * feeding.instructions for pieces, feeding in feedings) / cores.instructions_per_us
        arrival_us = 2 * sum(map(s.delivered, deliveries)) / cores.operand_bytes_per_us
        issue_us = (work_us + feed_us) * self._warps / _SCHEDULERS
        # The measured share of the cores' rate has the copies of aligned operands in it, which issue in a sixth of it.
        delayed_us = products_us + cores.warp_interference * max(0.0, issue_us - products_us / 6)
        delayed_us += sum(pieces * x.accesses for pieces, x in feedings) * self._warps * cores.narrow_access_us
        busy_us = longest(delayed_us, issue_us, arrival_us, order=_SHARP)
        alone_us = busy_us * max(1, _SCHEDULERS / self._warps)
        if self._warps <= _SCHEDULERS:
            alone_us += work_us + feed_us
        loads = max((feeding.loads_in_a_row for _, feeding in feedings), default=0)
        waits_us = cores.load_us * bool(direct_reads(program, list(scalars)))
        if stream is None:
            return busy_us, alone_us + waits_us + cores.load_us * max(loads, bool(feedings))
        latency_us = self._fetch_us * max(loads, 1 / (s.stages - 1)) + (alone_us / 4 if loads or s.stages < 3 else 0)
        return busy_us, longest(alone_us + waits_us + cores.step_us, latency_us)

    def _product_us(self, product: Product, siblings: int) -> float:
        """Each warp loads its fragments of both operands, so shared memory limits a product of small shares."""
        s, cores = self._s, self._cores
        rows, columns = WARP_ROWS * s.slabs, s.width_of[product.columns]
        is_by_slab = is_chunked(product, s) and product.combine not in self._program.accumulated
        loaded = columns * (s.slabs if is_by_slab else 1) + s.span(product.columns) / self._warps
        if self._program.staged_a(product):
            loaded += (rows + s.tile_rows / self._warps) / max(1, siblings)
        fed = 2 * loaded * cores.multiply_adds_per_shared_byte
        each = longest(rows * columns / cores.warp_share, fed, order=_SHARP)
        return each * s.width_of[product.summed] * self._warps / cores.multiply_adds_per_us


def least_us(body: Body, machine: Machine) -> float:
    """The time of the products. What a mask hides is counted too, since `wgmma` would skip just as much."""
    cores = machine.tensor_cores
    return (
        multiply_adds(body) / (machine.multiprocessors * cores.multiply_adds_per_us * cores.warp_share) if cores else 0
    )
