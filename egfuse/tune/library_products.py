"""Runs an array library's matrix products on the tuner's raw memory, so that they can be timed beside egfuse's own."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Literal, TypeAlias

import numpy as np

from egfuse.extract.steps import Matrix, Product
from egfuse.ir.extents import value_of
from egfuse.runtime.arrays import NUMPY, cupy_library, torch_library
from egfuse.runtime.arrays.library import Array, Description, NativeLibrary
from egfuse.runtime.calls import describe
from egfuse.runtime.launchers import Launch
from egfuse.runtime.library_steps import multiplier
from egfuse.support.errors import Error

Module: TypeAlias = Literal["torch", "cupy", "numpy"]


def likeliest(is_gpu: bool) -> Module:
    """The library that a fusion is most likely to be called with. It is not imported, since that takes seconds."""
    modules: tuple[Module, ...] = ("torch", "cupy" if is_gpu else "numpy")
    return next((module for module in modules if find_spec(module)), "torch")


@cache
def load(module: Module, gpu: int | None) -> NativeLibrary:
    # To go on without it would make an entry that keeps the program from the library's product, however much faster.
    if not find_spec(module) or (
        module == "torch" and gpu is not None and not import_module(module).cuda.is_available()
    ):
        raise Error("timing the library's matrix product needs PyTorch or CuPy for this GPU, or else --without library")
    import_module(module)
    return torch_library() if module == "torch" else cupy_library() if module == "cupy" else NUMPY


def launch(product: Product, sizes: Mapping[str, int], module: Module, gpu: int | None) -> Launch:
    """It takes the addresses of the operands' buffers, and then that of the result's. It runs on the default stream."""
    library, matrices = load(module, gpu), (*product.operands, product.result)

    def array(matrix: Matrix, address: int) -> Array:
        view = matrix.view
        layout = describe(replace(view.buffer, shape=view.shape, strides=view.strides), sizes, gpu)
        return _array_at(module, address + value_of(view.offset, sizes) * layout.dtype.itemsize, layout)

    @lru_cache(maxsize=1)  # so that making the arrays is no part of the time
    def bound(*addresses: int) -> Callable[[], object]:
        *operands, out = map(array, matrices, addresses)
        return partial(multiplier(product, sizes, library, gpu, out), *operands, out=out)

    def run(_: object, *addresses: int) -> None:
        bound(*addresses)()

    return run


def _array_at(module: Module, address: int, layout: Description) -> Array:
    """An array that does not own its memory. No stride is negative."""
    library, size = import_module(module), max(layout.bytes, layout.dtype.itemsize)
    if layout.gpu is None:
        flat: object = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
    else:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        flat = SimpleNamespace(__cuda_array_interface__=interface)
    if module == "torch":
        tensor = library.as_tensor(flat, device="cpu" if layout.gpu is None else f"cuda:{layout.gpu}")
        return tensor.view(getattr(library, layout.dtype.name)).as_strided(layout.shape, layout.strides)
    return load(module, layout.gpu).viewer(layout, 0)(library.asarray(flat).view(layout.dtype.numpy))
