"""PyTorch tensors. This module is imported only once the caller has imported torch."""

import ctypes
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from egfuse.ir.dtypes import DType, bfloat16
from egfuse.runtime.arrays.library import Array, Description, NativeLibrary, OpenMp, dtype_named
from egfuse.runtime.arrays.pages import with_huge_pages
from egfuse.support.errors import Error

torch: Any = sys.modules["torch"]
_is_grad_enabled = torch.is_grad_enabled


def _signature(x: Array) -> Hashable:
    return x.dtype, x.shape, x.stride(), x.device, x.is_neg(), x.requires_grad and _is_grad_enabled()


def _holders(x: Array) -> tuple[int, int]:
    """Counts that grow with the tensors on the storage of `x`, and with Python's references to that storage."""
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def _has_narrow_blas(dtype: DType) -> bool:
    """Whether oneDNN multiplies `dtype` on this CPU. PyTorch's own loops take 50 times as long as float32 does."""
    name = "bf16" if dtype is bfloat16 else "fp16"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


def _in_float32(multiply: Callable[..., Array], *operands: Array, out: Array) -> None:
    wide = out if out.dtype is torch.float32 else torch.empty_like(out, dtype=torch.float32)
    out.copy_(multiply(*(operand.float() for operand in operands), out=wide))


class Torch(NativeLibrary):
    name = "PyTorch"
    blas = ("bfloat16", "float16", "float32", "float64")
    signature = staticmethod(_signature)
    address = staticmethod(torch.Tensor.data_ptr)

    def adopt(self, array: Array) -> Array:
        if not (array.is_cpu or (array.is_cuda and torch.version.cuda)):
            raise Error(f"it is on {array.device}, which is neither the CPU nor a CUDA device")
        if array.layout is not torch.strided or array.is_nested:
            raise Error("it is sparse or nested, and only strided tensors are supported")
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or not torch._C._has_storage(array):
            raise Error(f"it is a {type(array).__name__} that stands for values which it does not hold")
        if array.requires_grad and _is_grad_enabled():
            raise Error(
                "it requires grad, and a direct call records no gradient: use torch.no_grad(), .detach(), "
                'or PyTorch\'s own functions under torch.compile(backend="egfuse")'
            )
        if array.is_neg():
            return array.resolve_neg()
        return array.clone() if array.data_ptr() % array.itemsize else array

    def describe(self, array: Array) -> Description:
        dtype = dtype_named(str(array.dtype).removeprefix("torch."))
        return Description(dtype, tuple(array.shape), array.stride(), array.get_device() if array.is_cuda else None)

    def matcher(self, arrays: Sequence[Array]) -> Callable[..., bool]:
        """Dynamo's guard, which compares types, dispatch keys, dtypes, devices, `requires_grad`, sizes and strides."""
        guards = torch._C._dynamo.guards.TensorGuards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check: Callable[..., bool] = guards.check
        if not any(array.requires_grad for array in arrays):
            return check
        return lambda *others: not _is_grad_enabled() and check(*others)  # `adopt` takes them only while grad is off

    def allocator(self, wanted: Description, like: Array) -> Callable[[], Array]:
        # Inductor's allocators skip the dispatcher, but the one for CUDA takes no device.
        direct, dtype = torch._C._dynamo.guards, getattr(torch, wanted.dtype.name)
        if wanted.gpu is None:
            allocate = partial(direct._empty_strided_cpu, wanted.shape, wanted.strides, dtype)
            return with_huge_pages(allocate, self.address, wanted.bytes)
        if torch.cuda.device_count() == 1:
            return partial(direct._empty_strided_cuda, wanted.shape, wanted.strides, dtype)
        return partial(torch.empty_strided, wanted.shape, wanted.strides, dtype=dtype, device=like.device)

    def viewer(self, wanted: Description, offset: int) -> Callable[[Array], Array]:
        shape, strides = wanted.shape, wanted.strides
        return lambda x: (x.detach() if x.requires_grad else x).as_strided(shape, strides, x.storage_offset() + offset)

    def alias(self, array: Array) -> Array:
        return array.detach()

    def taker(self, wanted: Description) -> Callable[[Array], Array]:
        alone = _holders(torch.empty(1, device="cpu"))

        def take(x: Array) -> Array:
            is_free = _holders(x) == alone and x.untyped_storage().resizable() and (x.is_cuda or not x.is_shared())
            return torch._C._dynamo.guards._reinterpret_tensor(x if is_free else x.clone(), shape, strides, 0)

        shape, strides = wanted.shape, wanted.strides
        return take

    def multiplier(self, left: Description, result: DType, has_bias: bool) -> Callable[..., Any]:
        """Autocast leaves alone an op that is given `out=`, and no array here requires grad while that is recorded."""
        plain, biased = (torch.mm, torch.addmm) if len(left.shape) == 2 else (torch.bmm, torch.baddbmm)
        multiply: Callable[..., Any] = biased if has_bias else plain
        if left.gpu is not None or not left.dtype.is_narrow:
            return multiply if result is left.dtype else partial(multiply, out_dtype=torch.float32)
        return multiply if result is left.dtype and _has_narrow_blas(result) else partial(_in_float32, multiply)

    def will_write(self, array: Array) -> bool:
        torch.autograd.graph.increment_version(array)
        return True

    def openmp(self) -> OpenMp | None:
        # The search covers the libraries that the module needs, so it finds the very runtime that PyTorch uses.
        fork = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
        return None if fork is None else OpenMp(ctypes.c_size_t.from_buffer(fork).value, torch.get_num_threads)

    def stream(self, gpu: int) -> Callable[[], int]:
        return partial(torch._C._cuda_getCurrentRawStream, gpu)


TORCH = Torch()
