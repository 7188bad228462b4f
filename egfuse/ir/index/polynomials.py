"""Atoms, and polynomials over them in a normal form."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from egfuse.support.errors import Error
from egfuse.support.lazy import cached_property

Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[float, float]  # both ends included; an int, or an infinity


class Atom:
    """A factor that polynomial arithmetic cannot look into. Its `key` orders it and tells it from all others."""

    key: str
    operands: tuple[Index, ...] = ()
    interval: Interval

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __repr__(self) -> str:
        return self.key

    @cached_property
    def expr(self) -> Expr:
        return Expr({(self,): 1})

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset().union(*map(variables, self.operands))

    @cached_property
    def length(self) -> int:
        """The names, numbers and operations in it."""
        return 1 + sum(operand.length if isinstance(operand, Expr) else 1 for operand in self.operands)

    @cached_property
    def depth(self) -> int:
        """How deep its quotients, remainders and minima nest."""
        return max((1 + (operand.depth if isinstance(operand, Expr) else 0) for operand in self.operands), default=0)


class Variable(Atom):
    """A named integer that is never negative."""

    name: str

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset([self])

    def bound(self, upper: bool) -> Index | None:
        """A bound in terms of symbols alone, if there is one."""
        return None if upper else 0


class Symbol(Variable):
    """A size that is known at the call, and lies in `[low, high]`. Costs are estimated at `typical`."""

    def __init__(self, name: str, low: int = 0, high: int | None = None, typical: int | None = None) -> None:
        self.name, self.low, self.high = name, low, high
        self.typical = typical if typical is not None else high if high is not None else max(low, 1024)
        self.key = f"{name!r}[{low},{high},{self.typical}]"
        self.interval = (low, math.inf if high is None else high)

    def bound(self, upper: bool) -> Index | None:
        return self.expr


class Coordinate(Variable):
    """The position along one axis of a tensor, in an index map."""

    def __init__(self, axis: int) -> None:
        self.axis, self.name, self.key, self.interval = axis, f"i{axis}", f"#{axis}", (0, math.inf)


class Loop(Variable):
    """A variable that runs over `[0, extent)`."""

    def __init__(self, name: str, extent: Index) -> None:
        self.name, self.extent, self.key = name, extent, f"{name}<{key_of(extent)}>"
        self.interval = (0, max(0, interval(extent)[1] - 1))

    def bound(self, upper: bool) -> Index | None:
        return self.extent - 1 if upper else 0


class Quotient(Atom):
    def __init__(self, dividend: Index, divisor: Index) -> None:
        self.operands, self.key = (dividend, divisor), f"({key_of(dividend)})//({key_of(divisor)})"
        (low, high), (least, most) = interval(dividend), interval(divisor)
        ends = [_floor(end, max(1, by)) for end in (low, high) for by in (least, most)]
        self.interval = (min(ends), max(ends))

    def __repr__(self) -> str:
        return f"({_grouped(self.operands[0])} // {_grouped(self.operands[1])})"


class Remainder(Atom):
    def __init__(self, dividend: Index, divisor: Index) -> None:
        self.operands, self.key = (dividend, divisor), f"({key_of(dividend)})%({key_of(divisor)})"
        self.interval = (0, max(0, interval(divisor)[1] - 1))

    def __repr__(self) -> str:
        return f"({_grouped(self.operands[0])} % {_grouped(self.operands[1])})"


class Minimum(Atom):
    def __init__(self, a: Index, b: Index) -> None:
        self.operands, self.key = (a, b), f"min({key_of(a)},{key_of(b)})"
        self.interval = (min(interval(a)[0], interval(b)[0]), min(interval(a)[1], interval(b)[1]))

    def __repr__(self) -> str:
        return f"min({self.operands[0]}, {self.operands[1]})"


class Expr:
    """A sum of monomials with integer coefficients. The constant belongs to the empty monomial."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def ordered(self) -> tuple[tuple[Monomial, int], ...]:
        """The terms in an order that is the same in every process, the constant last."""
        return tuple(sorted(self.terms.items(), key=lambda term: (not term[0], [atom.key for atom in term[0]])))

    @cached_property
    def key(self) -> str:
        return "+".join("*".join([str(scale), *(atom.key for atom in atoms)]) for atoms, scale in self.ordered)

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset().union(*(atom.variables for atoms in self.terms for atom in atoms))

    @cached_property
    def length(self) -> int:
        return sum(1 + sum(atom.length for atom in atoms) for atoms in self.terms)

    @cached_property
    def depth(self) -> int:
        return max((atom.depth for atoms in self.terms for atom in atoms), default=0)

    @cached_property
    def interval(self) -> Interval:
        low: float = 0
        high: float = 0
        try:
            for atoms, scale in self.terms.items():
                span: Interval = (scale, scale)
                for atom in atoms:
                    ends = [a * b if a and b else 0 for a in span for b in atom.interval]
                    span = (min(ends), max(ends))
                low, high = low + span[0], high + span[1]
        except OverflowError:  # an infinity met an integer that is beyond all floats
            return -math.inf, math.inf
        return low, high

    def evaluate(self, /, **sizes: int) -> int:
        """The value with each symbol, by name, at the given size."""
        if missing := sorted(v.name for v in self.variables if v.name not in sizes):
            raise Error(f"the extent {missing[0]!r} has no size")
        return int(evaluate(self, {v: sizes[v.name] for v in self.variables}))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        parts = ["*".join([str(c)] * (c != 1 or not atoms) + [*map(repr, atoms)]) for atoms, c in self.ordered]
        return " + ".join(parts).replace("+ -", "- ").replace("- 1*", "- ") or "0"

    def __add__(self, other: Index) -> Index:
        return total((self, other)) if isinstance(other, int | Expr) else NotImplemented

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            return self if other == 1 else other and Expr({atoms: c * other for atoms, c in self.terms.items()})
        if not isinstance(other, Expr):
            return NotImplemented
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                atoms = tuple(sorted(left + right))
                terms[atoms] = terms.get(atoms, 0) + a * b
        return polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)[0] if isinstance(other, int | Expr) else NotImplemented

    def __rfloordiv__(self, other: int) -> Index:
        return _divide(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return _divide(self, other)[1] if isinstance(other, int | Expr) else NotImplemented

    def __rmod__(self, other: int) -> Index:
        return _divide(other, self)[1]


Index: TypeAlias = int | Expr


def _divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    from egfuse.ir.index.simplifying import divide  # which is built on this module

    return divide(dividend, divisor)


def key_of(index: Index) -> str:
    return str(index) if isinstance(index, int) else index.key


def _grouped(index: Index) -> str:
    return f"({index})" if isinstance(index, Expr) and atom_of(index) is None else str(index)


def _floor(a: float, b: float) -> float:
    return a if abs(a) == math.inf else -(a < 0) if b == math.inf else a // b


def polynomial(terms: Mapping[Monomial, int]) -> Index:
    kept = {atoms: scale for atoms, scale in terms.items() if scale}
    return Expr(kept) if len(kept) > (() in kept) else kept.get((), 0)


def terms_of(index: Index) -> Mapping[Monomial, int]:
    return index.terms if isinstance(index, Expr) else {(): index} if index else {}


def atom_of(index: Index) -> Atom | None:
    """The atom that `index` consists of, if it is no more than that."""
    match list(terms_of(index).items()):
        case [((atom,), 1)]:
            return atom
    return None


def total(indices: Iterable[Index]) -> Index:
    terms: dict[Monomial, int] = {}
    for index in indices:
        for atoms, scale in terms_of(index).items():
            terms[atoms] = terms.get(atoms, 0) + scale
    return polynomial(terms)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


def variables(index: Index) -> frozenset[Variable]:
    """The variables in `index`. A set has no fixed order: sort it before it shapes any output."""
    return frozenset() if isinstance(index, int) else index.variables


def interval(index: Index) -> Interval:
    return (index, index) if isinstance(index, int) else index.interval


def evaluate(index: Index, values: Mapping[Variable, Any]) -> Any:
    """The value of `index`, where `values` holds ints or NumPy arrays."""
    result = 0
    for atoms, scale in terms_of(index).items():
        part: Any = scale
        for atom in atoms:
            if isinstance(atom, Variable):
                part = part * values[atom]
                continue
            a, b = (evaluate(operand, values) for operand in atom.operands)
            if isinstance(atom, Minimum):
                part = part * (b + (a - b) * (a < b))
            else:
                part = part * divmod(a, b + (b == 0))[isinstance(atom, Remainder)]
        result = result + part
    return result


def typical(index: Index) -> int:
    """The value of an extent at the typical size of each symbol. Kernels are never compiled for empty ones."""
    if isinstance(index, int):
        return index
    return int(evaluate(index, {v: v.typical for v in index.variables if isinstance(v, Symbol)})) or 1
