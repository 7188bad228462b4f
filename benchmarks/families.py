"""What each family of rules is worth on an H100: the time of each workload with it off, over the time with all on.

python families.py [SUITE]
"""

import statistics
import sys
from pathlib import Path

from variants import compiled, compilers, planner_of, run_all, suite

from egfuse.rules.catalog import select_rules

SUITE = Path(__file__).with_name("workloads.py")
FAMILIES = tuple(dict.fromkeys(rule.family for rule in select_rules("default")))
COLUMNS = {**{family: (family,) for family in FAMILIES}, "all": FAMILIES}


def build(path, name, without):
    return compiled(planner_of(suite(path)[name], without).cheapest().plan())


def ratios(workload, executables):
    """Equal executables are timed once."""
    distinct = list(dict.fromkeys(executables))
    results = dict(zip(distinct, run_all(workload, distinct), strict=True))
    assert not (wrong := [difference for _, difference in results.values() if difference]), (workload.name, wrong)
    return [results[each][0] / results[executables[0]][0] for each in executables[1:]]


def print_table(columns, rows):
    def line(name, ratios):
        print(f"| {name} | " + " | ".join(f"{ratio:.2f}" for ratio in ratios) + " |", flush=True)
        return ratios

    print(f"| off | {' | '.join(columns)} |\n| --- |" + " ---: |" * len(columns))
    printed = [line(*row) for row in rows]
    line("geometric mean", [statistics.geometric_mean(column) for column in zip(*printed, strict=True)])


def main(path=SUITE):
    with compilers() as pool:
        jobs = {name: [pool.submit(build, path, name, off) for off in [(), *COLUMNS.values()]] for name in suite(path)}
        rows = ((name, ratios(suite(path)[name], [job.result() for job in each])) for name, each in jobs.items())
        print_table(COLUMNS, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
