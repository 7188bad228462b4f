"""Groups get their bodies and schedules, whatever the search for boundaries had assumed of them."""

from dataclasses import dataclass

import numpy as np
import pytest

import egfuse as eg
from egfuse.compiler.options import parse_options
from egfuse.compiler.pipeline import Pipeline, compile_at_random
from egfuse.compiler.program import Program
from egfuse.extract.random_choices import RandomChoices
from tests.fuzz.schedules import taking_over_small_buffers
from tests.schedules import fusion_of


@dataclass(frozen=True)
class InTwoParts(Pipeline):
    """Takes a variant whose search counted on one partial result, and tunes it to have two."""

    def variant(self, request, advice=None):
        variants = (each for each in self.planner(request).explore() if [*each.boundaries.parts.values()] == [1])
        variant = min(variants, key=lambda each: len(each.boundaries.groups))
        summing, _ = variant.partition.groups
        candidate = next(each for each in summing.search.ranked if summing.parts(each) == 2)
        return variant.tuned({summing.key: candidate.schedule.fields()})


def test_partial_sums_that_a_product_cannot_finish_get_a_kernel():
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-2, 3, shape).astype(np.float16) for shape in [(8, 16, 16), (16, 32)]]
    fusion = fusion_of(lambda x, w: [eg.sum(x, axis=0) @ w], arrays)
    program = Program(InTwoParts(fusion, parse_options({"target": "sim"})))
    assert np.array_equal(program(*arrays), eg.reference(fusion, *arrays))
    assert len(program.kernels) == 3


def test_a_donated_argument_does_not_become_the_flags_of_the_checks():
    fusion = eg.Fusion()
    table, index = fusion.input((64,), eg.float32), fusion.input((1,), eg.int32)
    fusion.output(eg.take(table, index, axis=0))
    fusion.results.clear()
    fusion.donated = [1]
    with taking_over_small_buffers():
        program = eg.compile(fusion, target="sim")
        program.boxed([np.zeros(64, np.float32), np.array([63], np.int32)])
        with pytest.raises(eg.Error, match="out of range"):
            program.boxed([np.zeros(64, np.float32), np.array([64], np.int32)])


def test_random_boundaries_do_not_repeat_one_sort_for_each_row_of_another():
    x = np.random.default_rng(0).permutation(2060).astype(np.float32)
    fusion = fusion_of(lambda x: [eg.sort(x), eg.argsort(x)], [x])
    program = compile_at_random(fusion, RandomChoices(0, schedules=True), target="sim")
    assert program.estimate_us < 1000 * eg.compile(fusion, target="sim").estimate_us
