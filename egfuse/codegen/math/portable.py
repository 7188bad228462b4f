"""float32 functions from arithmetic alone, to a few ulp over the whole range. They vectorize, and need no library.

The coefficients are minimax fits of the relative error, lowest power first. `benchmarks/accuracy.py` measures them.
"""

import math
from collections.abc import Callable

from egfuse.codegen.math.expression import Expression
from egfuse.ir.dtypes import float32, float64, int32

LOG2_E = 1 / math.log(2)
SMALLEST_NORMAL = 2.0**-126
ROUNDER = 1.5 * 2**23  # adding this rounds to an integer, which then stands in the low bits of the sum

_EXP = (1, 1, 0.49999994, 0.16666517, 0.04166828, 0.008369248, 0.0013820787)  # |x| < 0.35
_EXP2 = (1, 0.6931472, 0.24022648, 0.0555036, 0.009618506, 0.0013390806, 0.00015326461)  # |x| <= 0.5
# (f(x) - x) / x², for |x| < 0.7 and for 1 + x within a factor of √2 of 1
_EXPM1 = (0.5000003, 0.16666655, 0.04166167, 0.008333902, 0.0014098439, 0.00019897713)
_LOG1P = (-0.4999999, 0.33333948, -0.25001782, 0.19962151, -0.16570109, 0.14916925, -0.1430936, 0.087394305)
# In powers of x²
_TANH = (-0.3333328, 0.13331406, -0.053736515, 0.020628167, -0.005692296)  # (tanh(x) - x) / x³, |x| < 0.625
_SIN = (-0.1666665, 0.008331838, -0.00019473334)  # (sin(x) - x) / x³, |x| < 0.83
_COS = (1, -0.5, 0.041666638, -0.0013886951, 2.4392228e-05)
_ERF = (0.12837912, -0.37612325, 0.11280175, -0.026711227, 0.004917484, -0.00056312163)  # erf(x) / x - 1, |x| < 1

_ERFC = (-1.6280526, -0.9173108, -0.15165076, 0.032891396, -0.0045978534, 0.0003039027)  # log2(erfc(x)) / x, 1 to 4
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107  # 2**196 / (2 pi)
_HALF_PI = (1.5707964, -4.371139e-08, -1.7151245e-15)  # three float32 values whose sum has 72 good bits


def split(value: float) -> tuple[float, float]:
    """The nearest float32, and the rest."""
    high = float(float32.from_bits(float32.to_bits(value)))
    return high, value - high


def at_most(x: Expression, limit: float) -> Expression:
    return (x > limit).where(limit, x)  # one instruction on x86, where `minimum` takes several


def _exponential(x: Expression, base_two: bool) -> Expression:
    lowest, highest = (-151, 129) if base_two else (-104, 89)
    vanishes = x < lowest  # masked out, since an underflow costs some processors a hundred cycles
    x = at_most(vanishes.where(0, x), highest)
    offset = ROUNDER + 2 * 127
    rounded = x + offset if base_two else x.fma(LOG2_E, offset)
    whole = rounded - offset
    if base_two:
        fraction = (x - whole).polynomial(_EXP2)
    else:
        high, low = split(math.log(2))
        fraction = whole.fma(-low, whole.fma(-high, x)).polynomial(_EXP)
    # In two factors, since 2**whole need not be a normal number.
    half = rounded.bits() >> 1
    return vanishes.where(0, fraction * (half << 23).view(float32) * ((rounded.bits() - half) << 23).view(float32))


def _moderate_exp2(x: Expression) -> Expression:
    """For |x| < 126."""
    if x.context.gpu:
        return x.hardware_exp2()
    offset = ROUNDER + 127
    rounded = x + offset
    return (x - (rounded - offset)).polynomial(_EXP2) * (rounded.bits() << 23).view(float32)


def expm1(x: Expression) -> Expression:
    return (abs(x) < 0.7).where((x * x).fma(x.polynomial(_EXPM1), x).copysign(x), x.exp() - 1)


def _logarithm(x: Expression, base_two: bool) -> Expression:
    subnormal = x < SMALLEST_NORMAL
    bits = subnormal.where(x * 2.0**23, x).bits()
    shift = (bits - float32.to_bits(math.sqrt(0.5))) & -(2**23)
    exponent = shift.astype(float32).fma(2.0**-23, subnormal.where(x.like(-23), 0))
    offset = (bits - shift).view(float32) - 1
    rest = (offset * offset).fma(offset.polynomial(_LOG1P), offset)
    result = rest.fma(LOG2_E, exponent) if base_two else exponent.fma(math.log(2), rest)
    return in_domain_of_log(x, result)


def in_domain_of_log(x: Expression, result: Expression) -> Expression:
    """`result` where `x` is positive and finite, and elsewhere what a logarithm is."""
    return (x > 0).where((x < math.inf).where(result, x), x.equal(0).where(x.like(-math.inf), math.nan))


def log1p(x: Expression) -> Expression:
    """The quotient undoes the rounding of the sum."""
    total = 1 + x
    return (total.equal(1) | total.equal(math.inf)).where(x, total.log() * (x / (total - 1)))


def tanh(x: Expression) -> Expression:
    size, square = abs(x), x * x
    small = (size * square).fma(square.polynomial(_TANH), size)
    grown = _moderate_exp2(at_most(size, 10) * (2 * LOG2_E)) + 1
    large = grown.hardware_reciprocal().fma(-2, 1) if x.context.gpu else 1 - 2 / grown
    return (size < 0.625).where(small, large).copysign(x)


def erf(x: Expression) -> Expression:
    size = at_most(abs(x), 4)
    small = size.fma((size * size).polynomial(_ERF), size)
    return (size < 1).where(small, 1 - _moderate_exp2(size * size.polynomial(_ERFC))).copysign(x)


def _reduce_huge(size: Expression) -> tuple[Expression, Expression]:
    """Multiplies by 1 / (2 pi) in pieces so short that each product is exact in float64, and drops whole turns."""
    wide = size.astype(float64)
    turns = wide.like(0)
    for position in range(168, -1, -28):
        product = wide * math.ldexp(_TURNS_PER_RADIAN >> position & (2**28 - 1), position - 196)
        turns += product - product.round()
        turns -= turns.round()
    quadrant = (4 * turns).round()
    return ((4 * turns - quadrant) * (math.pi / 2)).astype(float32), quadrant.astype(int32)


def _sine(size: Expression, quarter_turns: int) -> Expression:
    """sin(size + quarter_turns * pi / 2), for a `size` that is not negative."""
    rounded = size.fma(2 / math.pi, ROUNDER)
    angle = size
    for part in _HALF_PI:
        angle = (rounded - ROUNDER).fma(-part, angle)
    angle, quadrant = (size > 2.0**19).rarely(lambda: _reduce_huge(size), angle, rounded.bits())
    quadrant += quarter_turns
    square = angle * angle
    value = (quadrant & 1).equal(0).where((angle * square).fma(square.polynomial(_SIN), angle), square.polynomial(_COS))
    return _flip(value, quadrant << 30)


def _flip(x: Expression, bits: Expression) -> Expression:
    """`x`, negated where the highest of `bits` is set."""
    return (x.bits() ^ (bits & -(2**31))).view(float32)


FORMULAS: dict[str, Callable[..., Expression]] = {
    "exp": lambda x: _exponential(x, base_two=False),
    "exp2": lambda x: _exponential(x, base_two=True),
    "expm1": expm1,
    "log": lambda x: _logarithm(x, base_two=False),
    "log2": lambda x: _logarithm(x, base_two=True),
    "log1p": log1p,
    "tanh": tanh,
    "erf": erf,
    "sin": lambda x: _flip(_sine(abs(x), 0), x.bits()),
    "cos": lambda x: _sine(abs(x), 1),
}
