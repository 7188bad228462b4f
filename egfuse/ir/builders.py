"""Shorthands that build terms. A cast or a view that would change nothing is left out."""

from collections.abc import Callable, Sequence

from egfuse.ir.dtypes import DType
from egfuse.ir.index import Index
from egfuse.ir.terms import Cast, Component, Head, IndexMap, Pointwise, Term, View, coordinates, interpret


def cast(term: Term, dtype: DType) -> Term:
    return term if term.dtype is dtype else Term(Cast(dtype), term)


def pointwise(op: str, *operands: Term) -> Term:
    return Term(Pointwise(op), *operands)


def view(term: Term, shape: Sequence[Index], index: Sequence[Index]) -> Term:
    """The tensor of `shape` that reads `term` at `index`."""
    mapping = IndexMap(tuple(shape), tuple(index))
    same = mapping.shape == term.shape and all(
        i == coordinate or (i == 0 and extent == 1)
        for i, coordinate, extent in zip(index, coordinates(len(shape)), shape, strict=True)
    )
    return term if same else Term(View(mapping), term)


def components(term: Term) -> tuple[Term, ...]:
    """Each value of a reduction, a scan or a sort."""
    count = len(term.type.dtypes)
    return (term,) if count == 1 else tuple(Term(Component(position), term) for position in range(count))


def with_heads(roots: Sequence[Term], head_of: Callable[[Term], Head]) -> list[Term]:
    """`roots`, rebuilt with a new head for every term under them."""
    return interpret(roots, lambda term, operands: Term(head_of(term), *operands))


def replaced(values: Sequence[Index], axis: int, *new: Index) -> tuple[Index, ...]:
    """A shape or an index, with `new` in the place of the entry at `axis`."""
    return (*values[:axis], *new, *values[axis + 1 :])
