"""Where an op stops being monotonic: at a pole, at a discontinuity or over a period.

There its values at the ends of an interval do not bound those inside. These functions fill the column `singular` of the
op table. Each takes arrays of the operands, and then of their error bounds.
"""

from typing import Any

import numpy as np


def pole_at_zero(x: Any, error: Any) -> Any:
    return 2 * error > abs(x)


def zero_divisor(a: Any, b: Any, a_error: Any, b_error: Any) -> Any:
    return pole_at_zero(b, b_error)


def beyond_a_half(x: Any, error: Any) -> Any:
    """For an op whose period, or whose domain, is a few units long."""
    return error > 0.5


def tan(x: Any, error: Any) -> Any:
    return error > abs(np.cos(x)) / 2


def power(base: Any, exponent: Any, base_error: Any, exponent_error: Any) -> Any:
    """A base below 0 gives a number only with a whole exponent. So does a NaN, with the exponent 0 or the base 1."""
    may_be_whole = (exponent_error > 0) & (abs(exponent - np.rint(exponent)) <= exponent_error)
    may_be_one = (base_error > 0) & (abs(abs(base) - 1) <= base_error)
    is_pole = pole_at_zero(base, base_error) & (exponent - exponent_error <= 0)
    return is_pole | may_be_whole & ~(base > base_error) | may_be_one & ~np.isfinite(exponent)


def angle(y: Any, x: Any, y_error: Any, x_error: Any) -> Any:
    """Round the origin there is every angle, and across the axis to its left a step from π to -π."""
    is_at_origin = (y_error + x_error > 0) & (abs(y) <= 2 * y_error) & (abs(x) <= 2 * x_error)
    return is_at_origin | (y_error > 0) & (abs(y) <= y_error) & (x < x_error)


def lgamma(x: Any, error: Any) -> Any:
    return (error > 0.25) & (x < 2 + error) | (x < 0.5) & pole_at_zero(x - np.rint(x), error)


def remainder(a: Any, b: Any, a_error: Any, b_error: Any) -> Any:
    """Where the quotient may be another."""
    quotient = np.floor_divide(a, b)
    corners = np.array([np.floor_divide(a + i * a_error, b + j * b_error) for i in (-1, 1) for j in (-1, 1)])
    is_same = (corners == quotient) | (np.isnan(corners) & np.isnan(quotient))
    return ~is_same.all(axis=0) & (a_error + b_error > 0) | pole_at_zero(b, b_error)


def fmod(a: Any, b: Any, a_error: Any, b_error: Any) -> Any:
    return remainder(abs(a), abs(b), a_error, b_error)
