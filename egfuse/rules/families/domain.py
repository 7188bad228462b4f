"""Work is the same on either side of a view that only rearranges its elements, so both sides can share it."""

from collections.abc import Callable, Iterator
from typing import Any

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.rules.definition import Rewrite, Rewrites, rule
from egfuse.rules.language.attributes import Axes, Expression, Map, Shape
from egfuse.rules.language.conditions import used_once
from egfuse.rules.language.domains import between_results, is_rearrangement, joint_axes, positions, source_axes
from egfuse.rules.language.maps import bounded, is_broadcast, is_reshape, is_smaller, is_squeeze, pulled_back, reshaping
from egfuse.rules.language.primitives import component, iota, reduce, view
from egfuse.rules.language.variables import Binary, Constant, Reduction, Unary


@rule
def reshapes_merge(x: Tensor, inner: Map, outer: Map) -> Rewrite:
    """Whatever shape lay between, the result is the same term. Two that cancel leave an identity view."""
    both_reshape = is_reshape(inner, x.shape), is_reshape(outer, inner.shape)
    return view(view(x, inner), outer), view(x, reshaping(x.shape, outer.shape)), *both_reshape


def _either_side(unary: Any, binary: Any, x: Any, y: Any, z: Any, c: Any, m: Any) -> Iterator[tuple[Any, ...]]:
    """Work on `x`, the same work on its view, and the conditions under which the view moves."""
    moves = ~is_broadcast(m, x.shape), ~is_squeeze(m, x.shape), is_rearrangement(m, x.shape)  # `peel` moves unit axes
    arguments = {unary: [[x]], binary: [[x, y], [x, c], [c, x]], eg.where: [[x, y, z], [x, y, c], [x, c, z]]}
    for op, lists in arguments.items():
        for operands in lists:
            alike = [each.shape == x.shape for each in operands if each is y or each is z]
            yield op(*operands), op(*(c if each is c else view(each, m) for each in operands)), [*alike, *moves]


@rule
def raise_rearrangement(unary: Unary, binary: Binary, x: Tensor, y: Tensor, z: Tensor, c: Constant, m: Map) -> Rewrites:
    """It may meet its inverse there. It stops at a shared value, which would have a form for each of its users."""
    for before, after, conditions in _either_side(unary, binary, x, y, z, c, m):
        yield view(before, m), after, used_once(before), *conditions


@rule
def sink_rearrangement(unary: Unary, binary: Binary, x: Tensor, y: Tensor, z: Tensor, c: Constant, m: Map) -> Rewrites:
    """It may meet its inverse there, or a reduction. It stops where another operand is not rearranged alike."""
    for before, after, conditions in _either_side(unary, binary, x, y, z, c, m):
        yield after, view(before, m), *conditions


@rule
def reduction_of_rearrangement(fold: Reduction, x: Tensor, m: Map, shape: Shape, counted: Expression) -> Rewrites:
    """The order of the elements matters only to the position of an extreme, so there the view must keep it."""
    axes, whole = source_axes(m, x.shape, fold.axes), ~is_smaller(m.shape, x.shape)
    outer, own = between_results(m, fold.axes, axes), positions(x.shape, axes)
    yield fold(view(x, m)), view(reduce(fold.monoid, axes, x), outer), whole
    left, right = fold(view(x, m), iota(shape, counted)), reduce(fold.monoid, axes, x, iota(x.shape, own))
    yield component(left, 1), view(component(right, 1), outer), whole, pulled_back(own, m) == bounded(counted, shape)


@rule(numerics="default")
def nested_reductions_join(fold: Reduction, x: Tensor, axes: Axes) -> Rewrite:
    """Not under `strict`: its author may have grouped a sum so that it rounds less, or does not overflow."""
    return reduce(fold.monoid, axes, fold(x)), reduce(fold.monoid, joint_axes(x.ndim, fold.axes, axes), x)


@rule
def slice_meets_reduction(fold: Reduction, unary: Unary, binary: Binary, x: Tensor, c: Constant, m: Map) -> Rewrites:
    """It passes the division that ends a mean, and the cast that ends a 16-bit reduction."""
    whole = fold(x)
    finishes: list[Callable[[Any], Any]] = [unary, lambda r: binary(r, c), lambda r: unary(binary(r, c))]
    for finish in finishes:
        work = finish(whole)
        yield view(work, m), finish(view(whole, m)), is_smaller(m.shape, whole.shape), used_once(work), used_once(whole)
