"""Raw memory and a clock, on the CPU and on a GPU. With them the command line and the tuner need no array library."""

import ctypes
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from egfuse.extract.machines.cpu import host_cpu
from egfuse.runtime import driver
from egfuse.runtime.driver import STREAM
from egfuse.support.errors import Error

ALIGNMENT = 512


class Block:
    """Memory that lasts as long as this object."""

    def __init__(self, address: int, size: int, free: Callable[[], object]) -> None:
        self.address, self.size = address, size
        weakref.finalize(self, free).atexit = False


class Host:
    gpu: int | None = None
    cache_bytes = host_cpu().cache_bytes // 2  # of the last-level cache

    def allocate(self, size: int) -> Block:
        memory = [np.empty(size + ALIGNMENT, np.uint8)]
        return Block(memory[0].ctypes.data + -memory[0].ctypes.data % ALIGNMENT, size, memory.clear)

    def download(self, address: int, size: int) -> NDArray[np.uint8]:
        values = np.empty(size, np.uint8)
        self.copy(values.ctypes.data, address, size)
        return values

    def copy(self, address: int, source: int, size: int) -> None:
        ctypes.memmove(address, source, size)

    upload = copy

    def fill(self, address: int, byte: int, size: int) -> None:
        ctypes.memset(address, byte, size)

    def trim(self) -> None:
        """It keeps no memory for reuse."""

    def mark(self) -> float:
        """Notes the moment at which the work so far is done."""
        return time.perf_counter() * 1e6

    def moments(self, marks: Sequence[float]) -> list[float]:
        """In microseconds. `marks` are all that were made since the last call."""
        return list(marks)


class Gpu:
    """It has the methods of `Host`. They run in a context of the GPU, and queue their work in order.

    All work is on the default stream, so a block that is dropped can be handed out again at once, and a warm call asks
    the driver for no memory. Spare blocks are freed when the driver has no more.
    """

    def __init__(self, ordinal: int) -> None:
        self.gpu, self.cache_bytes = ordinal, driver.attribute(ordinal, "L2_CACHE_SIZE")
        self._spare: defaultdict[int, list[int]] = defaultdict(list)  # addresses, by size
        self._events: list[Any] = []

    def allocate(self, size: int) -> Block:
        spare = self._spare[size]
        try:
            address = spare.pop()
        except IndexError:
            address = self._new(max(size, 1))
        return Block(address, size, lambda: spare.append(address))

    def _new(self, size: int) -> int:
        with suppress(Error):
            return int(driver.call("cuMemAlloc", size))
        self.trim()
        return int(driver.call("cuMemAlloc", size))

    def trim(self) -> None:
        """Frees the spare blocks."""
        driver.call("cuStreamSynchronize", STREAM)  # kernels may still be using spare blocks
        for spare in list(self._spare.values()):
            with suppress(IndexError):
                while True:
                    driver.call("cuMemFree", spare.pop())

    def upload(self, address: int, source: int, size: int) -> None:
        driver.call("cuMemcpyHtoD", address, source, size)

    def download(self, address: int, size: int) -> NDArray[np.uint8]:
        values = np.empty(size, np.uint8)
        driver.call("cuMemcpyDtoH", values.ctypes.data, address, size)
        return values

    def copy(self, address: int, source: int, size: int) -> None:
        driver.call("cuMemcpyDtoDAsync", address, source, size, STREAM)

    def fill(self, address: int, byte: int, size: int) -> None:
        driver.call("cuMemsetD8Async", address, byte, size, STREAM)

    def mark(self) -> Any:
        event = self._events.pop() if self._events else driver.call("cuEventCreate", 0)
        driver.call("cuEventRecord", event, STREAM)
        return event

    def moments(self, marks: Sequence[Any]) -> list[float]:
        driver.call("cuStreamSynchronize", STREAM)
        moments = [0.0]
        for before, after in pairwise(marks):  # a float32 is too coarse for longer spans
            moments.append(moments[-1] + 1e3 * float(driver.call("cuEventElapsedTime", before, after)))
        self._events += marks
        return moments


Device = Host | Gpu


@cache
def gpu_device(ordinal: int) -> Gpu:
    return Gpu(ordinal)
