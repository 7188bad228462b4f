"""Reads and writes tuning files. docs/tuning.md describes the format."""

import json
import os
import reprlib
import sys
import warnings
from functools import lru_cache
from typing import Any

from egfuse.compiler.tuning.entries import RATES, Entry, Key, Tuning, best_of
from egfuse.compiler.tuning.migration import plan_of_version_1
from egfuse.compiler.tuning.plans import read_plan, write_plan
from egfuse.extract.machines.cpu import host_cpu
from egfuse.extract.machines.gpus import H100
from egfuse.graph.serialization.records import Record, read_bytes
from egfuse.support.errors import Error, visible, within

FORMAT = "egfuse tuning"
VERSION = 2

_LEEWAY = 1000  # times, by which a rate may differ from the built-in ones
# Two exponents, and a share of the speed that is lost up to 4 times, so must stay under a quarter.
_NARROWER = {"overlap": (0.5, 10), "code_exponent": (1e-3, 2), "cluster_loss": (1e-4, 0.24)}


def rate_range(name: str) -> tuple[float, float]:
    """The values that a file may give a rate. Outside them the cost model's arithmetic could overflow."""
    known = [rate for machine in (H100, host_cpu()) if (rate := getattr(machine, name))]
    return _NARROWER.get(name) or (min(known) / _LEEWAY, max(known) * _LEEWAY)


def load_tuning(path: str | os.PathLike[str]) -> Tuning:
    """The same object for as long as the file stays the same."""
    with within(f"cannot read the tuning file {path}"):
        return _parsed(read_bytes(path), os.fspath(path))


def tuning_json(tuning: Tuning) -> str:
    """The text of its file. Raises if that would not load."""
    entries = [_written(tuning.entries[key]) for key in sorted(tuning.entries)]
    document = {"format": FORMAT, "version": VERSION, "entries": entries, "machines": tuning.machines}
    text = json.dumps(document, indent=1, sort_keys=True) + "\n"
    with within(f"cannot save to {tuning.path}"):
        _read(text.encode())
    return text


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
