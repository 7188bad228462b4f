"""Raw memory and a clock, on the CPU and on a GPU. The tuner needs no array library there."""

import ctypes
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from egfuse.runtime import driver
from egfuse.runtime.arrays import NUMPY
from egfuse.runtime.driver import STREAM
from egfuse.runtime.executable import Executable
from egfuse.runtime.launchers import Launcher
from egfuse.runtime.launchers.cpu import CpuLauncher
from egfuse.runtime.launchers.cuda import CudaLauncher
from egfuse.runtime.targets import Target

ALIGNMENT = 512


class Block:
    """Memory that lasts as long as this object."""

    def __init__(self, address: int, size: int, free: Callable[[], object]) -> None:
        self.address, self.size = address, size
        weakref.finalize(self, free).atexit = False


class Device(ABC):
    """Its work is done in order, and perhaps later."""

    target: Target
    cache_bytes: int  # of its last cache

    @abstractmethod
    def allocate(self, size: int) -> Block: ...

    @abstractmethod
    def upload(self, address: int, values: NDArray[Any]) -> None: ...

    @abstractmethod
    def download(self, address: int, size: int) -> NDArray[np.uint8]: ...

    @abstractmethod
    def copy(self, address: int, source: int, size: int) -> None: ...

    @abstractmethod
    def fill(self, address: int, byte: int, size: int) -> None: ...

    @abstractmethod
    def launcher(self, executable: Executable) -> Launcher: ...

    @abstractmethod
    def mark(self) -> Any:
        """Notes the moment at which the work so far is done."""

    @abstractmethod
    def moments(self, marks: Sequence[Any]) -> list[float]:
        """In microseconds. `marks` are all that were made since the last call."""


class Host(Device):
    def __init__(self, target: Target) -> None:
        self.target, self.cache_bytes = target, target.machine.cache_bytes // 2

    def allocate(self, size: int) -> Block:
        memory = [np.empty(size + ALIGNMENT, np.uint8)]
        return Block(memory[0].ctypes.data + -memory[0].ctypes.data % ALIGNMENT, size, memory.clear)

    def upload(self, address: int, values: NDArray[Any]) -> None:
        self.copy(address, values.ctypes.data, values.nbytes)

    def download(self, address: int, size: int) -> NDArray[np.uint8]:
        values = np.empty(size, np.uint8)
        self.copy(values.ctypes.data, address, size)
        return values

    def copy(self, address: int, source: int, size: int) -> None:
        ctypes.memmove(address, source, size)

    def fill(self, address: int, byte: int, size: int) -> None:
        ctypes.memset(address, byte, size)

    def launcher(self, executable: Executable) -> Launcher:
        return CpuLauncher(executable, NUMPY)

    def mark(self) -> float:
        return time.perf_counter() * 1e6

    def moments(self, marks: Sequence[float]) -> list[float]:
        return list(marks)


class Gpu(Device):
    """It makes its GPU's context current for good. `STREAM` is the default stream, which copies wait for."""

    def __init__(self, target: Target) -> None:
        assert target.ordinal is not None
        self.target, self._ordinal = target, target.ordinal
        driver.call("cuCtxPushCurrent", driver.primary_context(target.ordinal))
        self.cache_bytes = driver.attribute(target.ordinal, "L2_CACHE_SIZE")
        self._events: list[Any] = []

    def allocate(self, size: int) -> Block:
        address, free = int(driver.call("cuMemAlloc", max(size, 1))), driver.api().cuMemFree
        return Block(address, size, lambda: free(address))

    def upload(self, address: int, values: NDArray[Any]) -> None:
        driver.call("cuMemcpyHtoD", address, values.ctypes.data, values.nbytes)

    def download(self, address: int, size: int) -> NDArray[np.uint8]:
        values = np.empty(size, np.uint8)
        driver.call("cuMemcpyDtoH", values.ctypes.data, address, size)
        return values

    def copy(self, address: int, source: int, size: int) -> None:
        driver.call("cuMemcpyDtoDAsync", address, source, size, STREAM)

    def fill(self, address: int, byte: int, size: int) -> None:
        driver.call("cuMemsetD8Async", address, byte, size, STREAM)

    def launcher(self, executable: Executable) -> Launcher:
        return CudaLauncher(executable, self._ordinal, lambda: STREAM)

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
