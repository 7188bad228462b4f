"""Checks random fusions, and shrinks and saves each that fails."""

import argparse
import math
import os
import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.fuzz.campaign import Campaign
from tests.fuzz.case import Case
from tests.fuzz.census import tables
from tests.fuzz.check import ROUTES
from tests.fuzz.generate import KINDS, seeds_of
from tests.fuzz.workers import on_endings


def parse(words):
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("--target", default="cpu", help="cpu, sim, cuda, or sm_90 and the like to compile only (default: cpu)")
    add("--emit", choices=ROUTES, help="one route to a GPU (default: each graph takes both)")
    add("--seed", type=int, default=0, help="of the first graph (default: 0)")
    add("--count", type=int, default=1000, help="of graphs (default: 1000)")
    add("--only", choices=KINDS, help="graphs around products, those that mix all features, or the plain rest")
    add("--quick", action="store_true", help="short graphs, with one call and only random choices")
    add("--cores", action="store_true", help="give every product 16-bit operands, for the tensor cores")
    add("--jobs", type=int, default=os.cpu_count(), help="worker processes (default: one for each core)")
    add("--seconds", type=float, default=math.inf, help="stop after so long")
    add("--patience", type=float, default=120, help="seconds until one graph counts as hung (default: 120)")
    add("--shrink", type=float, default=60, help="seconds to spend on shrinking each failure (default: 60)")
    add("--folder", type=Path, default=Path("build/fuzz"), help="where failures are saved (default: build/fuzz)")
    add("--replay", type=Path, metavar="FOLDER", help="check a saved failure, and no random graphs")
    return parser.parse_args(words)


def main(words=None):
    given = parse(words)
    routes, drawing = (given.emit,) if given.emit else ROUTES, {"quick": given.quick, "cores": given.cores}
    campaign = Campaign(given.target, given.folder, routes, given.patience, given.shrink, drawing=drawing)
    if given.replay:
        with closing(campaign.worker()) as worker:
            failure = worker.run(Case.load(given.replay)).failure
        print(failure or f"{given.replay} passes on {given.target}")
        return int(failure is not None)
    seeds = seeds_of(given.only, given.seed, given.count) if given.only else range(given.seed, given.seed + given.count)
    try:
        campaign.run(seeds, given.jobs, given.seconds)
    finally:
        cores = f"{campaign.census['kernel', 'cores', 'cores']} graphs passed with a kernel for tensor cores"
        print(tables(campaign.census), cores, campaign, sep="\n", flush=True)
    return int(bool(campaign.failed))


def interrupt(*_):
    on_endings(signal.SIG_IGN)  # a second one must not cut the ending short
    raise KeyboardInterrupt


if __name__ == "__main__":
    on_endings(interrupt)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["EGFUSE_CACHE_DIR"] = cache
        os.environ["CUDA_CACHE_DISABLE"] = "1"  # no kernel comes twice, and all workers would write to one folder
        sys.exit(main())
