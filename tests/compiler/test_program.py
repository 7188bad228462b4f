import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import egfuse as eg
from egfuse.compiler.pipeline import compile_at_random
from egfuse.extract.random_choices import RandomChoices
from egfuse.runtime import driver
from egfuse.runtime.compilers.llvm import compile_ptx

X = np.arange(70, dtype=np.float32).reshape(7, 10)
TARGETS = pytest.mark.parametrize("target", ["cpu", "sim"])


def scaled_sums(shape=("m", "n")):
    fusion = eg.Fusion()
    fusion.output(eg.sum(fusion.input(shape, eg.float32, name="x"), axis=1) * fusion.scalar(eg.float32, name="scale"))
    return fusion


@TARGETS
def test_sizes_and_layouts_change_between_calls(target):
    program = eg.compile(scaled_sums(), target=target)
    for x in (X, X[:6], X, X.T, X[:, 1:], X[:0], X[:, :0]):
        np.testing.assert_array_equal(program(x, 0.5), x.sum(1) / 2)


def test_alignment_is_checked_at_each_call():
    program, memory = eg.compile(scaled_sums((4, 64)), target="sim"), np.arange(260, dtype=np.float32)
    for start in (0, 1, 4, 2):
        x = memory[start : start + 256].reshape(4, 64)
        np.testing.assert_array_equal(program(x, 1), x.sum(1))


@TARGETS
def test_scalars_of_every_kind(target):
    values = {
        eg.bool: True,
        eg.int8: -3,
        eg.uint8: 200,
        eg.int64: -(2**40),
        eg.bfloat16: 1.5,
        eg.float16: np.float32(2),
    }
    values |= {eg.float32: 1e300, eg.float64: 0.1}
    fusion = eg.Fusion()
    for dtype in values:
        fusion.output(eg.full(2, fusion.scalar(dtype), dtype=dtype))
    program = eg.compile(fusion, target=target)
    results = program(*values.values())
    assert [r.tolist()[1] for r in results] == [True, -3, 200, -(2**40), 1.5, 2, np.inf, 0.1]
    assert results[4].dtype == ml_dtypes.bfloat16
    with pytest.raises(eg.Error, match="300 does not fit in int8"):
        program(*(values | {eg.int8: 300}).values())
    with pytest.raises(eg.Error, match=r"int8, and is of type float"):
        program(*(values | {eg.int8: 3.0}).values())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((X,), "takes 2 arguments"),
        ((X.astype(np.float64), 1.0), "'x' must have the dtype float32, and has float64"),
        ((X[0], 1.0), "'x' must have the shape"),
        ((X.tolist(), 1.0), "'x' must be an array, and is of type list"),
        ((X, X), "'scale' must be a number"),
    ],
)
def test_bad_arguments_after_good_ones(arguments, cause):
    program = eg.compile(scaled_sums())
    program(X, 1.0)
    with pytest.raises(eg.Error, match=cause):
        program(*arguments)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tagret": "cpu"}, "no option 'tagret'"),
        ({"target": "gpu"}, "'gpu'"),
        ({"emit": "llvm"}, "'llvm'"),
        ({"numerics": None}, "numerics"),
        ({"without": ["nothing"]}, "nothing"),
        ({"without": 3}, "names of rules"),
        ({"rules": [len]}, "rule"),
        ({"target": "sm_99", "emit": "ptx"}, "no architecture sm_99"),
        ({"target": "sm_130"}, "no architecture sm_130"),
        ({"target": "sm_70"}, "sm_80 or later"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(eg.Error, match=cause):
        eg.compile(scaled_sums(), **options)


def test_cuda_with_no_gpu():
    if driver.has_gpu():
        pytest.skip("there is a GPU")
    with pytest.raises(eg.Error, match="no GPU"):
        eg.compile(scaled_sums(), target="cuda")


@pytest.mark.parametrize(("emit", "mark"), [("cuda", "__global__"), ("ptx", ".target sm_90")])
def test_an_architecture_is_compiled_for_and_not_run(emit, mark):
    program = eg.compile(scaled_sums(), target="sm_90", emit=emit)
    small, large = program.specialize(m=7, n=10), program.specialize(m=8192, n=4096)
    assert mark in program.kernels[0].source and small.estimate_us < large.estimate_us
    report = str(large.explain())
    assert (
        large.kernels[0].schedule.splitlines()[0] in report
        and f"{large.kernels[0].traffic_bytes / 1e6:.1f} MB" in report
    )
    with pytest.raises(eg.Error, match="only compiled"):
        program(X, 1.0)


@TARGETS
def test_a_bad_index_raises_at_once(target):
    take = eg.jit(lambda x, index: eg.take(x, index, axis=0), target=target)
    for _ in range(2):
        np.testing.assert_array_equal(take(X, np.array([6, -7])), X[[6, 0]])
        with pytest.raises(eg.Error, match=r"take.*test_program\.py"):
            take(X, np.array([0, 7]))


def test_a_program_keeps_the_fusion_as_it_was():
    fusion = scaled_sums()
    program = eg.compile(fusion)
    fusion.output(fusion.input(3, eg.int8))
    np.testing.assert_array_equal(program(X, 1.0), X.sum(1))


def test_random_choices_give_other_schedules():
    programs = [
        compile_at_random(scaled_sums((7, 10)), RandomChoices(seed, True, True), target="sim") for seed in range(4)
    ]
    assert len({program.kernels[0].source for program in programs}) > 1
    assert all(np.array_equal(program(X, 1.0), X.sum(1)) for program in programs)


@pytest.fixture(scope="module")
def flips():
    fusion = eg.Fusion()
    x = fusion.input(8, eg.float32)
    fusion.output(eg.flip(x) * 2)
    fusion.output(x)
    return eg.compile(fusion)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize(
    "where", [(slice(8, 16), slice(16, 24)), (slice(8, 24, 2), slice(9, 24, 2)), (slice(8), slice(9, 17))]
)
def test_out(flips, make, where):
    memory = make(np.arange(24, dtype=np.float32))
    out = tuple(memory[part] for part in where)
    results = flips(memory[:8], out=out)
    assert all(result is given for result, given in zip(results, out, strict=True))
    assert [array.tolist() for array in out] == [list(range(14, -1, -2)), list(range(8))]


def test_bad_out(flips):
    x, a, b = np.ones((3, 8), np.float32)
    for out, cause in [
        (a, "each of the 2 outputs"),
        ((a, a[::-1]), r"out\[0\] and out\[1\] overlap"),
        ((a, np.broadcast_to(b[0], 8)), "overlaps itself"),
        ((a, np.broadcast_to(b, 8)), "read-only"),
        ((a, b[:4]), r"must be float32\[8\], and is float32\[4\]"),
        ((a, b.view(np.int32)), "and is int32"),
    ]:
        with pytest.raises(eg.Error, match=cause):
            flips(x, out=out)
    assert (a == 1).all()


@pytest.mark.parametrize(("target", "written_for"), [("sm_88", "sm_87"), ("sm_120", "sm_120")])
def test_ptx_is_for_the_last_known_architecture(target, written_for, capfd):
    fusion = eg.Fusion()
    fusion.output(eg.sum(fusion.input((64, 100), eg.float32), axis=1))
    (kernel,) = eg.compile(fusion, target=target, emit="ptx").kernels
    assert f".target {written_for}\n" in kernel.source
    assert ".target sm_121\n" in compile_ptx("", 130)  # for a GPU that is later than any we know
    assert not capfd.readouterr().err


@pytest.mark.parametrize("emit", ["cuda", "ptx"])
def test_a_missing_cuda_extra_is_named(emit):
    script = f"""
import sys
sys.modules["cuda"] = None
import egfuse as eg
fusion = eg.Fusion()
fusion.output(eg.tan(fusion.input((37,), eg.float32)))
try:
    eg.compile(fusion, target="sm_90", emit={emit!r})
except eg.Error as error:
    print(error)
"""
    root = Path(eg.__file__).parents[1]
    assert "install egfuse[cuda]" in subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)


def test_a_warm_call_with_out_notices_overlap_and_read_only_memory():
    fusion = eg.Fusion()
    x = fusion.input((64,), eg.float32)
    fusion.output(x[::-1] + 1)
    fusion.output(-x)
    program, memory = eg.compile(fusion), np.zeros((3, 64), np.float32)
    x, first, second = memory
    for out in [(first, second), (first, second), (x, second), (second, first), (memory.ravel()[32:96], second)]:
        x[:] = values = np.arange(64)
        assert all(found is given for found, given in zip(program(x, out=out), out, strict=True))
        np.testing.assert_equal(out, (values[::-1] + 1, -values))
    frozen = second.view()
    frozen.flags.writeable = False
    for arguments, out, cause in [
        ([x], (first, first), "overlap"),
        ([x], (first, frozen), "read-only"),
        ([x, first], second, "each of the 2 outputs"),
    ]:
        program(x, out=(first, second))
        with pytest.raises(eg.Error, match=cause):
            program(*arguments, out=out)
