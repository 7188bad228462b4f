"""Compares eg.jit with the plain function on random functions, and prints each that differs."""

import argparse
import math
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from itertools import takewhile

from tests.fuzz.functions.check import Refused, check
from tests.fuzz.functions.generate import draw
from tests.fuzz.functions.libraries import LIBRARIES


def main(words=None):
    parser = argparse.ArgumentParser("python -m tests.fuzz.functions", description=__doc__)
    parser.add_argument("--library", choices=LIBRARIES, default="numpy")
    parser.add_argument("--seed", type=int, default=0, help="of the first function (default: 0)")
    parser.add_argument("--count", type=int, default=1000, help="of functions (default: 1000)")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after so long")
    parser.add_argument("--trace-only", action="store_true", help="compile nothing, which is much faster")
    given = parser.parse_args(words)
    library, tally = LIBRARIES[given.library](), Counter(agreed=0, refused=0, failed=0)
    end = time.monotonic() + given.seconds
    try:
        for seed in takewhile(lambda _: time.monotonic() < end, range(given.seed, given.seed + given.count)):
            case = draw(seed, library)
            try:
                check(case, compiled=not given.trace_only)
                tally["agreed"] += 1
            except Refused:
                tally["refused"] += 1
            except Exception as error:
                tally["failed"] += 1
                arguments = [(x.dtype, tuple(x.shape)) if hasattr(x, "shape") else x for x in case.fresh_arguments()]
                report = "".join(traceback.format_exception(error, limit=-2))
                print(f"seed {seed}: {arguments}\n{case.source()}\n{report}", flush=True)
    finally:
        print(", ".join(f"{count} {outcome}" for outcome, count in tally.items()))
    return int(bool(tally["failed"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["EGFUSE_CACHE_DIR"] = cache
        sys.exit(main())
