"""A rule matches the code that it was written as, whatever array functions are on its left."""

import numpy as np
import pytest

import egfuse as eg
from egfuse.rules import Axes, Axis, Constant, Extent, finite, positive
from tests.rules.graphs import proves, saturated

CASES = []


def case(*inputs, slow=False, **attributes):
    """An input is a shape, or a list of a shape and a dtype. The other variables take the values of `attributes`."""

    def add(function):
        CASES.append(pytest.param(function, inputs, attributes, id=function.__name__, marks=[pytest.mark.slow] * slow))
        return function

    return add


@case((5,), (7,))
def outer_sum(a, b):
    return eg.sum(a[:, None] * b[None, :], axis=1), a * eg.sum(b), a.dtype.is_float, a.ndim == 1, b.ndim == 1


@case((5, 3), (7, 3))
def sum_of_concat(a, b):
    return eg.sum(eg.concat([a, b])), eg.sum(a) + eg.sum(b)


@case((9,))
def argmax_of_negated(a):
    return eg.argmax(-a), eg.argmin(a), a.dtype.is_float


@case((3, 9, 4), axis=1, slow=True)
def variance_of_shift(a, axis: Axis):
    return eg.var(a + 3, axis=axis, correction=1), eg.var(a, axis=axis, correction=1), a.dtype.is_float


@case((5000,))
def last_of_running_sum(a):
    return eg.cumulative_sum(a)[-1], eg.sum(a)


@case((4, 40), c=3)
def scaled_running_sum(a, c: Constant):
    return eg.cumulative_sum(a * c, axis=1), eg.cumulative_sum(a, axis=1) * c, a.dtype.is_float, finite(c)


@case((4, 6), (4, 6))
def product_of_transposes(a, b):
    return a.T * b.T, (a * b).T


@case((9,), (9,))
def not_not(a, b):
    return eg.logical_not(eg.logical_not(a < b)), a < b


@case((4, 6, 5), axes=(0, 2), slow=True)
def sum_of_negated(a, axes: Axes):
    return eg.sum(-a, axis=axes, keepdims=True), -eg.sum(a, axis=axes, keepdims=True), a.dtype.is_float


@case((4, 6), axis=1)
def log_softmax(x, axis: Axis):
    shifted = x - eg.max(x, axis=axis, keepdims=True)
    total = eg.sum(eg.exp(shifted), axis=axis, keepdims=True)
    return eg.log(eg.exp(shifted) / total), shifted - eg.log(total), x.dtype.is_float


@case((10, 6), [(3,), eg.int32])
def take_before_work(table, rows):
    return eg.take(eg.tanh(table), rows, axis=0), eg.tanh(eg.take(table, rows, axis=0))


@case((4, 6, 5), axis=2)
def flip_commutes(x, axis: Axis):
    return eg.flip(eg.exp(x), axis=axis), eg.exp(eg.flip(x, axis=axis))


@case((4, 6), (4, 1))
def scale_leaves_mean(x, s):
    return (
        eg.mean(x * s, axis=-1, keepdims=True),
        eg.mean(x, axis=-1, keepdims=True) * s,
        s.shape[-1] == 1,
        x.dtype.is_float,
    )


@case((4, 6), low=-1, high=2)
def clip_twice(x, low: Constant, high: Constant):
    return eg.clip(eg.clip(x, low, high), low, high), eg.clip(x, low, high)


@case((4, 6))
def zeros_add_nothing(x):
    return eg.sum(eg.pad(x, 2)), eg.sum(x)


@case((20, 3), n=8)
def slice_before_work(x, n: Extent):
    return eg.sin(x)[:n], eg.sin(x[:n])


@case((4, 6), (4, 6), slow=True)
def mean_of_two(a, b):
    return eg.mean(eg.stack([a, b]), axis=0), (a + b) / 2, a.dtype.is_float


@case((12, 24))
def pooled_maximum(x):
    return eg.max(eg.max(eg.reshape(x, (12, 4, 6)), axis=2)), eg.max(x)


@case([(4, 6), eg.bool], (4, 6))
def masked_exponential(mask, x):
    return eg.exp(eg.where(mask, x, -np.inf)).T, eg.where(mask, eg.exp(x), 0).T, x.dtype.is_float


@case((4, 6), c=2.5, slow=True)
def scale_leaves_deviation(x, c: Constant):
    return eg.std(x * c, axis=0), eg.std(x, axis=0) * c, x.dtype.is_float, positive(c), finite(c)


@case((4, 6))
def any_of_negated(x):
    return eg.any(~(x > 0), axis=1), ~eg.all(x > 0, axis=1)


@case((4, 6))
def plus_ones(x):
    return eg.sum(x + eg.ones_like(x)), eg.sum(x) + x.size, x.dtype.is_float


@case((50,))
def masked_sum(x):
    return eg.sum(eg.where(eg.arange(x.shape[0]) < 3, x, 0)), eg.sum(x[:3]), x.ndim == 1


@case((5, 8))
def count_of_the_rest(x):
    return eg.sum(~(x > 0)), x.size - eg.sum(x > 0)


@case((3, 64), n=64)
def halves_rejoin(x, n: Extent):
    return eg.concat([x[..., : n // 2], x[..., n // 2 :]], axis=-1), x, x.shape[-1] == n


@pytest.mark.parametrize(("function", "inputs", "attributes"), CASES)
def test_a_rule_matches_the_code_it_was_written_as(function, inputs, attributes):
    rule = eg.rule(numerics="fast")(function)
    for dtype in eg.float32, eg.bfloat16:
        typed = [each if isinstance(each, list) else [each, dtype] for each in inputs]

        def left(*tensors):
            scope = {**function.__globals__, "finite": bool, "positive": bool}
            return type(function)(function.__code__, scope)(*tensors, **attributes)[:2]

        options = {"rules": [rule], "numerics": "fast", "without": ["domain", "gather", "reduce"]}
        assert proves(left, *typed, **options), dtype


def test_symbolic_extents_match():
    rule = eg.rule(numerics="fast")(lambda x: (eg.var(-x, axis=-1), eg.var(x, axis=-1), x.dtype.is_float))
    x = [("m", "n"), eg.float16]
    assert proves(lambda x: (eg.var(-x, axis=1), eg.var(x, axis=1)), x, rules=[rule], numerics="fast", m=5, n=100)


def test_the_same_ops_with_another_axis_or_map_are_no_match():
    rule = eg.rule(lambda x: (eg.max(eg.flip(x, axis=0), axis=0), eg.max(x, axis=0)))
    for other in lambda x: eg.max(eg.flip(x, axis=1), axis=0), lambda x: eg.max(x.T, axis=0):
        assert "<lambda>" not in dict(saturated(other, (4, 4), rules=[rule], without="domain").fired)
    assert ("<lambda>", 1) in saturated(lambda x: eg.max(x[::-1], axis=0), (4, 4), rules=[rule], without="domain").fired


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (eg.flip(x), x),
        lambda x: (eg.cumulative_sum(x)[-2], eg.sum(x)),
        lambda x: (eg.sum(eg.flip(x)), eg.sum(x[:100])),  # right on every generated case
    ],
)
def test_a_false_rule_is_refused_at_its_first_use(function):
    with pytest.raises(eg.UnsoundRule):
        saturated(lambda x: function(x)[0], (400,), rules=[eg.rule(numerics="fast")(function)], numerics="fast")


@pytest.mark.parametrize("check", [True, False])
def test_a_rule_that_is_false_for_a_broadcast_operand_is_not_used_for_one(check):
    @eg.rule(numerics="fast", check=check)
    def split(x, y):
        return eg.sum(x + y), eg.sum(x) + eg.sum(y), x.dtype.is_float

    options = {"rules": [split], "numerics": "fast"}
    assert not proves(lambda x, y: (eg.sum(x + y), eg.sum(x) + eg.sum(y)), (4, 6), (6,), **options)


def test_a_rule_about_a_scan_gives_the_right_numbers():
    rule = eg.rule(numerics="fast", preferred=True)(scaled_running_sum)
    x = np.linspace(0, 1, 600, dtype=np.float32).reshape(2, 300)
    result = eg.jit(lambda x: eg.cumulative_sum(x * 3, axis=1), numerics="fast", rules=[rule])(x)
    np.testing.assert_allclose(result, np.cumsum(x * 3, axis=1), rtol=1e-5)


def test_a_sum_of_bools_on_the_right_is_widened():
    def counted(x):
        return eg.sum(eg.where(x > 0, 1, eg.astype(x > 0, eg.int64))), eg.sum(x > 0)

    assert proves(counted, (5,), rules=[eg.rule(counted)])


def test_a_rule_need_not_hold_where_its_functions_refuse_to_run():
    def clipped(x):
        return eg.max(eg.maximum(x, 0), axis=0), eg.maximum(eg.max(x, axis=0), 0)  # they differ if `x` is empty

    assert proves(clipped, (4, 8), rules=[eg.rule(clipped)])


SQUARES = {"power": lambda x: x**2, "product": lambda x: x * x, "square": eg.square}


@pytest.mark.parametrize("dtype", [eg.float32, eg.bfloat16])
@pytest.mark.parametrize("in_rule", SQUARES)
def test_each_spelling_of_a_square_matches_the_others(in_rule, dtype):
    @eg.rule(check=False)
    def sign_is_lost(x):
        return eg.sum(SQUARES[in_rule](-x), axis=1), eg.sum(x * x, axis=1)

    for in_code in SQUARES.values():
        fusion = eg.Fusion()
        x = fusion.input((4, 8), dtype)
        fusion.output(written := eg.sum(in_code(-x), axis=1))
        fusion.output(plain := eg.sum(x * x, axis=1))
        egraph = eg.saturate(fusion, rules=[sign_is_lost])
        assert egraph.equal(written, plain)
        assert "elsewhere" not in egraph.why_not(sign_is_lost)


def test_a_square_becomes_a_power_only_for_a_rule_that_needs_it():
    @eg.rule(check=False)
    def any_power(x, c: Constant, n: Extent):
        return x**c + x**n, x**n + x**c, x.shape == (n,)

    fusion = eg.Fusion()
    fusion.output(square := eg.square(fusion.input((8,), eg.float32, name="x")))
    egraph = eg.saturate(fusion, rules=[any_power])
    assert egraph.forms(square) == ["square(x)", "x * x"]
    assert "no rule of yours has `x**2`" in egraph.why_not("square_as_power")
