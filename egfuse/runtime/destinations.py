"""The arrays that a call writes into: those given as `out=`, and the arguments that the fusion updates.

Kernels write directly into an `out=` array that is row-major, aligned, and overlaps no argument. For any other they
write a temporary array, which is then copied. An argument that overlaps an updated one is copied before the call.
So overlap never changes the answer. It is judged by addresses, since two libraries' arrays can share memory.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy as np

from egfuse.ir.extents import overlaps
from egfuse.runtime import driver
from egfuse.runtime.arguments import ALIGNMENT, Operand
from egfuse.runtime.arrays import DEVICE, DLPACK
from egfuse.runtime.arrays.library import Description, NativeLibrary, allocation_failure, row_major
from egfuse.runtime.transfer import overwrite, to_numpy
from egfuse.support.errors import Error

_OVERLAP_WORK: Any = 10_000  # candidate solutions; the problem is NP-complete


def recent_addresses() -> deque[Sequence[int]]:
    """For the last few sets of addresses that passed a test: a caching allocator gives a loop the same ones in turn."""
    return deque(maxlen=8)


def given(out: Any, count: int) -> list[Operand]:
    """The arrays of `out`. Raises unless they are writable and share no element."""
    arrays = list(out) if isinstance(out, tuple | list) else [out]
    if len(arrays) != count:
        raise Error(f"out must have an array for each of the {count} outputs, and has {len(arrays)}")
    outputs = [Operand(f"out[{position}]", array) for position, array in enumerate(arrays)]
    for output, array in zip(outputs, arrays, strict=True):
        _require_writable(output, array)
    for first, second in combinations(outputs, 2):
        if _overlap(first, second):
            raise Error(f"{first.name} and {second.name} overlap")
    return outputs


def _require_writable(output: Operand, array: Any) -> None:
    if not isinstance(output.library, NativeLibrary) or output.value is not array:
        raise Error(f"{output.name} must be a plain, aligned array of NumPy, PyTorch or CuPy")
    found = output.describe()
    if overlaps(found.shape, [abs(stride) for stride in found.strides]):
        raise Error(f"{output.name} overlaps itself: its strides are {found.strides}")
    if not output.library.will_write(array):
        raise Error(f"{output.name} is read-only")


class Overlaps:
    """For arguments laid out like `operands`: which of them overlap one of those that are `updated`."""

    def __init__(self, operands: Sequence[Operand], updated: Collection[int]) -> None:
        self.positions = [n for n, operand in enumerate(operands) if operand.library and operand.describe().span]
        self._layouts = [operands[n].describe() for n in self.positions]
        self._updated = [n in updated for n in self.positions]
        self._ranges = [found.byte_range for found in self._layouts]
        self._apart = recent_addresses()

    def find(self, *addresses: int) -> list[tuple[int, int]]:
        """Pairs of positions, given the address of each of `positions`. It runs at every call."""
        if addresses in self._apart:
            return []
        pairs, reaching = [], list[tuple[int, int]]()
        for start, k in sorted([(address + self._ranges[k][0], k) for k, address in enumerate(addresses)]):
            reaching = [(end, j) for end, j in reaching if end > start]
            for _, j in reaching:
                matters = self._updated[j] or self._updated[k]
                if matters and _may_share(addresses[j], self._layouts[j], addresses[k], self._layouts[k]):
                    pairs.append((self.positions[j], self.positions[k]))
            reaching.append((addresses[k] + self._ranges[k][1], k))
        if not pairs:
            self._apart.appendleft(addresses)
        return pairs


def without_overlap(operands: Sequence[Operand], arguments: Sequence[Any], updated: Collection[int]) -> list[Operand]:
    """`operands`, with a copy in place of each that overlaps an updated one."""
    result = list(operands)
    if not updated:
        return result
    for position in updated:
        _require_writable(operands[position], arguments[position])
    finder = Overlaps(operands, updated)
    for pair in finder.find(*(operands[n].address for n in finder.positions)):
        read = [n for n in pair if n not in updated]
        if not read:
            raise Error(f"{operands[pair[0]].name} and {operands[pair[1]].name} overlap, and the call writes there")
        result[read[0]] = _copy_of(operands[read[0]])
    return result


def _copy_of(operand: Operand) -> Operand:
    if operand.library is DLPACK:  # on the CPU, since on a GPU all arrays are of the updated one's library
        return Operand(operand.name, to_numpy(operand.value.owner))
    copy([operand], copies := temporaries([operand]))
    return copies[0]


def are_direct(outputs: Sequence[Operand], operands: Sequence[Operand]) -> bool:
    arrays = [operand for operand in operands if operand.library is not None]
    return all(
        output.address % ALIGNMENT == 0
        and output.describe().is_row_major
        and not any(_overlap(output, array) for array in arrays)
        for output in outputs
    )


def temporaries(outputs: Sequence[Operand]) -> list[Operand]:
    """A temporary row-major array like each of `outputs`."""
    made = []
    for output in outputs:
        assert output.library is not None
        found = output.describe()
        wanted = replace(found, strides=row_major(found.shape))
        with driver.on_device(found.gpu):
            try:
                array = output.library.scratch_allocator(wanted, output.value)()
            except Exception as error:
                raise allocation_failure(wanted, error) from None
        made.append(Operand(output.name, array))
    return made


def copy(sources: Sequence[Operand], outputs: Sequence[Operand]) -> None:
    for source, output in zip(sources, outputs, strict=True):
        if output.library is DEVICE:
            overwrite(output.value, to_numpy(source.value))
            continue
        with driver.on_device(output.describe().gpu):
            output.value[...] = source.value


def _overlap(first: Operand, second: Operand) -> bool:
    return _may_share(first.address, first.describe(), second.address, second.describe())


def _may_share(first: int, one: Description, second: int, other: Description) -> bool:
    """Whether two arrays may share a byte. NumPy works that out from their layouts, and reads no element."""
    if one.gpu != other.gpu or not one.span or not other.span:
        return False
    if abs(first - second) >= one.bytes + other.bytes:
        return False
    try:
        return bool(np.shares_memory(_numpy_view(first, one), _numpy_view(second, other), _OVERLAP_WORK))
    except np.exceptions.TooHardError:
        return True


def _numpy_view(address: int, found: Description) -> Any:
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"<u{found.dtype.itemsize}",
        "shape": found.shape,
        "strides": found.byte_strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
