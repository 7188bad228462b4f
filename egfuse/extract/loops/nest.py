"""A body with its loops divided into parallel and reduction loops, and an analysis of its accesses and its work.

For `sum(x, axis=1)` with `x` of 8192 x 2048, the parallel loop has 8192 steps and the reduction loop 2048. In a body
with no reduction, the "reduction loops" are the inner loops that a team sweeps, and any of its loops may be chosen.
"""

from collections import Counter

from egfuse.extract.loops.accesses import Access, access_of, piece_access
from egfuse.extract.loops.body import Body, Combine, Read, Scalar
from egfuse.extract.loops.op_costs import exchange_rounds, instructions, prefix_words, state_words, words
from egfuse.extract.loops.space import position_in, size_of, strides_in
from egfuse.ir.index import Index, Loop, typical, variables
from egfuse.support.lazy import cached_on_first, cached_property


class Nest:
    def __init__(self, body: Body, parallel: tuple[Loop, ...], reduction: tuple[Loop, ...]) -> None:
        self.body, self.parallel, self.reduction = body, parallel, reduction
        self.reduction_set = frozenset(reduction)
        self.parallel_size, self.reduction_size = typical(size_of(parallel)), typical(size_of(reduction))
        self.length = body.block or size_of(reduction)  # of the most that one team may sweep
        self.passes = body.passes(self.reduction_set)
        self.sweeps = [p for p in self.passes if p.scalars]
        self.uses = Counter(s for p in self.sweeps for s in p.scalars if s.loops & self.reduction_set)

    @cached_property
    def accesses(self) -> list[Access]:
        reads = [scalar for scalar in self.body.unconditional if isinstance(scalar.kind, Read)]
        pieces = [
            (s, switch) for switch in self.body.switches for s in switch.largest_piece if isinstance(s.kind, Read)
        ]
        writes = [write for write in self.body.writes if write.buffer.role != "faults"]
        return [
            *(access_of(read, self.parallel, self.reduction, max(1, self.uses[read])) for read in reads),
            *(piece_access(*pair, self.parallel, self.reduction, max(1, self.uses[pair[1]])) for pair in pieces),
            *(access_of(write, self.parallel, self.reduction, 1) for write in writes),
        ]

    @cached_property
    def state_words(self) -> int:
        """The registers for one state of each combine."""
        return sum(map(state_words, self.body.combines))

    @cached_property
    def prefix_words(self) -> int:
        """The same for the prefixes."""
        return sum(map(prefix_words, self.body.prefixes))

    @cached_property
    def exchange_rounds(self) -> int:
        """How many times a team's threads exchange states, one after another. The combines of a pass go together."""
        return sum(max(map(exchange_rounds, p.combines), default=0) for p in self.passes)

    @cached_property
    def gathers(self) -> bool:
        return any(a.scalar and a.scalar.picks for a in self.accesses)

    @cached_on_first
    def held(self, persistent: bool) -> list[Access]:
        """The reads that a tile in shared memory consists of."""
        reads = (a for a in self.accesses if a.scalar and a.is_streamed and not (a.scalar.picks or a.is_in_piece))
        return [a for a in reads if a.passes > 1 or persistent]

    @cached_property
    def crossing(self) -> list[Scalar]:
        """The large reads that run along the reduction loops alone."""
        large = (a for a in self.accesses if a.is_streamed and not a.is_in_piece)
        crossing = (a.scalar for a in large if a.reduction.stride == 1 < a.parallel.stride)
        return [scalar for scalar in crossing if scalar and not scalar.picks]

    @cached_property
    def once_a_tile(self) -> list[Scalar]:
        """The plain reads that differ from tile to tile, and not within one."""
        fixed = (a for a in self.accesses if a.loops and not (a.loops & self.reduction_set or a.is_in_piece))
        reads = (a.scalar for a in fixed if a.scalar)
        return [read for read in reads if not read.picks]

    @cached_property
    def spans(self) -> list[Access]:
        """The large accesses in which the rows lie end to end, from an aligned start. A row may run backwards."""
        loops = (*self.parallel, *self.reduction)
        return [
            a
            for a in self.accesses
            if isinstance(start := a.offset - self.in_span(a), int)
            and start * a.itemsize % 16 == a.buffer.alignment % 16 == 0
            and a.loops == frozenset(loops)
            and not (a.is_partial or a.is_in_piece or (a.scalar and a.scalar.read.guards))
        ]

    def in_span(self, access: Access) -> Index:
        """How far from its start a span has the element that `access` takes."""
        row, column = size_of(self.reduction), position_in(self.reduction)
        is_backwards = any(strides_in(access.offset).get(loop) == -1 for loop in self.reduction)
        return position_in(self.parallel) * row + (row - 1 - column if is_backwards else column)

    @cached_property
    def ragged_store(self) -> Access | None:
        """The largest store along the parallel loops that starts inside sectors, if any thread may make any of it."""
        if any(scalar.loops and not scalar.loops & self.reduction_set for scalar in self.body.scalars):
            return None  # such a value is computed once, by the thread that has that place in the tile
        stores = [a for a in self.accesses if not a.scalar]
        if any(a.loops != frozenset(self.body.loops) for a in stores) or len(stores) < len(self.body.writes):
            return None
        # A warp of wider elements fills most of its sectors anyway, and was measured to gain nothing.
        ragged = (a for a in stores if a.parallel.stride == 1 and not a.is_aligned and a.itemsize <= 2)
        direct = (a for a in ragged if variables(a.offset) <= {*a.loops, *variables(size_of(a.loops))})
        return max(direct, key=lambda a: a.footprint, default=None)

    @cached_property
    def live_words(self) -> int:
        """The most registers, for each element, that values take as they wait for a later pass."""
        computed: set[Scalar] = set()
        waiting: list[set[Scalar]] = [set() for _ in self.sweeps]
        first: dict[Scalar, int] = {}
        for number, sweep in enumerate(self.sweeps):
            fresh = [s for s in sweep.scalars if s in self.uses and s not in computed]
            for operand in (*sweep.roots, *(o for s in fresh for o in s.operands)):
                for between in range(first.get(operand, number), number):
                    waiting[between].add(operand)
            computed.update(fresh)
            first |= dict.fromkeys(fresh, number)
        return max((sum(words(s) for s in values) for values in waiting), default=0)

    @cached_property
    def work(self) -> dict[frozenset[Loop], tuple[float, float]]:
        """Instructions by the loops that they depend on: each done once, and each done in every pass that needs it."""
        work: dict[frozenset[Loop], tuple[float, float]] = {}
        for scalar in self.body.unconditional:
            loops = scalar.loops | scalar.kind.over if isinstance(scalar.kind, Combine) else scalar.loops
            once, again = work.get(loops, (0, 0))
            work[loops] = (once + (cost := instructions(scalar)), again + cost * max(1, self.uses[scalar]))
        return work

    @cached_property
    def invariant_words(self) -> int:
        """The most registers, for each element of a tile, that a sweep needs for values that stay the same in it."""
        most = 0
        for sweep in self.sweeps:
            invariant = (s for s in sweep.scalars if s.loops and s not in self.uses)
            most = max(most, sum(map(words, invariant)) + sum(map(state_words, sweep.combines)))
        return most


@cached_on_first
def nest_of(body: Body, parallel: tuple[Loop, ...], reduction: tuple[Loop, ...]) -> Nest:
    """Hundreds of schedules share a nest."""
    return Nest(body, parallel, reduction)


def nests_of(body: Body) -> list[Nest]:
    """The nests worth scheduling: the loops in the memory order of each large tensor, divided in each useful way."""
    accesses = [(w.offset, w.loops, w.buffer) for w in body.writes]
    reached = [
        *((s, s.loops) for s in body.unconditional),
        *((s, x.loops) for x in body.switches for s in x.largest_piece),
    ]
    accesses += [(s.kind.offset, loops, s.kind.buffer) for s, loops in reached if isinstance(s.kind, Read)]
    weighed = [(typical(size_of(loops)) * buffer.dtype.itemsize, offset) for offset, loops, buffer in accesses]
    weighed.sort(key=lambda pair: -pair[0])
    heaviest = max((weight for weight, _ in weighed), default=0)
    orders: dict[tuple[Loop, ...], None] = {}
    for weight, offset in weighed:
        strides = {loop: abs(typical(stride)) for loop, stride in strides_in(offset).items() if stride is not None}
        order = tuple(sorted(body.loops, key=lambda loop: -strides.get(loop, 1 << 62)))
        # The pieces of a switch are read best one after another, so there the outer loops matter too.
        is_new = order not in orders if body.switches else all(order[-1:] != known[-1:] for known in orders)
        if weight * 8 >= heaviest and len(orders) < 3 and is_new:
            orders[order] = None
    divisions: dict[tuple[tuple[Loop, ...], tuple[Loop, ...]], None] = {}
    for order in orders:
        # For a transpose, sweep the loops that another tensor stores inside this order's innermost loop.
        crossing = [other[other.index(order[-1]) + 1 :] for other in orders if other != order]
        free = [order, order[-1:], *(crossing or [order[:-1]])]
        folded = body.prefixes[0].prefix.order if body.prefixes else tuple(x for x in order if x in body.reduction)
        for reduction in [folded] if body.folds else free:
            if reduction or not order:
                divisions[tuple(loop for loop in order if loop not in reduction), reduction] = None
    return [nest_of(body, parallel, reduction) for parallel, reduction in divisions]
