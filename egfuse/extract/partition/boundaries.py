"""Searches for kernel boundaries: divides the fusion roots into groups, on rough estimates.

1. Connected roots are tried as one group, and cut apart until each group is near its own floor.
2. Neighbouring groups merge while the cost falls.
3. A shared value is computed again by its readers, where that is cheaper than storing it.
4. Each product has been a kernel of its own so far. `around_products.py` moves the boundaries around it.

A softmax along the rows of 8192 x 2048 has four roots. As one group they are near the floor, so nothing is cut. In
`x - mean(x, axis=0)` with the sum in parts, the partial sums are a group, and what reads them is in later groups.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from egfuse.extract.loops.body import Refusal
from egfuse.extract.loops.op_costs import NARROW_MATH
from egfuse.extract.loops.sites import is_partial
from egfuse.extract.partition.around_products import AroundProducts
from egfuse.extract.partition.cuts import Limits, cuts
from egfuse.extract.partition.grouping import MOST_ROOTS, Grouping, has_product, library_lead_us
from egfuse.extract.partition.groups import Group, Grouper
from egfuse.extract.partition.hand_stages import Unbindable
from egfuse.extract.partition.masks import gains, masks
from egfuse.extract.partition.operands import roots_of_products
from egfuse.extract.partition.roots import (
    FEW_ROOTS,
    SMALLER,
    FusionRoots,
    is_rounding,
    product_in,
    size,
    size_in_bytes,
    spreads,
)
from egfuse.extract.schedule.roofline import ideal_us
from egfuse.extract.schedule.search import Search
from egfuse.ir.ops import OPS
from egfuse.ir.terms import (
    Contract,
    Gather,
    Input,
    Pointwise,
    Reduce,
    Scan,
    ShortSort,
    Term,
    Users,
    View,
    postorder,
    users_of,
    walk,
    whole_of,
)
from egfuse.support.errors import Error
from egfuse.support.lazy import cached_property

MOST_NEIGHBOURS = 4  # siblings that a group tries to merge with, for each tensor that it reads
MOST_WASTED = 160  # terms that are inlined in failed trials of recomputation for one reader, before it gets no more
FEW_TERMS = 8  # a root that computes no more seldom has a term that must be stored
NEAR_FLOOR = 1.3  # a kernel this close to its floor is not cut
AT_FLOOR = 1.06  # times the floor; below it, no other variant could gain more than the model's error
NEAR_PEAK = 1.15  # the same for a product, which no kernel runs at the peak rate
ROUGHNESS = 0.15  # rough times that are closer than this do not tell which is the shorter
MINOR = 0.05  # a share of the time; a kernel with less is not worth a search of all its schedules
MEMORY_PRICE = 0.5  # of a temporary, as a share of the time that it takes to move

KEPT_APART = "each has a hand schedule, or is as large as a kernel may be"


class Boundaries(Grouping):
    def __init__(
        self, grouper: Grouper, pinned: Collection[Term], rng: random.Random | None, stored: Collection[Term] = ()
    ) -> None:
        super().__init__(grouper, pinned, rng, stored)
        self._of_products = roots_of_products(self.terms, grouper.storage)
        has_cores = self._of_products and self.machine.tensor_cores
        self._masks = masks(self.terms) | gains(self.terms) if has_cores else set()
        limits = Limits()
        self._cut(limits)
        while True:
            try:
                self._search()
                return
            except Unbindable as refusal:
                raise Error(str(refusal)) from None
            except Refusal as refusal:
                if refusal.culprit is not None and refusal.culprit not in self.stored:
                    self._store(refusal.culprit)
                elif tighter := limits.tighter():
                    self._cut(limits := tighter)
                else:
                    raise AssertionError(f"a single term was refused: {refusal}") from refusal

    def first_roots(self) -> FusionRoots:
        """With all that is worth storing materialized."""
        return FusionRoots.among(self.terms, self.outputs, self.stored | self._of_products, self._masks)

    def without_recomputation_in(self, root: Term) -> Boundaries:
        """A new search, which must store the values that this one inlined into `root`."""
        inlined = walk(root.operands, self.roots.materialized.__contains__)
        values = self.first_roots().materialized.intersection(inlined) - self.roots.materialized
        assert values, "a single term was refused"
        return Boundaries(self.grouper, self.pinned, self.rng, self.stored | values)

    def _store(self, culprit: Term) -> None:
        """Stores `culprit`, and every other root's culprit: a new search for each would take quadratic time."""
        found = {culprit}
        while not found <= self.stored:
            self.stored |= found
            roots = self.first_roots()
            for root in (root for root, needs in roots.needs.items() if not any(map(is_partial, needs))):
                if len(walk([root], roots.needs[root].__contains__)) <= FEW_TERMS:
                    continue
                try:
                    self.grouper.group((root,), roots, {})
                except Refusal as refusal:
                    if refusal.culprit is not None:
                        found.add(refusal.culprit)

    def _cut(self, limits: Limits) -> None:
        found = cuts(self.terms, self.stored, limits)
        self.pinned |= found
        self.stored |= found

    @property
    def groups(self) -> list[Group]:
        """In an order in which they can run."""
        return postorder(self.group_of.values(), self.producers)

    @property
    def has_products(self) -> bool:
        return bool(self._with_products)

    @property
    def searches(self) -> list[Search]:
        """One for each group. Groups of one structure have the same."""
        return [group.search for group in dict.fromkeys(self.group_of.values())]

    @property
    def rough_us(self) -> float:
        return sum(search.rough_us for search in self.searches)

    def reduction_us(self, term: Term, splits: bool) -> float:
        """The longest time of a group that computes a root nearest under `term`, or its partial results.

        Beside products no whole graph is at its floor, so there each group counts only if it leaves something to gain
        for a rewrite of `term`. One that `splits` it into two reductions may take a further kernel.
        """
        nearest = [found for found in walk([term], self.group_of.__contains__) if found in self.group_of]
        parts = [need for root in nearest for need in self.roots.needs[root] if is_partial(need)]
        groups = [self.group_of[root] for root in (*nearest, *parts)]
        if self._with_products:
            groups = [*groups, *self._computing.get(term, ())]
            groups = [group for group in groups if not self._is_settled(group, term, splits)]
        return max((group.search.rough_us for group in groups), default=0)

    @cached_property
    def _computing(self) -> dict[Term, list[Group]]:
        """For each term that is no root, the groups that it is inlined in."""
        found: dict[Term, list[Group]] = {}
        for root, group in self.group_of.items():
            for term in walk(root.operands, self.group_of.__contains__):
                if term not in self.group_of:
                    found.setdefault(term, []).append(group)
        return found

    def _is_settled(self, group: Group, term: Term, splits: bool) -> bool:
        """Whether `group` is near its floor, and is no pass over memory that the rewrite of `term` might save."""
        search, launches = group.search, 2.5 * self.machine.launch_us
        moved = self.roots.moved(group.roots, self.outputs)
        if isinstance(term.head, Contract):
            is_near = len(search.body.products) <= 1 and search.rough_us <= NEAR_PEAK * search.floor_us + launches
            return splits and (is_near or not has_product(group))
        if has_product(group) or not isinstance(whole_of(term).head, Reduce) or any(map(spreads, moved)):
            return False
        if SMALLER * max((size(x) for x in moved if x in group.roots), default=0) < max(map(size, moved)):
            return False
        most = AT_FLOOR * search.floor_us + launches
        return search.rough_us <= most and (splits or search.ranked[0].estimate.us <= most)

    def beats(self, other: Boundaries) -> bool:
        """Whether this is faster than `other`. Only the groups in which they differ count."""
        every = Counter(self.searches), Counter(other.searches)
        ours, theirs = list((every[0] - every[1]).elements()), list((every[1] - every[0]).elements())
        rough = [sum(search.rough_us for search in searches) for searches in (ours, theirs)]
        if abs(rough[0] - rough[1]) > ROUGHNESS * rough[1]:
            return rough[0] < rough[1]
        return _us(ours) + self._memory_us() < _us(theirs) + other._memory_us()

    def _memory_us(self) -> float:
        """A price for its largest temporary. A product hides the time of a store, which still takes memory."""
        if not self.has_products:
            return 0
        moved = (x for group in set(self.group_of.values()) for x in self.roots.moved(group.roots, self.outputs))
        largest = max((size_in_bytes(x) for x in moved if x.operands and x not in self.outputs), default=0)
        return MEMORY_PRICE * ideal_us(largest, 0, self.machine)

    def is_within(self, floors: float) -> bool:
        """Whether the time is at most `floors` times the floor of the whole graph, plus a few launches."""
        users = users_of(self.terms, self.outputs)
        read = [x for term in self.roots.readers if isinstance(term.head, Input) for x in _parts_read(term, users)]
        floor_us = self._ideal_us([*read, *self.outputs], () if self.machine.is_gpu else self.terms)
        most = floors * floor_us + 2.5 * self.machine.launch_us
        return self.rough_us <= 1.1 * most and _us(self.searches) <= most

    def _ideal_us(self, tensors: Iterable[Term], terms: Iterable[Term]) -> float:
        """The time to move each of `tensors` once, and compute each of `terms` once."""
        moved = sum(size_in_bytes(term) for term in tensors if not is_partial(term))
        work = sum(size(term) * OPS[term.head.op].cost for term in terms if isinstance(term.head, Pointwise))
        return ideal_us(moved, work * NARROW_MATH, self.machine)

    def _search(self) -> None:
        self.start(self.first_roots())
        self._wasted: Counter[Group] = Counter()
        self._with_products: set[Term] = set()  # the roots in their groups
        for level in self.roots.levels(self.grouper.storage.slots):
            self._group_level([root for root in level if not self._joins_its_product(root)])
        self._recompute_all(by_products=False)
        if self._with_products:
            (moves := AroundProducts(self)).take()
            self._recompute_all(by_products=True)
            if moves.recompute():  # it comes last, so that it must beat the best that can be done without it
                self._recompute_all(by_products=True)
            if self.machine.tensor_cores:
                moves.dissolve()

    def _recompute_all(self, by_products: bool) -> None:
        """Tries the values that some kernel with a product reads, or else the others."""
        if by_products:
            self._with_products = {root for root, group in self.group_of.items() if has_product(group)}
        for root in sorted(self.roots.materialized - self.stored, key=self.position.__getitem__, reverse=True):
            is_read_by_product = not self._with_products.isdisjoint(self.roots.readers.get(root, ()))
            is_fold = isinstance(root.head, Reduce | Scan | ShortSort) or product_in(root)
            if is_read_by_product == by_products and not is_fold:
                self._recompute(root)

    def _joins_its_product(self, root: Term) -> bool:
        """Whether `root` rounds a product that nothing else reads, and costs no time there. Then it is put there."""
        wide = [need for need in self.roots.needs[root] if need in self._with_products and need.dtype != root.dtype]
        if not (is_rounding(root) and len(wide) == 1 and self.roots.readers[wide[0]] == [root]):
            return False
        with suppress(Refusal):
            alone, group = self.group_of[wide[0]], self.plan([*wide, root])
            if self.pinned.isdisjoint(group.roots) and group.search.rough_us <= alone.search.rough_us:
                self.adopt(group)
                self._with_products.add(root)
        return root in self._with_products

    def _group_level(self, level: Sequence[Term]) -> None:
        others = [root for root in level if not product_in(root)]
        pending = [[root] for root in others] if self.rng else self.roots.components(others)
        pending.reverse()
        postponed: list[Term] = []
        while pending:
            if (group := self._group_if_near_floor(members := pending.pop())) is None:
                pending += reversed(self.roots.cut(members))
                continue
            self.adopt(group)
            self._grow(group, postponed)
        for root in dict.fromkeys(self.group_of[root].roots[0] for root in postponed):
            self._grow(self.group_of[root], None)
        for root in filter(product_in, level):
            self.adopt(self.plan([root]))
            self._with_products.add(root)

    def _group_if_near_floor(self, members: Sequence[Term]) -> Group | None:
        if len(members) == 1:
            return self.plan(members)
        if len(members) > MOST_ROOTS or not self.pinned.isdisjoint(members):
            return None
        try:
            group = self.plan(members)
        except Refusal:
            return None
        once = self.machine.launch_us + self._ideal_us(self.roots.moved(members, self.outputs), group.terms)
        # Each root brings overheads that no floor counts, and no cut avoids.
        floors = NEAR_FLOOR + 2 * max(0, len(members) - FEW_ROOTS) / MOST_ROOTS
        most = floors * min(once, group.search.floor_us) + self.machine.launch_us
        return group if group.search.rough_us <= most else None

    def _grow(self, group: Group, postponed: list[Term] | None) -> None:
        """Merges `group` with the neighbour that gains the most, for as long as one gains.

        To grow a large group a root at a time takes quadratic time. So while more roots are to come, a small group does
        not join a much larger one: it is noted in `postponed`, and may grow first. And of many neighbours, one that has
        been refused is not asked again.
        """
        refused: set[Group] = set()
        while True:
            neighbours, merges = self._neighbours(group), []
            for other in (other for other in neighbours if other not in refused or len(neighbours) <= FEW_ROOTS):
                if postponed is not None and len(other.roots) > max(FEW_ROOTS, 2 * len(group.roots)):
                    postponed.append(group.roots[0])
                    continue
                try:
                    merges.append(self._merged(group, other))
                except Refusal as refusal:
                    self.refusals[other.roots[-1], group.roots[-1]] = str(refusal)
                    refused.add(other)
            if not merges:
                return
            _, group = max(merges, key=lambda merge: merge[0])
            self.adopt(group)

    def _neighbours(self, group: Group) -> list[Group]:
        """Its producers, and the siblings that read what it reads."""
        neighbours = self.producers(group)
        for need in dict.fromkeys(need for root in group.roots for need in self.roots.main_reads(root)):
            siblings = [other for r in self.roots.readers[need] if (other := self.group_of.get(r, group)) is not group]
            neighbours += siblings[-MOST_NEIGHBOURS:]
        # More partial results than a block has threads are folded by a cluster. Horizontal fusion takes no clusters,
        # so the groups that fold such results can share a launch only by merging.
        for need in (need for root in group.roots for need in self.roots.needs[root] if need in self.parts):
            if self.parts[need] > self.machine.block_sizes[-1]:
                finishing = (
                    r for root in self.group_of[need].roots if root in self.parts for r in self.roots.readers[root]
                )
                neighbours += [other for r in finishing if (other := self.group_of.get(r, group)) is not group]
        return [other for other in dict.fromkeys(neighbours) if other.roots[0] not in self._with_products]

    def _merged(self, a: Group, b: Group) -> tuple[float, Group]:
        """The time that one kernel for both gains, and that kernel. Raises `Refusal` if there is no gain."""
        if len(a.roots) + len(b.roots) > MOST_ROOTS:
            raise Refusal(f"a kernel is limited to {MOST_ROOTS} stored or reduced values")
        if not self.pinned.isdisjoint(a.roots) and not self.pinned.isdisjoint(b.roots):
            raise Refusal(KEPT_APART)
        for first, second in ((a, b), (b, a)):
            between = [group for group in self.consumers(first) if group is not second]
            if second in postorder(between, self.consumers):
                raise Refusal("another kernel must run between them")
        merged = self.plan([*a.roots, *b.roots])
        if (gain := self.gains([a, b], [merged])) <= 0:
            raise Refusal(f"one kernel would take {-gain:.1f} us longer than two")
        return gain, merged

    def _is_too_costly_to_try(self, reader: Group, most_saved_us: float) -> bool:
        """Each trial builds the reader's body again, so a kernel that reads many values would take quadratic time."""
        is_large = len(reader.terms) > MOST_WASTED / 2 and not has_product(reader)
        return self._wasted[reader] >= MOST_WASTED or (is_large and most_saved_us < reader.search.rough_us / 400)

    def _would_load_more(self, root: Term, reading: Iterable[Group]) -> bool:
        """Whether its readers would move more bytes if they computed `root`, by more than a launch is worth."""
        home, needs, more = self.group_of[root], self.roots.needs[root], 0
        most = size(root) if self.roots.only_copies(root) else sum(map(size, needs))  # a slice reads no more than that
        for group in (group for group in reading if group is not home):
            have = {*group.roots, *(need for member in group.roots for need in self.roots.needs[member])}
            more += sum(min(size(x), most) * x.dtype.itemsize for x in needs if x not in have) - size_in_bytes(root)
        if root not in self.outputs:
            rest = [member for member in home.roots if member is not root]
            kept = {need for member in rest for need in self.roots.needs[member]}
            unread = () if root in kept else (need for need in needs if need not in kept and need not in rest)
            more -= size_in_bytes(root) + sum(map(size_in_bytes, unread))
        return more > 0 and ideal_us(more, 0, self.machine) > self.machine.launch_us

    def _recompute(self, root: Term) -> None:
        """Inlines `root` into its readers, if that pays."""
        roots, home = self.roots, self.group_of[root]
        readers = list(roots.readers.get(root, ()))
        stored_us = ideal_us(size_in_bytes(root), 0, self.machine)
        saves_nothing = len(home.roots) > 1 and stored_us < MINOR * self.machine.launch_us and not self.rng
        if saves_nothing or all(self.group_of[reader] is home for reader in readers):
            return
        if any(need in self._with_products and self.group_of[need] is home for need in roots.needs[root]):
            return  # a product's epilogue: the product would be stored in its place
        reading = dict.fromkeys(self.group_of[reader] for reader in readers)
        most_saved_us = 2 * stored_us + (home.search.rough_us if len(home.roots) == 1 else 0)
        if any(self._is_too_costly_to_try(group, most_saved_us) for group in reading if group is not home):
            return
        if self._with_products and not self.rng:
            lead_us = 0 if roots.only_copies(root) else sum(map(library_lead_us, reading))
            if lead_us > most_saved_us or self._would_load_more(root, reading):
                return
        is_output = root in self.outputs
        before = [home, *(self.group_of[r] for r in readers), *(self.group_of.get(n) for n in roots.needs[root])]
        affected = [group for group in dict.fromkeys(before) if group is not None]
        roots.set_materialized(root, False, readers)
        try:
            kept = [[r for r in group.roots if r is not root or is_output] for group in affected]
            after = [self.plan(members) for members in kept if members]
        except Refusal:
            after = []
        if not after or self.gains(affected, after) <= 0:
            roots.set_materialized(root, True, readers)
            self._wasted.update(dict.fromkeys(reading, sum(len(group.terms) for group in affected)))
            return
        if not is_output:
            del self.group_of[root]
            roots.remove(root)
        for group in after:
            self.adopt(group)


def _parts_read(term: Term, users: Users) -> list[Term]:
    """The slices and gathers of `term`, if they are its only readers and are smaller in total. Otherwise `term`."""
    parts = [user for user in users[term] if user and isinstance(user.head, View | Gather) and user.operands[0] is term]
    return parts if len(parts) == len(users[term]) and sum(map(size, parts)) < size(term) else [term]


def _us(searches: Sequence[Search]) -> float:
    """Their total time, with the best of all schedules for each but the minor ones."""
    least = MINOR * sum(search.rough_us for search in searches)
    return sum((search.ranked[0] if search.rough_us > least else search.sampled).estimate.us for search in searches)
