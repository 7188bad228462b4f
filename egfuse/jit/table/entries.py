"""The table of NumPy's functions, and what its entries share.

An entry has NumPy's name and parameters. One that is annotated `Array` or `Arrays` gets traced arrays, whatever the
caller gave. An entry never sees `out`, which is written here.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from egfuse.graph import functions
from egfuse.graph.complex_numbers import NoFormula
from egfuse.graph.tensor import Tensor
from egfuse.ir.index import row_major
from egfuse.ir.terms import Term
from egfuse.jit import layouts, promotion
from egfuse.jit.arguments import is_array
from egfuse.jit.arrays import TracedArray, each_part, real_part, sample
from egfuse.jit.dialects import Kind, refusal
from egfuse.jit.eager import TRACING
from egfuse.jit.recorder import Recorder
from egfuse.jit.traced import Traced
from egfuse.support.errors import Error, user_line

Array: TypeAlias = Any
Arrays: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]

f: Any = functions  # egfuse's own functions, which give traced arrays here
ENTRIES: dict[str, Function] = {}  # by the name under `numpy`, such as "linalg.norm"
NEW: set[str] = set()  # those that give new arrays and change nothing, so that the library can stand in for them
_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default  # wrappers of NumPy's functions hand it on

_signature = functools.cache(inspect.signature)


def entry(*names: str, is_new: bool = True) -> Callable[[Function], Function]:
    """Lists a function under `names`, or its own without a trailing underscore.

    The result of one that `is_new` gets memory of its own, whatever views the composition took.
    """

    def register(function: Function) -> Function:
        name = names[0] if names else function.__name__.rstrip("_")

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            signature = _signature(function)
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise NoFormula(f"NumPy's {name} cannot be traced in this form, at {user_line()}: {error}") from None
            out = bound.arguments.get("out")
            for key, value in list(bound.arguments.items()):
                if value is _NOT_GIVEN:
                    del bound.arguments[key]
                elif (annotation := signature.parameters[key].annotation) == "Arrays":
                    bound.arguments[key] = tuple(map(asarray, value))
                elif annotation == "Array" and value is not None:
                    bound.arguments[key] = asarray(value)
            result = function(*bound.args, **bound.kwargs)
            return into(out, result) if out is not None else fresh(result) if is_new else result

        ENTRIES.update(dict.fromkeys(names or [name], wrapper))
        NEW.update((names or [name]) if is_new else ())
        return wrapper

    return register


def recorder() -> Recorder:
    if (current := TRACING.get()) is None:
        raise Error(f"a traced array is used outside its trace, or in another thread, at {user_line()}")
    return current


def create(name: str, *args: Any, **kwargs: Any) -> Any:
    """egfuse's function `name`, as a traced array even if no argument is one."""
    return recorder().call(name, args, kwargs)


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(item)
    else:
        yield value


def has_traced(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in leaves_of(value))


def asarray(value: Any) -> Any:
    """A traced array for an array, a number, or nested lists of them."""
    if isinstance(value, list | tuple) and has_traced(value):
        return f.stack([asarray(item) for item in value])
    if not isinstance(value, Tensor) and not is_array(value):
        return fresh(recorder().adopt(recorder().dialect.xp.asarray(value)))
    if (value := recorder().adopt(value))._kind.is_array:
        return value
    dialect = recorder().dialect
    return each_part(value, lambda x: TracedArray(x._recorder, x.term, Kind(dialect.array_type, dialect), ()))


def operand(value: Any) -> Any:
    """`asarray`, but a number stays one, and so takes the dtype of the array that it meets."""
    return asarray(value) if isinstance(value, list | tuple | range) or is_array(value) else value


def fresh(value: Any) -> Any:
    """The same values in new arrays, of which NumPy does not promise the layout."""
    if isinstance(value, list | tuple):
        return type(value)(map(fresh, value))

    def copied(x: TracedArray) -> TracedArray:
        shape = x._read().shape
        return x._copied(row_major(shape) if sum(extent != 1 for extent in shape) < 2 else None)

    return each_part(value, copied) if isinstance(value, Traced) else value


def row_major_copy(x: Any) -> Any:
    return each_part(x, lambda part: part._copied(row_major(part._read().shape)))


def contiguous(x: Any) -> Any:
    """`x` if its elements are dense and row-major, and else a copy."""
    if (strides := real_part(x)._strides) is None:
        return each_part(x, lambda part: part._perhaps_viewed(part.term))
    step = 1 if real_part(x) is x or real_part(x)._storage is not x.imag._storage else 2
    is_dense = layouts.reshape_strides(x.shape, strides, (x.size,)) == (step,) or x.size in (0, 1)
    return x if is_dense else row_major_copy(x)


def viewed(x: Any, change: Callable[[Term], Term], is_read_only: bool = False) -> Any:
    """The view of `x` that `change` makes of a term."""

    def window(part: TracedArray) -> TracedArray:
        result = part._windowed(change(part.term))
        result._is_read_only |= is_read_only
        return result

    return each_part(x, window)


def cast(x: Any, dtype: Any) -> Any:
    """`x` itself if it has that dtype, or if there is none."""
    if dtype is None or x.dtype == dtype:
        return x
    return promotion.converted(x, np.dtype(dtype) if isinstance(dtype, str) else dtype, recorder().dialect)


def result_dtype(name: str, *operands: Any, **kwargs: Any) -> Any:
    """The dtype that the library's function `name` gives for arrays like these."""
    dialect = recorder().dialect
    return asked(getattr(dialect.xp, name), *(sample(x, dialect) for x in operands), **kwargs).dtype


def asked(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Runs a function of the library on samples. If it refuses them, the plain function would raise too."""
    try:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(type(error))(f"{getattr(function, '__name__', 'a call')} at {user_line()}: {error}") from None


def require(holds: Any, otherwise: str) -> None:
    """Raises unless `holds`, for input that the library refuses too."""
    if not holds:
        raise refusal(ValueError)(f"{otherwise}, at {user_line()}")


def covers(holds: Any, what: str) -> None:
    """Gives up unless `holds`, for input that only the library takes. It then runs the call, if that is in `NEW`."""
    if not holds:
        raise NoFormula(f"{what} cannot be traced, at {user_line()}")


def require_traced(out: Any) -> None:
    if not isinstance(out, Traced) or not out._kind.is_array:
        raise Error(
            f"a traced value is written into a plain {type(out).__name__}, at {user_line()}: write `a = a + x` for "
            "`a += x`, or make the array with np.zeros_like(x, shape=...) or np.zeros(..., like=x)"
        )


def into(out: Any, result: Any) -> Any:
    """Writes `result` into the array that was given as `out=`."""
    require_traced(out)
    if (out.dtype, out.shape) != (result.dtype, result.shape):
        raise Error(f"out must be {result}, and is {out}, at {user_line()}: assign the result to out[...]")
    out._replace(result)
    return out
