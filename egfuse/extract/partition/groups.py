"""Fusion groups: sets of roots that are computed by one loop body.

`Grouper` says whether some roots can be a group, and at what cost, or raises a `Refusal` with the reason. For example,
`sum(x, axis=1)` and `max(x, axis=1)` can, but a reduction in parts and the reduction of those parts cannot. The answer
is kept by structure, so it is worked out once, however many layers and variants have such a group.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

from egfuse.extract.buffers import Buffer
from egfuse.extract.decisions import Fields
from egfuse.extract.loops.body import OTHER_LOOPS, Body, Combine, Refusal
from egfuse.extract.loops.inline import Store, inline
from egfuse.extract.loops.sites import is_partial
from egfuse.extract.machines.description import Machine
from egfuse.extract.partition.hand_stages import Unbindable, orders
from egfuse.extract.partition.roots import FusionRoots
from egfuse.extract.partition.storage import Storage
from egfuse.extract.partition.structure import digest, structure
from egfuse.extract.schedule.family import Candidate, Family
from egfuse.extract.schedule.library import LibraryProduct
from egfuse.extract.schedule.search import Search, Searches
from egfuse.extract.schedule.tiling import Tiling
from egfuse.extract.terms.copies import is_stored_whole
from egfuse.extract.terms.precision import Precision
from egfuse.ir.bindings import Arrangement
from egfuse.ir.graph import Bound
from egfuse.ir.index import typical
from egfuse.ir.terms import Full, Input, ShortSort, Term, walk

FINISHED_LATER = "partial results can be finished only when all blocks have written theirs"
OTHER_ORDER = "off egfuse's tensor-core kernels, each would add up the product in another order"


def may_repeat_products(candidate: Candidate) -> bool:
    """Whether it may compute a product that another kernel computes too."""
    return not isinstance(candidate.schedule, Tiling | LibraryProduct)


@dataclass(frozen=True, eq=False)
class Group:
    """Roots that can be one body. That is all that the search for boundaries needs, so no body is built for them."""

    roots: tuple[Term, ...]
    terms: Sequence[Term]  # that it computes
    search: Search  # shared by all groups of this structure, so `search.body` may have another's buffers and terms

    def parts(self, candidate: Candidate) -> int:
        """How many partial results it stores under that schedule."""
        return typical(candidate.schedule.partial_results(self.search.body))


@dataclass(frozen=True, eq=False)
class BuiltGroup(Group):
    """A group that has been chosen, with its own body."""

    body: Body
    structure: Hashable = None
    imposed: Candidate | None = None  # at random, by tuning, or because later kernels count on its parts
    repeats_product: bool = False  # that another group computes too

    @property
    def key(self) -> str:
        return digest(self.structure)

    @property
    def candidates(self) -> list[Candidate]:
        """The first is the one to use."""
        return [self.imposed] if self.imposed else self.allowed

    @property
    def allowed(self) -> list[Candidate]:
        """The cheapest first."""
        return list(filter(may_repeat_products, self.search.ranked)) if self.repeats_product else self.search.ranked

    def find(self, fields: Fields) -> Candidate | None:
        """The cheapest schedule that has these fields, if it is allowed."""
        found = self.search.find(fields)
        return None if found and self.repeats_product and not may_repeat_products(found) else found

    @property
    def us(self) -> float:
        return self.candidates[0].estimate.us


G = TypeVar("G", bound=Group)


def producers(group: G, graph: FusionRoots, group_of: Mapping[Term, G]) -> list[G]:
    found = (group_of.get(need) for root in group.roots for need in graph.needs[root] if need in graph.materialized)
    return [other for other in dict.fromkeys(found) if other is not None and other is not group]


@dataclass(frozen=True)
class _Refused:
    reason: str
    culprit: int | None  # its position among the terms


class Learned(NamedTuple):
    """What a `SearchCache` has found, as data for another process."""

    findings: dict[Hashable, bytes]
    refusals: dict[Hashable, _Refused]


class SearchCache:
    """The searches and refusals of one graph, by structure. All its variants and neighbourhoods share this."""

    def __init__(self, machine: Machine, families: Sequence[Family]) -> None:
        self.machine, self.searches = machine, Searches(machine, families)
        self.verdicts: dict[Hashable, Search | _Refused] = {}

    def learned(self) -> Learned:
        refusals = {key: verdict for key, verdict in self.verdicts.items() if isinstance(verdict, _Refused)}
        return Learned(self.searches.findings(), refusals)

    def take(self, learned: Learned) -> None:
        self.searches.given |= learned.findings
        self.verdicts |= learned.refusals


@dataclass(frozen=True)
class _Subgraph:
    """The terms of one body, from what it stores down to what it loads."""

    terms: list[Term]
    stores: list[Store]
    sources: dict[Term, tuple[Buffer, ...]]
    stage: Term | None  # whose loops are bound by hand

    @property
    def computed(self) -> list[Term]:
        return [term for term in self.terms if term not in self.sources and not isinstance(term.head, Full)]

    def structure(self, layout: Callable[[Buffer], tuple[object, ...]]) -> Hashable:
        return structure(self.terms, self.sources, [(store.term, store.buffers) for store in self.stores], layout)


@dataclass(frozen=True)
class Grouper:
    """For one variant of the graph. `parts` is the number of partial results of each reduction that others read.

    Roots come operands first. `Refusal` is raised if they cannot be one body.
    """

    storage: Storage
    precision: Precision
    bound: Mapping[Term, Bound]
    cache: SearchCache
    _bodies: dict[Hashable, Body] = field(default_factory=dict)

    def group(self, roots: tuple[Term, ...], graph: FusionRoots, parts: Mapping[Term, int]) -> Group:
        subgraph = self._subgraph(roots, graph, parts)
        return Group(roots, subgraph.computed, self._search(subgraph))

    def built(self, roots: tuple[Term, ...], graph: FusionRoots, parts: Mapping[Term, int]) -> BuiltGroup:
        search = self._search(subgraph := self._subgraph(roots, graph, parts))
        body = self._inline(subgraph, search.body.bound)
        structure = subgraph.structure(lambda buffer: buffer.layout)
        return BuiltGroup(roots, body.terms, self.cache.searches[body], body, structure)

    def settled(self, group: BuiltGroup) -> BuiltGroup:
        """With the schedule fixed, and the buffers of its partial results sized for that."""
        chosen, sized = group.candidates[0], dict[Buffer, Buffer]()
        for root in filter(is_partial, group.roots):
            sized |= zip(self.storage.buffers(root, 1), self.storage.buffers(root, group.parts(chosen)), strict=True)
        writes = tuple(replace(write, buffer=sized.get(write.buffer, write.buffer)) for write in group.body.writes)
        return replace(group, body=replace(group.body, writes=writes), imposed=chosen)

    def _subgraph(self, roots: tuple[Term, ...], graph: FusionRoots, parts: Mapping[Term, int]) -> _Subgraph:
        storage, inside = self.storage, set(roots)
        if storage.slots and len({storage.slots[root] for root in roots}) > 1:
            raise Refusal("a call runs between them")
        if any(reader in inside for root in filter(is_partial, roots) for reader in graph.readers[root]):
            raise Refusal(FINISHED_LATER)
        if any(reader in inside for root in filter(is_stored_whole, roots) for reader in graph.readers.get(root, ())):
            raise Refusal("any block may write any element of a scatter, so what it reads and gives must be stored")
        if len(roots) > 1 and any(map(storage.copies_updated_argument, roots)):
            raise Refusal("an argument that is scattered into may need no copy")
        stores: list[Store] = []
        for root in roots:
            stores += storage.outputs.get(root, ())
            is_read = root in graph.materialized and any(reader not in inside for reader in graph.readers.get(root, ()))
            if is_read and (store := Store(root, storage.buffers(root, int(is_partial(root))))) not in stores:
                stores.append(store)
        if not stores:
            raise Refusal("nothing needs it")

        def is_loaded(term: Term) -> bool:
            return isinstance(term.head, Input) or (term in graph.materialized and term not in inside)

        terms = walk(roots, is_loaded)
        sources = {term: storage.buffers(term, parts.get(term, 0)) for term in filter(is_loaded, terms)}
        return _Subgraph(terms, stores, sources, next(filter(self.bound.__contains__, roots), None))

    def _search(self, subgraph: _Subgraph) -> Search:
        if subgraph.stage is not None:
            return self._search_by_hand(subgraph, self.bound[subgraph.stage])
        key = (
            subgraph.structure(lambda buffer: buffer.geometry),
            *(self.precision.facts(term) for term in subgraph.terms if term not in subgraph.sources),
        )
        if (verdict := self.cache.verdicts.get(key)) is None:
            try:
                verdict = self._feasible(self._inline(subgraph))
            except Refusal as refusal:
                verdict = _Refused(str(refusal), subgraph.terms.index(refusal.culprit) if refusal.culprit else None)
            self.cache.verdicts[key] = verdict
        if isinstance(verdict, _Refused):
            raise Refusal(verdict.reason, None if verdict.culprit is None else subgraph.terms[verdict.culprit])
        return verdict

    def _feasible(self, body: Body) -> Search:
        is_in_parts = any(isinstance(c.kind, Combine) and c.kind.partial for c in body.combines)
        if is_in_parts and body.carried and not body.is_divisible:
            raise Refusal("a reduction that needs a whole team cannot be shared out in parts")
        if math.isinf((search := self.cache.searches[body]).rough_us):
            if any(isinstance(term.head, ShortSort) for term in body.terms):
                raise Refusal("a kernel that sorts must hold whole rows, and do nothing across them")
            if not body.is_flat:
                raise Refusal("only tensor cores run such a nest of products, and no tile of theirs holds this one")
            raise Refusal("no schedule fits the machine: too much would have to stay in registers")
        return search

    def _search_by_hand(self, subgraph: _Subgraph, bound: Bound) -> Search:
        """For the first arrangement of the bound loops that some schedule obeys."""
        reason = OTHER_LOOPS
        for arrangement in bound.arrangements:
            body = self._inline(subgraph, arrangement)
            try:
                return self.cache.searches[body]
            except Refusal as refusal:
                reason = str(refusal) if reason == OTHER_LOOPS else reason
        raise Unbindable(bound, reason)

    def _inline(self, subgraph: _Subgraph, arrangement: Arrangement | None = None) -> Body:
        if arrangement is None or subgraph.stage is None:
            if (key := (*subgraph.stores, *subgraph.sources.items())) not in self._bodies:
                self._bodies[key] = inline(subgraph.stores, subgraph.sources.get, self.precision)
            return self._bodies[key]
        body = inline(
            subgraph.stores, subgraph.sources.get, self.precision, partial(orders, subgraph.stage, arrangement)
        )
        return replace(body, bound=arrangement)
