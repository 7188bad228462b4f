"""GPU arrays that need no library but the driver, so that the command line can run without PyTorch or CuPy."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from egfuse.ir.dtypes import DType
from egfuse.runtime.arrays.library import Array, Description, NativeLibrary
from egfuse.runtime.devices import Block, gpu_device


@dataclass(frozen=True)
class DeviceArray:
    memory: Block
    address: int  # of element (0, ..., 0)
    description: Description

    @property
    def dtype(self) -> DType:
        return self.description.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.description.shape


class DeviceArrays(NativeLibrary):
    name = "egfuse"
    signature = attrgetter("description")
    address = attrgetter("address")

    def describe(self, array: DeviceArray) -> Description:
        return array.description

    def allocator(self, wanted: Description, like: Array) -> Callable[[], DeviceArray]:
        gpu, size = wanted.gpu, wanted.bytes
        assert gpu is not None

        def allocate() -> DeviceArray:
            memory = gpu_device(gpu).allocate(size)
            return DeviceArray(memory, memory.address, wanted)

        return allocate

    def viewer(self, wanted: Description, offset: int) -> Callable[[DeviceArray], DeviceArray]:
        return lambda array: DeviceArray(array.memory, array.address + offset * wanted.dtype.itemsize, wanted)
