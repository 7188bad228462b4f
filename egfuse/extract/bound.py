"""Plans the kernel of a stage whose loops are bound by hand. The cost model ranks only schedules that obey them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product as each_of

from egfuse.extract.body import Body, Combine, Refusal
from egfuse.extract.cost import estimate
from egfuse.extract.cpu.cost import estimate_any
from egfuse.extract.inline import Orders
from egfuse.extract.loops import multiple_of, position_in, size_of, strides_in
from egfuse.extract.machine import Machine
from egfuse.extract.nest import Nest
from egfuse.extract.occupancy import occupancy
from egfuse.extract.schedule import Schedule
from egfuse.extract.search import Candidate, Search
from egfuse.extract.sites import Site
from egfuse.graph.bindings import Arrangement, BoundLoop, bound_extent
from egfuse.graph.index import Index, Loop, ceil_divide, flatten, interval, product, row_major, typical
from egfuse.graph.lazy import cached_property
from egfuse.graph.signature import Bound
from egfuse.graph.terms import Reduce, Term, postorder
from egfuse.rules.egraph import EGraph

OTHER_LOOPS = "one kernel would not have the loops that are bound by hand"
CPU_CHUNKS = 32  # that a block of elementwise work may take on the CPU, where starting one costs a call


class Unbindable(Refusal):
    """The user's error, if the stage is alone in its kernel."""

    def __init__(self, bound: Bound, reason: str) -> None:
        super().__init__(f"the hand schedule [{bound.description}]: {reason}")


def bound_stages(egraph: EGraph, terms: Mapping[int, Term]) -> dict[Term, Bound]:
    """The chosen term of each stage that has bindings and elements. Raises if the choice has lost one."""
    stages = [(term, dict(pin.bound).get(term)) for pin in egraph.graph.pins for term, _ in pin.stages]
    found: dict[Term, Bound] = {}
    for (given, bound), (number, _) in zip(stages, egraph.stages, strict=True):
        if bound is None or 0 in given.shape or _is_unread(egraph, given):
            continue
        term = terms.get(number)
        if term is None or term.head != given.head or term.operands[0].shape != given.operands[0].shape:
            raise Unbindable(bound, "rules leave nothing of this tensor to compute: drop its bindings, or use without=")
        if found.setdefault(term, bound) != bound:
            raise Unbindable(bound, "an equal tensor has other bindings: bind only one of them")
    return found


def _is_unread(egraph: EGraph, stage: Term) -> bool:
    """Whether all that is made from `stage` is empty."""
    scheduled = {pin.term: pin.scheduled for pin in egraph.graph.pins}

    def needs(term: Term) -> Sequence[Term]:
        return () if 0 in term.shape else (scheduled[term],) if scheduled.get(term, term) is not term else term.operands

    return stage not in postorder(egraph.graph.roots, needs)


def plan_bound(stage: Term, bound: Bound, inline: Callable[[Orders], Body], machine: Machine) -> tuple[Body, Search]:
    """The body that `inline` makes, which computes `stage`, and its schedules."""
    reason = OTHER_LOOPS
    for arrangement in bound.arrangements:
        body = inline(partial(_orders, stage, arrangement))
        if (nest := _nest(body, stage)) is None:
            continue
        try:
            return body, _BoundSearch(nest, arrangement, machine)
        except Refusal as refusal:
            reason = str(refusal) if reason == OTHER_LOOPS else reason
    raise Unbindable(bound, reason)


def _orders(stage: Term, arrangement: Arrangement, site: Site) -> list[Index]:
    """Where a site of `stage` is along its tiled loops and along its owned loops, each flattened."""
    if site.term is not stage:
        return []
    tiled, owned = arrangement.tiled, arrangement.owned
    index = (*site.index, *(site.folded or [0] * len(owned))) if isinstance(stage.head, Reduce) else site.index
    halves = ((index[: len(tiled)], tiled), (index[len(tiled) :], owned))
    return [flatten(half, row_major(tuple(loop.extent for loop in loops))) for half, loops in halves]


def _nest(body: Body, stage: Term) -> Nest | None:
    """The body's loops in the order of the stage's, if they visit its elements one after another."""
    if len(body.orders) != 2 or any(isinstance(s.kind, Combine) and s.kind.partial for s in body.scalars):
        return None
    tiled, owned = map(_counting, body.orders)
    if tiled is None or owned is None or sorted([*tiled, *owned]) != sorted(body.loops):
        return None
    if body.combines and not (isinstance(stage.head, Reduce) and body.owned == frozenset(owned)):
        return None
    return Nest(body, tiled, owned)


def _counting(position: Index) -> tuple[Loop, ...] | None:
    """The loops that, flattened, count `position`."""
    strides, loops = strides_in(position), list[Loop]()
    while inner := [loop for loop in strides if loop not in loops and strides[loop] == size_of(loops)]:
        loops.insert(0, inner[0])
    counted = position_in(loops)
    return tuple(loops) if counted == position else None


class _BoundSearch(Search):
    def __init__(self, nest: Nest, arrangement: Arrangement, machine: Machine) -> None:
        if not (bases := list(_bases(nest, arrangement, machine))):
            raise Refusal(
                f"{bound_extent([*arrangement.tiled, *arrangement.owned], 'thread')} threads cannot fill warps: bind "
                f"a multiple of {machine.warp} to 'thread', with a power of 2 or such a multiple innermost"
            )
        swept = [schedule for base in bases for schedule in _sweeps(nest, arrangement, machine, base)]
        if not (legal := [schedule for schedule in swept if _keeps_grid(arrangement, schedule)]):
            raise Refusal(
                "a block cannot fill its warps from one value of the grid loops: bind more loops to 'thread', so that "
                f"there is a multiple of {machine.warp}, or leave the innermost grid loop open"
            )
        self._nests = [nest]
        if machine.is_gpu:
            rooms = [(schedule, occupancy(nest, schedule, machine)) for schedule in legal]
            self._found = [Candidate(s, estimate(nest, s, room, machine)) for s, room in rooms if room is not None]
        else:
            short = [s for s in legal if s.vector * s.unroll <= machine.code_instructions]
            self._found = [Candidate(s, estimate_any(nest, s, machine)) for s in short]
        if not self._found:
            raise Refusal(
                f"a block needs more registers or shared memory than {machine.name} has: "
                "bind fewer threads, or shorter vectors, or unroll less"
            )

    @cached_property
    def rough_us(self) -> float:
        return self.ranked[0].estimate.us

    @cached_property
    def ranked(self) -> list[Candidate]:
        return sorted(self._found, key=lambda candidate: candidate.estimate.us)


def _bases(nest: Nest, arrangement: Arrangement, machine: Machine) -> Iterator[Schedule]:
    tiled, owned = arrangement.tiled, arrangement.owned
    sides = (False, True) if nest.tiled and nest.body.combines else (False,)
    for columns in sides if arrangement.columns is None else (arrangement.columns,):
        along = tiled if columns else owned
        if given := bound_extent(along, "vector"):
            vectors = [given]
        elif machine.is_gpu and bound_extent(along, "thread"):  # the thread loop is the innermost
            vectors = [1]
        else:
            size = nest.tiled_size if columns else nest.owned_size
            vectors = [n for n in (1, 2, 4, 8, 16) if n <= size and (n <= 8 or not machine.is_gpu)] or [1]
        for vector, (lanes, teams) in each_of(vectors, _threads(arrangement, machine, columns)):
            is_whole = columns or not nest.owned or multiple_of(size_of(nest.owned)) % vector == 0
            yield Schedule(nest.tiled, nest.owned, columns, vector, lanes, teams, 1, 1, peel=None if is_whole else 0)


def _threads(arrangement: Arrangement, machine: Machine, columns: bool) -> list[tuple[int, int]]:
    """Lanes, and teams of a block."""
    if not machine.is_gpu:
        return [(1, 1)]
    warp, most = machine.warp, machine.block_sizes[-1]
    lanes, teams = bound_extent(arrangement.owned, "thread"), bound_extent(arrangement.tiled, "thread")
    asked, powers = (lanes or 1) * (teams or 1), [1 << n for n in range(most.bit_length())]
    if asked > most:
        raise Refusal(f"a block has at most {most} threads on {machine.name}, and not {asked}: bind fewer")
    found = [
        (a, b)
        for a, b in each_of([lanes] if lanes else powers, [teams] if teams else powers)
        if a * b <= min(most, max(256, asked * warp)) and a * b % warp == 0
        if (inner := b if columns else a) % warp == 0 or warp % inner == 0
    ]
    return found


def _sweeps(nest: Nest, arrangement: Arrangement, machine: Machine, base: Schedule) -> Iterator[Schedule]:
    owned = arrangement.owned
    steps = ceil_divide(size_of(nest.owned), base.chunk)
    most_steps = max(1, int(interval(steps)[1]))
    given = bound_extent(owned, "unroll")
    unrolls = [given] if given else [n for n in (1, 2, 4, 8) if n < 2 * most_steps and (n * base.vector <= 64)]
    cluster = (bound_extent(owned, "cluster") or 1) if machine.is_gpu else 1
    if cluster not in machine.cluster_sizes:
        raise Refusal(
            f"{machine.name} has no clusters of {cluster} blocks (its largest is {machine.cluster_sizes[-1]}): to "
            "share a reduction among more blocks, rfactor the other reduced loops and bind this one to 'grid'"
        )
    if not any(loop.reduced for loop in owned):
        for unroll, turns in each_of(unrolls, (1,) if machine.is_gpu else (1, CPU_CHUNKS)):
            chunks = min(turns, -(-most_steps // unroll))
            yield replace(
                base, unroll=unroll, chunks=chunks, parts=ceil_divide(steps, unroll * chunks), interleaved=False
            )
        return
    base = replace(base, cluster=cluster, interleaved=owned[0].binding != "cluster")
    for unroll in unrolls:
        fixed = -(-most_steps // (unroll * cluster))
        yield replace(base, unroll=unroll, chunks=1 if fixed == 1 else ceil_divide(steps, unroll * cluster))
        if fixed == 1:
            yield replace(base, unroll=unroll, hold="registers")
        elif machine.is_gpu and nest.held(False):
            yield replace(base, unroll=unroll, chunks=fixed, hold="shared")


def _keeps_grid(arrangement: Arrangement, schedule: Schedule) -> bool:
    """Whether no block meets two values of a grid loop."""

    def divides(share: Index, loops: Sequence[BoundLoop]) -> bool:
        grids = [position for position, loop in enumerate(loops) if loop.binding == "grid"]
        return not grids or multiple_of(product(loop.extent for loop in loops[grids[-1] + 1 :])) % typical(share) == 0

    return divides(schedule.tile, arrangement.tiled) and divides(schedule.chunk * schedule.chunks, arrangement.owned)
