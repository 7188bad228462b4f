"""Random hand schedules with bindings, and what their kernels must then be."""

import random
import re

import numpy as np

import egfuse as eg
from tests.fuzz.schedules import random_bindings, random_steps

# Inputs are small whole numbers, so every order of a sum gives the same result.
FUNCTIONS = [
    lambda x: (total := eg.sum(x), total),
    lambda x: (total := eg.sum(x, axis=1), total),
    lambda x: (total := eg.sum(x * x, axis=0), total + 1),
    lambda x: (largest := eg.max(x, axis=1, keepdims=True), x - largest),
    lambda x: (position := eg.argmax(x, axis=0), position),
    lambda x: (product := x * x[0], product),
    lambda x: (narrow := eg.astype(x.T, eg.float16), narrow),
    lambda x: (doubled := x + x, eg.sum(doubled[1:], axis=1)),
]


def obeys(loops, schedule, asked, on_cpu):
    """Whether a stage, and the schedule that a kernel shows for it, have the bindings that were asked for."""
    teams, lanes = map(int, re.search(r"blocks? of (\d+) x (\d+) threads", schedule).groups())
    is_reduction = "reduce" in loops

    def holds(kind, factor, reduced):
        match kind:
            case "vector":
                side = "across the rows" if is_reduction and not reduced else "along a row"
                return f"vectors of {factor} {side}" in schedule
            case "unroll":
                return f" of {factor} step" in schedule
            case "cluster":
                return (f"clusters of {factor}" in schedule) == (factor > 1 and not on_cpu)
            case "thread" if not on_cpu:
                return factor in ([lanes] if reduced else [teams] if is_reduction else [lanes, teams])
        return True

    return all(f": {factor} ({kind})" in loops and holds(kind, factor, reduced) for kind, factor, reduced in asked)


def check(seed, target, place=lambda x: x, fetch=lambda x: x):
    """Whether the schedule was taken. If it was not, the error named it."""
    rng, fusion = random.Random(seed), eg.Fusion()
    scheduled, result = FUNCTIONS[seed % len(FUNCTIONS)](fusion.input(("m", "n"), eg.float32))
    fusion.output(result)
    stages = random_steps(rng, fusion.schedule(scheduled), rng.choice([0, 0, 1, 2, 4]))
    asked = [random_bindings(rng, stage) for stage in stages]
    m, n = rng.choice([2, 7, 32, 45, 130]), rng.choice([1, 3, 16, 67, 256, 301])
    x = np.random.default_rng(seed).integers(-4, 5, (m, n)).astype(np.float32)
    program = eg.compile(fusion, target=target)
    try:
        got = fetch(program(place(x)))
    except eg.Error as error:
        assert re.match(r"the hand schedule \[.*\]: .*: \w+", str(error)), error
        return False
    np.testing.assert_array_equal(got, eg.reference(fusion, x))
    text = "\n".join(kernel.schedule for kernel in program.specialize(m=m, n=n).kernels)
    shown = re.findall(r"by hand: (.*)\n(.*)", text)
    for wanted in filter(None, asked):
        assert any(obeys(*stage, wanted, target == "cpu") for stage in shown), (wanted, text)
    return True


def scheduled(function, splits, kinds, shape=("m", "n")):
    """`function` gives the output, or the tensor to schedule and then the output."""
    fusion = eg.Fusion()
    tensors = function(fusion.input(shape, eg.float32))
    tensors = tensors if isinstance(tensors, tuple) else (tensors,)
    fusion.output(tensors[-1])
    loops = fusion.schedule(tensors[0])
    for loop, factor in splits:
        loops.split(loop, factor)
    for loop, kind in kinds.items():
        loops.bind(loop, kind)
    return fusion


# name: (function, splits, bindings, what the one kernel's schedule says on a GPU)
CASES = {
    "rows": (
        lambda x: eg.sum(x, axis=1),
        [(1, 4), (1, 16), (1, 3), (0, 4)],
        {0: "grid", 1: "thread", 3: "unroll", 4: "thread", 5: "vector"},
        "blocks? of 4 x 16 threads; vectors of 4 along a row.* of 3 steps",
    ),
    "columns": (
        lambda x: eg.sum(x, axis=0),
        [(1, 2), (1, 32), (0, 4)],
        {1: "thread", 3: "thread", 4: "vector"},
        "blocks? of 32 x 4 threads; vectors of 2 across the rows",
    ),
    "cluster": (
        lambda x: eg.max(x, axis=1),
        [(1, 32), (1, 2)],
        {2: "cluster", 3: "thread"},
        " x 32 threads;.*clusters of 2",
    ),
    "elementwise": (
        lambda x: x * x,
        [(1, 2), (1, 96), (1, 2)],
        {0: "grid", 1: "grid", 2: "unroll", 3: "thread", 4: "vector"},
        "blocks? of 1 x 96 threads; vectors of 2 .* of 2 steps",
    ),
}


def check_case(name, target, shape, place=lambda x: x, fetch=lambda x: x):
    *steps, shown = CASES[name]
    fusion, x = scheduled(*steps), np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32)
    program = eg.compile(fusion, target=target)
    np.testing.assert_array_equal(fetch(program(place(x))), eg.reference(fusion, x))
    kernels = program.specialize(m=shape[0], n=shape[1]).kernels
    assert re.search("blocks? of 1 x 1 threads" if target == "cpu" else shown, kernels[0].schedule), kernels[0].schedule
    assert len(kernels) == 1, [kernel.schedule for kernel in kernels]
