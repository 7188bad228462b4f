"""What is known in one case of a proof, and the laws by which a reduction of any length is reasoned about.

The reference computes every monoid as a few plain folds, so four ops are all that need laws. A maximum or a minimum is
one of its elements, and bounds the others. Sums and products are compared element by element, or else by induction:
`sum(-x) == -sum(x)` holds of one element, and if it holds of some elements, then it holds with one more.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import z3

from egfuse.ir.monoids import MONOIDS
from egfuse.rules.proofs.arithmetic import Arithmetic, Reals, Unprovable, Value

# In Z3's own count of its steps, which does not depend on the machine. A step on bits is far cheaper.
_EFFORT, _EFFORT_FOR_A_LEMMA, _ON_BITS = 200_000, 20_000, 25


class Rounds(Unprovable):
    """A sum or a product of floats has no exact value: it may be computed in any order."""


class Domain(NamedTuple):
    """The elements that a reduction folds."""

    key: tuple[Any, ...]  # two domains are the same if these expressions are equal
    length: Any
    point: Callable[[], Any]  # names one of the elements, if there are any


@dataclass(frozen=True)
class _Fold:
    op: str
    total: Value
    domain: Domain
    element: Callable[[Any], Value]
    point: Any  # for a maximum or a minimum, where it is reached


def _solver(text: str, effort: int = _EFFORT) -> Any:
    """In a context of its own, so that a verdict does not depend on earlier queries.

    Z3's default strategy is not used: it changes course after so many seconds.
    """
    context = z3.Context()
    tidy = ["simplify", "propagate-values", "solve-eqs"]
    if "FloatingPoint" in text:
        steps = [*tidy, "fpa2bv", *tidy, "bit-blast", "simplify", "smt"]
    else:  # with products multiplied out, the distributive law needs no search
        steps = [*tidy, z3.With("simplify", som=True, ctx=context), "smt"]
    solver = z3.Then(*steps, ctx=context).solver()
    solver.set(rlimit=effort * (_ON_BITS if "FloatingPoint" in text or "BitVec" in text else 1))
    solver.from_string(text)
    return solver


@lru_cache(maxsize=4096)
def _verdict(text: str, effort: int) -> Any:
    return _solver(text, effort).check()


class Theory:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic, self._names = arithmetic, itertools.count()
        self._folds: list[_Fold] = []

    def fresh(self, sort: Any) -> Any:
        return z3.Const(f"#{next(self._names)}", sort)

    def _denial(self, claim: Any) -> str:
        """All that is known, and that `claim` is false, in SMT-LIB."""
        solver = z3.Tactic("skip").solver()
        solver.add(*self.arithmetic.facts, z3.Not(claim))
        return str(solver.sexpr())

    def model(self, claim: Any) -> Any:
        """Values at which `claim` is false, if the solver finds any."""
        solver = _solver(self._denial(claim))
        return solver.model().translate(z3.main_ctx()) if solver.check() == z3.sat else None

    def verdict(self, claim: Any, effort: int = _EFFORT) -> Any:
        """`z3.unsat` if `claim` follows from what is known."""
        return _verdict(self._denial(claim), effort)

    def reduce(self, monoid: str, domain: Domain, state: Callable[[Any], Sequence[Value]]) -> Sequence[Value]:
        """As `Monoid.merge`, where `state` gives the element at a point."""
        apply, totals = self.arithmetic.apply, list[Value]()
        for stage in MONOIDS[monoid].stages:

            def element(point: Any, stage: Any = stage, earlier: Sequence[Value] = tuple(totals)) -> Value:
                with self.arithmetic.only_if(domain.length > 0):
                    value: Value = stage.value(apply, state(point), earlier)
                return Value(self.arithmetic.finite(value), value.dtype)

            totals.append(self._fold(stage.op, domain, element))
        return MONOIDS[monoid].finish(apply, totals)

    def reduce_by_any(self, name: str, dtype: str, domain: Domain, state: Callable[[Any], Sequence[Value]]) -> Value:
        """Of this monoid nothing is known, but that equal elements give equal totals."""

        def element(point: Any) -> Value:
            with self.arithmetic.only_if(domain.length > 0):
                return self.arithmetic.apply("state", *state(point))

        total = Value(self.fresh(self.arithmetic.sort(dtype)), dtype)
        element(point := domain.point())  # so that the reductions inside it come first
        self._folds.append(_Fold(f"monoid {name}", total, domain, element, point))
        return total

    def require_exact(self, ops: Sequence[str], dtype: Any) -> None:
        if dtype.is_float and not isinstance(self.arithmetic, Reals) and ("add" in ops or "multiply" in ops):
            raise Rounds

    def _fold(self, op: str, domain: Domain, element: Callable[[Any], Value]) -> Value:
        arithmetic, point = self.arithmetic, domain.point()
        some = element(point)
        total, dtype = Value(self.fresh(some.expr.sort()), some.dtype), some.dtype
        self.require_exact([op], dtype)
        identity = {"add": 0, "multiply": 1, "maximum": dtype.lowest, "minimum": dtype.highest}[op]
        if isinstance(empty := arithmetic.constant(identity, dtype).expr, float):
            arithmetic.assume(domain.length > 0)
        else:
            arithmetic.facts.append(z3.Implies(domain.length == 0, total.expr == empty))
        if op in ("maximum", "minimum"):
            arithmetic.facts.append(z3.Implies(domain.length > 0, total.expr == some.expr))
        self._folds.append(_Fold(op, total, domain, element, point))
        return total

    def settle(self, claim: Any) -> Any:
        """`verdict`, with the laws of reductions. Beside a reduction, `z3.sat` need not mean that `claim` is false."""
        groups: list[list[_Fold]] = []
        for fold in list(self._folds):
            if (group := next((g for g in groups if self._is_same(g[0].domain, fold.domain)), None)) is None:
                groups.append(group := [])
            group.append(fold)
        points = [group[0].domain.point() for group in groups]
        for group, point in zip(groups, points, strict=True):
            self._relate(group, point)
        verdict = self.verdict(claim, _EFFORT_FOR_A_LEMMA if groups else _EFFORT)
        if verdict != z3.unsat and groups:
            is_proved = any(self._by_induction(claim, *each) for each in zip(groups, points, strict=True))
            return z3.unsat if is_proved else self.verdict(claim)
        return verdict

    def follows(self, claim: Any) -> bool:
        return bool(self.verdict(claim, _EFFORT_FOR_A_LEMMA) == z3.unsat)

    def _is_same(self, a: Domain, b: Domain) -> bool:
        if len(a.key) != len(b.key):
            return False
        return all(map(z3.eq, a.key, b.key)) or self.follows(
            z3.And([x == y for x, y in zip(a.key, b.key, strict=True)])
        )

    def _relate(self, folds: Sequence[_Fold], anywhere: Any) -> None:
        """Adds what follows from their elements at `anywhere`, a point of which nothing is known."""
        arithmetic, facts, length = self.arithmetic, self.arithmetic.facts, folds[0].domain.length
        extremes = [fold for fold in folds if fold.op in ("maximum", "minimum")]
        for fold, point in itertools.product(extremes, [anywhere, *(fold.point for fold in extremes)]):
            bounded = arithmetic.apply(fold.op, fold.total, fold.element(point)).expr == fold.total.expr
            facts.append(z3.Implies(length > 0, bounded))
        for position, fold in enumerate(folds):
            here, total = fold.element(anywhere), fold.total.expr
            if fold.op == "add" and self.follows(z3.Implies(length > 0, here.expr == fold.element(fold.point).expr)):
                facts.append(total == arithmetic.apply("multiply", here, arithmetic.of_index(length, here.dtype)).expr)
            for other in folds[:position]:
                is_alike = (other.op, other.total.dtype) == (fold.op, fold.total.dtype)
                if is_alike and self.follows(z3.Implies(length > 0, here.expr == other.element(anywhere).expr)):
                    facts.append(total == other.total.expr)
                    break

    def _by_induction(self, claim: Any, folds: Sequence[_Fold], anywhere: Any) -> bool:
        """Only the totals in `claim` itself become partial ones. Those inside the elements keep their final values."""
        folds, length = [fold for fold in folds if fold.op in ("add", "multiply")], folds[0].domain.length

        def after(count: Any, partial: Sequence[Value]) -> Any:
            totals = [(fold.total.expr, value.expr) for fold, value in zip(folds, partial, strict=True)]
            return z3.substitute(claim, (length, count), *totals)

        count, elements = self.fresh(z3.IntSort()), [fold.element(anywhere) for fold in folds]
        before = [Value(self.fresh(element.expr.sort()), element.dtype) for element in elements]
        grown = [self.arithmetic.apply(f.op, b, e) for f, b, e in zip(folds, before, elements, strict=True)]
        steps = [
            z3.Implies(length == 0, claim),
            z3.Implies(length > 0, after(z3.IntVal(1), elements)),
            z3.Implies(z3.And(length > count, count > 0, after(count, before)), after(count + 1, grown)),
        ]
        return bool(folds) and all(self.verdict(step) == z3.unsat for step in steps)
