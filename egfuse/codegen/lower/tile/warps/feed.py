"""Brings values to panels in shared memory, by all threads of a block. Outside a summed axis the panels get zeros.

Neighbouring threads take the neighbouring pieces of a row. So of 128 x 64 in pieces of 8, each of 128 threads has one
piece in every 16th row, and their addresses differ by constants.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from egfuse.codegen import ir
from egfuse.codegen.builder import constant
from egfuse.codegen.lower import access
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.indices import Mask, simplify_all
from egfuse.codegen.lower.slot import Slot
from egfuse.codegen.lower.tile.panels import Panels
from egfuse.codegen.lower.tile.places import Place
from egfuse.codegen.lower.values import Values
from egfuse.extract.loops.body import Read, Scalar, cone
from egfuse.extract.loops.space import index_at
from egfuse.extract.schedule.tile.axes import Axis
from egfuse.extract.schedule.tile.matrices import ALIGNED, PANEL
from egfuse.extract.schedule.tile.program import Staged, TileProgram
from egfuse.extract.schedule.tile.warps.feeding import feeding_of
from egfuse.ir.dtypes import bool_
from egfuse.ir.index import Index, Loop

Work = Callable[[], None]  # emits statements


@dataclass(frozen=True, eq=False)
class _Piece(Slot):
    row: Index = 0  # in the panels
    column: Index = 0
    exists: Mask = ()  # threads may be left over
    read_where: tuple[tuple[Axis, Mask], ...] = ()  # for a value that depends on the axis
    nonzero: Mask = ()


class Feed(Values):
    def __init__(self, context: Context, program: TileProgram) -> None:
        self._context, self._builder, self._fetch = context, context.builder, lambda *_: None
        self._program, self._parallel = program, frozenset(program.nest.body.loops)
        self._summed = {product.summed for product in program.nest.products.values()}

    def of(self, scalar: Scalar, slot: Slot) -> ir.Operand:
        """Computed once for all pieces that are alike in its loops, and outside any loop that has `prepare`."""
        assert isinstance(slot, _Piece)
        masks = tuple(x for axis, mask in slot.read_where if axis.set & scalar.loops for x in mask)
        key = (self, scalar, masks, *(index for loop, index in slot.index.items() if loop in scalar.loops))
        return self._builder.once(key, lambda: self._compute(scalar, [replace(slot, in_reduction=masks)])[0])

    def compute(self, roots: Sequence[Scalar], slots: Sequence[Slot] = ()) -> None:
        needed = cone(roots)
        needed.sort(key=lambda scalar: not isinstance(scalar.kind, Read) or bool(scalar.operands))
        for scalar in needed:
            for slot in slots:
                self.of(scalar, slot)

    def prepare(self, matrices: Sequence[Staged], place: Place, stream: Axis) -> None:
        """Computes what is the same at every step of a stream, such as the rows that a gather picks."""
        for staged in matrices:
            moving = [scalar for scalar in cone([feeding_of(staged).value]) if scalar.loops & stream.set]
            fixed = [x for scalar in moving for x in scalar.operands if not x.loops & stream.set]
            self.compute(fixed, list(self._pieces(staged, place, {})) if fixed else [])

    def plan(
        self, matrices: dict[Staged, Panels], place: Place, only: dict[Axis, Mask]
    ) -> tuple[list[Work], list[Work]]:
        """Starts the loads for what is computed. Gives the copies, and the work that ends with the stores of the rest.

        What depends on an axis in `only` is read only where that mask holds.
        """
        copies: list[Work] = []
        stores: list[Work] = []
        for staged, panels in matrices.items():
            feeding = feeding_of(staged)
            value, pieces = feeding.value, list(self._pieces(staged, place, only))
            if feeding.is_copied:
                self.compute(value.operands, pieces)
                copies += [partial(self._copy, value, panels, piece) for piece in pieces]
            else:
                self.compute([scalar for scalar in cone([value]) if isinstance(scalar.kind, Read)], pieces)
                stores += [partial(self._store, value, panels, piece) for piece in pieces]
        return copies, stores

    def bring(self, matrices: dict[Staged, Panels], place: Place, only: dict[Axis, Mask]) -> None:
        """All of it, as one group of copies."""
        copies, stores = self.plan(matrices, place, only)
        for work in (*copies, *stores):
            work()
        self._builder.emit(ir.CommitCopies())

    def _pieces(self, staged: Staged, place: Place, only: dict[Axis, Mask]) -> Iterator[_Piece]:
        s, thread, inner, outer = place.schedule, self._context.thread, staged.inner, staged.outer
        width, length, height = feeding_of(staged).width, s.span(inner), s.span(outer)
        element = Loop("element", width)
        corner = {axis: place.numbers.get(axis, 0) * s.span(axis) for axis in (inner, outer)}
        for first in range(0, length, PANEL):
            across = 1 << (min(PANEL, length - first) // width - 1).bit_length()  # threads along a row
            for top in range(0, height, self._context.threads // across):
                row, column = top + thread // across, first + thread % across * width
                at = {outer: corner[outer] + row, inner: corner[inner] + column + element.expr}
                exists = {outer: height - 1 - row, inner: length - 1 - column}
                inside = {axis: place.inside(axis, position) for axis, position in at.items()}
                masks = {x: simplify_all((exists[x], *inside[x], *only.get(x, ())), element) for x in at}
                yield _Piece(
                    place.batch | index_at(outer.loops, at[outer]) | index_at(inner.loops, at[inner]),
                    element,
                    width,
                    in_parallel=(),
                    in_reduction=masks[outer] + masks[inner],
                    row=row,
                    column=column,
                    exists=simplify_all(exists.values(), element),
                    read_where=tuple(masks.items()),
                    nonzero=tuple(x for axis in at if axis in self._summed for x in inside[axis]),
                )

    def _target(self, panels: Panels, piece: _Piece) -> ir.Address:
        within = piece.column % ALIGNED
        return replace(panels, start=panels.start + within).piece(self._context, piece.row, piece.column - within)

    def _copy(self, read: Scalar, panels: Panels, piece: _Piece) -> None:
        context, memory = self._context, self._context.memories[read.read.buffer]
        first = self.read_elements(read, piece)[0]
        source = access.address_of(context, memory, first) if first else context.indices.address(memory, 0)
        mask = context.indices.mask(first.mask) if first else constant(False, bool_)
        copy = ir.Copy(self._target(panels, piece), source, piece.width, mask, fills=True)
        exists = context.indices.mask(piece.exists)
        self._builder.emit(copy if exists is None else ir.If(exists, (copy,)))

    def _store(self, scalar: Scalar, panels: Panels, piece: _Piece) -> None:
        builder = self._builder
        self.compute([scalar], [piece])
        value = builder.widen(self.of(scalar, piece), piece.width)
        if not isinstance(scalar.kind, Read) and (mask := self.mask(piece, piece.nonzero)) is not None:
            value = builder.apply("where", mask, value, 0)
        builder.emit(ir.Store(self._target(panels, piece), value, self._context.indices.mask(piece.exists)))
