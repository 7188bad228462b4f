"""The fuzzer's first seeds. Each target has seeds of its own, so that the suite sees as many graphs as it can."""

import pytest

from tests.fuzz.check import check
from tests.fuzz.generate import draw

SEEDS = {"cpu": range(150), "sim": range(1000, 1130), "sm_80": range(2000, 2020), "sm_90": range(3000, 3020)}


@pytest.mark.parametrize(("target", "seed"), [(target, seed) for target, seeds in SEEDS.items() for seed in seeds])
def test_a_random_fusion_has_every_property(target, seed):
    check(draw(seed, target), target)
