"""Estimates the time of a schedule for few rows.

It is limited by main memory, by L2 (each block reads the rows again), by the instructions that expand the weights, or
by the latency of each chunk's loads. An H100 has time for about 8 instructions for each weight of 4 bits.
"""

import math
from typing import NamedTuple

from egfuse.extract.loops.body import Body, Combine, Convert, Read, Scalar, cone
from egfuse.extract.loops.op_costs import instructions, state_words, unpacking
from egfuse.extract.loops.space import size_of
from egfuse.extract.machines.description import Machine
from egfuse.extract.schedule.family import Estimate, Occupancy
from egfuse.extract.schedule.roofline import moved_bytes, overlapped
from egfuse.extract.schedule.tile.cost import longest
from egfuse.extract.schedule.tile.thin.operands import ThinNest, thin_nest_of
from egfuse.extract.schedule.tile.thin.schedule import GROUP_ROWS, ROW_LANES, ThinSchedule
from egfuse.ir.index import typical
from egfuse.support.lazy import cached_on_first

# Instructions, as counted in compiled loops: of a load with its address and mask; of a guard; and to make a float of
# some loaded bits. Any other integer takes one instruction, which runs at an eighth of the rate.
_ACCESS, _GUARD, _FROM_FIELD, _FROM_INTEGER = 2, 2, 2.5, 8
_OVERHEAD_REGISTERS = 28  # for addresses, counters, and the values in flight of an expansion
_COPY_SHARE = 0.94  # of the rate of main memory, which a stream of loads reaches
_ISSUE_SHARE = 0.8  # of the rate of issue: conversions, and arithmetic on integers, have half as many lanes
_CROWDING_US = 0.3  # for a block that leaves no room beside it for another body's, or the next kernel's; estimated
# Of one multiprocessor, for the rows beyond the first group. All blocks ask for the same lines at once, and after the
# first chunk that time adds to the weights'. Fitted to 16 and 32 rows.
_SHARED_ROW_BYTES_PER_US = 1.6e4
_PRODUCT = 16 * 8 * 16  # multiply-adds of one instruction


class _Work(NamedTuple):
    """Of one lane, for one vector."""

    instructions: float
    loads: float
    bytes: float
    registers: float
    loads_in_a_row: int


def estimate(body: Body, s: ThinSchedule, machine: Machine) -> Estimate | None:
    m, cores, nest = machine, machine.tensor_cores, thin_nest_of(body)
    assert cores and nest
    weights, rows, early, epilogue = _works(nest, body)
    if (room := _occupancy(nest, s, m, weights, rows)) is None:
        return None
    blocks, chunks = max(1, typical(s.blocks)), typical(s.chunks)
    share = -(-blocks // m.multiprocessors)  # of the busiest multiprocessor
    vectors, steps = typical(size_of(s.summed)) / s.vector, chunks * s.unroll

    products = len(nest.products) * s.slabs * s.groups * s.vector / ROW_LANES
    step = 2 * s.slabs * weights.instructions + s.groups * (rows.instructions + early.instructions) + products
    turns = -(-s.tile_rows * s.tile_channels // s.threads)
    merging = len(nest.products) * (4 * s.slabs * s.groups + 2 * turns * s.warps)
    merging += 2 * s.warps * (turns * len(nest.folds) + s.groups * sum(map(len, nest.early_folds)))
    work = 2 * m.thread_instructions + steps * step + merging + turns * epilogue
    warps = min(share, room.resident) * s.warps
    rate = _ISSUE_SHARE * m.instructions_per_cycle * m.cycles_per_us / (1 + m.hiding_warps / warps)
    issue_us = share * s.threads * work / rate
    cores_us = share * s.warps * steps * products * _PRODUCT / (cores.multiply_adds_per_us * cores.warp_share)

    lines = 2 * s.slabs * GROUP_ROWS * weights.loads + s.tile_rows * (rows.loads + early.loads)
    l1_us = share * s.warps * steps * lines * m.request_cycles / m.cycles_per_us
    again = vectors * s.tile_rows * early.bytes  # L1 may keep what the early passes read
    fetched = vectors * (s.tile_channels * weights.bytes + s.tile_rows * rows.bytes) + again * (again > m.l1_bytes)
    cache_us = share * fetched / cores.operand_bytes_per_us
    memory_us = moved_bytes(body) / (_COPY_SHARE * m.memory_bytes_per_us)

    # The first loads find memory idle, and the later ones queue.
    waits = m.memory_latency_us + (chunks * max(weights.loads_in_a_row, rows.loads_in_a_row) - 1) * cores.miss_us
    end_us = m.block_us + m.barrier_us + m.cache_latency_us
    latency_us = -(-share // room.resident) * (waits + end_us + work * m.instruction_cycles / m.cycles_per_us)
    busy_us = longest(overlapped(max(memory_us, cache_us), l1_us, max(issue_us, cores_us), machine=m), latency_us)
    more_rows = max(0, s.tile_rows - GROUP_ROWS) * rows.bytes * vectors * (1 - 1 / max(1, chunks))
    busy_us += share * more_rows / _SHARED_ROW_BYTES_PER_US
    # With one chunk, the weights are on their way during the passes over the rows.
    pass_us = chunks * m.cache_latency_us * (chunks > 1) + 2 * m.shuffle_us + m.barrier_us
    start_us = m.memory_latency_us + len(nest.early_folds) * pass_us + _CROWDING_US * (room.resident == 1)
    return Estimate(m.launch_us + start_us + busy_us + end_us, moved_bytes(body), room)


def _occupancy(nest: ThinNest, s: ThinSchedule, m: Machine, weights: _Work, rows: _Work) -> Occupancy | None:
    folded = sum(map(state_words, nest.folds))
    sums = s.groups * (4 * s.slabs * len(nest.products) + folded)
    loaded = s.unroll * (2 * s.slabs * weights.registers + s.groups * rows.registers)
    registers = 8 * math.ceil((_OVERHEAD_REGISTERS + sums + loaded + 2 * s.slabs * len(nest.products)) / 8)
    shared = 4 * s.warps * s.tile_rows * (s.pitch * len(nest.products) + folded)
    resident = min(
        m.registers_per_multiprocessor // (registers * s.threads),
        m.threads_per_multiprocessor // s.threads,
        m.blocks_per_multiprocessor,
        m.shared_bytes_per_multiprocessor // (shared + m.shared_bytes_reserved),
    )
    fits = resident and registers <= m.registers_per_thread and shared <= m.shared_bytes_per_block
    # Few more are promised than there are, since the promise limits the compiler's registers.
    return Occupancy(min(resident, max(2, -(-typical(s.blocks) // m.multiprocessors))), shared) if fits else None


@cached_on_first
def _works(nest: ThinNest, body: Body) -> tuple[_Work, _Work, _Work, float]:
    """For a vector of weights, of a row, and of a row in the early passes; and for an element of the epilogue."""
    weights = _work(nest, [product.weights for product in nest.products], [])
    rows = _work(nest, [product.rows for product in nest.products], nest.late_folds)
    early = _work(nest, [], [fold for folds in nest.early_folds for fold in folds])
    after = cone((write.value for write in body.writes), lambda scalar: isinstance(scalar.kind, Combine))
    return weights, rows, early, sum(max(1, instructions(scalar)) for scalar in after)


def _work(nest: ThinNest, factors: list[Scalar], folds: list[Scalar]) -> _Work:
    roots = [*factors, *(operand for fold in folds for operand in fold.operands)]
    scalars = cone(roots, lambda scalar: isinstance(scalar.kind, Combine))
    count, fields = nest.vector * sum(map(instructions, folds)), unpacking(scalars)
    loads = size = registers = 0.0
    waits: dict[Scalar, int] = {}
    for scalar in (scalar for scalar in scalars if not scalar.loops.isdisjoint(nest.summed)):
        waits[scalar] = max((waits.get(x, 0) for x in scalar.operands), default=0)
        if isinstance(scalar.kind, Read):
            each = nest.distinct(scalar) // (run := nest.run(scalar))
            count += each * (_ACCESS + _GUARD * len(scalar.kind.guards))
            loads, size = loads + each, size + each * run * scalar.dtype.itemsize
            registers += each * math.ceil(run * scalar.dtype.itemsize / 4)
            waits[scalar] += 1
        else:
            count += nest.distinct(scalar) * _instructions(scalar, fields)
    return _Work(count, loads, size, registers, max(waits.values(), default=0))


def _instructions(scalar: Scalar, fields: set[Scalar]) -> float:
    if isinstance(scalar.kind, Convert) and scalar.dtype.is_float and scalar.operands[0].dtype.is_integer:
        return _FROM_FIELD if scalar in fields else _FROM_INTEGER
    return 0 if scalar in fields else instructions(scalar)
