"""Tuning files: the plans that `egfuse tune` measured to be best. docs/tuning.md describes the format."""

from __future__ import annotations

import hashlib
import json
import os
import reprlib
import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple

from egfuse.compiler.tuning.migration import plan_of_version_1
from egfuse.compiler.tuning.plans import read_plan, write_plan
from egfuse.extract.decisions import Decisions, Fields, LocalDecisions
from egfuse.extract.machines.cpu import host_cpu
from egfuse.extract.machines.description import Machine
from egfuse.extract.machines.gpus import H100
from egfuse.graph.files.records import Record, read_bytes
from egfuse.graph.fusion import Fusion
from egfuse.graph.specialization import Specialization
from egfuse.support.errors import Error, visible, within

FORMAT = "egfuse tuning"
VERSION = 2
RATES = tuple(each.name for each in fields(Machine) if each.type in (float, "float"))

_LEEWAY = 1000  # times, by which a rate may differ from the built-in ones
# Exponents, and a share that is taken away up to 4 times.
_NARROWER = {"overlap": (0.5, 10), "code_exponent": (1e-3, 2), "cluster_loss": (1e-4, 0.24)}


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

    def to_json(self) -> str:
        """Raises if the text would not load."""
        entries = [_written(self.entries[key]) for key in sorted(self.entries)]
        document = {"format": FORMAT, "version": VERSION, "entries": entries, "machines": self.machines}
        text = json.dumps(document, indent=1, sort_keys=True) + "\n"
        with within(f"cannot save to {self.path}"):
            _read(text.encode())
        return text


NONE = Tuning()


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


def rate_range(name: str) -> tuple[float, float]:
    """Within it, the cost model's arithmetic holds."""
    known = [rate for machine in (H100, host_cpu()) if (rate := getattr(machine, name))]
    return _NARROWER.get(name) or (min(known) / _LEEWAY, max(known) * _LEEWAY)


def load(path: str | os.PathLike[str]) -> Tuning:
    """The same object for as long as the file stays the same."""
    with within(f"cannot read the tuning file {path}"):
        return _parsed(read_bytes(path), os.fspath(path))


@lru_cache(maxsize=8)
def _parsed(data: bytes, path: str) -> Tuning:
    entries, machines = _read(data)
    if unknown := sorted({name for rates in machines.values() for name in rates}.difference(RATES)):
        message = f"{path}: the rates {reprlib.repr(unknown)} are not used by this egfuse; run egfuse tune --calibrate"
        warnings.warn(visible(message), stacklevel=2)
    return Tuning(path, best_of(entries), machines)


def _read(data: bytes) -> tuple[list[Entry], dict[str, dict[str, float]]]:
    top, version = Record.document(data, FORMAT, VERSION)
    entries = [_entry(*item, version) for item in top.entries("entries")]
    machines = {device: _rates(device, rates) for device, rates in top.get("machines", dict).items()}
    top.close()
    return entries, machines


def _number(record: Record, key: str, least: float = sys.float_info.min, most: float = sys.float_info.max) -> float:
    if type(value := record.take(key)) not in (int, float) or not least <= value <= most:
        wanted = f"from {least:g} to {most:g}" if most < sys.float_info.max else "above 0" if least else "of 0 or more"
        raise Error(f"{reprlib.repr(key)} needs a number {wanted}, not {reprlib.repr(value)}")
    return float(value)


def _rates(device: str, given: Any) -> dict[str, float]:
    with Record.at(f"machines[{device[:80]!r}]", given) as rates:
        return {name: _number(rates, name, *(rate_range(name) if name in RATES else ())) for name in list(rates.fields)}


def _entry(place: str, given: Any, version: int) -> Entry:
    with Record.at(place, given) as entry:
        key, plan = Key(*(entry.get(name, str) for name in Key._fields)), entry.take("plan")
        if version == 1:
            plan = plan_of_version_1(plan)
        return Entry(
            key,
            entry.get("name", str),
            entry.get("inputs", str),
            read_plan(plan),
            _number(entry, "floor_us", least=0),
            _number(entry, "default_us"),
            _number(entry, "tuned_us"),
            entry.get("tried", int),
            entry.get("search", str),
            entry.get("default_plan", str),
        )


def _written(entry: Entry) -> dict[str, Any]:
    facts = {name: value for name, value in vars(entry).items() if name not in ("key", "plan")}
    return entry.key._asdict() | facts | {"plan": write_plan(entry.plan)}
