"""Functions that pick elements: by constants, slices, or tensors of indices."""

from functools import reduce
from typing import Any

from egfuse.graph.functions.calls import Call, fits, public, term_of
from egfuse.graph.functions.promotion import common_shape, stretch, stretches
from egfuse.graph.functions.views import reshaped
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import cast, pointwise, replaced, view
from egfuse.ir.dtypes import int64
from egfuse.ir.extents import as_axis, as_index, is_negative
from egfuse.ir.index import Expr, Index, ceil_divide, maximum, minimum, product
from egfuse.ir.limits import MAX_INTEGER
from egfuse.ir.terms import Gather, IndexMap, Term, coordinates
from egfuse.support.errors import Error, OutOfRange

_ENDLESS = MAX_INTEGER // 4  # beyond any extent, and small enough to add to another


def _position(value: Any) -> Index:
    if isinstance(value, str):
        raise Error(f"an index must be an integer, not {value!r}")
    position = as_index(value, "an index")
    return position if isinstance(position, Expr) else max(-_ENDLESS, min(position, _ENDLESS))


def _wrapped(position: Index, extent: Index) -> Index:
    """`position`, counted from the end if it is negative."""
    return position + extent * minimum(1, maximum(0, -position))


def _slice(key: slice, extent: Index) -> tuple[Index, int, Index]:
    """The start, step and length. An end is clamped only on the side where that can matter, to keep them simple."""
    step = 1 if key.step is None else _position(key.step)
    if not isinstance(step, int) or step == 0:
        raise Error(f"the step of a slice must be a constant other than 0, not {step}")

    first, last = (0, extent) if step > 0 else (extent - 1, -1)
    starts = [first] if key.start is None else [_wrapped(_position(key.start), extent), first]
    to_end = key.stop is None or _position(key.stop) == (_ENDLESS if step > 0 else -_ENDLESS)
    stops = [last] if to_end else [_wrapped(_position(key.stop), extent), last]
    start = reduce(maximum if step > 0 else minimum, starts)
    # The least of all the distances, and not the distance of the clamped ends, shows that `x[-1:]` has at most 1.
    distance = reduce(minimum, ((b - a) * (1 if step > 0 else -1) for a in starts for b in stops))
    length = maximum(0, ceil_divide(distance, abs(step)))
    return (0, 0, length) if length == 0 else (start, 0 if length == 1 else step, length)


@public
def getitem(call: Call, x: Tensor, key: Any, /) -> Term:
    """`x[key]`, with integers, slices, None, one Ellipsis, and one tensor of indices."""
    term, keys = term_of(x), list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, entry in enumerate(keys) if entry is ...] or [len(keys)]
    spare = len(term.shape) - sum(entry is not None and entry is not ... for entry in keys)
    if spare < 0:
        raise Error(f"too many indices for {len(term.shape)} axes")
    if len(ellipses) > 1:
        raise Error("an index can have only one ellipsis")
    keys[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare
    shape: list[Index] = []
    index: list[Index] = []
    taken: list[tuple[Term, int]] = []
    for entry in keys:
        if entry is None:
            shape.append(1)
            continue
        extent = term.shape[len(index)]
        if isinstance(entry, Tensor):
            taken.append((entry.term, len(shape)))
            entry = slice(None)
        if isinstance(entry, slice):
            start, step, length = _slice(entry, extent)
            index.append(start + step * coordinates(len(shape) + 1)[-1])
            shape.append(length)
        else:
            position = _position(entry)
            for slack in (extent - 1 - position, extent + position):
                message = f"index {position} is out of range for axis {len(index)}, of extent {extent}"
                if is_negative(slack):
                    raise OutOfRange(message)
                call.require(slack, message)
            index.append(_wrapped(position, extent))
    if taken and sum(entry is not None and not isinstance(entry, slice) for entry in keys) > 1:
        raise Error("a tensor of indices goes only with slices: use take or take_along_axis")
    sliced = view(term, shape, index)
    return _take(call, sliced, *taken[0]) if taken else sliced


def check_picks(call: Call, picks: Term, axis: int, extent: Index) -> None:
    if not picks.dtype.is_integer:
        raise Error(f"indices must be integers, not {picks.dtype}")
    wide = picks if fits(extent, picks.dtype) and fits(-extent, picks.dtype) else cast(picks, int64)
    below = pointwise("less", wide, call.constant(-extent, wide.shape, wide.dtype))
    above = pointwise("greater_equal", wide, call.constant(extent, wide.shape, wide.dtype))
    call.check(pointwise("bitwise_or", below, above), f"an index is out of range for axis {axis}, of extent {extent}")


def _take(call: Call, source: Term, picks: Term, axis: int) -> Term:
    check_picks(call, picks, axis, source.shape[axis])
    shape, after = replaced(source.shape, axis, *picks.shape), axis + len(picks.shape)
    *index, pick = coordinates(len(shape) + 1)
    mapping = IndexMap(shape, (*index[:axis], pick, *index[after:]))
    return Term(Gather(mapping, source.shape[axis]), source, view(picks, shape, index[axis:after]))


@public
def take(call: Call, x: Tensor, indices: Tensor, /, axis: int | None = None) -> Term:
    """The slices of `x` at `indices`, whose axes replace `axis`. With no `axis`, `x` is flattened first."""
    source = term_of(x) if axis is not None else reshaped(term_of(x), (product(x.shape),))
    return _take(call, source, term_of(indices), as_axis(0 if axis is None else axis, len(source.shape)))


@public
def take_along_axis(call: Call, x: Tensor, indices: Tensor, /, axis: int = -1) -> Term:
    """For each element of `indices`, that element of `x` along `axis`. The other axes broadcast."""
    source, picks = term_of(x), term_of(indices)
    if len(source.shape) != len(picks.shape):
        raise Error("the tensor and the indices must have the same number of axes")
    axis = as_axis(axis, len(source.shape))
    check_picks(call, picks, axis, source.shape[axis])
    shape = common_shape(call, [replaced(source.shape, axis, 1), picks.shape])
    *index, pick = coordinates(len(shape) + 1)
    read = [0 if stretches(extent) else i for i, extent in zip(index, source.shape, strict=True)]
    return Term(Gather(IndexMap(shape, replaced(read, axis, pick)), source.shape[axis]), source, stretch(picks, shape))
