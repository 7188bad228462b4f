import random

import numpy as np
import pytest

import egfuse as eg
from egfuse.graph.schedules import pin
from egfuse.graph.specialization import bind, declared_layouts, specialize
from egfuse.ir.reference import evaluate
from egfuse.ir.terms import Reduce, walk
from tests.fuzz.schedules import random_steps


def test_rfactor_counts_each_factor_once():
    fusion = eg.Fusion()
    total = eg.sum(fusion.input(("m", "n"), eg.int64))
    fusion.output(total)
    loops = fusion.schedule(total)
    loops.split(1, 4)
    loops.split(0, 3)
    loops.merge(1, 2)
    partial = loops.rfactor([-1])
    for m in range(9):
        for n in range(14):
            expected = [-(-m // 3), 3 * -(-n // 4), 4]
            assert [extent.evaluate(m=m, n=n) for extent in partial.extents] == expected
            assert [extent.evaluate(m=m, n=n) for extent in loops.extents] == expected[:2]
            specialization, sizes = bind(fusion, declared_layouts(fusion, m=m, n=n))
            (pinned,) = specialize(fusion, specialization).pins
            x = np.arange(1, m * n + 1).reshape(m, n)
            assert evaluate([pinned.scheduled], [x], sizes)[0] == x.sum()
            assert [type(term.head) for term, _ in pinned.stages] == [Reduce, Reduce]


FUNCTIONS = [
    eg.sum,
    lambda x: eg.prod(x, axis=(0, 2)),
    lambda x: eg.max(-abs(x) - 1, axis=1, keepdims=True),
    lambda x: eg.mean(eg.astype(x, eg.bfloat16), axis=(1, 2), keepdims=True),
    lambda x: eg.argmax(x, axis=2),
    lambda x: eg.argmin(x),
    lambda x: eg.all(x, axis=0),
    lambda x: x // x[0],
    lambda x: eg.astype(x, eg.int8),
]


@pytest.mark.parametrize("seed", range(270))
def test_random_steps_give_an_equal_term(seed):
    rng, fusion = random.Random(seed), eg.Fusion()
    tensor = FUNCTIONS[seed % len(FUNCTIONS)](fusion.input(("a", "b", "c"), eg.int64))
    stages = random_steps(rng, fusion.schedule(tensor), rng.randint(1, 8))
    ((term, steps),) = fusion.schedules.items()
    pinned = pin(term, steps)
    assert pinned.scheduled.type == term.type and len(pinned.stages) == len(stages)
    assert pinned.scheduled is term or term not in walk([pinned.scheduled])
    assert {kernel for kernel, _ in pinned.stages} <= set(walk([pinned.scheduled]))
    for _ in range(3):
        sizes = {name: rng.choice([1, 2, 3, 5, 7]) for name in "abc"}
        x = np.random.default_rng(seed).choice([-3, -1, 1, 3, 5], tuple(sizes.values()))
        np.testing.assert_array_equal(*evaluate([pinned.scheduled, term], [x], sizes))
        last = pinned.stages[-1][0].operands[0].shape
        assert [e.evaluate(**sizes) for e in stages[0].extents] == [
            e if isinstance(e, int) else e.evaluate(**sizes) for e in last
        ]


def test_the_reduction_is_found_under_its_wrapping():
    fusion = eg.Fusion()
    x = fusion.input((6, 10), eg.float16)
    for function in (eg.sum, eg.mean, eg.var, eg.std, eg.argmax):
        assert repr(fusion.schedule(function(x, axis=1, keepdims=True))) == "i0: 6, reduce i1: 10"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda loops: loops.split(3, 2), "out of range"),
        (lambda loops: loops.split(0, 0), "factor must be"),
        (lambda loops: loops.split(0, 2.5), "must be an integer"),
        (lambda loops: loops.merge(0, 1), "one is reduced and the other is not"),
        (lambda loops: loops.merge(1, -2), "twice"),
        (lambda loops: loops.reorder([1, 0]), "not a permutation"),
        (lambda loops: loops.rfactor([0]), "of the reduced loops"),
        (lambda loops: loops.rfactor([1, 2]), "not all"),
    ],
)
def test_an_illegal_step_says_why_and_changes_nothing(step, message):
    fusion = eg.Fusion()
    loops = fusion.schedule(eg.sum(fusion.input((2, 3, 4), eg.float32), axis=(1, 2)))
    with pytest.raises(eg.Error, match=f"test_schedules.py.*{message}"):
        step(loops)
    assert [extent.evaluate() for extent in loops.extents] == [2, 3, 4]


def test_an_input_or_a_view_has_no_loops():
    fusion = eg.Fusion()
    x = fusion.input((2, 3), eg.float32)
    for tensor in (x, x.T):
        with pytest.raises(eg.Error, match="has loops"):
            fusion.schedule(tensor)
