"""What a graph does with its products: the analyses behind the conditions of the rules for them.

Each takes all the terms under some roots, operands first, and those roots, and gives a set of the terms.
"""

from collections.abc import Sequence

from egfuse.ir.discontinuities import before_discontinuities, gathered_before_discontinuities
from egfuse.ir.terms import Cast, Contract, Full, Pointwise, Term, View, users_of

_ADDITIONS = Pointwise("add"), Pointwise("subtract")


def is_rounded_product(term: Term) -> bool:
    """Whether it is the cast that ends a product of narrow floats."""
    if not isinstance(term.head, Cast) or not isinstance((wide := term.operands[0]).head, Contract):
        return False
    return term.dtype.is_narrow and term.dtype is wide.operands[0].dtype


def optional_roundings(terms: Sequence[Term], roots: Sequence[Term]) -> set[Term]:
    """The 16-bit products, and sums of them, that may be used as the float32 values that they are rounded from.

    Each has one use, so no other can see it rounded. An output is a use, and so is a value that is saved for a
    backward pass. That use is an addition, or a widening that is only returned.
    """
    if not (products := [term for term in terms if is_rounded_product(term) and term.dtype.itemsize == 2]):
        return set()
    users = users_of(terms, roots)

    def sole_user(term: Term) -> Term | None:
        """Past views and constant factors."""
        while len(users[term]) == 1 and (user := users[term][0]) is not None:
            if not isinstance(user.head, View) and not _is_scaling(user):
                return user
            term = user
        return None

    def is_only_returned(term: Term) -> bool:
        while len(users[term]) == 1 and (user := users[term][0]) is not None and isinstance(user.head, View):
            term = user
        return users[term] == [None]

    as_written, found = before_discontinuities(terms), set()
    for term in (pending := products):
        if term not in found and term not in as_written and (user := sole_user(term)) is not None:
            if user.head in _ADDITIONS:
                found.add(term)
                pending.append(user)
            elif user.head == Cast(term.dtype.computed) and is_only_returned(user):
                found.add(term)
    return found


def _is_scaling(term: Term) -> bool:
    def is_constant(factor: Term) -> bool:
        while isinstance(factor.head, View):
            (factor,) = factor.operands
        return isinstance(factor.head, Full)

    return term.head == Pointwise("multiply") and any(map(is_constant, term.operands))


def summable_epilogues(terms: Sequence[Term], roots: Sequence[Term]) -> set[Term]:
    """The products, and the pointwise work on them that needs no reduction of a product first.

    A sum may stand for a gather from these. It may not in `floor(take(p / 41))`: the path back from a discontinuity
    ends at a sum, so the quotient would no longer be exact.
    """
    found: set[Term] = set()
    later: set[Term] = set()
    for term in terms:
        follows = not found.isdisjoint(term.operands)
        if isinstance(term.head, Contract):
            found.add(term)
        elif not later.isdisjoint(term.operands):
            later.add(term)
        elif follows:
            (found if isinstance(term.head, Pointwise | Cast | View) else later).add(term)
    return found and found - gathered_before_discontinuities(terms)


def with_private_operand(side: int, terms: Sequence[Term], roots: Sequence[Term]) -> set[Term]:
    """The products whose operand at `side` only products read, so that it is not needed once they do without it."""
    needed = set(roots)
    for term in reversed(terms):
        if term in needed if isinstance(term.head, View) else not isinstance(term.head, Contract):
            needed.update(term.operands)

    def is_private(operand: Term) -> bool:
        while isinstance(operand.head, View):
            (operand,) = operand.operands
        return bool(operand.operands) and operand not in needed

    return {term for term in terms if isinstance(term.head, Contract) and is_private(term.operands[side])}
