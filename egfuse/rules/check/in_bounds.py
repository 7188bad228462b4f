"""Proves that the right side of a user's rule reads only inside its tensors, at every size that its kernel serves.

Kernels do not test the index of a view, so `view(x, m)` with a map that was made for a larger tensor would read the
memory beside `x`. A gather clamps its pick to the extent that the rule names, so that extent must fit the source too.
The conditions are those of `egfuse.ir.bounds`. Where one fails, a search for a counterexample tells a wrong rule from
one that is only unproved.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from egfuse.ir import index
from egfuse.ir.bounds import Access, accesses, range_conditions, require_in_range
from egfuse.ir.extents import require_shape, values_of
from egfuse.ir.index import Coordinate, Expr, Index, Minimum, Symbol, is_nonnegative, variables
from egfuse.ir.terms import Head, Shape, Term, indices_in, walk
from egfuse.support.errors import Error


class Unproved(Exception):
    """A match can be shown neither right nor wrong, so the rule is not used there."""


def symbols_in(terms: Iterable[Term]) -> list[Symbol]:
    return sorted({v for t in terms for i in indices_in(t.head) for v in variables(i) if isinstance(v, Symbol)})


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
    symbols, safe = symbols_in(matched), {_signature(term) for term in matched}
    extents = {extent for term in matched for extent in term.shape if extent != 0}
    for term in walk([right]):
        if _signature(term) in safe:
            continue
        _require_well_formed(term, symbols, extents)
        for sizes in edge_sizes(symbols):
            try:
                require_in_range(term, sizes)
            except Error as error:
                if any(_leaves_at_an_edge(access, sizes) for access in accesses(term)):
                    raise Error(f"it reads outside a tensor: {error}") from None
                raise Unproved(f"it may read outside a tensor: {error}") from None
        if names_maps and symbols_in([term, *term.operands]) and not _is_safe_at_every_size(term):
            raise Unproved(f"it may read outside a tensor of shape {list(term.operands[0].shape)} at some size")


def _signature(term: Term) -> tuple[Head, tuple[Shape, ...]]:
    return term.head, tuple(operand.shape for operand in term.operands)


def _require_well_formed(term: Term, symbols: Sequence[Symbol], extents: Container[Index]) -> None:
    """Extents are integers over the fusion's symbols, and indices may use the coordinates of their box too.

    The graph has promised that its own `extents` are positive.
    """

    def is_positive(i: Index) -> bool:
        return i in extents or is_nonnegative(i - 1)

    if not all(isinstance(i, int | Expr) for i in indices_in(term.head)):
        raise Error(f"its extents and indices must be integers, in {term.head}")
    box = next((access.domain for access in accesses(term)), term.shape)
    known = {*symbols, *map(Coordinate, range(len(box)))}
    if any(variables(e) - set(symbols) for e in box) or any(variables(i) - known for i in indices_in(term.head)):
        raise Error(f"it uses an extent or a coordinate that the match does not have, in {term.head}")
    require_shape(box)
    if not all(isinstance(extent, int) or is_positive(extent) for extent in box):
        raise Unproved(f"an extent of {list(box)} may be 0 or less")
    if 0 not in box and not all(is_positive(d) for i in indices_in(term.head) for d in _divisors(i)):
        raise Unproved(f"a divisor may be 0 or less, in {term.head}")


def _leaves_at_an_edge(access: Access, sizes: dict[str, int]) -> bool:
    """Looks for a read outside the source at the ends of each axis, and where a condition such as `i >= 5` flips."""
    mapping, box, condition, source = access

    def at_points(i: Index, points: Sequence[Any]) -> Any:
        given = {v: points[v.axis] if isinstance(v, Coordinate) else sizes[v.name] for v in variables(i)}
        return np.asarray(index.evaluate(i, given))

    border = abs(int(at_points(condition, [0] * len(box))))
    grid = np.ix_(*(sorted({0, min(border, n - 1), n - 1}) for n in values_of(box, sizes)))
    reads = zip((at_points(i, grid) for i in mapping.index), values_of(source, sizes), strict=True)
    return any((((i < 0) | (i >= extent)) & (at_points(condition, grid) >= 0)).any() for i, extent in reads)


def _is_safe_at_every_size(term: Term) -> bool:
    return all(any(map(is_nonnegative, condition)) for condition in range_conditions(term))


def _divisors(expression: Index) -> Iterator[Index]:
    for atom in (atom for atoms in index.terms_of(expression) for atom in atoms if atom.operands):
        if not isinstance(atom, Minimum):
            yield atom.operands[1]
        yield from itertools.chain(*map(_divisors, atom.operands))
