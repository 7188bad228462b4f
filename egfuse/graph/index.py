"""Integer expressions, for extents, strides and indices alike.

An `Index` is a plain `int`, or an `Expr`: a polynomial over atoms, in a normal form, so that `==` compares
them. Arithmetic that comes out constant gives an `int`. `//` and `%` round down, take positive divisors, and
simplify as far as the bounds of their variables allow.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from egfuse.graph.lazy import cached_property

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

    def rebuild(self, *operands: Index) -> Index:
        """The same operation on other operands."""
        raise NotImplementedError

    def bound(self, upper: bool) -> Index | None:
        """A bound in terms of symbols alone, if there is one."""
        return self.expr if all(isinstance(v, Symbol) for v in self.variables) else None


class Variable(Atom):
    """A named integer that is never negative."""

    name: str

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset([self])


class Symbol(Variable):
    """A size that is known at the call, and lies in `[low, high]`. Costs are estimated at `typical`."""

    def __init__(self, name: str, low: int = 0, high: int | None = None, typical: int | None = None) -> None:
        self.name, self.low, self.high = name, low, high
        self.typical = typical if typical is not None else high if high is not None else max(low, 1024)
        self.key = f"{name!r}[{low},{high},{self.typical}]"
        self.interval = (low, math.inf if high is None else high)


class Coordinate(Variable):
    """The position along one axis of a tensor, in an index map."""

    def __init__(self, axis: int) -> None:
        self.axis, self.name, self.key, self.interval = axis, f"i{axis}", f"#{axis}", (0, math.inf)

    def bound(self, upper: bool) -> Index | None:
        return None if upper else 0


class Loop(Variable):
    """A variable that runs over `[0, extent)`."""

    def __init__(self, name: str, extent: Index) -> None:
        self.name, self.extent, self.key = name, extent, f"{name}<{_key(extent)}>"
        self.interval = (0, max(0, interval(extent)[1] - 1))

    def bound(self, upper: bool) -> Index | None:
        return self.extent - 1 if upper else 0


class Quotient(Atom):
    def __init__(self, dividend: Index, divisor: Index) -> None:
        self.operands, self.key = (dividend, divisor), f"({_key(dividend)})//({_key(divisor)})"
        (low, high), (least, most) = interval(dividend), interval(divisor)
        ends = [_floor(end, max(1, by)) for end in (low, high) for by in (least, most)]
        self.interval = (min(ends), max(ends))

    def __repr__(self) -> str:
        return f"({_grouped(self.operands[0])} // {_grouped(self.operands[1])})"

    def rebuild(self, *operands: Index) -> Index:
        return quotient(*operands)

    def bound(self, upper: bool) -> Index | None:
        dividend = bound(self.operands[0], upper)
        return None if dividend is None else quotient(dividend, self.operands[1])


class Remainder(Atom):
    def __init__(self, dividend: Index, divisor: Index) -> None:
        self.operands, self.key = (dividend, divisor), f"({_key(dividend)})%({_key(divisor)})"
        self.interval = (0, max(0, interval(divisor)[1] - 1))

    def __repr__(self) -> str:
        return f"({_grouped(self.operands[0])} % {_grouped(self.operands[1])})"

    def rebuild(self, *operands: Index) -> Index:
        return remainder(*operands)

    def bound(self, upper: bool) -> Index | None:
        return self.operands[1] - 1 if upper else 0


class Minimum(Atom):
    def __init__(self, a: Index, b: Index) -> None:
        self.operands, self.key = (a, b), f"min({_key(a)},{_key(b)})"
        self.interval = (min(interval(a)[0], interval(b)[0]), min(interval(a)[1], interval(b)[1]))

    def __repr__(self) -> str:
        return f"min({self.operands[0]}, {self.operands[1]})"

    def rebuild(self, *operands: Index) -> Index:
        return minimum(*operands)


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
    def interval(self) -> Interval:
        low: float = 0
        high: float = 0
        for atoms, scale in self.terms.items():
            span: Interval = (scale, scale)
            for atom in atoms:
                ends = [a * b if a and b else 0 for a in span for b in atom.interval]
                span = (min(ends), max(ends))
            low, high = low + span[0], high + span[1]
        return low, high

    def evaluate(self, /, **sizes: int) -> int:
        """The value with each symbol, by name, at the given size."""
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
        return quotient(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __rfloordiv__(self, other: int) -> Index:
        return quotient(other, self)

    def __mod__(self, other: Index) -> Index:
        return remainder(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __rmod__(self, other: int) -> Index:
        return remainder(other, self)


Index: TypeAlias = int | Expr


def _key(index: Index) -> str:
    return str(index) if isinstance(index, int) else index.key


def _grouped(index: Index) -> str:
    return f"({index})" if isinstance(index, Expr) and atom_of(index) is None else str(index)


def _floor(a: float, b: float) -> float:
    return a if math.isinf(a) else -(a < 0) if math.isinf(b) else a // b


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


def bound(index: Index, upper: bool) -> Index | None:
    """An upper or lower bound on `index` over all its loops, in terms of symbols."""
    parts: list[Index] = []
    for atoms, scale in terms_of(index).items():
        if len(atoms) > 1 and any(atom.interval[0] < 0 for atom in atoms):
            return None
        factors = [atom.bound(upper == (scale > 0)) for atom in atoms]
        known = [factor for factor in factors if factor is not None]
        if len(known) < len(factors):
            return None
        if len(known) > 1 and upper != (scale > 0) and any(interval(factor)[0] < 0 for factor in known):
            known = [0]
        parts.append(product(known) * scale)
    return total(parts)


def is_nonnegative(index: Index) -> bool:
    """Whether `index >= 0` can be proved."""
    low, high = interval(index)
    if low >= 0 or high < 0 or not any(isinstance(v, Symbol) or _has_symbols(v) for v in variables(index)):
        return low >= 0
    least = bound(index, upper=False)
    if least is None:
        return False
    # Intervals forget that both n in `m*n - n` are one number; measured from their lows, no term is negative.
    shifted = total(
        product(a.expr if not isinstance(a, Symbol) else Symbol(a.name).expr + a.low for a in atoms) * scale
        for atoms, scale in terms_of(least).items()
    )
    return interval(least)[0] >= 0 or interval(shifted)[0] >= 0


def _has_symbols(variable: Variable) -> bool:
    return isinstance(variable, Loop) and isinstance(variable.extent, Expr)


def is_within(index: Index, extent: Index) -> bool:
    """Whether `0 <= index < extent` can be proved."""
    return is_nonnegative(index) and is_nonnegative(extent - 1 - index)


def split_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`(q, r)` with `index == q * divisor + r`, where `q` takes the terms that are plainly multiples."""
    lead, lead_scale = max(terms_of(divisor).items(), key=lambda term: (len(term[0]), term[0]))
    rest, multiples = dict(terms_of(index)), {}
    for atoms, scale in terms_of(index).items():
        left = list(atoms)
        for atom in lead:
            if atom in left:
                left.remove(atom)
        if len(left) + len(lead) != len(atoms) or scale % lead_scale:
            continue
        taken = terms_of(polynomial({tuple(left): scale // lead_scale}) * divisor)
        if all(rest.get(monomial) == c for monomial, c in taken.items()):
            multiples[tuple(left)] = scale // lead_scale
            rest = {monomial: c for monomial, c in rest.items() if monomial not in taken}
    return polynomial(multiples), polynomial(rest)


def exact_quotient(index: Index, divisor: Index) -> Index | None:
    """`index / divisor`, if that plainly leaves no remainder."""
    if divisor == 0:
        return None
    whole, rest = split_multiples(index, divisor)
    return whole if rest == 0 else None


@lru_cache(maxsize=1 << 14)
def divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """The quotient and the remainder. A divisor of 0 comes from an empty axis, where no index is ever used."""
    if divisor == 0:
        return 0, 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    whole, rest = split_multiples(dividend, divisor)
    if isinstance(divisor, int):
        carry = terms_of(rest).get((), 0) // divisor
        if carry > 0 or not is_nonnegative(rest):
            whole, rest = whole + carry, rest - carry * divisor
    for carry in (0, -1):
        if is_within(rest - carry * divisor, divisor):
            return whole + carry, rest - carry * divisor
    for factor in _common_factors(rest, divisor):
        high, low = split_multiples(rest, factor)
        if isinstance(factor, int):
            carry = terms_of(low).get((), 0) // factor
            high, low = high + carry, low - carry * factor
        if (smaller := exact_quotient(divisor, factor)) is not None and is_within(low, factor):
            above, below = divide(high, smaller)
            return whole + above, below * factor + low
    match atom_of(rest):
        case Quotient(operands=(inner, first)):
            return whole + Quotient(inner, first * divisor).expr, Remainder(rest, divisor).expr
        case Remainder(operands=(inner, first)) if exact_quotient(first, divisor) is not None:
            return whole + Quotient(rest, divisor).expr, remainder(inner, divisor)
    return whole + Quotient(rest, divisor).expr, Remainder(rest, divisor).expr


def _common_factors(index: Index, divisor: Index) -> list[Index]:
    """Proper factors of `divisor` that some term of `index` is a multiple of, the largest first."""
    if len(terms_of(divisor)) != 1:
        return []
    ((symbols, size),) = terms_of(divisor).items()
    shared = {
        (tuple(a for a in symbols if a in atoms and a.interval[0] > 0), math.gcd(scale, size))
        for atoms, scale in terms_of(index).items()
        if atoms
    }
    ordered = sorted(shared - {((), 1), (symbols, size)}, key=lambda f: (len(f[0]), f[1], f[0]), reverse=True)
    return [polynomial({atoms: scale}) for atoms, scale in ordered]


def quotient(dividend: Index, divisor: Index) -> Index:
    return divide(dividend, divisor)[0]


def remainder(dividend: Index, divisor: Index) -> Index:
    return divide(dividend, divisor)[1]


def ceil_divide(dividend: Index, divisor: Index) -> Index:
    return quotient(dividend + divisor - 1, divisor)


def minimum(a: Index, b: Index) -> Index:
    if is_nonnegative(b - a):
        return a
    return b if is_nonnegative(a - b) else Minimum(*sorted((a, b), key=_key)).expr


def maximum(a: Index, b: Index) -> Index:
    return -minimum(-a, -b)


def substitute(index: Index, values: Mapping[Variable, Index]) -> Index:
    """`index` with all the variables in `values` replaced at once, simplified again."""
    if isinstance(index, int) or index.variables.isdisjoint(values):
        return index
    parts = []
    for atoms, scale in index.terms.items():
        part: Index = scale
        for atom in atoms:
            if isinstance(atom, Variable):
                part = values.get(atom, atom.expr) * part
            elif atom.variables.isdisjoint(values):
                part = atom.expr * part
            else:
                part = atom.rebuild(*(substitute(operand, values) for operand in atom.operands)) * part
        parts.append(part)
    return recombine(total(parts))


def recombine(index: Index) -> Index:
    """Folds each `d * (x // d) + x % d` in `index` back into `x`."""
    for atoms, scale in index.ordered if isinstance(index, Expr) else ():
        for position, atom in enumerate(atoms):
            if isinstance(atom, Remainder):
                dividend, divisor = atom.operands
                weight = polynomial({atoms[:position] + atoms[position + 1 :]: scale})
                upper = quotient(dividend, divisor) * divisor * weight
                if upper != 0 and all(terms_of(index).get(m) == c for m, c in terms_of(upper).items()):
                    return recombine(index - upper + (dividend - atom.expr) * weight)
    return index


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


def row_major(shape: tuple[Index, ...]) -> tuple[Index, ...]:
    """The strides of a dense tensor whose last axis is the fastest."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(index: Iterable[Index], strides: Iterable[Index]) -> Index:
    return recombine(total(i * stride for i, stride in zip(index, strides, strict=True)))


def unflatten(position: Index, shape: tuple[Index, ...]) -> tuple[Index, ...]:
    """The row-major index of `position`, which is taken to lie inside `shape`."""
    digits = []
    for axis in reversed(range(len(shape))):
        outermost = all(extent == 1 for extent in shape[:axis]) and shape[axis] != 1
        position, digit = (0, position) if outermost else divide(position, shape[axis])
        digits.append(digit)
    return tuple(reversed(digits))
