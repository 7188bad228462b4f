"""Which rules there are, and which of them a compilation uses."""

import os
import runpy
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

from egfuse.ir.graph import Numerics
from egfuse.rules.families import (
    arith,
    domain,
    gather,
    index,
    online,
    peel,
    product,
    reduce,
    rfactor,
    scan,
    scatter,
    view,
)
from egfuse.rules.language.attributes import patterns_in
from egfuse.rules.language.patterns import Call, Node, Number
from egfuse.rules.language.rule import MODES, Rule
from egfuse.support.errors import Error

FAMILIES = (peel, view, gather, domain, rfactor, scan, scatter, reduce, product, online, arith, index)
# `without` takes this too, for the array library's matrix products. They change no term, so the family has no equation.
LIBRARY = "library"


def _rules_in(source: Any) -> list[Rule]:
    match source:
        case Rule():
            return [source]
        case ModuleType():
            return [value for value in vars(source).values() if isinstance(value, Rule)]
        case str() | os.PathLike():
            return load_rules(source)
        case Iterable() if not isinstance(source, bytes):
            return [found for item in source for found in _rules_in(item)]
    raise Error(f"{source!r} is not a rule, a module of rules or the path of one: make a rule with @egfuse.rule")


BUILT_IN = frozenset(rule.name for rule in _rules_in(FAMILIES))
# These only move views about. They move no kernel boundary, so extraction judges them by counting work.
RESPELLINGS = frozenset(rule.name for rule in _rules_in((peel, view, domain, index)))
RESPELLINGS |= {rule.name for rule in _rules_in(product) if rule.respells}
# These may move one, wherever their nodes stand, so extraction tries each by partitioning.
PRODUCT_TRIALS = frozenset(rule.name for rule in _rules_in(product)) - RESPELLINGS - {product.widened_product.name}
# Each of these rewrites a product and its statistics, which gain only together.
JOINT_TRIALS = frozenset(rule.name for rule in _rules_in(online) if rule.derivation)
PRODUCT_TRIALS |= JOINT_TRIALS


def load_rules(path: str | os.PathLike[str]) -> list[Rule]:
    """Runs a Python file, and gives the rules at its top level."""
    if not os.path.isfile(path):
        raise Error(f"there is no file of rules at {os.fspath(path)!r}")
    found = [value for value in runpy.run_path(os.fspath(path)).values() if isinstance(value, Rule)]
    if not found:
        raise Error(f"{os.fspath(path)} defines no rule: make one with @egfuse.rule")
    return found


@cache
def _installed() -> tuple[Rule, ...]:
    found: list[Rule] = []
    for entry in sorted(entry_points(group="egfuse.rules"), key=lambda entry: (entry.name, entry.value)):
        try:
            found += _rules_in(entry.load())
        except (ImportError, AttributeError) as error:
            raise Error(f"the entry point {entry.name} = {entry.value} of egfuse.rules failed: {error}") from error
    return tuple(found)


def all_rules(extra: Any = ()) -> tuple[Rule, ...]:
    """The built-in rules, those of installed packages, then `extra`: rules, modules of rules, or paths of files."""
    return tuple(dict.fromkeys([*_rules_in(FAMILIES), *_installed(), *_rules_in(extra)]))


def select_rules(numerics: Numerics, extra: Any = (), without: Iterable[str] = ()) -> tuple[Rule, ...]:
    """The rules that hold under `numerics`, but for the rules and families named in `without`."""
    if numerics not in MODES:
        raise Error(f"numerics must be one of {', '.join(MODES)}, and is {numerics!r}")
    rules, names = all_rules(extra), [without] if isinstance(without, str) else list(without)
    for name in names:
        if name != LIBRARY and not any(name in (rule.name, rule.family) for rule in rules):
            families = ", ".join(dict.fromkeys([*(rule.family for rule in rules), LIBRARY]))
            raise Error(f"without= names {name!r}, which is no rule and no family; the families are {families}")
    allowed = MODES[: MODES.index(numerics) + 1]
    chosen = [r for r in rules if r.numerics in allowed and r.name not in names and r.family not in names]
    is_needed = any(_writes_square_as_power(rule) for rule in chosen if not rule.built_in)
    return tuple(rule for rule in chosen if is_needed or rule is not arith.square_as_power)


def _writes_square_as_power(rule: Rule) -> bool:
    """Whether a left side has `x**2`."""
    for part in patterns_in([equation.sides for equation in rule.equations]):
        match part:
            case Node(call=Call(name="pow"), operands=(_, Number(parts=(int(2) | float(2),)))):
                return True
    return False
