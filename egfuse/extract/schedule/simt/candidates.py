"""Lists the schedules of a body on a GPU.

For each order of the loops it chooses the direction and width of vectors and the shape of a block (`_bases`), then
how a team sweeps (`_sweeps`), and last how many blocks share a reduction in parts (`_shared_out`).
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from egfuse.extract.loops.body import Body
from egfuse.extract.loops.nest import Nest, nest_of, nests_of
from egfuse.extract.loops.space import multiple_of, size_of
from egfuse.extract.machines.description import Machine
from egfuse.extract.schedule.simt.occupancy import occupancy
from egfuse.extract.schedule.simt.schedule import Hold, SimtSchedule
from egfuse.ir.index import Index, ceil_divide, interval, typical, variables

LONG_BODY = 150  # instructions for each element: memory is no limit, and short vectors keep the code small
SAMPLING_STRIDE = 13
UNCUTTABLE = 5  # terms; a reduction with its casts, its positions and a view has no more
MOST_UNROLLED = 64  # elements that one thread has in one chunk


def candidates(body: Body, machine: Machine) -> Iterator[SimtSchedule]:
    if not (machine.is_gpu and body.is_flat) or body.bound:
        return
    shapes = [(nest, base) for nest in nests_of(body) for base in (*_bases(nest, machine), *_spanned(nest, machine))]
    needs_scalars = len(body.terms) <= UNCUTTABLE and not body.block
    for s in _swept(body, shapes, machine):
        needs_scalars = needs_scalars and not occupancy(nest_of(body, s.parallel, s.reduction), s, machine)
        yield s
    if needs_scalars:  # no vector fits, and the body cannot be cut into smaller ones
        shapes = [(nest, base.changed(vector=1, peel=None)) for nest, base in shapes if not base.spans]
        yield from _swept(body, shapes, machine)


def _swept(body: Body, shapes: Sequence[tuple[Nest, SimtSchedule]], machine: Machine) -> Iterator[SimtSchedule]:
    is_partial = body.carried or (body.combines and body.is_divisible)
    # Neighbours in the list are alike, so a good one turns up sooner if they are taken far apart.
    for nest, base in (shape for start in range(SAMPLING_STRIDE) for shape in shapes[start::SAMPLING_STRIDE]):
        for swept in [base] if base.spans else _sweeps(nest, machine, base):
            if not is_partial:
                yield swept
            elif room := occupancy(nest, swept, machine):
                yield from _shared_out(nest, swept, machine.multiprocessors * room.resident)


def _powers_of_two(most: int) -> list[int]:
    return [1 << n for n in range(max(1, most).bit_length())]


def _bases(nest: Nest, machine: Machine) -> Iterator[SimtSchedule]:
    largest = max((a.footprint for a in nest.accesses), default=0)
    large = [a for a in nest.accesses if a.footprint * 8 >= largest]
    along_parallel = any(a.parallel.stride == 1 for a in large) or nest.reduction_size <= 16
    along_reduction = any(a.reduction.stride == 1 for a in large)
    suits_columns = along_parallel and _can_store_each_tile(nest)
    suits_rows = along_reduction or nest.parallel_size < 64 or not suits_columns
    for columns, suits in ((False, suits_rows), (True, suits_columns and nest.parallel)):
        if not suits:
            continue
        for vector, peel in _vectors(nest, machine, columns):
            for team_size, teams in _teams(nest, machine, columns, vector):
                if teams == 1 or not (nest.body.carried and peel):
                    yield SimtSchedule(nest.parallel, nest.reduction, columns, vector, team_size, teams, peel=peel)


def _spanned(nest: Nest, machine: Machine) -> Iterator[SimtSchedule]:
    """For rows too short to be read well one by one: a thread takes one or a few, or a few threads take one."""
    body, row = nest.body, size_of(nest.reduction)
    if not (nest.spans and isinstance(row, int)) or body.carried or (body.combines and body.is_divisible) or body.block:
        return
    # With nothing to fold, it serves to transpose: some tensors lie along the rows, and others across them.
    if not (body.folds or any(a.is_streamed and a.parallel.stride == 1 < a.reduction.stride for a in nest.accesses)):
        return
    if all(row * span.itemsize % machine.sector_bytes == 0 for span in nest.spans):
        return
    # A lone sweep that folds has little to compute, so its threads are short.
    most = MOST_UNROLLED if len(nest.sweeps) > 1 or not body.folds else MOST_UNROLLED // 4
    shapes = [(True, vector, 1) for vector in (1, 2, 4, 8)]
    shapes += [(False, 1, team_size) for team_size in (2, 4, 8, 16) if body.folds]
    for (columns, vector, team_size), threads in product(shapes, machine.block_sizes[2:4]):
        unroll = -(-row // team_size)
        base = SimtSchedule(nest.parallel, nest.reduction, columns, vector, team_size, threads // team_size)
        s = base.changed(unroll=unroll, hold="registers", spans=True)
        is_aligned = all(s.tile * row * span.itemsize % machine.vector_bytes == 0 for span in nest.spans)
        if is_aligned and team_size < row and unroll * vector <= most and s.tile <= nest.parallel_size:
            yield s


def _can_store_each_tile(nest: Nest) -> bool:
    """In columns a tile is wide, so what is carried is stored as a partial result for each, with no accumulators."""
    return all(combine.loops and isinstance(size_of(nest.parallel), int) for combine in nest.body.carried)


def _vectors(nest: Nest, machine: Machine, columns: bool) -> Iterator[tuple[int, Index | None]]:
    """Vector widths, each with the offset to peel for, if vectors do not simply tile the loops."""
    size = size_of(nest.parallel if columns else nest.reduction)
    sizes = [a.buffer.dtype.itemsize for a in nest.accesses if a.is_streamed] or [4]
    widest = machine.vector_bytes // max(2, min(sizes))
    widths = [widest]
    if min(sizes) == 1:
        widths.append(widest * 2)
    if max(sizes) > min(sizes):
        widths.append(widest // 2)
    if sum(once for once, _ in nest.work.values()) > LONG_BODY:
        widths = [*widths, 2, 1]
    widths = [n for n in dict.fromkeys(widths) if n <= typical(size if columns else nest.length)]
    if columns:
        dividing = math.gcd(multiple_of(nest.parallel[-1].extent), max(widths, default=1))
        narrow = [1] if nest.crossing or nest.parallel_size < 64 * machine.multiprocessors else []
        yield from ((n, None) for n in dict.fromkeys([*widths, dividing, *narrow]))
        return
    dense = [a for a in nest.accesses if a.is_streamed and a.reduction.stride == 1 and a.reduction.peeled_width > 1]
    anchor = max(dense, key=lambda a: (a.footprint, a.scalar is None), default=None)
    start = anchor.aligning(nest.reduction) if anchor else 0
    if len(nest.reduction) > 1 or not variables(start) <= {*nest.parallel, *variables(size_of(nest.body.loops))}:
        start = 0
    if (
        len(nest.reduction) > 1
        and widths
        and (dividing := math.gcd(multiple_of(nest.reduction[-1].extent), widths[0])) > 1
    ):
        widths = list(dict.fromkeys([*widths, dividing]))  # then a warp's vectors are side by side in short runs too
    plain = {n for n in widths if multiple_of(size) % n == 0}
    for width in widths:
        if width in plain:
            yield width, None
        if (width not in plain or multiple_of(start) % width) and interval(size)[0] >= 2 * width:
            is_fixed = nest.body.carried and len(nest.parallel) > 1  # see `_shared_out`
            yield width, 0 if is_fixed or multiple_of(start) % width == 0 else start
    if not plain:
        yield max(n for n in _powers_of_two(min(widths, default=8)) if multiple_of(size) % n == 0), None


def _teams(nest: Nest, machine: Machine, columns: bool, vector: int) -> Iterator[tuple[int, int]]:
    """The threads of a team, and the teams of a block. Some are idle only where that is needed to fill a warp."""
    steps = -(-typical(nest.length) // (1 if columns else vector))
    tiles = -(-nest.parallel_size // (vector if columns else 1))
    side_by_side = -(-max((a.parallel.run for a in nest.accesses if a.is_streamed), default=1) // vector)
    combining, sharing = nest.body.folds, _rows_sharing_sectors(nest, machine)
    sizes = [n for n in machine.block_sizes if combining or n <= (512 if nest.crossing else 256)]
    usual = sizes[min(2, len(sizes) - 1)]
    for team_size in _powers_of_two(min(sizes[-1], 2 * steps - 1)):
        if not columns and team_size < machine.warp and team_size * MOST_UNROLLED < steps * vector:
            continue
        most_teams = max(machine.warp // team_size, _powers_of_two(2 * tiles - 1)[-1])
        if columns:
            blocks = [n for n in sizes if usual <= n <= 512 and n // team_size >= min(8, most_teams, side_by_side)]
            blocks = [n for n in blocks if n // team_size <= 128 or team_size == 1]
        else:
            blocks = [max(team_size, times * usual) for times in ((1, 2, 4) if nest.body.carried else (1,))]
            blocks += [team_size * sharing] if combining and sharing > 1 and team_size >= machine.warp else []
        for teams in dict.fromkeys(min(n // team_size, most_teams) for n in blocks if n <= sizes[-1]):
            yield team_size, teams
    for unroll in (1, 2, 3, 4) if combining and not (columns or nest.body.block) else ():
        team_size = -(-steps // (unroll * machine.warp)) * machine.warp
        if team_size & (team_size - 1) and team_size <= sizes[-1]:
            for teams in dict.fromkeys([1, max(1, min(tiles, 4 * usual // team_size)) if nest.body.carried else 1]):
                if team_size * teams <= sizes[-1]:
                    yield team_size, teams


def _rows_sharing_sectors(nest: Nest, machine: Machine) -> int:
    """How many rows fill whole sectors, where they take turns in memory in short runs, as an image's channels do."""
    runs = (a for a in nest.accesses if a.is_streamed and a.parallel.stride == a.reduction.run < nest.reduction_size)
    sector = machine.sector_bytes
    return max((sector // math.gcd(sector, a.reduction.run * a.itemsize) for a in runs), default=1)


def _sweeps(nest: Nest, machine: Machine, base: SimtSchedule) -> Iterator[SimtSchedule]:
    """The ways to sweep the reduction loops with the threads of `base`."""
    for run in _longest_runs(nest, machine, base) if base.columns and base.team_size > 1 else [1]:
        sweeper = _Sweeper(nest, machine, base, run)
        if not nest.body.folds:
            yield from sweeper.elementwise()
        elif nest.body.block:
            yield from sweeper.in_blocks()
        else:
            yield from map(sweeper.swept, sweeper.unrolls[-3:]) if nest.body.is_divisible else sweeper.combining()


class _Sweeper:
    def __init__(self, nest: Nest, machine: Machine, base: SimtSchedule, longest_run: int) -> None:
        self._nest, self._machine, self._base = nest, machine, base
        size = nest.length
        self._size = size - size % base.vector if base.peel is not None and isinstance(size, int) else size
        self._steps = ceil_divide(self._size, base.chunk)
        self._most_steps, self._most_unroll = int(interval(self._steps)[1]), MOST_UNROLLED // base.vector
        self._is_persistent = bool(nest.body.carried) and not base.columns
        self._longest_run = longest_run
        longest = _longest_stream(nest, base)
        if nest.body.prefixes and base.columns and base.team_size > 1:  # each run keeps vectors of its own
            longest = min(longest, 4 * longest_run)
        self.unrolls = _powers_of_two(min(longest, self._most_unroll, 2 * self._most_steps - 1))
        if base.team_size == 1 and self._most_steps <= min(32, 4 * self._most_unroll):
            self.unrolls = list(dict.fromkeys([*self.unrolls, self._most_steps]))

    def elementwise(self) -> Iterator[SimtSchedule]:
        nest, base = self._nest, self._base
        for unroll in self.unrolls:
            for chunks in (1, 8) if base.columns else (1,):
                chunks = min(chunks, -(-self._most_steps // unroll))
                parts = ceil_divide(self._steps, unroll * chunks)
                yield self._stepping(unroll).changed(chunks=chunks, parts=parts, interleaved=False)
            if base.columns and nest.crossing and base.team_size * unroll >= 16:
                stepped = self._stepping(unroll) if base.vector > 1 else base.changed(unroll=unroll)
                if multiple_of(self._size) % base.vector == stepped.chunk % base.vector == 0:
                    store = nest.ragged_store if base.vector == 1 and base.teams > self._machine.warp else None
                    parts, skew = ceil_divide(self._steps, unroll), store.offset if store else None
                    yield stepped.changed(parts=parts, staged=True, skew=skew)

    def in_blocks(self) -> Iterator[SimtSchedule]:
        """Each block of threads takes one block of the scans."""
        block = self._nest.body.block
        for stepped in map(self._stepping, self.unrolls[-3:]):
            if block % stepped.chunk == 0:
                parts = ceil_divide(size_of(self._nest.reduction), block)
                yield stepped.changed(chunks=block // stepped.chunk, parts=parts, interleaved=False)

    def combining(self) -> Iterator[SimtSchedule]:
        machine, base, is_persistent = self._machine, self._base, self._is_persistent
        for cluster in machine.cluster_sizes:
            is_small = self._most_steps < 2 * cluster or base.threads < machine.block_sizes[2]
            if cluster > 1 and (is_persistent or is_small or self._nest.body.prefixes):
                break
            each = -(-self._most_steps // cluster)
            if each <= min(32, self._most_unroll * (4 if base.team_size == 1 else 1)):
                yield self.swept(each, cluster, "registers")
            if self._nest.held(is_persistent):
                if is_persistent and each <= self._most_unroll:
                    yield from (self.swept(each, 1, "shared").changed(prefetch=ahead) for ahead in (1, 2))
                elif not is_persistent and each > 1:
                    unrolls = range(min(8, max(2, 32 // base.vector)), 1, -1)
                    yield self.swept(min(unrolls, key=lambda n: -each % n), cluster, "shared")  # the least padding
            if not is_persistent and (cluster == 1 or typical(base.tiles) < 4 * machine.multiprocessors):
                yield from (self.swept(unroll, cluster) for unroll in self.unrolls[-2:] if unroll < each)

    def swept(self, unroll: int, cluster: int = 1, hold: Hold = "reread") -> SimtSchedule:
        chunks = ceil_divide(self._steps if hold == "reread" else self._most_steps, unroll * cluster)
        chunks, persistent = 1 if interval(chunks)[1] <= 1 else chunks, int(self._is_persistent)
        return self._stepping(unroll).changed(chunks=chunks, cluster=cluster, hold=hold, persistent=persistent)

    def _stepping(self, unroll: int) -> SimtSchedule:
        return self._base.changed(unroll=unroll, run=math.gcd(unroll, self._longest_run))


def _longest_stream(nest: Nest, base: SimtSchedule) -> int:
    """The most steps in a chunk that is read and not held. Narrow steps need more, to keep as much in flight."""
    if base.vector == 1:
        return 32 if nest.crossing else 16
    return 16 if base.columns else 8 if nest.body.folds else 4


def _longest_runs(nest: Nest, machine: Machine, base: SimtSchedule) -> list[int]:
    """In columns: the most steps of a thread that are worth having side by side."""
    carried = nest.body.carried
    if nest.body.prefixes:  # each run takes an exchange between threads, but long ones spread a warp's access out
        step = max((a.reduction.stride * a.itemsize for a in nest.accesses if a.is_streamed), default=0)
        return _powers_of_two(machine.sector_bytes // step)[-2:] if 0 < step < machine.sector_bytes else [MOST_UNROLLED]
    if carried and base.teams <= 2 and any(a.reduction.stride == base.vector for a in nest.accesses):
        return [1]  # a warp's steps are side by side in memory already
    if crossing := [a.itemsize for a in nest.accesses if a.is_streamed and a.reduction.stride == 1]:
        return [max(1, machine.vector_bytes // min(crossing))]
    return [4 if carried else 1]  # so that partial results are stored as vectors


def _shared_out(nest: Nest, schedule: SimtSchedule, slots: int) -> Iterator[SimtSchedule]:
    """Binds the number of partial results: enough to fill the machine's `slots` for blocks, once or a few times."""
    tiles, chunks = typical(schedule.tiles), typical(schedule.chunks)
    if nest.body.carried and schedule.columns:
        # Teams in several warps would meet in shared memory, which cannot be used again in a loop.
        if tiles < 1 << 20 and (schedule.teams <= 32 or schedule.chunks == 1):
            yield schedule
        return
    if nest.body.carried:
        # Accumulators belong to fixed columns, so all the rows that a team peels must be misaligned alike.
        step = schedule.vector if schedule.peel else 1
        counts = [min(tiles, n) // step * step for n in (slots, max(1, slots // 2))]
        yield from (schedule.changed(persistent=n) for n in dict.fromkeys(counts) if n and n % step == 0)
        return
    counts = [min(chunks, max(1, int(slots * waves) // tiles)) for waves in (0.5, 0.75, 4)]
    for count in dict.fromkeys(counts):
        count = -(-chunks // -(-chunks // count))
        yield schedule.changed(parts=count, chunks=ceil_divide(schedule.chunks, count))
