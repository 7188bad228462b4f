"""What `egfuse tune` shows: its progress on stderr, and its results on stdout."""

import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from egfuse.tune.search import Show, Task


@contextmanager
def progress() -> Iterator[Show]:
    """A bar on a terminal. Each gain also gets a line, which is all that a log shows."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    text = TextColumn("{task.fields[best]}", markup=False)
    columns = TextColumn("{task.description}"), BarColumn(20), TimeElapsedColumn(), text
    told: dict[Task, float] = {}
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        line = bar.add_task("starting", total=1, best="")

        def show(stage: str, share: float, task: Task) -> None:
            if (entry := task.entry) is not None:
                best = f"{task.subject.name}: best {entry.tuned_us:,.1f} us, default {entry.default_us:,.1f} us"
                if told.setdefault(task, entry.tuned_us) != entry.tuned_us:
                    told[task] = entry.tuned_us
                    console.print(best)
                bar.update(line, best=best)
            bar.update(line, description=stage, completed=min(share, 0.999))

        yield show


def print_results(tasks: Sequence[Task], output: Path, as_json: bool, is_interrupted: bool) -> None:
    rows = [_row(task) for task in tasks]
    timed = [row for row in rows if "regret" in row]
    means = {name: _mean([row[name] for row in timed]) for name in ("regret", "floor_share")}
    for task in tasks:
        for reason in task.rejected:
            print(f"{task.subject.name}: rejected, since {reason}", file=sys.stderr)
    if as_json:
        _print_json(output, {"interrupted": is_interrupted, **means, "fusions": rows})
        return
    table = _table("fusion", "before, us", "after, us", "speed-up", "share of floor", "tried")
    table.add_column("search")
    for row in rows:
        cells = [""] * 5
        if "regret" in row:
            times = [f"{row[name]:,.1f}" for name in ("default_us", "tuned_us")]
            cells = [*times, f"{row['regret']:.3f}", f"{row['floor_share']:.0%}", str(row["tried"])]
        table.add_row(row["name"], *cells, row["search"])
    if len(timed) > 1:
        table.add_section()
        table.add_row("geometric mean", "", "", f"{means['regret']:.3f}", f"{means['floor_share']:.0%}")
    _print(table)
    print(f"wrote {output}" + ("; interrupted, and the same command goes on from here" if is_interrupted else ""))


def print_calibration(report: dict[str, Any], output: Path, as_json: bool) -> None:
    if as_json:
        _print_json(output, report)
        return
    table = _table(report["device"], "before", "after")
    for name, pair in report["rates"].items():
        table.add_row(name, *(f"{rate:.4g}" for rate in pair))
    table.add_section()
    for name, title in (("error", "typical error of an estimate"), ("regret", "regret")):
        if name in report:
            table.add_row(title, *(f"{factor - 1:.1%}" for factor in report[name]))
    _print(table)
    print(f"wrote {output}, from the times of {report['timed']} kernels")


def print_merged(entries: int, output: Path, as_json: bool) -> None:
    if as_json:
        _print_json(output, {"entries": entries})
    else:
        print(f"wrote {output}, with {entries} entries")


def _print_json(output: Path, report: dict[str, Any]) -> None:
    print(json.dumps({"version": 1, "output": str(output), **report}, indent=1))


def _row(task: Task) -> dict[str, Any]:
    row: dict[str, Any] = {"name": task.subject.name, "inputs": task.subject.inputs, "rejected": task.rejected}
    row["problem"] = task.problem
    if (entry := task.entry) is None:
        state = "failed" if task.problem else "needs no kernel" if task.is_idle else "not begun"
        return row | {"search": state}
    times = {"default_us": entry.default_us, "tuned_us": entry.tuned_us, "floor_us": entry.floor_us}
    ratios = {"regret": entry.gain, "floor_share": entry.floor_us / entry.tuned_us}
    search = {"tried": entry.tried, "search": "failed" if task.problem else entry.search}
    return row | times | {name: round(ratio, 4) for name, ratio in ratios.items()} | search


def _mean(ratios: Sequence[float]) -> float | None:
    return round(statistics.geometric_mean(max(ratio, 1e-4) for ratio in ratios), 4) if ratios else None


def _table(first: str, *numbers: str) -> Table:
    return Table(first, *(Column(name, justify="right") for name in numbers), box=box.SIMPLE, show_edge=False)


def _print(table: Table) -> None:
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000).print(table)
