"""Random fusions on the GPU, through both routes."""

import numpy as np
import pytest

import egfuse as eg
from tests.codegen.test_negative_zero import signed_zeros
from tests.fuzz.case import Call, Case
from tests.fuzz.check import check
from tests.fuzz.generate import draw


@pytest.mark.parametrize("seed", range(4000, 4020))
def test_a_random_fusion_has_every_property(seed):
    check(draw(seed, "cuda"), "cuda")


@pytest.mark.parametrize("through", [eg.bool, eg.uint8, eg.int32, eg.int64], ids=str)
@pytest.mark.parametrize("dtype", [eg.float32, eg.float64], ids=str)
def test_a_negated_truth_value_keeps_the_sign_of_its_zero(through, dtype):
    fusion = eg.Fusion()
    a, b = (fusion.input(("m",), eg.bool) for _ in range(2))
    fusion.output(-eg.astype(eg.astype(a ^ b, through), dtype))
    check(Case(fusion, (Call.of(np.arange(6) % 2 == 0, np.arange(6) % 3 == 0),)), "cuda")


def test_a_choice_between_constants_keeps_the_sign_of_its_zero():
    check(Case(signed_zeros(), (Call.of(np.linspace(-2, 6, 64, dtype=np.float32)),)), "cuda")
