"""Brings the work between a matrix of scores and a product into the index space of that product's operand.

The scores, their statistics and the operand are often written in different shapes, with reshapes, transposes, slices
and concatenations between them. Here every view moves down to the scores themselves, so that equal values become one
term. `view(exp(x - view(max(x))))` becomes `exp(view(x) - spread(max(view(x))))`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from egfuse.ir.builders import cast, pointwise, replaced, view
from egfuse.ir.discontinuities import before_discontinuities
from egfuse.ir.dtypes import float32
from egfuse.ir.index import Coordinate, Index, typical
from egfuse.ir.ops import OPS
from egfuse.ir.products import is_rounded_product
from egfuse.ir.terms import (
    Cast,
    Contract,
    Full,
    IndexMap,
    Pointwise,
    Reduce,
    Select,
    Shape,
    Term,
    Users,
    View,
    coordinates,
    walk,
)
from egfuse.rules.language import maps
from egfuse.rules.language.attributes import NoMatch

Statistic: TypeAlias = Callable[[Term, IndexMap], Term | None]

MOST_OPS = 96  # between the scores and the product
_ENTERED = Pointwise | Cast | View | Select | Reduce
_SCALINGS = Pointwise("multiply"), Pointwise("divide")
_ADDITIONS = Pointwise("add"), Pointwise("subtract")


class Scores:
    """The terms under `operand`, which a product sums along `axis`. A *row* is a value that ignores that axis."""

    def __init__(self, operand: Term, axis: int, users: Users) -> None:
        self.operand, self.axis, self.shape, self._users = operand, axis, operand.shape, users
        self.terms = walk([operand], lambda term: not isinstance(term.head, _ENTERED))
        large = [t for t in self.terms if not isinstance(t.head, _ENTERED) and _size(t.shape) >= _size(self.shape)]
        self.products = [term for term in large if isinstance(term.head, Contract)]
        maxima = [term for term in self.terms if isinstance(term.head, Reduce) and term.head.monoid == "max"]
        if not maxima:
            raise NoMatch
        # The weights may be divided by their sum only after the product.
        readers = [user for term in self._after(maxima) for user in users[term] if user]
        readers += [user for term in readers if isinstance(term.head, Cast) for user in users[term] if user]
        sums = [term for term in readers if isinstance(term.head, Reduce) and term.head.monoid == "sum"]
        self.terms = walk([operand, *sums], lambda term: not isinstance(term.head, _ENTERED))
        self.after_maximum = self._after(maxima)
        self.sums_read_elsewhere = {total for total in sums if not self.after_maximum.keys() >= {*users[total]}}
        self._entered = self._after([*maxima, *(term for term in large if term.dtype.is_float)])
        if len(self._entered) > MOST_OPS:
            raise NoMatch

    def _after(self, sources: Sequence[Term]) -> dict[Term, None]:
        """`sources`, and the terms that depend on them."""
        found = dict.fromkeys(sources)
        for term in self.terms:
            if isinstance(term.head, _ENTERED) and any(operand in found for operand in term.operands):
                found[term] = None
        return found

    def are_private(self, product: Term) -> bool:
        """Whether they come from products, and nothing but `product` can tell how those were rounded.

        A sum of weights cannot, without the maximum. With both, a backward pass could compute the scores again.
        """
        inside = self._after(self.products)
        users = (user for term in inside if term not in self.sums_read_elsewhere for user in self._users[term])
        is_pinned = not before_discontinuities(list(inside)).isdisjoint(self.products)
        return bool(inside) and not is_pinned and all(user in inside or user is product for user in users)

    def pulled(
        self, term: Term, mapping: IndexMap, statistic: Statistic, known: dict[tuple[Term, IndexMap], Term], cuts: bool
    ) -> Term:
        """`view(term, mapping)`. A reduction that is read as a row is whatever `statistic` makes of it, if anything.

        If it `cuts`, a slice of a product of scores becomes a product of slices, which shares no work with the rest.
        """

        def pull(term: Term, mapping: IndexMap, is_row: bool) -> Term:
            while isinstance(head := term.head, View):
                term, mapping = term.operands[0], maps.compose(head.map, mapping)
            if (term, mapping) not in known:
                known[term, mapping] = build(term, mapping, is_row)
            return known[term, mapping]

        def build(term: Term, mapping: IndexMap, is_row: bool) -> Term:
            match term.head:
                case Full(dtype=dtype, bits=bits):
                    return Term(Full(mapping.shape, dtype, bits))
                case Cast() if cuts and term.operands[0] in self.products and (part := self._part(term, mapping)):
                    return part
                case _ if term not in self._entered or is_rounded_product(term):
                    pass
                case _ if not is_row and maps.ignores(mapping, [self.axis]):
                    return self.spread(pull(term, maps.without_axes(mapping, [self.axis]), True), mapping.shape)
                case Pointwise() | Cast():
                    return Term(term.head, *(pull(operand, mapping, is_row) for operand in term.operands))
                case Select(condition, then, otherwise):
                    test = maps.pulled_back(condition, mapping)
                    for operand, side, guard in zip(term.operands, (then, otherwise), (test, -1 - test), strict=True):
                        if maps.always(guard, mapping.shape):
                            return pull(operand, maps.compose(side, mapping), is_row)
                case Reduce() if is_row and (found := statistic(term, mapping)) is not None:
                    return found
            return view(term, mapping.shape, mapping.index)

        return pull(term, maps.simplified(mapping), len(mapping.shape) < len(self.shape))

    def _part(self, rounded: Term, mapping: IndexMap) -> Term | None:
        """The view of a `rounded` product, if that takes a part of it, and each axis from coordinates of its own."""
        (product,), own = rounded.operands, [maps.axes_in(expression) for expression in mapping.index]
        head, used = product.head, [axis for axes in own for axis in axes]
        assert isinstance(head, Contract)
        units = [axis for axis, extent in enumerate(mapping.shape) if extent == 1 and axis not in used]
        rank = len(mapping.shape)
        if sorted(used + units) != list(range(rank)) or not maps.is_smaller(mapping.shape, product.shape):
            return None
        extents = head.extents(*(operand.shape for operand in product.operands))
        whole = (*mapping.shape, *(extents[label] for label in range(head.rank, len(extents))))
        index = (*mapping.index, *coordinates(len(whole))[rank:])
        own += [[label] for label in range(rank, len(whole))]
        sides, operands = [], []
        for labels, operand in zip((head.left, head.right), product.operands, strict=True):
            sides.append(new := (*units, *(each for label in labels for each in own[label])))
            at = [Coordinate(new.index(label)).expr if label in new else 0 for label in range(len(whole))]
            places = IndexMap(whole, tuple(index[label] for label in labels))(at)
            operands.append(view(operand, [whole[label] for label in new], places))
        self.products.append(part := Term(replace(head, left=sides[0], right=sides[1], rank=rank), *operands))
        return Term(rounded.head, part)

    def along(self, reduction: Term, rows: IndexMap, start: Index, extent: Index) -> IndexMap:
        """Where `extent` of the elements from `start` on lie, which `reduction` folds into each of `rows`."""
        assert isinstance(reduction.head, Reduce)
        (folded,), index = reduction.head.axes, rows(replaced(coordinates(len(self.shape)), self.axis))
        position = Coordinate(self.axis).expr + start
        return IndexMap(replaced(self.shape, self.axis, extent), (*index[:folded], position, *index[folded:]))

    def spread(self, row: Term, shape: Shape) -> Term:
        return Term(View(IndexMap(shape, replaced(coordinates(len(shape)), self.axis))), row)

    def row_in(self, term: Term) -> Term | None:
        """The row that `term` spreads, if it does."""
        is_row = isinstance(term.head, View) and term.operands[0].shape == replaced(term.shape, self.axis)
        return term.operands[0] if is_row and term is self.spread(term.operands[0], term.shape) else None


def unrounded(scores: Term) -> Term:
    """`scores` in float32, without the rounding of the products under them.

    Sixteen-bit work on such a product moves to float32 too. Its result is still rounded if it has an addition, since a
    large mask that is added hides the scores by that rounding.
    """

    def widened(term: Term) -> tuple[Term, bool] | None:
        """For 16-bit work on a product: its value in float32, and whether it adds."""
        match term.head:
            case Cast() if is_rounded_product(term):
                return term.operands[0], False
            case View() if is_rounded_product(term.operands[0]):
                return Term(term.head, term.operands[0].operands[0]), False
            case Cast() if is_rounded_scaling(term) and (
                inner := widened((work := term.operands[0]).operands[0].operands[0])
            ):
                return Term(work.head, inner[0], work.operands[1]), inner[1]
            case Pointwise(op) if (OPS[op].smooth or op == "where") and term not in known:
                first = int(op == "where")
                found = [widened(operand) for operand in term.operands[first:]]
                pairs = zip(term.operands[first:], found, strict=True)
                operands = [*term.operands[:first], *(x[0] if x else in_float32(given) for given, x in pairs)]
                adds = term.head in _ADDITIONS or any(x[1] for x in found if x)
                known[term] = (Term(term.head, *operands), adds) if any(found) else None
        return known.get(term)

    def whole(term: Term) -> Term:
        if (found := widened(term)) is None:
            return cast(term, float32)
        return cast(cast(found[0], term.dtype), float32) if found[1] else found[0]

    known: dict[Term, tuple[Term, bool] | None] = {}
    new: dict[Term, Term] = {}
    for term in walk([scores], lambda term: term.dtype.is_narrow or not isinstance(term.head, Pointwise | Cast)):
        if term.head == Cast(float32) and term.operands[0].dtype.is_narrow:
            new[term] = whole(term.operands[0])
        elif isinstance(term.head, Pointwise | Cast) and not term.dtype.is_narrow:
            new[term] = Term(term.head, *(new.get(operand, operand) for operand in term.operands))
    return whole(scores) if scores.dtype.is_narrow else new.get(scores, scores)


def is_rounded_scaling(term: Term) -> bool:
    """Whether it is a 16-bit tensor times a float32 constant, as PyTorch computes `x * 0.3`."""
    if not isinstance(term.head, Cast) or (work := term.operands[0]).head not in _SCALINGS:
        return False
    x, constant = work.operands
    return isinstance(constant.head, Full) and x.head == Cast(float32) and x.operands[0].dtype is term.dtype


def in_float32(term: Term) -> Term:
    if isinstance(term.head, Full):
        return Term(Full(term.shape, float32, float32.to_bits(term.head.value)))
    return cast(term, float32)


def times(a: Term | None, b: Term) -> Term:
    """None stands for 1."""
    return b if a is None else pointwise("multiply", a, b)


def _size(shape: Shape) -> int:
    return typical(maps.size(shape))
