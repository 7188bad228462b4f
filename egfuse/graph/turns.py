"""Where the values of an op at the ends of an interval say nothing of those inside: a pole, a jump back or a period.

These fill the column `turns` of the op table. Each takes arrays of the operands, and then of how far each may be off.
"""

from typing import Any

import numpy as np


def pole_at_zero(x: Any, doubt: Any) -> Any:
    return 2 * doubt > abs(x)


def zero_divisor(a: Any, b: Any, a_doubt: Any, b_doubt: Any) -> Any:
    return pole_at_zero(b, b_doubt)


def beyond_a_half(x: Any, doubt: Any) -> Any:
    """For an op whose period, or whose domain, is a few units long."""
    return doubt > 0.5


def tan(x: Any, doubt: Any) -> Any:
    return doubt > abs(np.cos(x)) / 2


def power(base: Any, exponent: Any, base_doubt: Any, exponent_doubt: Any) -> Any:
    """A base below 0 gives a number only with a whole exponent. So does a NaN, with the exponent 0 or the base 1."""
    may_be_whole = (exponent_doubt > 0) & (abs(exponent - np.rint(exponent)) <= exponent_doubt)
    may_be_one = (base_doubt > 0) & (abs(abs(base) - 1) <= base_doubt)
    is_pole = pole_at_zero(base, base_doubt) & (exponent - exponent_doubt <= 0)
    return is_pole | may_be_whole & ~(base > base_doubt) | may_be_one & ~np.isfinite(exponent)


def angle(y: Any, x: Any, y_doubt: Any, x_doubt: Any) -> Any:
    """Round the origin there is every angle, and across the axis to its left a jump from π to -π."""
    is_at_origin = (y_doubt + x_doubt > 0) & (abs(y) <= 2 * y_doubt) & (abs(x) <= 2 * x_doubt)
    return is_at_origin | (y_doubt > 0) & (abs(y) <= y_doubt) & (x < x_doubt)


def lgamma(x: Any, doubt: Any) -> Any:
    return (doubt > 0.25) & (x < 2 + doubt) | (x < 0.5) & pole_at_zero(x - np.rint(x), doubt)


def remainder(a: Any, b: Any, a_doubt: Any, b_doubt: Any) -> Any:
    """Where the quotient may be another."""
    quotient = np.floor_divide(a, b)
    corners = np.array([np.floor_divide(a + i * a_doubt, b + j * b_doubt) for i in (-1, 1) for j in (-1, 1)])
    is_same = (corners == quotient) | (np.isnan(corners) & np.isnan(quotient))
    return ~is_same.all(axis=0) & (a_doubt + b_doubt > 0) | pole_at_zero(b, b_doubt)


def fmod(a: Any, b: Any, a_doubt: Any, b_doubt: Any) -> Any:
    return remainder(abs(a), abs(b), a_doubt, b_doubt)
