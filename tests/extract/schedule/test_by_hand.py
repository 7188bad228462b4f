"""Hand schedules with bindings, from the steps to the results."""

import numpy as np
import pytest

import egfuse as eg
from egfuse.compiler.pipeline import compile_at_random
from egfuse.extract.random_choices import RandomChoices
from tests.bindings import CASES, check, check_case, scheduled


@pytest.mark.parametrize(("target", "seeds"), [("sim", range(48)), ("cpu", range(48, 80))])
def test_random_bindings_are_obeyed_or_refused(target, seeds):
    assert sum(check(seed, target) for seed in seeds) > len(seeds) / 2


@pytest.mark.parametrize("target", ["sim", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_bindings_decide_the_kernel(name, target):
    check_case(name, target, (37, 300))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (3, 1)])
@pytest.mark.parametrize("name", ["rows", "columns", "elementwise"])
def test_tiny_and_empty_sizes(name, shape):
    fusion, x = scheduled(*CASES[name][:3]), np.ones(shape, np.float32)
    np.testing.assert_array_equal(eg.compile(fusion, target="sim")(x), eg.reference(fusion, x))


def rows(x):
    return eg.sum(x, axis=1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda loops: loops.bind(0, "block"), "one of 'grid', 'cluster'"),
        (lambda loops: loops.bind(4, "grid"), "out of range"),
        (lambda loops: loops.bind(1, "vector"), "constant power of 2 .* and is n: split"),
        (lambda loops: loops.bind(2, "vector"), "constant power of 2 .* and is 3: split"),
        (lambda loops: loops.bind(0, "thread"), "constant from 1 to 1024, and is m"),
        (lambda loops: loops.bind(2, "grid"), "rfactor the other"),
        (lambda loops: loops.bind(0, "cluster"), "not reduced: bind it to 'grid'"),
        (lambda loops: loops.bind(0, "unroll"), "only its reduced loops"),
        (lambda loops: loops.bind(3, "thread"), "bound to 'vector' already"),
        (lambda loops: loops.split(3, 2), "bound to 'vector' already"),
        (lambda loops: loops.merge(2, 3), "bound to 'vector' already"),
        (lambda loops: loops.rfactor([1]), "rfactor first"),
    ],
)
def test_an_illegal_step_says_why_and_changes_nothing(step, message):
    fusion = eg.Fusion()
    loops = fusion.schedule(eg.sum(fusion.input(("m", "n", 3, 4), eg.float32), axis=(1, 2, 3)))
    loops.bind(3, "vector")
    with pytest.raises(eg.Error, match=f"test_by_hand.py.*{message}"):
        step(loops)
    assert repr(loops) == "i0: m, reduce i1: n, reduce i2: 3, reduce i3: 4 (vector)"


@pytest.mark.parametrize(
    ("function", "splits", "kinds", "target", "message"),
    [
        (rows, [(1, 33)], {2: "thread"}, "sm_90", "33 threads cannot fill warps"),
        (rows, [(1, 256)], {2: "thread"}, "sim", "at most 128 threads on sim"),
        (rows, [(1, 8)], {0: "grid", 2: "thread"}, "sm_90", "cannot fill its warps"),
        (rows, [(1, 2)], {2: "cluster"}, "sm_80", "sm_80 has no clusters of 2 blocks.*rfactor"),
        (rows, [(1, 32), (1, 4)], {2: "vector", 3: "thread"}, "cpu", "reduced loops in this order"),
        (rows, [(1, 4), (0, 4)], {1: "vector", 3: "vector"}, "cpu", "only one loop"),
        (rows, [(1, 64), (1, 1024)], {2: "thread", 3: "vector"}, "sm_90", "more registers"),
        (eg.abs, [(0, 4)], {1: "vector"}, "cpu", "reorder them"),
        (lambda x: x * 1, [], {0: "grid"}, "cpu", "nothing of this tensor to compute"),
    ],
)
def test_what_no_kernel_can_do_is_refused(function, splits, kinds, target, message):
    fusion = scheduled(function, splits, kinds, (64, 1 << 16))
    with pytest.raises(eg.Error, match=rf"the hand schedule \[.*\]: .*{message}"):
        eg.compile(fusion, target=target)


@pytest.mark.parametrize("seed", range(6))
def test_a_second_pass_joins_a_bound_kernel(seed):
    def centred(x):
        return (largest := eg.max(x, axis=1)), x - largest[:, None]

    x = np.random.default_rng(seed).standard_normal((5, 768), np.float32)
    fusion = scheduled(centred, [(1, 32), (1, 2)], {2: "cluster", 3: "thread"}, x.shape)
    program = compile_at_random(
        fusion, RandomChoices(seed, terms=False, schedules=True) if seed else None, target="sim"
    )
    assert "clusters of 2" in program.kernels[0].schedule and (seed or len(program.kernels) == 1)
    np.testing.assert_array_equal(program(x), eg.reference(fusion, x))


def test_a_reduced_loop_reaches_the_grid_by_rfactor():
    fusion = eg.Fusion()
    fusion.output(total := eg.sum(fusion.input((4096,), eg.float32)))
    loops = fusion.schedule(total)
    loops.split(0, 8, inner=False)
    loops.rfactor([1]).bind(0, "grid")
    program = eg.compile(fusion, target="sim")
    assert "; 8 blocks of 1 x" in program.kernels[0].schedule
    assert program(np.arange(4096, dtype=np.float32)) == 4095 * 2048


@pytest.mark.parametrize("reader", [eg.sum, lambda y: y[1:, ::2], lambda y: eg.take(y, eg.arange(2), axis=0)])
def test_no_rule_goes_round_a_bound_stage(reader):
    fusion, x = eg.Fusion(), np.ones((64, 4096), np.float32)
    fusion.output(reader(tripled := fusion.input(x.shape, eg.float32) * 3))
    fusion.schedule(tripled).bind(0, "grid")
    program = eg.compile(fusion, target="cpu")
    assert "i0: 64 (grid)" in program.kernels[0].schedule
    np.testing.assert_array_equal(program(x), eg.reference(fusion, x))


def test_bindings_are_saved_and_key_the_cache(tmp_path):
    for kind, shown in ("vector", "vectors of 2"), ("unroll", "of 2 steps"):
        scheduled(rows, [(1, 2)], {2: kind}, (8, 64)).save(tmp_path / "fusion.json")
        (kernel,) = eg.compile(eg.load(tmp_path / "fusion.json"), target="cpu").kernels
        assert f"({kind})" in kernel.schedule and shown in kernel.schedule


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_one_value_of_a_reduction_that_is_stored_alone_is_read_at_its_own_index(target):
    """The hand schedule has the variance stored without the mean. Its reader's two loops must not become one."""
    fusion = eg.Fusion()
    variance = eg.var(fusion.input((4096, 64), eg.float32), axis=0)
    fusion.output(fusion.input((512, 64), eg.float32) - variance)
    fusion.schedule(variance)
    x, y = (np.random.default_rng(rows).standard_normal((rows, 64), np.float32) for rows in (4096, 512))
    np.testing.assert_allclose(eg.compile(fusion, target=target)(x, y), y - x.var(axis=0), atol=1e-5)
