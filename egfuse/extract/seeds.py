"""The terms at which a kernel may end, and which of them each one reads.

A seed is a term that may be stored: a root, a reduction, or a value that several seeds share. All else is inlined.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby

from egfuse.extract.copies import is_stored_whole
from egfuse.extract.sites import is_partial
from egfuse.graph.index import product, typical
from egfuse.graph.terms import Cast, Component, Full, Gather, Input, Iota, Reduce, Term, View, postorder, walk, whole_of

FEW_SEEDS = 8
SMALLER = 8  # times: a read so much smaller than a seed's work has no part in its time


class Seeds:
    def __init__(self, seeds: Iterable[Term], visible: Iterable[Term]) -> None:
        """`seeds` come operands first. Other kernels load the `visible` ones, and compute the rest again."""
        self.visible = set(visible)
        self.needs: dict[Term, list[Term]] = {}  # the visible seeds and inputs that each seed reads
        self.readers: dict[Term, list[Term]] = {}
        for seed in seeds:
            self._link(seed)

    @staticmethod
    def among(terms: Sequence[Term], roots: Collection[Term], stored: Collection[Term]) -> Seeds:
        """With all that is worth storing visible, and what must be `stored`."""
        owners: dict[Term, Term | None] = {}  # the one seed that computes a term; None if there are several
        seeds, visible = [], set()
        for term in reversed(terms):
            if term not in owners and term not in roots:
                continue
            is_root, is_shared = term in roots, owners.get(term, term) is None
            is_worth_storing = isinstance(term.head, Reduce) or (not _is_cheap(term) and (is_shared or is_root))
            if (is_worth_storing and 0 not in term.shape) or term in stored:
                visible.add(term)
            owner = owners.get(term)
            if term in visible or is_root:
                seeds.append(term)
                owner = term if term in visible or term not in owners else None
            for operand in term.operands if 0 not in term.shape else ():
                is_spread = isinstance(term.head, View | Gather) and size(term) > 2 * size(operand)
                owners[operand] = owner if owners.get(operand, owner) is owner and not is_spread else None
        return Seeds(reversed(seeds), visible)

    def set_visible(self, seed: Term, is_visible: bool, readers: Iterable[Term]) -> None:
        """`readers` are those that read `seed` when it is visible."""
        (self.visible.add if is_visible else self.visible.discard)(seed)
        for reader in readers:
            self._link(reader)

    def remove(self, seed: Term) -> None:
        for need in self.needs.pop(seed):
            self.readers[need].remove(seed)

    def _link(self, seed: Term) -> None:
        for need in self.needs.get(seed, ()):
            self.readers[need].remove(seed)

        def is_leaf(term: Term) -> bool:
            return isinstance(term.head, Input) or (term in self.visible and term is not seed)

        reached = walk([seed], lambda term: is_leaf(term) or 0 in term.shape)
        self.needs[seed] = [term for term in reached if is_leaf(term)]
        for need in self.needs[seed]:
            self.readers.setdefault(need, []).append(seed)

    def stages(self) -> list[list[Term]]:
        """The seeds, by how many whole kernels must end before them."""
        depth: dict[Term, int] = {}
        for seed, needs in self.needs.items():
            depth[seed] = max(
                (depth.get(need, 0) + (is_partial(need) or is_stored_whole(need)) for need in needs), default=0
            )
        return [list(seeds) for _, seeds in groupby(sorted(depth, key=depth.__getitem__), depth.__getitem__)]

    def main_reads(self, seed: Term) -> list[Term]:
        """Those that it would pay to share with a sibling."""
        return [need for need in self.needs[seed] if SMALLER * size(need) >= _work(seed)]

    def components(self, run: Sequence[Term]) -> list[list[Term]]:
        """`run` in pieces, between which no seed reads another or shares a main read."""
        inside = set(run)
        return connected(run, lambda seed: (*self.main_reads(seed), *filter(inside.__contains__, self.needs[seed])))

    def cut(self, run: Sequence[Term]) -> list[list[Term]]:
        """`run` in pieces that can go one after another: its largest seeds apart from the others, or else halves."""
        inside, most = set(run), max(map(_work, run))
        read = inside & self.visible  # not an input that is also a root
        large = [seed for seed in run if _work(seed) == most]

        def with_readers(seeds: Iterable[Term]) -> set[Term]:
            return set(postorder(seeds, lambda s: [r for r in self.readers.get(s, ()) if r in inside and s in read]))

        late = with_readers(large)
        if len(large) > FEW_SEEDS:  # halves would still mix the reductions of rows with those of columns
            alike = [seed for seed in large if _domain(seed) == _domain(large[-1])]
            if len(alike) < len(large) and len((apart := with_readers(alike)).intersection(large)) == len(alike):
                late = apart
        if late == inside:
            late = inside.difference(postorder(large, lambda seed: [s for s in self.needs[seed] if s in read]))
        late = late or set(run[len(run) // 2 :])
        halves = [seed for seed in run if seed not in late], [seed for seed in run if seed in late]
        return [piece for half in halves for piece in self.components(half)]


def connected(terms: Sequence[Term], reads: Callable[[Term], Iterable[Term]]) -> list[list[Term]]:
    """`terms` in their order, in pieces between which none reads another, and none shares a read."""
    near: dict[Term, list[Term]] = {term: [] for term in terms}
    for term in terms:
        for read in reads(term):
            near[term].append(read)
            near.setdefault(read, []).append(term)
    first_of: dict[Term, Term] = {}
    pieces: dict[Term, list[Term]] = {}
    for term in terms:
        for reached in (pending := [term]):
            if reached not in first_of:
                first_of[reached] = term
                pending += near[reached]
        pieces.setdefault(first_of[term], []).append(term)
    return list(pieces.values())


def size(term: Term) -> int:
    return typical(product(term.shape))


def _work(seed: Term) -> int:
    """The elements that computing it visits. There are few parts to a reduction, however many they prove to be."""
    if not isinstance(seed.head, Reduce):
        return size(seed)
    operand = seed.operands[0]
    return size(seed if is_partial(whole_of(operand)) else operand)


def _domain(seed: Term) -> object:
    return (seed.operands[0].shape, seed.head.axes) if isinstance(seed.head, Reduce) else seed.shape


def _is_cheap(term: Term) -> bool:
    """Whether reading what `term` is made from is as good as reading `term`."""
    if isinstance(term.head, Cast):
        return term.dtype.itemsize >= term.operands[0].dtype.itemsize
    return isinstance(term.head, Input | Full | Iota | View | Component)
