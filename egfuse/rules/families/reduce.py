"""Invariants leave reductions, and dependent reductions become one pass."""

import math

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.rules.definition import Rewrites, rule
from egfuse.rules.language.attributes import Axes, Map
from egfuse.rules.language.conditions import finite, must_be_exact, present
from egfuse.rules.language.maps import count, ignores, keeping, without_axes
from egfuse.rules.language.primitives import component, iota, reduce, view
from egfuse.rules.language.variables import Constant


@rule(numerics="default")
def online_softmax(x: Tensor, axes: Axes) -> Rewrites:
    """One pass finds both the maximum and the sum, which is rescaled whenever the maximum rises."""
    largest = eg.max(x, axis=axes)
    total = eg.sum(eg.exp(x - view(largest, keeping(x.shape, axes))), axis=axes)
    both, some = reduce("exp_sum", axes, x, 1), count(x.shape, axes) > 0
    # A row of -inf has the sum NaN, which the monoid must avoid while a finite element may yet come.
    yield total, eg.where(component(both, 0) == -math.inf, math.nan, component(both, 1)), some
    yield largest, component(both, 0), some, present(total)


@rule(numerics="default")
def one_pass_variance(x: Tensor, axes: Axes) -> Rewrites:
    """Merges the means and squared distances of chunks, with what the rounding of each mean has lost."""
    n, total = count(x.shape, axes), eg.sum(x, axis=axes)
    moments = reduce("moments", axes, 1, x, -0.0)
    for mean in total / n, total / eg.astype(iota(total.shape, n), x.dtype):  # a constant count, or a symbolic one
        centred = x - view(mean, keeping(x.shape, axes))
        for squared in eg.square(centred), centred * centred:
            squares = eg.sum(squared, axis=axes)
            yield squares, component(moments, 2), n > 0
            yield mean, component(moments, 1), n > 0, present(squares), ~must_be_exact(mean)


@rule(numerics="default")
def constant_leaves_sum(x: Tensor, c: Constant, axes: Axes) -> Rewrites:
    """Not one that shrinks the elements: that is how a sum is kept from overflowing."""
    total, plain = eg.sum(x, axis=axes), finite(c) & (c.value != 0)
    grows, shrinks = (c.value >= 1) | (c.value <= -1), (c.value <= 1) & (c.value >= -1)
    yield eg.sum(x * c, axis=axes), total * c, plain, grows
    yield eg.sum(c * x, axis=axes), total * c, plain, grows
    yield eg.sum(x / c, axis=axes), total / c, plain, shrinks


@rule(numerics="fast")
def factor_leaves_sum(x: Tensor, s: Tensor, m: Map, axes: Axes) -> Rewrites:
    """Only `fast`: an infinite factor makes NaN of a zero inside the sum, and not outside it."""
    total, factor = eg.sum(x, axis=axes), view(s, without_axes(m, axes))
    invariant = ignores(m, axes), count(x.shape, axes) > 0
    yield eg.sum(x * view(s, m), axis=axes), total * factor, *invariant
    yield eg.sum(view(s, m) * x, axis=axes), total * factor, *invariant
    yield eg.sum(x / view(s, m), axis=axes), total / factor, *invariant


@rule(numerics="default")
def reduction_of_invariant(x: Tensor, m: Map, axes: Axes) -> Rewrites:
    n, once = count(m.shape, axes), view(x, without_axes(m, axes))
    yield eg.sum(view(x, m), axis=axes), once * n, ignores(m, axes), n > 0
    yield eg.max(view(x, m), axis=axes), once, ignores(m, axes), n > 0
    yield eg.min(view(x, m), axis=axes), once, ignores(m, axes), n > 0
