"""Faults that the fuzzer found, and right results that `validate` once called wrong, each at its smallest."""

import math

import ml_dtypes
import numpy as np
import pytest

import egfuse as eg
from egfuse.compiler.pipeline import compile_at_random
from egfuse.extract.random_choices import RandomChoices
from tests.fuzz.case import Call, Case, Settings
from tests.fuzz.check import check
from tests.fuzz.oracle import Failure, Oracle


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pick(x, indices):
    return eg.take_along_axis(x, indices, axis=1)


@pytest.mark.parametrize(
    ("target", "function"),
    [
        ("cpu", lambda x, y, z, i: (product := x * y, product + z, pick(product + z, i))),
        ("cpu", lambda x, y, z, i: (product := x * y, pick(product, i) + z[:, :4])),
        ("sim", lambda x, y, z, i: (quotient := x / y, pick(quotient, i))),
    ],
)
def test_a_picked_value_has_the_bits_of_its_other_uses(target, function):
    fusion = eg.Fusion()
    arrays = [*(normal(32, 64, seed=seed) for seed in range(3)), np.random.default_rng(0).integers(0, 64, (32, 4))]
    for result in function(*(fusion.input(array.shape, array.dtype) for array in arrays)):
        fusion.output(result)
    check(Case(fusion, (Call.of(*arrays),)), target)


def test_bound_loops_of_one_element():
    fusion = eg.Fusion()
    fusion.output(total := eg.sum(fusion.input((1, 1), eg.float64), axis=1))
    loops = fusion.schedule(total)
    loops.reorder([1, 0])
    loops.split(1, 5, inner=False)
    for loop, factor, kind in (0, 96, "thread"), (0, 2, "unroll"), (4, 32, "thread"):
        loops.split(loop, factor)
        loops.bind(loop + 1, kind)
    assert eg.compile(fusion, target="cpu")(np.full((1, 1), 3.0)).tolist() == [3]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: eg.pow(-2.0, x / 3 * 3), [1, 2, 5, 7, 11, 13, 14]),
        (lambda x: eg.pow(eg.tanh(x), np.nan), [12]),
        (lambda x: eg.copysign(1.0, -eg.sqrt(x) + eg.log(x)), [-1]),
        (lambda x: eg.signbit(eg.cumulative_max(x)), [0.0, -0.0, 0.0, -0.0]),
    ],
)
def test_what_rounding_or_an_open_sign_decides_is_not_wrong(function, x):
    x = np.array(x, np.float32)
    assert eg.validate(eg.jit(function).compile(x), x).verdict in ("right", "ill-conditioned")


def test_equal_addends_may_drift():
    """0.1 is rounded the same way at each step of a chain, which is a right order for a sum."""
    fusion, x, picks = eg.Fusion(), np.full(12_000, 0.1, np.float32), np.zeros(12_000, np.int64)
    values = fusion.input(x.shape, x.dtype)
    fusion.output(eg.sum(values, keepdims=True))
    fusion.output(eg.scatter_add(eg.zeros(1), fusion.input(picks.shape, picks.dtype), values))
    oracle = Oracle(fusion, [x, picks], {}, "strict")
    oracle.judge([x.cumsum()[-1:]] * 2)
    with pytest.raises(Failure, match="wrong"):
        oracle.judge([x[100:].cumsum()[-1:]] * 2)
    wide = np.full(12_000, 1.0319)
    assert eg.validate(eg.jit(lambda x: eg.cumulative_sum(x)).compile(wide), wide).verdict == "right"


def test_an_angle_may_fall_on_either_side_of_its_jump():
    y, x = np.array([-1e-7], np.float32), np.array([-1], np.float32)
    fusion = eg.Fusion()
    given = [fusion.input((1,), eg.float32) for _ in range(2)]
    fusion.output(eg.atan2(given[0] + 1000 - 1000, given[1]))
    Oracle(fusion, [y, x], {}, "strict").judge([np.array([np.pi], np.float32)])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_rounded_value_may_take_either_sign_of_a_nan(sign):
    fusion, x, y = eg.Fusion(), np.array([0.3], np.float32), np.array([-np.nan], np.float32)
    given = [fusion.input((1,), eg.float32) for _ in range(2)]
    fusion.output(eg.copysign(given[0] + 1000 - 1000, eg.floor(given[1])))
    oracle = Oracle(fusion, [x, y], {}, "strict")
    for size in 0.2999, 0.3001:
        oracle.judge([np.array([sign * size], np.float32)])
    with pytest.raises(Failure, match="wrong"):
        oracle.judge([np.array([sign * 1.0], np.float32)])


def test_a_sum_of_doubles_down_columns_is_judged_by_its_exact_value():
    x = np.tile([[0.1], [0.3]], (50_000, 2))
    fusion = eg.Fusion()
    fusion.output(eg.sum(fusion.input(x.shape, eg.float64), axis=0))
    Oracle(fusion, [x], {}, "strict").judge([np.full(2, math.fsum(x[:, 0]))])


def test_a_float64_that_is_stored_as_float16_behind_a_branch():
    """LLVM joined its two roundings into a call of `__truncdfhf2`, which the linker did not find."""

    def function(halves, doubles):
        whole = doubles // 2
        eg.flip(halves, 0)[eg.astype(whole, eg.int64) % 1] = whole
        return halves

    assert eg.jit(function)(np.zeros(1, np.float16), np.array([7.0])).tolist() == [3]


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_an_extent_that_is_negative_at_some_sizes_of_a_class(target):
    fusion = eg.Fusion()
    x = fusion.input(("rows", 2), eg.float32)
    fusion.output(fusion.input((x.shape[0] - 9, 2), eg.float32) + x[:1])
    check(Case(fusion, tuple(Call.of(normal(rows, 2), normal(rows - 9, 2)) for rows in (10, 12, 16))), target)


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_a_long_sweep_beside_a_short_sort_is_not_unrolled(target):
    fusion, arrays = eg.Fusion(), (normal(5), np.random.default_rng(0).integers(0, 5, 1030))
    x, picks = (fusion.input(array.shape, array.dtype) for array in arrays)
    fusion.output(eg.take(eg.sort(x), picks))
    for seed in range(3):
        program = compile_at_random(fusion, RandomChoices(seed, schedules=True), target=target)
        np.testing.assert_array_equal(program(*arrays), np.sort(arrays[0])[arrays[1]])
        assert all(kernel.source.count("\n") < 3000 for kernel in program.kernels)


def test_a_product_with_few_rows_shares_no_thin_kernel_with_a_sort():
    fusion = eg.Fusion()
    x, w = (fusion.input(shape, eg.bfloat16) for shape in ((1, 64), (16, 64)))
    fusion.output(eg.sort(x @ w.T))
    arrays = [normal(*shape).astype(ml_dtypes.bfloat16) for shape in ((1, 64), (16, 64))]
    for seed in range(3):
        settings = Settings(random_schedules=True, few_schedules=True, tensor_cores=True, choice_seed=seed)
        check(Case(fusion, (Call.of(*arrays),), settings), "sim")


@pytest.mark.parametrize(("shape", "dtype"), [((32, 6, 8), ml_dtypes.bfloat16), ((1, 8, 256), np.int16)])
def test_a_lone_reduction_has_a_schedule_where_no_vector_fits(shape, dtype):
    x = (100 * np.random.default_rng(0).standard_normal(shape)).astype(dtype)
    fusion = eg.Fusion()
    fusion.output(eg.argmax(fusion.input(shape, x.dtype.name), axis=1))
    np.testing.assert_array_equal(eg.compile(fusion, target="sim")(x), x.argmax(axis=1))
