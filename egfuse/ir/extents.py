"""Extents as users write them, and the conditions on them that only a call can settle."""

import keyword
import math
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from egfuse.ir.index import Expr, Index, Symbol, is_nonnegative, polynomial, variables
from egfuse.ir.limits import MAX_DEPTH, MAX_INTEGER, MAX_LENGTH, MAX_RANK
from egfuse.support.errors import Error

Condition = tuple[Index, ...]  # holds if any of them is >= 0


@dataclass(frozen=True)
class Constraint:
    """A call raises `message` unless `slack >= 0`."""

    slack: Index
    message: str


class Requirements(ABC):
    """Takes conditions on extents. Each is settled now if it can be, and else at every call."""

    @abstractmethod
    def defer(self, constraint: Constraint) -> None: ...

    def require(self, slack: Index, otherwise: str) -> None:
        """Requires `slack >= 0`. `otherwise` is the error message."""
        if is_negative(slack):
            raise Error(otherwise)
        if not is_nonnegative(slack):
            self.defer(Constraint(slack, otherwise))

    def require_equal(self, a: Index, b: Index, otherwise: str) -> None:
        self.require(a - b, otherwise)
        self.require(b - a, otherwise)


def symbol(name: str) -> Expr:
    """The extent called `name`. Names like `i0` belong to coordinates, and those like `_x` to the compiler."""
    if not re.fullmatch(r"(?!i\d+$)[A-Za-z]\w{0,63}", name, re.ASCII) or keyword.iskeyword(name):
        raise Error(
            f"{name[:80]!r} cannot name an extent: use an ASCII identifier of at most 64 characters that starts with "
            "a letter, but not a keyword or i0, i1, ..."
        )
    return Symbol(name).expr


def as_int(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "shape", ()) != ():
        raise Error(f"{what} must be an integer, not {value!r}")
    return operator.index(value)


def as_index(value: Any, what: str) -> Index:
    """An integer, the name of an extent, or an expression over extents."""
    if isinstance(value, Expr):
        return polynomial(value.terms)
    return symbol(value) if isinstance(value, str) else as_int(value, what)


def as_indices(values: Any, what: str) -> tuple[Index, ...]:
    """A sequence of what `as_index` takes, or one alone."""
    listed = values if isinstance(values, Sequence) and not isinstance(values, str) else (values,)
    if len(listed) > MAX_RANK:
        raise Error(f"a tensor has at most {MAX_RANK} axes, not {len(listed)}")
    indices = tuple(as_index(value, what) for value in listed)
    if any(isinstance(index, int) and abs(index) > MAX_INTEGER for index in indices):
        raise Error(f"{what} must be at most 2**62, in {indices}")
    return indices


def require_plain(index: Index) -> None:
    """Raises if `index` is too long or too deep. Work on it recurses, and a chain of views can double its length."""
    if isinstance(index, Expr) and (index.length > MAX_LENGTH or index.depth > MAX_DEPTH):
        raise Error(
            f"an expression has grown too intricate: it has at most {MAX_LENGTH:,} names, numbers and operators, "
            f"and nests //, % and min at most {MAX_DEPTH} deep. Make some extents constant"
        )


def require_shape(shape: Sequence[Index]) -> None:
    """Raises if `shape` is beyond the limits. Only constant extents count towards its elements."""
    if len(shape) > MAX_RANK:
        raise Error(f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
    for extent in shape:
        require_plain(extent)
    known = [extent for extent in shape if isinstance(extent, int)]
    if min(known, default=0) < 0:
        raise Error(f"the shape {tuple(shape)} has a negative extent")
    if math.prod(filter(None, known)) > MAX_INTEGER:
        raise Error(f"a tensor has at most 2**62 elements, and the shape {tuple(shape)} has more")


def require_reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> None:
    """Raises if an array of this layout spans more bytes than an index can hold."""
    span = sum(abs(stride) * max(1, extent - 1) for extent, stride in zip(shape, strides, strict=True))
    if span * itemsize > MAX_INTEGER:
        raise Error(f"the shape {tuple(shape)} with the strides {tuple(strides)} cannot fit in memory")


def as_axis(axis: Any, rank: int) -> int:
    position = as_int(axis, "an axis")
    if not -rank <= position < rank:
        raise Error(f"axis {position} is out of range for {rank} axes")
    return position % rank


def as_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """One axis or several, in the order given. None stands for all."""
    if axes is None:
        return tuple(range(rank))
    listed = tuple(as_axis(axis, rank) for axis in (axes if isinstance(axes, Sequence) else (axes,)))
    if len(set(listed)) < len(listed):
        raise Error(f"the axes {axes} name one axis twice")
    return listed


def is_negative(index: Index) -> bool:
    """Whether `index < 0` can be proved."""
    return is_nonnegative(-1 - index)


def names_in(*indices: Index) -> list[str]:
    """The names of the symbols in `indices`, sorted."""
    return sorted({v.name for index in indices for v in variables(index) if isinstance(v, Symbol)})


def value_of(index: Index, sizes: Mapping[str, int]) -> int:
    try:
        return index if isinstance(index, int) else index.evaluate(**sizes)
    except Error as error:
        raise Error(f"{error}: it must be a whole axis of some input") from None


def values_of(indices: Sequence[Index], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(value_of(index, sizes) for index in indices)


def overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether some axis fails to step over all the faster ones, so that two elements may share an address."""
    conditions = no_overlap(sorted(zip(strides, shape, strict=True)))
    return 0 not in shape and not all(any(map(is_nonnegative, condition)) for condition in conditions)


def no_overlap(axes: Iterable[tuple[Index, Index]]) -> Iterator[Condition]:
    """The conditions that each axis, given as a stride and an extent, steps over those before it."""
    reach: Index = 0
    for stride, extent in axes:
        yield (stride - reach - 1, 1 - extent)
        reach += stride * (extent - 1)
