"""Finds accesses to one element that nothing orders, whichever of them the simulator runs first."""

import numpy as np

from egfuse.codegen import ir
from egfuse.simulator.batch import Access, Array, Batch

# A stamp says who accessed an element, and when: its low bits are the thread's number in the launch, and those above
# count the barriers that its block had passed, from 1. So 0 is no access, and a barrier need not clear anything.
_THREAD_BITS = 36
FIRST_EPOCH = 1 << _THREAD_BITS
_THREAD = FIRST_EPOCH - 1
FIRST_BOX = FIRST_EPOCH // 2  # in global memory each box counts as a thread of its own, numbered from here


class RaceDetector:
    """For each cell of a memory: its last writer, its last reader, and a reader other than that one.

    Two readers are enough, since a writer can be at most one of them. Scatter writes race with all but each other.
    """

    def __init__(self, cells: int, advice: str) -> None:
        self.writer, self.reader, self.other_reader, self.putter = (np.zeros(cells, np.int64) for _ in range(4))
        self.was_read = self.was_put = False
        self.advice = advice

    def read(self, access: Access, cells: Array, stamps: Array) -> None:
        self._check_writers(access, cells, stamps)
        self.was_read = True
        earlier = self.reader[cells]
        self.reader[cells] = stamps
        kept = self.reader[cells]
        for displaced in earlier, np.broadcast_to(stamps, cells.shape):
            others = _conflict(displaced, kept)
            self.other_reader[cells[others]] = displaced[others]

    def write(self, access: Access, cells: Array, stamps: Array) -> None:
        self._check_writers(access, cells, stamps)
        self._check_readers(access, cells, stamps)
        self.writer[cells] = stamps
        # Of the threads that write one cell in this very access, only one has left its stamp.
        self._check(access, self.writer[cells], stamps, "writes")

    def put(self, access: Access, cells: Array, stamps: Array) -> None:
        self._check(access, self.writer[cells], stamps, "writes")
        self._check_readers(access, cells, stamps)
        self.putter[cells], self.was_put = stamps, True

    def _check_writers(self, access: Access, cells: Array, stamps: Array) -> None:
        self._check(access, self.writer[cells], stamps, "writes")
        if self.was_put:
            self._check(access, self.putter[cells], stamps, "puts to")

    def _check_readers(self, access: Access, cells: Array, stamps: Array) -> None:
        if self.was_read:
            self._check(access, self.reader[cells], stamps, "reads")
            self._check(access, self.other_reader[cells], stamps, "reads")

    def _check(self, access: Access, found: Array, stamps: Array, verb: str) -> None:
        racing = _conflict(found, stamps)
        if racing.any():
            element, entry = np.argwhere(racing)[0]
            thread = found[element, entry] & _THREAD
            other = "a box" if thread >= FIRST_BOX else access.batch.describe(thread - access.batch.first_thread)
            access.fail("race", element, entry, f"which {other} {verb} {self.advice}")


class Epochs:
    """The order of shared memory in a kernel whose only barrier is that of the whole block."""

    def __init__(self, batch: Batch) -> None:
        self.stamps = batch.everyone + (FIRST_EPOCH + batch.first_thread)
        self.races: dict[ir.Memory, RaceDetector] = {
            memory: RaceDetector(memory.size * batch.blocks, "with no barrier between them")
            for memory in batch.kernel.shared
        }

    def read(self, access: Access, cells: Array) -> None:
        self.races[access.memory].read(access, cells, self.stamps[access.threads])

    def write(self, access: Access, cells: Array) -> None:
        self.races[access.memory].write(access, cells, self.stamps[access.threads])

    def land(self, memory: ir.Memory, cells: Array, threads: Array) -> None:
        """Records a write, unchecked."""
        self.races[memory].writer[cells] = self.stamps[threads]

    def barrier(self, active: Array) -> None:
        self.stamps += active * FIRST_EPOCH


def _conflict(found: Array, stamps: Array) -> Array:
    """Where `found` is the stamp of another thread, in the same epoch."""
    conflict: Array = (found >= (stamps & ~_THREAD)) & (found != stamps)
    return conflict
