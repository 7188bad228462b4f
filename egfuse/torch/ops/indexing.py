"""Ops that pick elements by tensors of indices. Only `index` counts a negative one from the end."""

from collections.abc import Sequence
from typing import Any

import egfuse as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import replaced
from egfuse.ir.index import product
from egfuse.ir.terms import coordinates
from egfuse.support.errors import Error
from egfuse.torch.ops.table import Result, axis_of, flat_picks, row, viewed, with_an_axis, without_wrapping


@row("embedding")
def _embedding(out: Result, table: Tensor, picks: Tensor, *_: Any) -> Tensor:
    return eg.take(table, without_wrapping(picks, table.shape[0]), 0)


@row("index_select")
def _index_select(out: Result, x: Tensor, dim: int, picks: Tensor) -> Tensor:
    x, picks, axis = with_an_axis(x), with_an_axis(picks), axis_of(dim, x)
    return eg.reshape(eg.take(x, without_wrapping(picks, x.shape[axis]), axis), out.shape)


@row("gather")
def _gather(out: Result, x: Tensor, dim: int, picks: Tensor, sparse_grad: bool = False) -> Tensor:
    if 0 in out.shape:
        return eg.zeros(out.shape, dtype=out.dtype)
    x, picks, axis = with_an_axis(x), with_an_axis(picks), axis_of(dim, x)
    corner = viewed(x, replaced(picks.shape, axis, x.shape[axis]), coordinates(x.ndim))
    return eg.reshape(eg.take_along_axis(corner, without_wrapping(picks, x.shape[axis]), axis), out.shape)


@row("index.Tensor _unsafe_index.Tensor")
def _index(out: Result, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = {axis: picks for axis, picks in enumerate(indices) if picks is not None}
    if any(picks.dtype.number_kind != "int" for picks in given.values()):
        raise Error("a mask selects a number of elements that depends on its values")
    axes = list(given)
    if len(axes) == 1:
        return eg.take(x, given[axes[0]], axes[0])
    # The indexed axes become one. It stays in their place if they are neighbours, and else comes first.
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    x = eg.moveaxis(x, axes, list(range(place, place + len(axes))))
    extents = x.shape[place : place + len(axes)]
    merged = eg.reshape(x, (*x.shape[:place], product(extents), *x.shape[place + len(axes) :]))
    return eg.take(merged, flat_picks(list(given.values()), extents), place)
