"""Functions that lay tensors, or constants, side by side."""

from collections.abc import Sequence
from typing import Any

from egfuse.graph.functions.calls import Call, Operand, as_operand, public, term_of
from egfuse.graph.functions.promotion import common_dtype, common_extent, conform
from egfuse.graph.functions.views import reshaped, with_unit_axes
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import cast, replaced, view
from egfuse.ir.extents import as_axes, as_axis, as_index, as_indices, is_negative
from egfuse.ir.index import Index, product, remainder
from egfuse.ir.terms import IndexMap, Select, Shape, Term, coordinates
from egfuse.support.errors import Error


def _promoted(arrays: Sequence[Tensor]) -> list[Term]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise Error("a list or tuple of at least one tensor is needed")
    terms = [term_of(array) for array in arrays]
    if len({len(term.shape) for term in terms}) > 1:
        raise Error("the tensors must have the same number of axes")
    dtype = common_dtype(arrays, weak=False)
    return [cast(term, dtype) for term in terms]


def _joined(terms: Sequence[Term], axis: int, others: Shape) -> Term:
    """A balanced tree, so that an element of many tensors is found in few steps."""
    index = coordinates(len(others))
    if len(terms) == 1:
        return view(terms[0], replaced(others, axis, terms[0].shape[axis]), index)
    first, second = (_joined(half, axis, others) for half in (terms[: len(terms) // 2], terms[len(terms) // 2 :]))
    border = first.shape[axis]
    shape = replaced(others, axis, border + second.shape[axis])
    later = IndexMap(shape, replaced(index, axis, index[axis] - border))
    return Term(Select(border - 1 - index[axis], IndexMap(shape, index), later), first, second)


def _concat(call: Call, terms: Sequence[Term], axis: int) -> Term:
    others = tuple(
        0 if position == axis else common_extent(call, extents, f"the extents {extents} of axis {position} differ")
        for position, extents in enumerate(zip(*(term.shape for term in terms), strict=True))
    )
    return _joined(terms, axis, others)


@public
def concat(call: Call, arrays: Sequence[Tensor], /, axis: int | None = 0) -> Term:
    """The tensors one after another along `axis`. If that is None, they are flattened first."""
    if axis is None and isinstance(arrays, list | tuple):
        arrays = [Tensor(reshaped(term_of(array), (product(array.shape),))) for array in arrays]
    terms = _promoted(arrays)
    return _concat(call, terms, as_axis(0 if axis is None else axis, len(terms[0].shape)))


@public
def stack(call: Call, arrays: Sequence[Tensor], /, axis: int = 0) -> Term:
    """Tensors of one shape, side by side along a new `axis`."""
    terms = _promoted(arrays)
    axis = as_axis(axis, len(terms[0].shape) + 1)
    return _concat(call, [with_unit_axes(term, axis) for term in terms], axis)


def _widths(pad_width: Any, rank: int) -> list[tuple[Index, ...]]:
    nested = isinstance(pad_width, list | tuple) and all(isinstance(entry, list | tuple) for entry in pad_width)
    pairs = [as_indices(entry, "a width") for entry in (pad_width if nested else [pad_width])]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise Error(f"{pad_width} is not a width, a pair (before, after), or one pair for each of {rank} axes")
    return [(pair[0], pair[-1]) for pair in (pairs * rank)[:rank]]


@public
def pad(call: Call, x: Tensor, /, pad_width: Any, *, constant_values: Operand = 0) -> Term:
    """`x` with a constant before and after each axis. `pad_width` is as in NumPy, and a negative width crops."""
    term, value = term_of(x), as_operand(constant_values)
    if isinstance(value, Tensor) and value.shape:
        raise Error("the constant must have no axes")
    filler, index = conform(call, value, (), term.dtype), coordinates(len(term.shape))

    def resized(term: Term, axis: int, width: Index, at_start: bool) -> Term:
        shape = replaced(term.shape, axis, term.shape[axis] + width)
        call.require(shape[axis], f"axis {axis} is cropped by more than its extent")
        position = index[axis] - width if at_start else index[axis]
        inside = IndexMap(shape, replaced(index, axis, position))
        if is_negative(width - 1):
            return view(term, shape, inside.index)
        condition = position if at_start else term.shape[axis] - 1 - position
        return Term(Select(condition, inside, IndexMap(shape, ())), term, filler)

    for axis, (before, after) in enumerate(_widths(pad_width, len(index))):
        sides = [(before, True), (after, False)]
        # A crop may reach into the padding of the other end, so it comes second.
        for width, at_start in sorted(sides, key=lambda side: is_negative(side[0])):
            term = resized(term, axis, width, at_start)
    return term


@public
def roll(call: Call, x: Tensor, /, shift: Any, axis: int | Sequence[int] | None = None) -> Term:
    """`x` shifted along `axis`, with what leaves one end entering the other. With no `axis`, as if flattened."""
    term = term_of(x) if axis is not None else reshaped(term_of(x), (product(x.shape),))
    axes, index = as_axes(axis, len(term.shape)), list(coordinates(len(term.shape)))
    shifts = (
        as_indices(shift, "a shift") if isinstance(shift, list | tuple) else [as_index(shift, "a shift")] * len(axes)
    )
    if len(shifts) != len(axes):
        raise Error(f"{len(shifts)} shifts do not go with {len(axes)} axes")
    for position, distance in zip(axes, shifts, strict=True):
        index[position] = remainder(index[position] + remainder(-distance, term.shape[position]), term.shape[position])
    return reshaped(view(term, term.shape, index), x.shape)
