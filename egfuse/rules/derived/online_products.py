"""Rewrites a product whose operand is made of a softmax, so that one pass over the scores computes it.

Let `M` be the maximum of a row of scores `x`, and `g` any work of the form `g(x) = c * x + shift`, with `c > 0` and a
shift that is the same along the row. Then `max(g(x)) = g(M)`, and `exp(g(x)) = exp(g(M)) * exp(c * (x - M))`. So each
sum of such exponentials is a factor for its row, times an online sum. For the plain softmax `g(M)` is 0:

    round(exp(x - max(x)) / sum(exp(x - max(x)))) @ v   ->   online(x, v) * (exp(M - M) / (exp(M - M) * online(x, 1)))

The factors are computed by the very ops that were written. So a row that sees no key gives what it gave, and a
logsumexp, a clamped maximum or a sink needs no case of its own.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce

from egfuse.ir.builders import cast, pointwise, replaced, view
from egfuse.ir.dtypes import bfloat16, bool_, float16, float32
from egfuse.ir.products import is_rounded_product
from egfuse.ir.rounding import finfo
from egfuse.ir.terms import (
    Cast,
    Component,
    Contract,
    Full,
    IndexMap,
    Pointwise,
    Reduce,
    Select,
    Term,
    Users,
    View,
    coordinates,
    full,
    users_of,
    walk,
)
from egfuse.rules.derived.row_limits import within_row_limits
from egfuse.rules.derived.scores import Scores, in_float32, is_rounded_scaling, times, unrounded
from egfuse.rules.derived.summands import Summand, summands
from egfuse.rules.language import maps
from egfuse.rules.language.attributes import NoMatch
from egfuse.rules.language.domains import is_rearrangement

_BASES = {"exp": 1.0, "exp2": math.log(2)}
_MOST_SCALE = 2.0**16  # of an exponent, and its reciprocal the least
_MOST_FACTOR = 16  # a larger constant stays under the rounding, where it may be what keeps a weight from underflow


def online_products(terms: Sequence[Term], roots: Sequence[Term]) -> dict[Term, Term]:
    """The 16-bit products of softmaxes, and the statistics of those that are read elsewhere too."""
    products = [t for t in terms if isinstance(t.head, Contract) and t.operands[0].dtype in (float16, bfloat16)]
    if not products or not any(isinstance(term.head, Pointwise) and term.head.op in _BASES for term in terms):
        return {}
    users, found = users_of(terms, roots), dict[Term, Term]()
    for product in products:
        found |= next(_rewrites(product, users), {})
    return found


def _rewrites(product: Term, users: Users) -> Iterator[dict[Term, Term]]:
    head = product.head
    assert isinstance(head, Contract)
    for side, labels in enumerate((head.left, head.right)):
        summed = [axis for axis, label in enumerate(labels) if label >= head.rank]
        if len(summed) != 1 or 0 in (*product.shape, *product.operands[side].shape):
            continue
        with suppress(NoMatch):
            scores = Scores(product.operands[side], summed[0], users)
            for is_private in (True, False) if scores.are_private(product) else (False,):
                with suppress(NoMatch):
                    yield _rewritten(product, side, scores, is_private, Summand.whole(scores.operand))
                with suppress(NoMatch):
                    yield _rewritten_by_summands(product, side, scores, is_private)


def _rewritten(product: Term, side: int, scores: Scores, is_private: bool, summand: Summand) -> dict[Term, Term]:
    """With `summand`, less its factors, in the place of the operand on that `side`."""
    # The maximum is a part of a state that has the scale, which is found only after it.
    scale = _Softmax(scores, summand, is_private, 1).weights().scale
    return _Softmax(scores, summand, is_private, scale).rewrite(product, side)


def _rewritten_by_summands(product: Term, side: int, scores: Scores, is_private: bool) -> dict[Term, Term]:
    """`(p - c * q) @ v` becomes `p @ v - c * (q @ v)`, where `p` and `q` are each made of a softmax."""
    head, equal, parts = product.head, dict[Term, Term](), list[Term]()
    assert isinstance(head, Contract)
    index = [coordinates(head.rank)[label] if label < head.rank else 0 for label in (head.left, head.right)[side]]
    for summand in summands(scores.operand, scores.axis):
        equal |= _rewritten(product, side, scores, is_private, summand)
        part = equal[product]
        for factor in summand.factors:
            part = pointwise("multiply", part, view(in_float32(factor), product.shape, index))
        parts.append(pointwise("negative", part) if summand.is_negated else part)
    return equal | {product: reduce(partial(pointwise, "add"), parts)}


@dataclass(frozen=True)
class _Exponent:
    """`g(x)`, where `g(x) = scale * x + shift`."""

    x: Term
    at: Callable[[Term], Term]  # `g` as it was written, for a row in float32
    scale: float = 1
    is_shifted: bool = False


@dataclass(frozen=True)
class _Weights:
    """`finish(exp(scale * (x - M)) * gain * factor)`, in float32, where `finish` only sets whole rows to zero."""

    scale: float
    factor: Term  # a row
    gain: Term | None = None
    kept: tuple[Term, ...] = ()  # bool rows; where one is false, the weights are 0, whatever `factor` is
    shown: Term | None = None  # where no mask has made `gain` zero
    gains: int = 0  # how many factors of `gain` may be above 1; each counts twice if it is no float16


class _Softmax:
    def __init__(self, scores: Scores, summand: Summand, is_private: bool, scale: float) -> None:
        """If `is_private`, the scores may stay unrounded. Raises `NoMatch` if the operand is made of no softmax."""
        self._scores, self._summand, self._is_private, self._scale = scores, summand, is_private, scale
        self._x: Term | None = None  # the scores, once a statistic has shown them
        self._known: dict[tuple[Term, IndexMap], Term] = {}
        self._statistics: dict[Term, tuple[IndexMap, Term]] = {}  # as written; where rows read it; its new term
        self._scales: set[float] = set()  # of all the exponentials
        self._has_weighted_sum = False

    def weights(self) -> _Weights:
        return self._weights(self._pulled(self._summand.term, self._summand.mapping))

    def rewrite(self, product: Term, side: int) -> dict[Term, Term]:
        head, weights, axis = product.head, self.weights(), self._scores.axis
        assert isinstance(head, Contract)
        values = product.operands[1 - side]
        if values.dtype is float16 and (weights.gains > 1 or self._has_weighted_sum):
            raise NoMatch  # without their divisor the weights could leave the range
        own, other = (head.right, head.left) if side else (head.left, head.right)
        labels = (*own, *(label for label in other if label not in own))
        extents = head.extents(*(operand.shape for operand in product.operands))
        shape, index = tuple(extents[label] for label in labels), coordinates(len(labels))
        if len(labels) == len(own):
            raise NoMatch
        factors = view(cast(values, float32), shape, [index[labels.index(label)] for label in other])
        if weights.gain is not None:
            factors = pointwise("multiply", factors, view(weights.gain, shape, index[: len(own)]))
        total = self._online(view(self._scores_in_float32(), shape, index[: len(own)]), factors)[1]
        rows = coordinates(len(own) - 1)
        total = pointwise("multiply", total, view(weights.factor, total.shape, rows))
        for kept in weights.kept:
            total = pointwise("where", view(kept, total.shape, rows), total, full(total.shape, 0, float32))
        result = view(total, product.shape, [index[label] for label in labels if label != own[axis]])
        equal = {product: result, **dict(self._equal_statistics())}
        if self._scales != {self._scale} or (self._is_private and self._leaves_rounded_use(equal, values)):
            raise NoMatch
        return equal

    def _leaves_rounded_use(self, equal: dict[Term, Term], values: Term) -> bool:
        """A product must stay unrounded in all of its uses, or in none."""
        scores = self._scores
        used = walk(equal.values(), lambda term: isinstance(term.head, Contract) or term is values)
        is_rounded = any(is_rounded_product(term) and term.operands[0] in scores.products for term in used)
        return is_rounded or not equal.keys() >= scores.sums_read_elsewhere

    def _equal_statistics(self) -> Iterator[tuple[Term, Term]]:
        """Those that other terms may read. A sum that the operand lacks has the rows of a statistic that it has."""
        wanted = self._scores.sums_read_elsewhere
        alike = {written.operands[0].shape: (written, rows) for written, (rows, _) in self._statistics.items()}
        for total in (term for term in self._scores.terms if term in wanted and term not in self._statistics):
            if (known := alike.get(total.operands[0].shape)) and _axes(known[0]) == _axes(total):
                self._statistic(total, known[1])
        for written, (rows, new) in self._statistics.items():
            if self._is_private and written not in wanted:
                continue
            if maps.is_reshape(rows, written.shape):
                yield written, view(new, written.shape, maps.reshaping(new.shape, written.shape).index)
            elif is_rearrangement(rows, written.shape) and set(own := coordinates(len(new.shape))) == set(rows.index):
                yield written, view(new, written.shape, [own[rows.index.index(i)] for i in own])

    def _pulled(self, term: Term, mapping: IndexMap) -> Term:
        return self._scores.pulled(term, mapping, self._statistic, self._known, cuts=self._is_private)

    def _scores_in_float32(self) -> Term:
        if self._x is None:
            raise NoMatch
        return within_row_limits(self._wide(self._x), self._scores.axis)

    def _wide(self, term: Term) -> Term:
        return unrounded(term) if self._is_private else in_float32(term)

    def _online(self, x: Term, factors: Term | None = None) -> tuple[Term, Term]:
        """The maximum, and the sum."""
        scale = [] if self._scale == 1 else [full(x.shape, self._scale, float32)]
        head = Reduce("scaled_exp_sum" if scale else "exp_sum", (self._scores.axis,))
        state = Term(head, x, factors or full(x.shape, 1, float32), *scale)
        return Term(Component(0), state), Term(Component(1), state)

    def _at_maximum(self, exponent: _Exponent) -> Term:
        if self._x not in (None, exponent.x) or exponent.x.dtype.computed is not float32:
            raise NoMatch
        self._x = exponent.x
        return exponent.at(self._online(self._scores_in_float32())[0])

    def _statistic(self, reduction: Term, rows: IndexMap) -> Term | None:
        """A maximum or a sum along the scores. Beside them it may have a few more elements, as a sink is."""
        head, (operand, *_), scores = reduction.head, reduction.operands, self._scores
        assert isinstance(head, Reduce)
        extent = scores.shape[scores.axis]
        if len(head.axes) != 1 or not isinstance(more := operand.shape[head.axes[0]] - extent, int) or more < 0:
            return None
        if reduction.dtype is bool_ and not more:
            return self._emptiness(head.monoid, self._pulled(operand, scores.along(reduction, rows, 0, extent)))
        if head.monoid not in ("max", "sum") or reduction.dtype is not float32 or reduction not in scores.after_maximum:
            return None
        for start, rest in dict.fromkeys([(0, extent), (more, 0)]) if more else [(0, 0)]:
            elements = self._pulled(operand, scores.along(reduction, rows, start, extent))
            if more and _has_select(elements):
                continue
            with suppress(NoMatch):
                found = self._sum(elements) if head.monoid == "sum" else self._at_maximum(self._exponent(elements))
                if more:
                    others = self._pulled(operand, scores.along(reduction, rows, rest, more))
                    others = Term(Reduce(head.monoid, (scores.axis,)), others)
                    found = pointwise("add" if head.monoid == "sum" else "maximum", found, others)
                self._statistics[reduction] = rows, found
                return found
        return None

    def _emptiness(self, monoid: str, test: Term) -> Term | None:
        """Whether all scores of a row are -inf, or any is not, can be read from their maximum."""
        if is_inverted := test.head == Pointwise("bitwise_invert"):
            (test,) = test.operands
        if test.head != Pointwise("equal" if (monoid == "min") != is_inverted else "not_equal"):
            return None
        x, limit = test.operands
        if not isinstance(limit.head, Full) or limit.head.value != -math.inf or (found := self._exponent(x)).is_shifted:
            return None
        largest = self._at_maximum(found)
        return pointwise("equal" if monoid == "min" else "not_equal", largest, full(largest.shape, -math.inf, x.dtype))

    def _sum(self, elements: Term) -> Term:
        weights = self._weights(elements)
        self._has_weighted_sum |= weights.gain is not None
        largest, total = self._online(self._scores_in_float32(), weights.gain)
        if weights.gain is None:  # the monoid makes NaN of an infinite score, which a logsumexp does not
            is_infinite = pointwise("equal", largest, full(largest.shape, math.inf, float32))
            total = pointwise("where", is_infinite, full(total.shape, 1, float32), total)
        total = pointwise("multiply", total, weights.factor)
        for kept in weights.kept:
            total = pointwise("where", kept, total, full(total.shape, 0, float32))
        return total

    def _statistic_row(self, term: Term) -> Term | None:
        """The row that `term` spreads, if that is computed from a statistic."""
        row, new = self._scores.row_in(term), {found for _, found in self._statistics.values()}
        under = walk([row], lambda each: not isinstance(each.head, Pointwise | Cast)) if row else ()
        return None if new.isdisjoint(under) else row

    def _exponent(self, term: Term) -> _Exponent:
        """As much of `term` as is a `g`. A row that is no statistic stays in `x`: a large one hides the scores."""

        def under(position: int, row: Term | None = None) -> _Exponent:
            """With the head of `term` added to `g`. Its other operand is `row`."""
            inner = self._exponent(term.operands[position])
            others = [row] if row else []

            def at(x: Term) -> Term:
                return Term(term.head, *others[:position], inner.at(x), *others[position:])

            return replace(inner, at=at)

        rows = replaced(term.shape, self._scores.axis)
        match term.head, term.operands:
            case Cast(dtype), [x] if dtype is float32 and x.dtype in (float16, bfloat16):
                # The maximum of unrounded scores is rounded here, so that `g` of it is what the written ops would give.
                found = under(0)
                return found if self._is_private or found.x is not x else replace(found, at=lambda row: row)
            case Cast(), _ if self._is_private and is_rounded_scaling(term):
                return under(0)
            case Pointwise("rounding_barrier"), [_] if not (found := under(0)).is_shifted:
                return found
            case Pointwise("subtract" | "add"), [_, y] if row := self._statistic_row(y):
                return replace(under(0, row), is_shifted=True)
            case Pointwise("add"), [x, _] if row := self._statistic_row(x):
                return replace(under(1, row), is_shifted=True)
            case Pointwise("multiply" | "divide" as op), [x, y]:
                position = int(op == "multiply" and isinstance(x.head, Full))
                if isinstance(constant := (y, x)[position].head, Full) and constant.value > 0:
                    found = under(position, Term(replace(constant, shape=rows)))
                    factor = constant.value if op == "multiply" else 1 / constant.value
                    is_exact = math.frexp(factor)[0] == 0.5
                    is_moderate = 1 / _MOST_SCALE <= found.scale * factor <= _MOST_SCALE
                    if is_moderate and (found.is_shifted or self._is_private or is_exact):
                        return replace(found, scale=found.scale * factor)
            case Pointwise("where"), [mask, x, y] if isinstance(x.head, Full) != isinstance(y.head, Full):
                hidden, inner = (x, self._exponent(y)) if isinstance(x.head, Full) else (y, self._exponent(x))
                assert isinstance(hidden.head, Full)
                value = hidden.head.value / inner.scale
                fits = value == -math.inf or abs(value) <= float(finfo(inner.x.dtype).max)
                is_exact = value == -math.inf or math.frexp(inner.scale)[0] == 0.5 or inner.x.dtype is float32
                if fits and is_exact and inner.scale != 1 and not inner.is_shifted:
                    sides = full(term.shape, value, inner.x.dtype), inner.x
                    return replace(inner, x=pointwise("where", mask, *(sides if hidden is x else sides[::-1])))
        return _Exponent(term, lambda x: cast(x, term.dtype))

    def _weights(self, term: Term) -> _Weights:
        match term.head, term.operands:
            case Cast(), [x] if x.dtype.is_float and term.dtype.computed is float32 and term.dtype.itemsize > 1:
                return self._weights(x)
            case Pointwise(op), [x] if op in _BASES and (exponent := self._exponent(x)).is_shifted:
                scale = float32.from_bits(float32.to_bits(exponent.scale * _BASES[op]))
                self._scales.add(scale)
                return _Weights(scale, pointwise(op, cast(self._at_maximum(exponent), float32)))
            case Pointwise("multiply" | "divide" as op), [x, y]:
                for weights, other in ((x, y), (y, x)) if op == "multiply" else ((x, y),):
                    with suppress(NoMatch):
                        return self._scaled(self._weights(weights), op, other)
            case Pointwise("where"), [mask, x, y] if _is_zero(x) != _is_zero(y):
                return self._masked(self._weights(x if _is_zero(y) else y), mask, is_kept=_is_zero(y))
        raise NoMatch

    def _scaled(self, weights: _Weights, op: str, other: Term) -> _Weights:
        row = self._statistic_row(other)
        if isinstance(other.head, Full) and 1 / _MOST_FACTOR <= abs(other.head.value) <= _MOST_FACTOR:
            row = Term(replace(other.head, shape=weights.factor.shape))
        if row is not None:
            if weights.kept and not isinstance(row.head, Full):
                raise NoMatch  # it could make NaN of their zeros
            return replace(weights, factor=pointwise(op, weights.factor, in_float32(row)))
        gain = self._wide(other)
        gain = times(weights.gain, gain if op == "multiply" else pointwise("reciprocal", gain))
        count = 0 if _is_mask(other) else 1 if other.dtype is float16 else 2
        return replace(weights, gain=gain, gains=weights.gains + (count if op == "multiply" else 2))

    def _masked(self, weights: _Weights, mask: Term, is_kept: bool) -> _Weights:
        """A mask hides a NaN too, so a row that it hides whole is 0 even if the row's factor is NaN."""
        row = self._scores.row_in(mask)
        kept = row or mask
        kept = kept if is_kept else pointwise("bitwise_invert", kept)
        if row is not None:
            return replace(weights, kept=(*weights.kept, kept))
        ones, zeros = (full(mask.shape, value, float32) for value in (1, 0))
        gain = pointwise("where", kept, weights.gain or ones, zeros)
        shown = kept if weights.shown is None else pointwise("bitwise_and", weights.shown, kept)
        shows_any = Term(Reduce("max", (self._scores.axis,)), shown)
        return replace(weights, gain=gain, shown=shown, kept=(*weights.kept, shows_any))


def _axes(reduction: Term) -> tuple[int, ...]:
    assert isinstance(reduction.head, Reduce)
    return reduction.head.axes


def _is_zero(term: Term) -> bool:
    return isinstance(term.head, Full) and term.head.value == 0


def _is_mask(term: Term) -> bool:
    while isinstance(term.head, View | Cast) and term.dtype is not bool_:
        (term,) = term.operands
    return term.dtype is bool_


def _has_select(term: Term) -> bool:
    under = walk([term], lambda each: not isinstance(each.head, Pointwise | Cast))
    return any(isinstance(x.head, Select) for each in under for x in (each, *each.operands[:1]))
