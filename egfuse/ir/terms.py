"""Terms: the tensors of a fusion, and the nodes of its e-graph.

A term is a head and its operands. Its type is derived from them. Equal terms are one object, so `is` compares
them, in constant time at any depth. Nothing is implicit: the operands of a pointwise op have one shape and dtype.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from graphlib import CycleError
from threading import Lock
from typing import TypeAlias, TypeVar
from weakref import WeakValueDictionary

from egfuse.ir.dtypes import DType, Number, bool_, int64
from egfuse.ir.index import Coordinate, Index, Variable, substitute
from egfuse.ir.monoids import MONOIDS
from egfuse.ir.ops import OPS
from egfuse.ir.scans import SCANS
from egfuse.support.errors import Error

Shape: TypeAlias = tuple[Index, ...]
Node = TypeVar("Node")
Value = TypeVar("Value")


@cache
def _axes(rank: int) -> tuple[Coordinate, ...]:
    return tuple(map(Coordinate, range(rank)))


@cache
def coordinates(rank: int) -> tuple[Index, ...]:
    return tuple(axis.expr for axis in _axes(rank))


def at(expression: Index, index: Sequence[Index]) -> Index:
    """An expression over coordinates, at one index."""
    values: dict[Variable, Index] = dict(zip(_axes(len(index)), index, strict=True))
    return substitute(expression, values)


@dataclass(frozen=True)
class IndexMap:
    """For each element of a tensor of `shape`, where it lies in another: one expression over coordinates an axis."""

    shape: Shape
    index: tuple[Index, ...]

    def __call__(self, index: Sequence[Index]) -> tuple[Index, ...]:
        values: dict[Variable, Index] = dict(zip(_axes(len(index)), index, strict=True))
        return tuple(substitute(expression, values) for expression in self.index)


@dataclass(frozen=True)
class Input:
    """The argument at `position`. A `scalar` is a number, passed by value, with the shape ()."""

    position: int
    shape: Shape
    dtype: DType
    scalar: bool = False


@dataclass(frozen=True)
class Full:
    shape: Shape
    dtype: DType
    bits: int

    @property
    def value(self) -> Number:
        return self.dtype.from_bits(self.bits)


@dataclass(frozen=True)
class Iota:
    """The int64 tensor whose elements are `value`, an expression over its coordinates and the symbols."""

    shape: Shape
    value: Index


@dataclass(frozen=True)
class Pointwise:
    op: str


@dataclass(frozen=True)
class Cast:
    dtype: DType


@dataclass(frozen=True)
class View:
    """`result[i] = operand[map(i)]`, which is in range for every `i`."""

    map: IndexMap


@dataclass(frozen=True)
class Gather:
    """An indirect view of `(source, picks)`, where the integers `picks` have the result's shape.

    `result[i] = source[map(*i, pick)]`: the map has one more coordinate than the result has axes. `pick` is
    `picks[i]`, plus `extent` if it is negative, then clamped into `[0, extent)`; the result is 0 if `extent` is.
    So a gather never leaves its source. To raise on a bad index is the job of the fusion's `Check`.
    """

    map: IndexMap
    extent: Index


@dataclass(frozen=True)
class Scatter:
    """Of `(base, picks, values)`: `base`, with each `values[i]` stored at `map(*i, pick)`, or combined there by `op`.

    `pick` is `picks[i]`, plus `extent` if it is negative. A value whose pick is then outside `[0, extent)` is
    dropped. Values that meet arrive in any order. Only dtypes of 32 bits or more are combined.
    """

    map: IndexMap
    extent: Index
    op: str | None = None  # "add", "multiply", "maximum" or "minimum"


@dataclass(frozen=True)
class Scan:
    """Each element is the state of those up to it along `axis`, under a monoid of `ir/scans.py`.

    It has one operand, and gives one value, for each value of the state. With `block`, the axis is cut into blocks of
    that length, of which the last may be short. Each is scanned from a state of its own, its seed: as many further
    operands have those, with one element for each block along `axis`.
    """

    axis: int
    monoid: str = "sum"
    block: int = 0


@dataclass(frozen=True)
class Sort:
    """The first `count` elements of each row along the last axis, in order, and their int64 positions in it.

    Equal elements keep their order, except that the values may have 0.0 and -0.0 either way round. A NaN is the
    largest. Only a fusion holds one: specialization expands it (`sorts.py`).
    """

    count: Index
    descending: bool


@dataclass(frozen=True)
class ShortSort:
    """The same for rows that fit on chip. It has the values, or the values and their positions, and gives as many.

    Equal values are in the order of their positions, which are not negative and leave one more bit unused. A row
    that is `bitonic` first goes in the wanted order and then against it; its length, and `count`, is one power of 2.
    """

    count: Index
    descending: bool
    bitonic: bool = False


@dataclass(frozen=True)
class Search:
    """Of `(edges, values)`: for each value, how many of its row of sorted edges are smaller; if `right`, no larger.

    The rows run along the last axis of `edges`, and its other axes are the first of `values`. A NaN is the largest.
    Only a fusion holds one.
    """

    right: bool


@dataclass(frozen=True)
class Copy:
    """Its operand, in memory of its own. Only extraction makes one; `number` tells equal ones apart."""

    number: int


@dataclass(frozen=True)
class Select:
    """`result[i] = a[then(i)] if condition(i) >= 0 else b[otherwise(i)]`. The side not taken is not read."""

    condition: Index
    then: IndexMap
    otherwise: IndexMap


@dataclass(frozen=True)
class Reduce:
    """Folds `axes` (ascending) away. It has one operand, and gives one value, for each value of the monoid's state.

    With `parts`, a symbol that the schedule binds, the result has a new first axis of that extent, and holds
    partial results. How the elements are shared out among them is the schedule's choice too, so all that may be
    done with them is to reduce that axis. Operands are never narrow floats.
    """

    monoid: str
    axes: tuple[int, ...]
    parts: Index | None = None


@dataclass(frozen=True)
class Contract:
    """A sum of products of two operands, as in `einsum`: `a @ b` is `Contract((0, 2), (2, 1), 2)`.

    `left` and `right` label the axes of each operand, none twice. Labels below `rank` are the result's axes. The others
    count on from there, are in both operands, and are summed. Narrow floats are multiplied and added in float32, which
    is then the result's dtype. `parts` is as in `Reduce`.
    """

    left: tuple[int, ...]
    right: tuple[int, ...]
    rank: int
    parts: Index | None = None

    def extents(self, left: Shape, right: Shape) -> Shape:
        """The extent of each label, for operands of these shapes."""
        found = dict(zip((*self.left, *self.right), (*left, *right), strict=True))
        return tuple(found[label] for label in range(len(found)))


@dataclass(frozen=True)
class Component:
    """One value of a sort, or of a reduction or a scan whose monoid has several."""

    position: int


Head: TypeAlias = (
    Input | Full | Iota | Pointwise | Cast | View | Gather | Scatter | Scan | Copy | Select | Reduce | Contract
    | Component | Sort | ShortSort | Search
)  # fmt: skip


@dataclass(frozen=True)
class Type:
    shape: Shape
    dtypes: tuple[DType, ...]  # one, except for a reduction or a scan whose monoid has several values

    def __str__(self) -> str:
        return f"{'/'.join(map(str, self.dtypes))}{list(self.shape)}"


def infer(head: Head, operands: Sequence[Type]) -> Type:
    """The type of `head` applied to operands of these types."""

    def require(holds: bool, what: str) -> None:
        if not holds:
            raise Error(f"{head} needs {what}, and got ({', '.join(map(str, operands))})")

    dtypes = [operand.dtypes[0] for operand in operands]
    shapes = [operand.shape for operand in operands]
    require(isinstance(head, Component) or all(len(t.dtypes) == 1 for t in operands), "tensors as operands")
    match head:
        case Input(shape=shape, dtype=dtype) | Full(shape=shape, dtype=dtype):
            require(not operands, "no operands")
            return Type(shape, (dtype,))
        case Iota(shape=shape):
            require(not operands, "no operands")
            return Type(shape, (int64,))
        case Pointwise(op=name):
            op = OPS[name]
            require(len(operands) == op.arity and len(set(shapes)) == 1, f"{op.arity} operands of one shape")
            require(name != "where" or dtypes.pop(0) is bool_, "a bool condition")
            require(len(set(dtypes)) == 1 and dtypes[0].number_kind in op.kinds, f"one {' or '.join(op.kinds)} dtype")
            return Type(shapes[0], (bool_ if op.predicate else dtypes[0],))
        case Cast(dtype=dtype):
            require(len(operands) == 1, "one operand")
            return Type(shapes[0], (dtype,))
        case View(map=mapping):
            require([len(mapping.index)] == [*map(len, shapes)], "one operand, of the map's rank")
            return Type(mapping.shape, (dtypes[0],))
        case Gather(map=mapping):
            require(len(operands) == 2 and len(mapping.index) == len(shapes[0]), "a source of the map's rank")
            require(dtypes[1].is_integer and shapes[1] == mapping.shape, "integer picks of the map's shape")
            return Type(mapping.shape, (dtypes[0],))
        case Scatter(map=mapping, op=combine):
            require(len(operands) == 3 and len(mapping.index) == len(shapes[0]), "a base of the map's rank")
            require(dtypes[1].is_integer and shapes[1] == mapping.shape, "integer picks of the map's shape")
            require(dtypes[2] is dtypes[0] and shapes[2] == mapping.shape, "values like the base, of the map's shape")
            require(not combine or dtypes[0].itemsize >= 4, "a dtype of 32 bits or more")
            return operands[0]
        case Scan(axis, monoid, block):
            size = SCANS[monoid].size
            require(
                len(operands) == size * (2 if block else 1) and len(set(shapes[:size])) == 1, "a state of one shape"
            )
            require(0 <= axis < len(shapes[0]), "an operand that has that axis")
            require(not any(d is bool_ or d.is_narrow for d in dtypes), "integers, or floats of 32 bits or more")
            require(size == 1 or (dtypes[0].is_float and len(set(dtypes)) == 1), "floats of one dtype")
            if block:
                seeds = (*shapes[0][:axis], (shapes[0][axis] - 1) // block + 1, *shapes[0][axis + 1 :])
                require(set(shapes[size:]) == {seeds} and dtypes[size:] == dtypes[:size], "a seed for each block")
            return Type(shapes[0], tuple(dtypes[:size]))
        case Sort(count=count):
            require(len(operands) == 1 and len(shapes[0]) > 0, "one operand, with an axis")
            return Type((*shapes[0][:-1], count), (dtypes[0], int64))
        case ShortSort(count=count):
            require(len(operands) in (1, 2) and len(set(shapes)) == 1, "values, and perhaps positions of that shape")
            return Type((*shapes[0][:-1], count), tuple(dtypes))
        case Search():
            require(len(operands) == 2 and dtypes[0] is dtypes[1], "edges and values of one dtype")
            require(len(shapes[0]) > 0 and shapes[0][:-1] == shapes[1][: len(shapes[0]) - 1], "a row for each value")
            return Type(shapes[1], (int64,))
        case Copy():
            return operands[0]
        case Select(then=then, otherwise=otherwise):
            require([len(then.index), len(otherwise.index)] == [*map(len, shapes)], "operands of the maps' ranks")
            require(dtypes[0] is dtypes[1] and then.shape == otherwise.shape, "one dtype, and maps of one shape")
            return Type(then.shape, (dtypes[0],))
        case Reduce(monoid=monoid, axes=axes, parts=parts):
            require(len(operands) == len(MONOIDS[monoid].stages) and len(set(shapes)) == 1, "a state of one shape")
            require(list(axes) == sorted(set(axes) & set(range(len(shapes[0])))), "ascending axes of its operand")
            require(not any(dtype.is_narrow for dtype in dtypes), "floats of 32 bits or more")
            kept = tuple(extent for axis, extent in enumerate(shapes[0]) if axis not in axes)
            return Type(kept if parts is None else (parts, *kept), tuple(dtypes))
        case Contract(left, right, rank, parts):
            require([len(set(left)), len(set(right))] == [len(left), len(right)] == [*map(len, shapes)], "two operands")
            require(dtypes[0] is dtypes[1] and dtypes[0] is not bool_, "one dtype, which is not bool")
            labels, shared = {*left, *right}, {*left} & {*right}
            require(labels == {*range(max(0, rank)), *shared} == {*range(len(labels))}, "summed labels on both sides")
            extents = head.extents(*shapes)
            require(shapes[0] == tuple(extents[label] for label in left), "one extent for each label")
            return Type(extents[:rank] if parts is None else (parts, *extents[:rank]), (dtypes[0].computed,))
        case Component(position=position):
            require(len(operands) == 1 and 0 <= position < len(operands[0].dtypes) > 1, "a reduction of several values")
            return Type(shapes[0], (operands[0].dtypes[position],))


class Term:
    __slots__ = ("__weakref__", "dtype", "head", "operands", "shape", "type")
    head: Head
    operands: tuple[Term, ...]
    type: Type
    shape: Shape
    dtype: DType

    def __new__(cls, head: Head, *operands: Term) -> Term:
        if (known := _INTERNED.get(key := (head, *map(id, operands)))) is not None:
            return known
        term = super().__new__(cls)
        term.head, term.operands, term.type = head, operands, infer(head, [operand.type for operand in operands])
        term.shape, term.dtype = term.type.shape, term.type.dtypes[0]
        with _INTERNING:
            return _INTERNED.setdefault(key, term)

    def __repr__(self) -> str:
        return f"<{self.head} -> {self.dtype}{list(self.shape)}>"


Users: TypeAlias = Mapping[Term, Sequence[Term | None]]

_INTERNED: WeakValueDictionary[tuple[object, ...], Term] = WeakValueDictionary()
_INTERNING = Lock()
os.register_at_fork(before=_INTERNING.acquire, after_in_parent=_INTERNING.release, after_in_child=_INTERNING.release)


def full(shape: Shape, value: Number, dtype: DType) -> Term:
    return Term(Full(shape, dtype, dtype.to_bits(value)))


def whole_of(term: Term) -> Term:
    """The reduction or the scan that `term` is one value of, or else `term` itself."""
    return term.operands[0] if isinstance(term.head, Component) else term


def postorder(roots: Iterable[Node], operands: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """Every node under `roots`, once, operands first. Raises `CycleError` if one is under itself."""
    order: dict[Node, None] = {}
    path: dict[Node, Iterator[Node]] = {}  # from a root down, each node with its siblings that are still to come
    pending = iter(roots)
    while True:
        for node in pending:
            if node not in order:
                if node in path:
                    raise CycleError("a node is under itself")
                path[node], pending = pending, iter(operands(node))
                break
        else:
            if not path:
                return list(order)
            node, pending = path.popitem()
            order[node] = None


def walk(roots: Iterable[Term], stop: Callable[[Term], bool] = lambda _: False) -> list[Term]:
    """Every term under `roots`, once, operands first. A term at which to `stop` is listed, but not entered."""
    return postorder(roots, lambda term: () if stop(term) else term.operands)


def users_of(terms: Iterable[Term], roots: Iterable[Term]) -> Users:
    """Who reads each term, once for each use. None stands for the use of a root."""
    users: defaultdict[Term, list[Term | None]] = defaultdict(list, {root: [None] for root in roots})
    for term in terms:
        for operand in term.operands:
            users[operand].append(term)
    return users


def interpret(roots: Sequence[Term], step: Callable[[Term, list[Value]], Value]) -> list[Value]:
    """The value of each root, where `step` gives a term's from its operands'. Values are freed after their last use."""
    order = walk(roots)
    uses = Counter([*roots, *(operand for term in order for operand in term.operands)])
    values: dict[Term, Value] = {}
    for term in order:
        values[term] = step(term, [values[operand] for operand in term.operands])
        for operand in term.operands:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return [values[root] for root in roots]


def map_indices(head: Head, change: Callable[[Index], Index]) -> Head:
    """`head` with `change` applied to every extent and index expression in it."""

    def each(indices: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple(map(change, indices))

    def changed(mapping: IndexMap) -> IndexMap:
        return IndexMap(each(mapping.shape), each(mapping.index))

    match head:
        case Input(position, shape, dtype, scalar):
            return Input(position, each(shape), dtype, scalar)
        case Full(shape, dtype, bits):
            return Full(each(shape), dtype, bits)
        case Iota(shape, value):
            return Iota(each(shape), change(value))
        case View(mapping):
            return View(changed(mapping))
        case Gather(mapping, extent):
            return Gather(changed(mapping), change(extent))
        case Scatter(mapping, extent, op):
            return Scatter(changed(mapping), change(extent), op)
        case Select(condition, then, otherwise):
            return Select(change(condition), changed(then), changed(otherwise))
        case Sort() | ShortSort():
            return replace(head, count=change(head.count))
        case Reduce(monoid, axes, parts) if parts is not None:
            return Reduce(monoid, axes, change(parts))
        case Contract(left, right, rank, parts) if parts is not None:
            return Contract(left, right, rank, change(parts))
    return head


def indices_in(head: Head) -> list[Index]:
    """Every extent and index expression in `head`."""
    found: list[Index] = []

    def note(index: Index) -> Index:
        found.append(index)
        return index

    map_indices(head, note)
    return found
