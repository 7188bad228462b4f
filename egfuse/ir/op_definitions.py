"""Ops in terms of other ops, for the rows of the table whose definition is longer than a line.

The arguments are `codegen.math.expression.Expression`s: they have Python's operators, and each row as a method.
"""

import math
from typing import Any


def sign(x: Any) -> Any:
    return (x > 0).where(x.like(1), (x < 0).where(x.like(-1), x.equal(0).where(x.like(0), x)))


def sigmoid(x: Any) -> Any:
    small = (-abs(x)).exp()  # cannot overflow, so the tiny results for very negative `x` survive
    return (x < 0).where(small, 1) / (1 + small)


def logaddexp(a: Any, b: Any) -> Any:
    return a.equal(b).where(a + math.log(2), a.maximum(b) + (-abs(a - b)).exp().log1p())


def hypot(a: Any, b: Any) -> Any:
    """Scaled by the larger, so that nothing overflows early. CUDA's own gives infinity next to the largest float."""
    large, small = abs(a).maximum(abs(b)), abs(a).minimum(abs(b))
    ratio = small / large
    length = large.equal(0).where(large, large * (ratio * ratio + 1).sqrt())
    return (a.isinf() | b.isinf()).where(a.like(math.inf), length)


def nextafter(a: Any, b: Any) -> Any:
    bits = a.bits()
    stepped = (a < b).equal(a > 0).where(bits + 1, bits - 1).view(a.dtype)
    moved = a.equal(0).where(bits.like(1).view(a.dtype).copysign(b), stepped)
    return (a.isnan() | b.isnan()).where(a + b, a.equal(b).where(b, moved))


def _needs_wrap(truncated_remainder: Any, divisor: Any) -> Any:
    return truncated_remainder.not_equal(0) & (truncated_remainder < 0).not_equal(divisor < 0)


def float_remainder(a: Any, b: Any) -> Any:
    rest = a.fmod(b)
    return _needs_wrap(rest, b).where(rest + b, rest.copysign(b))


def float_floor_divide(a: Any, b: Any) -> Any:
    """Not `floor(a / b)`, whose rounding may cross an integer and then disagree with the remainder."""
    rest = a.fmod(b)
    quotient = (a - rest) / b
    quotient = _needs_wrap(rest, b).where(quotient - 1, quotient)
    whole = quotient.floor()
    whole = (quotient - whole > 0.5).where(whole + 1, whole)
    return b.equal(0).where(a / b, whole.copysign(a / b))


def integer_floor_divide(a: Any, b: Any) -> Any:
    """Divides magnitudes as unsigned numbers, which cannot trap."""
    if a.dtype.number_kind == "int" and b.known is not None and b.known > 0:
        flip = a >> (a.bit_width - 1)
        return (a ^ flip).unsigned_quotient(b) ^ flip
    dividend, divisor = abs(a), b.equal(0).where(1, abs(b))
    quotient = dividend.unsigned_quotient(divisor)
    rounded_down = (quotient * divisor).equal(dividend).where(-quotient, ~quotient)
    return b.equal(0).where(0, ((a ^ b) < 0).where(rounded_down, quotient))


def integer_remainder(a: Any, b: Any) -> Any:
    return b.equal(0).where(0, a - a.floor_divide(b) * b)


def integer_fmod(a: Any, b: Any) -> Any:
    rest = abs(a).unsigned_remainder(b.equal(0).where(1, abs(b)))
    return (a < 0).where(-rest, rest)


def gcd(a: Any, b: Any) -> Any:
    def step(x: Any, y: Any) -> tuple[Any, Any]:
        return y.equal(0).where(x, y), x.unsigned_remainder(y.equal(0).where(1, y))

    return abs(a).repeat(3 * a.bit_width // 2 + 1, step, abs(b))  # Euclid needs at most 1.45 steps for each bit


def integer_pow(base: Any, exponent: Any) -> Any:
    def step(product: Any, power: Any, rest: Any) -> tuple[Any, Any, Any]:
        return (rest & 1).equal(1).where(product * power, product), power * power, rest >> 1

    if exponent.known is not None and exponent.known >= 0:
        product = base.like(1)
        for bit in f"{exponent.known:b}":
            product = product * product * base if bit == "1" else product * product
        return product
    product = base.like(1).repeat(base.bit_width, step, base, exponent)
    return ((exponent < 0) & abs(base).not_equal(1)).where(0, product)


def left_shift(a: Any, count: Any) -> Any:
    if count.known in range(a.bit_width):
        return a.shift_left(count)
    wrapped = count & (a.bit_width - 1)
    return wrapped.equal(count).where(a.shift_left(wrapped), 0)


def right_shift(a: Any, count: Any) -> Any:
    if count.known in range(a.bit_width):
        return a.shift_right(count)
    wrapped = count & (a.bit_width - 1)
    return wrapped.equal(count).where(a.shift_right(wrapped), a.shift_right(a.bit_width - 1).shift_right(1))
