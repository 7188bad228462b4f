"""The threads that run in lockstep, and one access to memory by some of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from egfuse.codegen import ir
from egfuse.simulator.faults import Kind, SimulationError

Array: TypeAlias = NDArray[Any]
# What threads that cannot go on give to the scheduler. It says what they wait for, or gives None once that has come.
Wait: TypeAlias = Callable[[], str | None]


class Batch:
    """Whole clusters of consecutive blocks. Its threads are numbered from 0, block after block."""

    def __init__(self, kernel: ir.Kernel, first_block: int, blocks: int) -> None:
        self.kernel, self.blocks = kernel, blocks
        self.size = blocks * kernel.threads
        self.first_block, self.first_thread = first_block, first_block * kernel.threads
        self.everyone = np.arange(self.size)
        self.block, self.thread = np.divmod(self.everyone, kernel.threads)

    def describe(self, thread: int) -> str:
        """Names a thread. One of an earlier batch has a negative number."""
        block, position = divmod(self.first_thread + int(thread), self.kernel.threads)
        return f"thread {position} of block {block}"

    def describe_warp(self, thread: int) -> str:
        return f"warp {self.thread[thread] // 32} of block {self.first_block + self.block[thread]}"

    def fail(self, kind: Kind, detail: str) -> NoReturn:
        raise SimulationError(kind, self.kernel.name, detail)

    def require_together(self, active: Array, group: int, what: str) -> None:
        """In each `group` consecutive threads, all or none must be active."""
        groups = active.reshape(-1, group)
        split = groups.any(axis=1) != groups.all(axis=1)
        if split.any():
            first = split.argmax()
            present, absent = (self.describe(first * group + pick(groups[first])) for pick in (np.argmax, np.argmin))
            self.fail("divergence", f"{present} reaches {what}, and {absent} does not")

    def groups(self, threads: Array, size: int, what: str) -> Array:
        """`threads`, which are in order, with a row for each warp or warpgroup. It is a fault if one is not whole."""
        firsts = threads[::size]
        if len(threads) % size or (self.thread[firsts] % size | threads[size - 1 :: size] - firsts - (size - 1)).any():
            for thread in threads:
                first = thread - self.thread[thread] % size
                if self.thread[first] + size > self.kernel.threads:
                    self.fail("divergence", f"{self.describe(thread)} reaches {what} in no whole warpgroup")
                if len(absent := np.setdiff1d(np.arange(first, first + size), threads)):
                    present, missing = self.describe(thread), self.describe(absent[0])
                    self.fail("divergence", f"{present} reaches {what}, and {missing} does not")
        return threads.reshape(-1, size)


@dataclass(frozen=True)
class Access:
    """Each of `threads` accesses `width` elements of `memory`, from its entry of `starts` on."""

    batch: Batch
    verb: str
    memory: ir.Memory
    threads: Array
    starts: Array
    width: int
    is_box: bool = False  # the copy engine makes it, in no order with the other accesses of its thread

    def fail(self, kind: Kind, element: int, entry: int, reason: str) -> NoReturn:
        thread, index = self.batch.describe(self.threads[entry]), self.starts[entry] + element
        self.batch.fail(kind, f"{thread} {self.verb} {self.memory.name}[{index}], {reason}")

    def forbid(self, wrong: Array, kind: Kind, reason: str) -> None:
        """Fails if `wrong`, which has a column for each thread and may have a row for each element, holds anywhere."""
        if wrong.any():
            element, entry = np.argwhere(np.atleast_2d(wrong))[0]
            self.fail(kind, element, entry, reason)

    def locate(self, address: int, low: int, high: int) -> Array:
        """The indices, a column for each thread, given that element 0 is at `address` and `[low, high)` exist."""
        elements = self.starts + np.arange(self.width)[:, None]
        if self.starts.min() < low or self.starts.max() > high - self.width:
            self.forbid((elements < low) | (elements >= high), "out of bounds", f"outside [{low}, {high})")
        itemsize = self.memory.dtype.itemsize
        alignment = itemsize * (1 if self.batch.kernel.threads == 1 else self.width)
        if alignment > itemsize or address % itemsize:
            misaligned = (address + self.starts * itemsize) & (alignment - 1)
            self.forbid(misaligned, "misaligned", f"whose address is not a multiple of {alignment} bytes")
        return elements
