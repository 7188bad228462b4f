"""`egfuse tune`: finds the best plans by measuring, and writes them to a tuning file."""

import argparse
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from egfuse.cli import cases
from egfuse.runtime.targets import default_target_name
from egfuse.support.errors import Error

_BUDGET = 90.0


def add_to(commands: Any) -> None:
    parser = commands.add_parser("tune", help="find the best plans by measuring, and write them to a tuning file")
    parser.add_argument("fusions", nargs="*", metavar="FUSION", help="file.json, file.py[:name], or a folder of JSON")
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("tuned.json"), metavar="FILE", help="default: tuned.json")
    add("--budget", type=_seconds, default=_BUDGET, metavar="SECONDS", help=f"for all fusions (default: {_BUDGET:.0f})")
    add("--size", type=_sizes, action="extend", default=[], metavar="NAME=N", help="as in m=1024,4096,n=768")
    add("--target", choices=("cuda", "cpu"), help="default: the GPU if there is one")
    cases.add_options(parser)
    add("--shard", type=_shard, default=(0, 1), metavar="I/N", help="tune only the Ith of N shares of the fusions")
    add("--all", action="store_true", help="also search the fusions that are at the floor")
    add("--samples", type=Path, metavar="FILE", help="append every plan that is timed, as a line of JSON")
    add("--json", action="store_true", help="print the results as JSON, in place of a table")
    modes = parser.add_mutually_exclusive_group().add_argument
    modes("--merge", action="store_true", help="join the tuning files that are named, into the output")
    modes("--calibrate", action="store_true", help="measure the cost model's rates on this machine, into the output")
    parser.set_defaults(do=_tune, usage=parser.error)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _sizes(text: str) -> list[tuple[str, int]]:
    """A bare number is one more size for the name before it."""
    pairs: list[tuple[str, int]] = []
    for part in text.split(","):
        pairs += cases.parse_sizes(f"{pairs[-1][0]}={part}" if pairs and "=" not in part else part)
    return pairs


def _shard(text: str) -> tuple[int, int]:
    """Job schedulers count from 0 or from 1, so the Nth is the 0th."""
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) <= int(count) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 1/4")
    return int(index) % int(count), int(count)


def _tune(given: argparse.Namespace) -> None:
    from egfuse.cli import tune_display, tune_subjects  # they import the planner, which other commands may not need
    from egfuse.tune import records
    from egfuse.tune.calibration import calibrate
    from egfuse.tune.search import Settings, Tuner

    if not given.fusions and not given.calibrate:
        given.usage(f"name the {'tuning files to merge' if given.merge else 'fusions to tune'}")
    if given.merge:
        merged = records.merge(given.output, map(Path, given.fusions), partial(print, file=sys.stderr))
        tune_display.print_merged(len(merged.entries), given.output, given.json)
        return
    given.target = given.target or default_target_name()
    with _output_created(given.output):
        tasks = tune_subjects.tasks_of(given)
    index, count = given.shard
    tasks = tasks[(index - 1) % count :: count]
    journal = Path(f"{given.output}.{index}-of-{count}.journal" if count > 1 else f"{given.output}.journal")
    settings = Settings(given.output, given.budget, journal, given.samples, given.all)
    if given.calibrate and tasks:
        with tune_display.progress() as show:
            report = calibrate(tasks, settings, show)
        tune_display.print_calibration(report, given.output, given.json)
        return
    try:
        with tune_display.progress() as show:
            if tasks:
                Tuner(tasks, settings, show).run()
    except KeyboardInterrupt:
        tune_display.print_results(tasks, given.output, given.json, is_interrupted=True)
        raise
    tune_display.print_results(tasks, given.output, given.json, is_interrupted=False)
    if failed := [task for task in tasks if task.problem]:
        first = failed[0]
        raise Error(f"{len(failed)} of {len(tasks)} fusions could not be tuned; {first.subject.name}: {first.problem}")


@contextmanager
def _output_created(output: Path) -> Iterator[None]:
    """A file that is to be tuned may already name the output in `tuning=`, so that must exist before it is run."""
    from egfuse.tune import records

    is_new = not output.exists()
    records.update(output)
    try:
        yield
    except Error:
        if is_new and not records.update(output).entries:
            output.unlink()
        raise
