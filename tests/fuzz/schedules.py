"""Random hand schedules, and ways to make the planner do at small sizes what it does at large ones."""

import random
from contextlib import contextmanager
from itertools import islice
from unittest import mock

import numpy as np

import egfuse as eg
from egfuse.codegen.lower import indices
from egfuse.extract.partition import donation
from egfuse.extract.schedule import tile
from egfuse.extract.schedule.family import Candidate
from egfuse.extract.schedule.search import Search
from egfuse.runtime.arrays.numpy import NumPy

FACTORS = {
    "grid": [2, 3, 5],
    "cluster": [1, 2, 4],
    "unroll": [1, 2, 3, 4],
    "thread": [2, 4, 8, 32, 32, 64, 96],
    "vector": [1, 2, 4, 8],
}


def on_tensor_cores():
    """In this context a body that has tile schedules has no others, which outnumber them and win at small sizes."""
    promising = Search._promising

    def tiles_if_any(search, families):
        tiled = [family for family in families if family.candidates.__module__.startswith(tile.__name__)]
        found = [candidate for family in tiled for candidate in search._costed(family)]
        yield from found or promising(search, [family for family in families if family not in tiled])

    return mock.patch.object(Search, "_promising", tiles_if_any)


def among_few_schedules(seed):
    """In this context each family offers two of its schedules that fit, drawn evenly, so that planning is quick."""
    rng = random.Random(seed)

    def sample(search, family):
        body, machine = search.body, search._machine
        rng.shuffle(schedules := list(family.candidates(body, machine)))
        costed = (Candidate(family, each, family.estimate(body, each, machine)) for each in schedules)
        return islice((candidate for candidate in costed if candidate.estimate), 2)

    return mock.patch.object(Search, "_costed", sample)


@contextmanager
def taking_over_small_buffers():
    """And those of NumPy, which has no way to tell that an array is free. So a kernel gets a copy to write over."""

    def taker(_, wanted):
        return lambda x: np.ndarray(wanted.shape, x.dtype, x.ravel("K").copy(), 0, wanted.byte_strides)

    with mock.patch.object(donation, "LEAST_BYTES", 1), mock.patch.multiple(NumPy, alias=lambda _, x: x, taker=taker):
        yield


def with_wide_indices():
    narrowest = indices._dtype_for
    return mock.patch.object(indices, "_dtype_for", lambda *each: narrowest(*(index * 2**20 for index in each)))


def random_steps(rng, loops, count):
    """Takes random steps, on `loops` and on the stages that rfactor adds. Illegal ones are refused, and skipped."""
    stages = [loops]
    for _ in range(count):
        stage = rng.choice(stages)
        if not (rank := len(stage.extents)):
            continue
        order = rng.sample(range(rank), rank)
        try:
            match rng.choice(["split", "split", "merge", "reorder", "rfactor", "rfactor"]):
                case "split":
                    stage.split(order[0], rng.choice([1, 2, 3, 4, 5, 8]), inner=rng.random() < 0.6)
                case "merge":
                    stage.merge(order[0], order[-1])
                case "reorder":
                    stage.reorder(order)
                case "rfactor":
                    stages.append(stage.rfactor(order[: rng.randint(1, 2)]))
        except eg.Error:
            pass
    return stages


def random_bindings(rng, loops):
    """Splits off some loops and binds them, mostly in an order that has a kernel. Gives (kind, extent, reduced)s."""
    asked = []
    for reduced in rng.sample([False, True], 2):
        side = [k for k, text in enumerate(repr(loops).split(", ")) if text.startswith("reduce") == reduced]
        for kind in reversed(FACTORS) if side and loops.extents else ():
            is_likely = kind != ("grid" if reduced else "cluster") and not any(a[0] == kind == "vector" for a in asked)
            if rng.random() < (0.45 if is_likely else 0.03):
                factor, is_outer = rng.choice(FACTORS[kind]), kind in ("grid", "cluster") and rng.random() < 0.5
                loops.split(side[-1], factor, inner=not is_outer)
                try:
                    loops.bind(side[-1] + (not is_outer), kind)
                except eg.Error:
                    break
                asked.append((kind, factor, reduced))
                if is_outer:
                    break
    if rng.random() < 0.1:
        loops.reorder(rng.sample(range(len(loops.extents)), len(loops.extents)))
    return asked
