"""A plan's decisions give that plan again. For more seeds: python -m tests.extract.test_decisions FIRST END"""

import sys
from dataclasses import replace

import pytest

import egfuse as eg
from egfuse.compiler.options import parse_options
from egfuse.compiler.pipeline import Pipeline
from egfuse.compiler.program import Request
from egfuse.extract.decisions import KernelDecision
from egfuse.extract.loops.body import Refusal
from egfuse.graph.specialization import bind, declared_layouts
from egfuse.runtime.targets import target_named
from tests.fuzz.generate import generate


def planner_of(fusion, target, **sizes):
    pipeline = Pipeline(fusion, parse_options({}))
    request = Request(bind(fusion, declared_layouts(fusion, **sizes))[0], target_named(target))
    return pipeline.planner(request)


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize("seed", (1, 4))
def test_following_its_decisions_gives_the_same_plan(seed, target):
    case = generate(seed, updates=True)
    fresh = planner_of(case.fusion, target, **case.sizes)
    for variant in planner_of(case.fusion, target, **case.sizes).explore():
        again = fresh.following(variant.decisions())
        assert again.decisions() == replace(variant.decisions(), rewrites=again.decisions().rewrites)
        assert [k.description for k in again.plan().kernels] == [k.description for k in variant.plan().kernels]


def test_illegal_boundaries_are_refused():
    fusion = eg.Fusion()
    x = fusion.input((8, 64), eg.float32)
    centred = x - eg.max(x, axis=1, keepdims=True)
    fusion.output(centred - eg.min(centred, axis=1, keepdims=True))
    variant = planner_of(fusion, "sim").cheapest()
    first, *middle, last = sorted(root for kernel in variant.decisions().kernels for root in kernel.roots)
    assert len(variant.redrawn([KernelDecision((*middle, last)), KernelDecision((first,))]).plan().kernels) == 2
    for groups in (
        [(first, last), tuple(middle)],
        [(*middle, last)],
        [(first, *middle, last, 99)],
        [(first,), (first,)],
    ):
        with pytest.raises(Refusal):
            variant.redrawn([KernelDecision(roots) for roots in groups])


def test_a_plan_that_is_followed_keeps_the_reasons_for_its_boundaries():
    fusion = eg.Fusion()
    x = fusion.input((100_000, 256), eg.float32)
    fusion.output(x - eg.mean(x, axis=0))
    planner = planner_of(fusion, "sm_90")
    variant = planner.cheapest()
    assert planner.exactly(variant.decisions()).plan().boundaries == variant.plan().boundaries != ()


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        for target in ("cpu", "sim"):
            test_following_its_decisions_gives_the_same_plan(seed, target)
