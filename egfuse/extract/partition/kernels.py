"""Gives each fusion group its body and its schedule, in an order in which the groups can run.

The order matters for reductions in parts. If the schedule of a column sum has 264 parts, the group that finishes the
sum reads 264 rows, and only then can its own body be built.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError

from egfuse.extract.decisions import Fields, KernelDecision
from egfuse.extract.loops.body import Refusal
from egfuse.extract.loops.sites import is_partial
from egfuse.extract.partition.boundaries import KEPT_APART, Boundaries
from egfuse.extract.partition.groups import OTHER_ORDER, BuiltGroup, producers
from egfuse.extract.partition.roots import FusionRoots
from egfuse.extract.schedule.family import Candidate
from egfuse.ir.terms import Contract, Input, Reduce, Scan, ShortSort, Term, postorder, walk


class Partition:
    def __init__(self, boundaries: Boundaries, roots: FusionRoots) -> None:
        """With no groups yet."""
        self.groups: list[BuiltGroup] = []  # in an order in which they can run
        self.refusals: dict[tuple[Term, Term], str] = {}  # for a root of each of two groups
        self.tuned_kernels = 0  # that took a schedule from the tuning of another graph
        self._boundaries, self._roots = boundaries, roots
        self._group_of: dict[Term, BuiltGroup] = {}
        self._parts: dict[Term, int] = {}
        self._computed_by: dict[Term, set[Term]] = {}  # for each product, the roots that it is inlined in
        for root, needs in roots.needs.items() if boundaries.has_products else ():
            for term in walk([root], needs.__contains__):
                if isinstance(term.head, Contract) and term not in needs and 0 not in term.shape:
                    self._computed_by.setdefault(term, set()).add(root)

    @staticmethod
    def searched(boundaries: Boundaries, rng: random.Random | None, tuned: Mapping[str, Fields]) -> Partition:
        """With the groups that the search found. Each takes the `tuned` schedule under its key, if there is one."""
        self = Partition(boundaries, boundaries.roots)
        self.refusals = boundaries.refusals
        pending: list[Sequence[Term]] = [group.roots for group in reversed(boundaries.groups)]
        while pending:
            try:
                group = self._plan(members := pending.pop())
            except Refusal:  # it finishes reductions that had other numbers of parts in the rough search
                if len(members) == 1:
                    return Partition.searched(boundaries.without_recomputation_in(members[0]), rng, tuned)
                pending += reversed(boundaries.roots.cut(members))
                continue
            if rng:
                group = replace(group, imposed=rng.choice(group.candidates))
            elif tuned and (imposed := group.find(tuned.get(group.key, ()))):
                group = replace(group, imposed=imposed)
                self.tuned_kernels += 1
            self._add(group)
        return self

    @property
    def us(self) -> float:
        return sum(group.us for group in self.groups)

    def producers(self, group: BuiltGroup) -> list[BuiltGroup]:
        return producers(group, self._roots, self._group_of)

    def decision(self, group: BuiltGroup, candidate: Candidate | None = None) -> KernelDecision:
        """`group` as plain data, with the schedule of `candidate`."""
        position = self._boundaries.position
        return KernelDecision(
            tuple(position[root] for root in group.roots),
            tuple(position[root] for root in group.roots if root not in self._roots.materialized),
            candidate.schedule.fields() if candidate else (),
            group.key,
        )

    @staticmethod
    def given(boundaries: Boundaries, kernels: Sequence[KernelDecision]) -> Partition:
        """With these groups, given in any order, in place of the cost model's. Raises `Refusal` if they are illegal."""
        terms = boundaries.terms
        positions = sorted(position for kernel in kernels for position in kernel.roots)
        if positions != sorted({*positions} & {*range(len(terms))}) or not all(kernel.roots for kernel in kernels):
            raise Refusal("each group needs terms of its own")
        home = {terms[position]: kernel for kernel in kernels for position in kernel.roots}
        materialized = {root for root, kernel in home.items() if boundaries.position[root] not in kernel.recomputed}
        needed = {
            r
            for r in boundaries.roots.materialized
            if isinstance(r.head, Reduce | Scan | ShortSort) or r in boundaries.stored
        }
        if not (needed <= materialized and all(output in home for output in boundaries.grouper.storage.outputs)):
            raise Refusal("an output, a reduction or a term that must be stored is in no group")
        if any(isinstance(root.head, Input) or 0 in root.shape for root in materialized):
            raise Refusal("an input or an empty tensor cannot be stored")
        other = Partition(boundaries, roots := FusionRoots((terms[position] for position in positions), materialized))

        def sources(kernel: KernelDecision) -> list[KernelDecision]:
            needs = (need for position in kernel.roots for need in roots.needs[terms[position]])
            return [home[need] for need in needs if need in materialized and home[need] is not kernel]

        try:
            ordered = postorder(kernels, sources)
        except CycleError:
            raise Refusal("two kernels would each have to run before the other") from None
        for kernel in ordered:
            members = [terms[position] for position in sorted(kernel.roots)]
            if len(boundaries.pinned.intersection(members)) > 1:
                raise Refusal(KEPT_APART)
            group = other._plan(members)
            other._add(replace(group, imposed=group.find(kernel.schedule)))
        # The search's reasons still hold between groups that are as it left them.
        same = {group.roots for group in boundaries.groups} & {group.roots for group in other.groups}
        kept = {root for members in same for root in members}
        other.refusals = {pair: reason for pair, reason in boundaries.refusals.items() if kept.issuperset(pair)}
        return other

    def shared_values(self) -> list[int]:
        """The positions of the terms that may be either stored or computed again."""
        boundaries = self._boundaries
        roots = boundaries.first_roots()
        free = roots.materialized - boundaries.stored
        return sorted(
            boundaries.position[root] for root in free if not isinstance(root.head, Reduce | Scan | ShortSort)
        )

    def _plan(self, members: Sequence[Term]) -> BuiltGroup:
        group = self._boundaries.grouper.built(tuple(members), self._roots, self._parts)
        if any(self._computed_by[term].difference(members) for term in group.terms if term in self._computed_by):
            group = replace(group, repeats_product=True)
            if not group.allowed:
                raise Refusal(OTHER_ORDER)
        return group

    def _add(self, group: BuiltGroup) -> None:
        if partials := list(filter(is_partial, group.roots)):
            group = self._boundaries.grouper.settled(group)
            self._parts |= dict.fromkeys(partials, group.parts(group.candidates[0]))
        self.groups.append(group)
        self._group_of |= dict.fromkeys(group.roots, group)
