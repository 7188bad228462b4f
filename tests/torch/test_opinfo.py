"""A seeded share of PyTorch's own samples. `python -m tests.torch.opinfo` runs them all."""

import random
from pathlib import Path

import pytest
import torch

from tests.torch import opinfo

LINES = Path(__file__).with_name("opinfo_passing.txt").read_text("utf-8").splitlines()
COVERED = [line for line in LINES if not line.startswith("#")]


def test_the_list_names_real_ops():
    assert len(COVERED) >= 200
    assert set(COVERED) <= set(opinfo.OPS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", random.Random(0).sample(COVERED, min(30, len(COVERED))))
def test_agrees_with_eager(name):
    dtypes = (torch.float32, torch.bfloat16, torch.int64)
    samples = [sample for seed, dtype in enumerate(dtypes) for sample in opinfo.samples(name, dtype, 1, seed)]
    assert samples
    for sample in samples:
        opinfo.check(name, sample)
