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
    (norm_backward(0), [(37, 520)] * 2, np.float32),
    (lambda x, y: (x + y.T,), [(68, 104), (104, 68)], np.float32),
    (lambda x: (x.T + 1,), [(257, 50)], np.int16),
    (lambda x, w: (*softmax(1)(x * w), eg.argmax(x, axis=1)), [(1101, 7), (7,)], np.float32),
    (lambda x: (eg.var(x, axis=0), eg.argmax(x, axis=0)), [(3333, 21)], np.float32),
    (lambda x: (eg.sum(x),), [(40_003,)], np.float64),
    (lambda x, y: (eg.sum(x, axis=1), y * 2), [(33, 70), (1001,)], np.float32),
    (indexed, [(33, 301)] * 2, np.float32),
]


def programs(function, arrays, seen, **options):
    """The cost model's own, and the cheapest of each kind that is not among those `seen`."""
    fusion = fusion_of(function, arrays)
    yield eg.compile(fusion, **options)
    for offer in offers(fusion, **options):
        kind = kind_of(offer.schedule)
        if kind not in seen and (program := offer.program()):
            seen.add(kind)
            yield program


def run(target, emit, place, fetch):
    seen = set()
    for function, shapes, dtype in CASES:
        arrays = [(np.random.default_rng(n).standard_normal(shape) * 3).astype(dtype) for n, shape in enumerate(shapes)]
        expected = _each(eg.reference(fusion_of(function, arrays), *arrays))
        for program in programs(function, arrays, seen, target=target, emit=emit):
            for got, wanted in zip(_each(program(*map(place, arrays))), expected, strict=True):
                np.testing.assert_allclose(
                    fetch(got), wanted, 1e-4, 1e-5 * abs(wanted).max(), err_msg=str(program.kernels)
                )
    missing = {*OPTIONAL, "columns", "shuffles", "warps", "wide", "registers", "shared", "reread"}.difference(*seen)
    assert not missing, f"no case has a schedule with {missing}"
    print(f"{len(seen)} kinds are right")


def _each(results):
    return results if isinstance(results, tuple) else (results,)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emit", default="cuda")
    run("cuda", parser.parse_args().emit, lambda x: to_gpu(x, 0), to_numpy)
