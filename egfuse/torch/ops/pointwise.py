"""Pointwise ops, with PyTorch's promotion: a 16-bit op computes in float32, and rounds once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

import egfuse as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import DType
from egfuse.ir.ops import PUBLIC_OPS, Op
from egfuse.support.errors import Error
from egfuse.torch.ops.table import ROWS, Result, Row, common_dtype, convert, row


def _widen(value: Any, dtype: DType) -> Tensor:
    """An operand of an op in `dtype`, as it is computed with. Numbers and 0-d tensors are not rounded to 16 bits."""
    return convert(convert(value, dtype) if isinstance(value, Tensor) and value.ndim else value, dtype.computed)


def _is_exact(value: Any, dtype: DType) -> bool:
    if isinstance(value, Tensor):
        return value.ndim > 0 or value.dtype is dtype
    return isinstance(value, bool | int | float) and dtype.from_bits(dtype.to_bits(float(value))) == value


def _apply(name: str, out: Result, *operands: Any) -> Tensor:
    """One op of egfuse's. It stays in 16 bits where it can: its rounding is then implicit, and may be skipped."""
    if out.dtype.is_narrow and not all(_is_exact(operand, out.dtype) for operand in operands):
        return convert(getattr(eg, name)(*(_widen(operand, out.dtype) for operand in operands)), out.dtype)
    result: Tensor = getattr(eg, name)(*(convert(operand, out.dtype) for operand in operands))
    return result


def _formula(names: str, operands: int = 1) -> Callable[[Row], Row]:
    """Registers a function of tensors of one computed dtype: that many `operands`, then parameters as they are."""

    def register(function: Row) -> Row:
        @row(names)
        def translate(out: Result, *args: Any, **kwargs: Any) -> Tensor:
            wide = [_widen(arg, out.dtype) for arg in args[:operands]]
            return convert(function(*wide, *args[operands:], **kwargs), out.dtype)

        return function

    return register


def _compare(name: str, out: Result, *operands: Any) -> Any:
    dtype = common_dtype(operands[0], operands[-1])
    return getattr(eg, name)(*(convert(operand, dtype) for operand in operands))


_RENAMED = {
    "mul": "multiply",
    "true_divide": "divide",
    "neg": "negative",
    "round.default": "round",
    "bitwise_not": "bitwise_invert",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}

for _aten, _name in _RENAMED.items():
    row(_aten)(functools.partial(_apply, _name))
for _aten, _name in _COMPARISONS.items():
    row(_aten)(functools.partial(_compare, _name))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not", "erfinv"):
    row(_name)(functools.partial(_apply, _name))


def _is(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def _add_scaled(name: str, out: Result, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    if _is(alpha, 1):
        return _apply(name, out, a, b)
    a, b, alpha = (_widen(value, out.dtype) for value in (a, b, alpha))
    return convert(getattr(eg, name)(a, alpha * b), out.dtype)


row("add")(functools.partial(_add_scaled, "add"))
row("sub")(functools.partial(_add_scaled, "subtract"))
row("rsub")(lambda out, a, b, alpha=1: _add_scaled("subtract", out, b, a, alpha))


@row("div")
def _divide(out: Result, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode != "trunc":
        return _apply("floor_divide" if rounding_mode else "divide", out, a, b)
    if out.dtype.is_float:
        return eg.trunc(convert(_widen(a, out.dtype) / _widen(b, out.dtype), out.dtype))
    a, b = convert(a, out.dtype), convert(b, out.dtype)
    return eg.floor_divide(a - eg.fmod(a, b), b)


@_formula("lcm", 2)
def _lcm(a: Tensor, b: Tensor) -> Tensor:
    divisor = eg.gcd(a, b)
    return abs(a // eg.where(divisor == 0, 1, divisor) * b)


@row("ldexp")
def _ldexp(out: Result, x: Tensor, exponent: Tensor) -> Tensor:
    """In two steps, since the power alone may overflow."""
    power = convert(exponent, eg.float64)
    half = eg.where(eg.isfinite(power), eg.trunc(power / 2), 0)
    return convert(convert(x, eg.float64) * eg.exp2(half) * eg.exp2(power - half), out.dtype)


@row("frexp")
def _frexp(out: Result, x: Tensor) -> tuple[Tensor, Tensor]:
    wide = convert(x, eg.float64)
    guess = eg.where(eg.isfinite(wide) & (wide != 0), eg.floor(eg.log2(abs(wide))) + 1, 0)
    scaled = _ldexp(Result(out.shape, eg.float64), wide, -guess)
    is_low = (abs(scaled) < 0.5) & (wide != 0)  # the logarithm was rounded up to an integer
    mantissa, exponent = eg.where(is_low, 2 * scaled, scaled), eg.where(is_low, guess - 1, guess)
    return convert(mantissa, out.dtype), convert(exponent, eg.int32)


# Eager computes these so too, and `sqrt` differs from `pow` at -0.0 and -inf.
_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0: lambda x: eg.ones_like(x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: eg.sqrt(x),
    -0.5: lambda x: eg.rsqrt(x),
    -1: lambda x: eg.reciprocal(x),
    -2: lambda x: eg.reciprocal(x * x),
}


@row("pow")
def _pow(out: Result, base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent in _POWERS and (exponent >= 0 or out.dtype.is_float):
        return convert(_POWERS[exponent](_widen(base, out.dtype)), out.dtype)
    return _apply("pow", out, base, exponent)


@row("where.self")
def _where(out: Result, condition: Tensor, a: Any, b: Any) -> Tensor:
    return eg.where(convert(condition, eg.bool), convert(a, out.dtype), convert(b, out.dtype))


row("masked_fill")(lambda out, x, mask, value: _where(out, mask, value, x))
row("nextafter")(lambda out, x, goal: eg.nextafter(convert(x, out.dtype), convert(goal, out.dtype)))
row("relu")(lambda out, x: _apply("maximum", out, x, 0))
row("threshold")(lambda out, x, limit, value: _where(out, _widen(x, out.dtype) <= _widen(limit, out.dtype), value, x))
row("threshold_backward")(lambda out, dy, x, limit: _where(out, _widen(x, x.dtype) <= _widen(limit, x.dtype), 0, dy))


@row("clamp")
def _clamp(out: Result, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return eg.clip(*(None if value is None else convert(value, out.dtype) for value in (x, min, max)))


row("hardtanh")(lambda out, x, low=-1, high=1: _clamp(out, x, low, high))


@row("sign sgn")
def _sign(out: Result, x: Tensor) -> Tensor:
    """0 for NaN and for both zeros."""
    return x if x.dtype is eg.bool else convert(x > 0, x.dtype) - convert(x < 0, x.dtype)


@_formula("round.decimals")
def _round(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return eg.round(x * scale) / scale if decimals >= 0 else eg.round(x / scale) * scale


@_formula("lerp", 3)
def _lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """From the nearer end, so that both ends are exact."""
    return eg.where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


_formula("addcmul", 3)(lambda x, a, b, value=1: x + (a if _is(value, 1) else convert(value, x.dtype) * a) * b)
_formula("addcdiv", 3)(lambda x, a, b, value=1: x + (a if _is(value, 1) else convert(value, x.dtype) * a) / b)
_formula("prims::fma", 3)(lambda a, b, c: a * b + c)  # Dynamo writes an optimizer's updates with it
_formula("fmax", 2)(lambda a, b: eg.where((b != b) | (a > b), a, b))
_formula("fmin", 2)(lambda a, b: eg.where((b != b) | (a < b), a, b))
_formula("angle")(lambda x: eg.where(x < 0, math.pi, eg.where(x != x, x, 0)))
_formula("frac")(lambda x: x - eg.trunc(x))
_formula("silu")(lambda x: x * eg.sigmoid(x))
_formula("leaky_relu")(lambda x, slope=0.01: eg.where(x > 0, x, x * slope))
_formula("softplus")(lambda x, beta=1, limit=20: eg.where(x * beta > limit, x, eg.log1p(eg.exp(x * beta)) / beta))
_formula("elu")(lambda x, alpha=1, scale=1, inner=1: eg.where(x > 0, x * scale, eg.expm1(x * inner) * (alpha * scale)))
_formula("sigmoid_backward", 2)(lambda dy, y: dy * (1 - y) * y)
_formula("tanh_backward", 2)(lambda dy, y: dy * (1 - y * y))
_formula("silu_backward", 2)(lambda dy, x: dy * eg.sigmoid(x) * (1 + x * (1 - eg.sigmoid(x))))

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_curve(x: Tensor, approximate: str) -> Tensor:
    if approximate not in ("none", "tanh"):
        raise Error(f"gelu has no approximation {approximate!r}")
    if approximate == "none":
        return eg.erf(x * math.sqrt(0.5))
    return eg.tanh(x * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * (x * x)))


_formula("gelu")(lambda x, approximate="none": 0.5 * x * (1 + _gelu_curve(x, approximate)))


@_formula("gelu_backward", 2)
def _gelu_backward(dy: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    curve = _gelu_curve(x, approximate)
    if approximate == "none":
        slope = eg.exp(-0.5 * (x * x)) * (0.5 * _GELU_SCALE)
    else:
        slope = (1 - curve * curve) * (0.5 * _GELU_SCALE + 1.5 * _GELU_SCALE * _GELU_CUBIC * (x * x))
    return dy * (0.5 * (1 + curve) + x * slope)


def _softmax_weights(x: Any, maximum: Any, offset: Any, scale: float, exp2: Callable[[Any], Any]) -> Any:
    """For `passes/softmax_weights.py`, which explains it. The operands are PyTorch's tensors, or egfuse's."""
    return exp2(-abs(x - maximum) * (scale / math.log(2)) + offset)


_LIBRARY: Any = torch.library.Library("egfuse", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define("softmax_weights(Tensor x, Tensor max, Tensor offset, float scale) -> Tensor", tags=torch.Tag.pointwise)
_LIBRARY.impl("softmax_weights", functools.partial(_softmax_weights, exp2=torch.exp2), "CompositeExplicitAutograd")
SOFTMAX_WEIGHTS = torch.ops.egfuse.softmax_weights.default
_formula("egfuse::softmax_weights", 3)(functools.partial(_softmax_weights, exp2=eg.flushed_exp2))


def _overloads_named_as(op: Op) -> list[str]:
    """The overloads of ATen's op of the same name that take `op`'s operands and nothing else, and give a tensor."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{op.name}")
    return [
        f"{op.name}.{schema.overload_name or 'default'}"
        for schema in schemas
        if len(schema.arguments) == op.arity and [str(result.type) for result in schema.returns] == ["Tensor"]
    ]


_translated = {name.partition(".")[0] for name in ROWS}  # among them those whose meanings differ, such as `sign`
for _op in PUBLIC_OPS:
    if _op.name not in _translated:
        row(" ".join(_overloads_named_as(_op)))(functools.partial(_compare if _op.predicate else _apply, _op.name))
