"""Moves kernel boundaries around products.

At first each product is a kernel of its own, and the work between products is grouped as if they were calls. Then each
product makes two kinds of move, for as long as one gains:

- It *takes* roots from other groups. `silu(x @ a) * (x @ b)` has three roots, and no two of them gain as much as all
  three. So the sets on trial follow the largest stored value from reader to reader, as far as the next product.
- It is *recomputed*, with the values as large as its result, by all that read them. With `p = exp(q @ k.T)`, both
  `p @ v` and `p.T @ g` can compute their own tiles of `p`, which is then never stored. Not where the last bit of
  a repeated product could show.

Last, a short kernel between products may *dissolve* into them. In `h = x @ w + r; norm(h) @ a; norm(h) @ b` with few
rows, the first product takes `h`, and each of the others computes the norm. Only the two together save a launch.

What a move leaves of a group is costed too. So to take `h = x @ w + r` from a norm of `h` gains one pass over `h`, not
three. Whether a set of roots can be a kernel at all is for the families of schedules to say.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError
from itertools import chain, combinations

from egfuse.extract.loops.body import Refusal
from egfuse.extract.loops.sites import is_partial
from egfuse.extract.partition.grouping import MOST_ROOTS, Grouping, has_product, library_lead_us
from egfuse.extract.partition.groups import OTHER_ORDER, Group, may_repeat_products
from egfuse.extract.partition.roots import FEW_ROOTS, SMALLER, product_in, size, size_in_bytes, spreads, work_of
from egfuse.extract.schedule.roofline import ideal_us
from egfuse.ir.discontinuities import before_discontinuities
from egfuse.ir.index import product, typical
from egfuse.ir.terms import Contract, Gather, Pointwise, Reduce, Scan, ShortSort, Term, postorder, walk
from egfuse.support.lazy import cached_property

MOST_STEPS = 8  # from reader to reader, in following a value
MOST_SIBLINGS = 4  # readers of one value that are tried one by one
OPTIMISM = 2  # a move may gain so many times the time of the bytes that it saves, since a product hides other work
NEGLIGIBLE = 0.02  # a share of a product's time; a smaller gain is within the error of its estimate
SHORT = 2  # launches: a kernel whose floor is lower is mostly its launch
NARROW = 512  # a result with more rows and more columns than this is far too large to stay on chip

_BARRIER = Pointwise("rounding_barrier")

Roots = frozenset[Term]


@dataclass(frozen=True)
class _Move:
    gain: float
    after: list[Group]
    recomputed: Sequence[Term] = ()


class AroundProducts:
    def __init__(self, grouping: Grouping) -> None:
        """Every root of `grouping` must have its group."""
        self._grouping, self._roots, self._group_of = grouping, grouping.roots, grouping.group_of
        self._ranks: dict[Term, int] = {}  # the same in a group, and higher in any group that reads it
        self._rank(dict.fromkeys(self._group_of.values()))
        self._losing: dict[Hashable, str] = {}  # moves, by the structures of their groups; each with the reason
        products = sorted(filter(product_in, self._group_of), key=self._ranks.__getitem__)
        self._floors = {root: self._group_of[root].search.floor_us for root in products}

    def take(self) -> None:
        self._take_all(list(self._floors))

    def recompute(self) -> bool:
        """Whether any product is now recomputed."""
        has_moved = False
        for root, floor_us in self._floors.items():
            if move := self._recomputing(root, floor_us):
                self._make(move)
                self._take_all([group.roots[-1] for group in move.after if has_product(group)])
                has_moved = True
        return has_moved

    def dissolve(self) -> None:
        """The later kernels go first, since a value is computed again only if all its readers have products."""
        machine = self._grouping.machine
        for group in sorted(dict.fromkeys(self._group_of.values()), key=lambda x: -self._ranks[x.roots[0]]):
            is_short = group.search.floor_us < SHORT * machine.launch_us and not has_product(group)
            if is_short and self._may_join(group.roots) and (move := self._dissolving(group)):
                self._make(move)

    def _dissolving(self, group: Group) -> _Move | None:
        """The move in which its roots join the products that they follow, or else are computed by their readers."""
        grouping, roots = self._grouping, self._roots
        homes, values = self._homes(group), list[Term]()
        for root in reversed(self._sorted(set(group.roots).difference(homes))):
            readers = roots.readers.get(root, ())
            is_free = root not in grouping.outputs and root not in grouping.stored and not is_partial(root)
            if is_free and all(x in values or self._is_with_product(x) for x in readers):
                values.insert(0, root)
        rest = [root for root in group.roots if root not in homes and root not in values]
        readers = [reader for reader in dict.fromkeys(roots.readers_of(values)) if reader not in values]
        others = list(dict.fromkeys([*homes.values(), *map(self._group_of.__getitem__, readers)]))
        key = group.search, *(other.search for other in others)
        if not others or len(others) > FEW_ROOTS or key in self._losing:
            return None
        if not self._may_join([root for other in others for root in other.roots]):
            return None
        members = [[*other.roots, *(root for root, home in homes.items() if home is other)] for other in others]
        roots.inline(values, grouping.outputs)
        try:
            after = [grouping.plan(each) for each in (*members, rest) if each]
            pairs = [(old, new) for old, new in zip(others, after, strict=False) if old not in homes.values()]
            hidden_us = self._hidden_us(pairs)
            return self._costed([group, *others], after, values, hidden_us) if self._can_run(after) else None
        except Refusal as refusal:
            self._losing[key] = str(refusal)
            return None
        finally:
            roots.restore(values, readers)

    def _hidden_us(self, changes: Sequence[tuple[Group, Group]]) -> float:
        """Independent kernels can share a launch. Then of the short waits that each has gained, only one counts."""
        added = [max(0, new.search.rough_us - old.search.rough_us) for old, new in changes]
        is_independent = len({self._ranks[old.roots[0]] for old, _ in changes}) == 1
        return sum(added) - max(added) if is_independent and max(added) < 2 * self._grouping.machine.launch_us else 0

    def _homes(self, group: Group) -> dict[Term, Group]:
        """For each root that is pointwise work on products' results, the last of those products."""
        homes: dict[Term, Group] = {}
        late: set[Term] = set()
        for root in group.roots:
            needs = self._roots.needs[root]
            before = (homes.get(need) or self._group_of.get(need) for need in needs)
            if isinstance(root.head, Reduce | Scan | ShortSort) or not late.isdisjoint(needs):
                late.add(root)
            elif products := [other for other in before if other and has_product(other)]:
                homes[root] = max(products, key=lambda other: self._ranks[other.roots[0]])
        return homes

    def _take_all(self, roots: Sequence[Term]) -> None:
        settled: set[Group] = set()
        for root in roots:
            while (group := self._group_of[root]) not in settled and has_product(group):
                settled.add(group)
                if move := self._best_taking(group):
                    self._make(move)

    def _make(self, move: _Move) -> None:
        self._roots.inline(move.recomputed, self._grouping.outputs)
        for root in move.recomputed:
            del self._group_of[root]
        for group in move.after:
            self._grouping.adopt(group)
        self._rank(move.after)
        partials = [root for group in move.after for root in group.roots if is_partial(root)]
        for group in dict.fromkeys(self._group_of[root] for root in self._roots.readers_of(partials)):
            with suppress(Refusal):  # it finishes reductions that now differ in their parts, and will be cut later
                self._grouping.adopt(self._grouping.plan(group.roots))

    def _best_taking(self, group: Group) -> _Move | None:
        """Sets are costed in the order of the bytes that they save, until those could not beat the best."""
        sets = dict.fromkeys(self._sets_around(frozenset(group.roots)))
        divisions = [
            self._division(members) for members in sets if self._may_join(members) and not self._gathers_from(members)
        ]
        least = NEGLIGIBLE * group.search.rough_us
        best = None
        for saved_us, before, after in sorted(divisions, key=lambda division: -division[0]):
            if not self._grouping.rng and OPTIMISM * saved_us <= max(least, best.gain if best else 0):
                break
            taken = set(after[0])
            if not self._grouping.rng and OPTIMISM * saved_us <= self._library_lead_us(before, taken):
                continue
            key = round(saved_us, 3), *((old.search, *(root in taken for root in old.roots)) for old in before)
            if key not in self._losing:
                try:
                    move = self._costed(before, self._planned(before, after))
                except Refusal as refusal:
                    self._losing[key] = str(refusal)
                else:
                    best = move if (not best or move.gain > best.gain) and self._can_run(move.after) else best
                    continue
            if len(before) == 2:
                self._grouping.refusals[before[0].roots[-1], before[1].roots[-1]] = self._losing[key]
        return best

    def _library_lead_us(self, before: Sequence[Group], taken: set[Term]) -> float:
        """What the products among `taken` lose by leaving the library, which can still view and round their results."""
        leads = {group: library_lead_us(group) for group in before}
        others = [root for root in taken if not leads[self._group_of[root]]]
        return 0 if others and all(map(self._roots.only_copies, others)) else sum(leads.values())

    def _planned(self, before: Sequence[Group], after: Sequence[Sequence[Term]]) -> list[Group]:
        """Raises `Refusal` at once if the first group loses even with the others at the speed of memory."""
        grouping, machine = self._grouping, self._grouping.machine
        first = grouping.plan(after[0])
        least = sum(machine.launch_us + self._traffic(rest) / machine.memory_bytes_per_us for rest in after[1:])
        if not grouping.rng and (loss := least - grouping.gains(before, [first])) >= 0:
            raise Refusal(f"with the product they would take at least {loss:.1f} us longer")
        return [first, *map(grouping.plan, after[1:])]

    def _costed(
        self, before: Iterable[Group], after: list[Group], recomputed: Sequence[Term] = (), hidden_us: float = 0
    ) -> _Move:
        """Raises `Refusal` if there is no gain."""
        if (gain := self._grouping.gains(before, after) + hidden_us) <= 0:
            raise Refusal(f"with the product they would take {-gain:.1f} us longer")
        return _Move(gain, after, recomputed)

    def _sets_around(self, members: Roots) -> Iterator[Roots]:
        """Larger sets that might be one kernel."""
        roots = self._roots
        needs = [need for need in self._needs(members) if not is_partial(need)]
        readers = self._readers(members, [root for root in self._sorted(members) if not is_partial(root)])
        siblings = [root for need in needs for root in self._readers(members, [need]) if product_in(root)]
        if not any(map(_is_narrow, members)):  # it hides the reading of its operands, so only a narrow sibling gains
            siblings = list(filter(_is_narrow, siblings))
        producers = [need for need in needs if need in roots.materialized]
        for other in (*readers[:MOST_SIBLINGS], *siblings[:MOST_SIBLINGS], *producers):
            if grown := self._grown(members, [other]):
                yield grown
        steps_left = MOST_STEPS
        while steps_left and (readers := self._next_readers(members)) and (grown := self._grown(members, readers)):
            yield (members := grown)
            feeding = [x for x in self._needs(members) if product_in(x) and members.issuperset(roots.readers[x])]
            if feeding and (grown := self._grown(members, feeding)):
                yield (members := grown)
            steps_left = min(steps_left - 1, 1) if any(map(product_in, readers)) else steps_left - 1

    def _next_readers(self, members: Roots) -> list[Term]:
        """Those of the largest stored value that has any which could join. Products come after all others."""
        values = [root for root in self._sorted(members) if not is_partial(root)]
        for value in sorted(values, key=size, reverse=True):
            readers = self._readers(members, [value])[:FEW_ROOTS]
            if near := [reader for reader in readers if self._grown(members, [reader])]:
                return [reader for reader in near if not product_in(reader)] or near
        return []

    def _grown(self, members: Roots, added: Sequence[Term]) -> Roots | None:
        """With `added` and all that lies between; None if another product does, or they are too many."""
        whole = (self._group_of[root].roots if self._is_with_product(root) else [root] for root in added)
        members = members.union(*whole)
        last, reached = max(self._ranks[root] for root in members), set(members)
        for root in (pending := list(members)):
            later = [x for x in self._roots.readers_of([root]) if x not in reached and self._ranks[x] <= last]
            reached.update(later)
            pending += later
            if len(reached) > 2 * MOST_ROOTS:
                return None
        grown = frozenset(postorder(members, lambda root: [x for x in self._roots.needs[root] if x in reached]))
        if any(map(self._is_with_product, grown - members)) or self._chains_wide_products(grown):
            return None
        return grown if len(grown := self._with_private(grown)) <= MOST_ROOTS else None

    def _chains_wide_products(self, members: Roots) -> bool:
        """Whether one reads another, and neither is narrow. Each tile of the second would repeat much of the first."""
        after: set[Term] = set()
        for root in self._sorted(members):
            is_wide, follows = product_in(root) and not _is_narrow(root), not after.isdisjoint(self._roots.needs[root])
            if is_wide and follows and product_in(root) not in after:
                return True
            if is_wide or (follows and not product_in(root)):
                after.add(root)
        return False

    def _with_private(self, members: Roots) -> Roots:
        """With the pointwise values that only `members` read, and that would otherwise be stored just for them."""
        found, roots = set(members), self._roots
        for root in (pending := self._sorted(members)):
            for need in roots.needs[root]:
                is_beside = need not in found and self._group_of.get(need) is self._group_of[root]
                if (
                    is_beside
                    and not isinstance(need.head, Reduce | ShortSort)
                    and found.issuperset(roots.readers[need])
                ):
                    found.add(need)
                    pending.append(need)
        return frozenset(found)

    def _division(self, members: Roots) -> tuple[float, list[Group], list[list[Term]]]:
        """If `members` are one group: the time of the bytes and launches saved, the groups that go and that come."""
        before = list(dict.fromkeys(self._group_of[root] for root in self._sorted(members)))
        after = [self._sorted(members), *(rest for group in before for rest in self._rest(group, members))]
        saved = sum(self._traffic(group.roots) for group in before) - sum(map(self._traffic, after))
        machine = self._grouping.machine
        return ideal_us(max(0, saved), 0, machine) + (len(before) - len(after)) * machine.launch_us, before, after

    def _rest(self, group: Group, taken: Collection[Term]) -> list[list[Term]]:
        """What is left of `group`. The roots that must run before those `taken` are apart from the others."""
        inside = self._roots.materialized.intersection(group.roots)  # not an input that is also an output
        early = set(postorder(taken, lambda root: [x for x in self._roots.needs.get(root, ()) if x in inside]))
        rest = [root for root in group.roots if root not in taken]
        halves = [root for root in rest if root in early], [root for root in rest if root not in early]
        return [component for half in halves for component in self._roots.components(half)]

    def _traffic(self, members: Sequence[Term]) -> int:
        return sum(map(size_in_bytes, self._roots.moved(members, self._grouping.outputs)))

    def _recomputing(self, root: Term, floor_us: float) -> _Move | None:
        """The move in which `root`, and the values that are as large, are computed by each of their readers.

        `floor_us` is that of the product alone.
        """
        grouping, roots = self._grouping, self._roots
        if not (values := self._as_large(root)):
            return None
        readers = self._sorted({*roots.readers_of(values)}.difference(values).union(grouping.outputs.keys() & values))
        if not (1 < len(readers) <= FEW_ROOTS and self._may_join({*values, *readers})):
            return None
        if not self._exact.isdisjoint(values) or self._gathers_from({*values, *readers}):
            return None
        # Each further reader of all its elements repeats the product, to save a store and two loads at most.
        is_repeated = sum(bool(product_in(reader)) or SMALLER * work_of(reader) >= size(root) for reader in readers) > 1
        most_saved_us = ideal_us(3 * size_in_bytes(root), 0, grouping.machine) + 2 * grouping.machine.launch_us
        if is_repeated and floor_us > most_saved_us and not grouping.rng:
            return None
        before = list(dict.fromkeys(self._group_of[each] for each in (*values, *readers)))
        units = self._with_epilogues(readers, values)
        rests = [rest for group in before for rest in self._rest(group, {*values, *chain(*units)})]
        key = tuple((old.search, *((root in values, root in readers) for root in old.roots)) for old in before)
        if key in self._losing:
            return None
        roots.inline(values, grouping.outputs)
        try:
            after = self._paired(list(map(grouping.plan, units)), list(map(grouping.plan, rests)))
            repeating = (group for group in after if not set(readers).isdisjoint(group.roots))
            choices = (group.search.found if grouping.rng else [group.search.sampled] for group in repeating)
            if not all(any(map(may_repeat_products, candidates)) for candidates in choices):
                raise Refusal(OTHER_ORDER)
            return self._costed(before, after, values) if self._can_run(after) else None
        except Refusal as refusal:
            self._losing[key] = str(refusal)
            return None
        finally:
            roots.restore(values, readers)

    @cached_property
    def _exact(self) -> set[Term]:
        """The values whose last bit shows, as in `x == max(x)`. A barrier only asks for the rounding as written."""
        return before_discontinuities([term for term in self._grouping.terms if term.head != _BARRIER])

    def _gathers_from(self, members: Collection[Term]) -> bool:
        """Whether one gathers from another. A product would be added up again for each pick, in another order."""
        for root in members:
            is_need = self._roots.needs[root].__contains__
            sources = [x.operands[0] for x in walk([root], is_need) if isinstance(x.head, Gather) and not is_need(x)]
            if any(term in members and term.operands for term in walk(sources, is_need)):
                return True
        return False

    def _with_epilogues(self, readers: Sequence[Term], values: Sequence[Term]) -> list[list[Term]]:
        """Each reader, and if it is a product, what follows it in its group."""
        placed, units = {*readers, *values}, [[reader] for reader in readers]
        for unit in (unit for unit in units if product_in(unit[0])):
            for root in unit:
                later = [x for x in self._roots.readers_of([root]) if self._group_of[x] is self._group_of[root]]
                unit += (x for x in later if x not in placed)
                placed.update(later)
        return units

    def _as_large(self, root: Term) -> list[Term]:
        """The values that are joined to `root`, if that is a product with a result larger than its operands."""
        roots = self._roots
        if root not in roots.materialized or not spreads(root):
            return []

        def is_large(term: Term) -> bool:
            is_fold = isinstance(term.head, Reduce | ShortSort) or is_partial(term)
            return term in roots.materialized and size(term) >= size(root) and not is_fold

        found = {root: None}
        for value in (pending := [root]):
            operands = () if product_in(value) else roots.needs[value]
            readers = [reader for reader in roots.readers.get(value, ()) if not product_in(reader)]
            pending += (new := [term for term in (*operands, *readers) if is_large(term) and term not in found])
            found |= dict.fromkeys(new)
            if len(found) > MOST_ROOTS:
                return []
        return self._sorted(found) if self._grouping.stored.isdisjoint(found) else []

    def _paired(self, groups: list[Group], others: list[Group]) -> list[Group]:
        """`groups`, merged while that gains, and `others`."""
        while True:
            best: tuple[float, list[Group]] = 0, groups
            for pair in combinations(groups, 2):
                with suppress(Refusal):
                    merged = self._grouping.plan([*pair[0].roots, *pair[1].roots])
                    after = [merged, *(group for group in groups if group not in pair)]
                    if (gain := self._grouping.gains(pair, [merged])) > best[0] and self._can_run([*after, *others]):
                        best = gain, after
            if best[1] is groups:
                return [*groups, *others]
            groups = best[1]

    def _can_run(self, groups: Sequence[Group]) -> bool:
        """Whether there is an order for all groups, if these take the place of the ones that have their roots."""
        new = {root: group for group in groups for root in group.roots}
        last = max(self._ranks[root] for root in new)

        def consumers(group: Group) -> list[Group]:
            readers = (reader for reader in self._roots.readers_of(group.roots) if self._ranks[reader] <= last)
            return [other for reader in readers if (other := new.get(reader) or self._group_of[reader]) is not group]

        try:
            postorder(groups, consumers)
        except CycleError:
            return False
        return True

    def _rank(self, groups: Collection[Group]) -> None:
        """Ranks new groups, and raises the ranks of those that follow them where that is needed."""
        grouping, ranks, new = self._grouping, self._ranks, set(groups)
        for group in (pending := postorder(groups, lambda each: [x for x in grouping.producers(each) if x in new])):
            rank = 1 + max((ranks[producer.roots[0]] for producer in grouping.producers(group)), default=0)
            if group in new or rank > ranks[group.roots[0]]:
                new.discard(group)
                ranks |= dict.fromkeys(group.roots, rank)
                pending += (x for x in grouping.consumers(group) if x not in new and ranks[x.roots[0]] <= rank)

    def _may_join(self, members: Collection[Term]) -> bool:
        groups = {self._group_of[root] for root in members}
        return all(self._grouping.pinned.isdisjoint(group.roots) for group in groups)

    def _is_with_product(self, root: Term) -> bool:
        return has_product(self._group_of[root])

    def _needs(self, members: Roots) -> list[Term]:
        needs = (need for root in self._sorted(members) for need in self._roots.needs[root])
        return [need for need in dict.fromkeys(needs) if need not in members]

    def _readers(self, members: Roots, values: Sequence[Term]) -> list[Term]:
        readers = (reader for value in values for reader in self._roots.readers.get(value, ()))
        return [reader for reader in dict.fromkeys(readers) if reader not in members]

    def _sorted(self, roots: Iterable[Term]) -> list[Term]:
        return sorted(roots, key=self._grouping.position.__getitem__)


def _is_narrow(root: Term) -> bool:
    """Whether `root` is a product with few rows or few columns."""
    if (term := product_in(root)) is None:
        return False
    if not isinstance(head := term.head, Contract):
        return True
    extents = head.extents(*(operand.shape for operand in term.operands))
    sides = {*head.left} - {*head.right}, {*head.right} - {*head.left}
    return min(typical(product(extents[label] for label in side)) for side in sides) <= NARROW
