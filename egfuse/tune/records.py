"""What a search leaves on disk: the tuning file, and logs of its trials with one JSON object a line."""

import fcntl
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from egfuse.compiler.tuning.entries import NO_TUNING, Entry, Tuning, best_of
from egfuse.compiler.tuning.file import VERSION, load_tuning, tuning_json
from egfuse.support.atomic import append_lines, write_files
from egfuse.support.errors import Error

Row = dict[str, Any]
_FORMAT = {"version": VERSION}  # of the plans in a log


def update(
    path: Path,
    entries: Iterable[Entry] = (),
    machines: Mapping[str, Mapping[str, float]] = {},
    keeps: Callable[[Entry, Entry], bool] = lambda old, new: False,
) -> Tuning:
    """Adds to the tuning file, or makes it. It is whole at every moment, and several searches may share it.

    A new entry replaces the one with its key, unless `keeps` says so of the two.
    """
    if path.exists() and not path.is_file():
        raise Error(f"cannot save to {path}: it is not a plain file")
    path = path.resolve()
    try:
        with _locked(path.parent):
            old = load_tuning(path) if path.exists() and path.stat().st_size else NO_TUNING
            added = {e.key: e for e in entries if e.key not in old.entries or not keeps(old.entries[e.key], e)}
            new = Tuning(str(path), {**old.entries, **added}, {**old.machines, **machines})
            write_files({path: tuning_json(new).encode()})
    except OSError as error:
        raise Error(f"cannot save to {path}: {error.strerror}") from None
    return new


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems lock no folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def merge(path: Path, others: Iterable[Path], tell: Callable[[str], object] = print) -> Tuning:
    """Of the entries for one key it keeps that with the greatest gain, unless that is `path`'s and is outdated."""
    files = [load_tuning(other) for other in others]
    entries = best_of(entry for file in files for entry in file.entries.values()).values()

    def keeps(old: Entry, new: Entry) -> bool:
        if old.gain <= new.gain:
            return False
        # The same rewrites give the same terms, unless the rules or the release differ.
        has_other_terms = old.plan.rewrites == new.plan.rewrites and old.plan.terms != new.plan.terms
        if old.default_plan != new.default_plan or has_other_terms:
            tell(f"{old.name}: replaced the entry in {path}, which gained more, but with other rules or another egfuse")
            return False
        tell(f"{old.name}: kept the entry in {path}, which gains more: {old.gain:.3f} against {new.gain:.3f}")
        return True

    return update(path, entries, {device: rates for file in files for device, rates in file.machines.items()}, keeps)


def append(path: Path, rows: Iterable[Row]) -> None:
    try:
        append_lines(path, [json.dumps(row | _FORMAT) for row in rows])
    except OSError as error:
        raise Error(f"cannot save to {path}: {error.strerror}") from None


def read(path: Path) -> Iterator[Row]:
    """A line that a kill cut short is left out, and so is one of another version."""
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            if isinstance(row := json.loads(line), dict) and _FORMAT.items() <= row.items():
                yield row
