"""The body of a kernel in index notation: loops, and a graph of scalars over them.

Each scalar knows the loops that it depends on, and a combine folds some of them away. So the graph is also the tree of
loops. In `relu(x @ v) @ w`, the sum over `k` of `x[i, k] * v[k, j]` depends on `i` and `j`, and stands inside a sum
over `j`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from egfuse.extract.buffers import Buffer
from egfuse.extract.terms.precision import Accuracy
from egfuse.ir.bindings import Arrangement
from egfuse.ir.dtypes import DType, bfloat16, float16, float32
from egfuse.ir.index import Index, Loop, Variable, interval, product, typical
from egfuse.ir.monoids import MONOIDS
from egfuse.ir.terms import Term, postorder
from egfuse.support.lazy import cached_property

PART = Loop("part", 1 << 20)  # in the offset of a partial result or a seed: which of them this is
OTHER_LOOPS = "one kernel would not have the loops that are bound by hand"  # a reason for a `Refusal`


class Pick(Variable):
    """A gather's index, which comes from data, and lies in `[0, extent)`."""

    def __init__(self, name: str, extent: Index) -> None:
        # The bounds are in the key, since index arithmetic remembers its results by keys.
        self.name, self.key = name, f"pick:{Loop(name, extent).key}"
        self.extent, self.interval = extent, (0, interval(extent)[1] - 1)

    def bound(self, upper: bool) -> Index | None:
        return self.extent - 1 if upper else 0


@dataclass(frozen=True)
class Fixed:
    bits: int


@dataclass(frozen=True)
class Parameter:
    buffer: Buffer


@dataclass(frozen=True)
class Position:
    value: Index


@dataclass(frozen=True)
class Test:
    """Whether `condition >= 0`."""

    condition: Index


@dataclass(frozen=True)
class Read:
    """An element of a buffer, or 0 unless every guard is `>= 0`."""

    buffer: Buffer
    offset: Index
    guards: tuple[Index, ...]


@dataclass(frozen=True)
class Scattered:
    """The value of a write whose offset comes from data: its first operand, stored or combined where `guard >= 0`."""

    guard: Index
    op: str | None


@dataclass(frozen=True)
class Apply:
    op: str
    accuracy: Accuracy


@dataclass(frozen=True)
class Convert:
    pass


@dataclass(frozen=True)
class Combine:
    """The state of a monoid, folded `over` some loops. If `partial`, over only this block's share of them."""

    monoid: str
    over: frozenset[Loop]
    partial: bool
    accuracy: Accuracy


@dataclass(frozen=True)
class Prefix:
    """The state of a scan's monoid, joined over all the steps of some loops up to this one. It ends no pass.

    With `block`, each so many steps are one part of the sweep, which starts from the later operands, its seeds.
    """

    monoid: str
    order: tuple[Loop, ...]  # outermost first
    block: int
    accuracy: Accuracy


@dataclass(frozen=True)
class Field:
    """One value of the state of a combine or a prefix."""

    position: int


@dataclass(frozen=True)
class Shifted:
    """Its operand, a product, so many steps further along a loop. Outside that loop the value is not used."""

    loop: Loop
    steps: int


@dataclass(frozen=True)
class Switch:
    """The first operand where `key` is below the first border, the second from there to the next border, and so on.

    These are its pieces. Only the one that is chosen is computed, so what lies under them is no part of a pass.
    """

    key: Index
    borders: tuple[int, ...]


@dataclass(frozen=True)
class Sorting:
    """Its operands in order `over` some loops, as in `terms.ShortSort`. `place` is how far along the row a point is."""

    over: frozenset[Loop]
    place: Index
    count: Index
    descending: bool
    bitonic: bool


@dataclass(frozen=True)
class Ranked:
    """The element that has a `rank` in a sorting: its value, or with `field` 1, its position."""

    rank: Index
    field: int


Kind: TypeAlias = (
    Fixed
    | Parameter
    | Position
    | Test
    | Read
    | Scattered
    | Apply
    | Convert
    | Combine
    | Prefix
    | Field
    | Shifted
    | Sorting
    | Ranked
    | Switch
)


@dataclass(frozen=True, eq=False, repr=False)
class Scalar:
    kind: Kind
    dtype: DType
    operands: tuple[Scalar, ...]
    picks: tuple[Pick, ...]  # in the expressions of `kind`; the last operands are their values
    loops: frozenset[Loop]  # that the value depends on
    level: int  # how many combines must end, one after another, before it is known

    @property
    def read(self) -> Read:
        assert isinstance(self.kind, Read)
        return self.kind

    @property
    def combine(self) -> Combine:
        assert isinstance(self.kind, Combine)
        return self.kind

    @property
    def prefix(self) -> Prefix:
        assert isinstance(self.kind, Prefix)
        return self.kind

    @property
    def sorting(self) -> Sorting:
        assert isinstance(self.kind, Sorting)
        return self.kind

    @property
    def switch(self) -> Switch:
        assert isinstance(self.kind, Switch)
        return self.kind

    @cached_property
    def largest_piece(self) -> list[Scalar]:
        """Of a switch: the scalars of the piece that has the most, or reads the most. Estimates take it for all."""

        def weight(scalars: list[Scalar]) -> tuple[int, int]:
            return len(scalars), sum(typical(product(s.read.buffer.shape)) for s in scalars if isinstance(s.kind, Read))

        found = max((cone([piece]) for piece in self.operands), key=weight)
        return [*found, *(inner for s in found if isinstance(s.kind, Switch) for inner in s.largest_piece)]

    @property
    def narrow_factors(self) -> tuple[Scalar, Scalar] | None:
        """The operands, if this is a float32 sum of products of one type of 16-bit float."""
        is_sum = isinstance(self.kind, Combine) and self.kind.monoid == "sum" and self.dtype is float32
        if not (is_sum and (sides := _multiplied(self.operands[0]))):
            return None
        a, b = map(_narrow, sides)
        return (a, b) if a and b and a.dtype is b.dtype else None

    @cached_property
    def factors(self) -> Factors | None:
        """The operands, if this is a matrix product that tensor cores can do. Each has a loop that the other lacks."""
        if not isinstance(self.kind, Combine) or self.dtype is not float32:
            return None
        found: list[Factors] = []
        if pair := self.narrow_factors:
            found = [Factors(*pair)]
        elif MONOIDS[self.kind.monoid].is_online and self.kind.accuracy != "exact":
            x, f, *scale = self.operands
            sides = _multiplied(f) or ()
            pairs = [(f, None), *zip(sides, sides[::-1], strict=True)]
            plain = [(b, gain) for wide, gain in pairs if (b := _narrow(wide)) and not (gain and gain.loops - x.loops)]
            found = [Factors(x, b, gain) for b, gain in plain if all(isinstance(s.kind, Fixed) for s in scale)]
        over = self.kind.over
        return next((x for x in found if x.a.loops - x.b.loops and x.b.loops - x.a.loops and over <= x.shared), None)


class Factors(NamedTuple):
    """Of a sum of `a * b`, both 16-bit floats. In an online sum, the first operand is `exp(a - maximum) * gain`,
    rounded to `b`'s dtype."""

    a: Scalar
    b: Scalar
    gain: Scalar | None = None

    @property
    def shared(self) -> frozenset[Loop]:
        return self.a.loops & self.b.loops


def _multiplied(scalar: Scalar) -> tuple[Scalar, ...] | None:
    return scalar.operands if isinstance(scalar.kind, Apply) and scalar.kind.op == "multiply" else None


def _narrow(scalar: Scalar) -> Scalar | None:
    """The 16-bit float that `scalar` widens."""
    is_widened = isinstance(scalar.kind, Convert) and scalar.operands[0].dtype in (float16, bfloat16)
    return scalar.operands[0] if is_widened else None


@dataclass(frozen=True)
class Write:
    """Stores `value` once for each point of `loops`. To the buffer of faults, it reports where `value` is true."""

    buffer: Buffer
    offset: Index
    value: Scalar
    loops: frozenset[Loop]


@dataclass(frozen=True, eq=False)
class Body:
    loops: tuple[Loop, ...]
    writes: tuple[Write, ...]
    reduction: frozenset[Loop]  # what the combines fold; a combine over any other loops is carried from tile to tile
    terms: tuple[Term, ...]  # what it computes
    orders: tuple[Index, ...] = ()  # positions along loops that are bound by hand
    bound: Arrangement | None = None  # and what each of those is bound to
    # Whether one nest of parallel and reduction loops holds it. If not, `reduction` is empty, and the loops are a tree:
    # a combine is computed inside the loops of those that use it.
    is_flat: bool = True

    @cached_property
    def products(self) -> list[Scalar]:
        """The combines that tensor cores can do."""
        return [] if self.prefixes else [scalar for scalar in self.scalars if scalar.factors]

    @cached_property
    def prefixes(self) -> list[Scalar]:
        """All run along the reduction loops, in one order and in the same blocks."""
        return [scalar for scalar in self.scalars if isinstance(scalar.kind, Prefix)]

    @cached_property
    def block(self) -> int:
        """The steps that each part of a sweep must take, or 0 if the schedule may choose."""
        return self.prefixes[0].prefix.block if self.prefixes else 0

    @cached_property
    def folds(self) -> bool:
        """Whether the steps of a sweep depend on each other."""
        return bool(self.combines or self.prefixes)

    @cached_property
    def structure(self) -> Hashable:
        """Equal for bodies that differ only in which buffers they use, and in the values of float constants."""
        buffers = {buffer: (number, buffer.geometry) for number, buffer in enumerate(self.buffers)}
        numbers = {scalar: number for number, scalar in enumerate(self.scalars)}
        scalars = []
        for scalar in self.scalars:
            kind: Hashable = scalar.kind
            match scalar.kind:
                case Read(buffer, offset, guards):
                    kind = (buffers[buffer], offset, guards)
                case Parameter(buffer):
                    kind = buffers[buffer]
                case Fixed() if scalar.dtype.is_float:
                    kind = Fixed
            scalars.append((kind, scalar.dtype, scalar.loops, *(numbers[operand] for operand in scalar.operands)))
        writes = ((buffers[write.buffer], write.offset, numbers[write.value], write.loops) for write in self.writes)
        return self.loops, self.reduction, tuple(scalars), tuple(writes), self.orders, self.bound

    @cached_property
    def scalars(self) -> list[Scalar]:
        return postorder((write.value for write in self.writes), lambda scalar: scalar.operands)

    @cached_property
    def switches(self) -> list[Scalar]:
        """Those that lie in no piece of another."""
        return [scalar for scalar in self.unconditional if isinstance(scalar.kind, Switch)]

    @cached_property
    def unconditional(self) -> list[Scalar]:
        """The scalars but for those that only the pieces of switches need."""
        has_switches = any(isinstance(scalar.kind, Switch) for scalar in self.scalars)
        return cone(write.value for write in self.writes) if has_switches else self.scalars

    @cached_property
    def buffers(self) -> list[Buffer]:
        read = (s.kind.buffer for s in self.scalars if isinstance(s.kind, Read | Parameter))
        return list(dict.fromkeys([*read, *(write.buffer for write in self.writes)]))

    @cached_property
    def combines(self) -> list[Scalar]:
        """Those that a team finishes for each tile."""
        return [s for s in self.scalars if isinstance(s.kind, Combine) and s.kind.over == self.reduction]

    @cached_property
    def carried(self) -> list[Scalar]:
        """Those that a team accumulates over all its tiles."""
        return [s for s in self.scalars if isinstance(s.kind, Combine) and s.kind.over != self.reduction]

    @cached_property
    def is_divisible(self) -> bool:
        """Whether blocks can share the reduction loops of a tile in any way, without talking to each other."""
        return not self.prefixes and all(s.combine.partial for s in self.combines)

    @cached_property
    def accumulates(self) -> bool:
        """Whether a scatter combines its values with what is in memory. The CPU leaves that to one block."""
        return any(isinstance(write.value.kind, Scattered) and write.value.kind.op for write in self.writes)

    def passes(self, reduction: frozenset[Loop]) -> list[Pass]:
        """The work on one tile, in order. Each thing is done as early as the combines before it allow."""
        writes = [w for w in self.writes if not self.is_carried(w)]
        depth = max([0, *(s.level for s in self.combines)])
        passes = []
        for level in range(depth + 1):
            combines = [s for s in self.combines if s.level == level + 1]
            carried = [s for s in self.carried if s.level == level + 1]
            ready = [w for w in writes if w.value.level == level]
            swept = [w for w in ready if w.loops & reduction]
            roots = [*(w.value for w in swept), *(o for s in (*combines, *carried) for o in s.operands)]
            scalars = cone(roots, lambda s: not s.loops & reduction)
            passes.append(Pass([w for w in ready if not w.loops & reduction], swept, combines, carried, roots, scalars))
        return passes

    def is_carried(self, write: Write) -> bool:
        return isinstance(write.value.kind, Field) and write.value.operands[0] in self.carried


@dataclass(frozen=True)
class Pass:
    """One sweep over the reduction loops."""

    before: list[Write]  # one for the whole tile, of values that earlier passes gave
    writes: list[Write]
    combines: list[Scalar]
    carried: list[Scalar]
    roots: list[Scalar]  # what it stores and what it folds
    scalars: list[Scalar]  # that the sweep needs, operands first; those the same at every step are not entered


def cone(roots: Iterable[Scalar], stop: Callable[[Scalar], bool] = lambda _: False) -> list[Scalar]:
    """Every scalar under `roots`, once, operands first. A switch, or one at which to `stop`, is not entered."""
    return postorder(roots, lambda scalar: () if stop(scalar) or isinstance(scalar.kind, Switch) else scalar.operands)


class Refusal(Exception):
    """Why some terms cannot be one kernel. If storing a term would mend that, it is `culprit`."""

    def __init__(self, reason: str, culprit: Term | None = None) -> None:
        super().__init__(reason)
        self.culprit = culprit
