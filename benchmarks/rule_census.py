"""For each built-in rule: in how many programs it fires, and in how many it shapes the plan for an H100. Needs no GPU.

    python rule_census.py [REGEX]

A rule shapes a plan if it made one of the chosen nodes, or if the e-graph lacks the chosen terms without it. The
second finds a rule that only merges classes, or that only lets another rule match. A rule that shapes none of these
plans has a program of its own in tests/rules/families/test_gains.py.
"""

import re
import sys
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import block_suite
import more_blocks
import more_workloads
import numpy as np
import numpy_programs
import others
import torch
import workloads

import egfuse as eg
import egfuse.torch
from egfuse.cli import cases
from egfuse.compiler.stages import inquiry
from egfuse.compiler.workers import Job
from egfuse.rules.catalog import all_rules
from egfuse.runtime.targets import target_named

TARGET = "sm_90"
EXAMPLES = Path(__file__).parents[1] / "examples"


class Traced(BaseException):
    """Stops torch.compile once it has handed over the fusions of both passes."""


def torch_jobs(function, arguments, train=False):
    """`arguments` are meta tensors. The memory of their stand-ins is never touched."""
    jobs = []
    tensors = [torch.empty(a.shape, dtype=a.dtype, requires_grad=train and a.is_floating_point()) for a in arguments]
    torch.compiler.reset()
    with (
        patch("egfuse.torch.dynamo.Workers", return_value=Mock(count=1, submit=jobs.append)),
        patch("egfuse.torch.programs.Batch.finish", side_effect=Traced),
        patch("egfuse.torch.passes.common.TENSOR_CORES", ("cpu",)),
        suppress(Traced),
    ):
        torch.compile(function, backend=egfuse.torch.backend, dynamic=False, options={"target": TARGET})(*tensors)
    return jobs


def numpy_jobs(function, draw):
    fusion = eg.jit(function).trace(*draw(np.random.default_rng(0)))
    return [Job(fusion, {}, target_named(TARGET), {})]


def example_jobs(path):
    given = Mock(fusion=str(path), size=[], target=TARGET, emit=None, numerics=None, rules=[], without=[])
    found = cases.cases_of(given)
    return [Job(c.fusion, c.options, target_named(TARGET), c.sizes if c.arguments is None else {}) for c in found]


def programs():
    """Each name, with a function that gives its fusions."""
    for each in workloads.SUITE + more_workloads.SUITE + others.SUITE:
        shapes = [torch.empty(a.shape, dtype=torch.int64 if a.below else a.dtype, device="meta") for a in each.args]
        yield each.name, partial(torch_jobs, each.fn, shapes)
    for block in block_suite.BLOCKS + more_blocks.BLOCKS:
        with torch.device("meta"):
            shapes = block.make(lambda n: n)
        yield block.fn.__name__, partial(torch_jobs, block.fn, shapes, block.train)
    for function, draw in numpy_programs.PROGRAMS.items():
        yield function.__name__, partial(numpy_jobs, function, draw)
    for path in sorted(EXAMPLES.glob("*.py")):
        if path.stem not in ("demo", "torch_compile", "nvfuser_script"):  # these run programs as they are loaded
            yield path.name, partial(example_jobs, path)


def census(job):
    """The rules that fire, and those that shape the plan."""
    pipeline, request = job.stages()
    planner = pipeline.planner(request)
    egraph, choice = planner.egraph, planner.cheapest().choice
    fired, roots = {name for name, _ in egraph.fired}, [choice.terms[root] for root in egraph.roots]

    def needed(names):
        fewer = Job(job.fusion, {**job.options, "without": names}, job.target, job.sizes).stages()[0]
        if not names or inquiry(egraph.graph, fewer.options).holds(roots):
            return []
        return names if len(names) == 1 else needed(names[::2]) + needed(names[1::2])

    return fired, {*choice.rules, *needed(sorted(fired - {*choice.rules}))}


def main(only=""):
    fired, shaped, count = defaultdict(list), defaultdict(list), 0
    for name, jobs in programs():
        if re.search(only, name):
            count, found = count + 1, [census(job) for job in jobs()]
            for rule in {rule for rules, _ in found for rule in rules}:
                fired[rule].append(name)
            for rule in {rule for _, rules in found for rule in rules}:
                shaped[rule].append(name)
    print(f"| family | rule | of {count}, fired in | shaped | such as |\n| --- | --- | ---: | ---: | --- |")
    for rule in all_rules():
        counts = len(fired[rule.name]), len(shaped[rule.name]), ", ".join(shaped[rule.name][:3])
        print("|", " | ".join(map(str, (rule.family, rule.name, *counts))), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
