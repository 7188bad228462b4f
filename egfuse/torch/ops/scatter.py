"""Ops that put values into a tensor. Each is one scatter into its operand as it is, so that it can be in place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

import egfuse as eg
from egfuse.graph.functions.calls import Call
from egfuse.graph.functions.indexing import check_picks
from egfuse.graph.functions.scattering import scattered
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import replaced, view
from egfuse.ir.index import Index, product, unflatten
from egfuse.ir.terms import IndexMap, Scatter, Term, View, coordinates, full
from egfuse.support.errors import Error
from egfuse.torch.ops.table import Result, axis_of, convert, flat_picks, row, viewed, with_an_axis, without_wrapping


def origin(term: Term) -> Term:
    """What `term` is a view of, or was scattered into."""
    while isinstance(term.head, Scatter | View):
        term = term.operands[0]
    return term


def require_determinism(x: Tensor, op: str | None) -> None:
    """Under deterministic algorithms, refuses a scatter that depends on its order. With no `op` it overwrites."""
    depends_on_order = op is None or (x.dtype.is_float and op not in ("max", "min"))
    if depends_on_order and torch.are_deterministic_algorithms_enabled():
        raise Error("values that meet arrive in any order, and deterministic algorithms were asked for")


def _put(x: Tensor, picks: Tensor, values: Any, mapping: IndexMap, axis: int, extent: Index, op: str | None) -> Tensor:
    """`picks` and `values` broadcast to the shape of `mapping`, whose last coordinate is the pick."""
    require_determinism(x, op)
    spread = [eg.broadcast_to(operand, mapping.shape) for operand in (picks, convert(values, x.dtype))]
    call = Call("scatter", [x, *spread])
    if 0 not in mapping.shape:
        check_picks(call, picks.term, axis, extent)
    return call.finish(scattered(x.term, spread[0].term, spread[1].term, mapping, extent, op))


def _scatter(out: Result, x: Tensor, dim: int, picks: Tensor, values: Any, op: str | None = None) -> Tensor:
    if 0 in picks.shape:
        return x
    x, picks, axis = with_an_axis(x), with_an_axis(picks), axis_of(dim, x)
    *at, pick = coordinates(x.ndim + 1)
    values = viewed(values, picks.shape, at) if isinstance(values, Tensor) and values.ndim else values
    mapping, extent = IndexMap(picks.shape, replaced(at, axis, pick)), x.shape[axis]
    return eg.reshape(_put(x, without_wrapping(picks, extent), values, mapping, axis, extent, op), out.shape)


row("scatter.src scatter.value")(_scatter)
row("scatter_add")(lambda out, x, dim, picks, values: _scatter(out, x, dim, picks, values, "add"))


def _slices(out: Result, x: Tensor, dim: int, picks: Tensor, values: Any, add: bool, wraps: bool = False) -> Tensor:
    x, picks, axis = with_an_axis(x), with_an_axis(picks), axis_of(dim, x)
    picks = picks if wraps else without_wrapping(picks, x.shape[axis])
    return eg.reshape(_index_put(out, x, [*[None] * axis, picks], values, add), out.shape)


row("index_copy")(lambda out, x, dim, picks, values: _slices(out, x, dim, picks, values, add=False))
row("index_fill")(lambda out, x, dim, picks, value: _slices(out, x, dim, picks, value, add=False, wraps=True))


@row("index_add")
def _index_add(out: Result, x: Tensor, dim: int, picks: Tensor, values: Tensor, alpha: Any = 1) -> Tensor:
    is_one = isinstance(alpha, int) and alpha == 1
    return _slices(out, x, dim, picks, values if is_one else values * convert(alpha, x.dtype), add=True)


@row("index_put _unsafe_index_put")
def _index_put(
    out: Result, x: Tensor, indices: Sequence[Tensor | None], values: Any, accumulate: bool = False
) -> Tensor:
    given = {axis: picks for axis, picks in enumerate(indices) if picks is not None}
    axes, values = list(given), convert(values, x.dtype)
    if any(picks.dtype.number_kind != "int" for picks in given.values()):
        if len(axes) > 1 or values.ndim or given[axes[0]].dtype is not eg.bool:
            raise Error("a mask selects a number of elements that depends on its values")
        mask = given[axes[0]]
        mask = eg.reshape(mask, (*mask.shape, *[1] * (x.ndim - axes[0] - mask.ndim)))
        return eg.where(mask, x + values if accumulate else values, x)
    extents = tuple(x.shape[axis] for axis in axes)
    picks = given[axes[0]] if len(axes) == 1 else flat_picks(list(given.values()), extents)
    # The axes of the picks take the place of the indexed ones if those are neighbours, and else come first.
    place, others = axes[0] if axes[-1] - axes[0] < len(axes) else 0, [a for a in range(x.ndim) if a not in axes]
    kept = [x.shape[axis] for axis in others]
    shape = (*kept[:place], *picks.shape, *kept[place:])
    *at, pick = coordinates(len(shape) + 1)
    index = dict(zip(others, (*at[:place], *at[place + picks.ndim :]), strict=True))
    index |= zip(axes, unflatten(pick, extents), strict=True)
    mapping = IndexMap(shape, tuple(index[axis] for axis in range(x.ndim)))
    picks = eg.reshape(picks, (*picks.shape, *[1] * (len(kept) - place)))
    values = eg.reshape(values, values.shape[max(0, values.ndim - len(shape)) :])
    return _put(x, picks, values, mapping, axes[0], product(extents), "add" if accumulate else None)


@row("embedding_dense_backward")
def _embedding_backward(out: Result, gradient: Tensor, picks: Tensor, _: Any, padding: Any, scaled: bool) -> Tensor:
    if scaled:
        raise Error("the gradient is scaled by the frequency of each index")
    if not isinstance(padding, int) or padding >= 0:
        gradient = eg.where((picks == padding)[..., None], 0, gradient)
    return _index_put(
        out, eg.zeros(out.shape, dtype=out.dtype), [without_wrapping(picks, out.shape[0])], gradient, True
    )


def overwritten(x: Tensor, source: Tensor, at: Sequence[Index]) -> Tensor:
    """`x`, with `source` in place of the view of it at `at`. No other element is touched."""
    part, call = IndexMap(source.shape, tuple(at)), Call("scatter", [x, source])
    head, operands = source.term.head, source.term.operands
    if isinstance(head, Scatter) and operands[0] is view(x.term, source.shape, at):  # as in `x[0][i] = values`
        inner = replace(head, map=IndexMap(head.map.shape, part(head.map.index)))
        return call.finish(Term(inner, x.term, *operands[1:]))
    return call.finish(Term(Scatter(part, 1), x.term, full(source.shape, 0, eg.int64), source.term))
