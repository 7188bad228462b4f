"""What the tests of the tuner share."""

from dataclasses import replace

import egfuse as eg
from egfuse.compiler.tuning.entries import Entry, plan_digest
from egfuse.graph.specialization import declared_layouts
from egfuse.runtime.targets import target_named
from egfuse.tune import builds, records
from egfuse.tune.subject import Subject


def centre(rows=64):
    fusion = eg.Fusion()
    x = fusion.input((rows, 256), eg.float32)
    fusion.output(x - eg.mean(x, axis=0))
    return fusion


def subject_of(fusion, target="cpu", **sizes):
    return Subject("centre", fusion.to_json(), tuple(declared_layouts(fusion, **sizes)), target_named(target))


def entry_for(fusion):
    """One that names the cost model's second choice."""
    subject = subject_of(fusion)
    variant = builds.planner_of(subject)[0].cheapest()
    decisions, other = variant.decisions(), variant.partition.groups[-1].search.ranked[1].schedule.fields()
    decisions = replace(decisions, kernels=(*decisions.kernels[:-1], replace(decisions.kernels[-1], schedule=other)))
    pipeline, request = subject.stages()
    measured = 4.0, 9.0, 5.0, 2, "finished", plan_digest(variant.decisions())
    return Entry(pipeline.tuning_key(request), subject.name, subject.inputs, decisions, *measured)


def saved(folder, *entries, name="tuned.json"):
    records.update(folder / name, entries)
    return folder / name
