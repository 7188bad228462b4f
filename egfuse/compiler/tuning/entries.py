"""What a tuning file holds: the plans that `egfuse tune` measured to be best, and how they are looked up."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from egfuse.compiler.tuning.plans import write_plan
from egfuse.extract.decisions import Decisions, Fields, LocalDecisions
from egfuse.extract.machines.description import Machine
from egfuse.graph.fusion import Fusion
from egfuse.graph.specialization import Specialization
from egfuse.support.errors import visible

RATES = tuple(each.name for each in fields(Machine) if each.type in (float, "float"))  # what calibration may change


class Key(NamedTuple):
    fusion: str
    layout: str  # the specialization: strides, alignments and classes of sizes
    target: str
    device: str
    numerics: str
    emit: str


@dataclass(frozen=True)
class Entry:
    key: Key
    name: str  # this and `inputs` are for people
    inputs: str
    plan: Decisions
    floor_us: float
    default_us: float
    tuned_us: float  # `default_us` itself where the default plan won
    tried: int
    search: str  # "at the floor", "finished" or "unfinished"
    default_plan: str  # a digest of the plan that took `default_us`, since an upgrade may give another

    def describe(self) -> str:
        default = f"the default plan took {self.default_us:,.1f} us"
        outcome = default if self.tuned_us < self.default_us else "no plan was faster than this, the default"
        return f"tuned on {self.key.device} as {self.name}: it took {self.tuned_us:,.1f} us, and {outcome}"


@dataclass(frozen=True, eq=False)
class Tuning:
    path: str = ""
    entries: Mapping[Key, Entry] = field(default_factory=dict)
    machines: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # calibrated rates, by device

    def knows(self, fusion: Fusion) -> bool:
        return bool(self.entries) and fusion_digest(fusion) in {key.fusion for key in self.entries}

    def find(self, key: Key) -> Entry | None:
        """A key with no device, of a target that only compiles, takes any. Warns of entries that just miss."""
        near = sorted(other for other in self.entries if other[:2] == key[:2])
        if not near:
            return None

        def differences(other: Key) -> list[tuple[str, str]]:
            return [(found, wanted) for found, wanted in zip(other, key, strict=True) if wanted and found != wanted]

        nearest = min(near, key=lambda other: len(differences(other)))
        if not differences(nearest):
            return self.entries[nearest]
        found, wanted = map(", ".join, zip(*differences(nearest), strict=True))
        self.skip(self.entries[nearest], f"it is for {found}, and not for {wanted}")
        return None

    def local_decisions(self, key: Key) -> LocalDecisions:
        """Of all entries for this machine and these options. Where two differ, that with the greater gain wins."""
        rewrites, schedules = {}, dict[str, Fields]()
        for entry in sorted(self.entries.values(), key=_merit):
            wanted = key._replace(
                fusion=entry.key.fusion, layout=entry.key.layout, device=key.device or entry.key.device
            )
            if entry.key == wanted and entry.tuned_us < entry.default_us:
                plan = entry.plan
                for place in plan.neighbourhoods:
                    rewrites[place] = tuple(r for r in plan.rewrites if r.reductions.neighbourhood == place)
                schedules |= {kernel.key: kernel.schedule for kernel in plan.kernels if kernel.key}
        return LocalDecisions(rewrites, schedules)

    def skip(self, entry: Entry, reason: str) -> None:
        message = f"{self.path}: the entry for {entry.name} is skipped, since {reason}; run egfuse tune again"
        warnings.warn(visible(message), stacklevel=2)

    def calibrated(self, machine: Machine, device: str) -> Machine:
        rates: dict[str, Any] = {name: x for name, x in self.machines.get(device, {}).items() if name in RATES}
        return replace(machine, **rates)


NO_TUNING = Tuning()


def fusion_digest(fusion: Fusion) -> str:
    """Of what it computes. Messages name the user's lines, which move, and the specialization has the strides."""
    document = json.loads(fusion.to_json())
    del document["constraints"]
    for section, unneeded in (("nodes", ("name", "strides")), ("outputs", ("name",)), ("checks", ("message",))):
        document[section] = [{k: v for k, v in item.items() if k not in unneeded} for item in document[section]]
    return _digest(json.dumps(document, sort_keys=True))


def layout_digest(specialization: Specialization) -> str:
    classes = [(name, each.multiple, each.low, each.high) for name, each in specialization.classes]
    return _digest(json.dumps([classes, specialization.strides, specialization.alignments], default=str))


def plan_digest(plan: Decisions) -> str:
    return _digest(json.dumps(write_plan(plan), sort_keys=True))


def best_of(entries: Iterable[Entry]) -> dict[Key, Entry]:
    """Of two entries for one key it keeps that with the greater gain, since times from two GPUs do not compare."""
    return {entry.key: entry for entry in sorted(entries, key=_merit)}


def _merit(entry: Entry) -> tuple[float, int, Key, str]:
    return entry.default_us / entry.tuned_us, entry.tried, entry.key, repr(entry)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
