"""How each array library behaves, so that a traced function can mean what the plain function means.

No promotion table is copied here. An op is run on samples, arrays of one element, and the result shows its type:

>>> from egfuse import int64
>>> Kind(np.ndarray, NUMPY).sample(int64, ndim=2) / 60
array([0.01666667])
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from types import BuiltinFunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from egfuse.graph.functions.promotion import own_dtype
from egfuse.ir.dtypes import DTYPES, DType, complex128, complex_dtype, numpy_name
from egfuse.runtime.arrays.dlpack import outside_jax_traces
from egfuse.support.errors import Error, user_line


@dataclass(frozen=True)
class Dialect:
    """A library with the functions of the array API standard, in the module `xp`."""

    xp: Any = field(compare=False)
    array_type: type

    is_torch = False
    has_scalars = False  # one element, or a result with no axes, is an immutable scalar and not an array
    flip_is_view = True
    broadcast_is_read_only = False
    copy_is_view = False  # that of `copy.copy`
    rounds_numbers = True  # to the dtype of a 16-bit array, before arithmetic with it
    last_write_wins = False  # where an index array names one element twice
    wraps_floats = False  # that are too large for the integer type that they are cast to

    def dtype(self, dtype: DType) -> Any:
        """The library's own object. JAX's `float32` is a class, and its arrays have NumPy's dtypes."""
        own = getattr(self.xp, dtype.name, None)
        return dtype.numpy if own is None or isinstance(own, type) else own

    def ones(self, shape: tuple[int, ...], dtype: DType | None = None) -> Any:
        return self.xp.ones(shape, dtype=dtype and self.dtype(dtype))

    def from_numpy(self, array: NDArray[Any], device: Any) -> Any:
        with outside_jax_traces():
            return self.xp.asarray(array, device=device)


class _NumPy(Dialect):
    has_scalars = broadcast_is_read_only = last_write_wins = wraps_floats = True

    def from_numpy(self, array: NDArray[Any], device: Any) -> Any:
        return array


class _CuPy(Dialect):
    """It promotes as NumPy does, whose samples need no GPU."""

    def from_numpy(self, array: NDArray[Any], device: Any) -> Any:
        cupy: Any = sys.modules["cupy"]
        with device:
            copied = cupy.asarray(array.ravel("K"))
            return cupy.ndarray(array.shape, array.dtype, copied.data, array.strides)


class _Torch(Dialect):
    flip_is_view = rounds_numbers = False
    is_torch = copy_is_view = True

    def ones(self, shape: tuple[int, ...], dtype: DType | None = None) -> Any:
        return self.xp.ones(shape, dtype=dtype and self.dtype(dtype), device="cpu")

    def from_numpy(self, array: NDArray[Any], device: Any) -> Any:
        bits = self.xp.from_numpy(array.view(f"i{array.itemsize}"))  # it does not know the dtypes of ml_dtypes
        return bits.view(self.dtype(DTYPES[array.dtype.name])).to(device)


NUMPY = _NumPy(np, np.ndarray)


def dialect_of(array: Any) -> Dialect:
    """An array whose library has no functions to ask follows NumPy."""
    if isinstance(array, getattr(torch := sys.modules.get("torch"), "Tensor", ())):
        return _Torch(torch, sys.modules["torch"].Tensor)
    if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return _CuPy(np, type(array))
    xp = array.__array_namespace__() if hasattr(array, "__array_namespace__") else np
    return Dialect(xp, type(array)) if xp is not np and hasattr(xp, "ones") else NUMPY


def overrides_torch_functions(value: Any) -> bool:
    """Whether it is of a subclass of PyTorch's tensor that gives PyTorch's functions a meaning of its own."""
    tensor, kind = getattr(sys.modules.get("torch"), "Tensor", ()), type(value)
    if kind is tensor or not issubclass(kind, tensor):
        return False
    owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    # `Parameter` and others switch the protocol off, by setting it to a built-in function.
    return owner is not tensor and not isinstance(vars(owner)["__torch_function__"], BuiltinFunctionType)


def device_of(array: Any) -> Any:
    return getattr(array, "device", None)


def is_complex_array(array: Any) -> bool:
    return "complex" in str(getattr(array, "dtype", "")) and not isinstance(array, np.generic)


def as_pairs(array: Any) -> Any:
    """A complex array as a view of reals, with the two parts along a new last axis. Any other value stays as it is."""
    if not is_complex_array(array):
        return array
    if (dialect := dialect_of(array)).is_torch:
        if array.is_conj():
            raise Error(f"a tensor is a conjugate view, at {user_line()}: pass its .resolve_conj()")
        return dialect.xp.view_as_real(array)
    return array[..., None].view(array.real.dtype)


def as_complex(pairs: Any) -> Any:
    """The inverse of `as_pairs`."""
    if (dialect := dialect_of(pairs)).is_torch:
        return dialect.xp.view_as_complex(pairs if pairs.numel() else pairs.new_empty(pairs.shape))  # it checks strides
    return pairs.view(f"c{2 * pairs.dtype.itemsize}")[..., 0]


@dataclass(frozen=True)
class Kind:
    """The class of a value of the plain function: an array, a NumPy scalar or a Python number."""

    type: type
    dialect: Dialect = NUMPY
    weak_type: bool = False  # a JAX array that was made from Python numbers, and promotes like them

    @staticmethod
    def of(value: Any) -> Kind:
        return Kind(type(value), dialect_of(value), getattr(value, "weak_type", False))

    @staticmethod
    def of_number(dtype: DType) -> Kind:
        return Kind(float if dtype.is_float else int if dtype.is_integer else bool)

    @property
    def is_array(self) -> bool:
        return not issubclass(self.type, int | float | complex | np.generic)

    @property
    def is_python(self) -> bool:
        return not self.is_array and not issubclass(self.type, np.generic)

    def sample(self, dtype: DType, ndim: int) -> Any:
        """A new 1 of this kind. Libraries tell arrays with axes from those with none, and no more."""
        shape, one = (1,) * min(ndim, 1), Kind.of_number(dtype).type(1)
        if not self.is_array:
            return one if self.is_python else dtype.numpy.type(1)
        return self.dialect.xp.full(shape, one) if self.weak_type else self.dialect.ones(shape, dtype)


def dtype_of(sample: Any) -> DType:
    if type(sample) in (bool, int, float):
        return own_dtype(sample)
    own = complex128 if type(sample) is complex else getattr(sample, "dtype", type(sample).__name__)
    if (name := numpy_name(own) if isinstance(own, np.dtype) else str(own).rpartition(".")[2]) not in DTYPES:
        if dtype := complex_dtype(name):
            return dtype
        raise Error(f"the plain function computes in {name} at {user_line()}, and egfuse lacks that dtype")
    return DTYPES[name]


def refusal(kind: type[Exception]) -> type[Error]:
    """An error of egfuse that is also of the class that the library raises."""
    public = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    members = {"__reduce__": lambda self: (Error, self.args), "__module__": "egfuse"}
    return type(public.__name__, (Error, public), members)
