"""Checks of updates, scatters, running sums and random numbers against NumPy, for any target."""

import numpy as np

import egfuse as eg
from egfuse.ir.dtypes import convert, float64
from egfuse.runtime.transfer import to_numpy


def integers(*shape, dtype=np.float32, high=9, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def to_gpu(array):
    import torch

    return (
        torch.tensor(array.flatten().view(np.uint8)).cuda().view(getattr(torch, array.dtype.name)).reshape(array.shape)
    )


def run(function, *arrays, target, **options):
    """The results, the arguments after the call, and the program."""
    placed = [to_gpu(x) if target == "cuda" else x.copy() for x in arrays]
    program = eg.jit(function, target=target, **options).compile(*placed)
    results = program(*placed)
    eg.synchronize()
    results = results if isinstance(results, tuple) else (results,)
    return [to_numpy(x) for x in results], [to_numpy(x) for x in placed], program


def scratch_of(program):
    return [x for kernel in program.kernels for x in kernel.arguments if getattr(x, "role", None) == "scratch"]


def check_updates_in_place(**how):
    def step(x, mean, other):
        new = eg.assign(x, x + other)
        eg.assign(mean, mean + eg.sum(new, axis=1))
        return eg.max(new, axis=1)

    x, mean, other = integers(300, 520), integers(300, seed=1), integers(300, 520, seed=2)
    (result,), (new_x, new_mean, _), program = run(step, x, mean, other, **how)
    np.testing.assert_array_equal(new_x, x + other)
    np.testing.assert_array_equal(new_mean, mean + (x + other).sum(1))
    np.testing.assert_array_equal(result, new_x.max(1))
    assert not scratch_of(program)


def check_a_second_pass_sees_the_old_value(**how):
    def step(x, other):
        new = eg.assign(x, x + other)
        return x - eg.max(new, axis=1, keepdims=True)

    for shape in (300, 520), (3, 40_000):
        x, other = integers(*shape), integers(*shape, seed=1)
        (result,), (new_x, _), _ = run(step, x, other, **how)
        np.testing.assert_array_equal(new_x, x + other)
        np.testing.assert_array_equal(result, x - new_x.max(1, keepdims=True))


def check_every_read_sees_the_old_value(**how):
    def step(x, y, count):
        eg.assign(x, y + x.T)
        eg.assign(y, x)
        eg.assign(count, count + 1)
        return x[::2], y * count

    x, y, count = integers(130, 130), integers(130, 130, seed=1), np.array(2, np.float32)
    results, after, _ = run(step, x, y, count, **how)
    for actual, expected in zip([*results, *after], [x[::2], y * 2, y + x.T, x, 3], strict=True):
        np.testing.assert_array_equal(actual, expected)


def check_a_cache_is_not_copied(**how):
    def step(keys, values, position, row):
        where = position[None, :, None]
        eg.assign(values, eg.scatter_add(values, where, eg.take(values, position, axis=1) + row, axis=1))
        return eg.sum(eg.assign(keys, eg.scatter(keys, where, row, axis=1)), axis=1)

    cache, position, row = integers(4, 500, 32), np.array([17, -1]), integers(4, 2, 32, seed=1)
    (total,), (keys, values, _, _), program = run(step, cache, cache, position, row, **how)
    expected = cache.copy()
    expected[:, position] = row
    np.testing.assert_array_equal(keys, expected)
    np.testing.assert_array_equal(total, expected.sum(1))
    expected[:, position] += 2 * cache[:, position]
    np.testing.assert_array_equal(values, expected)
    assert all(np.prod(buffer.shape) < cache.size / 4 for buffer in scratch_of(program))


def check_scatter_add(**how):
    for dtype in eg.float32, eg.float64, eg.bfloat16, eg.int64, eg.int32, eg.uint8:
        base, values = (convert(integers(n, 16, seed=n), dtype) for n in (5, 3001))
        picks = integers(3001, dtype=np.int64, high=5)
        (result,), _, _ = run(lambda x, i, v: eg.scatter_add(x, i[:, None], v, axis=0), base, picks, values, **how)
        expected = convert(base, eg.int64)
        np.add.at(expected, picks, convert(values, eg.int64))
        np.testing.assert_array_equal(convert(result, float64), convert(convert(expected, dtype), float64))


def check_one_duplicate_wins(**how):
    picks, values = integers(5000, dtype=np.int32, high=7), np.arange(5000) * 0x100000001
    (result,), _, _ = run(lambda i, v: eg.scatter(eg.full(8, -1), i, v), picks, values, **how)
    assert result[7] == -1 and all(result[k] in values[picks == k] for k in range(7))


def check_cumulative_sum(**how):
    for shape, axis in [((70001,), 0), ((3, 1031, 5), 1), ((2100, 48), 1), ((9, 1), 1)]:
        x = integers(*shape)
        (result,), _, _ = run(lambda x, axis=axis: eg.cumulative_sum(x, axis=axis), x, **how)
        np.testing.assert_array_equal(result, x.cumsum(axis))


def check_random_numbers(**how):
    def draw(seed):
        counter = eg.arange(2**32 - 2000, 2**32 + 2001)
        dtypes = eg.float32, eg.bfloat16, eg.float64
        return *(eg.uniform(seed, counter, dtype=dtype) for dtype in dtypes), eg.normal(seed, counter)

    seed = np.array(-(2**62) + 5)
    (*uniforms, normal), _, program = run(draw, seed, **how)
    expected = eg.reference(program.fusion, seed)
    assert [x.tobytes() for x in uniforms] == [x.tobytes() for x in expected[:3]]
    np.testing.assert_allclose(normal, expected[3], atol=1e-4)


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
