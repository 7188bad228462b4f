"""The tile family's kernels on a real GPU, by both routes."""

from dataclasses import replace

import pytest

import egfuse as eg
from egfuse.compiler import stages
from egfuse.runtime import targets
from egfuse.runtime.compilers import llvm
from egfuse.runtime.transfer import to_gpu
from tests.tiles import CASES, fused, varied


@pytest.mark.parametrize("emit", ["cuda", "ptx"])
@pytest.mark.parametrize("name", CASES)
def test_schedules_give_the_right_result(name, emit):
    kernel, data = fused(name, target="cuda", emit=emit)
    for candidate in varied(kernel.candidates)[: 5 if emit == "cuda" else 2]:
        eg.validate(kernel.program(candidate), *(to_gpu(array, 0) for array in data))


SOME = ["plain", "sum of products", "split sum", "online"]


@pytest.mark.parametrize("emit", ["cuda", "ptx"])
@pytest.mark.parametrize("instruction", ["wgmma", "mma.sync"])
@pytest.mark.parametrize("name", SOME)
def test_hidden_indices_give_the_right_result(name, instruction, emit, monkeypatch):
    def build(kernels, *how):
        return targets.build([replace(kernel, hides_indices=True) for kernel in kernels], *how)

    monkeypatch.setattr(stages, "build", build)
    kernel, data = fused(name, target="cuda", emit=emit, instruction=instruction)
    for candidate in varied(kernel.candidates)[:2]:
        eg.validate(kernel.program(candidate), *(to_gpu(array, 0) for array in data))


@pytest.mark.parametrize("instruction", ["wgmma", "mma.sync"])
@pytest.mark.parametrize("name", SOME)
def test_the_effort_for_very_long_kernels_gives_the_right_result(name, instruction, monkeypatch):
    monkeypatch.setattr(llvm, "_MOST_OPTIMISED_OPS", 0)
    monkeypatch.setattr(targets, "_compile", targets._compile.__wrapped__)  # past its cache
    kernel, data = fused(name, target="cuda", emit="ptx", instruction=instruction)
    eg.validate(kernel.program(kernel.candidates[0]), *(to_gpu(array, 0) for array in data))
