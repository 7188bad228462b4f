"""Quotients, remainders and minima, as simple as their bounds allow; and those bounds, which need them in turn."""

import math
from functools import lru_cache

from egfuse.ir.index.polynomials import (
    Atom,
    Expr,
    Index,
    Loop,
    Minimum,
    Quotient,
    Remainder,
    Symbol,
    Variable,
    atom_of,
    interval,
    key_of,
    polynomial,
    product,
    terms_of,
    total,
    variables,
)


def bound(index: Index, upper: bool) -> Index | None:
    """An upper or lower bound on `index` over all its loops, in terms of symbols."""
    parts: list[Index] = []
    for atoms, scale in terms_of(index).items():
        if len(atoms) > 1 and any(atom.interval[0] < 0 for atom in atoms):
            return None
        factors = [_atom_bound(atom, upper == (scale > 0)) for atom in atoms]
        known = [factor for factor in factors if factor is not None]
        if len(known) < len(factors):
            return None
        if len(known) > 1 and upper != (scale > 0) and any(interval(factor)[0] < 0 for factor in known):
            known = [0]
        parts.append(product(known) * scale)
    return total(parts)


def _atom_bound(atom: Atom, upper: bool) -> Index | None:
    match atom:
        case Variable():
            return atom.bound(upper)
        case Quotient(operands=(dividend, divisor)):
            end = bound(dividend, upper)
            return None if end is None else quotient(end, divisor)
        case Remainder(operands=(_, divisor)):
            return divisor - 1 if upper else 0
    return atom.expr if all(isinstance(v, Symbol) for v in atom.variables) else None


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
            for monomial in taken:
                del rest[monomial]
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
    return b if is_nonnegative(a - b) else Minimum(*sorted((a, b), key=key_of)).expr


def maximum(a: Index, b: Index) -> Index:
    return -minimum(-a, -b)
