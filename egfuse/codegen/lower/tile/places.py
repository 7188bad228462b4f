"""Where a tile lies in the loops, and which of its elements a thread has.

A thread has two rows of each slab, 8 apart, and in each row two neighbouring columns of every 8. A **slot** is its
elements of one row in one **chunk** of up to 64 columns: a vector of 16.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from egfuse.codegen import ir
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.indices import Mask
from egfuse.codegen.lower.slot import Slot
from egfuse.extract.loops.space import index_at, multiple_of, size_of
from egfuse.extract.schedule.tile.axes import Axis
from egfuse.extract.schedule.tile.matrices import PANEL, Matrix
from egfuse.extract.schedule.tile.schedule import GROUP_WARPS, SLAB, WARP_ROWS, GroupSchedule, TileSchedule
from egfuse.ir.index import Index, Loop, Variable, ceil_divide, divide, minimum, total, unflatten


class Chunk(NamedTuple):
    axis: Axis
    start: int  # columns from the tile's first
    width: int


@dataclass(frozen=True, eq=False)
class FragmentSlot(Slot):
    row: int | None = None  # twice the slab, plus 1 for the lower of the two rows; None: the same for all rows
    chunk: Chunk | None = None


@dataclass(frozen=True)
class Place:
    """A tile, perhaps at one step of a stream."""

    schedule: TileSchedule
    batch: dict[Variable, Index]
    numbers: dict[Axis, Index]  # which tile or step of each axis it is; an axis that is held whole is absent
    part: Index
    whole_step: Axis | None = None  # an axis whose end this step is known not to cross

    def origin(self, axis: Axis) -> Index:
        return self.numbers.get(axis, 0) * self.schedule.width_of[axis]

    def at_step(self, axis: Axis, number: Index, is_edge: bool = True) -> "Place":
        return replace(self, numbers=self.numbers | {axis: number}, whole_step=None if is_edge else axis)

    def coordinates(self, matrix: Matrix, inner: Index, outer: Index) -> tuple[Index, ...]:
        """Of the element of `matrix` at these positions along its two axes, in this tile's batch."""
        index = self.batch | index_at(matrix.inner.loops, inner) | index_at(matrix.outer.loops, outer)
        return matrix.coordinates(inner, outer, index)

    def inside(self, axis: Axis, position: Index) -> Mask:
        """Where a position of this tile is inside the axis."""
        s = self.schedule
        is_even = multiple_of(axis.extent) % (s.span(axis) * (s.parts if axis in s.streamed else 1)) == 0
        return () if is_even or axis == self.whole_step else (axis.extent - 1 - position,)


@dataclass(frozen=True)
class Thread:
    """A thread that multiplies. Its warp has neighbouring slabs."""

    schedule: TileSchedule
    warp: Index  # of the block
    lane: Index

    @property
    def warp_of_tile(self) -> Index:
        """Which of the warps that divide the tile's rows this is."""
        return self.warp % self.schedule.row_warps

    def warp_row(self, slab: int) -> Index:
        return WARP_ROWS * (self.warp_of_tile * self.schedule.slabs + slab)

    def slot(self, place: Place, row: int | None, chunk: Chunk | None, run: int = 2) -> FragmentSlot:
        """Each lane has `run` neighbouring columns: 2 in a fragment, and more for a wide load."""
        index, rows = dict(place.batch), self.schedule.axes.rows
        width = chunk.width // 4 if chunk else 1
        element = Loop("element", width)
        in_rows: Mask = ()
        in_columns: Mask = ()
        if row is not None:
            position = place.origin(rows) + self.warp_row(row // 2) + 8 * (row % 2) + self.lane // 4
            index, in_rows = index | index_at(rows.loops, position), place.inside(rows, position)
        if chunk is not None:
            within = 4 * run * (element.expr // run) + run * (self.lane % 4) + element.expr % run
            position = place.origin(chunk.axis) + chunk.start + within
            index, in_columns = index | index_at(chunk.axis.loops, position), place.inside(chunk.axis, position)
        return FragmentSlot(index, element, width, in_rows, in_columns, row=row, chunk=chunk)

    def pair_slot(self, place: Place, chunk: Chunk) -> FragmentSlot:
        """In place of a slot of columns alone, one in which lane `l` has the columns `2 * l` and `2 * l + 1`."""
        element = Loop("element", 2)
        position = place.origin(chunk.axis) + chunk.start + 2 * self.lane + element.expr
        index = place.batch | index_at(chunk.axis.loops, position)
        return FragmentSlot(index, element, 2, (), place.inside(chunk.axis, position), chunk=chunk)


@dataclass(frozen=True)
class GroupThread(Thread):
    """A thread of a warpgroup, whose four warps divide each slab of 64 rows."""

    schedule: GroupSchedule

    @property
    def group(self) -> Index:
        return self.warp // GROUP_WARPS

    def slab_row(self, slab: int) -> Index:
        """The first row in the tile of one of its warpgroup's slabs."""
        return SLAB * (slab + (0 if self.schedule.ping_pong else self.group * self.schedule.slabs))

    def warp_row(self, slab: int) -> Index:
        return self.slab_row(slab) + WARP_ROWS * (self.warp % GROUP_WARPS)


def chunks(s: TileSchedule, axis: Axis) -> list[Chunk]:
    width = s.width_of[axis]
    return [Chunk(axis, start, min(PANEL, width - start)) for start in range(0, width, PANEL)]


def fresh(context: Context, index: Index, extent: Index) -> Index:
    """`index` as a variable of its own, which keeps later expressions short, and gives them its bounds."""
    if isinstance(index, int) or extent == 1:
        return index if isinstance(index, int) else 0
    value = context.builder.value("position", (computed := context.indices.value(index)).dtype)
    context.builder.emit(ir.Pack(value, ((computed, 0),)))
    return context.indices.variable(value, extent)


@contextmanager
def each_tile(
    context: Context, s: TileSchedule, block: Index, first: Index = 0, stride: int = 1
) -> Iterator[tuple[Index, Place]]:
    """A loop over every `stride`-th of the block's tiles. Gives the number of each among them all, and its place."""
    count = context.indices.value(ceil_divide(tiles_of_block(s, block) - first, stride))
    counter = context.builder.value("turn", count.dtype)
    with context.builder.block(lambda body: ir.For(counter, count, body)):
        number = first + stride * context.indices.variable(counter, ceil_divide(s.tiles, s.most_blocks) + 1)
        tile = (number // s.run * s.most_blocks + block) * s.run + number % s.run
        yield number, place_of(context, s, fresh(context, tile, s.tiles))


def tiles_of_block(s: TileSchedule, block: Index) -> Index:
    return total(ceil_divide(ceil_divide(s.tiles - n, s.run) - block, s.most_blocks) for n in range(s.run))


def place_of(context: Context, s: TileSchedule, tile: Index) -> Place:
    high, wide = s.count(s.axes.rows), s.count(s.grid)
    batch, part, within = unflatten(tile, (size_of(s.axes.batch), s.parts, high * wide))
    if s.run == 2:  # the last row of tiles, the first, the last but one, ...
        column, turn = divide(within, high)
        row = high - 1 - turn // 2 + turn % 2 * (turn - high)
    elif wide == 1 or high == 1:
        row, column = (within, 0) if wide == 1 else (0, within)
    else:
        top = within // (s.band * wide) * s.band
        is_even = multiple_of(high) % s.band == 0
        height = s.band if is_even else fresh(context, minimum(high - top, s.band) - 1, s.band) + 1
        in_band = fresh(context, within % (s.band * wide), s.band * wide)
        row, column = top + in_band % height, in_band // height
    numbers = {s.axes.rows: fresh(context, row, high)} | ({s.grid: fresh(context, column, wide)} if s.grid else {})
    digits = index_at(s.axes.batch, batch)
    index: dict[Variable, Index] = {loop: fresh(context, digits[loop], loop.extent) for loop in s.axes.batch}
    return Place(s, index, numbers, fresh(context, part, s.parts))
