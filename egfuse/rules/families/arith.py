"""Constants, casts and strength reduction."""

import math
from typing import Any

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import with_heads
from egfuse.ir.dtypes import DType, Number, bool_, float32
from egfuse.ir.reference import evaluate
from egfuse.ir.rounding import finfo
from egfuse.ir.terms import Term, map_indices
from egfuse.rules.definition import Rewrite, Rewrites, rule
from egfuse.rules.language.attributes import ElementType, Map, computed
from egfuse.rules.language.conditions import must_be_exact
from egfuse.rules.language.primitives import view
from egfuse.rules.language.variables import Argument, Binary, Constant, Unary


@computed
def _value(constant: Term) -> Any:
    """The one value of pointwise work on constants, by the op table's meaning."""
    return evaluate(with_heads([constant], lambda term: map_indices(term.head, lambda _: 1)), [], {})[0].item()


@computed
def _widens(source: DType, target: DType) -> bool:
    """Whether every cast from `target` gives what the same cast from `source` would."""
    if source.is_float:
        return source.is_narrow and target is float32
    return target.is_integer and (source is bool_ or target.lowest <= source.lowest <= source.highest <= target.highest)


@computed
def _is_in_range(value: Number, dtype: DType) -> bool:
    """Whether it and its reciprocal keep all their digits. Integers wrap, and lose none that count."""
    return not dtype.is_float or (tiny := float(finfo(dtype).smallest_normal)) <= abs(value) <= 1 / tiny


@computed
def _is_power_of_two(value: Number) -> bool:
    return abs(math.frexp(value)[0]) == 0.5


@computed
def _are_alike(a: Number, b: Number, dtype: DType) -> bool:
    """Whether their sum keeps all but the last few bits of each."""
    return not dtype.is_float or max(abs(a), abs(b)) <= 16 * min(abs(a), abs(b))


@rule
def fold_constants(unary: Unary, binary: Binary, a: Constant, b: Constant) -> Rewrites:
    for work in unary(a), binary(a, b):
        yield work, _value(work)


@rule
def where_decided(c: Constant, x: Tensor, y: Tensor) -> Rewrites:
    yield eg.where(c, x, y), x, c.value
    yield eg.where(c, x, y), y, ~c.value


@rule
def neutral_element(x: Tensor) -> Rewrites:
    for work in x * 1, x / 1, x - 0, x + -0.0, x**1:  # x + 0.0 would turn -0.0 into 0.0
        yield work, x


@rule
def double_negation(x: Tensor) -> Rewrite:
    return eg.negative(-x), x


@rule
def plain_negation(x: Tensor) -> Rewrites:
    for work in x * -1, x / -1, -0.0 - x:  # 0.0 - x would not turn 0.0 into -0.0
        yield work, -x


@rule
def absorb_negation(x: Tensor, y: Tensor, c: Constant, m: Map) -> Rewrites:
    for negated, plain in (-y, y), (view(-y, m), view(y, m)):
        yield x + negated, x - plain
        yield x - negated, x + plain
    for scale in eg.multiply, eg.divide:
        yield scale(-x, c), scale(x, -c.value), x.dtype.is_float


@rule
def negated_exponent(x: Tensor, y: Tensor, s: Tensor, c: Constant, m: Map) -> Rewrites:
    """`-(x - y)` and `y - x` differ in the sign of a zero, which an exponential does not see."""
    for power in eg.exp, eg.exp2:
        yield power(-(x - y)), power(y - x)
        yield power((x - y) * c), power((y - x) * -c.value), c.value < 0
        yield power((x - y) * view(-s, m)), power((y - x) * view(s, m))
        for scale in eg.multiply, eg.divide:
            yield power(scale(-(x - y), s)), power(scale(y - x, s))


@rule(both=True)
def product_with_itself(x: Tensor) -> Rewrite:
    return x * x, eg.square(x)


@rule
def exact_cast(x: Tensor, loaded: Argument, wide: ElementType, to: ElementType) -> Rewrites:
    """A round trip from 16 bits stays, unless it starts at a load: it is how a user insists on a rounding."""
    widened = eg.astype(eg.astype(x, wide), to)
    yield widened, eg.astype(x, to), _widens(x.dtype, wide), to != x.dtype
    yield widened, x, _widens(x.dtype, wide), to == x.dtype, ~x.dtype.is_narrow
    yield eg.astype(eg.astype(loaded, wide), to), loaded, _widens(loaded.dtype, wide), to == loaded.dtype


@rule
def divide_by_power_of_two(x: Tensor, c: Constant) -> Rewrite:
    return x / c, x * (1 / c.value), _is_in_range(c.value, c.dtype), _is_power_of_two(c.value)


@rule(numerics="default")
def divide_by_constant(x: Tensor, c: Constant) -> Rewrite:
    """Not in 16 bits, where the reciprocal's own rounding would show."""
    quotient, inexact = x / c, _is_in_range(c.value, c.dtype) & ~_is_power_of_two(c.value)
    return quotient, x * (1 / c.value), ~c.dtype.is_narrow, inexact, ~must_be_exact(quotient)


@rule
def simple_power(x: Tensor) -> Rewrites:
    yield x**2, eg.square(x)
    yield x**-1, eg.reciprocal(x)


@rule
def square_as_power(x: Tensor) -> Rewrite:
    """Lets a user's rule that is written with `x**2` match `x * x`. It is never faster, so it runs only beside one."""
    return eg.square(x), x**2


@rule(numerics="default")
def small_power(x: Tensor) -> Rewrites:
    """Unlike a root, `pow` is positive at -0.0 and at -inf."""
    wide, at_end = x.dtype.is_float & ~x.dtype.is_narrow, x == -math.inf
    yield x**3, eg.square(x) * x, ~x.dtype.is_narrow
    yield x**4, eg.square(eg.square(x)), ~x.dtype.is_narrow
    yield x**-2, eg.square(eg.reciprocal(x)), wide
    yield x**0.5, eg.where(at_end, math.inf, abs(eg.sqrt(x))), x.dtype.is_float
    yield x**-0.5, eg.where(at_end, 0, abs(eg.rsqrt(x))), x.dtype.is_float


@rule(numerics="default")
def reciprocal_root(x: Tensor, y: Tensor) -> Rewrites:
    for quotient, product in (1 / eg.sqrt(y), eg.rsqrt(y)), (x / eg.sqrt(y), x * eg.rsqrt(y)):
        yield quotient, product, ~y.dtype.is_narrow, ~must_be_exact(quotient)


@rule(numerics="fast")
def zero_element(x: Tensor) -> Rewrites:
    yield x + 0, x
    yield x * 0, 0


@rule(numerics="fast")
def merge_constants(x: Tensor, a: Constant, b: Constant) -> Rewrites:
    """Only where neither is lost in the other: `x + 1e8 + -1e8 + 1` would prove that `x + 1` is `x`, everywhere."""
    yield x * a * b, x * _value(a * b), ~x.dtype.is_narrow, _is_in_range(a.value * b.value, x.dtype)
    yield x + a + b, x + _value(a + b), ~x.dtype.is_narrow, _are_alike(a.value, b.value, x.dtype)


@rule(numerics="fast")
def inverse_functions(x: Tensor) -> Rewrites:
    yield eg.log(eg.exp(x)), x
    yield eg.exp(eg.log(x)), x
    yield eg.square(eg.sqrt(x)), x
    yield eg.sqrt(eg.square(x)), abs(x)
