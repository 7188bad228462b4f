"""CuPy arrays. This module is imported only once the caller has imported cupy."""

import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from egfuse.ir.dtypes import DType
from egfuse.runtime.arrays.library import Array, Description, NativeLibrary, dtype_named, with_bias
from egfuse.runtime.driver import STREAM
from egfuse.support.errors import Error

cupy: Any = sys.modules["cupy"]


class CuPy(NativeLibrary):
    name = "CuPy"
    blas = ("float32", "float64")
    signature = attrgetter("dtype", "shape", "strides", "data.device_id")
    address = attrgetter("data.ptr")

    def adopt(self, array: Array) -> Array:
        if any(offset % array.itemsize for offset in (array.data.ptr, *array.strides)):
            raise Error(f"its address or its strides {array.strides} are no multiple of its item size")
        return array

    def describe(self, array: Array) -> Description:
        dtype = dtype_named(array.dtype.name)
        strides = tuple(stride // dtype.itemsize for stride in array.strides)
        return Description(dtype, array.shape, strides, array.data.device_id)

    def allocator(self, wanted: Description, like: Array) -> Callable[[], Array]:
        shape, dtype, strides = wanted.shape, wanted.dtype.numpy, wanted.byte_strides
        size = wanted.bytes
        if wanted.is_row_major:
            return partial(cupy.ndarray, shape, dtype)
        return lambda: cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)

    def scratch_allocator(self, wanted: Description, like: Array) -> Callable[[], Array]:
        """CuPy's pool knows nothing of CUDA graphs, and would hand out again the scratch that a captured call goes on
        writing. During a capture the memory therefore comes from the driver, which makes it part of the graph."""
        from_pool, current = self.allocator(wanted, like), cupy.cuda.get_current_stream
        shape, dtype, strides, size = wanted.shape, wanted.dtype.numpy, wanted.byte_strides, wanted.bytes

        def allocate() -> Array:
            if (stream := current()).ptr > STREAM and stream.is_capturing():
                return cupy.ndarray(shape, dtype, cupy.cuda.malloc_async(size), strides)
            return from_pool()

        return allocate

    def viewer(self, wanted: Description, offset: int) -> Callable[[Array], Array]:
        shape, dtype, strides = wanted.shape, wanted.dtype.numpy, wanted.byte_strides
        return lambda array: cupy.ndarray(shape, dtype, array.data + offset * dtype.itemsize, strides)

    def multiplier(self, left: Description, result: DType, has_bias: bool) -> Callable[..., Any]:
        return partial(with_bias, cupy.matmul) if has_bias else partial(cupy.matmul)

    def stream(self, gpu: int) -> Callable[[], int]:
        current = cupy.cuda.get_current_stream
        return lambda: current().ptr


CUPY = CuPy()
