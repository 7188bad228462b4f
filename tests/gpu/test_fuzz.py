"""Random fusions on the GPU, through both routes."""

import pytest

from tests.fuzz.check import check
from tests.fuzz.generate import draw


@pytest.mark.parametrize("seed", range(4000, 4020))
def test_a_random_fusion_has_every_property(seed):
    check(draw(seed, "cuda"), "cuda")
