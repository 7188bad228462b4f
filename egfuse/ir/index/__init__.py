"""Integer expressions, for extents, strides and indices alike.

An `Index` is a plain `int`, or an `Expr`: a polynomial over atoms, in a normal form, so that `==` compares
them. Arithmetic that comes out constant gives an `int`. `//` and `%` round down, take positive divisors, and
simplify as far as the bounds of their variables allow.
"""

from egfuse.ir.index.polynomials import (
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
    evaluate,
    interval,
    polynomial,
    product,
    terms_of,
    total,
    typical,
    variables,
)
from egfuse.ir.index.simplifying import (
    ceil_divide,
    divide,
    exact_quotient,
    is_nonnegative,
    is_within,
    maximum,
    minimum,
    quotient,
    remainder,
)
from egfuse.ir.index.strides import flatten, row_major, unflatten
from egfuse.ir.index.substituting import substitute

__all__ = [
    "Atom",
    "Coordinate",
    "Expr",
    "Index",
    "Loop",
    "Minimum",
    "Monomial",
    "Quotient",
    "Remainder",
    "Symbol",
    "Variable",
    "atom_of",
    "ceil_divide",
    "divide",
    "evaluate",
    "exact_quotient",
    "flatten",
    "interval",
    "is_nonnegative",
    "is_within",
    "maximum",
    "minimum",
    "polynomial",
    "product",
    "quotient",
    "remainder",
    "row_major",
    "substitute",
    "terms_of",
    "total",
    "typical",
    "unflatten",
    "variables",
]
