"""Long chains of ops are traced, saved, loaded, compiled and run, in time and memory that are in proportion."""

import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from graphlib import CycleError

import numpy as np
import pytest

import egfuse as eg
from egfuse.ir.terms import postorder
from tests.processes import peak_mb

POINTWISE = [
    lambda xp, x, y, c: xp.tanh(x),
    lambda xp, x, y, c: x * (c + 0.5),
    lambda xp, x, y, c: x + y,
    lambda xp, x, y, c: xp.maximum(x, -c),
]
STEPS = {
    "pointwise": POINTWISE,
    "views": [
        lambda xp, x, y, c: x.T,
        lambda xp, x, y, c: xp.flip(x, 0),
        lambda xp, x, y, c: xp.roll(x, 3, 1),
        lambda xp, x, y, c: xp.reshape(x, (48, -1)),
        lambda xp, x, y, c: xp.reshape(x, (-1, 96)),
    ],
    "reductions": [*POINTWISE * 12, lambda xp, x, y, c: x - xp.max(x, axis=1, keepdims=True)],
}
ARRAYS = np.random.default_rng(0).standard_normal((2, 96, 128), np.float32)


def chain(xp, kind, count, x, y):
    """With egfuse or NumPy as `xp`."""
    rng = random.Random(1)
    for _ in range(count):
        x = rng.choice(STEPS[kind])(xp, x, y, rng.random())
    return x


def through_a_file(kind, count, path):
    fusion = eg.Fusion()
    fusion.output(chain(eg, kind, count, *(fusion.input(array.shape, eg.float32) for array in ARRAYS)))
    fusion.save(path)
    return eg.load(path)


def cost(kind, count, target, path):
    """The processor's seconds and the megabytes that it takes, once everything is imported."""
    eg.compile(through_a_file(kind, 3, path), target=target)
    start, before = time.process_time(), peak_mb()
    program = eg.compile(through_a_file(kind, count, path), target=target)
    if target == "cpu":
        np.testing.assert_allclose(program(*ARRAYS), chain(np, kind, count, *ARRAYS), atol=1e-4)
    return time.process_time() - start, peak_mb() - before


@pytest.mark.parametrize("kind", STEPS)
def test_a_chain_is_right(kind, tmp_path):
    cost(kind, 60, "cpu", tmp_path / "f.json")


def test_no_walk_of_a_graph_recurses(tmp_path):
    fusion = through_a_file("reductions", 3000, tmp_path / "f.json")
    np.testing.assert_allclose(eg.reference(fusion, *ARRAYS), chain(np, "reductions", 3000, *ARRAYS), atol=1e-4)


def test_a_walk_does_not_go_round_a_cycle():
    edges = {0: [1, 2], 1: [3], 2: [3, 1], 3: []}
    assert postorder([0, 3], edges.get) == [3, 1, 2, 0]
    with pytest.raises(CycleError):
        postorder([0], (edges | {3: [2]}).get)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("kind", STEPS)
def test_ten_times_the_ops_cost_about_ten_times_as_much(kind, target, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        short, long = (fresh.submit(cost, kind, n, target, tmp_path / "f.json").result() for n in (1000, 10_000))
    print(f"{kind} on {target}: {short[0]:.1f} s and {long[0]:.1f} s; {short[1]:.0f} MB and {long[1]:.0f} MB")
    assert long[0] < 20 * short[0] and 0 < long[1] < 15 * max(short[1], 20)
