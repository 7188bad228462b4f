"""Ops that sort, that pick an element by its rank, or that search an order. Every sort is stable."""

from typing import Any

import egfuse as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir.index import Index
from egfuse.ir.terms import Gather, IndexMap, Term, coordinates
from egfuse.support.errors import Error
from egfuse.torch.ops.random import seed_of
from egfuse.torch.ops.table import Result, axis_of, common_dtype, convert, row, with_an_axis, without_wrapping


@row("sort.default")
def _sort(out: Result, x: Tensor, dim: int = -1, descending: bool = False) -> list[Tensor]:
    both = (each(with_an_axis(x), axis_of(dim, x), descending=descending) for each in (eg.sort, eg.argsort))
    return [eg.reshape(result, out.shape) for result in both]


row("sort.stable")(lambda out, x, stable=None, dim=-1, descending=False: _sort(out, x, dim, descending))


@row("topk")
def _top_k(out: Result, x: Tensor, k: Index, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    count = k if x.ndim else 1
    both = (each(with_an_axis(x), count, axis_of(dim, x), largest=largest) for each in (eg.top_k, eg.argtop_k))
    return [eg.reshape(result, out.shape) for result in both]


def _rows(x: Tensor, dim: int) -> Tensor:
    rows: Tensor = eg.moveaxis(with_an_axis(x), axis_of(dim, x), -1)
    if rows.shape[-1] == 0:
        raise Error("its rows are empty")
    return rows


def _take(x: Tensor, places: Tensor) -> Tensor:
    """Along the last axis, at places that are known to be in range."""
    *index, _, pick = coordinates(x.ndim + 1)
    head = Gather(IndexMap(places.shape, (*index, pick)), x.shape[-1])
    return Tensor(Term(head, x.term, places.term), x.fusion, conditions=x.conditions)


@row("kthvalue")
def _kth(out: Result, x: Tensor, k: Index, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    both = (each(_rows(x, dim), k, largest=False) for each in (eg.top_k, eg.argtop_k))
    return [eg.reshape(result[..., -1], out.shape) for result in both]


def _median(out: Result, x: Tensor, dim: int, skips_nans: bool) -> list[Tensor]:
    """The lower of the middle two. NaNs are sorted last, and the first of them is taken unless they are skipped."""
    rows = _rows(x, dim)
    length, both = rows.shape[-1], (eg.sort(rows), eg.argsort(rows))
    numbers = eg.sum(rows == rows, -1, keepdims=True)
    if skips_nans:
        rank = (eg.where(numbers == 0, length, numbers) - 1) // 2
    else:
        rank = eg.where(numbers < length, numbers, (length - 1) // 2)
    return [eg.reshape(_take(result, rank), out.shape) for result in both]


row("median.dim")(lambda out, x, dim, keepdim=False: _median(out, x, dim, skips_nans=False))
row("nanmedian.dim")(lambda out, x, dim, keepdim=False: _median(out, x, dim, skips_nans=True))
row("median.default")(lambda out, x: _median(out, eg.reshape(x, (x.size,)), 0, skips_nans=False)[0])
row("nanmedian.default")(lambda out, x: _median(out, eg.reshape(x, (x.size,)), 0, skips_nans=True)[0])


@row("searchsorted")
def _searchsorted(
    out: Result,
    edges: Tensor,
    x: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if sorter is not None:
        edges = eg.take_along_axis(edges, without_wrapping(sorter, edges.shape[-1]))
    dtype = common_dtype(edges, x)
    side = "right" if right or side == "right" else "left"
    return convert(eg.searchsorted(convert(edges, dtype), convert(x, dtype), side=side), out.dtype)


row("bucketize")(lambda out, x, edges, **options: _searchsorted(out, edges, x, **options))


@row("multinomial")
def _multinomial(out: Result, x: Tensor, count: Index, replacement: bool = False, **options: Any) -> Tensor:
    drawn: Tensor = eg.multinomial(x, count, seed_of(options.get("seed")), replacement=replacement)
    return drawn
