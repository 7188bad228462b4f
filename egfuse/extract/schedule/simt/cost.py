"""The cost model: how long a schedule takes on a machine.

A kernel is limited by main memory, by L2, by the ports of L1, by instruction issue, by latency that too few
resident blocks leave uncovered, or by atomic updates of one address. Each is estimated, and they add as a norm.
"""

import math

from egfuse.extract.loops.body import Body
from egfuse.extract.loops.nest import Nest, nest_of
from egfuse.extract.loops.space import size_of
from egfuse.extract.machines.description import Machine
from egfuse.extract.schedule.family import Estimate
from egfuse.extract.schedule.roofline import code_drag, overlapped
from egfuse.extract.schedule.simt.instructions import exchange_instructions, sweep_instructions
from egfuse.extract.schedule.simt.occupancy import occupancy
from egfuse.extract.schedule.simt.ports import ports, width
from egfuse.extract.schedule.simt.schedule import SimtSchedule
from egfuse.extract.schedule.simt.traffic import traffic
from egfuse.ir.index import typical
from egfuse.support.lazy import cached_on_first


def estimate(body: Body, schedule: SimtSchedule, machine: Machine) -> Estimate | None:
    nest = nest_of(body, schedule.parallel, schedule.reduction)
    if (room := occupancy(nest, schedule, machine)) is None:
        return None
    s, m, resident = schedule, machine, room.resident
    chunks, sharers, tiles = typical(s.chunks), typical(s.sharers), typical(s.tiles)
    blocks = (s.persistent or tiles) * sharers
    rounds = -(-tiles // s.persistent) if s.persistent else 1
    slots = m.multiprocessors * resident * (1 - m.cluster_loss * math.log2(s.cluster))
    at_once = min(blocks, slots)
    waves = blocks / at_once
    share = max(1.0, blocks / m.multiprocessors if waves > 2 else -(-blocks // m.multiprocessors))

    moved = traffic(nest, s, m, at_once)
    accesses, (work, code) = ports(nest, s, m), sweep_instructions(nest, s, m)
    thread_work = m.thread_instructions + rounds * (work + accesses.instructions + exchange_instructions(nest, s, m))
    warps = min(share, resident) * s.threads / m.warp
    issue_rate = m.instructions_per_cycle * m.cycles_per_us / (1 + m.hiding_warps / warps)
    issue = share * s.threads * thread_work / issue_rate * code_drag(code, m)
    l1 = share * rounds * accesses.cycles / m.cycles_per_us
    memory = max(
        moved.charged_bytes / m.memory_bytes_per_us * (1 + m.cluster_drag * math.log2(s.cluster)),
        moved.cache_bytes / min(m.cache_bytes_per_us, m.multiprocessor_bytes_per_us * blocks / share),
    )

    own = m.serial_share * (issue + (0 if s.prefetch else memory)) / share
    alone = max(own, thread_work * m.instruction_cycles / m.cycles_per_us)
    if body.prefixes and s.exchanges(m.warp)[1] > 1:  # barriers keep its warps in step: all load, all add, all store
        alone = max(alone, issue / share + moved.cache_bytes / blocks / m.multiprocessor_bytes_per_us)
    waits = rounds * _waits(nest, s, m, chunks)
    block = m.block_us + alone + waits
    latency = (math.ceil(waves - 0.02) if waves < 3 else waves) * block
    contention = m.atomic_us * _contenders(nest)
    busy = overlapped(memory, issue, l1, latency, share * m.dispatch_us, contention, machine=m)
    tail = m.tail_share * busy / max(rounds, waves * (math.sqrt(chunks) if s.hold == "reread" else 1))
    return Estimate(m.launch_us + busy + tail, moved.memory_bytes, room)


@cached_on_first
def _contenders(nest: Nest) -> float:
    """The atomic updates of one address after its first, if a scatter's values are spread evenly over its elements."""
    if not nest.body.accumulates:
        return 0
    stores = (a for a in nest.accesses if a.scalar is None and a.buffer.role != "faults")
    return max(typical(size_of(a.loops)) * a.itemsize / max(1, a.footprint) - 1 for a in stores)


def _waits(nest: Nest, s: SimtSchedule, m: Machine, chunks: int) -> float:
    """The time for which a block waits on one tile."""
    shuffles, warps = s.exchanges(m.warp)
    across = m.cluster_us + s.cluster * s.tile * m.message_us
    exchange = shuffles * m.shuffle_us + (warps > 1) * m.barrier_us * (1 + s.columns) + (s.cluster > 1) * across
    wait = nest.exchange_rounds * exchange
    in_turn = warps * m.shuffle_us * s.scans_totals_once(m.warp)
    wait += len(nest.body.prefixes) * chunks * (exchange + (warps > 1) * m.barrier_us + in_turn)
    for switch in (x.switch for x in nest.body.switches if not s.is_decided(x.switch)):  # no load leaves its branch
        turns = s.searches(switch, s.team_size) * (1 + s.straddling(switch) * s.vector)
        wait += chunks * m.memory_latency_us * (turns - 1)
    wait += m.memory_latency_us * nest.gathers
    if s.hold == "reread":
        return wait + chunks * (m.memory_latency_us + (len(nest.sweeps) - 1) * m.cache_latency_us * m.reread_waits)
    held = s.held(nest)
    loads = [a for a in nest.accesses if a.scalar and a.reduction.moves and a not in held]
    wait += 2 * m.barrier_us * s.spans
    if s.hold == "registers":
        return wait + m.memory_latency_us + m.cache_latency_us * any(not a.is_streamed for a in loads)
    copies = all(width(a, s, m) * a.itemsize >= 4 for a in held)
    late = max((m.memory_latency_us if a.is_streamed else m.cache_latency_us / 2 for a in loads), default=0)
    return wait + m.memory_latency_us * (1 / (1 + 2 * s.prefetch) if copies else chunks) + chunks * late
