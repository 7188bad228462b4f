"""Permutations, slices, flips, broadcasts, pads and concatenations compose and cancel."""

from egfuse.graph.tensor import Tensor
from egfuse.rules.definition import Rewrite, Rewrites, rule
from egfuse.rules.language.attributes import Expression, Map, Shape
from egfuse.rules.language.maps import always, compose, is_affine, is_identity, pulled_back
from egfuse.rules.language.primitives import iota, select, view
from egfuse.rules.language.variables import Constant


@rule
def views_cancel(x: Tensor, inner: Map, outer: Map) -> Rewrite:
    return view(view(x, inner), outer), x, is_identity(compose(inner, outer), x.shape)


@rule
def views_compose(x: Tensor, inner: Map, outer: Map) -> Rewrite:
    """Only into an affine map: with divisions in them, equal maps have no end of different spellings."""
    both = compose(inner, outer)
    return view(view(x, inner), outer), view(x, both), is_affine(both), ~is_identity(both, x.shape)


@rule
def view_of_constant(c: Constant, m: Map) -> Rewrite:
    return view(c, m), c


@rule
def view_of_iota(shape: Shape, value: Expression, m: Map) -> Rewrite:
    return view(iota(shape, value), m), iota(m.shape, pulled_back(value, m))


@rule
def view_of_select(test: Expression, a: Tensor, then: Map, b: Tensor, otherwise: Map, m: Map) -> Rewrite:
    moved = select(pulled_back(test, m), a, compose(then, m), b, compose(otherwise, m))
    return view(select(test, a, then, b, otherwise), m), moved


@rule
def select_of_view(test: Expression, a: Tensor, then: Map, b: Tensor, otherwise: Map, m: Map) -> Rewrites:
    first, second = compose(m, then), compose(m, otherwise)
    yield select(test, view(a, m), then, b, otherwise), select(test, a, first, b, otherwise), is_affine(first)
    yield select(test, a, then, view(b, m), otherwise), select(test, a, then, b, second), is_affine(second)


@rule
def select_decided(test: Expression, a: Tensor, then: Map, b: Tensor, otherwise: Map) -> Rewrites:
    """So a slice of a concatenation or a pad, if it lies in one piece, reads only that piece."""
    yield select(test, a, then, b, otherwise), view(a, then), always(test, then.shape)
    yield select(test, a, then, b, otherwise), view(b, otherwise), always(-1 - test, then.shape)
