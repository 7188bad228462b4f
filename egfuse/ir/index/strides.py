"""Conversion between an index along several axes and a position in memory."""

from collections.abc import Iterable

from egfuse.ir.index.expressions import Index, divide, product, total
from egfuse.ir.index.substitution import recombine


def row_major(shape: tuple[Index, ...]) -> tuple[Index, ...]:
    """The strides of a dense tensor whose last axis is the fastest."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(index: Iterable[Index], strides: Iterable[Index]) -> Index:
    return recombine(total(i * stride for i, stride in zip(index, strides, strict=True)))


def unflatten(position: Index, shape: tuple[Index, ...]) -> tuple[Index, ...]:
    """The row-major index of `position`, which is taken to lie inside `shape`."""
    digits = []
    for axis in reversed(range(len(shape))):
        outermost = all(extent == 1 for extent in shape[:axis]) and shape[axis] != 1
        position, digit = (0, position) if outermost else divide(position, shape[axis])
        digits.append(digit)
    return tuple(reversed(digits))
