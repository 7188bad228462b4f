"""Tells when merges have made a class so crowded that matching in it would take quadratic time.

A chain of steps that each cancel, and all differ, becomes one class with a node and a user for each step. A pattern
two ops deep then matches every pair of them. Nodes count by their outline, which is their head and those of their
operands: steps that are all alike become one node as soon as they merge, however many there are.
"""

OUTLINES_IN_A_CLASS = 128


class Crowding:
    """A union-find of its own, since egglog tells of a round's merges only together with the matches that follow."""

    def __init__(self) -> None:
        self.is_crowded = False
        self._parents: dict[int, int] = {}
        self._outlines: dict[int, set[tuple[int, ...]]] = {}

    def add(self, eclass: int, outline: tuple[int, ...]) -> None:
        self._outlines.setdefault(self._find(eclass), set()).add(outline)

    def merge(self, a: int, b: int) -> None:
        a, b = self._find(a), self._find(b)
        if a != b and not self.is_crowded:
            self._parents[b] = a
            self._outlines[a] |= self._outlines.pop(b)
            self.is_crowded = len(self._outlines[a]) > OUTLINES_IN_A_CLASS

    def _find(self, eclass: int) -> int:
        while (parent := self._parents.get(eclass, eclass)) != eclass:
            self._parents[eclass] = self._parents.get(parent, parent)
            eclass = parent
        return eclass
