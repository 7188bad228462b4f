"""A saturated e-graph, as plain data. `saturate.py` makes one."""

from dataclasses import dataclass

from egfuse.ir.graph import Graph
from egfuse.ir.terms import Head, Type
from egfuse.rules.language.equation import Equation


@dataclass(frozen=True)
class ENode:
    head: Head
    operands: tuple[int, ...]  # positions in `EGraph.classes`
    rule: str | None = None  # the rule that first made it; None if the user wrote it
    preferred: bool = False  # chosen over the others of its class, whatever it costs


@dataclass(frozen=True)
class EClass:
    type: Type
    nodes: tuple[ENode, ...]  # the user's first


@dataclass(frozen=True)
class EGraph:
    """Classes and nodes are in the same order in every process."""

    graph: Graph
    classes: tuple[EClass, ...]
    roots: tuple[int, ...]  # the class of each of `graph.roots`
    stages: tuple[tuple[int, str], ...] = ()  # the class of each stage of `graph.pins`, whose nodes are preferred
    fired: tuple[tuple[str, int], ...] = ()  # the rules that matched, and how often
    applied: frozenset[Equation] = frozenset()  # those of their equations that added to the e-graph
