"""What a schedule needs of a multiprocessor, and so how many of its blocks fit on one."""

from egfuse.extract.loops.accesses import Access
from egfuse.extract.loops.nest import Nest
from egfuse.extract.loops.op_costs import prefix_words, state_words
from egfuse.extract.machines.description import Machine
from egfuse.extract.schedule.family import Occupancy
from egfuse.extract.schedule.simt.schedule import SimtSchedule
from egfuse.ir.index import typical
from egfuse.support.lazy import cached_on_first

BASE_REGISTERS = 14  # positions, pointers and masks
LONG_ROW = 32  # registers; beside fewer, the rest of the estimate has room for the operands that rows share


def occupancy(nest: Nest, s: SimtSchedule, m: Machine) -> Occupancy | None:
    """None if the schedule does not fit the machine."""
    registers, shared = _registers(nest, s), _shared_bytes(nest, s, m)
    resident = min(
        m.blocks_per_multiprocessor,
        m.threads_per_multiprocessor // s.threads,
        m.registers_per_multiprocessor // (s.threads * registers),
    )
    if shared:
        resident = min(resident, m.shared_bytes_per_multiprocessor // (shared + m.shared_bytes_reserved))
    fits = resident > 0 and registers <= m.registers_per_thread and shared <= m.shared_bytes_per_block
    return Occupancy(resident, shared) if fits else None


@cached_on_first
def _step_words(nest: Nest, vector: int, columns: bool) -> tuple[int, int]:
    """The registers for the accesses of one step: for all, and for the reads that the rows share."""

    def words(a: Access) -> int:
        whole = max(1, vector * a.itemsize // 4) if a.along(columns).stride else 1
        return whole if a.is_streamed else -(-whole // 2)  # small tensors are loaded as they are needed

    moving = [a for a in nest.accesses if a.reduction.moves and (a.scalar or (columns and a.parallel.stride > 1))]
    return sum(map(words, moving)), sum(words(a) for a in moving if a.scalar and not a.is_streamed)


def _registers(nest: Nest, s: SimtSchedule) -> int:
    loaded, common = _step_words(nest, s.vector, s.columns)
    elements = s.vector * s.unroll
    if s.hold == "registers":
        live = (elements + 2 * (s.peel is not None)) * nest.live_words
        if live > LONG_ROW:  # what the rows share, such as a scale, is loaded while they are held, and would spill
            live += s.unroll * common
        swept = max(loaded * s.unroll, live)
    else:
        swept = loaded * (min(s.unroll, 2) if s.hold == "shared" else s.unroll)
        # The later stages of a monoid need the chunk's elements again, widened.
        swept += elements * any(len(combine.operands) > 1 for combine in nest.body.combines)
    if nest.body.prefixes:  # a chunk's states wait for the threads before; each run has three of its own
        runs = (s.runs + s.end_turns * (s.peel is not None)) * (s.team_size > 1)
        swept = max(swept, elements * nest.prefix_words) + (2 + 3 * runs) * s.parallel_width * nest.prefix_words
    if s.persistent:  # the compiler keeps what is the same for every tile, widened
        swept += elements * sum(bool(a.scalar) and a.reduction.moves and not a.parallel.moves for a in nest.accesses)
    accumulators = s.unroll if s.columns else elements + 2 * (s.peel is not None)
    carried = sum(state_words(c) * (accumulators if c.loops else 1) for c in nest.body.carried)
    fixed = nest.invariant_words * s.parallel_width
    fixed += len(nest.once_a_tile) * bool(s.prefetch)
    total = BASE_REGISTERS + min(len(nest.accesses), 8) + swept + carried + fixed + s.vector + 8 * bool(s.persistent)
    return -(-total // 8) * 8


def _shared_bytes(nest: Nest, s: SimtSchedule, m: Machine) -> int:
    held = sum(a.itemsize for a in s.held(nest))
    tile = held * typical(s.chunks) * s.unroll * s.vector * s.threads * (1 + s.prefetch)
    warps = s.exchanges(m.warp)[1]
    copies = 0 if warps == s.cluster == 1 else (warps + s.cluster + 1) * (1 + bool(s.persistent))
    exchanged = 4 * nest.state_words * s.tile * copies + 64 * bool(copies) * len(nest.body.combines)
    if nest.body.prefixes and warps > 1:
        tables = sum(prefix_words(prefix) * nest.uses[prefix] for prefix in nest.body.prefixes)
        states = 2 * warps + 1 if s.scans_totals_once(m.warp) else warps
        exchanged += 4 * tables * (s.runs + s.end_turns * (s.peel is not None)) * states * s.tile
    rows = s.teams // m.warp if s.columns else s.teams
    if s.staged:
        tile = sum(read.dtype.itemsize * s.staged_size(read.dtype.itemsize) for read in nest.crossing)
    if s.spans:
        tile = sum(span.itemsize * s.tile * nest.reduction_size for span in nest.spans)
    gathered = (rows + 1) * (rows > 1) * s.chunk * sum(4 * state_words(c) for c in nest.body.carried)
    return tile + exchanged + gathered
