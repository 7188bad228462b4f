"""Special functions, from their series and recurrences.

Those that lose digits to cancellation compute in float64, which leaves enough for float32 and no more.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import egfuse as eg
from egfuse.graph.tensor import Tensor
from egfuse.support.errors import Error
from egfuse.torch.ops.table import Result, Row, convert, row

_EULER = 0.5772156649015329
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)  # of 2, 4, ...
_SHIFT = 9  # terms that are summed before an expansion at infinity takes over
_FAR = 9.0  # where a Bessel function's expansion at infinity becomes better than its power series
_NEAR_TERMS, _FAR_TERMS = 24, 16
_HIGHEST_DEGREE = 64


def _special(names: str, operands: int = 1) -> Callable[[Row], Row]:
    def register(function: Row) -> Row:
        @row(names)
        def translate(out: Result, *args: Any) -> Tensor:
            if out.dtype is eg.float64:
                raise Error("egfuse has this function only to the precision of float32")
            wide = [convert(arg, eg.float64) for arg in args[:operands]]
            return convert(function(*wide, *args[operands:]), out.dtype)

        return function

    return register


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant comes first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[-2::-1], eg.full_like(x, coefficients[-1]))


@_special("digamma")
def _digamma(x: Tensor) -> Tensor:
    y = eg.where(x < 0, 1 - x, x)
    far = y + _SHIFT
    tail = _polynomial(1 / (far * far), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value = eg.log(far) - 0.5 / far - tail - sum(1 / (y + k) if k else 1 / y for k in range(_SHIFT))
    fraction = x - eg.round(x)
    return eg.where(x < 0, eg.where(fraction == 0, math.nan, value - math.pi / eg.tan(math.pi * fraction)), value)


def _hurwitz(s: Tensor, q: Tensor) -> Tensor:
    """For `q > 0`, by the Euler-Maclaurin formula."""
    far = q + _SHIFT
    tail, rising = far / (s - 1) + 0.5, s / far
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail = tail + rising * (bernoulli / math.factorial(2 * k))
        rising = rising * (s + 2 * k - 1) * (s + 2 * k) / far**2
    last = far**-s
    return eg.where(last == 0, 0, tail * last) + sum((q + k) ** -s for k in range(_SHIFT))


@_special("special_zeta", 2)
def _zeta(s: Tensor, q: Tensor) -> Tensor:
    fraction = q - eg.floor(q)
    negative_terms = (_hurwitz(s, 1 - fraction) - _hurwitz(s, 1 - q)) * eg.where(s % 2 == 0, 1.0, -1.0)
    value = _hurwitz(s, eg.where(q > 0, q, fraction)) + eg.where(q > 0, 0, negative_terms)
    value = eg.where(q > 0, value, eg.where(fraction == 0, math.inf, eg.where(s == eg.floor(s), value, math.nan)))
    return eg.where(s == 1, math.inf, eg.where(s < 1, math.nan, value))


@row("polygamma")
def _polygamma(out: Result, order: int, x: Tensor) -> Tensor:
    if out.dtype is eg.float64 or order > _HIGHEST_DEGREE:
        raise Error("egfuse has this function only to the precision of float32, and for low orders")
    x = convert(x, eg.float64)
    factor = float((-1) ** (order + 1) * math.factorial(order))
    return convert(_zeta(eg.full_like(x, order + 1), x) * factor if order else _digamma(x), out.dtype)


@_special("special_erfcx")
def _erfcx(x: Tensor) -> Tensor:
    far = _polynomial(0.5 / (x * x), [1, -1, 3, -15]) / (x * math.sqrt(math.pi))
    return eg.where(x > 25, far, eg.exp(x * x) * eg.erfc(x))


@_special("special_log_ndtr")
def _log_ndtr(x: Tensor) -> Tensor:
    t = x * math.sqrt(0.5)
    return eg.where(x < -1, eg.log(_erfcx(-t) / 2) - t * t, eg.log1p(eg.erfc(t) / -2))


_special("special_ndtri")(lambda p: eg.erfcinv(2 * p) * -math.sqrt(2))
_special("special_spherical_bessel_j0")(lambda x: eg.where(x == 0, 1, eg.where(eg.isinf(x), 0, eg.sin(x) / x)))


def _near(order: float, sign: int, x: Tensor, weights: Sequence[float] = (1,) * _NEAR_TERMS) -> Tensor:
    """The power series of I (`sign` is 1) or J (-1), without its factor `(x / 2) ** order`."""
    coefficients = [w / (math.factorial(k) * math.gamma(k + order + 1)) for k, w in enumerate(weights)]
    return _polynomial(x * x * (sign / 4), coefficients)


def _hankel(order: float) -> list[float]:
    """The coefficients of the expansions at infinity."""
    return list(
        accumulate(range(1, _FAR_TERMS), lambda a, k: a * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k), initial=1.0)
    )


def _first_kind(order: int, sign: int, x: Tensor) -> Tensor:
    return _near(order, sign, x) * (x / 2) if order else _near(order, sign, x)


def _second_kind(order: int, sign: int, x: Tensor) -> Tensor:
    """K times `(-1) ** (order + 1)`, or Y times pi / 2, near 0."""
    digamma = list(accumulate(range(1, _NEAR_TERMS + 1), lambda total, k: total + 1 / k, initial=-_EULER))
    rest = _near(order, sign, x, [(digamma[k] + digamma[k + order]) / 2 for k in range(_NEAR_TERMS)])
    value = eg.log(x / 2) * _first_kind(order, sign, x)
    return eg.where(x == 0, sign * math.inf, value - rest * (x / 2) + sign / x) if order else value - rest


def _wave(order: float, x: Tensor, lag: float) -> Tensor:
    """J far from 0, or with a `lag` of a quarter turn, Y."""
    coefficients, phase, t = _hankel(order), x - (order * math.pi / 2 + math.pi / 4 + lag), -1 / (x * x)
    even, odd = _polynomial(t, coefficients[::2]), _polynomial(t, coefficients[1::2]) / x
    return (even * eg.cos(phase) - odd * eg.sin(phase)) * eg.sqrt(2 / math.pi / x)


def _scaled_i(order: int, x: Tensor) -> Tensor:
    far = _polynomial(-1 / abs(x), _hankel(order)) * eg.rsqrt(math.tau * abs(x))
    return eg.where(abs(x) > _FAR, eg.copysign(far, x) if order else far, _first_kind(order, 1, x) * eg.exp(-abs(x)))


def _far_k(order: float, x: Tensor) -> Tensor:
    return _polynomial(1 / x, _hankel(order)) * eg.sqrt(math.pi / 2 / x)


def _scaled_k(order: int, x: Tensor) -> Tensor:
    return eg.where(x > _FAR, _far_k(order, x), _second_kind(order, 1, x) * eg.exp(x) * (1 if order else -1))


def _bessel_j(order: int, x: Tensor) -> Tensor:
    far = _wave(order, abs(x), 0)
    return eg.where(abs(x) > _FAR, far * eg.sign(x) if order else far, _first_kind(order, -1, x))


def _bessel_y(order: int, x: Tensor) -> Tensor:
    return eg.where(x > _FAR, _wave(order, x, math.pi / 2), _second_kind(order, -1, x) * (2 / math.pi))


_BESSEL: dict[str, Row] = {
    "special_i{0}e": _scaled_i,
    "i{0} special_i{0} special_modified_bessel_i{0}": lambda order, x: _scaled_i(order, x) * eg.exp(abs(x)),
    "special_scaled_modified_bessel_k{0}": _scaled_k,
    "special_modified_bessel_k{0}": lambda order, x: _scaled_k(order, x) * eg.exp(-x),
    "special_bessel_j{0}": _bessel_j,
    "special_bessel_y{0}": _bessel_y,
}
for _names, _function in _BESSEL.items():
    for _order in (0, 1):
        _special(_names.format(_order))(functools.partial(_function, _order))


@_special("special_airy_ai")
def _airy(x: Tensor) -> Tensor:
    z, scale = abs(x) * eg.sqrt(abs(x)) * (2 / 3), eg.sqrt(abs(x) / 3)
    far = scale * eg.where(x > 0, _far_k(1 / 3, z) * eg.exp(-z) / math.pi, _wave(1 / 3, z, -math.pi / 6))
    even, odd = (
        _polynomial(
            x * x * x / 9, [3 ** (-power) / (math.factorial(k) * math.gamma(k + power)) for k in range(_NEAR_TERMS)]
        )
        for power in (2 / 3, 4 / 3)
    )
    return eg.where(eg.isinf(x), math.nan, eg.where(z > _FAR, far, even - x * odd))


# The polynomial of degree 1, and that of degree k + 1 from those of k and k - 1.
_CHEBYSHEV = {"t": lambda x: x, "u": lambda x: 2 * x, "v": lambda x: 2 * x - 1, "w": lambda x: 2 * x + 1}
_POLYNOMIALS: dict[str, tuple[Row, Row]] = {
    **{f"chebyshev_polynomial_{k}": (f, lambda x, k, a, b: 2 * x * a - b) for k, f in _CHEBYSHEV.items()},
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, a, b: 2 * (x * a - k * b)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, a, b: x * a - k * b),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k, a, b: ((2 * k + 1 - x) * a - k * b) / (k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, a, b: ((2 * k + 1) * x * a - k * b) / (k + 1)),
}


def _orthogonal(first: Row, step: Row, shifted: bool, out: Result, x: Tensor, degree: Any) -> Tensor:
    if not isinstance(degree, int) or not 0 <= degree <= _HIGHEST_DEGREE:
        raise Error(f"the degree must be a constant, of at most {_HIGHEST_DEGREE}")
    x = 2 * convert(x, eg.float64) - 1 if shifted else convert(x, eg.float64)
    values = [eg.ones_like(x), first(x)]
    for k in range(1, degree):
        values.append(step(x, k, values[-1], values[-2]))
    return convert(values[degree], out.dtype)


for _name, _rules in _POLYNOMIALS.items():
    row(f"special_{_name}.n_scalar")(functools.partial(_orthogonal, *_rules, False))
    if _name.startswith("chebyshev"):
        row(f"special_shifted_{_name}.n_scalar")(functools.partial(_orthogonal, *_rules, True))
