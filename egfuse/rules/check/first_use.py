"""What a user's rule must pass before it adds a term to an e-graph.

Once for the rule, it is tried on generated cases. Then at each different match, its right side is proved to stay in
bounds, and the two sides are compared at the shapes, dtypes and constants of that match. So `sum(x) -> sum(x[:100])`,
which holds on every generated shape, is refused where `x` has 4,096 elements.
"""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from egfuse.ir.terms import Input, Reduce, Term, walk
from egfuse.rules.check.checker import UnsoundRule, check_sample, styles_of, try_generated, unsound
from egfuse.rules.check.in_bounds import Unproved, edge_sizes, require_in_bounds, symbols_in
from egfuse.rules.check.samples import RANGES, STATES, Sample, ranges_of
from egfuse.rules.check.shrinking import at_sizes, largest, shrunk
from egfuse.rules.language.conditions import Within
from egfuse.rules.language.equation import Equation
from egfuse.rules.language.ranges import ANYTHING, FINITE, NONNEGATIVE, Range, widest
from egfuse.rules.language.rule import Rule
from egfuse.support.errors import Error

_SMALL = 1 << 16  # elements; a larger case is tried on fewer styles of value
_LARGEST = 1 << 25
_RANGE_ATTEMPTS = 2000
_INPUT_RANGES: tuple[Range, ...] = (
    *RANGES,
    ANYTHING - NONNEGATIVE,
    FINITE - NONNEGATIVE - {"-0"},
    FINITE - {"0", "-0"},
)


class Verdicts(Protocol):
    """The fingerprints of the rules that have passed on generated cases."""

    def __contains__(self, fingerprint: str, /) -> bool: ...
    def add(self, fingerprint: str, /) -> None: ...


_passed: set[str] = set()  # in this process


def admits(
    rule: Rule, equation: Equation, matched: Sequence[Term], right: Term, facts: Sequence[bool], verdicts: Verdicts
) -> bool:
    """Whether `right` may join the class of its match. Raises `UnsoundRule` if it is shown to be wrong.

    An incidental match that fails is only left out: `sum(x + y) -> sum(x) + sum(y)` was not meant for a broadcast `y`.
    """
    if equation.is_incidental:
        if rule.check:
            _require_passed(rule, verdicts)
        with suppress(Error, Unproved):
            require_in_bounds(matched, right, equation.names_maps)
            if rule.check:
                _try_match(rule, equation, matched, right, facts)
            return True
        return False
    try:
        try:
            require_in_bounds(matched, right, equation.names_maps)
        except Error as error:
            raise unsound(rule, equation, f"is unsound: {error}") from None
        if rule.check:
            _require_passed(rule, verdicts)
            _try_match(rule, equation, matched, right, facts)
    except Unproved as doubt:
        warnings.warn(f"rule {rule.name} at {rule.line} is not used at a match: {doubt}", RuntimeWarning, stacklevel=2)
        return False
    return True


def _require_passed(rule: Rule, verdicts: Verdicts) -> None:
    is_stored = not rule.is_opaque  # the fingerprint of an opaque rule is new in each process
    if rule.fingerprint not in _passed and not (is_stored and rule.fingerprint in verdicts):
        for equation in rule.equations:
            try_generated(rule, equation)
        if is_stored:
            verdicts.add(rule.fingerprint)
    _passed.add(rule.fingerprint)


def _try_match(rule: Rule, equation: Equation, matched: Sequence[Term], right: Term, facts: Sequence[bool]) -> None:
    sides = matched[equation.roots[0]], right
    names = {term: repr(slot.pattern) for slot, term in zip(equation.slots, matched, strict=True) if not term.operands}
    ranges = _input_ranges(equation, matched, facts)
    inputs = {t.head.position: (names[t], ranges[t]) for t in ranges if isinstance(t.head, Input)}
    tried: set[tuple[Term, ...]] = set()

    def attempt(left: Term, right: Term) -> None:
        if (left, right) in tried:
            return
        tried.add((left, right))
        if (size := largest([left, right])) > _LARGEST:
            raise Unproved(f"{size:,} elements are too many to check it on. `eg.rule(check=False)` uses it unchecked")
        leaves = [(t, *inputs[t.head.position]) for t in walk([left, right]) if isinstance(t.head, Input)]
        sample = Sample(left, right, tuple((name, term, kinds) for term, name, kinds in leaves), ())
        styles = styles_of(rule) if size <= _SMALL else ["whole", "ordinary"] if size <= 16 * _SMALL else ["whole"]
        if not check_sample(rule, equation, sample, styles, np.random.default_rng(0)) and 0 not in left.shape:
            raise Unproved(
                "its left side was never finite on the values tried. `eg.rule(check=False)` uses it unchecked"
            )

    for sizes in edge_sizes(symbols_in(matched)):
        case = shrunk(at_sizes(sides, sizes), reduced_too=False)
        if largest(case) > _SMALL:
            try:
                attempt(*shrunk(case, reduced_too=True))
                continue
            except UnsoundRule:  # a constant may depend on the count, as 1 / n does, so the full size decides
                pass
        attempt(*case)


def _input_ranges(equation: Equation, matched: Sequence[Term], facts: Sequence[bool]) -> dict[Term, Range]:
    """Wide ranges for the inputs, under which the conditions on values hold as they do in the graph."""
    inputs = list(dict.fromkeys(term for term in matched if isinstance(term.head, Input)))
    known = zip(equation.facts.items(), facts, strict=True)
    wanted = [(fact, matched[slot]) for (fact, slot), holds in known if holds and isinstance(fact, Within)]
    asked = set(walk(term for _, term in wanted))
    options = [_INPUT_RANGES if term in asked else _INPUT_RANGES[:1] for term in inputs]
    for chosen in itertools.islice(itertools.product(*options), _RANGE_ATTEMPTS):
        given = {term: kinds & widest(term.dtype) for term, kinds in zip(inputs, chosen, strict=True)}
        ranges = ranges_of(matched, given) if wanted else given
        if all(given.values()) and all(fact.holds_of(ranges[term]) for fact, term in wanted):
            for term, kinds in _monoid_states(matched):
                if term in given:
                    given[term] &= kinds
            return given
    raise Unproved("no values were found that meet its conditions. `eg.rule(check=False)` uses it unchecked")


def _monoid_states(terms: Sequence[Term]) -> Iterator[tuple[Term, Range]]:
    for term in terms:
        if isinstance(term.head, Reduce) and term.head.monoid in STATES:
            yield from zip(term.operands, (kinds for _, kinds in STATES[term.head.monoid]), strict=True)
