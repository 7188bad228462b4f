"""The algebra of a product's labels, for rules. `side` is 0 for the left operand, and 1 for the right.

A transpose of the right operand of `a @ b` is the same as other labels on what it transposes:

>>> transpose = IndexMap((8, 3), coordinates(2)[::-1])
>>> through_view(Contract((0, 2), (2, 1), 2), 1, transpose)[0]
Contract(left=(0, 2), right=(1, 2), rank=2, parts=None)
"""

from collections.abc import Hashable, Sequence

from egfuse.ir import index
from egfuse.ir.index import Coordinate
from egfuse.ir.terms import Contract, IndexMap, Shape, coordinates
from egfuse.rules.language.attributes import NoMatch, computed
from egfuse.rules.language.maps import axes_in, simplified


def labelled(left: Sequence[Hashable], right: Sequence[Hashable], result: Sequence[Hashable]) -> Contract:
    """The head of the einsum with these labels, of any kind."""
    number = list(dict.fromkeys((*result, *left))).index
    return Contract(tuple(map(number, left)), tuple(map(number, right)), len(result))


def _labels(head: Contract, side: int) -> tuple[int, ...]:
    return head.right if side else head.left


def _axes_read(mapping: IndexMap) -> list[int]:
    """The axes of a view that it does not broadcast along, in the order of its source."""
    return list(dict.fromkeys(axis for i in simplified(mapping).index for axis in axes_in(i)))


def _over(mapping: IndexMap, axes: Sequence[int]) -> IndexMap:
    """The view with only these of its axes, in this order."""
    point = [Coordinate(axes.index(axis)).expr if axis in axes else 0 for axis in range(len(mapping.shape))]
    return IndexMap(tuple(mapping.shape[axis] for axis in axes), mapping(point))


@computed
def summed_axes(head: Contract, side: int) -> tuple[int, ...]:
    return tuple(axis for axis, label in enumerate(_labels(head, side)) if label >= head.rank)


@computed
def work(head: Contract, left: Shape, right: Shape) -> int:
    """The multiplications, at typical sizes."""
    return index.typical(index.product(head.extents(left, right)))


@computed
def through_view(head: Contract, side: int, mapping: IndexMap) -> tuple[Contract, IndexMap]:
    """Labels that do the permuting and the broadcasting of an operand's view, and what is left of that view."""
    own, other = _labels(head, side), _labels(head, 1 - side)
    needed = [axis for axis, label in enumerate(own) if label >= head.rank or label not in other]
    axes = list(dict.fromkeys([*_axes_read(mapping), *needed]))
    if (new := tuple(own[axis] for axis in axes)) == own:
        raise NoMatch
    left, right = (other, new) if side else (new, other)
    return labelled(left, right, range(head.rank)), _over(mapping, axes)


@computed
def of_sum(left: IndexMap, right: IndexMap, axes: Sequence[int]) -> tuple[Contract, IndexMap, IndexMap]:
    """The sum over `axes` of the product of two views, as a head and the views of its operands.

    Each view must be broadcast along an axis of the other, and neither along `axes`.
    """
    a, b = _axes_read(left), _axes_read(right)
    rows, columns = set(a) - set(b), set(b) - set(a)
    if not rows or not columns or min(rows) > min(columns) or not (rows | columns).isdisjoint(axes):
        raise NoMatch
    unread = [axis for axis in range(len(left.shape)) if axis not in a and axis not in b]
    a, b = a + unread, b + [axis for axis in unread if axis in axes]
    return labelled(a, b, sorted(set(a + b) - set(axes))), _over(left, a), _over(right, b)


@computed
def onto_result(head: Contract, side: int, mapping: IndexMap, shape: Shape) -> IndexMap:
    """A view in the shape of an operand, which ignores the summed axes, in the `shape` of the result."""
    point = [Coordinate(label).expr if label < head.rank else 0 for label in _labels(head, side)]
    return IndexMap(shape, mapping(point))


@computed
def regrouped(outer: Contract, side: int, inner: Contract, taken: int) -> tuple[Contract, Contract]:
    """For a product `inner` at `side` of `outer`: heads that first multiply its operand `taken` by the third tensor.

    The second head multiplies the other operand of `inner` by the result of the first.
    """
    names: list[Hashable] = [*_labels(outer, side), *(("inner", n) for n in range(len(inner.left)))]
    near, far = ([names[label] for label in _labels(inner, each)] for each in (taken, 1 - taken))
    third, result = _labels(outer, 1 - side), range(outer.rank)
    kept = [label for label in dict.fromkeys([*near, *third]) if label in far or label in result]
    if len(kept) == len({*near, *third}):
        raise NoMatch
    return labelled(near, third, kept), labelled(far, kept, result)


@computed
def corner(shape: Shape) -> IndexMap:
    """The slice of this shape that begins at the first element."""
    return IndexMap(shape, coordinates(len(shape)))
