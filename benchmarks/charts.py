"""Draws the charts of docs/performance.md from results/, and prints the tables behind them. It needs Matplotlib."""

import json
import re
import statistics
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

RESULTS, DOCS = Path(__file__).with_name("results"), Path(__file__).parents[1] / "docs"
LABELS = {
    "egfuse-direct": "egfuse",
    "egfuse": "egfuse",
    "egfuse-graphs": "egfuse",
    "inductor": "Inductor",
    "inductor-graphs": "Inductor",
    "inductor-tuned": "Inductor",
    "xla": "XLA",
    "nvfuser": "nvFuser",
    "eager": "eager",
    "expert": "special library",
}
MARKERS = {"egfuse": "o", "Inductor": "^", "XLA": "s", "nvFuser": "x", "eager": "+", "special library": "D"}
FLOOR = "time over the floor (lower is better)"


def rows(*names):
    return [row for name in names for row in map(json.loads, (RESULTS / name).read_text().splitlines()) if "us" in row]


def ratios(measured):
    """workload -> label -> the median of an engine's runs. Of two engines with one label, the better counts."""
    runs, table = defaultdict(list), defaultdict(dict)
    for row in measured:
        runs[row["workload"], row["engine"]].append(row["us"] / row["floor_us"])
    for (name, engine), each in runs.items():
        median = statistics.median(each)
        table[name][LABELS[engine]] = min(median, table[name].get(LABELS[engine], median))
    return table


def labels_in(table):
    return [label for label in MARKERS if any(label in row for row in table.values())]


def draw_ratios(table, ticks, path):
    figure, axes = plt.subplots(figsize=(8, 1 + len(table) / 4.5), layout="constrained")
    for label in labels_in(table):
        size, layer = (50, 3) if label == "egfuse" else (20, 2)
        points = [(row[label], name) for name, row in table.items() if label in row]
        axes.scatter(*zip(*points, strict=True), size, marker=MARKERS[label], label=label, zorder=layer)
    axes.set(xscale="log", xlabel=f"{FLOOR}, on an H100", ylim=(len(table), -1))
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(DOCS / path, dpi=100)


def print_ratios(table):
    labels = labels_in(table)
    everywhere = [label for label in labels if all(label in row for row in table.values())]
    means = {label: statistics.geometric_mean(row[label] for row in table.values()) for label in everywhere}
    print(f"\n| workload | {' | '.join(labels)} |\n| --- |" + " ---: |" * len(labels))
    for name, row in {**table, "geometric mean": means}.items():
        print(f"| {name} | " + " | ".join(f"{row[label]:.2f}" if label in row else "" for label in labels) + " |")


def draw_sweep():
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    points = defaultdict(list)
    for row in rows("h100-sweep.json"):
        kind, shape, axis = re.fullmatch(r"(\D+)_([\dx]+)(?:_axis(\d))?_\w+", row["workload"]).groups()
        points[kind].append((int(shape.split("x")[int(axis or 0)]), row["us"] / row["floor_us"]))
    for (kind, pairs), marker in zip(points.items(), "o^sxvD<>*", strict=True):
        axes.scatter(*zip(*pairs, strict=True), 24, marker=marker, label=kind)
    axes.set(xscale="log", xlabel="extent of the reduced, transposed or broadcast axis", ylabel=FLOOR)
    axes.axhline(1.15, color="gray", linestyle=":")
    axes.legend()
    figure.savefig(DOCS / "sweep.png", dpi=100)


def draw_products():
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    products = rows("h100-products.json")
    for label, is_bare, marker in ("bare", True, "o"), ("with an epilogue", False, "^"):
        chosen = [row for row in products if (row["epilogue"] == "none") == is_bare]
        points = [(row["rival_us"], row["us"] / row["rival_us"]) for row in chosen]
        axes.scatter(*zip(*points, strict=True), 24, marker=marker, label=label)
    axes.set(xscale="log", xlabel="cuBLAS and then one kernel, µs on an H100")
    axes.set(ylabel="egfuse's time over that (lower is better)")
    axes.axhline(1.03, color="gray", linestyle=":")
    axes.legend()
    figure.savefig(DOCS / "products.png", dpi=100)


def main():
    fusions = rows("h100-fusions.json", "h100-fusions-peers.json")
    fusions = ratios(row for row in fusions if row["engine"] not in ("egfuse", "egfuse-ptx", "inductor-tuned"))
    blocks = ratios(rows("h100-blocks.json", "h100-blocks-peers.json"))
    more = ratios(rows("h100-more.json", "h100-more-peers.json"))
    decoding = rows("h100-decode.json", "h100-decode-peers.json")
    decoding = ratios(row for row in decoding if row["engine"] != "egfuse" and not row.get("warm"))
    draw_ratios(fusions, [1, 1.25, 1.5, 2, 3, 4, 6], "peers.png")
    draw_ratios({**blocks, **decoding}, [1, 1.5, 2, 3, 5, 10, 20, 30], "blocks.png")
    draw_sweep()
    draw_products()
    for table in fusions, blocks, decoding, more:
        print_ratios(table)


if __name__ == "__main__":
    main()
