"""Programs under schedules that the search offers, whether or not the cost model would choose them."""

from dataclasses import MISSING, dataclass, fields

import egfuse as eg
from egfuse.compiler.options import parse_options
from egfuse.compiler.pipeline import Pipeline
from egfuse.compiler.program import Program, Request
from egfuse.compiler.stages import assemble
from egfuse.extract.loops.body import Refusal
from egfuse.extract.plan import Plan
from egfuse.extract.schedule.simt.schedule import SimtSchedule
from egfuse.graph.specialization import bind, declared_layouts
from egfuse.runtime.targets import target_named

OPTIONAL = {f.name: f.default for f in fields(SimtSchedule) if f.default is not MISSING}
del OPTIONAL["unroll"], OPTIONAL["chunks"]  # sizes, which choose no other code


def softmax(axis):
    def function(x):
        weights = eg.exp(x - eg.max(x, axis=axis, keepdims=True))
        return (weights / eg.sum(weights, axis=axis, keepdims=True),)

    return function


def norm_backward(axis):
    def function(dy, x):
        return dy - eg.mean(dy * x, axis=axis, keepdims=True) * x, eg.sum(dy * x, axis=1 - axis)

    return function


def fusion_of(function, arrays):
    fusion = eg.Fusion()
    for result in function(*(fusion.input(array.shape, str(array.dtype)) for array in arrays)):
        fusion.output(result)
    return fusion


def kind_of(schedule):
    """The words for all that decides which code is lowered for a schedule, its sizes aside."""
    shuffles, warps = schedule.exchanges(32)
    words = {name for name, default in OPTIONAL.items() if getattr(schedule, name) != default}
    facts = {"columns": schedule.columns, "shuffles": shuffles, "warps": warps > 1, "wide": schedule.cluster > 8}
    return frozenset({*words, schedule.hold, *(word for word, holds in facts.items() if holds)})


@dataclass(frozen=True)
class _Planned:
    pipeline: Pipeline
    plan: Plan

    def __getattr__(self, name):
        return getattr(self.pipeline, name)

    def executable(self, request):
        return assemble(self.plan, request.target, self.options.emit)


@dataclass(frozen=True)
class Offer:
    """One schedule for one kernel of one variant."""

    pipeline: Pipeline
    variant: object
    group: object
    candidate: object

    @property
    def schedule(self):
        return self.candidate.schedule

    @property
    def description(self):
        return self.schedule.describe(self.group.body)

    def program(self):
        """None if the kernels after this one cannot follow it."""
        partition = self.variant.partition
        kernels = [partition.decision(g, self.candidate if g is self.group else None) for g in partition.groups]
        try:
            return Program(_Planned(self.pipeline, self.variant.redrawn(kernels).plan()))
        except Refusal:
            return None


def offers(fusion, **options):
    """For each kernel of each variant, the cheapest first."""
    pipeline = Pipeline(fusion, parse_options(options))
    request = Request(bind(fusion, declared_layouts(fusion))[0], target_named(options["target"]))
    return [
        Offer(pipeline, variant, group, candidate)
        for variant in pipeline.planner(request).explore()
        for group in variant.partition.groups
        for candidate in group.search.ranked
    ]
