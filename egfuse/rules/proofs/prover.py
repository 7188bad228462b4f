"""Tries to prove each equation of a rule: at every rank if it can, and bit for bit if it can.

>>> import egfuse as eg
>>> prove(eg.rule(lambda x: (abs(-x), abs(x), x.dtype == eg.float32)), lambda *_: None)
(True, 'bit for bit, for every rank and shape, in float32')
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import z3

from egfuse.ir.dtypes import DTYPES, DType
from egfuse.ir.terms import Term
from egfuse.rules.language.attributes import NoMatch, Pattern
from egfuse.rules.language.equation import Equation
from egfuse.rules.language.rule import Rule
from egfuse.rules.proofs import any_rank, given_rank
from egfuse.rules.proofs.arithmetic import Arithmetic, Bits, Reals, Unprovable
from egfuse.rules.proofs.cases import Choose, choices
from egfuse.rules.proofs.given_rank import Counterexample
from egfuse.rules.proofs.theory import Rounds

Confirm: TypeAlias = Callable[[Equation, Counterexample], None]
Scope: TypeAlias = tuple[str, tuple[str, ...]]  # what is proved, and what that rests on


class _Unsettled(Unprovable):
    def __init__(self, claim: Any, arithmetic: Arithmetic, verdict: Any) -> None:
        found = "finds no proof" if verdict == z3.sat else "reaches its limit"
        super().__init__(f"the solver {found} {arithmetic.exactness}")
        self.claim, self.is_denied = claim, verdict == z3.sat


def prove(rule: Rule, confirm: Confirm) -> tuple[bool, str]:
    """Whether it is proved, and what that covers or why it is not. `confirm` is given each counterexample."""
    scopes, reasons = [], []
    for equation in rule.equations:
        try:
            scopes.append(_prove_equation(equation, rule.numerics == "fast", confirm))
        except Unprovable as reason:
            reasons.append(f"{reason}, in {equation}" if len(rule.equations) > 1 else str(reason))
    if reasons:
        return False, reasons[0]
    assumed = sorted({name for _, names in scopes for name in names})
    return True, "; ".join(
        [*dict.fromkeys(text for text, _ in scopes), *[f"given {', '.join(assumed)}"][: len(assumed)]]
    )


def _prove_equation(equation: Equation, is_fast: bool, confirm: Confirm) -> Scope:
    with suppress(Unprovable):
        return _all_cases(Arithmetic, lambda *given: any_rank.Claim(equation, *given))
    if not is_fast:
        with suppress(Rounds):
            return _prove_in(Bits, equation, confirm)
    return _prove_in(Reals, equation, confirm)


def _prove_in(kind: type[Bits], equation: Equation, confirm: Confirm) -> Scope:
    constants: dict[Pattern, Term] = {}
    try:
        return _all_cases(kind, lambda *given: any_rank.Claim(equation, *given))
    except Rounds:
        raise
    except Unprovable as failure:
        first = failure
    if isinstance(first, _Unsettled):
        if not first.is_denied:
            raise first
        constants = first.claim.constants()  # with these fixed, all that is left to do is to find a counterexample
    if not given_rank.can_build(equation, constants):
        raise first
    try:
        scope = _all_cases(kind, lambda arithmetic, choose: given_rank.Claim(equation, arithmetic, choose, constants))
    except _Unsettled as failure:
        if failure.is_denied and (example := failure.claim.counterexample()) is not None:
            confirm(equation, example)
        raise
    if constants:
        raise first
    return scope


def _all_cases(kind: type[Arithmetic], claim_of: Callable[[Any, Choose], Any]) -> Scope:
    covered: dict[str, set[DType]] = {}
    assumed: dict[str, None] = {}
    for choose in choices():
        with suppress(NoMatch):
            claim = claim_of(arithmetic := kind(), choose)
            if (verdict := claim.case.theory.settle(claim.case.claim)) != z3.unsat:
                raise _Unsettled(claim, arithmetic, verdict)
            if kind is not Bits and claim.case.theory.follows(z3.BoolVal(False)):
                raise NoMatch  # it holds only because no values meet what it assumes
            covered.setdefault(claim.case.shapes, set()).update(claim.case.dtypes)
            assumed |= arithmetic.assumed
    if not covered:
        raise Unprovable("it applies to no case that the solver is given")
    return f"{kind.exactness}, {', and '.join(_described(covered))}", tuple(assumed)


def _described(covered: dict[str, set[DType]]) -> Iterator[str]:
    for dtypes in dict.fromkeys(map(frozenset, covered.values())):
        shapes = " or ".join(shapes for shapes, own in covered.items() if own == dtypes)
        having, lacking = (
            [name for name, dtype in DTYPES.items() if (dtype in dtypes) == has] for has in (True, False)
        )
        names = f"every dtype but {', '.join(lacking)}" if len(lacking) < len(having) else ", ".join(having)
        yield f"for {shapes}, in {names if having and lacking else 'every dtype'}"
