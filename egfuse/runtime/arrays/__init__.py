"""The arrays that callers pass and get back. No library but NumPy is imported before the caller has."""

import sys
from functools import cache, lru_cache

import numpy as np

from egfuse.runtime.arrays.device import DeviceArray, DeviceArrays
from egfuse.runtime.arrays.dlpack import DLPack
from egfuse.runtime.arrays.library import Library, NativeLibrary
from egfuse.runtime.arrays.numpy import NumPy
from egfuse.runtime.forks import holding_off_forks

NUMPY, DLPACK, DEVICE = NumPy(), DLPack(), DeviceArrays()


@cache
@holding_off_forks()
def torch_library() -> NativeLibrary:
    from egfuse.runtime.arrays.torch import Torch

    return Torch()


@cache
@holding_off_forks()
def cupy_library() -> NativeLibrary:
    from egfuse.runtime.arrays.cupy import CuPy

    return CuPy()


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
