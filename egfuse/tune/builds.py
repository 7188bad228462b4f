"""The work of the tuner's compiling processes: they plan a subject with given decisions, and compile the plan."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice

from egfuse.compiler.stages import assemble
from egfuse.extract.decisions import Decisions, Fields
from egfuse.extract.graph_variant import GraphVariant
from egfuse.extract.loops.body import Refusal
from egfuse.extract.planner import Planner
from egfuse.extract.schedule.family import Candidate
from egfuse.ir.index import typical
from egfuse.runtime.executable import encode
from egfuse.runtime.targets import Emit
from egfuse.tune.subject import Subject

MOST_VARIANTS = 6
MOST_OPTIONS = 250  # schedules of one kernel
WORTH_TIMING = 1.6  # times the best estimate: the cost model is seldom so far off


@dataclass(frozen=True)
class Option:
    """A schedule that a kernel could have."""

    schedule: Fields
    estimate_us: float
    traits: tuple[str, ...]  # its features, by which the time of one schedule predicts those of others


@dataclass(frozen=True)
class Launch:
    schedule: str  # for people
    estimate_us: float
    computes: list[tuple[int, ...]]  # the fusion roots of each of its bodies


@dataclass(frozen=True)
class Built:
    """A compiled plan, and the changes that could be made to it."""

    decisions: Decisions
    executable: bytes
    kernels: tuple[Launch, ...]
    chosen: tuple[Option, ...]  # for each of `decisions.kernels`
    alternatives: tuple[tuple[Option, ...], ...]  # for each of them too, the cheapest first
    shared: tuple[int, ...]  # the terms that may be stored or computed again
    rivals: tuple[Decisions, ...] = ()  # with one kernel's best schedule of another family, such as the library's


@lru_cache(maxsize=32)
def planner_of(subject: Subject) -> tuple[Planner, Emit]:
    pipeline, request = subject.stages()
    return pipeline.planner(request), pipeline.options.emit


def lower_priority() -> None:
    """Compiling must not delay the process that times."""
    os.nice(5)


def first_plans(subject: Subject, decisions: Decisions | None) -> tuple[Built, Built | None]:
    """The default plan, and that of an earlier search, if there is one and it still applies."""
    planner, _ = planner_of(subject)
    default = _built(subject, planner.cheapest())
    if decisions is None or decisions == default.decisions:
        return default, default if decisions else None
    try:
        return default, _built(subject, planner.exactly(decisions))
    except Refusal:
        return default, None


def build(subject: Subject, decisions: Decisions, default_us: float) -> Built | None:
    """The cost model fills in what `decisions` leave open. None if they are illegal, or far slower than the default."""
    planner, _ = planner_of(subject)
    try:
        variant = planner.following(decisions)
        if variant.partition.us > WORTH_TIMING * default_us + 2 * subject.target.machine.launch_us:
            return None
        # Time the plan that the stored decisions will give: with horizontal fusion it can differ from this one.
        if any(len(members) > 1 for members in variant.bundles()):
            variant = planner.following(variant.decisions())
    except Refusal:
        return None
    return _built(subject, variant)


def other_variants(subject: Subject) -> list[Decisions]:
    """The other ways to do the reductions, the cheapest first."""
    _, *others = planner_of(subject)[0].explore()
    others.sort(key=lambda variant: variant.boundaries.rough_us)
    return [variant.decisions() for variant in others[:MOST_VARIANTS]]


def _built(subject: Subject, variant: GraphVariant) -> Built:
    plan, decisions, chosen, alternatives, rivals = variant.plan(), variant.decisions(), [], [], []
    for group, kernel in zip(variant.partition.groups, decisions.kernels, strict=True):
        limit = WORTH_TIMING * group.allowed[0].estimate.us
        near = (_option(candidate) for candidate in group.allowed if candidate.estimate.us <= limit)
        alternatives.append(tuple(islice(near, MOST_OPTIONS)))
        chosen.append(_option(own := group.find(kernel.schedule) or group.candidates[0]))
        best_of_families = {candidate.family: candidate for candidate in reversed(group.allowed)}
        for rival in best_of_families.values():
            if rival.family is not own.family and rival.estimate.us <= limit:
                changed = replace(kernel, schedule=rival.schedule.fields())
                rivals.append(
                    replace(decisions, kernels=tuple(changed if k is kernel else k for k in decisions.kernels))
                )
    launches = zip(plan.kernels, variant.bundles(), strict=True)
    return Built(
        decisions,
        encode(assemble(plan, subject.target, planner_of(subject)[1])),
        tuple(
            Launch(k.description, k.estimate_us, [variant.partition.decision(group).roots for group, _ in bodies])
            for k, bodies in launches
        ),
        tuple(chosen),
        tuple(alternatives),
        tuple(variant.partition.shared_values()),
        tuple(rivals),
    )


def _option(candidate: Candidate) -> Option:
    fields = candidate.schedule.fields()
    return Option(fields, candidate.estimate.us, tuple(_traits(candidate, fields)))


def _traits(candidate: Candidate, fields: Fields) -> Iterator[str]:
    """Numbers count by their order of magnitude."""
    schedule, resident = candidate.schedule, candidate.estimate.occupancy.resident
    for name, value in (dict(fields) | {"blocks": typical(schedule.blocks), "threads": schedule.threads}).items():
        is_number = isinstance(value, int) or (isinstance(value, str) and value.isdigit())
        yield f"{name} {int(value).bit_length() if is_number and not isinstance(value, tuple) else value}"
    yield f"resident {resident}"
