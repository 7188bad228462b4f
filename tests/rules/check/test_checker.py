import re

import pytest

import egfuse as eg
from egfuse.rules import Axes, Axis, Constant, Extent, Map, Unary, finite, nonnegative, positive, view


def add_zero(x):
    return x + 0, x


def times_zero(x):
    return x * 0, 0


def root_of_square(x):
    return eg.sqrt(x * x), abs(x)


def round_trip(x):
    return eg.astype(eg.astype(x, eg.float16), eg.float32), x


def floor_of_quotient(a, b):
    return a // b, eg.floor(a / b)


def scale_leaves_max(x, s: Constant, axis: Axis):
    return eg.max(x * s, axis=axis), eg.max(x, axis=axis) * s


def scale_leaves_softmax(x, s: Constant, axis: Axis):
    left = eg.exp(x * s - eg.max(x * s, axis=axis, keepdims=True))
    return left, eg.exp((x - eg.max(x, axis=axis, keepdims=True)) * s), positive(s), finite(s)


def split_sum(x, rows, m, n):
    """The sum of `x`, padded and read as [rows, 3 * ceil(n / 4), 4]."""
    padded = eg.pad(x, ((0, -m % 3), (0, -n % 4)))
    tiles = eg.reshape(padded, ((m + 2) // 3, 3 * ((n + 3) // 4), 4))
    return eg.sum(eg.sum(eg.concat([tiles] * 3)[:rows], axis=2))


def three_counted_twice(x, m: Extent, n: Extent):
    return eg.sum(x), split_sum(x, m, m, n), x.shape == (m, n)


def raw_variance(x, axis: Axis):
    mean = eg.mean(x, axis=axis, keepdims=True)
    left, right = eg.mean(eg.square(x - mean), axis=axis), eg.mean(x * x, axis=axis) - eg.mean(x, axis=axis) ** 2
    return left, right, finite(x)


def variance_of_a_multiple(x):
    """Each `x * 3` rounds by an ulp of the mean, which is far more than an ulp of the spread."""
    left, right = (eg.mean(eg.square(y - eg.mean(y))) for y in (x, x * 3))
    return left, right / 9, finite(x), x.dtype == eg.float32


def reassociate(a, b, c):
    return a + b + c, a + (b + c)


def exp_product(a, b):
    return eg.exp(a) * eg.exp(b), eg.exp(a + b)


def factor_leaves_sum(x, s, axis: Axis):
    return eg.sum(x * eg.max(s, axis=axis, keepdims=True), axis=axis), eg.sum(x, axis=axis) * eg.max(s, axis=axis)


def drops_the_remainder(x, n: Extent):
    return eg.sum(x), eg.sum(eg.reshape(x[: n // 4 * 4], (n // 4, 4))), x.shape == (n,)


def any_op_commutes_with_max(op: Unary, x, axes: Axes):
    return eg.max(op(x), axis=axes), op(eg.max(x, axis=axes))


def any_view_keeps_the_sum(x, m: Map):
    return eg.sum(view(x, m)), eg.sum(x)


def self_equal(x):
    return x == x, True


def wraps(x):
    return x + 1 > x, True, x.dtype.is_integer


def only_at_a_large_size(x):
    return eg.sum(x), eg.sum(x[1:]), x.shape == (1000,)


@pytest.mark.parametrize(
    "function",
    [
        *(add_zero, times_zero, root_of_square, round_trip, floor_of_quotient, scale_leaves_max, scale_leaves_softmax),
        *(three_counted_twice, raw_variance, reassociate, exp_product, factor_leaves_sum, drops_the_remainder),
        *(any_op_commutes_with_max, any_view_keeps_the_sum, self_equal, wraps, only_at_a_large_size),
        variance_of_a_multiple,
    ],
)
def test_default_refuses(function):
    with pytest.raises(
        eg.UnsoundRule, match=rf"(?s){function.__name__} at test_checker.py:\d+.*left side is"
    ) as caught:
        eg.check_rule(eg.rule(numerics="default")(function))
    assert len(str(caught.value)) < 1200


def third(x):
    return x / 3, x * (1 / 3), x.dtype == eg.float32


def constant_leaves_sum(x, axis: Axis):
    return eg.sum(x * 0.1, axis=axis), eg.sum(x, axis=axis) * 0.1


def by_reciprocal(a, b):
    return a / b, a * eg.reciprocal(b), ~a.dtype.is_narrow


def right_extents(x, m: Extent, n: Extent):
    return eg.sum(x), split_sum(x, (m + 2) // 3, m, n), x.shape == (m, n)


def in_fours(x, n: Extent):
    return eg.sum(x), eg.sum(eg.sum(eg.reshape(x, (n // 4, 4)), axis=1)), x.shape == (n,), n % 4 == 0


def abs_of_nonnegative(x):
    return abs(x), x, nonnegative(x)


def minus_itself(x):
    return x - x, 0, finite(x)


def positive_scale_leaves_max(x, s: Constant, axis: Axis):
    return *scale_leaves_max(x, s, axis), positive(s), finite(s), x.dtype.is_float


def log_of_product(a, b):
    return eg.log(a) + eg.log(b), eg.log(a * b)


@pytest.mark.parametrize(
    ("function", "holds", "fails"),
    [
        *((function, "strict", None) for function in (right_extents, in_fours, abs_of_nonnegative, minus_itself)),
        (positive_scale_leaves_max, "strict", None),
        *((function, "default", "strict") for function in (third, constant_leaves_sum, by_reciprocal)),
        *((f, "fast", "default") for f in (exp_product, add_zero, root_of_square, reassociate, log_of_product)),
    ],
)
def test_rule_is_held_to_its_mode(function, holds, fails):
    assert eg.check_rule(eg.rule(numerics=holds)(function)).elements > 100
    if fails:
        with pytest.raises(eg.UnsoundRule):
            eg.check_rule(eg.rule(numerics=fails)(function))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (eg.exp(a) * eg.exp(b), eg.exp(a * b)),
        lambda x: (x * 1.001, x),
        wraps,
        drops_the_remainder,
        lambda x: (eg.log(abs(x)), eg.log(x)),
        lambda x: (eg.log(x * x), 2 * eg.log(x)),
        lambda x: (eg.sqrt(x), x * eg.rsqrt(x)),
        lambda x: (eg.log(abs(x + 100)), eg.log(x + 100)),
        lambda x: (eg.minimum(x, 1000), x, x.dtype == eg.float32),
    ],
)
def test_fast_still_refuses_wrong_algebra(function):
    with pytest.raises(eg.UnsoundRule, match="left side is"):
        eg.check_rule(eg.rule(numerics="fast")(function))


def test_counterexample_gives_the_values():
    with pytest.raises(eg.UnsoundRule) as caught:
        eg.check_rule(eg.rule(add_zero))
    assert re.search(r"x = b?float\w+ -0(\.0)?\n", str(caught.value))


def test_rule_that_never_applies_fails():
    with pytest.raises(eg.UnsoundRule, match="unchecked"):
        eg.check_rule(eg.rule(lambda x: (-x, x, x.ndim < 0)))


def test_only_rules_can_be_checked():
    with pytest.raises(eg.Error, match="needs a rule"):
        eg.check_rule(add_zero)
