"""A plan's decisions as JSON, the `plan` of a tuning file's entry."""

import reprlib
from typing import Any

from egfuse.extract.decisions import Decisions, FieldValue, KernelDecision, Reductions, Rewrite
from egfuse.graph.serialization.records import Record, typed
from egfuse.support.errors import Error


def write_plan(plan: Decisions) -> dict[str, Any]:
    rewrites = [{"rule": rewrite.rule, **vars(rewrite.reductions)} for rewrite in plan.rewrites]
    kernels = [
        {"key": k.key, "computes": k.roots, "recomputed": k.recomputed, "schedule": dict(k.schedule)}
        for k in plan.kernels
    ]
    return {"neighbourhoods": plan.neighbourhoods, "rewrites": rewrites, "terms": plan.terms, "kernels": kernels}


def read_plan(given: Any) -> Decisions:
    with Record.at("plan", given) as plan:
        rewrites = tuple(_rewrite(*item) for item in plan.entries("rewrites"))
        kernels = tuple(_kernel(*item) for item in plan.entries("kernels"))
        return Decisions(rewrites, plan.get("terms", str), kernels, plan.each("neighbourhoods", str))


def _rewrite(place: str, given: Any) -> Rewrite:
    with Record.at(place, given) as rewrite:
        where = Reductions(rewrite.get("neighbourhood", str), rewrite.each("shape", str), rewrite.each("axes", int))
        return Rewrite(rewrite.get("rule", str), where)


def _kernel(place: str, given: Any) -> KernelDecision:
    with Record.at(place, given) as kernel:
        schedule = tuple((name, _field(name, value)) for name, value in sorted(kernel.get("schedule", dict).items()))
        positions = kernel.each("computes", int), kernel.each("recomputed", int)
        return KernelDecision(*positions, schedule, kernel.get("key", str))


def _field(name: str, value: Any) -> FieldValue:
    """Each family of schedules has its own fields, so one that is unknown here only matches no schedule."""
    if isinstance(value, list):
        return tuple(typed(item, str, name) for item in value)
    if not isinstance(value, int | str):
        raise Error(f"{reprlib.repr(name)} needs an integer, a bool, a string or a list, not {reprlib.repr(value)}")
    return value
