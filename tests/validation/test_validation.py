import itertools
import pickle
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import torch

import egfuse as eg
from tests.founding import compiled


def normal(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def gather_inputs(seed):
    random = np.random.default_rng(seed)
    return random.standard_normal((32, 1024), np.float32), random.integers(0, 1024, 32)


def impostor(meant, computed, *arguments, **options):
    """A program for `meant` that gives what `computed` does."""

    class Impostor(eg.Program):
        def __call__(self, *arguments):
            return computed(*arguments)

    return Impostor(eg.compile(eg.jit(meant).trace(*arguments), **options)._stages)


def verdicts(seeds, **options):
    program, _ = compiled("gather_between_reductions", {}, **options)
    return Counter(eg.validate(program, *gather_inputs(seed)).verdict for seed in seeds)


def test_no_false_alarm_on_the_gather_between_reductions():
    counts = verdicts(range(200), target="cpu")
    assert counts["right"] > counts["ill-conditioned"] > 0


def gather(x, index, first=slice(None), second=slice(None)):
    picked = eg.take_along_axis(x / eg.sum(x[:, first], axis=1, keepdims=True), index[:, None], axis=1)
    return eg.sum((x + picked)[:, second], axis=1)


@pytest.mark.parametrize("which", ["first", "second"])
def test_one_element_dropped_from_one_row_is_wrong(which):
    whole, short = eg.jit(gather), eg.jit(lambda x, index: gather(x, index, **{which: slice(1, None)}))

    def faulty(x, index):
        return np.where(np.arange(32) == 5, short(x, index), whole(x, index))

    program, caught = impostor(gather, faulty, *gather_inputs(0)), 0
    for seed in range(50):
        try:
            eg.validate(program, *gather_inputs(seed))
        except eg.Mismatch as mismatch:
            assert mismatch.verdict == "wrong" and "1 of 32 elements: at [5]" in str(mismatch)
            caught += 1
    assert caught >= 45  # an element near 0 is rightly missed


def test_a_row_that_sums_to_nearly_nothing_is_ill_conditioned():
    program, (x, index) = compiled("gather_between_reductions", {}, target="cpu")
    x[7, -1] -= x[7].sum(dtype=np.float64) - 1e-3
    validation = eg.validate(program, x, index)
    assert validation.verdict == "ill-conditioned" and "at [7]" in str(validation)


def test_a_long_sum_has_a_bound_worth_having():
    x = normal(1 << 22)
    assert eg.validate(eg.jit(lambda x: eg.sum(x)).compile(x), x).verdict == "right"
    with pytest.raises(eg.Mismatch):
        eg.validate(impostor(lambda x: eg.sum(x), lambda x: np.asarray(x[: -(1 << 14)].sum()), x), x)


def test_results_that_change_are_told_apart():
    x, calls = normal(8), itertools.count()
    program = impostor(lambda x: -x, lambda x: np.nextafter(-x, np.inf) if next(calls) == 2 else -x, x)
    with pytest.raises(eg.Mismatch, match=r"^different between runs: output 'out0' changed in 8 of 8") as caught:
        eg.validate(program, x)
    assert pickle.loads(pickle.dumps(caught.value)).verdict == "different between runs"


@pytest.mark.parametrize(
    ("meant", "computed", "x"),
    [
        (lambda x: x + 1, lambda x: x, np.array([2**60], np.int64)),
        (lambda x: eg.log(x), lambda x: np.zeros_like(x), np.float32([-1])),
        (lambda x: 1 / x, lambda x: np.float32([-np.inf]), np.float32([0])),
        (lambda x: x * 3, lambda x: x * np.nan, np.float32([1])),
        (lambda x: x * 3 > 1, lambda x: x < 0, np.float32([1])),
        (lambda x: eg.argmax(x * 3), lambda x: np.asarray(0), np.float32([1, 2])),
        (lambda x: eg.exp(x), lambda x: np.exp(x.astype(np.float16)).astype(np.float32), normal(64)),
        (lambda x: x * 3, lambda x: (x * 3)[None], normal(4)),
    ],
)
def test_wrong_results(meant, computed, x):
    with pytest.raises(eg.Mismatch, match=r"^wrong"):
        eg.validate(impostor(meant, computed, x), x)


def quantize(x):
    scale = eg.max(eg.abs(x), axis=1, keepdims=True) / 127
    return eg.astype(eg.round(x / scale), eg.int8)


def gelu(x):
    wide = eg.astype(x, eg.float32)
    return eg.astype(0.5 * wide * (1 + eg.tanh(0.79788 * (wide + 0.044715 * wide**3))), x.dtype)


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (quantize, np.float32),
        (gelu, ml_dtypes.bfloat16),
        (lambda x: eg.where(x * 0.1 * 10 == x, x, -x), np.float32),
        (lambda x: eg.take_along_axis(x, eg.argmax(eg.tanh(x * 9), axis=1, keepdims=True), axis=1), np.float32),
        (lambda x: (eg.floor(eg.exp(eg.log(eg.round(x * x)))), eg.exp(x * 9)), np.float16),
        (lambda x: (eg.var(x + 1000, axis=0), x * 0.7 % 0.1), np.float64),
    ],
)
def test_a_value_may_fall_on_either_side_of_a_jump(function, dtype, target):
    x = normal((16, 256), dtype=dtype)
    assert eg.validate(eg.jit(function, target=target).compile(x), x).verdict in ("right", "ill-conditioned")


def test_tensors_scalars_and_empty_arrays():
    fusion = eg.Fusion()
    fusion.output(eg.sum(fusion.input(("m", "n"), eg.bfloat16) * fusion.scalar(eg.float32), axis=0))
    program = eg.compile(fusion)
    for x in (torch.ones(9, 5, dtype=torch.bfloat16).T, torch.ones(0, 3, dtype=torch.bfloat16)):
        assert eg.validate(program, x, 0.3).verdict == "right"
    with pytest.raises(eg.Error, match="takes a Program"):
        eg.validate(fusion)


if __name__ == "__main__":
    print(verdicts(range(2000), target="cpu"))
