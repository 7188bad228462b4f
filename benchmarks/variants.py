"""What the benchmarks that compare several plans of one workload share. The tuner plans, checks and times them."""

import multiprocessing
import runpy
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch
from turns import turn

import egfuse.torch
from egfuse.compiler.stages import assemble
from egfuse.graph.specialization import declared_layouts
from egfuse.runtime.executable import decode, encode
from egfuse.runtime.targets import target_named
from egfuse.tune import builds, trials
from egfuse.tune.subject import Subject


@cache
def suite(path):
    return {workload.name: workload for workload in runpy.run_path(str(path))["SUITE"]}


@cache
def captured(workload):
    shapes = [torch.empty(a.shape, dtype=torch.int64 if a.below else a.dtype, device="meta") for a in workload.args]
    return egfuse.torch.capture(workload.fn, *shapes)


def subject_of(workload, target, without=()):
    fusion = captured(workload)
    layouts, options = tuple(declared_layouts(fusion)), (("without", without),)
    return Subject(workload.name, fusion.to_json(), layouts, target_named(target), options)


def planner_of(workload, without=(), target="sm_90"):
    return builds.planner_of(subject_of(workload, target, without))[0]


def compilers():
    """A pool of processes. Submit to it before using the GPU or egglog, neither of which survives a fork."""
    return ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork"))


def compiled(plan):
    return encode(assemble(plan, target_named("sm_90"), "cuda"))


def run_all(workload, executables):
    """For each: its median microseconds with a cold L2, and how its results differ from the first's, if they do."""
    subject = subject_of(workload, "cuda")
    with turn:
        bench = trials.bench_of(subject, executables[0])
        runs = [bench.load(decode(data)) for data in executables]
        verdicts, every = bench.check(runs), bench.times(runs, 5).tolist()
    return [(sorted(times)[2], verdict) for times, verdict in zip(every, verdicts, strict=True)]
