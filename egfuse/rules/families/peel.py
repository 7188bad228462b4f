"""Unit axes move to the loads and stores, and broadcasts sink below the work."""

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.rules.definition import Rewrite, Rewrites, rule
from egfuse.rules.language.attributes import ElementType, Expression, Map, Shape
from egfuse.rules.language.conditions import used_once
from egfuse.rules.language.maps import compose, is_broadcast, is_identity, is_squeeze, is_uniform
from egfuse.rules.language.primitives import iota, view
from egfuse.rules.language.variables import Argument, Binary, Constant, Unary


@rule
def identity_view(x: Tensor, m: Map) -> Rewrite:
    return view(x, m), x, is_identity(m, x.shape)


@rule
def view_of_argument(x: Argument, inner: Map, outer: Map) -> Rewrite:
    """One view of an argument is a load with other strides, and as an output it needs no kernel."""
    return view(view(x, inner), outer), view(x, compose(inner, outer))


@rule
def sink_broadcast(unary: Unary, binary: Binary, x: Tensor, y: Tensor, c: Constant, m: Map) -> Rewrites:
    """Work on a broadcast is done once for each element of its source."""
    spreads = is_broadcast(m, x.shape)
    yield unary(view(x, m)), view(unary(x), m), spreads
    yield binary(view(x, m), c), view(binary(x, c), m), spreads
    yield binary(c, view(x, m)), view(binary(c, x), m), spreads
    yield binary(view(x, m), view(y, m)), view(binary(x, y), m), spreads, x.shape == y.shape


@rule
def sink_broadcast_past_extent(op: Binary, x: Tensor, m: Map, shape: Shape, n: Expression, to: ElementType) -> Rewrite:
    """The same, where the constant is a symbolic extent, as in a mean."""
    before, after = eg.astype(iota(shape, n), to), eg.astype(iota(x.shape, n), to)
    return op(view(x, m), before), view(op(x, after), m), is_broadcast(m, x.shape), is_uniform(n)


@rule
def raise_squeeze(unary: Unary, binary: Binary, x: Tensor, y: Tensor, m: Map) -> Rewrites:
    """It stops at a shared value, which would otherwise have a form for each of its users."""
    for op, operands in (unary, [x]), (binary, [x, y]):
        work = op(*operands)
        yield view(work, m), op(*(view(each, m) for each in operands)), is_squeeze(m, x.shape), used_once(work)
