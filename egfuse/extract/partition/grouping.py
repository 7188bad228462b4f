"""A division of the fusion roots into groups, as the search for boundaries changes it."""

import math
import random
from collections.abc import Collection, Iterable

from egfuse.extract.loops.sites import is_partial
from egfuse.extract.partition.groups import Group, Grouper, producers
from egfuse.extract.partition.roots import FusionRoots, product_in
from egfuse.extract.schedule.library import LibraryProduct
from egfuse.extract.terms.copies import is_stored_whole
from egfuse.ir.terms import Contract, Term, walk

MOST_ROOTS = 40  # in a kernel; it keeps the search linear in the size of the graph
# The most that a random change may multiply the estimate by. Without a limit it could put two sorts in one kernel, and
# repeat each for every row of the other.
MOST_SLOWDOWN = 100


class Grouping:
    def __init__(
        self, grouper: Grouper, pinned: Collection[Term], rng: random.Random | None, stored: Collection[Term]
    ) -> None:
        """`pinned` terms are stored too, each by a different group. With `rng`, a change gains or loses at random."""
        self.grouper, self.machine, self.rng = grouper, grouper.cache.machine, rng
        self.outputs = grouper.storage.outputs
        self.terms = walk(self.outputs)
        self.position = {term: position for position, term in enumerate(self.terms)}
        self.pinned = {term for term in pinned if term in self.position and term.operands and 0 not in term.shape}
        self.stored = {*stored, *self.pinned, *filter(is_stored_whole, self.terms)}  # and those too costly to inline

    def start(self, roots: FusionRoots) -> None:
        """With no groups yet."""
        self.roots = roots
        self.group_of: dict[Term, Group] = {}
        self.refusals: dict[tuple[Term, Term], str] = {}  # for a root of each of two groups
        self.parts: dict[Term, int] = {}

    def plan(self, members: Iterable[Term]) -> Group:
        """Raises `Refusal` if they cannot be one body."""
        return self.grouper.group(tuple(sorted(members, key=self.position.__getitem__)), self.roots, self.parts)

    def adopt(self, group: Group) -> None:
        self.group_of |= dict.fromkeys(group.roots, group)
        for root in filter(is_partial, group.roots):
            self.parts[root] = group.parts(group.search.sampled)

    def gains(self, before: Iterable[Group], after: Iterable[Group]) -> float:
        old, new = (sum(group.search.rough_us for group in groups) for groups in (before, after))
        return self.rng.random() - 0.25 if self.rng and new <= MOST_SLOWDOWN * old else old - new

    def producers(self, group: Group) -> list[Group]:
        return producers(group, self.roots, self.group_of)

    def consumers(self, group: Group) -> list[Group]:
        found = dict.fromkeys(map(self.group_of.get, self.roots.readers_of(group.roots)))
        return [other for other in found if other and other is not group]


def library_lead_us(group: Group) -> float:
    """The time that `group` loses if it takes work that the array library's product cannot do."""
    if not isinstance(group.search.sampled.schedule, LibraryProduct):
        return 0
    own = (each.estimate.us for each in group.search.found if not isinstance(each.schedule, LibraryProduct))
    return min(own, default=math.inf) - group.search.rough_us


def has_product(group: Group) -> bool:
    return any(map(product_in, group.roots)) or any(isinstance(term.head, Contract) for term in group.terms)
