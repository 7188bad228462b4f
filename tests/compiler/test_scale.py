"""The CPU on more than 2**31 elements. It needs 7 GB."""

import numpy as np
import pytest

import egfuse as eg

COUNT, PERIOD = 2**31 + 2**20, 251


@pytest.mark.slow
def test_pointwise_reduction_and_gather():
    x = np.tile(np.arange(PERIOD, dtype=np.uint8), COUNT // PERIOD)
    x[-5] = 255
    assert np.array_equal(eg.jit(lambda x: x * 3 + 1)(x), x * 3 + 1)
    assert eg.jit(lambda x: eg.sum(eg.astype(x, eg.int64)))(x) == x.sum(dtype=np.int64)
    assert eg.jit(eg.argmax)(x) == x.size - 5
    index = np.append(np.random.default_rng(0).integers(-x.size, x.size, 1000), np.arange(2**31 - 9, 2**31 + 9))
    assert np.array_equal(eg.jit(eg.take)(x, index), x[index])
