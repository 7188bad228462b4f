"""Global memory: the caller's arrays, and which of their elements hold a value."""

import ctypes
from collections.abc import Sequence
from itertools import count

import numpy as np
from numpy.lib.stride_tricks import as_strided

from egfuse.ir.dtypes import DType
from egfuse.simulator.batch import Access, Array
from egfuse.simulator.faults import SimulationError
from egfuse.simulator.races import FIRST_BOX, FIRST_EPOCH, RaceDetector


class Region:
    """An array in host memory, with element (0, ..., 0) at `address` and strides in elements.

    Use one object for a buffer in all launches of a call: it remembers what they wrote. The memory stays the caller's.
    """

    def __init__(
        self, address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int], initialized: bool
    ) -> None:
        self.address, self.dtype, self.shape, self.strides = address, dtype, tuple(shape), tuple(strides)
        self.last_writer = "(none)", "an output"  # the kernel, and its name for this region
        reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
        self.low = self.high = 0
        if 0 not in self.shape:
            self.low, self.high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + 1

        # Cells are the elements from `low` to `high`, counted from 0. A strided array leaves gaps among them.
        cells = self.high - self.low
        self.first_byte, self.end_byte = (address + element * dtype.itemsize for element in (self.low, self.high))
        span = (ctypes.c_char * (self.end_byte - self.first_byte)).from_address(self.first_byte)
        self.bits = np.frombuffer(memoryview(span), f"u{dtype.itemsize}")
        self.written = None if initialized else np.zeros(cells, bool)
        self.members = None
        if cells and not _is_dense(self.shape, self.strides):
            self.members = np.zeros(cells, bool)
            self._elements(self.members)[...] = True

    def _elements(self, flags: Array) -> Array:
        """A flag for each cell, seen in the shape of the array, less its broadcasts."""
        shape = [extent if stride else min(extent, 1) for extent, stride in zip(self.shape, self.strides, strict=True)]
        return as_strided(flags[-self.low :], shape, self.strides)

    def overlaps(self, other: "Region") -> bool:
        """Whether the two share a byte. Either may lie in the gaps of the other."""
        first, end = max(self.first_byte, other.first_byte), min(self.end_byte, other.end_byte)
        return first < end and bool((self._owns(first, end) & other._owns(first, end)).any())

    def _owns(self, first: int, end: int) -> Array:
        """For each byte between these addresses, whether it is part of an element."""
        if self.members is None:
            return np.ones(end - first, bool)
        return np.repeat(self.members, self.dtype.itemsize)[first - self.first_byte : end - self.first_byte]

    def require_written(self) -> None:
        """Raises `SimulationError` if no launch has stored some element."""
        if self.written is not None and not (written := self._elements(self.written)).all():
            kernel, name = self.last_writer
            first = tuple(int(position) for position in np.unravel_index(written.argmin(), written.shape))
            missing = f"{written.size - np.count_nonzero(written)} of the {written.size} elements of {name}"
            raise SimulationError("unwritten", kernel, f"nothing wrote {missing}, the first at {first}")


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    covered = 1
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride > covered:
            return False
        covered += (extent - 1) * stride
    return True


class GlobalMemory:
    """A region during one launch, in which nothing orders two threads, or a box and anything else."""

    def __init__(self, region: Region, written: bool) -> None:
        self.region = region
        self.races = RaceDetector(len(region.bits), "in the same launch") if written else None
        self.boxes = count(FIRST_BOX)

    def _cells(self, access: Access) -> Array:
        region = self.region
        cells = access.locate(region.address, region.low, region.high) - region.low
        if region.members is not None:
            reason = f"in a gap of the array of shape {region.shape} and strides {region.strides}"
            access.forbid(~region.members[cells], "out of bounds", reason)
        return cells

    def prefetch(self, access: Access) -> None:
        access.locate(self.region.address, self.region.low, self.region.high)

    def read(self, access: Access) -> Array:
        cells = self._cells(access)
        if self.races is not None:
            self.races.read(access, cells, self._stamps(access))
        self._require_written(access, cells)
        bits: Array = self.region.bits[cells]
        return bits

    def write(self, access: Access, bits: Array, is_put: bool = False) -> None:
        cells = self._changed(access, is_put)
        if self.region.written is not None:
            self.region.written[cells] = True
        self.region.bits[cells] = bits

    def combine(self, access: Access, op: str, values: Array) -> None:
        cells = self._changed(access, is_put=True)
        self._require_written(access, cells)
        getattr(np, op).at(self.region.bits.view(values.dtype), cells, values)

    def _changed(self, access: Access, is_put: bool) -> Array:
        if self.races is None:
            access.fail("launch", 0, 0, "which is read-only")
        cells = self._cells(access)
        (self.races.put if is_put else self.races.write)(access, cells, self._stamps(access))
        return cells

    def _require_written(self, access: Access, cells: Array) -> None:
        if self.region.written is not None:
            access.forbid(~self.region.written[cells], "unwritten", "which nothing wrote")

    def _stamps(self, access: Access) -> Array:
        if access.is_box:
            return np.full(len(access.threads), FIRST_EPOCH + next(self.boxes))
        return access.threads + (FIRST_EPOCH + access.batch.first_thread)
