"""Moves matrices between global and shared memory by the copy engine (TMA), one box of a tensor map at a time."""

from collections.abc import Sequence

from egfuse.codegen import ir
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.tile.panels import Panels, lay_out
from egfuse.codegen.lower.tile.places import Chunk, Place, Thread
from egfuse.codegen.lower.tile.rings import Ring
from egfuse.extract.schedule.tile.matrices import PANEL, Matrix
from egfuse.extract.schedule.tile.program import Delivery
from egfuse.extract.schedule.tile.schedule import GROUP_WARPS, STORE_BUFFERS, WARP_ROWS, GroupSchedule
from egfuse.ir.dtypes import DType, bool_, int32
from egfuse.ir.index import Index


def deliver(context: Context, place: Place, delivery: Delivery, ring: Ring, use: Index) -> None:
    """On the producer: waits for a free stage of the ring, and starts the copies into it."""
    s = place.schedule
    ring.acquire(use, s.delivered(delivery))
    for staged, panels in lay_out(s, delivery.staged, ring.memory, ring.start(use)).items():
        assert staged.matrix is not None
        for number in range(s.panels(staged)):
            at = place.origin(staged.inner) + number * PANEL, place.origin(staged.outer)
            target = context.indices.address(ring.memory, panels.start + number * panels.height * PANEL)
            tensor, coordinates = _box(context, place, staged.matrix, panels.height, *at, is_written=False)
            context.builder.emit(ir.LoadBox(target, tensor, coordinates, ring.full, ring.stage(use)))


def _box(
    context: Context, place: Place, matrix: Matrix, rows: int, inner: Index, outer: Index, is_written: bool
) -> tuple[ir.TensorMap, tuple[ir.Operand, ...]]:
    if (tiled := matrix.tiled(rows)) not in context.maps:
        name = context.builder.name(f"{matrix.buffer.name} map")
        context.maps[tiled] = ir.TensorMap(name, matrix.buffer.dtype, tiled.box, is_written)
    return context.maps[tiled], tuple(context.indices.value(x, int32) for x in place.coordinates(matrix, inner, outer))


class BoxStores:
    """Stores fragments through shared memory. Each warp has buffers of its own, so it waits for no other."""

    def __init__(self, context: Context, s: GroupSchedule, dtype: DType) -> None:
        size = s.groups * GROUP_WARPS * STORE_BUFFERS * WARP_ROWS * PANEL
        self._context, self._memory = context, context.allocate("outgoing", dtype, size, ir.PANEL_ALIGNMENT)
        self._count = 0

    def restart(self) -> None:
        """At the start of a loop's body, where it is not known which buffer was used last."""
        self._count = 0

    def store(
        self, thread: Thread, place: Place, matrix: Matrix, slab: int, chunk: Chunk, fragments: Sequence[ir.Operand]
    ) -> None:
        context, builder = self._context, self._context.builder
        start = (thread.warp * STORE_BUFFERS + self._count % STORE_BUFFERS) * WARP_ROWS * PANEL
        panel = Panels(self._memory, start, chunk.axis, WARP_ROWS)
        builder.emit(ir.WaitBoxes(STORE_BUFFERS - 1 if self._count else 0))
        builder.emit(ir.WarpBarrier())
        for number in range(PANEL // 16):  # a narrow chunk ends its axis, so what fills its box is never stored
            fragment = fragments[min(number, len(fragments) - 1)]
            address = panel.piece(context, thread.lane % 16, 16 * number + thread.lane // 16 * 8)
            builder.emit(ir.StoreFragment(address, fragment))
        builder.emit(ir.AsyncFence())
        builder.emit(ir.WarpBarrier())
        builder.emit(ir.Elect(elected := builder.value("elected", bool_)))
        at = place.origin(chunk.axis) + chunk.start, place.origin(matrix.outer) + thread.warp_row(slab)
        tensor, coordinates = _box(context, place, matrix, WARP_ROWS, *at, is_written=True)
        builder.emit(ir.StoreBox(context.indices.address(self._memory, start), tensor, coordinates, elected))
        self._count += 1
