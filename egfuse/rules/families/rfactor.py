"""A reduction is two reductions: of parts that the schedule chooses, or of some axes and then the others."""

from collections.abc import Sequence
from typing import Any

from egfuse.graph.tensor import Tensor
from egfuse.ir.index import Symbol
from egfuse.ir.terms import Reduce, Shape
from egfuse.rules.definition import Rewrites, rule
from egfuse.rules.language.attributes import NoMatch, computed
from egfuse.rules.language.maps import count
from egfuse.rules.language.patterns import HeadPattern, Node
from egfuse.rules.language.primitives import component, reduce
from egfuse.rules.language.variables import Reduction

PARTS = Symbol("parts", 1, None).expr


def _values(reduction: Any, state: Sequence[Tensor]) -> list[Any]:
    return [reduction] if len(state) == 1 else [component(reduction, position) for position in range(len(state))]


@computed
def _is_trivial(shape: Shape, axes: Sequence[int]) -> bool:
    return count(shape, axes) in (0, 1)


@computed
def _outer_and_inner(shape: Shape, axes: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The inner axes are the last unbroken run, or if that is all of them, the last axis."""
    gaps = [position for position in range(1, len(axes)) if axes[position] != axes[position - 1] + 1]
    cut = gaps[-1] if gaps else len(axes) - 1
    if _is_trivial(shape, axes[:cut]) or _is_trivial(shape, axes[cut:]):
        raise NoMatch
    return axes[:cut], axes[cut:]


@rule
def reduce_in_parts(fold: Reduction, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Rewrites:
    """Many teams can then share one reduction. How many parts there are is the schedule's choice."""
    for state in [a], [a, b], [a, b, c], [a, b, c, d]:
        partial = Node(HeadPattern(Reduce, fold.monoid, fold.axes, PARTS), *state)
        yield fold(*state), reduce(fold.monoid, (0,), *_values(partial, state)), ~_is_trivial(a.shape, fold.axes)


@rule
def reduce_inner_axes_first(fold: Reduction, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Rewrites:
    """The inner reduction can share its loops, or its result, with others over the same rows."""
    axes = _outer_and_inner(a.shape, fold.axes)
    for state in [a], [a, b], [a, b, c], [a, b, c, d]:
        inner = reduce(fold.monoid, axes[1], *state)
        yield fold(*state), reduce(fold.monoid, axes[0], *_values(inner, state))
