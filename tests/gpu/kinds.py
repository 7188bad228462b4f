"""Runs a kernel of every kind of schedule, and checks its results. It is what compute-sanitizer is given to watch."""

import argparse

import numpy as np

import egfuse as eg
from egfuse.runtime.transfer import to_gpu, to_numpy
from tests.schedules import OPTIONAL, fusion_of, kind_of, norm_backward, offers, softmax


def indexed(x, y):
    picks = eg.argmax(y, axis=1, keepdims=True)
    added = eg.scatter_add(y, picks, eg.take_along_axis(x, picks, axis=1), axis=1)
    return added, eg.cumulative_sum(x, axis=1), eg.concat([eg.pad(x, [(0, 0), (3, 1)]), y], axis=1)


# Odd sizes, so that the last tile and the last vector are short.
CASES = [
    (softmax(1), [(3, 16384 + 1031)], np.float32),
    (softmax(1), [(37, 200)], np.float32),
    (softmax(0), [(2500, 44)], np.float32),
    (norm_backward(1), [(1501, 261)] * 2, np.float32),
    (norm_backward(1), [(4507, 24)] * 2, np.float32),
    (norm_backward(1), [(1501, 5)] * 2, np.float32),
    (softmax(0), [(8999, 8)], np.float32),
    (norm_backward(0), [(37, 520)] * 2, np.float32),
    (lambda x, y: (x + y.T,), [(68, 104), (104, 68)], np.float32),
    (lambda x: (x.T + 1,), [(257, 50)], np.int16),
    (lambda x, w: (*softmax(1)(x * w), eg.argmax(x, axis=1)), [(1101, 7), (7,)], np.float32),
    (lambda x: (eg.var(x, axis=0), eg.argmax(x, axis=0)), [(3333, 21)], np.float32),
    (lambda x: (eg.sum(x),), [(40_003,)], np.float64),
    (lambda x, y: (eg.sum(x, axis=1), y * 2), [(33, 70), (1001,)], np.float32),
    (indexed, [(33, 301)] * 2, np.float32),
]


def run(target, emit, place, fetch, most_wide_blocks=None):
    """For each case the cost model's plan, and the cheapest schedule of each kind that no earlier case has run."""
    offered, seen = set(), set()

    def is_allowed(program):
        wide = [kernel.blocks for kernel in program.kernels if kernel.binary.cluster > 8]
        return most_wide_blocks is None or max(wide, default=0) <= most_wide_blocks

    for function, shapes, dtype in CASES:
        arrays = [(np.random.default_rng(n).standard_normal(shape) * 3).astype(dtype) for n, shape in enumerate(shapes)]
        fusion = fusion_of(function, arrays)
        programs = list(filter(is_allowed, [eg.compile(fusion, target=target, emit=emit)]))
        tried = set(seen)
        for offer in offers(fusion, target=target, emit=emit):
            if (kind := kind_of(offer.schedule)) not in tried and (program := offer.program()):
                tried.add(kind)
                if is_allowed(program):
                    programs.append(program)
                    seen.add(kind)
        offered |= tried
        expected = _each(eg.reference(fusion, *arrays))
        for program in programs:
            for got, wanted in zip(_each(program(*map(place, arrays))), expected, strict=True):
                tolerances = 1e-4, 1e-5 * abs(wanted).max()
                np.testing.assert_allclose(fetch(got), wanted, *tolerances, err_msg=str(program.kernels))
    missing = {*OPTIONAL, "columns", "shuffles", "warps", "wide", "registers", "shared", "reread"}.difference(*seen)
    assert not missing and seen == offered, f"no case has run {missing or offered - seen}"
    print(f"{len(seen)} kinds are right")


def _each(results):
    return results if isinstance(results, tuple) else (results,)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emit", default="cuda")
    parser.add_argument("--most-wide-blocks", type=int, help="in a kernel whose clusters have more than 8")
    given = parser.parse_args()
    run("cuda", given.emit, lambda x: to_gpu(x, 0), to_numpy, given.most_wide_blocks)
