"""Proves that the right side of a user's rule reads only inside its tensors, at every size that its kernel serves.

Kernels do not test the index of a view, so `view(x, m)` with a map that was made for a larger tensor would read the
memory beside `x`. A gather clamps its pick to the extent that the rule names, so that extent must fit the source too.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from egfuse.ir import index
from egfuse.ir.bounds import require_in_range
from egfuse.ir.extents import require_shape, values_of
from egfuse.ir.index import Coordinate, Expr, Index, Loop, Minimum, Symbol, is_nonnegative, is_within, variables
from egfuse.ir.terms import Gather, Head, IndexMap, Scatter, Select, Shape, Term, View, at, map_indices, walk
from egfuse.support.errors import Error


class Unproved(Exception):
    """A match can be shown neither right nor wrong, so the rule is not used there."""


def symbols_in(terms: Iterable[Term]) -> list[Symbol]:
    return sorted({v for t in terms for i in _indices(t.head) for v in variables(i) if isinstance(v, Symbol)})


def edge_sizes(symbols: Sequence[Symbol]) -> list[dict[str, int]]:
    """Sizes at and next to the ends of each symbol's range, and with each symbol alone at its top."""
    ends = [(s.name, s.low, s.high or s.typical) for s in symbols]
    found = [{name: min(low + step, high) for name, low, high in ends} for step in (0, 1)]
    found += [{name: max(high - step, low) for name, low, high in ends} for step in (1, 0)]
    found += [found[0] | {name: high} for name, _, high in ends]
    return list({tuple(sizes.values()): sizes for sizes in found}.values())


def require_in_bounds(matched: Sequence[Term], right: Term, names_maps: bool) -> None:
    """Raises `Error` if `right` reads outside a tensor, and `Unproved` if it may. The `matched` terms are safe.

    Unless the rule `names_maps` itself, array functions made them, and have proved them for all symbolic sizes.
    """
    symbols, safe = symbols_in(matched), {_access(term) for term in matched}
    extents = {extent for term in matched for extent in term.shape if extent != 0}
    for term in walk([right]):
        if _access(term) in safe:
            continue
        _require_well_formed(term, symbols, extents)
        for sizes in edge_sizes(symbols):
            try:
                require_in_range(term, sizes)
            except Error as error:
                if any(_leaves_at_an_edge(*read, sizes) for read in _reads(term)):
                    raise Error(f"it reads outside a tensor: {error}") from None
                raise Unproved(f"it may read outside a tensor: {error}") from None
        if names_maps and symbols_in([term, *term.operands]) and not _is_safe_at_every_size(term):
            raise Unproved(f"it may read outside a tensor of shape {list(term.operands[0].shape)} at some size")


def _access(term: Term) -> tuple[Head, tuple[Shape, ...]]:
    return term.head, tuple(operand.shape for operand in term.operands)


def _indices(head: Head) -> list[Index]:
    found: list[Index] = []

    def note(each: Index) -> Index:
        found.append(each)
        return each

    map_indices(head, note)
    return found


def _reads(term: Term) -> list[tuple[IndexMap, Shape, Index, Shape]]:
    """Each map, the box that it runs over, the condition (>= 0) under which it is used, and the shape that it reads."""
    shapes = [operand.shape for operand in term.operands]
    match term.head:
        case View(mapping):
            return [(mapping, mapping.shape, 0, shapes[0])]
        case Gather(mapping, extent) | Scatter(mapping, extent):
            return [(mapping, (*mapping.shape, extent), 0, shapes[0])]
        case Select(condition, then, otherwise):
            return [(then, then.shape, condition, shapes[0]), (otherwise, then.shape, -1 - condition, shapes[1])]
    return []


def _require_well_formed(term: Term, symbols: Sequence[Symbol], extents: Container[Index]) -> None:
    """Extents are integers over the fusion's symbols, and indices may use the coordinates of their box too.

    The graph has promised that its own `extents` are positive.
    """

    def is_positive(i: Index) -> bool:
        return i in extents or is_nonnegative(i - 1)

    if not all(isinstance(i, int | Expr) for i in _indices(term.head)):
        raise Error(f"its extents and indices must be integers, in {term.head}")
    box = next((box for _, box, _, _ in _reads(term)), term.shape)
    known = {*symbols, *map(Coordinate, range(len(box)))}
    if any(variables(e) - set(symbols) for e in box) or any(variables(i) - known for i in _indices(term.head)):
        raise Error(f"it uses an extent or a coordinate that the match does not have, in {term.head}")
    require_shape(box)
    if not all(isinstance(extent, int) or is_positive(extent) for extent in box):
        raise Unproved(f"an extent of {list(box)} may be 0 or less")
    if 0 not in box and not all(is_positive(d) for i in _indices(term.head) for d in _divisors(i)):
        raise Unproved(f"a divisor may be 0 or less, in {term.head}")


def _leaves_at_an_edge(mapping: IndexMap, box: Shape, condition: Index, source: Shape, sizes: dict[str, int]) -> bool:
    """Looks for a read outside `source` at the ends of each axis, and where a condition such as `i >= 5` changes."""

    def at_points(i: Index, points: Sequence[Any]) -> Any:
        given = {v: points[v.axis] if isinstance(v, Coordinate) else sizes[v.name] for v in variables(i)}
        return np.asarray(index.evaluate(i, given))

    border = abs(int(at_points(condition, [0] * len(box))))
    grid = np.ix_(*(sorted({0, min(border, n - 1), n - 1}) for n in values_of(box, sizes)))
    reads = zip((at_points(i, grid) for i in mapping.index), values_of(source, sizes), strict=True)
    return any((((i < 0) | (i >= extent)) & (at_points(condition, grid) >= 0)).any() for i, extent in reads)


def _is_safe_at_every_size(term: Term) -> bool:
    for mapping, box, condition, source in _reads(term):
        loops = [Loop(f"@{axis}", extent).expr for axis, extent in enumerate(box)]
        if 0 in box or is_nonnegative(-1 - at(condition, loops)):
            continue
        if not any(all(map(is_within, mapping(cover), source)) for cover in _covers(loops, box, condition)):
            return False
    return True


def _covers(loops: Sequence[Index], box: Shape, condition: Index) -> Iterator[Sequence[Index]]:
    """Indices that each reach every point of `box` where `condition >= 0`: all of it, or the part past a border."""
    yield loops
    for axis, extent in enumerate(box):
        for slope in (1, -1):
            rest = condition - slope * Coordinate(axis).expr
            if not any(isinstance(v, Coordinate) for v in variables(rest)):
                part = Loop("@part", extent + rest).expr - rest if slope > 0 else Loop("@part", rest + 1).expr
                yield [*loops[:axis], part, *loops[axis + 1 :]]


def _divisors(expression: Index) -> Iterator[Index]:
    for atom in (atom for atoms in index.terms_of(expression) for atom in atoms if atom.operands):
        if not isinstance(atom, Minimum):
            yield atom.operands[1]
        yield from itertools.chain(*map(_divisors, atom.operands))
