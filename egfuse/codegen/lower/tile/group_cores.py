"""`Cores` by `wgmma`. It waits for a warpgroup's operands and sums only where they are first needed."""

from collections.abc import Sequence
from dataclasses import dataclass

from egfuse.codegen import ir
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.tile.cores import DEPTH, FirstOperand, Sums
from egfuse.codegen.lower.tile.panels import Panels, lay_out
from egfuse.codegen.lower.tile.places import Chunk, GroupThread
from egfuse.codegen.lower.tile.rings import Ring
from egfuse.extract.loops.body import Scalar
from egfuse.extract.schedule.tile.axes import Product
from egfuse.extract.schedule.tile.program import Delivery, Staged, TileProgram
from egfuse.ir.index import Index


@dataclass(eq=False)
class _Open:
    """A delivery that this warpgroup has not released."""

    delivery: Delivery
    ring: Ring
    use: Index
    users: set[Scalar]  # the unfinished products that read it
    has_arrived: bool = False
    is_late: bool = False  # it belongs to the previous step
    was_loaded: bool = False  # threads have read it, so a fence must come before the copy engine overwrites it


class GroupCores:
    def __init__(self, context: Context, program: TileProgram, thread: GroupThread) -> None:
        self._context, self._builder, self._program, self._thread = context, context.builder, program, thread
        self._open: list[_Open] = []
        self._in_flight: list[tuple[Sums, list[tuple[_Open, Scalar]]]] = []

    def open(self, delivery: Delivery, ring: Ring, use: Index) -> None:
        self._open.append(_Open(delivery, ring, use, set(delivery.users)))

    def reopen(self, delivery: Delivery, ring: Ring, use: Index, users: set[Scalar]) -> None:
        """Opens a delivery of the previous step. It has arrived, and only `users` still need it."""
        self._open.append(_Open(delivery, ring, use, set(users), has_arrived=True, is_late=True))

    def leave(self, deliveries: Sequence[Delivery]) -> None:
        """Waits for deliveries and forgets them without releasing them. The next step will `reopen` them.

        If all have arrived, it waits for one again, so that it always ends a basic block.
        """
        left = [entry for entry in self._open if entry.delivery in deliveries and not entry.is_late]
        for entry in [entry for entry in left if not entry.has_arrived] or left[-1:]:
            entry.ring.wait(entry.use)
        self._open = [entry for entry in self._open if entry not in left]

    def receive(self, delivery: Delivery) -> None:
        for entry in self._open:
            if entry.delivery is delivery and not entry.has_arrived:
                entry.ring.wait(entry.use)
                entry.has_arrived = True

    def close(self, delivery: Delivery) -> None:
        """Releases it, unless that happened when its last product finished."""
        self.receive(delivery)
        for entry in [entry for entry in self._open if entry.delivery is delivery]:
            self._release(entry)

    def _release(self, entry: _Open) -> None:
        if entry.was_loaded:
            self._builder.emit(ir.AsyncFence())
            self._builder.emit(ir.WarpBarrier())
        entry.ring.release(entry.use, self.first_lane())
        self._open.remove(entry)

    def abandon(self) -> None:
        """Forgets the products in flight and the deliveries that wait for them. The caller finishes those itself."""
        self._open = [entry for entry in self._open if not entry.delivery.users]
        self._in_flight = []

    def first_lane(self, *conditions: Index) -> ir.Operand | None:
        """The mask of lane 0, where all `conditions` are `>= 0`."""
        return self._context.indices.mask((-self._thread.lane, *conditions))

    def load(self, staged: Staged, slab: int, chunk: Chunk) -> list[ir.Value]:
        entry, panels = self._find(staged)
        entry.was_loaded = True
        row, columns = self._thread.warp_row(slab), range(chunk.start, chunk.start + chunk.width, DEPTH)
        return [panels.load_fragment(self._context, self._thread, chunk.axis, row, column) for column in columns]

    def start(self, products: Sequence[Product], sums: Sums, a: FirstOperand, first_column: int, adds: bool) -> None:
        """Several `products` have one first operand, and lie side by side in `sums` and in shared memory."""
        context, product, program = self._context, products[0], self._program
        staged = program.staged_a(product)
        fragments = {} if staged else {slab: a(slab) for slab in sums}
        left, right = staged and self._find(staged)[1], self._find(program.staged_b(product), product.combine)[1]
        parts = []
        for step in range(0, self._thread.schedule.width_of[product.summed], DEPTH):
            b = right.operand(context, product.summed, step, first_column)
            for slab, target in sums.items():
                row = self._thread.slab_row(slab)
                first = left.operand(context, product.summed, step, row) if left else fragments[slab][step // DEPTH]
                parts.append(ir.GroupProduct(target, first, b, adds or step > 0))
        self._builder.emit(ir.StartProducts(tuple(parts)))
        used = ((x, p.combine) for p in products for x in (staged, program.staged_b(p)) if x)
        self._in_flight.append((sums, [(self._find(x, combine)[0], combine) for x, combine in used]))

    def finish(self, sums: ir.Value | None = None) -> None:
        """Waits for the products that add to `sums`, or for all, and releases the deliveries that only they needed."""
        needed = [n for n, (own, _) in enumerate(self._in_flight) if sums is None or sums in own.values()]
        if not needed:
            return
        done, self._in_flight = self._in_flight[: needed[-1] + 1], self._in_flight[needed[-1] + 1 :]
        busy = {value for own, _ in self._in_flight for value in own.values()}
        ready = dict.fromkeys(value for own, _ in done for value in own.values() if value not in busy)
        self._builder.emit(ir.WaitProducts(len(self._in_flight), tuple(ready)))
        for entry, combine in (pair for _, uses in done for pair in uses):
            entry.users.discard(combine)
            if entry.delivery.users and not entry.users and entry in self._open:
                self._release(entry)

    def _find(self, staged: Staged, user: Scalar | None = None) -> tuple[_Open, Panels]:
        found = [entry for entry in self._open if staged in entry.delivery.staged]
        entry = next((entry for entry in found if entry.is_late and user in entry.users), found[0])
        if not entry.is_late:
            self.receive(entry.delivery)
        ring = entry.ring
        return entry, lay_out(self._thread.schedule, entry.delivery.staged, ring.memory, ring.start(entry.use))[staged]
