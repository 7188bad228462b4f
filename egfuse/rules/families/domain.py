"""Splits and merges of axes cancel and reassociate, so that both sides of a reshape can share their loops."""

from egfuse.graph.tensor import Tensor
from egfuse.rules.definition import Rewrite, rule
from egfuse.rules.language.attributes import Map
from egfuse.rules.language.maps import is_reshape, reshaping
from egfuse.rules.language.primitives import view


@rule
def reshapes_cancel(x: Tensor, inner: Map, outer: Map) -> Rewrite:
    both_reshape = is_reshape(inner, x.shape), is_reshape(outer, inner.shape)
    return view(view(x, inner), outer), x, outer.shape == x.shape, *both_reshape


@rule
def reshapes_merge(x: Tensor, inner: Map, outer: Map) -> Rewrite:
    """Whatever shape lay between, the result is the same term."""
    both_reshape = is_reshape(inner, x.shape), is_reshape(outer, inner.shape)
    return view(view(x, inner), outer), view(x, reshaping(x.shape, outer.shape)), *both_reshape
