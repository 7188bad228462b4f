"""The arrays that callers pass and get back. No library but NumPy is imported before the caller has."""

import sys
from functools import lru_cache

import numpy as np

from egfuse.runtime.arrays.device import DeviceArray, DeviceArrays
from egfuse.runtime.arrays.dlpack import DLPack
from egfuse.runtime.arrays.library import Library, NativeLibrary
from egfuse.runtime.arrays.numpy import NumPy
from egfuse.runtime.forks import holding_off_forks

NUMPY, DLPACK, DEVICE = NumPy(), DLPack(), DeviceArrays()


@holding_off_forks()
def torch_library() -> NativeLibrary:
    """Libraries are compared by identity. A module runs once even if two threads import it, and a cache may not."""
    from egfuse.runtime.arrays.torch import TORCH

    return TORCH


@holding_off_forks()
def cupy_library() -> NativeLibrary:
    from egfuse.runtime.arrays.cupy import CUPY

    return CUPY


@lru_cache(maxsize=256)
def library_of(kind: type) -> Library | None:
    """The library whose arrays have the type `kind`."""
    if issubclass(kind, np.ndarray | np.generic):
        return None if issubclass(kind, str | bytes) else NUMPY
    if kind is DeviceArray:
        return DEVICE
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return torch_library()
    if issubclass(kind, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return cupy_library()
    return DLPACK if hasattr(kind, "__dlpack__") else None
