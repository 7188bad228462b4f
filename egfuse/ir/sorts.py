"""Sorts and searches of any length, in terms of gathers, reductions and sorts of rows that fit on chip.

- A short row is one `ShortSort`.
- The first `k` of a long row lie in the `k` groups of neighbours whose best elements come first. So the first 50 of
  128,256 take the maxima of 2,004 groups of 64, a short sort of those, and another of the 3,200 elements that are left.
- Any other long row is sorted in runs, which are then merged in pairs. For each tile of a merged run, a binary search
  finds which pieces of the two runs make it up ("merge path"), and a short sort merges those pieces.

Rows run along the last axis. Every extent must be bounded.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from egfuse.ir.builders import cast, components, pointwise, view
from egfuse.ir.dtypes import Number, int32, int64
from egfuse.ir.index import Index, exact_quotient, interval, maximum, minimum
from egfuse.ir.terms import (
    Component,
    Gather,
    IndexMap,
    Iota,
    Reduce,
    Search,
    Select,
    Shape,
    ShortSort,
    Sort,
    Term,
    coordinates,
    full,
)

_SHORT_BYTES = 32 << 10  # a longer row would leave a multiprocessor too few blocks
_FEW = 64  # a row must be so many times longer than what is kept of it, to be worth dividing into groups
_TILE = 512  # elements that one short sort merges
_SMALL = 1 << 30  # positions below this are int32, and leave a bit to spare

Row = tuple[Term, ...]  # values, and perhaps their positions


@dataclass(frozen=True)
class _Order:
    descending: bool
    needs_positions: bool
    short_bytes: int  # of the values and the positions of a short row


def without_sorts(term: Term, needs_positions: bool, shared_bytes: int) -> Term:
    """`term`, expanded if it is a search or a value of a sort. That sort `needs_positions` if anything reads them.

    `shared_bytes` is the most scratch memory that a block may have.
    """
    match term.head, term.operands:
        case Search() as search, (edges, values):
            return _search(edges, values, search)
        case Component(), (Term(head=Sort()),) if 0 in term.shape:
            return full(term.shape, 0, term.dtype)
        case Component(position), (Term(head=Sort(count, descending), operands=(x,)),):
            wide = cast(x, x.dtype.computed if x.dtype.is_float or x.dtype.itemsize >= 4 else int32)
            order = _Order(descending, needs_positions, min(_SHORT_BYTES, shared_bytes // 2))
            return cast(_first(wide, count, order)[position], term.dtype)
    return term


def _search(edges: Term, values: Term, search: Search) -> Term:
    """A term that equals `search` for `values` among `edges`."""
    if 0 in (*edges.shape, *values.shape):
        return full(values.shape, 0, int64)
    edges, values = (cast(term, term.dtype.computed) for term in (edges, values))

    def is_passed(place: Term) -> Term:
        edge = _take(edges, place)
        return _not(_precedes(values, edge)) if search.right else _precedes(edge, values)

    return _bisect(full(values.shape, 0, int64), _iota(values.shape, edges.shape[-1]), edges.shape[-1], is_passed)


def _first(x: Term, count: Index, order: _Order) -> Row:
    """The first `count` of each row, in order."""
    least, most = interval(x.shape[-1])
    short = 1 << (order.short_bytes // (2 * x.dtype.itemsize)).bit_length() - 1
    if most <= short:
        return _short(_numbered(x, order), count, order.descending)
    if least >= _FEW * interval(count)[1]:
        return _from_best_groups(x, count, order)
    merged = _merge_sort(x, short // 2, order)
    return tuple(view(term, (*x.shape[:-1], count), coordinates(len(x.shape))) for term in merged)


def _from_best_groups(x: Term, count: Index, order: _Order) -> Row:
    *rows, extent = x.shape
    group = 1 << round(math.log2(interval(extent)[0] / interval(count)[1]) / 2)
    _, chosen = _first(_best(_split(x, group), order.descending), count, replace(order, needs_positions=True))
    if order.needs_positions:  # equal elements must stay in the order of the row
        (chosen,) = _first(chosen, count, replace(order, descending=False, needs_positions=False))
    if (padded := _padded(x, group, order.descending)) is not x:  # what is left over after the groups always competes
        chosen = _extended(cast(chosen, int64), count + 1, _iota((), extent // group))
    *index, along = coordinates(len(x.shape))
    shape = (*rows, chosen.shape[-1] * group)
    starts = _with("multiply", view(cast(chosen, int64), shape, (*index, along // group)), group)
    values, *picked = _first(_take(padded, pointwise("add", starts, _iota(shape, along % group))), count, order)
    if not picked:
        return (values,)
    place = cast(picked[0], int64)
    start = cast(_take(chosen, _with("bitwise_right_shift", place, group.bit_length() - 1)), int64)
    return values, pointwise("add", _with("multiply", start, group), _with("bitwise_and", place, group - 1))


def _best(groups: Term, descending: bool) -> Term:
    """The element of each row that comes first. A NaN is the largest."""
    fold = Reduce("max" if descending else "min", (len(groups.shape) - 1,))
    if descending or not groups.dtype.is_float:
        return Term(fold, groups)
    is_nan = pointwise("isnan", groups)
    least = Term(fold, pointwise("where", is_nan, full(groups.shape, math.inf, groups.dtype), groups))
    return pointwise("where", Term(fold, is_nan), full(least.shape, math.nan, least.dtype), least)


def _merge_sort(x: Term, run: int, order: _Order) -> Row:
    """The sorted rows, with padding at their ends."""
    runs = [_split(term, run) for term in _numbered(_padded(x, run, order.descending), order)]
    row = tuple(map(_joined, _short(runs, run, order.descending)))
    length = min(run, _TILE)
    while run < interval(x.shape[-1])[1]:
        row, run = _merge_pairs(row, run, length, order.descending), 2 * run
    return row


def _merge_pairs(row: Row, run: int, length: int, descending: bool) -> Row:
    """Merges each two neighbouring sorted runs, in tiles of that `length`. The last run may be short, or alone."""
    values = row[0]
    *rows, extent = values.shape
    *index, tile, along = coordinates(len(rows) + 2)
    start, offset = tile // (2 * run // length) * (2 * run), tile % (2 * run // length) * length
    left_length = minimum(run, extent - start)
    right_length = minimum(run, extent - start - left_length)

    # At both ends of each tile: how many of the merged elements before that point are from the left run.
    ends, before = (*rows, extent // length, 2), offset + along * length

    def is_taken(place: Term) -> Term:
        left = _take(values, pointwise("add", _iota(ends, start), place))
        right = _take(values, pointwise("subtract", _iota(ends, start + run + before - 1), place))
        return _not(_precedes(left, right) if descending else _precedes(right, left))

    low, high = _iota(ends, maximum(0, before - right_length)), _iota(ends, minimum(before, left_length))
    splits = _bisect(low, high, run, is_taken)
    lefts = pointwise("add", _iota(ends, start), splits)
    rights = pointwise("subtract", _iota(ends, start + run + before), splits)

    # The left piece and then the right one backwards: a row that first rises and then falls.
    shape = (*rows, extent // length, length)
    first, last = (view(lefts, shape, (*index, tile, end)) for end in (0, 1))
    in_left = pointwise("add", first, _iota(shape, along))
    in_right = pointwise("add", view(rights, shape, (*index, tile, 0)), _iota(shape, length - 1 - along))
    places = pointwise("where", pointwise("less", in_left, last), in_left, in_right)
    return tuple(map(_joined, _short([_take(term, places) for term in row], length, descending, bitonic=True)))


def _bisect(low: Term, high: Term, most: Index, holds: Callable[[Term], Term]) -> Term:
    """The first place in `[low, high)` where `holds` does not, or else `high`. That is at most `most` beyond `low`."""
    for bit in reversed(range(int(interval(most)[1]).bit_length())):
        place = _with("add", low, (1 << bit) - 1)
        goes_on = pointwise("bitwise_and", pointwise("less", place, high), holds(place))
        low = pointwise("where", goes_on, _with("add", low, 1 << bit), low)
    return low


def _short(row: Sequence[Term], count: Index, descending: bool, bitonic: bool = False) -> Row:
    return components(Term(ShortSort(count, descending, bitonic), *row))


def _numbered(x: Term, order: _Order) -> Row:
    positions = _iota(x.shape, coordinates(len(x.shape))[-1])
    return (
        (x, cast(positions, int32 if interval(x.shape[-1])[1] <= _SMALL else int64)) if order.needs_positions else (x,)
    )


def _padded(x: Term, multiple: int, descending: bool) -> Term:
    """Unless it is known to be a multiple, each row is filled up to the next one, by the value that comes last."""
    if exact_quotient(x.shape[-1], multiple) is not None:
        return x
    last = x.dtype.lowest if descending else math.nan if x.dtype.is_float else x.dtype.highest
    return _extended(x, (x.shape[-1] // multiple + 1) * multiple, full((), last, x.dtype))


def _extended(x: Term, length: Index, filler: Term) -> Term:
    shape, index = (*x.shape[:-1], length), coordinates(len(x.shape))
    return Term(Select(x.shape[-1] - 1 - index[-1], IndexMap(shape, index), IndexMap(shape, ())), x, filler)


def _split(x: Term, length: int) -> Term:
    """Each row's whole pieces of that length."""
    *index, piece, along = coordinates(len(x.shape) + 1)
    return view(x, (*x.shape[:-1], x.shape[-1] // length, length), (*index, piece * length + along))


def _joined(x: Term) -> Term:
    (*rows, pieces, length), (*index, along) = x.shape, coordinates(len(x.shape) - 1)
    return view(x, (*rows, pieces * length), (*index, along // length, along % length))


def _take(x: Term, places: Term) -> Term:
    """The elements of each row at `places`, whose first axes are those of the rows."""
    *index, pick = coordinates(len(places.shape) + 1)
    return Term(Gather(IndexMap(places.shape, (*index[: len(x.shape) - 1], pick)), x.shape[-1]), x, places)


def _precedes(a: Term, b: Term) -> Term:
    """`a < b`, where a NaN is the largest."""
    if not a.dtype.is_float:
        return pointwise("less", a, b)
    return _not(pointwise("bitwise_or", pointwise("greater_equal", a, b), pointwise("isnan", a)))


def _not(x: Term) -> Term:
    return pointwise("bitwise_invert", x)


def _with(op: str, x: Term, number: Number) -> Term:
    return pointwise(op, x, full(x.shape, number, x.dtype))


def _iota(shape: Shape, value: Index) -> Term:
    return full(shape, value, int64) if isinstance(value, int) else Term(Iota(shape, value))
