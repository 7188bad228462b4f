"""Makes a tile's writes: whole values, and the partial results of reductions across tiles.

The work goes piece by piece, a slab's chunk at a time, so that one piece's arithmetic hides the store of the last, and
the reads of the next are in flight meanwhile.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product as all_pairs

from egfuse.codegen import ir
from egfuse.codegen.lower import states
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.indices import Mask
from egfuse.codegen.lower.states import State
from egfuse.codegen.lower.tile.fragments import COLUMN_PEERS, ROW_PEERS, Fragments
from egfuse.codegen.lower.tile.panels import Stores
from egfuse.codegen.lower.tile.places import Chunk, FragmentSlot, Thread, chunks
from egfuse.extract.loops.body import Scalar, Write
from egfuse.extract.loops.space import index_at, strides_in
from egfuse.extract.schedule.tile.axes import Axis
from egfuse.extract.schedule.tile.matrices import PANEL
from egfuse.extract.schedule.tile.program import TileProgram
from egfuse.extract.schedule.tile.resources import chunks_ahead, direct_reads, pieces
from egfuse.ir.dtypes import DType, int32
from egfuse.ir.index import Index, flatten, is_nonnegative, row_major, substitute

Piece = tuple[Chunk | None, int]  # and its slab


class Writer:
    def __init__(self, context: Context, program: TileProgram, thread: Thread, boxes: dict[DType, Stores]) -> None:
        self._context, self._program, self._nest, self._thread = context, program, program.nest, thread
        self._schedule, self._boxes = thread.schedule, boxes
        self._ahead = chunks_ahead(program, thread.schedule)
        self._reads = [read for read in direct_reads(program, program.epilogue) if not read.operands]

    def read_ahead(self, values: Fragments) -> None:
        """Issues the epilogue's first reads before the streams, which hide their latency."""
        for axis in dict.fromkeys(self._nest.axis_of[read] for read in self._reads):
            self._read(values, self._pieces(axis)[: self._ahead])
        for read in self._reads if self._ahead < pieces(self._program, self._schedule) else ():
            self._prefetch(values, read)

    def _prefetch(self, values: Fragments, read: Scalar) -> None:
        """Asks L2 for the warp's rows of a read that no other tile makes. Two lanes take the lines of each row."""
        s, place, lane, axis = self._schedule, values.place, self._thread.lane, self._nest.axis_of[read]
        buffer, offset, rows = read.read.buffer, read.read.offset, self._schedule.axes.rows
        assert axis is not None
        if read.read.guards or not axis.set <= read.loops or strides_in(offset).get(axis.loops[-1]) != 1:
            return
        line, indices = self._context.machine.line_bytes // buffer.dtype.itemsize, self._context.indices
        for slab, first in all_pairs(range(s.slabs), range(0, s.width_of[axis], 2 * line)):
            row, within = place.origin(rows) + self._thread.warp_row(slab) + lane % 16, first + lane // 16 * line
            column = place.origin(axis) + within
            index = place.batch | index_at(rows.loops, row) | index_at(axis.loops, column)
            inside = (*place.inside(rows, row), *place.inside(axis, column), s.width_of[axis] - 1 - within)
            address = indices.address(self._context.memories[buffer], substitute(offset, index))
            self._context.builder.emit(ir.Prefetch(address, indices.mask(x for x in inside if not is_nonnegative(x))))

    def write(self, values: Fragments, writes: Sequence[Write]) -> None:
        nest = self._nest
        for boxes in self._boxes.values():
            boxes.restart()
        fold_of = {w: fold for w in writes if (fold := self._epilogue_fold(w))}
        axes = {w: nest.axis_in(w.loops | fold_of[w].combine.over if w in fold_of else w.loops) for w in writes}
        for axis in dict.fromkeys(axes.values()):
            own = [write for write in writes if axes[write] == axis]
            folds = {fold_of[write]: dict[FragmentSlot, State]() for write in own if write in fold_of}
            every = self._pieces(axis)
            for number, piece in enumerate(every):
                if writes is self._program.writes:
                    self._read(values, every[number : number + max(1, self._ahead)])
                slots = self._slots(values, piece)
                for write in (write for write in own if write not in fold_of):
                    self._store(values, write, slots)
                for fold, found in folds.items():
                    found |= {slot: values.state(fold, slot) for slot in slots}
                    ends_chunk = piece[1] == self._schedule.slabs - 1 and not nest.axis_in(fold.combine.over)
                    if ends_chunk or piece == every[-1]:
                        self._store_partials(values, fold, found, [w for w in own if fold_of.get(w) is fold])
                        found.clear()

    def _epilogue_fold(self, write: Write) -> Scalar | None:
        """The reduction in parts that `write` stores, unless a stream has done it."""
        fold = self._nest.partial_under(write.value)
        return fold if fold in self._nest.folds and fold not in self._program.accumulated else None

    def _pieces(self, axis: Axis | None) -> list[Piece]:
        every: Sequence[Chunk | None] = chunks(self._schedule, axis) if axis else [None]
        return [(chunk, slab) for chunk in every for slab in range(self._schedule.slabs)]

    def _slots(self, values: Fragments, piece: Piece) -> list[FragmentSlot]:
        return [values.slot(2 * piece[1] + half, piece[0]) for half in (0, 1)]

    def _read(self, values: Fragments, some: Sequence[Piece]) -> None:
        for chunk, slab in some:
            for read, slot in all_pairs(self._reads, self._slots(values, (chunk, slab))):
                if chunk and self._nest.axis_of[read] == chunk.axis:
                    values.load(read, slot)

    def _store(self, values: Fragments, write: Write, slots: Sequence[FragmentSlot]) -> None:
        values.compute([write.value], slots)
        s, (row, chunk) = self._schedule, (slots[0].row, slots[0].chunk)
        matrix = self._program.boxed.get(write)
        if matrix and chunk and row is not None and matrix.takes(s.width_of[chunk.axis], s.tile_rows):
            fragments = values.as_fragments({slot: values.of(write.value, slot) for slot in slots})
            self._boxes[write.buffer.dtype].store(self._thread, values.place, matrix, row // 2, chunk, fragments)
        else:
            self._store_directly(values, write, slots)

    def _store_directly(
        self, values: Fragments, write: Write, slots: Sequence[FragmentSlot], is_spread: bool = False
    ) -> None:
        """Of the threads and tiles that have the same elements, the first stores them.

        With `is_spread`, each lane has columns of its own, from `_fold_columns`.
        """
        s, place, lane = self._schedule, values.place, self._thread.lane
        fold = self._nest.partial_under(write.value)
        covered = write.loops | fold.combine.over if fold else write.loops
        only: Mask = ()
        if slots[0].chunk is None:
            only += (-(lane % 4),)
        if slots[0].row is None and not is_spread:
            only += (-(lane // 4),)
        if s.grid and not s.grid.set & covered:
            only += (-place.numbers[s.grid],)
        factors = s.part_factors(fold) if fold else []
        at: dict[object, Index] = {"warp": self._thread.warp_of_tile, "part": place.part}
        at.update((*place.batch.items(), *place.numbers.items()))
        counts = tuple(count for _, count in factors)
        part = flatten((0 if count == 1 else at[factor] for factor, count in factors), row_major(counts))
        values.write(replace(write, loops=covered), slots, only, part)

    def _store_partials(
        self, values: Fragments, fold: Scalar, found: dict[FragmentSlot, State], writes: Sequence[Write]
    ) -> None:
        """Merges a thread's states along what is folded, then those of a warp's lanes. Each warp stores its own."""
        over, context = fold.combine.over, self._context
        folds_rows, folds_columns = bool(over & self._nest.axes.rows.set), self._nest.axis_in(over) is not None
        targets: dict[FragmentSlot, list[FragmentSlot]] = {}
        for slot in found:
            target = values.slot(None if folds_rows else slot.row, None if folds_columns else slot.chunk)
            targets.setdefault(target, []).append(slot)
        for target, slots in targets.items():
            widths = [slot.width for slot in slots] if folds_columns else None
            state = states.merge(context, fold, [found[slot] for slot in slots], widths)
            is_spread = target.row is None and target.width == PANEL // 4 and len(state) == 1
            if is_spread and target.chunk:
                state = [
                    self._fold_columns(
                        states.monoid_of(fold).stages[0].op, context.builder.widen(state[0], target.width)
                    )
                ]
                target = self._thread.pair_slot(values.place, target.chunk)
            for peers, is_folded in (ROW_PEERS, folds_columns), (COLUMN_PEERS, folds_rows and not is_spread):
                state = states.merge_across(context, peers, [(fold, state)])[0] if is_folded else state
            values.publish(fold, target, state)
            for write in writes:
                self._store_directly(values, write, [target], is_spread)

    def _fold_columns(self, op: str, value: ir.Operand) -> ir.Operand:
        """Folds a chunk's columns over the 8 lanes that share them, and leaves each lane a pair of the 64.

        In each round a lane keeps half of what it has and gives the other half away: 14 shuffles in place of 48.
        """
        builder, dtype = self._context.builder, value.dtype
        value = builder.convert(value, int32) if dtype.itemsize < 4 else value
        for distance in (16, 8, 4):
            half = value.width // 2
            low, high = (builder.pack([(value, start + k) for k in range(half)]) for start in (0, half))
            keeps_high = self._context.indices.test(self._thread.lane // distance % 2 - 1)
            taken = builder.shuffle(builder.apply("where", keeps_high, low, high), distance)
            value = builder.apply(op, builder.apply("where", keeps_high, high, low), taken)
        return builder.convert(value, dtype)
