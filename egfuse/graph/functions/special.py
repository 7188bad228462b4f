"""The inverses of the error functions, which the C library lacks: an estimate, and then Newton's method."""

import math

from egfuse.graph.functions.calls import Call, public, term_of
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import cast, pointwise
from egfuse.ir.dtypes import DType, float32, float64
from egfuse.ir.terms import Term

_WINITZKI = 0.147  # the constant of his closed form, which is within 0.2%


def _of(op: str, *operands: Tensor) -> Tensor:
    return Tensor(pointwise(op, *(operand.term for operand in operands)))


def _widened(x: Tensor) -> tuple[Tensor, DType]:
    dtype = x.dtype if term_of(x).dtype.is_float else float32
    return Tensor(cast(x.term, dtype.computed)), dtype


def _root(call: Call, x: Tensor, rest: Tensor) -> Tensor:
    """The `z >= 0` with `erf(z) == x` and `erfc(z) == rest`. Whichever of the two is smaller must be exact."""
    is_central = x < 0.5
    log = _of("where", is_central, _of("log1p", -x * x), _of("log", rest * (2 - rest)))
    middle, spread = log / 2 + 2 / (math.pi * _WINITZKI), log / -_WINITZKI
    z = _of("sqrt", spread / (_of("sqrt", middle * middle + spread) + middle))
    for _ in range(3 if x.dtype is float64 else 2):
        tail = _of("erfc", z)
        central = (x - _of("erf", z)) * _of("exp", z * z)
        outer = _of("log", tail / rest) * _of("exp", z * z + _of("log", tail))  # solves for the logarithm
        z = _of("where", tail > 0, z + _of("where", is_central, central, outer) * (math.sqrt(math.pi) / 2), z)
    return _of("where", rest == 0, Tensor(call.constant(math.inf, z.shape, z.dtype)), z)


@public
def erfinv(call: Call, x: Tensor, /) -> Term:
    """The inverse of `erf`. It is NaN outside `[-1, 1]`."""
    wide, dtype = _widened(x)
    return cast(_of("copysign", _root(call, abs(wide), 1 - abs(wide)), wide).term, dtype)


@public
def erfcinv(call: Call, x: Tensor, /) -> Term:
    """The inverse of `erfc`. It is NaN outside `[0, 2]`."""
    wide, dtype = _widened(x)
    return cast(_of("copysign", _root(call, abs(1 - wide), _of("minimum", wide, 2 - wide)), 1 - wide).term, dtype)
