"""The conditions under which a term reads only inside its operands. Array functions build no other kind of term, but a
file or a rule may.

They come from interval arithmetic, which may refuse a safe term, but can prove all that the functions build. A view
`x[i0 + 1]` of shape `(n - 1,)` reads from 1 to `n - 1`, so it needs `1 >= 0` and `n - 1 <= x.shape[0] - 1`. A call
tests such conditions at its sizes, an exported launcher gets them as expressions, and the rule checker proves them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from egfuse.ir.extents import Condition, require_shape, value_of
from egfuse.ir.index import (
    Atom,
    Coordinate,
    Index,
    Minimum,
    Quotient,
    Symbol,
    is_nonnegative,
    maximum,
    minimum,
    terms_of,
    variables,
)
from egfuse.ir.limits import MAX_INTEGER
from egfuse.ir.terms import Gather, IndexMap, Iota, Scatter, Select, Shape, Term, View
from egfuse.support.errors import Error

Span = tuple[Index, Index]  # both ends included
Box = Sequence[Span]  # of each coordinate


class Access(NamedTuple):
    """A term uses `map` at each point of `domain` where `condition >= 0`, to index an operand of shape `source`."""

    map: IndexMap
    domain: Shape
    condition: Index
    source: Shape


def accesses(term: Term) -> list[Access]:
    shapes = [operand.shape for operand in term.operands]
    match term.head:
        case View(mapping):
            return [Access(mapping, mapping.shape, 0, shapes[0])]
        case Gather(mapping, extent) | Scatter(mapping, extent):
            return [Access(mapping, (*mapping.shape, extent), 0, shapes[0])]
        case Select(test, then, otherwise):
            return [Access(then, then.shape, test, shapes[0]), Access(otherwise, then.shape, -1 - test, shapes[1])]
    return []


def require_in_range(term: Term, sizes: Mapping[str, int]) -> None:
    def require(condition: Condition, message: Callable[[], str]) -> None:
        if not any(map(is_nonnegative, condition)):
            raise Error(message())

    _Intervals(require, sizes).check(term)


def range_conditions(term: Term) -> list[Condition]:
    """What `require_in_range` asks, over the symbols. They leave out that no index may overflow."""
    found: list[Condition] = []
    _Intervals(lambda condition, _: found.append(condition), None).check(term)
    return found


@dataclass(frozen=True)
class _Intervals:
    require: Callable[[Condition, Callable[[], str]], None]  # takes a condition, and the message if it fails
    sizes: Mapping[str, int] | None  # None keeps the symbols

    def check(self, term: Term) -> None:
        box = self._box(term.head.map.shape if isinstance(term.head, Scatter) else term.shape)
        if _is_empty(box):
            return
        if isinstance(term.head, Iota):
            self._span(term.head.value, box, limit=2**63 - 1)
        if isinstance(term.head, Select):
            self._span(term.head.condition, box)
        for access in accesses(term):
            picks = self._box(access.domain[len(box) :])
            if not _is_empty(used := self._narrowed([*box, *picks], access.condition)):
                for index, extent in zip(access.map.index, access.source, strict=True):
                    self._within(index, used, self._value(extent))

    def _box(self, shape: Sequence[Index]) -> list[Span]:
        extents = [self._span(extent, ())[0] for extent in shape]
        require_shape(extents)
        return [(0, extent - 1) for extent in extents]

    def _within(self, index: Index, box: Box, size: Index) -> None:
        low, high = self._span(index, box)
        for slack in (low, size - 1 - high):
            self.require(
                (slack, *_emptiness(box)),
                lambda: f"the index {index} runs from {low} to {high}, along an axis of extent {size}",
            )

    def _narrowed(self, box: Box, condition: Index) -> Box:
        """A box round the points where `condition >= 0`: a smaller one if that is a bound on one coordinate."""
        match [v for v in variables(condition) if isinstance(v, Coordinate)]:
            case [coordinate] if (slope := terms_of(condition).get((coordinate,))) in (1, -1):
                rest = condition - slope * coordinate.expr
                if coordinate not in variables(rest):
                    (low, high), offset = box[coordinate.axis], self._value(rest)
                    span = (maximum(low, -offset), high) if slope > 0 else (low, minimum(high, offset))
                    return [*box[: coordinate.axis], span, *box[coordinate.axis + 1 :]]
        return box

    def _span(self, index: Index, box: Box, limit: int = MAX_INTEGER) -> Span:
        span: Span = (0, 0)
        reach = 0
        for atoms, scale in terms_of(index).items():
            ends: Span = (1, 1)
            largest = abs(scale)  # of any partial product, which a later 0 does not undo
            for atom in atoms:
                ends = _product(ends, factor := self._atom_span(atom, box))
                largest *= max([1, *(abs(end) for end in factor if isinstance(end, int))])
            span, reach = (span[0] + scale * ends[scale < 0], span[1] + scale * ends[scale > 0]), reach + largest
        if reach > limit:
            raise Error(f"the expression {index} may overflow 64 bits")
        return span

    def _atom_span(self, atom: Atom, box: Box) -> Span:
        if isinstance(atom, Coordinate):
            return box[atom.axis]
        is_uniform = not any(isinstance(v, Coordinate) for v in atom.variables)
        if isinstance(atom, Symbol) or (is_uniform and self.sizes is None):
            return (self._value(atom.expr),) * 2
        a, b = (self._span(operand, box) for operand in atom.operands)
        if isinstance(atom, Minimum):
            return minimum(a[0], b[0]), minimum(a[1], b[1])
        if a == b == (0, 0):
            return 0, 0
        self.require((b[0] - 1, *_emptiness(box)), lambda: f"the divisor in {atom} is not positive")
        low, high = minimum(a[0] // b[0], a[0] // b[1]), maximum(a[1] // b[0], a[1] // b[1])
        if isinstance(atom, Quotient):
            return low, high
        return (a[0] % b[0], a[1] % b[0]) if b[0] == b[1] and low == high else (0, b[1] - 1)

    def _value(self, index: Index) -> Index:
        return index if self.sizes is None else value_of(index, self.sizes)


def _emptiness(box: Box) -> Condition:
    return tuple(low - high - 1 for low, high in box)


def _is_empty(box: Box) -> bool:
    return any(map(is_nonnegative, _emptiness(box)))


def _product(a: Span, b: Span) -> Span:
    if a == (1, 1) or (is_nonnegative(a[0]) and is_nonnegative(b[0])):
        return a[0] * b[0], a[1] * b[1]
    ends = [x * y for x in a for y in b]
    return reduce(minimum, ends), reduce(maximum, ends)
