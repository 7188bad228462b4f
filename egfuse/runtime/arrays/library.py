"""What the runtime needs from an array library."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from egfuse.ir.dtypes import DTYPES, DType
from egfuse.ir.graph import is_same_layout
from egfuse.runtime.driver import default_stream
from egfuse.support.errors import Error, user_line

Array: TypeAlias = Any
Ints: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Description:
    dtype: DType
    shape: Ints
    strides: Ints  # in elements
    gpu: int | None  # the ordinal of its CUDA device

    @property
    def span(self) -> int:
        """The elements from the lowest address to the highest."""
        reach = sum((extent - 1) * abs(stride) for extent, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else reach + 1

    @property
    def bytes(self) -> int:
        return self.span * self.dtype.itemsize

    @property
    def lead_bytes(self) -> int:
        """From the lowest address to element (0, ..., 0), for strides that are negative."""
        steps = zip(self.shape, self.byte_strides, strict=True)
        return sum((extent - 1) * -stride for extent, stride in steps if stride < 0 and extent)

    @property
    def byte_range(self) -> tuple[int, int]:
        """The first byte and the end, from the address of element (0, ..., 0)."""
        return -self.lead_bytes, self.bytes - self.lead_bytes

    @property
    def is_row_major(self) -> bool:
        step = 1
        for extent, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if extent != 1 and stride != step:
                return 0 in self.shape
            step *= extent
        return True

    def is_laid_out_as(self, other: "Description") -> bool:
        return self.shape == other.shape and is_same_layout(self.shape, self.strides, other.strides)

    @property
    def byte_strides(self) -> Ints:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)


@dataclass(frozen=True)
class OpenMp:
    """A library's OpenMP threads. Kernels use them, since they spin after each op and would starve other threads."""

    fork: int  # the address of `GOMP_parallel`
    size: Callable[[], int]


class Library(ABC):
    """`signature`, `address`, and the functions that the other methods return run at every call, and must be quick."""

    name: str
    blas: tuple[str, ...] = ()  # the dtypes whose matrices it multiplies with BLAS
    signature: Callable[[Array], Hashable]  # among arrays of one type, equal only if dtype, layout and device are
    address: Callable[[Array], int]  # of element (0, ..., 0)

    def adopt(self, array: Array) -> Array:
        """The object that the other methods take: `array` itself, or a copy or wrapper that a kernel can read."""
        return array

    @abstractmethod
    def describe(self, array: Array) -> Description: ...

    @abstractmethod
    def allocator(self, wanted: Description, like: Array) -> Callable[[], Array]:
        """Makes arrays that are 16-byte aligned or better. On a GPU it runs in that GPU's context."""

    def scratch_allocator(self, wanted: Description, like: Array) -> Callable[[], Array]:
        """`allocator`, for arrays that are let go of before the call returns."""
        return self.allocator(wanted, like)

    def matcher(self, arrays: Sequence[Array]) -> Callable[..., bool] | None:
        """One quick test of a call's arrays. It passes only if each has the type and the signature of one of these,
        in order, and may fail even then."""
        return None

    def openmp(self) -> OpenMp | None:
        return None


class NativeLibrary(Library):
    """A library whose views, allocator and streams egfuse uses directly, without DLPack."""

    @abstractmethod
    def viewer(self, wanted: Description, offset: int) -> Callable[[Array], Array]:
        """Makes views that start `offset` elements after an array's element (0, ..., 0)."""

    def alias(self, array: Array) -> Array:
        """A new object for the same memory. Only a front end that donates arguments needs this and `taker`."""
        raise NotImplementedError

    def taker(self, wanted: Description) -> Callable[[Array], Array]:
        """Gives a dense array's bytes the layout `wanted`. They are copied if any other object holds their memory."""
        raise NotImplementedError

    def multiplier(self, left: Description, result: DType, has_bias: bool) -> Callable[..., Any]:
        """For a dtype in `blas`: a function of a bias if there is one, two matrices or batches of them, and `out=`."""
        raise NotImplementedError

    def will_write(self, array: Array) -> bool:
        """Whether `array` may be changed. If so, the library is told that it is about to be."""
        return True

    def stream(self, gpu: int) -> Callable[[], int]:
        """Gives the caller's current stream. It runs in the GPU's context."""
        return default_stream


def with_bias(matmul: Callable[..., Any], bias: Array, left: Array, right: Array, out: Array) -> None:
    """`addmm`, for dtypes in which a product is not rounded again when it is stored."""
    matmul(left, right, out=out)
    out += bias


def allocation_failure(wanted: Description, error: Exception) -> Error:
    """An `Error` that is also of the library's class, so that handlers of its out-of-memory error catch it."""
    kind = next(kind for kind in type(error).__mro__ if "._" not in kind.__module__)  # NumPy's own is private
    failure = _error_that_is(kind)(
        f"cannot allocate {wanted.bytes:,} bytes on {device_name(wanted.gpu)} for {wanted.dtype}{list(wanted.shape)}, "
        f"in the call at {user_line()}: {error}"
    )
    vars(failure).update(vars(error))
    return failure


@cache
def _error_that_is(kind: type) -> type[Error]:
    if issubclass(Error, kind) or issubclass(kind, Error):
        return Error
    # The library's own methods may take other arguments, and print fields in place of the message.
    methods = {name: getattr(Exception, name) for name in ("__init__", "__str__", "__repr__")}
    methods |= {"__reduce__": lambda self: (Error, self.args), "__module__": "egfuse"}
    return type(kind.__name__, (Error, kind), methods)


def row_major(shape: Ints) -> Ints:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def dtype_named(name: str) -> DType:
    if name not in DTYPES:
        raise Error(f"its dtype {name} is not one of {', '.join(DTYPES)}")
    return DTYPES[name]


def device_name(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"
