"""A value has the same bits at each use, so work whose order is unspecified is not done twice in two ways."""

import numpy as np
import pytest

import egfuse as eg
from egfuse.extract.schedule.library import LibraryProduct
from egfuse.extract.schedule.tiling import Tiling
from egfuse.ir.terms import Contract, Scatter
from tests.extract.partition.test_around_products import plan_of
from tests.fuzz.case import Call, Case, Settings
from tests.fuzz.check import check


def case_of(function, arrays, **settings):
    fusion = eg.Fusion()
    for result in function(*(fusion.input(array.shape, str(array.dtype)) for array in arrays)):
        fusion.output(result)
    return Case(fusion, (Call.of(*arrays),), Settings(few_schedules=True, **settings))


def computing(plan, head):
    """A schedule for each time that such a term is computed."""
    bodies = (pair for kernel in plan.kernels for pair in kernel.bodies)
    return [chosen.schedule for body, chosen in bodies for term in body.terms if isinstance(term.head, head)]


def padded_product(a, b):
    product = a @ b
    return product, eg.concat([product, eg.zeros((4, product.shape[1]), dtype=product.dtype)])


@pytest.mark.parametrize("seed", range(8))
def test_a_scatter_that_is_also_gathered_from_is_done_once(seed):
    def function(x, places, values, picks):
        return (total := eg.scatter_add(x, places, values, axis=0)), eg.take_along_axis(total, picks, axis=0)

    rng = np.random.default_rng(0)
    x, values = (rng.standard_normal((rows, 5), np.float32) for rows in (2, 64))
    arrays = x, rng.integers(0, 2, (64, 5)), values, rng.integers(0, 2, (1, 5))
    (plan,) = check(case_of(function, arrays, random_terms=True, choice_seed=seed), "sim")
    assert len(computing(plan, Scatter)) == 1


@pytest.mark.parametrize("seed", range(3))
def test_no_boundaries_repeat_a_float32_product(seed):
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((16, 5), (5, 16))]
    (plan,) = check(case_of(padded_product, arrays, random_schedules=True, choice_seed=seed), "sim")
    assert len(computing(plan, Contract)) == 1


def test_a_product_of_the_library_is_not_computed_again():
    schedules = computing(plan_of(padded_product, (2048, 16), (16, 2048)), Contract)
    assert len(schedules) == 1 or not any(isinstance(each, LibraryProduct | Tiling) for each in schedules)
