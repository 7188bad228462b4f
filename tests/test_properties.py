"""Random fusions against the reference, under every way of compiling them.

For more seeds, or on a GPU: python -m tests.test_properties FIRST END --target cuda [--mode NAME] [--emit ptx]
"""

import argparse
import sys
import traceback

import numpy as np
import pytest

import egfuse as eg
from egfuse.extract.dice import Dice
from egfuse.graph.dtypes import DTYPES
from egfuse.graph.extents import values_of
from egfuse.pipeline import compile_with_dice
from egfuse.rules.catalog import select_rules
from tests.generate import generate
from tests.tolerance import assert_close, expectations

FAMILIES = sorted({rule.family for rule in select_rules("default")})
# name: (options, random e-nodes, random schedules)
MODES = {
    "all-rules": ({}, False, False),
    "strict": ({"numerics": "strict"}, False, False),
    "no-rules": ({"without": FAMILIES}, False, False),
    **{f"without-{family}": ({"without": [family]}, False, False) for family in FAMILIES},
    "random-terms": ({}, True, False),
    "random-schedules": ({}, False, True),
    "random-both": ({}, True, True),
}


def check(seed, mode, target, **more):
    case, (options, terms, schedules) = generate(seed, updates=True), MODES[mode]
    dice = Dice(seed, terms, schedules) if terms or schedules else None
    program = compile_with_dice(case.fusion, dice, target=target, **options, **more)
    if target.startswith("sm_"):
        assert all(kernel.source for kernel in (program.specialize(**case.sizes) if case.sizes else program).kernels)
        return
    arguments = [_to_gpu(x) if target == "cuda" and isinstance(x, np.ndarray) else x for x in case.arguments]
    kept = [x for position, x in enumerate(case.arguments) if position not in case.fusion.updates]
    before, wanted = [np.array(x).tobytes() for x in kept], expectations(case)
    outputs = program(*arguments)
    if target == "cuda":
        eg.synchronize()
    assert before == [np.array(x).tobytes() for x in kept], "an argument was changed"
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for position, (expected, error) in zip(case.fusion.updates, wanted[len(outputs) :], strict=True):
        updated = _from_gpu(arguments[position]) if target == "cuda" else arguments[position]
        assert_close(updated, expected, error, f"argument {position}")
    for result, output, (expected, error) in zip(case.fusion.results, outputs, wanted[: len(outputs)], strict=True):
        strides = output.stride() if target == "cuda" else [stride // output.itemsize for stride in output.strides]
        assert_close(_from_gpu(output) if target == "cuda" else output, expected, error, result.name)
        if result.strides is not None and expected.size:
            axes = zip(expected.shape, strides, values_of(result.strides, case.sizes), strict=True)
            assert all(size == 1 or got == wanted for size, got, wanted in axes), f"{result.name} has strides {strides}"


def _to_gpu(array):
    """The same layout, except that PyTorch has no negative strides."""
    import torch

    if min(array.strides, default=0) < 0 or not array.size:
        array = np.append(array, np.zeros(1, array.dtype))[:-1].reshape(array.shape)
    offset = (array.ctypes.data - array.base.ctypes.data) // array.itemsize if array.size else 0
    memory = torch.from_numpy(array.base.view(np.uint8)).cuda().view(getattr(torch, array.dtype.name))
    return memory.as_strided(array.shape, [stride // array.itemsize for stride in array.strides], offset)


def _from_gpu(tensor):
    import torch

    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
    same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    return tensor.view(same_size).cpu().numpy().view(dtype.numpy)


def _cases(modes, count):
    """Each mode gets seeds of its own, so that the suite sees as many graphs as it can."""
    return [(mode, 1000 * list(MODES).index(mode) + k) for mode in modes for k in range(count)]


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize(
    ("mode", "seed"),
    _cases([mode for mode in MODES if not mode.startswith("without-")], 18)
    + _cases([mode for mode in MODES if mode.startswith("without-")], 5),
)
def test_matches_reference(mode, seed, target):
    check(seed, mode, target)


@pytest.mark.parametrize("emit", ["cuda", "ptx"])
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("mode", "seed"), _cases(["all-rules", "random-both"], 12))
def test_compiles_for_a_gpu(mode, seed, target, emit):
    check(seed, mode, target, emit=emit)


def main():
    parser = argparse.ArgumentParser(description="Checks the random fusions of a range of seeds.")
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--target", default="cpu", help="cpu, sim, cuda, or sm_90 and the like to compile only")
    parser.add_argument("--mode", choices=MODES, help="by default, the seeds take turns")
    parser.add_argument("--emit", choices=["cuda", "ptx"], default="cuda")
    parser.add_argument("--verbose", action="store_true", help="print the fusion and the traceback of each failure")
    given, failed = parser.parse_args(), []
    turns = [*MODES, *["all-rules", "random-schedules", "random-both"] * 3]
    for seed in range(given.first, given.end):
        mode = given.mode or turns[seed % len(turns)]
        try:
            check(seed, mode, given.target, emit=given.emit)
        except Exception as error:
            failed.append(seed)
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed} {mode}: {place.name}:{place.lineno}: {error!r:.300}", flush=True)
            if given.verbose:
                case = generate(seed, updates=True)
                print(case.fusion.to_json(), case.sizes, traceback.format_exc(), sep="\n")
    print(f"{len(failed)} of {given.end - given.first} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
