"""Products are recognised, take views into their labels, and move their roundings and scales.

Those that change a rounding do so under the two licences for products that docs/numerics.md states.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir import products
from egfuse.ir.builders import replaced
from egfuse.ir.dtypes import bfloat16, float32, int64
from egfuse.ir.index import Coordinate, Index, typical
from egfuse.ir.terms import Contract, IndexMap, Shape, coordinates
from egfuse.rules.definition import Rewrite, Rewrites, once, respelling, rule
from egfuse.rules.language import labels
from egfuse.rules.language.attributes import Axes, ElementType, Extent, Map, NoMatch, computed
from egfuse.rules.language.conditions import (
    Among,
    before_discontinuity,
    may_cross_rounding,
    may_stay_unrounded,
    used_once,
)
from egfuse.rules.language.maps import (
    compose,
    ignores,
    ignores_pick,
    is_identity,
    is_reshape,
    reshaping,
    size,
)
from egfuse.rules.language.primitives import contract, gather, iota, reduce, view
from egfuse.rules.language.variables import Constant, Product

_ALIGNED = 8  # elements: the rows of a tensor core's operands should start on a boundary of 16 bytes
_LINE = 64  # elements in a cache line, to which long rows are padded
_REUSE = 32  # products for each element of the operands, below which copying them cannot pay


def _apply(head: Any, side: int, operand: Any, other: Any) -> Any:
    """The product by `head` that has `operand` at `side`."""
    return contract(head.left, head.right, head.rank, *((other, operand) if side else (operand, other)))


def _written(dot: Product, side: int, operand: Any, other: Any) -> Any:
    return dot(other, operand) if side else dot(operand, other)


@respelling
def view_enters_labels(dot: Product, x: Tensor, m: Map, y: Tensor) -> Rewrites:
    """Labels can permute an operand, and broadcast it along a batch, so the product reads the tensor itself."""
    for side in 0, 1:
        found, some = labels.through_view(dot, side, m), size(m.shape) > 0
        left, head, rest = _written(dot, side, view(x, m), y), found[0], found[1]
        yield left, _apply(head, side, x, y), some, is_identity(rest, x.shape)
        yield left, _apply(head, side, view(x, rest), y), some, ~is_identity(rest, x.shape), _is_lower(rest, m)


@computed
def _is_lower(rest: IndexMap, whole: IndexMap) -> bool:
    return len(rest.shape) < len(whole.shape)


@rule(numerics="default")
def product_in_sum(x: Tensor, m: Map, y: Tensor, n: Map, axes: Axes) -> Rewrites:
    """Only where each operand is read again for every row of the other. Anything less is bound by memory."""
    found, terms = labels.of_sum(m, n, axes), view(x, m) * view(y, n)
    product, some = _apply(found[0], 0, view(x, found[1]), view(y, found[2])), size(m.shape) > 0
    yield reduce("sum", axes, terms), product, some
    total = reduce("sum", axes, eg.astype(terms, float32))
    yield total, product, some, x.dtype.itemsize == 2, used_once(terms), ~before_discontinuity(total)


@rule
def narrow_operands(dot: Product, a: Tensor, b: Tensor) -> Rewrite:
    """A product widens its operands itself, and on 16 bits it can use the tensor cores."""
    return dot(eg.astype(a, float32), eg.astype(b, float32)), dot(a, b), a.dtype.is_narrow, a.dtype == b.dtype


@rule(numerics="default")
def widened_product(dot: Product, a: Tensor, b: Tensor, to: ElementType) -> Rewrite:
    """A result that is wanted in float32, as a weight's gradient is under autocast, is written so at once."""
    rounded = eg.astype(dot(a, b), to)
    return eg.astype(rounded, float32), dot(a, b), to == a.dtype, to.is_narrow, may_stay_unrounded(rounded)


@rule(numerics="default")
def sum_of_products(x: Tensor, y: Tensor, c: Constant, to: ElementType) -> Rewrites:
    """With no rounding between them, the products can share one accumulator."""
    first, second = eg.astype(x, to), eg.astype(y, to)
    allowed = x.dtype == float32, y.dtype == float32, to.is_narrow, *map(may_stay_unrounded, (first, second))
    yield first + second, eg.astype(x + y, to), *allowed
    yield first - second, eg.astype(x - y, to), *allowed
    yield first + second * c, eg.astype(x + y * c.value, to), *allowed


@computed
def _is_moderate(factor: float) -> bool:
    return 2.0**-16 <= abs(factor) <= 2.0**16


@rule(numerics="default")
def scaled_sum_of_products(x: Tensor, dot: Product, u: Tensor, b: Tensor, c: Constant) -> Rewrite:
    """The factor joins an operand before that is rounded, as in a low-rank update, and leaves a plain sum."""
    first, second = eg.astype(x, bfloat16), eg.astype(dot(eg.astype(u, bfloat16), b), bfloat16)
    scaled, wide = dot(eg.astype(u * c.value, bfloat16), b), (x.dtype == float32, u.dtype == float32)
    allowed = may_stay_unrounded(first), may_stay_unrounded(second), _is_moderate(c.value)
    return first + second * c, eg.astype(x + scaled, bfloat16), *wide, *allowed


def _scaled_operands(x: Any, s: Any, m: Any, gain: Any, to: Any) -> Iterator[tuple[Any, ...]]:
    """An operand, the same without its scale, that scale in float32, and the conditions.

    Without its scale, the operand can neither overflow nor underflow: it is a bfloat16, or was a 16-bit tensor already.
    """

    def rounded(wide: Any) -> Any:
        return eg.astype(wide, bfloat16)

    scale, is_wide = view(s, m), x.dtype == float32
    yield x * scale, x, eg.astype(s, float32), x.dtype.is_float, x.dtype.itemsize == 2
    yield eg.astype(eg.astype(x, float32) * scale, to), x, s, to == x.dtype, to.is_float, to.itemsize == 2
    yield rounded(x * scale), rounded(x), s, is_wide
    yield rounded(x * scale) * gain, rounded(x) * gain, s, is_wide
    yield rounded(x * scale * gain), rounded(x * gain), s, is_wide


@once
@rule(numerics="default")
def scale_leaves_product(
    dot: Product, x: Tensor, s: Tensor, m: Map, gain: Tensor, to: ElementType, outer: Map, y: Tensor
) -> Rewrites:
    """A norm's scale moves to the epilogue, so the product need not wait for the norm's sum.

    An infinite scale would make NaN of a zero inside the sum, and not outside it.
    """
    private = [partial(products.with_private_operand, side) for side in (0, 1)]
    for scaled, plain, factor, *conditions in _scaled_operands(x, s, m, gain, to):
        reshaped = 0, view(scaled, outer), view(plain, outer), compose(m, outer)
        for side, before, after, spread in (0, scaled, plain, m), (1, scaled, plain, m), reshaped:
            left, summed = _written(dot, side, before, y), labels.summed_axes(dot, side)
            right = _written(dot, side, after, y) * view(factor, labels.onto_result(dot, side, spread, left.shape))
            allowed = (
                may_cross_rounding(s),
                ~before_discontinuity(left),
                Among("has_private_operand", left, private[side]),
            )
            yield left, right, *conditions, *allowed, ignores(spread, summed), size(spread.shape) > 0


@computed
def _picked_axis(mapping: IndexMap, source: Shape, extent: Index) -> tuple[int, IndexMap]:
    """For a gather of one element from each row: the axis of the rows, and its picks' view in the source's shape."""
    if (pick := Coordinate(len(mapping.shape)).expr) not in mapping.index:
        raise NoMatch
    axis = mapping.index.index(pick)
    others, rows = IndexMap(mapping.shape, replaced(mapping.index, axis)), replaced(source, axis)
    if source[axis] != extent or not ignores_pick(others) or not is_reshape(others, rows):
        raise NoMatch
    return axis, IndexMap(source, reshaping(mapping.shape, rows)(replaced(coordinates(len(source)), axis)))


@computed
def _coordinate(axis: int) -> Index:
    return Coordinate(axis).expr


@rule(numerics="default")
def gather_as_masked_sum(x: Tensor, picks: Tensor, m: Map, n: Extent) -> Rewrites:
    """A label's logit then comes from the tile that the loss reads, and the logits need not be stored."""
    found = _picked_axis(m, x.shape, n)
    axis, wide = found[0], eg.astype(picks, int64)
    pick = eg.minimum(eg.maximum(eg.where(wide < 0, wide + n, wide), 0), n - 1)
    hit = iota(x.shape, _coordinate(axis)) == view(pick, found[1])
    conditions = Among("is_summable_epilogue", x, products.summable_epilogues), x.dtype.is_float, n > 0
    for element, is_narrow in (x, ~x.dtype.is_narrow), (eg.astype(x, float32), x.dtype.is_narrow):
        total = reduce("sum", (axis,), eg.where(hit, element, -0.0))
        picked = view(total if element is x else eg.astype(total, x.dtype), reshaping(total.shape, m.shape))
        yield gather(x, picks, m, n), picked, *conditions, is_narrow


@rule(numerics="fast")
def products_associate(outer: Product, inner: Product, a: Tensor, b: Tensor, c: Tensor, to: ElementType) -> Rewrites:
    """Only towards less work, so a chain does not take on all its groupings."""
    for side, taken, is_rounded in itertools.product((0, 1), (0, 1), (False, True)):
        heads, (near, far) = labels.regrouped(outer, side, inner, taken), (b, a) if taken else (a, b)
        old, new = inner(a, b), _apply(heads[0], 0, near, c)
        before = labels.work(inner, a.shape, b.shape) + labels.work(outer, *(old.shape, c.shape)[:: -1 if side else 1])
        after = labels.work(heads[0], near.shape, c.shape) + labels.work(heads[1], far.shape, new.shape)
        is_alike = (to == a.dtype) & to.is_narrow if is_rounded else ~a.dtype.is_narrow
        if is_rounded:
            old, new = eg.astype(old, to), eg.astype(new, to)
        yield _written(outer, side, old, c), _apply(heads[1], 0, far, new), is_alike, after < before


@computed
def _padding(head: Contract, left: Shape, right: Shape) -> tuple[tuple[tuple[int, int], ...], ...]:
    """For each operand, the zeros before and after each axis that align the rows of both, and of the result."""
    extents, more = head.extents(left, right), {}
    for label in (head.left[-1], head.right[-1], head.rank - 1) if head.rank else ():
        if isinstance(extent := extents[label], int) and extent > _REUSE and extent % _ALIGNED:
            more[label] = -extent % (_LINE if extent > _LINE * _LINE else _ALIGNED)
    if not more:
        raise NoMatch
    return tuple(tuple((0, more.get(label, 0)) for label in own) for own in (head.left, head.right))


@rule
def pad_product(dot: Product, a: Tensor, b: Tensor, to: ElementType) -> Rewrite:
    """Rows that start off a boundary take kernels that are several times slower. The copies may join other kernels."""
    whole, zeros = eg.astype(dot(a, b), to), _padding(dot, a.shape, b.shape)
    padded = eg.astype(dot(eg.pad(a, zeros[0]), eg.pad(b, zeros[1])), to)
    pays = labels.work(dot, a.shape, b.shape) >= _REUSE * _most_elements(a.shape, b.shape)
    return whole, view(padded, labels.corner(whole.shape)), a.dtype.itemsize == 2, to == a.dtype, to.is_float, pays


@computed
def _most_elements(*shapes: Shape) -> int:
    return max(typical(size(shape)) for shape in shapes)
