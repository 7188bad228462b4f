"""Axes as terms: how an index space is split and merged. An extent follows from its term, and is never stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from egfuse.ir.index import Index, ceil_divide, divide, minimum
from egfuse.ir.terms import coordinates, postorder


@dataclass(frozen=True)
class Root:
    """An axis of a tensor."""

    position: int
    extent: Index

    def __str__(self) -> str:
        return f"i{self.position}"


@dataclass(frozen=True, eq=False)
class Split:
    """`axis` in two. `factor` is the extent of the inner half if `fixes_inner`, and else of the outer half."""

    axis: Axis
    factor: int
    fixes_inner: bool

    @property
    def extents(self) -> tuple[Index, Index]:
        rest = ceil_divide(self.axis.extent, self.factor)
        return (rest, self.factor) if self.fixes_inner else (self.factor, rest)


@dataclass(frozen=True)
class Outer:
    split: Split

    @property
    def extent(self) -> Index:
        return self.split.extents[0]

    def __str__(self) -> str:
        return f"{self.split.axis}.outer"


@dataclass(frozen=True)
class Inner:
    split: Split

    @property
    def extent(self) -> Index:
        return self.split.extents[1]

    def __str__(self) -> str:
        return f"{self.split.axis}.inner"


@dataclass(frozen=True)
class Merge:
    outer: Axis
    inner: Axis

    @property
    def extent(self) -> Index:
        return self.outer.extent * self.inner.extent

    def __str__(self) -> str:
        return f"({self.outer} * {self.inner})"


Axis: TypeAlias = Root | Outer | Inner | Merge


def _derivation(whole: Sequence[Axis], parts: Sequence[Axis]) -> list[Axis]:
    """The axes that lead from `whole` to `parts`, each after those that it is made from."""

    def sources(axis: Axis) -> Sequence[Axis]:
        match axis:
            case Outer(split) | Inner(split) if axis not in whole:
                return [split.axis]
            case Merge(outer, inner) if axis not in whole:
                return [outer, inner]
        return []

    return [axis for axis in postorder(parts, sources) if axis not in whole]


def compose(whole: Sequence[Axis], parts: Sequence[Axis]) -> tuple[tuple[Index, ...], Index | None]:
    """The index along `whole`, from coordinates along `parts`; and a number that is negative in the padding, if any.

    Each split that does not divide pads its own axis, and that may not show in the axes above it.
    """
    index, slacks = dict(zip(parts, coordinates(len(parts)), strict=True)), []
    for axis in reversed(_derivation(whole, parts)):
        match axis:
            case Merge(outer, inner):
                index[outer], index[inner] = divide(index[axis], inner.extent)
            case Outer(split) | Inner(split) if (
                Outer(split) in index and Inner(split) in index and split.axis not in index
            ):
                count, length = split.extents
                index[split.axis] = index[Outer(split)] * length + index[Inner(split)]
                if count * length != split.axis.extent:
                    slacks.append(split.axis.extent - 1 - index[split.axis])
    return tuple(index[axis] for axis in whole), reduce(minimum, slacks) if slacks else None


def decompose(whole: Sequence[Axis], parts: Sequence[Axis]) -> tuple[Index, ...]:
    """The index along `parts`, from coordinates along `whole`."""
    index = dict(zip(whole, coordinates(len(whole)), strict=True))
    for axis in _derivation(whole, parts):
        match axis:
            case Merge(outer, inner):
                index[axis] = index[outer] * inner.extent + index[inner]
            case Outer(split):
                index[axis] = divide(index[split.axis], split.extents[1])[0]
            case Inner(split):
                index[axis] = divide(index[split.axis], split.extents[1])[1]
    return tuple(index[axis] for axis in parts)
