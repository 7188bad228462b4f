"""Random numbers. Each is a function of a seed and a counter, so it is the same however it is computed."""

import math
from typing import Any

from egfuse.graph.functions.calls import Call, Operand, as_operand, public
from egfuse.graph.functions.promotion import common_shape, conform, own_dtype
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import cast, pointwise
from egfuse.ir.dtypes import DType, as_dtype, float32, float64, int32, int64
from egfuse.ir.rounding import finfo
from egfuse.ir.terms import Term
from egfuse.support.errors import Error

_NEXT_DRAW = 0x2545F4914F6CDD1D  # added to the seed, for a number that needs more than 32 bits


def _prepare(call: Call, seed: Any, counter: Any, dtype: Any) -> tuple[Term, Term, DType]:
    operands, result = [as_operand(seed), as_operand(counter)], float32 if dtype is None else as_dtype(dtype)
    if not all(own_dtype(operand).is_integer for operand in operands):
        raise Error("the seed and the counter must be integers")
    if not result.is_float:
        raise Error(f"the dtype must be a float, not {result}")
    shape = common_shape(call, [operand.shape for operand in operands if isinstance(operand, Tensor)] or [()])
    return conform(call, operands[0], shape, int64), conform(call, operands[1], shape, int64), result


def _with(call: Call, op: str, term: Term, number: float) -> Term:
    return pointwise(op, term, call.constant(number, term.shape, term.dtype))


def _fraction(call: Call, seed: Term, counter: Term, dtype: DType, draw: int = 0) -> Term:
    """In `[0, 1)`, and in the dtype that `dtype` computes in. It has as many bits as `dtype` holds exactly."""

    def bits(draw: int, count: int) -> Term:
        key = _with(call, "add", seed, draw * _NEXT_DRAW) if draw else seed
        low = _with(call, "bitwise_and", cast(pointwise("random_bits", key, counter), int32), (1 << count) - 1)
        return _with(call, "multiply", cast(low, dtype.computed), 2.0**-count)

    if dtype is float64:
        return pointwise("add", bits(draw, 27), _with(call, "multiply", bits(draw + 2, 26), 2.0**-27))
    return bits(draw, 1 + finfo(dtype).nmant)


@public
def uniform(call: Call, seed: Operand, counter: Operand, /, *, dtype: Any = None) -> Term:
    """A random number in `[0, 1)` for each seed and counter, which broadcast. It is float32 by default."""
    key, count, result = _prepare(call, seed, counter, dtype)
    return cast(_fraction(call, key, count, result), result)


@public
def normal(call: Call, seed: Operand, counter: Operand, /, *, dtype: Any = None) -> Term:
    """Like `uniform`, but of the standard normal distribution."""
    key, count, result = _prepare(call, seed, counter, dtype)
    first, second = (_fraction(call, key, count, result.computed, draw) for draw in (0, 1))
    radius = pointwise("sqrt", _with(call, "multiply", pointwise("log1p", pointwise("negative", first)), -2))
    return cast(pointwise("multiply", radius, pointwise("cos", _with(call, "multiply", second, math.tau))), result)
