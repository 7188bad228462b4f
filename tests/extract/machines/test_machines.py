"""Each entry of the table of GPUs gives kernels that compile for it, and are right."""

import numpy as np
import pytest

import egfuse as eg
from egfuse.extract.machines.gpus import GPUS, gpu


@pytest.mark.parametrize("capability", GPUS)
def test_an_entry_is_all_that_a_gpu_needs(capability, monkeypatch):
    fusion = eg.Fusion()
    x = fusion.input((2, 20_000), eg.float32)
    fusion.output(x / eg.sum(x, axis=1, keepdims=True))
    for emit in ("cuda", "ptx"):
        assert eg.compile(fusion, target=f"sm_{capability}", emit=emit).kernels

    monkeypatch.setattr("egfuse.runtime.targets.SIMULATED", gpu(capability))
    array = np.random.default_rng(0).random(x.shape, np.float32)
    np.testing.assert_allclose(eg.compile(fusion, target="sim")(array), array / array.sum(1, keepdims=True), rtol=1e-5)
