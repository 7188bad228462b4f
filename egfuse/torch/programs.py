"""The compiled regions of this process. Regions of one structure share a program, so depth costs no compilation."""

import hashlib
import os
import tempfile
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

import egfuse as eg
from egfuse.compiler.dumps import Calls
from egfuse.compiler.options import parse_options
from egfuse.compiler.program import Program, symbols_of
from egfuse.compiler.workers import Job, Workers
from egfuse.graph.fusion import Fusion
from egfuse.runtime import driver
from egfuse.runtime.memo import Memo
from egfuse.runtime.parallel import map_distinct
from egfuse.runtime.targets import target_named
from egfuse.support.errors import Error, OutOfRange
from egfuse.torch.nodes import op_name, user_line
from egfuse.torch.regions import Region
from egfuse.torch.sizes import LocalSizes, Sizes
from egfuse.torch.translation import Translation, structure, translate


@dataclass(frozen=True)
class Compiled:
    program: Program
    size_carriers: tuple[str | int, ...]


class _New(NamedTuple):
    region: Region
    translation: Translation
    job: Job


_KNOWN: Memo[Hashable, Compiled] = Memo(4096)


class Batch:
    """The regions of one graph. Those that are new go to `workers` at once, and `finish` gives all the programs."""

    def __init__(self, regions: Sequence[Region], sizes: Sizes, options: Mapping[str, Any], workers: Workers) -> None:
        parsed = parse_options(options)
        rules = tuple(rule.fingerprint for rule in parsed.rules)
        settings = (parsed.target, parsed.emit, parsed.numerics, rules, parsed.tuning)
        self._sizes = {region: LocalSizes(sizes) for region in regions}
        self._keys: dict[Region, Hashable] = {r: (structure(r, local), settings) for r, local in self._sizes.items()}
        self._found = {key: known for key in self._keys.values() if (known := _KNOWN.get(key)) is not None}
        self._new: dict[Hashable, _New] = {}
        for region, key in self._keys.items():
            if key not in self._found and key not in self._new:
                translation = translate(region, local := self._sizes[region])
                self._new[key] = _New(region, translation, _job(translation.fusion, region.device, local, options))
        for _, _, job in sorted(self._new.values(), key=lambda new: -len(new.region.nodes)):
            workers.submit(job)

    def finish(self) -> dict[Region, Compiled]:
        folder = os.environ.get("EGFUSE_DUMP", "")
        if folder:
            for new in self._new.values():
                _save(new.job.fusion, Path(folder))  # first, in case compiling it crashes
        made = map_distinct(lambda key: _KNOWN.keep(key, _compile(*self._new[key])), list(self._new))
        compiled = self._found | dict(zip(self._new, made, strict=True))
        if folder:
            for program in (each.program for each in compiled.values()):
                program._on_call = Calls(program.fusion, _save(program.fusion, Path(folder)))
        return {region: _for_region(compiled[key], self._sizes[region]) for region, key in self._keys.items()}


def _for_region(shared: Compiled, sizes: LocalSizes) -> Compiled:
    lengths = [sizes.original(length) if isinstance(length, str) else length for length in shared.size_carriers]
    return Compiled(shared.program, tuple(lengths))


def _job(fusion: Fusion, device: torch.device, sizes: LocalSizes, options: Mapping[str, Any]) -> Job:
    # A model on a GPU still does some of its work on the host.
    name = device.type if options.get("target") in (None, "cuda") else options["target"]
    hints = {symbol: sizes.hints[sizes.original(symbol)] for symbol in symbols_of(fusion)}
    return Job(fusion, {**options, "target": name}, target_named(name, device.index), hints)


def _compile(region: Region, translation: Translation, job: Job) -> Compiled:
    try:
        job.wait()
        # A new thread has no current GPU, and would compile for the first.
        with driver.on_device(job.target.ordinal):
            return Compiled(eg.compile(job.fusion, **job.options), translation.size_carriers)
    except Exception as error:
        raise failure(error, job.fusion, describe(region)) from error


def describe(region: Region) -> str:
    ops = list(dict.fromkeys(op_name(node).removeprefix("aten.").partition(".")[0] for node in region.nodes))
    return (
        f"the fusion of {', '.join(ops[:8])}{', ...' * (len(ops) > 8)}{user_line((region.outputs or region.nodes)[-1])}"
    )


def failure(error: Exception, fusion: Fusion, description: str) -> Error:
    """An error that names the fusion in which `error` arose. Unless an index was at fault, the fusion is saved."""
    if isinstance(error, eg.UnsoundRule):  # a saved fusion does not hold the rule, and would not repeat this
        return error
    if isinstance(error, OutOfRange):
        return OutOfRange(f"{description} failed: {error}")
    path = _save(fusion, Path(os.environ.get("EGFUSE_DUMP") or _temporary_folder()))
    cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return Error(f"{description} failed: {cause}\nIt is saved as {path}; to repeat it: egfuse run {path}")


@cache
def _temporary_folder() -> str:
    return tempfile.mkdtemp(prefix="egfuse-")


def _save(fusion: Fusion, folder: Path) -> Path:
    path = folder / f"fusion-{hashlib.sha256(fusion.to_json().encode()).hexdigest()[:12]}.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}") from None
    fusion.save(path)
    return path
