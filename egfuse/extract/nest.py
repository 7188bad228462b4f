"""A body with its loops divided into tiled and owned, and what that means for its memory accesses and work."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from egfuse.extract.body import PART, Apply, Body, Combine, Convert, Position, Read, Scalar, Scattered, Test
from egfuse.extract.buffers import Buffer
from egfuse.extract.loops import position_in, size_of, strides_in
from egfuse.graph.index import Index, Loop, Variable, product, substitute, terms_of, typical, variables
from egfuse.graph.lazy import cached_property
from egfuse.graph.monoids import MONOIDS
from egfuse.graph.ops import OPS

NARROW_MATH = 0.55  # the share of an op's instructions that is left when only 16 bits of its result matter
TANGLED_STRIDE = 1 << 12  # elements: assumed for a loop that moves an access by no fixed amount


def multiple_of(index: Index) -> int:
    """The largest number that `index` is plainly a multiple of; 0 for 0."""
    return math.gcd(*terms_of(index).values())


@dataclass(frozen=True)
class Along:
    """How an access moves along some loops, flattened."""

    stride: int  # elements, for a step of the innermost loop
    run: int  # elements that are contiguous
    width: int  # elements of the widest access that is contiguous and aligned at every step
    peeled_width: int  # the same, were the loops to start at an aligned element
    moves: bool


@dataclass(frozen=True, eq=False)
class Access:
    buffer: Buffer
    offset: Index
    loops: frozenset[Loop]
    scalar: Scalar | None  # None: it is a store
    owned: Along
    tiled: Along
    footprint: int  # bytes
    is_streamed: bool  # each element is used about once, in a sweep
    is_partial: bool  # a store of partial results: each part makes it
    passes: int  # that make it
    itemsize: int
    is_aligned: bool  # its contiguous runs start at whole vectors; those of a store, at whole sectors
    addressing: int  # terms of its address and its guards that are worked out again at each step


class Nest:
    def __init__(self, body: Body, tiled: tuple[Loop, ...], owned: tuple[Loop, ...]) -> None:
        self.body, self.tiled, self.owned = body, tiled, owned
        self.owned_set = frozenset(owned)
        self.tiled_size, self.owned_size = typical(size_of(tiled)), typical(size_of(owned))
        self.passes = body.passes(self.owned_set)
        self.sweeps = [p for p in self.passes if p.scalars]
        self.uses = Counter(s for p in self.sweeps for s in p.scalars if s.loops & self.owned_set)

    @cached_property
    def accesses(self) -> list[Access]:
        reads = [(s.kind.buffer, s.kind.offset, s.loops, s, s) for s in self.body.scalars if isinstance(s.kind, Read)]
        writes = [(w.buffer, w.offset, w.loops, None, w.value) for w in self.body.writes if w.buffer.role != "faults"]
        return [self._access(*access) for access in (*reads, *writes)]

    def held(self, persistent: bool) -> list[Access]:
        """The reads that a tile in shared memory consists of."""
        return [
            a
            for a in self.accesses
            if a.scalar and a.is_streamed and not a.scalar.picks and (a.passes > 1 or persistent)
        ]

    @cached_property
    def crossing(self) -> list[Scalar]:
        """The large reads that run along the owned loops alone."""
        crossing = (a.scalar for a in self.accesses if a.is_streamed and a.owned.stride == 1 < a.tiled.stride)
        return [scalar for scalar in crossing if scalar and not scalar.picks]

    @cached_property
    def once_a_tile(self) -> list[Scalar]:
        """The plain reads that differ from tile to tile, and not within one."""
        reads = (a.scalar for a in self.accesses if a.scalar and a.loops and not a.loops & self.owned_set)
        return [read for read in reads if not read.picks]

    @cached_property
    def spans(self) -> list[Access]:
        """The large accesses in which the rows lie end to end, from an aligned start."""
        loops = (*self.tiled, *self.owned)
        dense = position_in(loops)
        return [
            a
            for a in self.accesses
            if isinstance(start := a.offset - dense, int)
            and start * a.itemsize % 16 == a.buffer.alignment % 16 == 0
            and a.loops == frozenset(loops)
            and not (a.is_partial or (a.scalar and a.scalar.read.guards))
        ]

    @cached_property
    def ragged_store(self) -> Access | None:
        """The largest store along the tiled loops that starts inside sectors, if any thread may make any of it."""
        if any(scalar.loops and not scalar.loops & self.owned_set for scalar in self.body.scalars):
            return None  # such a value is computed once, by the thread that has that place in the tile
        stores = [a for a in self.accesses if not a.scalar]
        if any(a.loops != frozenset(self.body.loops) for a in stores) or len(stores) < len(self.body.writes):
            return None
        # A warp of wider elements fills most of its sectors anyway, and was measured to gain nothing.
        ragged = (a for a in stores if a.tiled.stride == 1 and not a.is_aligned and a.itemsize <= 2)
        return max(
            (a for a in ragged if variables(a.offset) <= {*a.loops, *variables(size_of(a.loops))}),
            key=lambda a: a.footprint,
            default=None,
        )

    @cached_property
    def live_words(self) -> int:
        """The most registers, for each element, that values take as they wait for a later pass."""
        computed: set[Scalar] = set()
        waiting: list[set[Scalar]] = [set() for _ in self.sweeps]
        first: dict[Scalar, int] = {}
        for number, sweep in enumerate(self.sweeps):
            fresh = [s for s in sweep.scalars if s in self.uses and s not in computed]
            roots = [*(w.value for w in sweep.writes), *(o for c in sweep.combines + sweep.carried for o in c.operands)]
            for operand in (*roots, *(o for s in fresh for o in s.operands)):
                for between in range(first.get(operand, number), number):
                    waiting[between].add(operand)
            computed.update(fresh)
            first |= dict.fromkeys(fresh, number)
        return max((sum(words(s) for s in values) for values in waiting), default=0)

    @cached_property
    def work(self) -> dict[frozenset[Loop], tuple[float, float]]:
        """Instructions by the loops that they depend on: each done once, and each done in every pass that needs it."""
        work: dict[frozenset[Loop], tuple[float, float]] = {}
        for scalar in self.body.scalars:
            loops = scalar.loops | scalar.kind.over if isinstance(scalar.kind, Combine) else scalar.loops
            once, again = work.get(loops, (0, 0))
            work[loops] = (once + (cost := instructions(scalar)), again + cost * max(1, self.uses[scalar]))
        return work

    @cached_property
    def invariant_words(self) -> int:
        """The most registers, for each element of a tile, that a sweep needs for values that stay the same in it."""
        return max(
            (
                sum(words(s) for s in sweep.scalars if s.loops and s not in self.uses)
                + sum(state_words(c) for c in sweep.combines)
                for sweep in self.sweeps
            ),
            default=0,
        )

    def _access(
        self, buffer: Buffer, offset: Index, loops: frozenset[Loop], scalar: Scalar | None, value: Scalar
    ) -> Access:
        is_partial, offset = PART in variables(offset), substitute(offset, {PART: 0})
        strides = strides_in(offset)
        for operand in value.operands[1:] if isinstance(value.kind, Scattered) else scalar.operands if scalar else ():
            strides |= dict.fromkeys(operand.loops)
        guards = scalar.kind.guards if scalar and isinstance(scalar.kind, Read) else ()
        reach = typical(size_of(loop for loop in loops if loop in strides))
        size = typical(product(n for n, stride in zip(buffer.shape, buffer.strides, strict=True) if stride != 0))
        owned, tiled = (_along(side, strides, offset, guards, buffer) for side in (self.owned, self.tiled))
        swept = [strides[loop] for loop in self.owned if loop in strides] if len(self.owned) > 1 else []
        return Access(
            buffer,
            offset,
            loops,
            scalar,
            owned,
            tiled,
            min(reach, size) * buffer.dtype.itemsize,
            bool(loops & self.owned_set) and 2 * reach > self.tiled_size * self.owned_size,
            is_partial,
            max(1, self.uses[scalar]) if scalar else 1,
            buffer.dtype.itemsize,
            max(owned.width, tiled.width) * buffer.dtype.itemsize >= (16 if scalar else 32)
            or max(owned.run, tiled.run) == 1,
            len(guards) + len(swept) + 2 * swept.count(None),
        )


def _along(
    loops: Sequence[Loop], strides: dict[Loop, Index | None], offset: Index, guards: Sequence[Index], buffer: Buffer
) -> Along:
    if not loops:
        return Along(0, 1, 1, 1, moves=False)
    moves = any(strides.get(loop, 0) != 0 for loop in loops)
    stride = strides.get(loops[-1], 0)
    dense: list[Loop] = []
    for loop in reversed(loops):
        if strides.get(loop) != size_of(dense):
            break
        dense.append(loop)
    if not dense:
        return Along(TANGLED_STRIDE if stride is None else abs(typical(stride)), 1, 1, 1, moves)
    zeros: dict[Variable, Index] = dict.fromkeys(dense, 0)
    # A guard changes between two elements: before the first that it lets through, or after the last.
    steps = [(guard, strides_in(guard).get(dense[0], 0)) for guard in guards]
    cuts = [multiple_of(substitute(guard + (step == -1), zeros)) for guard, step in steps if step != 0]
    whole = 0 if len(dense) == len(loops) else multiple_of(size_of(dense))
    peeled = math.gcd(1 << 10, whole, *cuts, 0 if buffer.alignment >= 16 else 1)
    return Along(1, typical(size_of(dense)), math.gcd(peeled, multiple_of(substitute(offset, zeros))), peeled, moves)


def words(scalar: Scalar) -> int:
    return max(1, scalar.dtype.itemsize // 4)


def state_words(combine: Scalar) -> int:
    return sum(map(words, combine.operands))


def instructions(scalar: Scalar) -> float:
    """For one element, apart from memory accesses."""
    match scalar.kind:
        case Apply(op, accuracy):
            cost = OPS[op].cost
            if op == "divide" and accuracy != "exact" and scalar.operands[1].loops < scalar.loops:
                return 1.5
            cost = max(2, cost * NARROW_MATH) if accuracy == "narrow" and cost > 2 else cost
            return cost * (3 if scalar.operands[-1].dtype.itemsize == 8 else 1)
        case Combine(monoid):
            return MONOIDS[monoid].cost
        case Convert():
            return 0.6 if scalar.dtype.is_narrow else 1
        case Position() | Test():
            return 2
    return 0
