"""Divisions and remainders in index expressions, under the bounds of the shape that they range over."""

from egfuse.graph.tensor import Tensor
from egfuse.rules.definition import Rewrite, rule
from egfuse.rules.language.attributes import Expression, Extent, Map, Shape
from egfuse.rules.language.maps import bounded, is_constant, simplified
from egfuse.rules.language.primitives import gather, iota, select, view


@rule
def simplify_view(x: Tensor, m: Map) -> Rewrite:
    return view(x, m), view(x, simplified(m))


@rule
def simplify_gather(x: Tensor, picks: Tensor, m: Map, n: Extent) -> Rewrite:
    return gather(x, picks, m, n), gather(x, picks, simplified(m, n), n)


@rule
def simplify_select(test: Expression, a: Tensor, then: Map, b: Tensor, otherwise: Map) -> Rewrite:
    simpler = select(bounded(test, then.shape), a, simplified(then), b, simplified(otherwise))
    return select(test, a, then, b, otherwise), simpler


@rule
def simplify_iota(shape: Shape, value: Expression) -> Rewrite:
    return iota(shape, value), iota(shape, bounded(value, shape))


@rule
def constant_iota(shape: Shape, value: Expression) -> Rewrite:
    return iota(shape, value), value, is_constant(value)
