"""Copies of arrays, with their strides, between the host and a GPU."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from egfuse.runtime import driver
from egfuse.runtime.arguments import Operand
from egfuse.runtime.arrays.device import DeviceArray
from egfuse.runtime.devices import Host, gpu_device


def to_gpu(array: NDArray[Any], gpu: int) -> DeviceArray:
    operand = Operand("the array", array)
    description = replace(operand.describe(), gpu=gpu)
    with driver.on_gpu(gpu):
        memory = gpu_device(gpu).allocate(description.bytes)
    _upload(placed := DeviceArray(memory, memory.address + description.lead_bytes, description), operand.address)
    return placed


def to_numpy(array: Any) -> NDArray[Any]:
    """Takes any array that a call does. It reads the memory, since not every library hands over every dtype."""
    operand = Operand("the array", array)
    description = operand.describe()
    before, size = description.lead_bytes, description.bytes
    if not size:
        return np.empty(description.shape, description.dtype.numpy)
    if (gpu := description.gpu) is not None:
        driver.wait(gpu)  # a kernel on any stream may be writing it
    with driver.on_device(gpu):
        memory = (Host() if gpu is None else gpu_device(gpu)).download(operand.address - before, size)
    return np.ndarray(description.shape, description.dtype.numpy, memory, before, description.byte_strides)


def overwrite(array: DeviceArray, values: NDArray[Any]) -> None:
    """Goes through the host, since `array` may have gaps that must stay as they are."""
    whole = to_numpy(array)
    whole[...] = values
    _upload(array, whole.ctypes.data)


def _upload(array: DeviceArray, source: int) -> None:
    """`source` is the address of element (0, ..., 0) of an array on the host that has the same layout."""
    gpu, before, size = array.description.gpu, array.description.lead_bytes, array.description.bytes
    assert gpu is not None
    if size:
        with driver.on_gpu(gpu):
            gpu_device(gpu).upload(array.address - before, source - before, size)
