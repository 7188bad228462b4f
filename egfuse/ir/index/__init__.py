"""Integer expressions, for extents, strides and indices alike.

An `Index` is a plain `int`, or an `Expr`: a polynomial over atoms, in a normal form, so that `==` compares
them. Arithmetic that comes out constant gives an `int`. `//` and `%` round down, take positive divisors, and
simplify as far as the bounds of their variables allow.
"""

# All that is imported here is for export.
# mypy: implicit-reexport
# ruff: noqa: F401

from egfuse.ir.index.expressions import (
    Atom,
    Coordinate,
    Expr,
    Index,
    Loop,
    Minimum,
    Monomial,
    Quotient,
    Remainder,
    Symbol,
    Variable,
    atom_of,
    ceil_divide,
    divide,
    evaluate,
    exact_quotient,
    interval,
    is_nonnegative,
    is_within,
    maximum,
    minimum,
    polynomial,
    product,
    quotient,
    remainder,
    terms_of,
    total,
    typical,
    variables,
)
from egfuse.ir.index.strides import flatten, row_major, unflatten
from egfuse.ir.index.substitution import substitute
