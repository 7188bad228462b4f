"""Stores fragments through a warp's own rows of shared memory, so that each lane writes 16 bytes of a row."""

from collections.abc import Sequence
from dataclasses import replace

from egfuse.codegen import ir
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.indices import simplify_all
from egfuse.codegen.lower.tile.panels import Panels
from egfuse.codegen.lower.tile.places import Chunk, Place, Thread
from egfuse.extract.schedule.tile.matrices import ALIGNED, PANEL, Matrix
from egfuse.extract.schedule.tile.schedule import WARP_ROWS
from egfuse.ir.index import Loop, total


class PieceStores:
    def __init__(self, context: Context, memory: ir.Shared) -> None:
        self._context, self._memory = context, memory

    def restart(self) -> None:
        """Each store leaves the rows free."""

    def store(
        self, thread: Thread, place: Place, matrix: Matrix, slab: int, chunk: Chunk, fragments: Sequence[ir.Operand]
    ) -> None:
        context, builder, lane = self._context, self._context.builder, thread.lane
        panel = Panels(self._memory, thread.warp * WARP_ROWS * PANEL, chunk.axis, WARP_ROWS)
        pairs = replace(panel, start=panel.start + lane % 4 * 2)
        for number, fragment in enumerate(fragments):
            bits = builder.convert(fragment, self._memory.dtype, bitwise=True)
            for k in range(4):
                address = pairs.piece(context, lane // 4 + k % 2 * 8, 16 * number + k // 2 * 8)
                builder.emit(ir.Store(address, builder.pack([(bits, 2 * k), (bits, 2 * k + 1)])))
        builder.emit(ir.WarpBarrier())
        across = 1 << (chunk.width // ALIGNED - 1).bit_length()  # lanes along a row
        for top in range(0, WARP_ROWS, 32 // across):
            row, column = top + lane // across, lane % across * ALIGNED
            exists = simplify_all([chunk.width - 1 - column], Loop("element", 1))
            piece = builder.value("piece", self._memory.dtype, ALIGNED)
            builder.emit(ir.Load(piece, panel.piece(context, row, column), context.indices.mask(exists)))
            inner = place.origin(chunk.axis) + chunk.start + column
            outer = place.origin(matrix.outer) + thread.warp_row(slab) + row
            steps = zip(place.coordinates(matrix, inner, outer), (1, matrix.pitch, matrix.rest_stride), strict=False)
            offset = matrix.start + total(position * stride for position, stride in steps)
            mask = context.indices.mask((*exists, *place.inside(chunk.axis, inner), *place.inside(matrix.outer, outer)))
            target = context.indices.address(context.memories[matrix.buffer], offset)
            builder.emit(ir.Store(target, builder.convert(piece, matrix.buffer.dtype, bitwise=True), mask))
        builder.emit(ir.WarpBarrier())
