"""The options of `compile` and `jit`."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from egfuse.compiler.tuning.entries import NO_TUNING, Tuning
from egfuse.compiler.tuning.file import load_tuning
from egfuse.ir.graph import Numerics
from egfuse.rules.catalog import LIBRARY, all_rules, select_rules
from egfuse.rules.language.rule import Rule
from egfuse.runtime.forks import holding_off_forks
from egfuse.runtime.targets import Emit
from egfuse.support.errors import Error

_TARGET = re.compile("cpu|cuda|sim|sm_[1-9][0-9]{1,2}")
_NAMES = ("target", "emit", "numerics", "rules", "without", "tuning")


@dataclass(frozen=True)
class Options:
    target: str | None  # None: where the arrays of each call are
    emit: Emit
    numerics: Numerics
    rules: tuple[Rule, ...]  # all that are in use
    tuning: Tuning
    offered: tuple[Rule, ...]  # those too that `numerics` and `without` leave out
    library: bool  # whether the array library may multiply matrices

    @property
    def compiles_only(self) -> bool:
        return self.target is not None and self.target.startswith("sm_")


@holding_off_forks()  # it may import rules
def parse_options(given: Mapping[str, Any], others: tuple[str, ...] = ()) -> Options:
    """`others` are the options that the caller has taken for itself, which an error lists too."""
    if unknown := [name for name in given if name not in _NAMES]:
        raise Error(f"there is no option {unknown[0]!r}; the options are {', '.join(_NAMES + others)}")
    target = given.get("target")
    if target is not None and not (isinstance(target, str) and _TARGET.fullmatch(target)):
        raise Error(f"target must be 'cpu', 'cuda', 'sim' or an architecture such as 'sm_90', and is {target!r}")
    emit, numerics = _choice(given, "emit", Emit, "cuda"), _choice(given, "numerics", Numerics, "default")
    without = given.get("without", ())
    if not isinstance(without, Iterable):
        raise Error(f"without must be the names of rules or families, and is {without!r}")
    without = [without] if isinstance(without, str) else list(without)
    offered = all_rules(given.get("rules", ()))
    rules = select_rules(numerics, offered, without)
    return Options(target, emit, numerics, rules, _tuning(given.get("tuning")), offered, LIBRARY not in without)


def _tuning(given: object) -> Tuning:
    if given is None:
        return load_tuning(path) if (path := os.environ.get("EGFUSE_TUNING")) else NO_TUNING
    if not isinstance(given, str | os.PathLike | Tuning):
        raise Error(f"tuning must be the path of a file from `egfuse tune`, and is {given!r}")
    return given if isinstance(given, Tuning) else load_tuning(given)


def _choice(given: Mapping[str, Any], name: str, choices: object, default: str) -> Any:
    value = given.get(name, default)
    if not isinstance(value, str) or value not in get_args(choices):
        raise Error(f"{name} must be one of {', '.join(map(repr, get_args(choices)))}, and is {value!r}")
    return value
