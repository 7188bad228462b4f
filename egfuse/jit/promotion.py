"""Calls egfuse's functions with the dtypes that the arrays' own library would choose.

The library is asked for the result's dtype, and the operands are cast to it, so the fusion holds plain casts and ops.
With NumPy, `int64[8] / 60` is built as `astype(x, float64) / 60`. Where the library has no answer, as for
PyTorch's 8-bit floats, the rules of a hand-built fusion apply.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from egfuse.graph import complex_numbers, functions
from egfuse.graph.functions.calls import as_operand, fits
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import cast
from egfuse.ir.dtypes import PARTS, DType, any_dtype, bool_, int8, int32, int64, uint8, uint32
from egfuse.ir.ops import FLOAT, OPS
from egfuse.jit.dialects import Dialect, dtype_of
from egfuse.support.errors import Error

PROMOTING = {*OPS, "clip", "erfinv", "erfcinv"}
CREATING = {"arange", "full", "zeros", "ones"}
PRODUCTS = {"matmul", "einsum", "tensordot", "vecdot"}
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "floor_divide", "pow"}
_ACCUMULATING = {"sum", "prod", "cumulative_sum", "cumulative_prod"}


def ask(function: Callable[..., Any], *samples: Any) -> Any:
    """The library's result, or None if it refuses."""
    try:
        with np.errstate(all="ignore"):
            return function(*samples)
    except (ArithmeticError, AttributeError, Error, LookupError, RuntimeError, TypeError, ValueError):
        return None


def _common(*samples: Any) -> Any:
    return reduce(operator.mul, samples)


def common_complex(samples: Sequence[Any]) -> DType | None:
    """The dtype that these promote to, if that is complex."""
    common = ask(_common, *(sample for sample in samples if sample is not None))
    return dtype if common is not None and (dtype := dtype_of(common)) in PARTS else None


def _namesake(name: str, dialect: Dialect) -> Callable[..., Any]:
    """A function of the library that promotes as egfuse's `name` should."""
    op = OPS.get(name)
    if name == "where":
        return dialect.xp.where  # type: ignore[no-any-return]
    if name == "clip":
        return np.clip if dialect.xp is np else lambda *samples: _common(*(x for x in samples if x is not None))
    if op and op.keeps_integers:
        return _common
    if dialect.xp is np and name != "reciprocal" and isinstance(ufunc := getattr(np, name, None), np.ufunc):
        return ufunc  # NumPy's `reciprocal` would give integers
    return _common if op and op.kinds != FLOAT else lambda *samples: _common(*samples) / _common(*samples)


def _takes_root(power: Callable[..., Any], sample: Any, exponent: Any) -> bool:
    """Whether the library computes this power as a square root, which unlike C's `pow` is NaN at -inf."""

    def gives_nan() -> bool:
        found = power((sample * 0 + 1) * -np.inf, exponent)
        return bool((found != found).any())

    return bool(ask(gives_nan))


def _with_roots(result: Tensor, operands: Sequence[Any], sample: Any, kind: type, power: Callable[..., Any]) -> Tensor:
    """`result`, a power, or a root where the library takes one. The exponent is a `kind`, and may be traced."""
    base, exponent = operands
    if not isinstance(base, Tensor) or not issubclass(kind, float | np.floating):
        return result
    for value, root in (0.5, functions.sqrt), (-0.5, functions.rsqrt):
        is_traced = isinstance(exponent, Tensor)
        if (is_traced or exponent == value) and _takes_root(power, sample, kind(value)):
            taken = root(_cast(base, result.dtype))
            result = functions.where(exponent == value, taken, result) if is_traced else taken
    return result


def elementwise(
    name: str, operands: Sequence[Any], samples: Sequence[Any], dialect: Dialect, function: Callable[..., Any] | None
) -> tuple[Tensor, Any]:
    """The result and its sample. `function` is the operator or the ufunc that the user called, if any."""
    build, op = getattr(functions, name), OPS.get(name)
    answer = ask(function or _namesake(name, dialect), *samples)
    is_predicate = op is not None and op.predicate
    if answer is None or (common := ask(_common, *samples) if is_predicate else answer) is None:
        return build(*operands), answer
    dtype = computed = dtype_of(common)
    if is_predicate and dtype.is_float and len(samples) == 2 and all(dtype_of(x).is_integer for x in samples):
        return build(*operands), answer  # uint64 and a signed type are compared exactly
    if name == "abs" and dtype is bool_:
        return functions.astype(operands[0], dtype), answer
    has_number = any(not isinstance(x, Tensor) or (x.dtype is not dtype and not x.ndim) for x in operands)
    if has_number and name in _ARITHMETIC and not dialect.rounds_numbers:
        computed = dtype.computed
    condition, values = (operands[:1], operands[1:]) if name == "where" else ((), operands)
    if not any(isinstance(value, Tensor) and not value.weak for value in values):
        values = [functions.full((), values[0], dtype=computed), *values[1:]]
    promoted = (x if name == "clip" and type(x) is int else _promoted(x, computed, is_predicate) for x in values)
    result = build(*condition, *promoted)
    if name == "pow" and dtype.is_float:
        return _with_roots(_cast(result, dtype), operands, answer, type(samples[1]), function or operator.pow), answer
    return result if is_predicate else _cast(result, dtype), answer


def converted(x: Any, dtype: Any, dialect: Dialect) -> Any:
    """The library's cast. NumPy takes a float to a narrow integer by way of a wide one, so 300.0 is 44 in uint8.

    PyTorch does so for the unsigned ones.
    """
    target = any_dtype(dtype)
    if dialect.wraps_floats and any_dtype(x.dtype).is_float and target.is_integer:
        x = functions.astype(x, int32 if target.itemsize < 4 else int64 if target is uint32 else target)
    elif dialect.is_torch and any_dtype(x.dtype).is_float and target.number_kind == "uint" and target.itemsize < 8:
        x = functions.astype(x, int64)
    return functions.astype(x, dtype)


def _cast(x: Tensor, dtype: DType) -> Tensor:
    return Tensor(cast(x.term, dtype), x.fusion, conditions=x.conditions)


def _promoted(value: Any, dtype: DType, is_compared: bool) -> Any:
    if isinstance(value, Tensor):
        return value if is_compared and value.weak and dtype.is_integer else _cast(value, dtype)
    number = None if value is None else as_operand(value)
    if isinstance(number, int) and dtype.is_integer and not fits(number, dtype):  # the library took it, and wraps it
        return dtype.from_bits(number % 2 ** (8 * dtype.itemsize))
    return number


def other(name: str, args: Sequence[Any], kwargs: dict[str, Any], samples: Sequence[Any], dialect: Dialect) -> Tensor:
    """A function that is not elementwise. `samples` are those of its array, its arrays, or its numbers."""
    if complex_numbers.is_involved(name, args, kwargs):
        is_number = name == "full" and not hasattr(samples[0] if samples else None, "dtype")
        samples = [ask(partial(_result, name, dialect), *samples)] if is_number else samples
        return complex_numbers.call(name, args, kwargs, common_complex(samples))
    build: Callable[..., Tensor] = getattr(functions, name)
    if kwargs.get("dtype") is not None or (answer := ask(partial(_result, name, dialect), *samples)) is None:
        return build(*args, **kwargs)
    dtype = dtype_of(answer)
    if name in _ACCUMULATING or name in CREATING:
        return build(*args, **kwargs | {"dtype": dtype})
    if name in ("argmax", "argmin"):
        return functions.astype(build(*args, **kwargs), dtype)
    if name in PRODUCTS:
        return build(*(_cast(x, dtype) if isinstance(x, Tensor) else x for x in args), **kwargs)
    if name in ("concat", "stack"):
        return build([functions.astype(x, dtype) for x in args[0]], *args[1:], **kwargs)
    return build(functions.astype(args[0], dtype), *args[1:], **kwargs)


def _result(name: str, dialect: Dialect, *samples: Any) -> Any:
    xp = dialect.xp
    match name:
        case "zeros" | "ones":
            return dialect.ones(())
        case "arange":
            return dialect.ones(()) if any(dtype_of(end).is_float for end in samples) else xp.arange(1)
        case "full":
            return samples[0] if hasattr(samples[0], "dtype") else xp.full((), samples[0])
        case "concat" | "stack":
            return xp.concat([dialect.ones((1,), dtype) for dtype in dict.fromkeys(map(dtype_of, samples))])
        case "matmul" if xp is np:
            return np.matmul(*samples)  # it has no loop for bfloat16, and gives float32
        case "matmul" | "einsum" | "tensordot" | "vecdot":
            return _common(*samples)
        case "mean" | "var" | "std" | "median":
            return xp.mean(samples[0])
        case "argmax" | "argmin":
            return xp.argmax(dialect.ones((1,)))
    if name not in _ACCUMULATING:
        return None
    return xp.sum(dialect.ones((1,), int8) if dtype_of(samples[0]) is uint8 else samples[0])
