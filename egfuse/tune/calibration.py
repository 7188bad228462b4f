"""`egfuse tune --calibrate`: times many schedules, and fits the cost model's rates to them."""

import random
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from egfuse.compiler.tuning.entries import RATES
from egfuse.compiler.tuning.file import rate_range
from egfuse.tune import model_fit, records
from egfuse.tune.search import Settings, Show, Task, Tuner

_MOST_POINTS = 40  # of one kernel: more would only make the fit slow


def calibrate(tasks: Sequence[Task], settings: Settings, show: Show) -> dict[str, Any]:
    """Writes the fitted rates to the tuning file. Returns a report that compares them with the built-in ones."""
    records.update(settings.output)
    target = tasks[0].subject.target
    with tempfile.TemporaryDirectory(prefix="egfuse-") as folder:
        samples = settings.samples or Path(folder, "samples")
        own = Settings(Path(folder, "tuned.json"), settings.budget, Path(folder, "journal"), samples, everything=True)
        least_us, bytes_per_us = Tuner(tasks, own, show).run()
        show("fitting", 0, tasks[0])
        kernels = model_fit.kernels_in(records.read(samples), target)
    kernels = [[k[0], *random.Random(0).sample(k[1:], min(len(k), _MOST_POINTS) - 1)] for k in kernels]
    fitted, names = replace(target.machine, memory_bytes_per_us=bytes_per_us), list(RATES)
    if target.machine.is_gpu:
        fitted = replace(fitted, launch_us=least_us)
    else:  # most of a cold call is Python's, which no plan changes; and the launcher counts on `launch_us`
        names.remove("launch_us")
        kernels = [[(f, max(us - least_us, us / 2) + fitted.launch_us) for f, us in kernel] for kernel in kernels]
    fitted = model_fit.fit(kernels, fitted, names) if kernels else fitted
    rates = {name: float(f"{getattr(fitted, name):.4g}") for name in RATES}
    rates = {name: rate for name, rate in rates.items() if rate != getattr(target.machine, name)}
    rates = {name: float(np.clip(rate, *rate_range(name))) for name, rate in rates.items()}
    records.update(settings.output, machines={target.device: rates})
    report: dict[str, Any] = {"rates": {name: [getattr(target.machine, name), rate] for name, rate in rates.items()}}
    for name, judge in (("error", model_fit.error), ("regret", model_fit.regret)) if kernels else ():
        report[name] = [round(judge(kernels, machine), 3) for machine in (target.machine, fitted)]
    return report | {"device": target.device, "timed": sum(map(len, kernels))}
