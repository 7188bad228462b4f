"""A fusion as the compiler takes it: frozen, with the layout of every argument and result decided."""

from dataclasses import dataclass
from typing import Literal

from egfuse.ir.bindings import Arrangement
from egfuse.ir.index import Index
from egfuse.ir.terms import Term

Numerics = Literal["strict", "default", "fast"]


@dataclass(frozen=True)
class Argument:
    name: str  # the user's text: printers must make it safe
    term: Term  # headed by `Input`
    strides: tuple[Index, ...]  # in elements; any sign
    alignment: int  # bytes that the address of element (0, ..., 0) is a multiple of


@dataclass(frozen=True)
class Output:
    name: str
    term: Term
    strides: tuple[Index, ...] | None  # None: row-major, or a view of an argument where the term is one


@dataclass(frozen=True)
class Update:
    """After the call, the argument at `position` holds `term`. Every term reads the argument as it was before."""

    position: int
    term: Term


@dataclass(frozen=True)
class Check:
    """The call raises `message` if any element of the bool tensor `failed` is true."""

    failed: Term
    message: str


@dataclass(frozen=True)
class Bound:
    """The loops of a stage that has bindings."""

    description: str
    arrangements: tuple[Arrangement, ...]


@dataclass(frozen=True)
class Pin:
    """A hand schedule: `term` must be computed as the equal term `scheduled`."""

    term: Term
    scheduled: Term
    stages: tuple[tuple[Term, str], ...]  # the terms of `scheduled` that each get a kernel, and their loops as text
    bound: tuple[tuple[Term, Bound], ...] = ()  # those of them that have bindings


@dataclass(frozen=True)
class Graph:
    """Every symbol in it has bounds, and no extent that depends on one is 0."""

    arguments: tuple[Argument, ...]
    outputs: tuple[Output, ...]
    checks: tuple[Check, ...] = ()
    pins: tuple[Pin, ...] = ()
    updates: tuple[Update, ...] = ()
    scans: tuple[tuple[Term, Term], ...] = ()  # each scan of the fusion, and the term that it was expanded into

    @property
    def roots(self) -> tuple[Term, ...]:
        outputs, checks = (output.term for output in self.outputs), (check.failed for check in self.checks)
        return (*outputs, *checks, *(update.term for update in self.updates))
