"""Sorts the loops of a body with products into a batch, the rows, and some column axes.

Warps divide the rows among them, and keep them through the whole kernel. So every value is a matrix over the rows and
one column axis, or less than that. A product turns a value over (rows, K) into one over (rows, N), with a matrix over
(K, N) from memory.

    x[i, k] @ w[k, n]                            rows i; column axes k and n. Or rows n; column axes k and i
    softmax(q[b, i, d] @ k[b, j, d]) @ v[b, j, e]    batch b; rows i; column axes d, j and e
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from egfuse.extract.loops.body import Body, Combine, Read, Refusal, Scalar, Scattered, Shifted, cone
from egfuse.extract.loops.space import size_of, strides_in
from egfuse.ir.index import Index, Loop, typical
from egfuse.ir.monoids import MONOIDS
from egfuse.ir.terms import postorder
from egfuse.support.lazy import cached_on_first, cached_property

Loops = frozenset[Loop]


@dataclass(frozen=True)
class Axis:
    """Loops that are run as one, the outermost first."""

    loops: tuple[Loop, ...]

    @cached_property
    def extent(self) -> Index:
        return size_of(self.loops)

    @cached_property
    def set(self) -> Loops:
        return frozenset(self.loops)

    def __hash__(self) -> int:
        return hash(self.set)  # a frozenset caches its hash


@dataclass(frozen=True)
class Axes:
    batch: tuple[Loop, ...]  # each tile has one value of each
    rows: Axis
    columns: tuple[Axis, ...]


@dataclass(frozen=True, eq=False)
class Product:
    """A sum of `a * b` that the tensor cores compute."""

    combine: Scalar
    a: Scalar  # over the rows and `summed`
    b: Scalar  # over `summed` and `columns`
    summed: Axis
    columns: Axis
    gain: Scalar | None  # see `Factors`

    @property
    def is_online(self) -> bool:
        return MONOIDS[self.combine.combine.monoid].is_online


class TileNest:
    """A body under one sorting of its loops. Raises `Refusal` if a value does not fit the rows and one column axis."""

    def __init__(self, body: Body, axes: Axes) -> None:
        self.body, self.axes = body, axes
        self.products = {combine: self._product(combine) for combine in body.products}
        self.scalars = postorder((write.value for write in body.writes), self.operands)  # those in registers
        self.folds = [s for s in self.scalars if isinstance(s.kind, Combine) and s not in self.products]
        self.axis_of = {scalar: self.axis_in(scalar.loops) for scalar in self.scalars}
        for fold in self.folds:
            self._check(fold)
        for write in body.writes:
            self.axis_in(write.loops)
            if isinstance(write.value.kind, Scattered):
                raise Refusal("a scatter is a kernel of its own")
            if not (write.loops & axes.rows.set or self.partial_under(write.value)):
                raise Refusal("every tile would store the same values")

    def operands(self, scalar: Scalar) -> Sequence[Scalar]:
        """The values in registers that `scalar` is computed from."""
        product = self.products.get(scalar)
        return [*filter(None, (product.a, product.gain))] if product else scalar.operands

    def axis_in(self, loops: Loops) -> Axis | None:
        """The column axis among `loops`."""
        found = [axis for axis in self.axes.columns if axis.set & loops]
        if len(found) > 1:
            raise Refusal("a value depends on two column axes")
        return found[0] if found else None

    def partial_under(self, value: Scalar) -> Scalar | None:
        """The combine in parts of which `value` is a field."""
        inner = value.operands[0] if value.operands else value
        return inner if isinstance(inner.kind, Combine) and inner.kind.partial else None

    def _product(self, combine: Scalar) -> Product:
        assert combine.factors
        rows, over = self.axes.rows.set, combine.combine.over
        a, b, gain = combine.factors
        a, b = (b, a) if b.loops & rows and a.dtype is b.dtype else (a, b)
        summed, columns = self.axis_in(over), self.axis_in(b.loops - over)
        if summed is None or columns is None or summed.set != over or b.loops & rows or a.loops & columns.set:
            raise Refusal("a product is not over the rows and two column axes")
        if any(isinstance(scalar.kind, Combine) for scalar in cone([b])):
            raise Refusal("the second operand of a product must come from memory")
        return Product(combine, a, b, summed, columns, gain)

    def _check(self, fold: Scalar) -> None:
        over, rows = fold.combine.over, self.axes.rows.set
        axis = self.axis_in(over | fold.loops)
        along = over - (axis.set if axis and axis.set <= over else frozenset())
        if along and not (fold.combine.partial and rows <= along <= rows.union(self.axes.batch)):
            raise Refusal("a reduction across tiles must be in parts")
        if not (over | fold.loops) & rows:
            raise Refusal("every tile would do the same reduction")


@cached_on_first
def nests_of(body: Body) -> list[TileNest]:
    """One for each choice of the rows, and of how many loops are run as one axis."""
    found = []
    for axes in dict.fromkeys(_sortings(body)):
        try:
            found.append(nest_of(body, axes))
        except Refusal:
            continue
    return found


@cached_on_first
def nest_of(body: Body, axes: Axes) -> TileNest:
    return TileNest(body, axes)


def _sortings(body: Body) -> Iterator[Axes]:
    """The rows are loops that one operand of each product has and the other lacks. Loops left over are the batch."""
    combines = [scalar.kind for scalar in body.scalars if isinstance(scalar.kind, Combine)]
    pairs = [(p.combine.over, p.factors.a.loops, p.factors.b.loops) for p in body.products if p.factors]
    shifted = frozenset(scalar.kind.loop for scalar in body.scalars if isinstance(scalar.kind, Shifted))
    groups = _alike(body, [*(loops for pair in pairs for loops in pair), *(combine.over for combine in combines)])
    summed = frozenset[Loop]().union(*(over for over, _, _ in pairs))
    summed_whole = summed.union(*(combine.over for combine in combines if not combine.partial))
    folded = summed.union(*(combine.over for combine in combines))
    for rows in groups:
        if rows.set & (summed_whole | shifted) or any((rows.set <= a) == (rows.set <= b) for _, a, b in pairs):
            continue
        columns = [group for group in groups if group.set & summed_whole]
        for over, *sides in pairs:
            a, b = sides if rows.set <= sides[0] else sides[::-1]
            own = [group for group in groups if group.set <= b - a - over]
            if own and not any(group in columns for group in own):
                columns.append(max(own, key=lambda g: (bool(g.set & (folded | shifted)), typical(g.extent))))
        longest = max(reversed(rows.loops), key=lambda loop: typical(loop.extent))  # heads may lie inside positions
        # Merged loops fill tiles better, but a single loop always has one stride, which the copy engine needs.
        for innermost_only, kept_rows in itertools.product(
            (False, True), (rows, Axis(rows.loops[-1:]), Axis((longest,)))
        ):
            kept = [Axis(c.loops[-1:]) if innermost_only and not c.set & folded else c for c in columns]
            used = kept_rows.set.union(*(axis.set for axis in kept))
            batch = _in_memory_order(body, [loop for loop in body.loops if loop not in used])
            yield Axes(batch, kept_rows, tuple(kept))


def _alike(body: Body, sets: Sequence[Loops]) -> list[Axis]:
    """The loops, grouped by which of `sets` they are in."""
    groups: dict[tuple[bool, ...], list[Loop]] = {}
    for loop in body.loops:
        groups.setdefault(tuple(loop in loops for loops in sets), []).append(loop)
    return [Axis(_in_memory_order(body, loops)) for loops in groups.values()]


def _in_memory_order(body: Body, loops: Sequence[Loop]) -> tuple[Loop, ...]:
    """By falling stride, in the first read under a product, or else the first write, that has them all."""
    operands = cone(factor for product in body.products for factor in product.factors or () if factor)
    offsets = [*(s.kind.offset for s in operands if isinstance(s.kind, Read)), *(w.offset for w in body.writes)]
    for strides in map(strides_in, offsets) if len(loops) > 1 else ():
        if all(strides.get(loop) for loop in loops):
            return tuple(sorted(loops, key=lambda loop: -abs(typical(strides[loop] or 0))))
    return tuple(loops)
