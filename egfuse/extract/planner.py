"""From an e-graph to a plan."""

from __future__ import annotations

import copy
import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from egfuse.extract.body import Refusal
from egfuse.extract.bound import Unbindable, bound_stages
from egfuse.extract.boundaries import Boundaries
from egfuse.extract.choice import Alternative, Choice, Chooser, name_of
from egfuse.extract.copies import with_copies
from egfuse.extract.dice import Dice
from egfuse.extract.groups import Grouper, Known
from egfuse.extract.machine import Machine
from egfuse.extract.outline import Outline, Sketch
from egfuse.extract.partition import Partition
from egfuse.extract.plan import Plan, PlannedKernel
from egfuse.extract.precision import Precision
from egfuse.extract.sideways import Bundle, bundle
from egfuse.extract.storage import Storage
from egfuse.extract.updates import write_back
from egfuse.graph.errors import Error
from egfuse.graph.files.writing import fields_of
from egfuse.graph.lazy import cached_property
from egfuse.graph.signature import Numerics
from egfuse.graph.terms import Term, walk
from egfuse.rules.egraph import EGraph

MOST_TRIALS = 24  # of other structural choices; each looks for the boundaries again
MOST_TERMS_TRIED = 2000  # so a large graph gets fewer
AT_FLOOR = 1.06  # no other choice could gain more than the model's error
RUNNERS_UP = 3


class Form:
    """One choice of terms, with its kernel boundaries."""

    def __init__(self, egraph: EGraph, known: Known, numerics: Numerics, choice: Choice, dice: Dice | None) -> None:
        self._graph, self._machine, self.choice = egraph.graph, known.machine, choice
        roots, new = with_copies(egraph.graph, [choice.terms[root] for root in egraph.roots])
        self.roots, self._storage = roots, Storage(egraph.graph, roots, known.buffers)
        self._terms = {number: new[term] for number, term in choice.terms.items() if term in new}
        self._by_hand = {self._terms[stage]: loops for stage, loops in egraph.stages if stage in self._terms}
        self._rolls = random.Random(dice.seed) if dice and dice.schedules else None
        bound = bound_stages(egraph, self._terms)
        grouper = Grouper(self._storage, Precision(walk(roots), roots, numerics), bound, known)
        self.boundaries = Boundaries(grouper, [*self._by_hand, *bound], self._rolls)

    @cached_property
    def partition(self) -> Partition:
        return Partition.along(self.boundaries, self._rolls)

    def promising(self) -> list[Alternative]:
        """Those for reductions that take long enough to repay another launch."""
        least, terms = 2 * self._machine.launch_us, self._terms
        return [
            alternative
            for alternative, classes in self.choice.alternatives.items()
            if any(number in terms and self.boundaries.reduction_us(terms[number]) > least for number in classes)
        ]

    def plan(self) -> Plan:
        bundles, storage = self.bundles(), self._storage
        kernel_of = {seed: n for n, members in enumerate(bundles) for group, _ in members for seed in group.seeds}
        boundaries = {
            (min(kernel_of[a], kernel_of[b]), max(kernel_of[a], kernel_of[b])): reason
            for (a, b), reason in self.partition.refusals.items()
            if a in kernel_of and b in kernel_of and kernel_of[a] != kernel_of[b]
        }
        used = [buffer for members in bundles for group, _ in members for buffer in group.body.buffers]
        return Plan(
            self._graph,
            self._machine,
            tuple(dict.fromkeys([*storage.arguments, *(result.buffer for result in storage.results), *used])),
            tuple(_kernel(members, self._by_hand, self._machine) for members in bundles),
            tuple(storage.results),
            self.choice.rules,
            tuple((*pair, reason) for pair, reason in sorted(boundaries.items())),
        )

    def bundles(self) -> list[Bundle]:
        """The kernels in launch order: the groups of each, with their schedules."""
        groups = write_back(self.partition.groups, self.partition.producers, self._storage.drafts, self._machine)
        return bundle(*groups, self._machine)

    def redrawn(self, sketches: Sequence[Sketch]) -> Form:
        """With other boundaries or schedules than the cost model's. Raises `Refusal` if they are illegal."""
        other = copy.copy(self)
        other.partition = Partition.drawn(self.boundaries, sketches)
        return other

    def outline(self) -> Outline:
        """All the choices that `plan` makes."""
        chosen = {group.seeds: candidate for members in self.bundles() for group, candidate in members}
        groups = (self.partition.sketch(g, chosen.get(g.seeds, g.candidates[0])) for g in self.partition.groups)
        return Outline(tuple(map(name_of, self.choice.taken)), self.digest, tuple(groups))

    @cached_property
    def digest(self) -> str:
        """Of the terms in the order that gives them their positions, and of how the results are laid out."""
        positions = {term: position for position, term in enumerate(walk(self._storage.sinks))}
        terms = [(fields_of(term.head), [positions[operand] for operand in term.operands]) for term in positions]
        results = [(result.buffer.role, result.strides) for result in self._storage.results]
        return hashlib.sha256(json.dumps([terms, results], default=str).encode()).hexdigest()[:12]


class Forms:
    """The ways to compute a fusion: the terms with the least work, and other ways to do their reductions."""

    def __init__(self, egraph: EGraph, machine: Machine, numerics: Numerics, dice: Dice | None = None) -> None:
        self._make = partial(Form, egraph, Known(machine), numerics, dice=dice)
        self._chooser = Chooser(egraph, numerics)
        self._rolls = random.Random(dice.seed) if dice and dice.terms else None
        self._made: dict[tuple[Alternative, ...], Form] = {}

    def __getitem__(self, taken: tuple[Alternative, ...]) -> Form:
        if taken not in self._made:
            choice = self._chooser.choose(taken, self._rolls)
            same = (form for form in self._made.values() if form.choice.terms == choice.terms)
            try:
                self._made[taken] = next(same, None) or self._make(choice)
            except Unbindable as refusal:  # this choice has no use for a stage that is bound by hand
                if not taken:
                    raise Error(str(refusal)) from None
                self._made[taken] = self[()]
        return self._made[taken]

    def following(self, outline: Outline) -> Form:
        """The form with those choices. Raises `Refusal` if its terms or its boundaries are not on offer."""
        offered = {name_of(alternative): alternative for alternative in self._chooser.alternatives()}
        if missing := [name for name in outline.rewrites if name not in offered]:
            raise Refusal(f"no rule gives {missing[0]}")
        form = self[tuple(offered[name] for name in outline.rewrites)]
        if form.digest != outline.terms:
            raise Refusal("the rules now give other terms")
        return form.redrawn(outline.groups)

    def cheapest(self) -> Form:
        """Tries each alternative alone, and then adds to the best those that gained, and those that it opens up."""
        best = first = self[()]
        most = min(MOST_TRIALS, 2 + MOST_TERMS_TRIED // (1 + len(first.choice.terms)))
        tried, gaining = [first], list[Alternative]()

        def is_over() -> bool:
            return bool(self._rolls) or len(tried) > most or best.boundaries.is_within(AT_FLOOR)

        def is_better(form: Form) -> bool:
            if form in tried:
                return False
            tried.append(form)
            return form.boundaries.beats(best.boundaries)

        for other in first.promising()[: most // 2 + 1]:
            if is_over():
                return best
            form = self[other,]
            gaining += [other] * (form.boundaries.rough_us < first.boundaries.rough_us)
            best = form if is_better(form) else best
        gaining.sort(key=lambda other: self[other,].boundaries.rough_us)
        pending, start = [*gaining, *first.promising()[most // 2 + 1 :]], first
        while not is_over():
            if best is not start:  # what lost on these reductions as they were may gain on them as they are now
                changed = {shape for _, shape, _ in set(best.choice.taken) - set(start.choice.taken)}
                pending += [other for other in best.promising() if other[1] in changed and other not in pending]
            if not (pending := [other for other in pending if other in best.choice.alternatives]):
                break
            for form in self._with(start := best, pending.pop(0)):
                best = form if is_better(form) else best
        return best

    def explore(self) -> list[Form]:
        """The cheapest form, those that it was compared with, and those one alternative away from it."""
        best = self.cheapest()
        for other in () if self._rolls else list(best.choice.alternatives)[: MOST_TRIALS // 4]:
            self._with(best, other)
        return list(dict.fromkeys([best, *self._made.values()]))

    def _with(self, form: Form, other: Alternative) -> list[Form]:
        """Of two alternatives that disagree the later wins, so `other` is tried as the first and as the last."""
        kept = [known for known in form.choice.taken if known[1:] != other[1:]]  # less its rival for one reduction
        return [self[other, *kept], self[*kept, other]]


def _kernel(members: Bundle, by_hand: dict[Term, str], machine: Machine) -> PlannedKernel:
    resident = min(candidate.estimate.room.resident for _, candidate in members)
    lines = []
    for group, candidate in members:
        lines += [f"by hand: {by_hand[seed]}" for seed in group.seeds if seed in by_hand]
        lines.append(str(candidate.schedule))
    us = sum(candidate.estimate.us for _, candidate in members) - (len(members) - 1) * machine.launch_us
    longest, chosen = max(members, key=lambda member: member[1].estimate.us)
    others = [candidate for candidate in longest.search.ranked[: 1 + RUNNERS_UP] if candidate is not chosen]
    return PlannedKernel(
        tuple((group.body, replace(candidate.schedule, resident=resident)) for group, candidate in members),
        "\n".join(lines),
        us,
        sum(candidate.estimate.traffic_bytes for _, candidate in members),
        tuple(term for group, _ in members for term in group.body.terms),
        tuple((str(other.schedule), us - chosen.estimate.us + other.estimate.us) for other in others),
    )
