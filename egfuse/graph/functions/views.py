"""Functions that show the elements of one tensor in another arrangement."""

from collections.abc import Iterator, Sequence
from typing import Any

from egfuse.graph.functions.calls import Call, public, term_of
from egfuse.graph.functions.promotion import require_stretches, stretch
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import replaced, view
from egfuse.ir.extents import as_axes, as_indices
from egfuse.ir.index import Index, flatten, product, row_major, unflatten
from egfuse.ir.terms import Shape, Term, coordinates
from egfuse.support.errors import Error


@public
def broadcast_to(call: Call, x: Tensor, /, shape: Any) -> Term:
    """`x` repeated along new leading axes, and along its axes of extent 1."""
    term, extents = term_of(x), call.shape(shape)
    require_stretches(call, term.shape, extents)
    return stretch(term, extents)


def with_unit_axes(term: Term, axis: int | Sequence[int]) -> Term:
    rank = len(term.shape) + (len(axis) if isinstance(axis, Sequence) else 1)
    new, extents = as_axes(axis if isinstance(axis, Sequence) else [axis], rank), iter(term.shape)
    shape = [1 if position in new else next(extents) for position in range(rank)]
    return view(term, shape, [i for position, i in enumerate(coordinates(rank)) if position not in new])


@public
def expand_dims(call: Call, x: Tensor, /, axis: int | Sequence[int] = 0) -> Term:
    """`x` with an axis of extent 1 at each position `axis` of the result."""
    return with_unit_axes(term_of(x), axis)


@public
def squeeze(call: Call, x: Tensor, /, axis: int | Sequence[int]) -> Term:
    """`x` without the axes `axis`, whose extents must be 1."""
    term = term_of(x)
    dropped = as_axes(axis if isinstance(axis, Sequence) else [axis], len(term.shape))
    for position in dropped:
        call.require_equal(term.shape[position], 1, f"axis {position} has the extent {term.shape[position]}, not 1")
    shape = [extent for position, extent in enumerate(term.shape) if position not in dropped]
    kept = iter(coordinates(len(shape)))
    return view(term, shape, [0 if position in dropped else next(kept) for position in range(len(term.shape))])


def _permuted(term: Term, order: Sequence[int]) -> Term:
    index = coordinates(len(order))
    return view(term, [term.shape[axis] for axis in order], [index[order.index(axis)] for axis in range(len(order))])


@public
def permute_dims(call: Call, x: Tensor, /, axes: Sequence[int]) -> Term:
    """The tensor whose axis `k` is axis `axes[k]` of `x`."""
    term = term_of(x)
    if not isinstance(axes, Sequence) or len(axes) != len(term.shape):
        raise Error(f"{axes} is not a permutation of {len(term.shape)} axes")
    return _permuted(term, as_axes(axes, len(term.shape)))


@public
def matrix_transpose(call: Call, x: Tensor, /) -> Term:
    """`x` with its last two axes exchanged."""
    rank = len(term_of(x).shape)
    if rank < 2:
        raise Error("at least two axes are needed")
    return _permuted(x.term, [*range(rank - 2), rank - 1, rank - 2])


@public
def moveaxis(call: Call, x: Tensor, source: int | Sequence[int], destination: int | Sequence[int], /) -> Term:
    """`x` with the axes `source` moved to the positions `destination`."""
    rank = len(term_of(x).shape)
    moved, places = as_axes(source, rank), as_axes(destination, rank)
    if len(moved) != len(places):
        raise Error(f"{len(moved)} axes cannot move to {len(places)} places")
    rest = (axis for axis in range(rank) if axis not in moved)
    return _permuted(x.term, [moved[places.index(place)] if place in places else next(rest) for place in range(rank)])


@public
def flip(call: Call, x: Tensor, /, axis: int | Sequence[int] | None = None) -> Term:
    """`x` reversed along `axis`."""
    term = term_of(x)
    index = list(coordinates(len(term.shape)))
    for position in as_axes(axis, len(index)):
        index[position] = term.shape[position] - 1 - index[position]
    return view(term, term.shape, index)


def reshaped(term: Term, shape: Shape) -> Term:
    """Runs of axes with equal sizes are matched first, so that an axis which stays as it is keeps its coordinate."""
    if shape == term.shape:
        return term
    index: list[Index] = [0] * len(term.shape)
    for old, new in matching_runs(term.shape, shape):
        along = [coordinates(len(shape))[axis] for axis in new]
        position = flatten(along, row_major(tuple(shape[axis] for axis in new)))
        for axis, i in zip(old, unflatten(position, tuple(term.shape[axis] for axis in old)), strict=True):
            index[axis] = i
    return view(term, shape, index)


def matching_runs(source: Shape, shape: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes of each shape that hold the same elements. Axes of extent 1 are in none."""
    old, new = ([axis for axis, extent in enumerate(s) if extent != 1] for s in (source, shape))
    while old and 0 not in shape and 0 not in source:
        old_run, new_run = _first_runs([source[axis] for axis in old], [shape[axis] for axis in new])
        yield old[:old_run], new[:new_run]
        old, new = old[old_run:], new[new_run:]


def _first_runs(old: Sequence[Index], new: Sequence[Index]) -> tuple[int, int]:
    """The lengths of the shortest prefixes whose products are plainly equal."""
    lengths = {product(new[:length]): length for length in range(1, len(new) + 1)}
    for length in range(1, len(old) + 1):
        if (size := product(old[:length])) in lengths:
            return length, lengths[size]
    return len(old), len(new)


@public
def reshape(call: Call, x: Tensor, /, shape: Any) -> Term:
    """The elements of `x`, in row-major order, in another shape. One extent may be -1, for what is left."""
    term, extents = term_of(x), as_indices(shape, "an extent")
    size, otherwise = product(term.shape), f"the elements do not fill the shape {extents}"
    if extents.count(-1) == 1:
        known = product(call.shape([extent for extent in extents if extent != -1]))
        if known == 0:
            raise Error(f"the -1 in {extents} could be any extent")
        extents = replaced(extents, extents.index(-1), size // known)
    call.require_equal(size, product(call.shape(extents)), otherwise)
    return reshaped(term, extents)
