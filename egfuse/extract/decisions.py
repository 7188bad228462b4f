"""The decisions that make a plan, as plain data. A tuning file keeps them, and the planner can follow them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

FieldValue: TypeAlias = bool | int | str | tuple[str, ...]
Fields: TypeAlias = tuple[tuple[str, FieldValue], ...]  # of a schedule, sorted by name
EVERYWHERE = ""  # in place of the key of a neighbourhood


def is_named_by(schedule: Fields, given: Fields) -> bool:
    """The order of the loops may be left out."""
    return given in (schedule, tuple(each for each in schedule if each[0] != "loop_order"))


@dataclass(frozen=True)
class Reductions:
    """Those of one neighbourhood that have one shape and axes. They switch together: often all must, to gain."""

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
    """For a whole graph."""

    rewrites: tuple[Rewrite, ...]  # where two disagree, the later wins
    terms: str  # a digest of the terms that they give, without which a position means nothing
    kernels: tuple[KernelDecision, ...]
    neighbourhoods: tuple[str, ...] = field(default=(), compare=False)  # also those in which no rewrite is taken


@dataclass(frozen=True)
class LocalDecisions:
    """Those that hold in any graph that has the same neighbourhood or kernel, by its key."""

    rewrites: Mapping[str, tuple[Rewrite, ...]] = field(default_factory=dict)
    schedules: Mapping[str, Fields] = field(default_factory=dict)
