"""What each family of rules is worth on an H100: the time of each workload with it off, over the time with all on."""

import statistics
from pathlib import Path

from variants import compiled, compilers, planner_of, run_all, suite

from egfuse.rules.catalog import select_rules

SUITE = Path(__file__).with_name("workloads.py")
FAMILIES = tuple(dict.fromkeys(rule.family for rule in select_rules("default")))
COLUMNS = {**{family: (family,) for family in FAMILIES}, "all": FAMILIES}


def build(name, without):
    return compiled(planner_of(suite(SUITE)[name], without).cheapest().plan())


def main():
    table, wrong = {}, []
    with compilers() as pool:
        jobs = {name: [pool.submit(build, name, off) for off in [(), *COLUMNS.values()]] for name in suite(SUITE)}
        for name, futures in jobs.items():
            results = run_all(suite(SUITE)[name], [future.result() for future in futures])
            wrong += [f"{name} without {off}: {x}" for off, (_, x) in zip(COLUMNS, results[1:], strict=True) if x]
            table[name] = [us / results[0][0] for us, _ in results[1:]]
    table["geometric mean"] = [statistics.geometric_mean(column) for column in zip(*table.values(), strict=True)]
    print(f"| off | {' | '.join(COLUMNS)} |\n| --- |" + " ---: |" * len(COLUMNS))
    for name, ratios in table.items():
        print(f"| {name} | " + " | ".join(f"{ratio:.2f}" for ratio in ratios) + " |")
    assert not wrong, wrong


if __name__ == "__main__":
    main()
