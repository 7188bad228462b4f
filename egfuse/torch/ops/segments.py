"""Ops that reduce the values that share an index: into a tensor, into bins, or into bags."""

import math
from typing import Any

import egfuse as eg
from egfuse.graph.functions.calls import Call
from egfuse.graph.functions.counting import counted
from egfuse.graph.functions.indexing import check_picks
from egfuse.graph.functions.scattering import reduced_into
from egfuse.graph.tensor import Tensor
from egfuse.ir.index import Index
from egfuse.ir.terms import Term, View, coordinates
from egfuse.support.errors import Error
from egfuse.torch.ops.scatter import require_determinism
from egfuse.torch.ops.table import Result, axis_of, convert, row, viewed, with_an_axis, without_wrapping

_REDUCTIONS = {"amax": "max", "amin": "min", "add": "sum", "multiply": "prod"}  # PyTorch's other names are egfuse's
_BAG_MODES = ("sum", "mean", "max")


@row("scatter_reduce.two")
def _scatter_reduce(
    out: Result, x: Tensor, dim: int, picks: Tensor, values: Any, reduce: str, include_self: bool = True
) -> Tensor:
    reduction = _REDUCTIONS.get(reduce, reduce)
    require_determinism(x, reduction)
    if 0 in picks.shape:
        return x
    x, picks, axis = with_an_axis(x), with_an_axis(picks), axis_of(dim, x)
    values = convert(values, x.dtype)
    values = viewed(values, picks.shape, coordinates(values.ndim))
    call = Call("scatter_reduce", [x, picks, values])
    # Indices are often broadcast along the rows, and are then checked once for each.
    is_view = isinstance(picks.term.head, View)
    given = Tensor(picks.term.operands[0]) if is_view and _is_broadcast(picks.term) else picks
    checked = without_wrapping(given, x.shape[axis]).term
    check_picks(call, checked, axis, x.shape[axis])
    places = checked if given is picks else Term(picks.term.head, checked)
    return eg.reshape(call.finish(reduced_into(x.term, places, values.term, axis, reduction, include_self)), out.shape)


def _is_broadcast(view: Term) -> bool:
    """Whether it reads all of its operand, each axis at one of its own."""
    assert isinstance(view.head, View)
    index, extents = view.head.map.index, dict(zip(coordinates(len(view.shape)), view.shape, strict=True))
    moving = [i for i in index if i != 0]
    is_whole = all(
        extents.get(i, 1 if i == 0 else None) == n for i, n in zip(index, view.operands[0].shape, strict=True)
    )
    return is_whole and len(set(moving)) == len(moving)


row("scatter.reduce scatter.value_reduce")(_scatter_reduce)


@row("index_reduce")
def _index_reduce(
    out: Result, x: Tensor, dim: int, picks: Tensor, values: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    values = with_an_axis(values)
    spread = viewed(with_an_axis(picks), values.shape, [coordinates(values.ndim)[axis_of(dim, x)]])
    return _scatter_reduce(out, x, dim, spread, values, reduce, include_self)


@row("histc")
def _histc(out: Result, x: Tensor, bins: Index = 100, min: Any = 0, max: Any = 0) -> Tensor:
    """Equal limits stand for the range of the data."""
    if not x.dtype.is_float or not all(isinstance(limit, int | float) for limit in (min, max)):
        raise Error("it counts integers, or its limits are known only at the call")
    x = convert(x, x.dtype.computed)
    low, high = convert(min, x.dtype), convert(max, x.dtype)
    call = Call("histc", [x])
    if min == max and 0 not in x.shape:
        low, high = eg.min(x), eg.max(x)
        call.check((~(eg.isfinite(low) & eg.isfinite(high))).term, "the range of the values is not finite")
        low, high = eg.where(low == high, low - 1, low), eg.where(low == high, high + 1, high)
    place = eg.minimum(eg.astype((x - low) * bins / (high - low), eg.int64), bins - 1)
    places = eg.where((x >= low) & (x <= high), place, bins)
    return convert(call.finish(counted(call, places.term, bins, None)), out.dtype)


@row("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    out: Result,
    table: Tensor,
    picks: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Tensor]:
    """Also gives what the gradient needs: the bag of each index, the size of each bag, and which index was largest."""
    reduction, (bags, width), count = _BAG_MODES[mode], out.shape, picks.shape[0]
    require_determinism(table, reduction)
    if 0 in (bags, count):
        raise Error("it has no bag, or no index")
    wide, positions, starts = table.dtype.computed, eg.arange(count), convert(offsets, eg.int64)
    call = Call("embedding_bag", [table, picks, offsets])
    ends = eg.concat([starts[1:], eg.full((1,), count, dtype=eg.int64)])
    call.check(
        ((starts > ends) | (starts[0] != 0)).term, "the offsets must rise from 0 to at most the number of indices"
    )
    opened = eg.scatter_add(eg.zeros((count + 1,), dtype=eg.int64), eg.clip(starts[1:], 0, count), 1)
    bag = eg.cumulative_sum(opened[:count])
    # What is in no bag goes to one more, which is cut off.
    target = eg.where(picks == padding_idx, bags, bag) if padding_idx >= 0 else bag
    sizes = eg.scatter_add(eg.zeros((bags + 1,), dtype=eg.int64), target, 1)[:bags]
    values = convert(eg.take(table, without_wrapping(picks, table.shape[0]), 0), wide)
    if per_sample_weights is not None:
        values = values * convert(per_sample_weights, wide)[:, None]

    def into_bags(start: Any, values: Tensor, reduction: str) -> Tensor:
        filled = eg.full((bags + 1, width), start, dtype=values.dtype)
        reduced: Tensor = eg.scatter_reduce(filled, target[:, None], values, reduction, 0)
        return reduced

    is_empty, winners = (sizes == 0)[:, None], eg.zeros(out.others[2], dtype=eg.int64)
    if reduction == "max":
        largest = into_bags(-math.inf, values, "max")
        is_largest = (values == eg.take(largest, target, 0)) | eg.isnan(values)
        first = into_bags(count - 1, eg.where(is_largest, positions[:, None], count - 1), "min")[:bags]
        result, winners = eg.where(is_empty, 0, largest[:bags]), eg.where(is_empty, 0, eg.take(picks, first, 0))
    else:
        result = into_bags(0, values, "sum")[:bags]
        result = result / convert(eg.maximum(sizes, 1), wide)[:, None] if reduction == "mean" else result
    sizes = sizes if out.others[1] == sizes.shape else eg.pad(sizes, (0, 1))
    others = eg.minimum(bag, bags - 1)[: out.others[0][0]], sizes, winners
    return [convert(call.finish(result.term), out.dtype), *(convert(each, picks.dtype) for each in others)]
