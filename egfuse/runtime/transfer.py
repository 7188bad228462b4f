"""Copies of arrays, with their strides, between the host and a GPU."""

import ctypes
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from egfuse.runtime import driver
from egfuse.runtime.arguments import Operand
from egfuse.runtime.arrays.device import DeviceArray, Memory


def to_gpu(array: NDArray[Any], gpu: int) -> DeviceArray:
    operand = Operand("the array", array)
    description = replace(operand.describe(), gpu=gpu)
    before, size = description.lead_bytes, description.bytes
    with driver.on_gpu(gpu):
        memory = Memory(gpu, size)
        if size:
            driver.call("cuMemcpyHtoD", memory.address, operand.address - before, size)
    return DeviceArray(memory, memory.address + before, description)


def to_numpy(array: Any) -> NDArray[Any]:
    """Takes any array that a call does. It reads the memory, since not every library hands over every dtype."""
    operand = Operand("the array", array)
    description = operand.describe()
    before, size = description.lead_bytes, description.bytes
    if not size:
        return np.empty(description.shape, description.dtype.numpy)
    memory = np.empty(size, np.uint8)
    if description.gpu is None:
        ctypes.memmove(memory.ctypes.data, operand.address - before, size)
    else:
        driver.wait(description.gpu)  # it may be being written, on any stream
        with driver.on_gpu(description.gpu):
            driver.call("cuMemcpyDtoH", memory.ctypes.data, operand.address - before, size)
    return np.ndarray(description.shape, description.dtype.numpy, memory, before, description.byte_strides)


def overwrite(array: DeviceArray, values: NDArray[Any]) -> None:
    """Goes through the host, since `array` may have gaps that must stay as they are."""
    before, size, whole = array.description.lead_bytes, array.description.bytes, to_numpy(array)
    whole[...] = values
    assert array.description.gpu is not None
    with driver.on_gpu(array.description.gpu):
        if size:
            driver.call("cuMemcpyHtoD", array.address - before, whole.ctypes.data - before, size)
