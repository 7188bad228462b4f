"""The strides that the plain function's arrays would have. They decide whether a reshape is a view or a copy.

>>> reshape_strides((4, 3), (3, 1), (12,)), reshape_strides((3, 4), (1, 3), (12,))
((1,), None)
"""

from collections.abc import Sequence
from itertools import pairwise

from egfuse.graph.functions.views import matching_runs
from egfuse.ir.index import Index, row_major, typical
from egfuse.ir.terms import Shape

Strides = tuple[Index, ...]


def reshape_strides(old: Shape, strides: Strides, new: Shape) -> Strides | None:
    """Those of the view, or None if the axes that are merged do not follow each other in memory."""
    result: list[Index] = [0] * len(new)
    for merged, split in matching_runs(old, new):
        if any(strides[a] != strides[b] * old[b] for a, b in pairwise(merged)):
            return None
        for axis, stride in zip(split, row_major(tuple(new[axis] for axis in split)), strict=True):
            result[axis] = stride * strides[merged[-1]]
    return tuple(result)


def merges_axes(old: Shape, new: Shape) -> bool:
    return any(len(merged) > 1 for merged, _ in matching_runs(old, new))


def memory_order(shape: Shape, strides: Strides) -> list[int]:
    """The axes along which the address changes, slowest first."""
    moving = [axis for axis, extent in enumerate(shape) if extent != 1 and strides[axis] != 0]
    return sorted(moving, key=lambda axis: -abs(typical(strides[axis])))


def result_strides(
    shape: Shape, operands: Sequence[tuple[Shape, Strides | None]], is_elementwise: bool
) -> Strides | None:
    """Those of a new array. None where libraries differ, or promise nothing."""
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    if len(axes) < 2:
        return row_major(shape)
    orders = set()
    for extents, strides in operands:
        if strides is None:
            return None
        if len(order := memory_order(extents, strides)) > 1:
            orders.add(tuple(axis + len(shape) - len(extents) for axis in order))
    if all(list(order) == sorted(order) for order in orders):
        return row_major(shape)
    if not is_elementwise or len(orders) > 1 or len(common := orders.pop()) < len(axes):
        return None
    by_axis = dict(zip(common, row_major(tuple(shape[axis] for axis in common)), strict=True))
    return tuple(by_axis.get(axis, 0) for axis in range(len(shape)))
