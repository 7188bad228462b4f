"""Finds the loops of a kernel: the common refinement of the index spaces of everything in it.

Each store and each reduction starts with loops of its own. A loop is split where a reshape divides it, and two
loops become one where they index one tensor alike. A loop is reversed if a scan would run against it. All these only
rename index spaces, so none can make a result wrong; they decide what can share a pass.

Reading a 6 x 4 tensor as a vector of 24 splits the vector's loop in two, and no division is left:

>>> space = LoopSpace()
>>> i = space.fresh(24)
>>> [loop.extent for loop in space.loops_in([space.refine(i // 4), space.refine(i % 4)])]
[6, 4]
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import count

from egfuse.extract.loops.body import Pick
from egfuse.ir.index import (
    Atom,
    Expr,
    Index,
    Loop,
    Quotient,
    Remainder,
    Symbol,
    Variable,
    exact_quotient,
    flatten,
    interval,
    polynomial,
    product,
    row_major,
    substitute,
    terms_of,
    typical,
    unflatten,
    variables,
)


@lru_cache(maxsize=1 << 14)
def strides_in(index: Index) -> Mapping[Loop, Index | None]:
    """How far a step of each loop moves `index`: None if not by a fixed amount."""
    strides: dict[Loop, Index | None] = {}
    tangled: set[Variable] = set()
    for atoms, scale in () if isinstance(index, int) else index.ordered:
        moving = [atom for atom in atoms if not all(isinstance(v, Symbol) for v in atom.variables)]
        match moving:
            case [Loop() as loop]:
                rest = tuple(atom for atom in atoms if atom != loop)
                strides[loop] = (strides.get(loop) or 0) + polynomial({rest: scale})
            case _:
                tangled.update(v for atom in moving for v in atom.variables)
    return strides | {v: None for v in sorted(tangled) if isinstance(v, Loop)}


@lru_cache(maxsize=1 << 14)
def _loops_and_picks(index: Index) -> tuple[Mapping[Loop, None], Sequence[Pick]]:
    """The loops with the longest strides come first."""
    strides = strides_in(index)
    loops = sorted(strides, key=lambda loop: -abs(typical(strides[loop] or 0)))
    return dict.fromkeys(loops), sorted(v for v in variables(index) if isinstance(v, Pick))


def multiple_of(index: Index) -> int:
    """The largest number that `index` is plainly a multiple of; 0 for 0."""
    return math.gcd(*terms_of(index).values())


def size_of(loops: Iterable[Loop]) -> Index:
    return product(loop.extent for loop in loops)


def position_in(loops: Sequence[Loop], index: Iterable[Index] | None = None) -> Index:
    """How far along `loops`, flattened, `index` is; by default, the loops' own counters."""
    counters = (loop.expr for loop in loops) if index is None else index
    return flatten(counters, row_major(tuple(loop.extent for loop in loops)))


def index_at(loops: Sequence[Loop], position: Index) -> dict[Variable, Index]:
    """The inverse of `position_in`."""
    return dict(zip(loops, unflatten(position, tuple(loop.extent for loop in loops)), strict=True))


class LoopSpace:
    def __init__(self) -> None:
        self.scopes: list[tuple[Index, ...]] = []  # index spaces: the loops of one run independently of each other
        self.kept: Collection[Index] = ()  # the indices whose values `merge` has kept
        self._replaced: dict[Variable, Index] = {}  # by splits and unifications
        self._merges: list[dict[Variable, Index]] = []
        self._member_of: dict[Loop, set[int]] = {}
        self._pick_indices: dict[Pick, tuple[Index, ...]] = {}
        self._numbers = count()
        self._resolved: dict[Index, Index] = {}  # since the last change of loops

    def fresh(self, extent: Index) -> Index:
        return 0 if extent == 1 else self._new(extent, set()).expr

    def pick(self, extent: Index, index: tuple[Index, ...]) -> Pick:
        """A variable for data that is read at `index`."""
        pick = Pick(f"pick{next(self._numbers)}", extent)
        self._pick_indices[pick] = index
        return pick

    def open_scope(self, index: tuple[Index, ...]) -> None:
        for loop in self.loops_in(index):
            self._member_of[loop].add(len(self.scopes))
        self.scopes.append(index)

    def resolve(self, index: Index) -> Index:
        """`index` over the loops that have not been split, merged or unified."""
        if isinstance(index, int):
            return index
        if (resolved := self._resolved.get(index)) is None:
            resolved = self._resolved[index] = self._resolve(index)
        return resolved

    def _replace(self, loop: Loop, index: Index) -> None:
        self._replaced[loop] = index
        self._resolved.clear()

    def _resolve(self, index: Index) -> Index:
        while stale := [variable for variable in variables(index) if variable in self._replaced]:
            for variable in stale:  # halves the chain of replacements, as a union-find does
                self._replaced[variable] = self._step(self._replaced[variable])
            index = self._step(index)
        # A merged loop is longer than the inner one that it replaces, so all that rests on that bound is done first.
        for merge in self._merges:
            index = substitute(index, merge)
        return index

    def _step(self, index: Index) -> Index:
        values = {v: self._replaced[v] for v in variables(index) if v in self._replaced}
        return substitute(index, values) if values else index

    def loops_in(self, index: Iterable[Index]) -> list[Loop]:
        """The loops that `index` depends on, the outer first."""
        found: dict[Loop, None] = {}
        pending = list(index)
        for expression in pending:
            loops, picks = _loops_and_picks(self.resolve(expression))
            found |= loops
            for pick in picks:
                pending.extend(i for i in self._pick_indices[pick] if i not in pending)
        return list(found)

    def refine(self, index: Index) -> Index:
        """`index`, with loops split so that as few divisions as possible are left in it."""
        while isinstance(index := self.resolve(index), Expr) and index.depth and self._split_for(index):
            pass
        return index

    def unify(self, a: Index, b: Index) -> None:
        """Makes the loops of `a` and `b` the same where they take the same steps."""
        while self._unify_one(strides_in(self.resolve(a)), strides_in(self.resolve(b))):
            pass

    def turn(self, index: Index) -> None:
        """Reverses each loop along which `index` falls."""
        for loop, stride in strides_in(self.resolve(index)).items():
            if stride is not None and typical(stride) < 0:
                self._replace(loop, loop.extent - 1 - self._new(loop.extent, self._member_of[loop]).expr)

    def align(self) -> list[Loop] | None:
        """Matches the loops that share no tensor by their extents. Gives all loops, if one scope now has them all."""
        # Loop by loop, since one whose typical extent is 0 must not make its scope look smaller than a part of it.
        sizes = [math.prod(typical(loop.extent) for loop in self.loops_in(scope)) for scope in self.scopes]
        main = self.scopes[max(range(len(sizes)), key=lambda number: (sizes[number], number))]
        for scope in reversed(self.scopes):
            ours, theirs = self.loops_in(scope), self.loops_in(main)
            extra, free = [v for v in ours if v not in theirs], [v for v in theirs if v not in ours]
            if extra and size_of(extra) == size_of(free):
                self.unify(position_in(free), position_in(extra))
                continue
            for loop in extra:
                if (equal := next((v for v in reversed(free) if v.extent == loop.extent), None)) is not None:
                    free.remove(equal)
                    self.unify(equal.expr, loop.expr)
        loops = self.loops_in(main)
        return loops if all(set(self.loops_in(scope)) <= set(loops) for scope in self.scopes) else None

    def merge(self, loops: list[Loop], indices: Sequence[Index], sets: Sequence[Sequence[Index]]) -> list[Loop]:
        """Makes one loop of any two that are contiguous in all `indices`, and together in or out of all `sets`."""
        self.kept = dict.fromkeys(indices)
        strides = [strides_in(self.resolve(index)) for index in self.kept]
        members = [set(self.loops_in(index)) for index in sets]
        loops = list(loops)

        def contiguous(outer: Loop, inner: Loop) -> bool:
            steps = ((s.get(outer, 0), s.get(inner, 0)) for s in strides)
            return all((outer in m) == (inner in m) for m in members) and all(
                big is not None and small is not None and big == small * inner.extent for big, small in steps
            )

        while pair := next(((a, b) for a in loops for b in loops if a != b and contiguous(a, b)), None):
            outer, inner = pair
            merged = self._new(outer.extent * inner.extent, set())
            self._merges.append({outer: 0, inner: merged.expr})
            self._resolved.clear()
            loops = [merged if loop == inner else loop for loop in loops if loop != outer]
            strides = [{**s, merged: s.get(inner, 0)} for s in strides]
            members = [m | {merged} if inner in m else m for m in members]
        return loops

    def _new(self, extent: Index, scopes: set[int]) -> Loop:
        loop = Loop(f"l{next(self._numbers):03}", extent)
        self._member_of[loop] = set(scopes)
        return loop

    def _split(self, loop: Loop, inner: Index | None) -> bool:
        if inner is None or (outer := exact_quotient(loop.extent, inner)) is None:
            return False
        if 1 in (inner, outer) or min(interval(inner)[0], interval(outer)[0]) < 1:
            return False
        scopes = self._member_of[loop]
        self._replace(loop, self._new(outer, scopes).expr * inner + self._new(inner, scopes).expr)
        return True

    def _split_for(self, index: Index) -> bool:
        pending, seen = [index], set[Atom]()  # a reshape of a transpose holds its operand's index twice
        for expression in pending:
            for atom in sorted({atom for atoms in terms_of(expression) for atom in atoms} - seen):
                seen.add(atom)
                pending.extend(atom.operands)
                if isinstance(atom, Quotient | Remainder):
                    dividend, divisor = atom.operands
                    for loop, stride in strides_in(dividend).items():
                        step = stride if stride is None or typical(stride) > 0 else -stride
                        if step is not None and self._split(loop, exact_quotient(divisor, step)):
                            return True
        return False

    def _unify_one(self, ours: Mapping[Loop, Index | None], theirs: Mapping[Loop, Index | None]) -> bool:
        for a, stride in ours.items():
            for b, other in theirs.items():
                if stride is None or stride != other or a in theirs or b in ours:
                    continue
                if self._member_of[a] & self._member_of[b]:
                    continue
                if a.extent == b.extent:
                    self._member_of[a] |= self._member_of[b]
                    self._replace(b, a.expr)
                    return True
                if self._split(a, b.extent) or self._split(b, a.extent):
                    return True
        return False
