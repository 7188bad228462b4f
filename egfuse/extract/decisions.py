"""The decisions that make a plan, as plain data. A tuning file keeps them, and the planner can follow them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

FieldValue: TypeAlias = bool | int | str | tuple[str, ...]
Fields: TypeAlias = tuple[tuple[str, FieldValue], ...]  # of a schedule: pairs of a name and a value
EVERYWHERE = ""  # in place of the key of a neighbourhood, which a version 1 tuning file lacks


def is_named_by(schedule: Fields, given: Fields) -> bool:
    """Whether `given` has just the fields of `schedule`, in any order. It may omit the order of the loops.

    >>> is_named_by((("vector", 4), ("unroll", 2), ("loop_order", ("i", "j"))), (("unroll", 2), ("vector", 4)))
    True
    """
    return set(given) in (set(schedule), {(name, value) for name, value in schedule if name != "loop_order"})


@dataclass(frozen=True)
class Reductions:
    """The reductions of one neighbourhood that have the same shape and axes.

    They are rewritten together, since a kernel often gains only if all of its reductions are.
    """

    neighbourhood: str
    shape: tuple[str, ...]
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Rewrite:
    """One rule's way to compute some reductions."""

    rule: str
    reductions: Reductions

    def __str__(self) -> str:
        shape, axes = self.reductions.shape, self.reductions.axes
        return f"{self.rule} for [{', '.join(shape)}]" + (f" over {list(axes)}" if axes else "")


@dataclass(frozen=True)
class KernelDecision:
    """One loop body. A term is known by its position in the walk of the chosen terms."""

    roots: tuple[int, ...]
    recomputed: tuple[int, ...] = ()  # outputs among them that other kernels compute again, and do not read
    schedule: Fields = ()  # if no schedule has these, or there are none, the cost model chooses
    key: str = field(default="", compare=False)  # of the terms that it computes, and of its buffers' layouts


@dataclass(frozen=True)
class Decisions:
    """The decisions for a whole graph."""

    rewrites: tuple[Rewrite, ...]  # where two disagree, the later wins
    terms: str  # a digest of the terms that they give, without which a position means nothing
    kernels: tuple[KernelDecision, ...]
    neighbourhoods: tuple[str, ...] = field(default=(), compare=False)  # also those in which no rewrite is taken


@dataclass(frozen=True)
class LocalDecisions:
    """Decisions by the key of a neighbourhood or of a kernel. They hold in any graph that has that key."""

    rewrites: Mapping[str, tuple[Rewrite, ...]] = field(default_factory=dict)
    schedules: Mapping[str, Fields] = field(default_factory=dict)
