"""Sorts the loops of a body whose products have few rows, and finds how many summed elements a lane takes at once.

In `x[i, k] * (bfloat16(q[n, k // 2] >> 4 * (k % 2) & 15) * scale[n, k // 128])`, summed over `k`, with 8 values of `i`:
the rows are `i`, the channels `n`, and the second factor is the weights. Sixteen bytes of `q` are a vector of 32.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from egfuse.extract.loops.accesses import footprint
from egfuse.extract.loops.body import Body, Combine, Read, Scalar, Shifted, Sorting, cone
from egfuse.extract.loops.space import index_at, multiple_of, size_of, strides_in
from egfuse.ir.index import Index, Loop, Variable, exact_quotient, typical, unflatten
from egfuse.support.lazy import cached_on_first

MOST_ROWS = 64
LEAST_VECTOR, MOST_VECTOR = 4, 32  # elements; the least is a lane's share of one instruction
_ACCESS_BYTES = 16


@dataclass(frozen=True)
class ThinProduct:
    combine: Scalar
    weights: Scalar  # over the channels and the summed loops
    rows: Scalar  # over the rows and the summed loops


@dataclass(frozen=True)
class ThinNest:
    """The loops of each kind are listed with the outermost first."""

    batch: tuple[Loop, ...]
    channels: tuple[Loop, ...]
    rows: tuple[Loop, ...]
    summed: tuple[Loop, ...]
    products: tuple[ThinProduct, ...]
    folds: tuple[Scalar, ...]  # other reductions along the summed loops, of the rows alone, such as a norm's
    vector: int
    shift: int  # the epilogue reads sums at multiples of this distance along the innermost channel loop; 0: it does not

    @property
    def early_folds(self) -> list[list[Scalar]]:
        """Those that a product waits for. Each list is one pass over the rows."""
        levels = range(1, max(product.combine.level for product in self.products))
        return [[fold for fold in self.folds if fold.level == level] for level in levels]

    @property
    def late_folds(self) -> list[Scalar]:
        """Those that run beside the products."""
        return [fold for fold in self.folds if fold.level > len(self.early_folds)]

    @property
    def partners(self) -> int:
        """How many channels may read each other's sums."""
        return typical(self.channels[-1].extent) // self.shift if self.shift else 1

    def channel_at(self, position: Index) -> dict[Variable, Index]:
        """Partners are neighbours, so that one block has them all: with a shift of 32 in 64, the order is 0, 32, 1."""
        if not self.shift:
            return index_at(self.channels, position)
        *outer, last = self.channels
        *digits, low, high = unflatten(position, (*(loop.extent for loop in outer), self.shift, self.partners))
        return {**dict(zip(outer, digits, strict=True)), last: high * self.shift + low}

    def summed_at(self, number: Index, element: Index) -> dict[Variable, Index]:
        """An element of the vector with that number. A loop that a vector covers depends on `element` alone."""
        within = _within(self.summed, self.vector)
        across = tuple(exact_quotient(loop.extent, n) or 0 for loop, n in zip(self.summed, within, strict=True))
        digits = zip(self.summed, within, unflatten(number, across), unflatten(element, within), strict=True)
        return {loop: n * coarse + fine for loop, n, coarse, fine in digits}

    def distinct(self, scalar: Scalar) -> int:
        """How many values a scalar has in one vector."""
        within = zip(self.summed, _within(self.summed, self.vector), strict=True)
        return math.prod(n for loop, n in within if loop in scalar.loops)

    def run(self, read: Scalar) -> int:
        """How many of a read's values in one vector are one aligned access."""
        offset, strides, run = read.read.offset, strides_in(read.read.offset), 1
        if any(not pick.loops.isdisjoint(self.summed) for pick in read.operands):
            return 1
        for loop, n in reversed(list(zip(self.summed, _within(self.summed, self.vector), strict=True))):
            if n > 1 and strides.get(loop) == run:
                offset, run = offset + loop.expr * run * (n - 1), run * n
        return math.gcd(run, _widest(read), multiple_of(offset))


@cached_on_first
def thin_nest_of(body: Body) -> ThinNest | None:
    combines = [scalar for scalar in body.scalars if isinstance(scalar.kind, Combine)]
    products = [product for combine in combines if (product := _product(combine))]
    if not products or body.prefixes or any(isinstance(scalar.kind, Sorting) for scalar in body.scalars):
        return None
    first = products[0]
    over, channels = first.combine.combine.over, first.weights.loops - first.rows.loops
    rows = first.rows.loops - first.weights.loops
    folds = [combine for combine in combines if all(combine is not product.combine for product in products)]
    if (
        typical(size_of(rows)) > MOST_ROWS
        or any(c.combine.over != over or c.combine.partial for c in combines)
        or any(c.level > first.combine.level for c in combines)
        or any(p.combine.level != first.combine.level or p.weights.level for p in products)
        or any(p.weights.loops & rows or p.rows.loops & channels for p in products)
        or any(fold.loops & channels for fold in folds)
        or any(write.loops & over for write in body.writes)
    ):
        return None
    reads = [s for s in cone(p.weights for p in products) if isinstance(s.kind, Read) and s.loops & channels]
    if not reads:
        return None
    largest = max(reads, key=footprint)
    summed, channel_loops = (_in_memory_order(largest, (x for x in body.loops if x in own)) for own in (over, channels))
    vector, shift = _vector(largest, summed), _shift(body, channel_loops[-1])
    if not vector or shift is None:
        return None
    batch = tuple(loop for loop in body.loops if loop not in over | channels | rows)
    row_loops = tuple(loop for loop in body.loops if loop in rows)
    return ThinNest(batch, channel_loops, row_loops, summed, tuple(products), tuple(folds), vector, shift)


def _product(combine: Scalar) -> ThinProduct | None:
    """The weights are the larger factor."""
    if (sides := combine.narrow_factors) is None:
        return None
    rows, weights = sorted(sides, key=lambda side: (typical(size_of(side.loops)), len(side.loops)))
    is_product = weights.loops - rows.loops and combine.combine.over <= weights.loops & rows.loops
    return ThinProduct(combine, weights, rows) if is_product else None


def _in_memory_order(read: Scalar, loops: Iterable[Loop]) -> tuple[Loop, ...]:
    """Those that do not move the read, such as one that picks a half of a byte, are innermost."""
    strides = strides_in(read.read.offset)
    return tuple(sorted(loops, key=lambda loop: -abs(typical(strides.get(loop) or 0))))


def _within(loops: Sequence[Loop], vector: int) -> tuple[int, ...]:
    """How many steps of each loop a vector covers. Their product is less than `vector` if it would straddle a run."""
    steps: list[int] = []
    for loop in reversed(loops):
        steps.insert(0, math.gcd(vector, multiple_of(loop.extent)))
        vector = vector // steps[0] if steps[0] == loop.extent else 1
    return tuple(steps)


def _widest(read: Scalar) -> int:
    return max(1, min(_ACCESS_BYTES, read.read.buffer.alignment) // read.dtype.itemsize)


def _vector(read: Scalar, summed: Sequence[Loop]) -> int:
    """The most elements whose share of `read` is one aligned access; 0 if that is too few."""
    offset, strides = read.read.offset, strides_in(read.read.offset)
    along = next((loop for loop in reversed(summed) if loop in strides), None)
    if along is None or strides[along] != 1:
        return 0
    run = math.gcd(_widest(read), multiple_of(along.extent), multiple_of(offset - along.expr))
    repeats = typical(size_of(summed[summed.index(along) + 1 :]))
    vector = math.prod(_within(summed, math.gcd(MOST_VECTOR, run * repeats)))
    return vector if vector >= LEAST_VECTOR else 0


def _shift(body: Body, loop: Loop) -> int | None:
    """None if some sum is read along another loop."""
    shifts = [scalar.kind for scalar in body.scalars if isinstance(scalar.kind, Shifted)]
    if not shifts:
        return 0
    if not isinstance(loop.extent, int) or any(shift.loop != loop for shift in shifts):
        return None
    return math.gcd(loop.extent, *(shift.steps for shift in shifts))
