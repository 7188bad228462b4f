"""Finds the stages of hand schedules among the chosen terms, and builds the bodies that have their loops."""

from collections.abc import Mapping, Sequence

from egfuse.extract.loops.body import Refusal
from egfuse.extract.loops.sites import Site
from egfuse.ir.bindings import Arrangement
from egfuse.ir.graph import Bound
from egfuse.ir.index import Index, flatten, row_major
from egfuse.ir.terms import Reduce, Term, postorder
from egfuse.rules.egraph import EGraph


class Unbindable(Refusal):
    """The user's error, if the stage is alone in its kernel."""

    def __init__(self, bound: Bound, reason: str) -> None:
        super().__init__(f"the hand schedule [{bound.description}]: {reason}")


def bound_stages(egraph: EGraph, terms: Mapping[int, Term]) -> dict[Term, Bound]:
    """The chosen term of each stage that has bindings and elements. Raises if the choice has lost one."""
    stages = [(term, dict(pin.bound).get(term)) for pin in egraph.graph.pins for term, _ in pin.stages]
    found: dict[Term, Bound] = {}
    for (given, bound), (number, _) in zip(stages, egraph.stages, strict=True):
        if bound is None or 0 in given.shape or _is_unread(egraph, given):
            continue
        term = terms.get(number)
        if term is None or term.head != given.head or term.operands[0].shape != given.operands[0].shape:
            raise Unbindable(bound, "rules leave nothing of this tensor to compute: drop its bindings, or use without=")
        if found.setdefault(term, bound) != bound:
            raise Unbindable(bound, "an equal tensor has other bindings: bind only one of them")
    return found


def _is_unread(egraph: EGraph, stage: Term) -> bool:
    """Whether all that is made from `stage` is empty."""
    scheduled = {pin.term: pin.scheduled for pin in egraph.graph.pins}

    def needs(term: Term) -> Sequence[Term]:
        return () if 0 in term.shape else (scheduled[term],) if scheduled.get(term, term) is not term else term.operands

    return stage not in postorder(egraph.graph.roots, needs)


def orders(stage: Term, arrangement: Arrangement, site: Site) -> list[Index]:
    """Where a site of `stage` is along its parallel loops and along its reduction loops, each flattened."""
    if site.term is not stage:
        return []
    parallel, reduction = arrangement.parallel, arrangement.reduction
    index = (*site.index, *(site.folded or [0] * len(reduction))) if isinstance(stage.head, Reduce) else site.index
    halves = ((index[: len(parallel)], parallel), (index[len(parallel) :], reduction))
    return [flatten(half, row_major(tuple(loop.extent for loop in loops))) for half, loops in halves]
