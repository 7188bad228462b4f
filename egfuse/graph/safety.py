"""Proves that a term reads only inside its operands. The functions build no other kind, but a file may hold any."""

from collections.abc import Mapping, Sequence

from egfuse.graph.errors import Error
from egfuse.graph.extents import require_shape, value_of
from egfuse.graph.index import Atom, Coordinate, Index, Minimum, Quotient, Symbol, terms_of, variables
from egfuse.graph.limits import MAX_INTEGER
from egfuse.graph.terms import Gather, IndexMap, Iota, Scatter, Select, Term, View

Span = tuple[int, int]  # both ends included
Box = Sequence[Span]  # of each coordinate


def require_in_range(term: Term, sizes: Mapping[str, int]) -> None:
    """Interval arithmetic at known sizes. It refuses what it cannot prove, and can prove all that functions build."""
    box = _box(term.head.map.shape if isinstance(term.head, Scatter) else term.shape, sizes)
    if any(high < 0 for _, high in box):
        return
    match term.head:
        case Iota(value=value):
            _span(value, box, sizes, limit=2**63 - 1)
        case View(map=mapping):
            _require_inside(mapping, box, term.operands[0], sizes)
        case Gather(map=mapping, extent=extent) | Scatter(map=mapping, extent=extent):
            _require_inside(mapping, [*box, *_box([extent], sizes)], term.operands[0], sizes)
        case Select(condition=condition, then=then, otherwise=otherwise):
            _span(condition, box, sizes)
            _require_inside(then, _narrowed(box, condition, sizes), term.operands[0], sizes)
            _require_inside(otherwise, _narrowed(box, -1 - condition, sizes), term.operands[1], sizes)


def _box(shape: Sequence[Index], sizes: Mapping[str, int]) -> list[Span]:
    extents = [_span(extent, (), sizes)[0] for extent in shape]
    require_shape(extents)
    return [(0, extent - 1) for extent in extents]


def _require_inside(mapping: IndexMap, box: Box, source: Term, sizes: Mapping[str, int]) -> None:
    if all(low <= high for low, high in box):
        for index, extent in zip(mapping.index, source.shape, strict=True):
            low, high = _span(index, box, sizes)
            if low < 0 or high >= value_of(extent, sizes):
                size = value_of(extent, sizes)
                raise Error(f"the index {index} runs from {low} to {high}, along an axis of extent {size}")


def _narrowed(box: Box, condition: Index, sizes: Mapping[str, int]) -> Box:
    """A box round the points where `condition >= 0`: a smaller one if that is a bound on one coordinate."""
    match [v for v in variables(condition) if isinstance(v, Coordinate)]:
        case [coordinate] if (slope := terms_of(condition).get((coordinate,))) in (1, -1):
            rest = condition - slope * coordinate.expr
            if coordinate not in variables(rest):
                (low, high), offset = box[coordinate.axis], value_of(rest, sizes)
                span = (max(low, -offset), high) if slope > 0 else (low, min(high, offset))
                return [*box[: coordinate.axis], span, *box[coordinate.axis + 1 :]]
    return box


def _span(index: Index, box: Box, sizes: Mapping[str, int], limit: int = MAX_INTEGER) -> Span:
    low = high = reach = 0
    for atoms, scale in terms_of(index).items():
        ends, largest = [scale], abs(scale)  # of any partial product, which a later 0 does not undo
        for atom in atoms:
            factor = _atom_span(atom, box, sizes)
            ends = [a * b for a in (min(ends), max(ends)) for b in factor]
            largest *= max(1, *map(abs, factor))
        low, high, reach = low + min(ends), high + max(ends), reach + largest
    if reach > limit:
        raise Error(f"the expression {index} may overflow 64 bits")
    return low, high


def _atom_span(atom: Atom, box: Box, sizes: Mapping[str, int]) -> Span:
    if isinstance(atom, Coordinate):
        return box[atom.axis]
    if isinstance(atom, Symbol):
        return (value_of(atom.expr, sizes),) * 2
    a, b = (_span(operand, box, sizes) for operand in atom.operands)
    if isinstance(atom, Minimum):
        return min(a[0], b[0]), min(a[1], b[1])
    if a == b == (0, 0):
        return 0, 0
    if b[0] < 1:
        raise Error(f"the divisor in {atom} is not positive")
    quotients = [dividend // divisor for dividend in a for divisor in b]
    if isinstance(atom, Quotient):
        return min(quotients), max(quotients)
    return (a[0] % b[0], a[1] % b[0]) if b[0] == b[1] and len(set(quotients)) == 1 else (0, b[1] - 1)
