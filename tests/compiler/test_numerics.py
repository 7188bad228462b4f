"""What the default numerics promise: exact quotients before discontinuities, differences of products, and variances."""

import re

import ml_dtypes
import numpy as np
import pytest

import egfuse as eg
from egfuse.extract.planner import Planner

TARGETS = ["cpu", "sim"]
WHOLE = np.arange(1, 257, dtype=np.float32).reshape(16, 16)


def whole_numbers():
    return eg.reshape(eg.arange(1, 257), (16, 16))


PATHS = {
    "limits": lambda q: eg.astype(eg.clip(q, 0, 9999), eg.int64),
    "arithmetic": lambda q: eg.ceil(q * 3 - 1),
    "view and cast": lambda q: eg.floor(eg.astype((q + 0.0).T, eg.float64)),
    "where": lambda q: eg.trunc(eg.where(eg.arange(16) > 3, -q, 0)),
    "concat": lambda q: eg.floor(eg.concat([q, q * 2])),
    "gather": lambda q: eg.floor(eg.take(eg.abs(q), eg.arange(16) % 5, axis=0)),
    "maximum of a row": lambda q: eg.floor(eg.max(q, axis=1)),
    "running minimum": lambda q: eg.floor(eg.cumulative_min(-q, axis=1)),
    "remainder": lambda q: (q + 1) % 1,
    "round": lambda q: eg.round(q - 0.5),
    "sign": lambda q: eg.sign(q - whole_numbers()),
    "comparison": lambda q: q * 2 >= whole_numbers() * 2,
    "argmax": lambda q: eg.argmax(eg.stack([q, eg.astype(whole_numbers(), q.dtype)]), axis=0),
    "output": lambda q: eg.maximum(q - 1, 0).T,
}
QUOTIENTS = {
    "constant": lambda x, d: x / 41,
    "tensor": lambda x, d: x / (d + 0.0),
    "root": lambda x, d: x / eg.sqrt(d * d),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("quotient", QUOTIENTS)
def test_a_whole_quotient_stays_whole_on_every_path(quotient, target):
    def every_path(*pairs):
        quotients = map(QUOTIENTS[quotient], pairs[::2], pairs[1::2])
        return [path(q) for path, q in zip(PATHS.values(), quotients, strict=True)]

    arrays = [array.copy() for _ in PATHS for array in (WHOLE * 41, np.full_like(WHOLE, 41))]
    expected = eg.jit(lambda q: [path(q) for path in PATHS.values()], target="cpu", numerics="strict")(WHOLE)
    for name, got, want in zip(PATHS, eg.jit(every_path, target=target)(*arrays), expected, strict=True):
        np.testing.assert_array_equal(got, want, name)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_arithmetic_before_a_discontinuity_rounds_as_written(dtype, target):
    x, tenth = (WHOLE * 10).astype(dtype), np.full(WHOLE.shape, 0.1, dtype)
    got = eg.jit(lambda x, t, n: eg.sign(x * t - n), target=target)(x, tenth, WHOLE.astype(dtype))
    np.testing.assert_array_equal(got, np.sign(x * tenth - WHOLE.astype(dtype)))


def source(function, *arrays, **options):
    return "".join(kernel.source for kernel in eg.jit(function, target="sim", **options).compile(*arrays).kernels)


def test_a_path_ends_at_a_sum_or_a_transcendental_function():
    def softmax(x):
        weights = eg.exp(x - eg.max(x, axis=1, keepdims=True))
        return weights / eg.sum(weights, axis=1, keepdims=True)

    def exact_divisions(function):
        return source(function, WHOLE, emit="ptx").count("div.rn")

    assert exact_divisions(lambda x: eg.floor(x / 41))
    assert not exact_divisions(softmax)
    assert not exact_divisions(lambda x: eg.floor(eg.sum(softmax(x) * x)))
    assert not exact_divisions(lambda x: eg.floor(eg.tanh(x / 41)))
    assert not exact_divisions(lambda x: eg.isnan(softmax(x)))


DIFFERENCES = {
    "plain": lambda a, b, c, d: a * b - c * d,
    "negated product": lambda a, b, c, d: a * b + -(c * d),
    "negated factor": lambda a, b, c, d: a * b + (-c) * d,
    "view": lambda a, b, c, d: a * b - (c.T * d.T).T,
    "square": lambda a, b, c, d: a * a - eg.square(c),
    "power": lambda a, b, c, d: a * a - c**2,
    "where": lambda a, b, c, d: a * b - eg.where(c > -1, c * d, 0),
    "limit": lambda a, b, c, d: eg.maximum(a * b, 0) - c * d,
    "maximum of a row": lambda a, b, c, d: a * b - eg.max(eg.stack([c * d, c * 0]), axis=0),
    "product with another use": lambda a, b, c, d: (a * b - (p := c * d)) * p,
    "three factors": lambda a, b, c, d: a * b * a - c * d * c,
    "inner product with another use": lambda a, b, c, d: (a * b * a - (p := c * d) * c) * p,
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_a_difference_of_equal_products_is_zero(dtype, target):
    def every_spelling(*arrays):
        return [spelling(*arrays[4 * n : 4 * n + 4]) for n, spelling in enumerate(DIFFERENCES.values())]

    a, b = (np.random.default_rng(0).random((2, 16, 16)) + 0.5).astype(dtype)
    arrays = [array.copy() for _ in DIFFERENCES for array in (a, b, a, b)]
    results = eg.jit(every_spelling, target=target)(*arrays)
    assert not [name for name, result in zip(DIFFERENCES, results, strict=True) if result.any()]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_product_less_its_stored_copy_is_zero(dtype, target):
    a, b, c, d = (np.random.default_rng(0).random((4, 100)) + 0.5).astype(dtype)
    differences = eg.jit(lambda a, b, c, d, p, q: (a * b - p, -q + c * d * c), target=target)
    assert not np.any(differences(a, b, c, d, a * b, c * d * c))


def test_only_a_product_beside_another_loses_its_contraction():
    arrays = [WHOLE.copy() for _ in range(4)]
    assert "fma.rn" in source(lambda a, b, c, d: a * b - (c + d), *arrays, emit="ptx")
    ptx = source(DIFFERENCES["plain"], *arrays, emit="ptx")
    assert "sub.rn.f32" in ptx and not re.search(r"fma|\b(mul|add|sub)\.f32", ptx)  # ptxas may contract those
    assert "fma" not in source(DIFFERENCES["plain"], *arrays)


def one_pass(function, x, target, monkeypatch, split):
    """`function` of `x`, with the one-pass rule and the split taken whatever they cost."""
    wanted = ["one_pass_variance", *["reduce_in_parts"] * split]

    def cheapest(planner, _):
        variants, taken = planner.variants, ()
        for rule in wanted:
            taken += tuple(other for other in variants[taken].choice.alternatives if other.rule == rule)
        assert set(wanted) <= set(variants[taken].choice.rules)
        return variants[taken]

    monkeypatch.setattr(Planner, "cheapest", cheapest)
    return eg.jit(function, target=target)(x)


def hard_rows(length):
    noise = np.random.default_rng(0).standard_normal(length)
    outlier = np.arange(length) == 0
    rows = [noise, 1e4 + noise, -1e6 + noise, 1e4 + np.sort(noise), 1e4 + noise + 300 * outlier, noise + 1e4 * outlier]
    return np.array([*rows, 1e7 + (noise > 2), np.full(length, 1234.567)])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("axis", "split"), [(1, False), (1, True), (0, False), (0, True)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_one_pass_variance_is_accurate_at_any_mean(dtype, axis, split, target, monkeypatch):
    rows = hard_rows(300_007 if target == "cpu" else 5003)
    rows = (rows if dtype is np.float32 else np.clip(rows / 10, -6e4, 6e4)).astype(dtype)
    x = np.ascontiguousarray(rows if axis else rows.T)

    def statistics(x):
        wide = eg.astype(x, eg.float32)
        return eg.mean(wide, axis=axis), eg.var(wide, axis=axis)

    mean, variance = one_pass(statistics, x, target, monkeypatch, split)
    rows = rows.astype(np.float64)
    np.testing.assert_allclose(mean, rows.mean(1), rtol=1e-7, atol=2e-7)
    # Two passes have a sum's usual error, and at best the square of half an ulp of the mean.
    allowed = 5e-6 * rows.var(1) + np.square(np.spacing(mean) / 2)
    np.testing.assert_array_less(abs(variance - rows.var(1)), allowed)
    assert variance[-1] == 0


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("split", [False, True])
def test_one_pass_variance_keeps_infinities_and_nans(split, target, monkeypatch):
    x = np.ones((6, 3001), np.float32)
    x[0, 0], x[1, -1], x[2, 7], x[3, [1, 2000]], x[4, 5] = np.inf, -np.inf, np.nan, (np.inf, -np.inf), 1e30
    mean, deviation = one_pass(lambda x: (eg.mean(x, axis=1), eg.std(x, axis=1)), x, target, monkeypatch, split)
    np.testing.assert_allclose(mean, [np.inf, -np.inf, np.nan, np.nan, 1e30 / 3001, 1], rtol=1e-6)
    np.testing.assert_array_equal(deviation, [np.nan, np.nan, np.nan, np.nan, np.inf, 0])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("scaled", [lambda x: x / 1000, lambda x: x * 1e-3, lambda x: -1e-3 * x])
def test_elements_that_are_scaled_down_do_not_overflow_their_sum(scaled, target):
    x = np.full((8, 1000), 1e36, np.float32)
    total = eg.jit(lambda x: eg.sum(scaled(x), axis=1), target=target)(x)
    np.testing.assert_allclose(total, scaled(x).sum(1), rtol=1e-5)
