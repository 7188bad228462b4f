"""Tensors that are made from numbers alone."""

import math
from typing import Any

from egfuse.graph.functions.calls import Call, Operand, as_operand, public, term_of
from egfuse.graph.functions.promotion import conform, default_dtype
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import cast, pointwise
from egfuse.ir.dtypes import DType, as_dtype, float32, float64, int64
from egfuse.ir.extents import as_indices
from egfuse.ir.index import Expr, Index, ceil_divide, maximum
from egfuse.ir.terms import Iota, Shape, Term, coordinates
from egfuse.support.errors import Error


@public
def arange(
    call: Call,
    start: float | Expr | str,
    /,
    stop: float | Expr | str | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
) -> Term:
    """`start`, `start + step`, ... short of `stop`. Integers give int64, and floats float32."""
    given = (0, start, step) if stop is None else (start, stop, step)
    ends = [end if isinstance(end, str) else as_operand(end) for end in given]
    if isinstance(ends[2], Expr | str | Tensor) or ends[2] == 0:
        raise Error(f"the step must be a constant other than 0, not {step}")
    if any(isinstance(end, float) for end in ends):
        return cast(_float_range(call, *ends), float32 if dtype is None else as_dtype(dtype))
    first, last, stride = as_indices(ends, "an end of a range")
    assert isinstance(stride, int)
    length: Index = maximum(0, ceil_divide(last - first if stride > 0 else first - last, abs(stride)))
    values = Term(Iota((length,), first + stride * coordinates(1)[0]))
    return cast(values, int64 if dtype is None else as_dtype(dtype))


def _float_range(call: Call, *ends: Operand | str) -> Term:
    numbers = [end for end in ends if isinstance(end, int | float) and math.isfinite(end)]
    if len(numbers) < 3 or not math.isfinite((numbers[1] - numbers[0]) / numbers[2]):
        raise Error("a range with a float in it needs finite, constant ends")
    start, stop, step = numbers
    shape = call.shape(max(0, math.ceil((stop - start) / step)))
    steps = cast(Term(Iota(shape, coordinates(1)[0])), float64)
    distance = pointwise("multiply", steps, call.constant(step, shape, float64))
    return pointwise("add", distance, call.constant(start, shape, float64))


def _filled(call: Call, shape: Shape, fill_value: Any, dtype: Any, default: DType | None) -> Term:
    value = as_operand(fill_value)
    if isinstance(value, Tensor) and value.shape:
        raise Error("the fill value must have no axes: use broadcast_to")
    return conform(call, value, shape, as_dtype(dtype) if dtype is not None else default or default_dtype(value))


@public
def full(call: Call, shape: Any, fill_value: Operand, *, dtype: Any = None) -> Term:
    """`fill_value` at every element. A number gives bool, int64 or float32."""
    return _filled(call, call.shape(shape), fill_value, dtype, None)


@public
def zeros(call: Call, shape: Any, *, dtype: Any = None) -> Term:
    """0 at every element, in float32 by default."""
    return _filled(call, call.shape(shape), 0, dtype, float32)


@public
def ones(call: Call, shape: Any, *, dtype: Any = None) -> Term:
    """1 at every element, in float32 by default."""
    return _filled(call, call.shape(shape), 1, dtype, float32)


@public
def full_like(call: Call, x: Tensor, /, fill_value: Operand, *, dtype: Any = None) -> Term:
    """`fill_value`, in the shape and dtype of `x`."""
    return _filled(call, term_of(x).shape, fill_value, dtype, x.dtype)


@public
def zeros_like(call: Call, x: Tensor, /, *, dtype: Any = None) -> Term:
    """0, in the shape and dtype of `x`."""
    return _filled(call, term_of(x).shape, 0, dtype, x.dtype)


@public
def ones_like(call: Call, x: Tensor, /, *, dtype: Any = None) -> Term:
    """1, in the shape and dtype of `x`."""
    return _filled(call, term_of(x).shape, 1, dtype, x.dtype)
