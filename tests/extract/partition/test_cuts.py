"""Expressions with more reads than one kernel has registers for."""

from functools import reduce

import numpy as np
import pytest

import egfuse as eg
from tests.schedules import fusion_of

CASES = {
    "sum": (lambda *xs: reduce(eg.add, xs), [(64,)] * 70),
    "sum of slices": (lambda x: reduce(eg.add, (x[k] for k in range(70))), [(70, 64)]),
    "reduced sum": (lambda *xs: eg.max(reduce(eg.add, xs), axis=1), [(4, 64)] * 70),
    "concat": (lambda *xs: eg.concat(xs, axis=1), [(2, 16)] * 70),
}


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize("name", CASES)
def test_a_wide_expression_is_right(name, target):
    function, shapes = CASES[name]
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 9, shape, np.int32) for shape in shapes]
    fusion = fusion_of(lambda *xs: [function(*xs)], arrays)
    assert np.array_equal(eg.compile(fusion, target=target)(*arrays), eg.reference(fusion, *arrays))


def test_a_wide_sum_moves_little_more_than_its_tensors():
    fusion = eg.Fusion()
    fusion.output(reduce(eg.add, [fusion.input((1 << 22,), eg.float32) for _ in range(100)]))
    assert sum(kernel.traffic_bytes for kernel in eg.compile(fusion, target="sm_90").kernels) < 1.1 * 101 * 4 * 2**22


def test_reads_that_views_repeat_are_cut_until_they_fit():
    def rotated_minimum(a, b, cos, sin):
        x = eg.maximum(a, b) * a
        low, high = x[..., :20], x[..., 20:]
        return [eg.min(eg.concat([low * cos - high * sin, high * cos + low * sin], axis=-1), axis=0)]

    rng = np.random.default_rng(0)
    arrays = [rng.integers(-5, 5, shape).astype(np.float16) for shape in [(2, 129, 40)] * 2 + [(129, 20)] * 2]
    fusion = fusion_of(rotated_minimum, arrays)
    assert np.array_equal(eg.compile(fusion, target="sim")(*arrays), eg.reference(fusion, *arrays))
