"""float64 functions from arithmetic alone, to a few ulp over the whole range, so that a CPU has them in vectors.

The coefficients are Chebyshev fits, lowest power first. `benchmarks/accuracy.py` measures them.
"""

import math
from collections.abc import Callable

from egfuse.codegen.math import portable
from egfuse.codegen.math.expression import Expression
from egfuse.codegen.math.portable import LOG2_E, at_most
from egfuse.ir.dtypes import float64

_ROUNDER = 1.5 * 2**52  # adding this rounds to an integer, which then stands in the low bits of the sum
_OFFSET = _ROUNDER + 1023
_LN_2 = (0.6931471805599453, 2.3190468138462996e-17)
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)

# fmt: off
_EXPM1 = (  # (expm1(x) - x) / x², for |x| <= log(2) / 2
    0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326136, 0.001388888888888375, 0.00019841269874815834,
    2.480158732554432e-05, 2.7557255406285044e-06, 2.7557273647451087e-07, 2.5105214474751413e-08,
    2.0914685161418067e-09,
)
# In powers of x²
_ATANH = (  # 2 (atanh(x) - x) / x³, for |x| < 0.172
    0.666666666666667, 0.3999999999989945, 0.28571428626001427, 0.22222211130560726, 0.18182889433757515,
    0.15331711346672997, 0.14616576421644387,
)
_SIN = (  # (sin(x) - x) / x³, for |x| < 0.787
    -0.16666666666666666, 0.008333333333330887, -0.0001984126983666588, 2.755731605459391e-06, -2.5051121875169608e-08,
    1.5917412836707387e-10,
)
_COS = (
    1, -0.5, 0.04166666666666664, -0.0013888888888880567, 2.4801587293531266e-05, -2.7557315510146373e-07,
    2.087587785361131e-09, -1.1367476269782768e-11,
)
_ERF = (  # erf(x) / x - 1, for |x| <= 1
    0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777, 0.0052239776071164225,
    -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
    -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10,
)
_ERFC = (  # erfc(x) exp(x²) from 1 to 6, in powers of (x - 3) / (x + 3)
    0.17900115118138996, -0.32623356004303716, 0.24560380171233195, -0.15011593650078744, 0.07166583719774874,
    -0.024392499318273194, 0.004269136347508256, 0.0007077464443901538, -0.0005970623517093284, 4.525472635483354e-05,
    6.406182073530546e-05, -1.284889451252353e-05, -8.008021319412685e-06, 2.023603179641757e-06,
    1.2801900862962662e-06,
)
# fmt: on


def _power_of_two(offset_whole: Expression) -> Expression:
    return (offset_whole.bits() << 52).view(float64)


def _reduced(x: Expression) -> tuple[Expression, Expression]:
    """exp(x) is 2 to the first, times 1 plus the second."""
    whole = x.fma(LOG2_E, _OFFSET) - _OFFSET
    rest = whole.fma(-_LN_2[1], whole.fma(-_LN_2[0], x))
    return whole, (rest * rest).fma(rest.polynomial(_EXPM1), rest)


def exp(x: Expression) -> Expression:
    vanishes = x < -746  # masked out, since an underflow costs some processors a hundred cycles
    whole, excess = _reduced(at_most(vanishes.where(0, x), 710))
    half = whole.fma(0.5, _OFFSET)  # in two factors, since 2**whole need not be a normal number
    first, second = _power_of_two(half), _power_of_two(whole - (half - _OFFSET) + _OFFSET)
    return vanishes.where(0, excess.fma(first, first) * second)


def _moderate_expm1(x: Expression) -> Expression:
    """For |x| < 708."""
    whole, excess = _reduced(x)
    scale = _power_of_two(whole + _OFFSET)
    return excess.fma(scale, scale - 1)


def tanh(x: Expression) -> Expression:
    grown = _moderate_expm1(2 * at_most(abs(x), 20))
    return (grown / (grown + 2)).copysign(x)


def log(x: Expression) -> Expression:
    subnormal = x < 2.0**-1022
    bits = subnormal.where(x * 2.0**52, x).bits()
    # Only the newest processors convert 64-bit integers in vectors, so the exponent becomes a float by its bits.
    biased = (bits + (float64.to_bits(1) - float64.to_bits(math.sqrt(0.5)))) >> 52 & 0x7FF
    exponent = (biased | float64.to_bits(_ROUNDER)).view(float64) - subnormal.where(x.like(_OFFSET + 52), _OFFSET)
    offset = (bits - (biased - 1023 << 52)).view(float64) - 1
    ratio = offset / (2 + offset)
    square = ratio * ratio
    rest = ratio.fma(square.fma(square.polynomial(_ATANH), -offset), exponent.fma(_LN_2[1], offset))
    return portable.in_domain_of_log(x, exponent.fma(_LN_2[0], rest))


def erf(x: Expression) -> Expression:
    size = at_most(abs(x), 6)
    square = size * size
    whole, excess = _reduced(-square)
    scaled = ((size - 3) / (size + 3)).polynomial(_ERFC) * _power_of_two(whole + _OFFSET)
    return (size < 1).where(size.fma(square.polynomial(_ERF), size), 1 - excess.fma(scaled, scaled)).copysign(x)


def _sine(x: Expression, is_cosine: bool) -> Expression:
    size = abs(x)
    rounded = size.fma(2 / math.pi, _ROUNDER)
    angle = size
    for part in _HALF_PI:
        angle = (rounded - _ROUNDER).fma(-part, angle)
    quadrant, square = rounded.bits() + int(is_cosine), angle * angle
    value = (quadrant & 1).equal(0).where((angle * square).fma(square.polynomial(_SIN), angle), square.polynomial(_COS))
    sign = quadrant << 62 if is_cosine else quadrant << 62 ^ x.bits()
    usual = (value.bits() ^ (sign & -(2**63))).view(float64)
    return (size > 2.0**40).rarely(lambda: [x.library_cos() if is_cosine else x.library_sin()], usual)[0]


FORMULAS: dict[str, Callable[..., Expression]] = {
    "exp": exp,
    "log": log,
    "log1p": portable.log1p,
    "tanh": tanh,
    "erf": erf,
    "sin": lambda x: _sine(x, is_cosine=False),
    "cos": lambda x: _sine(x, is_cosine=True),
}
