"""Substitution of expressions for variables."""

from collections.abc import Callable, Mapping

from egfuse.ir.index.expressions import (
    Atom,
    Expr,
    Index,
    Minimum,
    Quotient,
    Remainder,
    Variable,
    minimum,
    polynomial,
    quotient,
    remainder,
    terms_of,
    total,
)

_OPERATIONS: dict[type[Atom], Callable[..., Index]] = {Quotient: quotient, Remainder: remainder, Minimum: minimum}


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
                part = _OPERATIONS[type(atom)](*(substitute(operand, values) for operand in atom.operands)) * part
        parts.append(part)
    return recombine(total(parts))


def recombine(index: Index) -> Index:
    """Folds each `d * (x // d) + x % d` in `index` back into `x`."""
    for atoms, scale in index.ordered if isinstance(index, Expr) and index.depth else ():
        for position, atom in enumerate(atoms):
            if isinstance(atom, Remainder):
                dividend, divisor = atom.operands
                weight = polynomial({atoms[:position] + atoms[position + 1 :]: scale})
                upper = quotient(dividend, divisor) * divisor * weight
                if upper != 0 and all(terms_of(index).get(m) == c for m, c in terms_of(upper).items()):
                    return recombine(index - upper + (dividend - atom.expr) * weight)
    return index
