"""float32 functions as a CPU does them best."""

import math
from collections.abc import Callable, Sequence

from egfuse.codegen.math.expression import Expression
from egfuse.codegen.math.gpu_float32 import ROUGH_ERFC
from egfuse.codegen.math.portable import LOG2_E, ROUNDER
from egfuse.ir.dtypes import float32, float64

# (2**x - 1) / x for |x| <= 0.5, to 1.5e-5 and to 1.1e-8
_ROUGH_EXP2M1 = (0.6931369, 0.24023253, 0.05583729, 0.009618111)
_EXP2M1 = (0.6931472, 0.24022649, 0.055503573, 0.009618238, 0.0013390735, 0.00015403512)
_EXP2 = (1, 0.69314698, 0.24022242, 0.05550734, 0.00967151, 0.00132647)  # |x| <= 0.5, to 1e-7
_OFFSET = ROUNDER + 127  # the low bits of a sum with this are a biased exponent


def _lesser(a: Expression, b: Expression) -> Expression:
    return (a < b).where(a, b)  # one instruction on x86. It gives `b` for a NaN, or for two zeros.


def _negated(x: Expression) -> Expression:
    return (x.bits() ^ -(2**31)).view(float32)


def minimum(a: Expression, b: Expression) -> Expression:
    """The two orders differ only for zeros and NaN, and there the union of their bits is -0.0 or a NaN."""
    return (_lesser(a, b).bits() | _lesser(b, a).bits()).view(float32)


def maximum(a: Expression, b: Expression) -> Expression:
    if b.known is not None and repr(b.known) not in ("nan", "-0.0"):
        return (a <= b).where(b, a)
    return _negated(minimum(_negated(a), _negated(b)))


def extreme(op: str, values: Sequence[Expression]) -> Expression:
    """The "maximum" or "minimum" of a reduction's values, for half the price: of two zeros it may give either."""
    level = list(values)
    while len(level) > 1:
        best = [
            (a > b if op == "maximum" else a < b).where(a, b) for a, b in zip(level[::2], level[1::2], strict=False)
        ]
        level = best + level[2 * len(best) :]
    result = level[0]
    for a, b in zip(values[::2], [*values[1::2], values[-1]], strict=False):
        result = a.unordered(b).where(math.nan, result)
    return result


def _clamp(x: Expression, lowest: float, highest: float) -> Expression:
    return _lesser(x.like(highest), (x < lowest).where(lowest, x))


def _split(x: Expression) -> tuple[Expression, Expression]:
    """2**x is the first times 2 to the second, which is within ±1/2. The first is 0 at -127, and infinite at 128."""
    rounded = x + _OFFSET
    return (rounded.bits() << 23).view(float32), x - (rounded - _OFFSET)


def _exp2m1(a: Expression, b: Expression | float, coefficients: Sequence[float]) -> Expression:
    """2**(a * b) - 1, for a product of less than 126 in size. Subtracting, and not adding, keeps the sign of a zero."""
    rounded = a.fma(b, _OFFSET)
    scale, fraction = (rounded.bits() << 23).view(float32), a.fma(b, -(rounded - _OFFSET))
    return (scale * fraction).fma(fraction.polynomial(coefficients), -(1 - scale))


def _tanh(x: Expression, coefficients: Sequence[float]) -> Expression:
    grown = _exp2m1(_clamp(x, -10, 10), 2 * LOG2_E, coefficients)
    return grown / (grown + 2)


def narrow_erf(x: Expression) -> Expression:
    size = _lesser(x.like(4), abs(x))
    return _exp2m1(size, size.polynomial(ROUGH_ERFC), _ROUGH_EXP2M1).copysign(x)


def _narrow_exp2(x: Expression, factor: float) -> Expression:
    """2**(x * factor), as the square of its root, which is never subnormal where it matters."""
    scale, fraction = _split(_clamp(x * (factor / 2), -127, 128))
    return (fraction.polynomial((1, *_ROUGH_EXP2M1)) * scale).square()


def narrow_sigmoid(x: Expression) -> Expression:
    """Both sides of the quotient are scaled down, so that the exponential overflows only where the result is 0."""
    scale, fraction = _split(_clamp(x.fma(-LOG2_E, -24), -127, 128))
    return 2.0**-24 / fraction.polynomial((1, *_ROUGH_EXP2M1)).fma(scale, 2.0**-24)


def weight(x: Expression) -> Expression:
    """exp(x) for an `x` that is not positive. It is 0 where it would be subnormal."""
    power = x * LOG2_E
    scale, fraction = _split((power < -127).where(-127, power))
    return fraction.polynomial(_EXP2) * scale


def power(a: Expression, b: Expression) -> Expression:
    """In float64, whose error vanishes in the rounding."""
    size = (b.astype(float64) * abs(a).astype(float64).log()).exp().astype(float32)
    is_whole, half = b.equal(b.trunc()), b * 0.5
    signed = (is_whole & half.not_equal(half.trunc())).where(size.copysign(a), size)
    is_one = a.equal(1) | b.equal(0) | (a.equal(-1) & b.isinf())
    return is_one.where(1, ((a < 0) & (a > -math.inf) & ~is_whole).where(math.nan, signed))


EXACT: dict[str, Callable[..., Expression]] = {
    "minimum": minimum,
    "maximum": maximum,
    "pow": power,
    "log10": lambda x: (x.astype(float64).log() * math.log10(math.e)).astype(float32),  # exact at powers of 10
}
SINGLE: dict[str, Callable[..., Expression]] = {"tanh": lambda x: _tanh(x, _EXP2M1)}
NARROW: dict[str, Callable[..., Expression]] = {
    "exp": lambda x: _narrow_exp2(x, LOG2_E),
    "exp2": lambda x: _narrow_exp2(x, 1),
    "sigmoid": narrow_sigmoid,
    "tanh": lambda x: _tanh(x, _ROUGH_EXP2M1),
    "erf": narrow_erf,
}
