"""PyTorch's products, and its elementwise functions that are not egfuse's own."""

import math
import operator
from typing import Any

from egfuse.graph.complex_numbers import polar
from egfuse.ir.dtypes import any_dtype
from egfuse.jit.arrays import TracedComplex, nonzero, sample
from egfuse.jit.table import shapes
from egfuse.jit.table.entries import Function, asked, cast, covers, f, fresh, recorder, require, result_dtype
from egfuse.jit.table.pytorch.common import same_dtype, spread, torch
from egfuse.jit.traced import Traced


def _rounded_once(name: str, formula: Function) -> Function:
    """PyTorch's `name`, which promotes all of its tensors first, and computes narrow floats in float32."""

    def rounded(*operands: Any, **factors: Any) -> Any:
        samples = {key: sample(factor, recorder().dialect) for key, factor in factors.items()}
        dtype = any_dtype(result_dtype(name, *operands, **samples))
        covers(not dtype.is_integer or all(type(each) is int for each in samples.values()), "a factor that is no int")
        wide = [f.astype(x, dtype.computed) if isinstance(x, Traced) and x._kind.is_array else x for x in operands]
        return f.astype(formula(*wide, **factors), dtype)

    return rounded


def _scaled(name: str) -> Function:
    """`add` or `sub`."""
    function = getattr(operator, name)
    scaled = _rounded_once(name, lambda x, other, *, alpha: function(x, other * alpha))

    def combine(x: Any, other: Any, *, alpha: Any = None) -> Any:
        return function(x, other) if alpha is None else scaled(x, other, alpha=alpha)

    return combine


def _lerp(x: Any, end: Any, weight: Any) -> Any:
    return f.where(abs(weight) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    is_negative = any(type(bound) is int and bound < 0 for bound in (min, max))
    covers(not is_negative or any_dtype(x.dtype).number_kind != "uint", "a negative bound, which wraps,")
    return f.clip(x, min, max)


def _div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    covers(rounding_mode in (None, "floor"), f"the rounding mode {rounding_mode}")
    return x // other if rounding_mode else x / other


def _nan_to_num(x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    covers(any_dtype(x.dtype).is_float, "such a tensor")
    largest = torch().finfo(x.dtype).max
    bounded = f.where(x == math.inf, f.full_like(x, largest if posinf is None else posinf), x)
    bounded = f.where(x == -math.inf, f.full_like(x, -largest if neginf is None else neginf), bounded)
    return f.where(x != x, f.full_like(x, 0 if nan is None else nan), bounded)


def _where(condition: Any, input: Any = None, other: Any = None) -> Any:
    return nonzero(condition != 0) if input is None and other is None else f.where(condition, input, other)


def where_method(x: Any, condition: Any, other: Any) -> Any:
    return f.where(condition, x, other)


def _complex(real: Any, imag: Any) -> Any:
    return fresh(TracedComplex(*shapes.broadcast_arrays(real, imag)))


def _of_ranks(function: Function, *ranks: int) -> Function:
    def product(a: Any, b: Any) -> Any:
        require((a.ndim, b.ndim) == ranks, f"{a} and {b} must have {ranks[0]} and {ranks[1]} axes")
        require(a.shape[:-2] == b.shape[:-2], f"{a} and {b} must have the same batch")
        return function(a, b)

    return product


def _einsum(equation: Any, *operands: Any) -> Any:
    """PyTorch sums an axis of integers in int64, unless another operand has it too."""
    operands = spread(operands)
    if isinstance(equation, str) and all(any_dtype(x.dtype).number_kind in ("bool", "int", "uint") for x in operands):
        samples = [
            recorder().dialect.ones(tuple(1 if n == 1 else 2 for n in x.shape), any_dtype(x.dtype)) for x in operands
        ]
        dtype = asked(torch().einsum, equation, *samples).dtype
        operands = tuple(cast(x, dtype) for x in operands)
    return f.einsum(equation, *operands)


NEW: dict[str, Function] = {
    "add": _scaled("add"),
    "addcdiv": _rounded_once("addcdiv", lambda x, a, b, *, value=1: x + value * a / b),
    "addcmul": _rounded_once("addcmul", lambda x, a, b, *, value=1: x + value * a * b),
    "bmm": _of_ranks(same_dtype(f.matmul), 3, 3),
    "clamp": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "clamp_min": lambda x, min: _clamp(x, min),
    "clip": _clamp,
    "complex": same_dtype(_complex),
    "div": _div,
    "dot": _of_ranks(same_dtype(f.matmul), 1, 1),
    "lerp": lambda x, end, weight: _rounded_once("lerp", _lerp)(x, end, weight),
    "masked_fill": lambda x, mask, value: f.where(mask, f.full_like(x, value), x),
    "matmul": same_dtype(f.matmul),
    "mm": _of_ranks(same_dtype(f.matmul), 2, 2),
    "mv": _of_ranks(same_dtype(f.matmul), 2, 1),
    "nan_to_num": _nan_to_num,
    "outer": _of_ranks(lambda a, b: a[:, None] * b, 1, 1),
    "polar": same_dtype(lambda abs, angle: _complex(*polar(abs, angle).parts)),
    "round": lambda x: f.round(x),  # PyTorch runs it with `decimals`
    "sign": lambda x: f.astype(f.astype(x > 0, torch().int8) - f.astype(x < 0, torch().int8), x.dtype),
    "sub": _scaled("sub"),
    "tensordot": same_dtype(lambda a, b, dims=2, out=None: f.tensordot(a, b, dims)),
    "where": _where,
}
OTHERS: dict[str, Function] = {
    "einsum": _einsum,
}
