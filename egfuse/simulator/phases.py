"""Phase barriers (`mbarrier`), and the rules that make each phase mean the same under any order of the threads.

A wait names only a parity. So the waiter must know that all phases before its own have ended, and the next phase must
not be able to end until the wait has returned. An arrival or a box must know that the phase before its own has ended,
or it might count for that one. A kernel that keeps these rules deadlocks in every order of its threads, or in none.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import numpy as np

from egfuse.codegen import ir
from egfuse.simulator.batch import Array, Wait
from egfuse.simulator.clocks import Clocks, Engine


@dataclass
class _Barrier:
    name: str
    agent: int  # its box loads; a thread's clock for it counts the phases that the thread knows to have ended
    arrivals: int
    phase: int = 0
    arrived: int = 0
    announced: int = 0
    loaded: int = 0
    clocks: list[Array] = field(default_factory=list)  # of this phase's arrivals
    released: Array | None = None  # their maximum, for the last phase that ended
    waits: list[tuple[Array, int]] = field(default_factory=list)  # the threads and time of each wait in this phase
    last_box: tuple[int, str] | None = None  # its phase, and who loaded it where


class Phases:
    """All phase barriers of a batch. Operands have an entry for each of `threads`."""

    def __init__(self, clocks: Clocks) -> None:
        self.clocks, self.batch = clocks, clocks.batch
        self.barriers: dict[tuple[ir.PhaseBarriers, int, int], _Barrier] = {}

    def _barrier(self, barriers: ir.PhaseBarriers, thread: int, index: int) -> _Barrier:
        block = int(self.batch.block[thread])
        if (key := (barriers, block, index)) not in self.barriers:
            name = f"{barriers.name}[{index}]"
            if not 0 <= index < barriers.size:
                self.batch.fail("out of bounds", f"{self.batch.describe(thread)} uses {name}, of {barriers.size}")
            agent = self.clocks.engine(f"the box load on {name} of block {self.batch.first_block + block}")
            self.barriers[key] = _Barrier(name, agent, barriers.arrivals)
        return self.barriers[key]

    def _split(self, barriers: ir.PhaseBarriers, threads: Array, indices: Array) -> Iterator[tuple[_Barrier, Array]]:
        """Each barrier that is named, and which of the threads name it."""
        keys = indices.astype(np.int64) * self.batch.blocks + self.batch.block[threads]
        for key in sorted(set(keys.tolist())):
            chosen = keys == key
            yield self._barrier(barriers, threads[chosen.argmax()], key // self.batch.blocks), chosen

    def _fail(self, thread: int, detail: str) -> NoReturn:
        self.batch.fail("phase", f"{self.batch.describe(thread)} {detail}")

    def _require_current(self, barrier: _Barrier, threads: Array, does: str, advice: str) -> None:
        if (behind := self.clocks.known[threads, barrier.agent] < barrier.phase).any():
            doubt = f"which may count for phase {barrier.phase - 1} or {barrier.phase}"
            self._fail(threads[behind.argmax()], f"{does} {barrier.name}, {doubt}: {advice}, or a wait is missing")

    def arrive(self, barriers: ir.PhaseBarriers, threads: Array, indices: Array, expected_bytes: int) -> None:
        for barrier, chosen in self._split(barriers, threads, indices):
            arriving = threads[chosen]
            self._require_current(barrier, arriving, "arrives at", f"more than {barrier.arrivals} arrive")
            if (room := barrier.arrivals - barrier.arrived) < len(arriving):
                self._fail(arriving[room], f"arrives at {barrier.name}, beyond the {barrier.arrivals} of its phase")
            barrier.arrived += len(arriving)
            barrier.announced += expected_bytes * len(arriving)
            if barrier.announced > ir.MOST_IN_PHASE:
                self._fail(arriving[0], f"announces more than {ir.MOST_IN_PHASE} bytes in one phase of {barrier.name}")
            barrier.clocks.append(self.clocks.known[arriving].max(axis=0))
            self._advance(barrier, arriving[0])

    def load_box(self, barriers: ir.PhaseBarriers, thread: int, index: int, size: int, target: str) -> Engine:
        """Counts a box of `size` bytes for the current phase, and gives the agent that writes it."""
        barrier = self._barrier(barriers, thread, index)
        self._require_current(barrier, np.array([thread]), "loads a box on", "too few bytes are announced")
        engine = Engine(np.array([barrier.agent]), barrier.phase + 1, self.clocks.known[thread])
        barrier.loaded += size
        barrier.last_box = barrier.phase, f"{self.batch.describe(thread)} loads a box to {target}"
        self._advance(barrier, thread)
        return engine

    def _advance(self, barrier: _Barrier, thread: int) -> None:
        if barrier.arrived < barrier.arrivals or barrier.loaded < barrier.announced:
            return
        if barrier.loaded > barrier.announced:
            counts = f"{barrier.loaded} bytes of boxes, and {barrier.announced} announced"
            self._fail(thread, f"leaves phase {barrier.phase} of {barrier.name} with {counts}")
        released = np.zeros(self.clocks.known.shape[1], np.int32)
        for clock in barrier.clocks:
            np.maximum(released[: len(clock)], clock, out=released[: len(clock)])
        for threads, time in barrier.waits:
            # A statement of the whole warp shows that all its lanes have left their waits.
            if (late := np.maximum(released[threads], released[self.clocks.warp(threads)]) < time).any():
                self._fail_overtaken(barrier, threads[late.argmax()], barrier.phase)
        barrier.phase += 1
        released[barrier.agent] = barrier.phase
        barrier.released, barrier.clocks, barrier.waits = released, [], []
        barrier.arrived = barrier.announced = barrier.loaded = 0

    def _fail_overtaken(self, barrier: _Barrier, thread: int, ended: int) -> NoReturn:
        self._fail(
            thread,
            f"waits for parity {(ended - 1) % 2} of {barrier.name}, which may alias: nothing orders the end of phase "
            f"{ended} before this wait starts, or after it returns",
        )

    def wait(self, barriers: ir.PhaseBarriers, threads: Array, indices: Array, parities: Array) -> Iterator[Wait]:
        if (wrong := (parities != 0) & (parities != 1)).any():
            self._fail(threads[wrong.argmax()], f"waits for parity {parities[wrong.argmax()]} of {barriers.name}")
        for barrier, chosen in self._split(barriers, threads, indices):
            waiting = threads[chosen]
            known = self.clocks.known[waiting, barrier.agent]
            ended = known + (known % 2 == parities[chosen])  # the fewest phases that let each wait return
            yield partial(self._missing, barrier, waiting[ended.argmax()], int(ended.max()))
            if ended.min() < barrier.phase:
                self._fail_overtaken(barrier, waiting[ended.argmin()], int(ended.min()))
            if barrier.released is not None:
                columns = slice(len(barrier.released))
                self.clocks.known[waiting, columns] = np.maximum(self.clocks.known[waiting, columns], barrier.released)
            barrier.waits.append((waiting, self.clocks.step(waiting)))

    def _missing(self, barrier: _Barrier, thread: int, ended: int) -> str | None:
        if barrier.phase >= ended:
            return None
        state = f"{barrier.arrived} of {barrier.arrivals} arrivals and {barrier.loaded} of {barrier.announced} bytes"
        return f"{self.batch.describe(thread)} waits for phase {barrier.phase} of {barrier.name}, which has {state}"

    def finish(self) -> None:
        """A block that ends gives up its shared memory, so no box may still be on its way there."""
        for barrier in self.barriers.values():
            if barrier.last_box is not None:
                phase, load = barrier.last_box
                if self.clocks.known[:, barrier.agent].max() <= phase:
                    self.batch.fail("unfinished copy", f"{load}, and its block ends with no wait on {barrier.name}")
