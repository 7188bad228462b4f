"""What has been put into the e-graph, in order. That order, and not egglog's, is the order of the result."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from egfuse.graph.terms import Component, Full, Head, Reduce, Type
from egfuse.rules.crowding import Crowding
from egfuse.rules.egraph import EClass, ENode
from egfuse.rules.engine import Row
from egfuse.rules.equation import spelling
from egfuse.rules.ranges import Range, range_of

T = TypeVar("T", bound=Hashable)


class Numbering(Generic[T]):
    def __init__(self) -> None:
        self.values: list[T] = []
        self._numbers: dict[T, int] = {}

    def __call__(self, value: T) -> int:
        number = self._numbers.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def apart(self, number: int) -> int:
        """A new number for the same value, which nothing else will be given."""
        self.values.append(self.values[number])
        return len(self.values) - 1


@dataclass(slots=True)
class Entry:
    head: int
    operands: tuple[int, ...]
    eclass: int
    rule: str | None
    preferred: bool = False


class Ledger:
    """Every class is made by one node, whose operands are older classes: so the first nodes never form a cycle."""

    def __init__(self) -> None:
        self.heads: Numbering[Head] = Numbering()
        self.types: Numbering[Type] = Numbering()
        self.entries: dict[tuple[int, tuple[int, ...]], Entry] = {}
        self.pending: list[Row] = []  # what egglog has not been told yet
        self.canonical: list[int] = []  # the least class that egglog has found each to be equal to
        self.type_of: list[int] = []
        self.crowding = Crowding()
        self._exact_heads: dict[int, int] = {}
        self._constants: set[int] = set()
        self._makers: list[Entry] = []
        self._ranges: list[Range] = []
        self._partial: set[int] = set()
        self._spellings: dict[tuple[int, int], tuple[str, str]] = {}

    def exact_head(self, head: Head) -> int:
        """The number of `head` where it stands before a jump.

        It is not the usual one, so such a node never shares a class with a twin that rules may approximate.
        """
        if (usual := self.heads(head)) not in self._exact_heads:
            self._exact_heads[usual] = self.heads.apart(usual)
        return self._exact_heads[usual]

    def is_exact_head(self, head: int) -> bool:
        return head in self._exact_heads.values()

    def add(self, head: int, operands: tuple[int, ...], type: int, rule: str | None, into: int | None = None) -> Entry:
        """The entry of a node, which is put `into` a class if one is given."""
        is_constant = not operands and isinstance(self.heads.values[head], Full)
        if is_constant and into is not None:
            # Two forms of a term may round to different constants. Were those shared with the literals that the user
            # wrote, 1 would come to equal 0.99999994 everywhere, and soon true would equal false.
            head = self.heads.apart(head)
        if (entry := self.entries.get((head, operands))) is not None:
            if into is not None:
                self.merge(entry.eclass, into)
            return entry
        entry = self.entries[head, operands] = Entry(head, operands, len(self._makers) if into is None else into, rule)
        if into is None:
            self._makers.append(entry)
            self.canonical.append(entry.eclass)
            self.type_of.append(type)
        self.crowding.add(entry.eclass, (head, *(self._makers[operand].head for operand in operands)))
        if is_constant:
            self._constants.add(entry.eclass)
        if (head, len(operands)) not in self._spellings:
            self._spellings[head, len(operands)] = spelling(self.heads.values[head], len(operands))
        constructor, tag = self._spellings[head, len(operands)]
        self.pending.append(
            Row("Sealed" if self._seal(entry) else constructor, tag, head, entry.eclass, type, *operands)
        )
        return entry

    def _seal(self, entry: Entry) -> bool:
        """Partial results mean nothing until the schedule shares out the work, so no rule may see them, or a use."""
        head, uses_partial = self.heads.values[entry.head], not self._partial.isdisjoint(entry.operands)
        if (isinstance(head, Reduce) and head.parts is not None) or (uses_partial and isinstance(head, Component)):
            self._partial.add(entry.eclass)
            return True
        return uses_partial

    def merge(self, a: int, b: int) -> None:
        if self.canonical[a] != self.canonical[b]:
            self.pending.append(Row("Same", "other", 0, a, self.type_of[a], b))
            self.crowding.merge(a, b)
            if self.is_constant(a) or self.is_constant(b):
                self._constants.update((a, b))

    def learn(self, merged: Iterable[tuple[int, ...]]) -> None:
        for eclass, least in merged:
            self.canonical[eclass] = least
            self.crowding.merge(eclass, least)
            if eclass in self._constants:
                self._constants.add(least)

    def is_constant(self, eclass: int) -> bool:
        return eclass in self._constants

    def prefer(self, eclass: int) -> None:
        self._makers[eclass].preferred = True

    def range(self, eclass: int) -> Range:
        for entry in self._makers[len(self._ranges) : eclass + 1]:
            result, *types = (self.types.values[self.type_of[i]] for i in (entry.eclass, *entry.operands))
            operands = [(self._ranges[i], type) for i, type in zip(entry.operands, types, strict=True)]
            self._ranges.append(range_of(self.heads.values[entry.head], result, operands))
        return self._ranges[eclass]

    def classes(self) -> tuple[tuple[EClass, ...], list[int]]:
        """The classes, and the position among them of each class number."""
        order = {eclass: position for position, eclass in enumerate(dict.fromkeys(self.canonical))}
        positions = [order[eclass] for eclass in self.canonical]
        nodes: list[dict[tuple[Head, tuple[int, ...]], ENode]] = [{} for _ in order]
        for entry in self.entries.values():
            position, operands = positions[entry.eclass], tuple([positions[i] for i in entry.operands])
            if entry.rule is not None and position in operands:
                continue
            node = ENode(self.heads.values[entry.head], operands, entry.rule, entry.preferred)
            known = nodes[position].setdefault((node.head, operands), node)
            if node.preferred:
                nodes[position][node.head, operands] = replace(known, preferred=True)
        grounded = _ground([list(found.values()) for found in nodes])
        types = (self.types.values[self.type_of[eclass]] for eclass in order)
        return tuple(EClass(type, tuple(found)) for type, found in zip(types, grounded, strict=True)), positions


def _ground(classes: list[list[ENode]]) -> list[list[ENode]]:
    """Leaves each class at most one preferred node, such that all of them can be chosen together with no cycle."""
    wanted = [[node for node in nodes if node.preferred] for nodes in classes]
    if not any(wanted):
        return classes
    wanted = [[node for node in nodes if node.rule is None] or nodes for nodes in wanted]  # a hand schedule leads
    candidates = [(position, node) for position, nodes in enumerate(classes) for node in wanted[position] or nodes]
    waiting = [len(set(node.operands)) for _, node in candidates]
    users: list[list[int]] = [[] for _ in classes]
    for number, (_, node) in enumerate(candidates):
        for operand in set(node.operands):
            users[operand].append(number)
    ready = [candidate for candidate, count in zip(candidates, waiting, strict=True) if not count]
    chosen: dict[int, ENode | None] = {}

    def choose(position: int, node: ENode | None) -> None:
        if position not in chosen:
            chosen[position] = node
            for number in users[position]:
                waiting[number] -= 1
                if not waiting[number]:
                    ready.append(candidates[number])

    for oldest in range(len(classes) + 1):
        while ready:
            choose(*ready.pop())
        if oldest < len(classes):
            choose(oldest, None)  # if it is still waiting, then for a cycle; its first node needs only older classes
    return [
        [replace(node, preferred=False) if node.preferred and node is not chosen[position] else node for node in nodes]
        for position, nodes in enumerate(classes)
    ]
