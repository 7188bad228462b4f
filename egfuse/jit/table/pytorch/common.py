"""What the compositions of PyTorch's functions share."""

import sys
from typing import Any

from egfuse.ir.dtypes import any_dtype
from egfuse.jit.arrays import unwrapped
from egfuse.jit.table.entries import Function, f, recorder, require


def torch() -> Any:
    return sys.modules["torch"]


def spread(arguments: tuple[Any, ...]) -> Any:
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments


def listed_axes(dim: Any) -> Any:
    """PyTorch takes an empty list of axes for all of them."""
    return None if isinstance(dim, list | tuple) and not dim else dim


def widened(x: Any) -> Any:
    """`x` in the dtype that it is computed in, which is float32 for narrower floats."""
    return f.astype(x, any_dtype(x.dtype).computed)


def same_dtype(function: Function) -> Function:
    def product(*args: Any, **keywords: Any) -> Any:
        require(len({x.dtype for x in args if hasattr(x, "dtype")}) == 1, "the operands must have one dtype")
        return function(*args, **keywords)

    return product


def overwrite(x: Any, value: Any) -> Any:
    x._replace(value)
    return x


def require_nonnegative(index: Any) -> Any:
    recorder().check(unwrapped(index < 0), "an index is negative")
    return index
