"""Updates of arguments, scatters, running sums and random numbers."""

import math

import numpy as np
import pytest

import egfuse as eg
from egfuse.runtime.compilers.nvrtc import compile_cuda
from tests.effects import CHECKS, integers, scratch_of


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_matches_numpy(check, target):
    check(target=target)


@eg.jit
def accumulate(total, x):
    eg.assign(total, total + x)


def test_an_argument_that_overlaps_is_read_as_it_was():
    accumulate(np.zeros(9984, np.float32), np.zeros(9984, np.float32))
    for _ in range(2):
        memory = integers(10_000)
        expected = memory[16:] + memory[:-16]
        accumulate(memory[16:], memory[:-16])
        np.testing.assert_array_equal(memory[16:], expected)


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_strided_arguments_are_updated_where_they_lie(target):
    @eg.jit(target=target)
    def swap(a, b):
        eg.assign(a, eg.flip(b) + eg.flip(a))
        eg.assign(b, a)

    memory = integers(200)
    old = memory.copy()
    swap(memory[::-2], memory[::2])
    np.testing.assert_array_equal(memory[::-2], (old[::2] + old[::-2])[::-1])
    np.testing.assert_array_equal(memory[::2], old[::-2])
    with pytest.raises(eg.Error, match="overlap, and the call writes"):
        swap(memory[:100], memory[50:150])


def test_what_cannot_be_written_is_refused():
    x = integers(8)
    accumulate(x, x)
    x.flags.writeable = False
    with pytest.raises(eg.Error, match="'total' is read-only"):
        accumulate(x, integers(8))
    with pytest.raises(eg.Error, match="overlaps itself"):
        accumulate(np.lib.stride_tricks.as_strided(integers(1), (8,), (0,)), x)
    fusion = eg.Fusion()
    a = fusion.input((4,), eg.float32)
    for value, into, message in (a, a + 1, "only an array input"), (a[1:], a, "shape"), (a > 0, a, "dtype"):
        with pytest.raises(eg.Error, match=message):
            fusion.output(value, into=into)
    fusion.output(-a, into=a)
    with pytest.raises(eg.Error, match="twice"):
        fusion.output(a, into=a)


def test_threads_lose_no_addition():
    picks = integers(1 << 21, dtype=np.int32, high=3)
    counts = eg.jit(lambda i: eg.scatter_add(eg.zeros(3), i, 1))(picks)
    np.testing.assert_array_equal(counts, np.bincount(picks))


def test_scatters_in_a_chain_share_one_buffer():
    x, picks = integers(500), np.array([3, 4])
    program = eg.jit(lambda x, i: eg.scatter_add(eg.scatter(x * 2, i, 1), i + 1, 2)).compile(x, picks)
    assert program(x, picks)[3:6].tolist() == [1, 3, 2 * x[5] + 2]
    assert not scratch_of(program)


def every_effect():
    fusion = eg.Fusion()
    x, picks = fusion.input(("n", 8), eg.float32), fusion.input((6, 1), eg.int64)
    counts = fusion.input((8,), eg.int64)
    fusion.output(eg.cumulative_sum(eg.scatter_add(x, picks, x[:1], axis=0), axis=0))
    fusion.output(x * eg.uniform(picks[0, 0], eg.arange(8)), into=x)
    fusion.output(eg.scatter_add(counts, picks[:, 0], 1), into=counts)
    return fusion


def test_files_validation_and_symbolic_sizes(tmp_path):
    every_effect().save(tmp_path / "fusion.json")
    program = eg.compile(eg.load(tmp_path / "fusion.json"))
    assert program.fusion.roots == every_effect().roots
    for rows in 5, 1025, 4000:
        x = integers(rows, 8)
        arguments = x.copy(), integers(6, 1, dtype=np.int64, high=5), np.zeros(8, np.int64)
        assert eg.validate(program, *arguments).verdict == "right"
        np.testing.assert_array_equal(arguments[0], x)


@pytest.mark.parametrize("capability", [80, 90])
def test_a_gpu_reads_coherently_what_it_writes(capability):
    kernels = eg.compile(every_effect(), target=f"sm_{capability}").specialize(n=64).kernels
    sources = "".join(kernel.source for kernel in kernels)
    assert "load_coherent" in sources and "red.global.add.u64" in sources
    assert all(compile_cuda(kernel.source, capability) for kernel in kernels)


def test_random_numbers_have_their_distributions():
    count = 1 << 18
    draw = eg.jit(lambda seed: (eg.uniform(seed, eg.arange(count)), eg.normal(seed + 1, eg.arange(count))))
    (uniform, normal), (other, _) = draw(np.int64(0)), draw(np.int64(1))
    assert uniform.min() >= 0 and uniform.max() < 1
    ranks = (1 + np.vectorize(math.erf)(normal / math.sqrt(2))) / 2
    for a, b in (uniform, np.roll(uniform, 1)), (uniform, np.roll(uniform, 1024)), (uniform, other), (uniform, ranks):
        cells = np.histogram2d(a, b, 32, [[0, 1], [0, 1]])[0]
        chi_squared = ((cells - count / 1024) ** 2).sum() / (count / 1024)
        assert abs(chi_squared - 1023) < 4 * math.sqrt(2 * 1023)
