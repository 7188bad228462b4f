"""Finds the classes that merges have made too large to match in.

Take a chain of 1,000 different steps that each cancel, such as `pad(x, k)[:n]`. It becomes one class with 1,000 nodes
and 1,000 users, and a pattern two ops deep would match every pair of them. So patterns do not look inside a class that
has more than `CLASS_SIZE_LIMIT` different nodes. Nodes differ if their heads, or those of their operands, do: equal
steps become one node when they merge, however many there are.
"""

CLASS_SIZE_LIMIT = 128


class ClassSizes:
    """A union-find of its own, since egglog reports a round's merges only together with the matches that follow.

    >>> sizes = ClassSizes()
    >>> for eclass in range(200):
    ...     sizes.add(eclass, (eclass,))
    >>> [eclass for eclass in range(1, 200) if sizes.merge(0, eclass)][0]
    128
    """

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._nodes: dict[int, set[tuple[int, ...]]] = {}

    def add(self, eclass: int, heads: tuple[int, ...]) -> None:
        """`heads` are those of a node and of its operands."""
        self._nodes.setdefault(self._find(eclass), set()).add(heads)

    def merge(self, a: int, b: int) -> bool:
        """Whether this joins two classes into one that is over the limit."""
        if (a := self._find(a)) == (b := self._find(b)):
            return False
        if len(self._nodes[a]) < len(self._nodes[b]):
            a, b = b, a
        self._parents[b] = a
        self._nodes[a] |= self._nodes.pop(b)
        return len(self._nodes[a]) > CLASS_SIZE_LIMIT

    def _find(self, eclass: int) -> int:
        while (parent := self._parents.get(eclass, eclass)) != eclass:
            self._parents[eclass] = self._parents.get(parent, parent)
            eclass = parent
        return eclass
