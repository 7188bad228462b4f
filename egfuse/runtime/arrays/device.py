"""GPU arrays that need no library but the driver, so that the command line can run without PyTorch or CuPy.

All work on them is on one stream. So memory that is let go may be handed out again at once, and a warm call asks the
driver for none. It goes back to the driver when that has no more.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

from egfuse.graph.dtypes import DType
from egfuse.graph.errors import Error
from egfuse.runtime import driver
from egfuse.runtime.arrays.library import Array, Description, NativeLibrary
from egfuse.runtime.driver import STREAM

_SPARE: defaultdict[tuple[int, int], list[int]] = defaultdict(list)  # addresses, by GPU and size


class Memory:
    """Made in its GPU's context."""

    def __init__(self, gpu: int, size: int) -> None:
        spare = _SPARE[gpu, size]
        try:
            self.address = spare.pop()
        except IndexError:
            self.address = _allocate(gpu, size)
        self._spare = spare

    def __del__(self) -> None:
        if hasattr(self, "_spare"):
            self._spare.append(self.address)


def _allocate(gpu: int, size: int) -> int:
    with suppress(Error):
        return int(driver.call("cuMemAlloc", max(size, 1)))
    driver.call("cuStreamSynchronize", STREAM)  # kernels may still be using what is spare
    for (owner, _), spare in list(_SPARE.items()):
        with suppress(IndexError):
            while owner == gpu:
                driver.call("cuMemFree", spare.pop())
    return int(driver.call("cuMemAlloc", max(size, 1)))


@dataclass(frozen=True)
class DeviceArray:
    memory: Memory
    address: int  # of element (0, ..., 0)
    description: Description

    @property
    def dtype(self) -> DType:
        return self.description.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.description.shape


def _signature(array: DeviceArray) -> Hashable:
    return array.description


class Device(NativeLibrary):
    name = "egfuse"

    def __init__(self) -> None:
        self.signature, self.address = _signature, attrgetter("address")

    def adopt(self, array: DeviceArray) -> DeviceArray:
        return array

    def describe(self, array: DeviceArray) -> Description:
        return array.description

    def allocator(self, wanted: Description, like: Array) -> Callable[[], DeviceArray]:
        gpu, size = wanted.gpu, wanted.bytes
        assert gpu is not None

        def allocate() -> DeviceArray:
            memory = Memory(gpu, size)
            return DeviceArray(memory, memory.address, wanted)

        return allocate

    def viewer(self, wanted: Description, offset: int) -> Callable[[DeviceArray], DeviceArray]:
        return lambda array: DeviceArray(array.memory, array.address + offset * wanted.dtype.itemsize, wanted)

    def will_write(self, array: DeviceArray) -> bool:
        return True

    def stream(self, gpu: int) -> Callable[[], int]:
        return lambda: STREAM
