"""Fits the rates of a GPU's description to what `egfuse tune --all --samples FILE` timed on it. It needs no GPU.

python fit.py samples.jsonl [more.jsonl]
"""

import argparse
import inspect
import re
from pathlib import Path

from egfuse.extract.machines.description import Machine
from egfuse.runtime.targets import target_named
from egfuse.tune import model_fit, records

FITTED = re.findall(r"^    (\w+): float = .*fitted$", inspect.getsource(Machine), re.MULTILINE)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--target", default="sm_90")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    target = target_named(options.target)
    kernels = model_fit.kernels_in((row for file in options.files for row in records.read(file)), target)
    print(f"{sum(map(len, kernels))} schedules of {len(kernels)} kernels", flush=True)
    fitted = model_fit.fit(kernels, target.machine, FITTED, options.steps)
    for name in FITTED:
        print(f"{name}: {getattr(target.machine, name):.4g} -> {getattr(fitted, name):.4g}")
    for title, machine in (("before", target.machine), ("after", fitted)):
        print(
            f"{title}: regret {model_fit.regret(kernels, machine):.3f}, error {model_fit.error(kernels, machine):.3f}"
        )


if __name__ == "__main__":
    main()
