"""Prints the CPU's tables for docs/performance.md: each figure is the median of the given runs of measure.py.

python cpu_table.py results/cpu.json [more runs]
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

OURS = {"egfuse-direct": "egfuse", "egfuse": "through `torch.compile`"}
PEERS = {"inductor": "Inductor", "xla": "XLA"}
ENGINES = OURS | PEERS


def medians(rows, key):
    """workload -> engine -> the median of its runs."""
    found = defaultdict(lambda: defaultdict(list))
    for row in rows:
        found[row["workload"]][row["engine"]].append(row[key])
    return {name: {engine: median(runs) for engine, runs in engines.items()} for name, engines in found.items()}


def print_table(head, lines):
    print(f"| {' | '.join(head)} |\n| --- |{' ---: |' * (len(head) - 1)}")
    for cells in lines:
        print(f"| {' | '.join(f'{cell:.2f}' if isinstance(cell, float) else cell for cell in cells)} |")
    print()


def main(paths):
    rows = [json.loads(line) for path in paths for line in Path(path).read_text().splitlines()]
    for row in rows:
        if "error" in row:
            print(f"{row['engine']} fails on {row['workload']}: {row['error']}")
    rows = [row for row in rows if "us" in row]
    times, compiles = medians(rows, "us"), medians(rows, "compile_s")
    floors = {name: min(engines.values()) for name, engines in medians(rows, "floor_us").items()}
    engines = [engine for engine in ENGINES if any(engine in row for row in times.values())]
    ratios = {e: {name: row[e] / floors[name] for name, row in times.items() if e in row} for e in engines}
    compile_s = {e: median(row[e] for row in compiles.values() if e in row) for e in engines}
    lines = [[name, f"{floors[name]:,.0f}", *(ratios[e].get(name, "") for e in engines)] for name in times]
    lines.append(["geometric mean", "", *(geometric_mean(ratios[e].values()) for e in engines)])
    lines.append(["cold compile, median, s", "", *compile_s.values()])
    print_table(["workload", "floor, µs", *(ENGINES[e] for e in engines)], lines)

    best = {name: min(peers) for name, row in times.items() if (peers := [row[p] for p in PEERS if p in row])}
    lines = []
    for engine in (e for e in engines if e in OURS):
        gains = {name: us / times[name][engine] for name, us in best.items() if engine in times[name]}
        least = min(gains, key=gains.get)
        share = compile_s[engine] / compile_s["inductor"] if "inductor" in compile_s else ""
        lines.append([OURS[engine], geometric_mean(gains.values()), f"{gains[least]:.2f}, {least}", share])
    print_table(["", "speed over the best peer's", "the least", "cold compile over Inductor's"], lines)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(sys.argv[1:])
