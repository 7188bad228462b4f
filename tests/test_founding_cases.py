"""The public nvFuser failures that egfuse began from. On "sim", a call that returns has also had no race."""

import math
from collections import Counter

import numpy as np
import pytest

import egfuse as eg
from egfuse.extract.loops.body import Apply, Read
from egfuse.simulator.regions import GlobalMemory
from tests.founding import compiled, example

TARGETS = pytest.mark.parametrize("target", ["cpu", "sim"])
PLANNED = pytest.mark.parametrize("target", ["cpu", "sim", "sm_80", "sm_90"])
PEEL = pytest.mark.parametrize("without", [(), ("peel",)], ids=["peel", "no-peel"])
ROWS = pytest.mark.parametrize("sizes", [{"m": 3, "n": 12288}, {"m": 37, "n": 129}], ids=["wide", "odd"])


def scalars_of(program):
    (kernel,) = program._stages.plan(program._request_shown()).kernels
    return [scalar.kind for body, _ in kernel.bodies for scalar in body.scalars]


def small_integers(*shape):
    """Floats whose sums are exact in any order. None is 0, so any that is dropped or repeated shows."""
    return np.random.default_rng(0).integers(1, 9, shape).astype(np.float32)


@pytest.fixture
def elements_read(monkeypatch):
    """How many elements the simulator has loaded from the array at each address."""
    counts, read = Counter(), GlobalMemory.read

    def counting(memory, access):
        bits = read(memory, access)
        counts[memory.region.address] += bits.size
        return bits

    monkeypatch.setattr(GlobalMemory, "read", counting)
    return counts


@TARGETS
def test_the_gather_is_one_kernel_and_right(target):
    program, (x, index) = compiled("gather_between_reductions", {}, target=target)
    assert (x.shape, x.dtype, index.shape, index.dtype) == ((32, 1024), np.float32, (32,), np.int64)
    assert len(program.kernels) == 1
    eg.validate(program, x, index)
    x = small_integers(32, 1024)
    total = x.sum(1, dtype=np.float64)
    for picks in (index, index - 1024):
        np.testing.assert_allclose(program(x, picks), total + 1024 * x[np.arange(32), index] / total, rtol=2e-6)
    with pytest.raises(eg.Error, match="out of range"):
        program(x, index + 1024)


@PLANNED
def test_the_gather_moves_x_once(target):
    program, (x, _) = compiled("gather_between_reductions", {}, target=target)
    (kernel,) = program.kernels
    assert x.nbytes <= kernel.traffic_bytes <= x.nbytes * 1.05


def test_the_gather_loads_each_element_once(elements_read):
    program, (x, index) = compiled("gather_between_reductions", {}, target="sim")
    program(x, index)
    (kernel,) = program.kernels
    picked = kernel.blocks * kernel.binary.threads  # each thread may load its row's pick
    assert x.size <= elements_read[x.ctypes.data] <= x.size + picked < 1.5 * x.size


@TARGETS
@PEEL
@ROWS
def test_the_squeeze_is_one_kernel_and_right(target, without, sizes):
    program, (t0, t1, t2) = compiled("squeeze", sizes, target=target, without=without)
    np.testing.assert_array_equal(program(t0, t1, t2), ((t0[:, :, None] - t1) * t2)[0], strict=True)
    assert len(program.kernels) == 1


def at_full_size(name, **options):
    """Traced on arrays that are never touched, and so take no memory."""
    sizes = {3: 2048, 5: 12288, 1: 1}
    small = example(name)["example_arguments"](m=3, n=5)
    arguments = [np.empty([sizes[extent] for extent in x.shape], x.dtype) for x in small]
    return eg.compile(example(name)[name].trace(*arguments), **options)


@PLANNED
@PEEL
@pytest.mark.parametrize(("name", "bytes_an_element"), [("squeeze", 4 + 4), ("transformer_segment", 5 + 14)])
def test_at_full_size_one_kernel_moves_each_byte_once(target, without, name, bytes_an_element):
    (kernel,) = at_full_size(name, target=target, without=without).kernels
    assert kernel.traffic_bytes == pytest.approx(2048 * 12288 * bytes_an_element, rel=0.01)


@TARGETS
@PEEL
@ROWS
def test_the_segment_is_one_kernel_and_right(target, without, sizes):
    program, arguments = compiled("transformer_segment", sizes, target=target, without=without)
    assert eg.validate(program, *arguments).verdict == "right" and len(program.kernels) == 1
    mask, x, residual, gamma, beta, mean, rstd = (array.astype(np.float64) for array in arguments)
    c = residual + x * mask * 1.11111 - mean[:, :, None]
    expected = np.broadcast_to(gamma, x.shape), c, np.broadcast_to(rstd, x.shape), c, c * rstd
    *results, y = program(*arguments)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.astype(np.float64), wanted, atol=1e-5, strict=True)
    np.testing.assert_allclose(y.astype(np.float64), (c * rstd * gamma + beta)[0], rtol=2**-8, atol=1e-5, strict=True)


@TARGETS
def test_the_segment_returns_two_views_and_two_separate_cs(target):
    program, arguments = compiled("transformer_segment", {"m": 8, "n": 256}, target=target)
    gamma, c, rstd, c_again, *_ = program(*arguments)
    assert gamma.strides[1:] == (0, 2) and np.shares_memory(gamma, arguments[3])
    assert rstd.strides[1:] == (4, 0) and np.shares_memory(rstd, arguments[6])
    assert c.tobytes() == c_again.tobytes() and not np.shares_memory(c, c_again)
    assert c.flags.writeable and c_again.flags.writeable


@PLANNED
def test_the_segment_computes_c_once(target):
    kinds = scalars_of(at_full_size("transformer_segment", target=target))
    assert sum(isinstance(kind, Apply) and kind.op == "subtract" for kind in kinds) == 1
    reads = Counter(kind.buffer.name for kind in kinds if isinstance(kind, Read))
    assert len(reads) == 7 and set(reads.values()) == {1}


def test_the_extents_of_the_rfactor():
    partial = example("rfactor")["partial"]
    for m in range(30):
        for n in range(30):
            assert [e.evaluate(m=m, n=n) for e in partial.extents] == [math.ceil(m / 3), 3 * math.ceil(n / 4), 4]


@TARGETS
def test_the_rfactor_is_right_for_every_m_and_n(target):
    program = eg.compile(example("rfactor")["fusion"], target=target)
    for m, n in [*((m, n) for m in range(11) for n in range(14)), (100, 257), (64, 64)]:
        x = small_integers(m, n)
        assert program(x) == x.sum(), (m, n)
    assert all("by hand" in kernel.schedule for kernel in program.kernels)


@TARGETS
@pytest.mark.parametrize("n", [2, 33, 128])
def test_a_matrix_and_its_transpose(target, n):
    x = np.arange(n * n, dtype=np.float32).reshape(n, n) % 251
    symmetric = eg.jit(lambda x: x + x.T, target=target)
    np.testing.assert_array_equal(symmetric(x), x + x.T)
    assert len(symmetric.compile(x).kernels) == 1
    crossed = eg.jit(lambda x: x - eg.sum(x, axis=0)[:, None] + eg.sum(x + x.T, axis=1), target=target)
    np.testing.assert_array_equal(crossed(x), x - x.sum(0)[:, None] + (x + x.T).sum(1))


@TARGETS
@pytest.mark.parametrize("n", [31, 256])
def test_a_square_layer_norm_backward(target, n):
    program, arguments = compiled("layer_norm_backward", {"m": n, "n": n}, target=target)
    dy, x, mean, rstd, gamma = (array.astype(np.float64) for array in arguments)
    normalized, scaled = (x - mean) * rstd, dy * gamma
    dx = (scaled - scaled.mean(1)[:, None] - normalized * (scaled * normalized).mean(1)[:, None]) * rstd
    for result, wanted in zip(program(*arguments), (dx, (dy * normalized).sum(0), dy.sum(0)), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-4)
    assert len(program.kernels) <= 2


@TARGETS
@pytest.mark.parametrize(("a", "b"), [(5, 64), (64, 5), (1, 7), (16, 16)])
def test_one_broadcast_resolved_to_two_sizes(target, a, b):
    def both(x, first, second):
        column = eg.sum(x, axis=1, keepdims=True)
        return column + first, column * second, eg.sum(column - first, axis=1) + eg.max(column + second, axis=1)

    x, first, second = small_integers(9, 12), small_integers(9, a), small_integers(9, b)
    column = x.sum(1, keepdims=True)
    expected = column + first, column * second, (column - first).sum(1) + (column + second).max(1)
    for result, wanted in zip(eg.jit(both, target=target)(x, first, second), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
