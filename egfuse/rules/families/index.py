"""Divisions and remainders in index expressions, under the bounds of the shape that they range over."""

from egfuse.graph.tensor import Tensor
from egfuse.rules.definition import Rewrite, rule
from egfuse.rules.language.attributes import Expression, Map, Shape
from egfuse.rules.language.maps import bounded, is_constant, simplified
from egfuse.rules.language.primitives import iota, view


@rule
def simplify_view(x: Tensor, m: Map) -> Rewrite:
    return view(x, m), view(x, simplified(m))


@rule
def simplify_iota(shape: Shape, value: Expression) -> Rewrite:
    return iota(shape, value), iota(shape, bounded(value, shape))


@rule
def constant_iota(shape: Shape, value: Expression) -> Rewrite:
    return iota(shape, value), value, is_constant(value)
