"""A scatter of many values into few elements is privatised: it combines into several copies, which are then reduced.

A GPU makes the atomic updates of one address one after another. The gradient of an embedding of 2 x 768 adds 32,768
rows into 2, which is 16,384 updates for each address. In 64 copies, which take the rows in turn, it is 256.
"""

from collections.abc import Sequence

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import pointwise
from egfuse.ir.index import Coordinate, flatten, product, row_major, typical, variables
from egfuse.ir.monoids import MONOIDS
from egfuse.ir.terms import IndexMap, Reduce, Scatter, Term, full
from egfuse.rules.definition import Rewrites, derived_by
from egfuse.rules.language.derivation import Derived

_MOST_COPIES = 64
_FEWEST_UPDATES = 16  # of each element of a copy, on average; so to fill and reduce the copies is little work


def _in_copies(terms: Sequence[Term], roots: Sequence[Term]) -> dict[Term, Term]:
    found = {}
    for term in terms:
        if isinstance(head := term.head, Scatter) and head.op and (size := typical(product(term.shape))):
            copies = min(_MOST_COPIES, typical(product(head.map.shape)) // (size * _FEWEST_UPDATES))
            if copies > 1:
                found[term] = _privatised(term, head, head.op, copies)
    return found


def _privatised(term: Term, head: Scatter, op: str, copies: int) -> Term:
    base, picks, values = term.operands
    shape, index = head.map.shape, head.map.index
    # Values can meet only if they differ along axes that their place does not depend on, other than by the pick.
    placing = {variable for each in index for variable in variables(each)}
    meeting = [axis for axis in range(len(shape)) if Coordinate(axis) not in placing]
    turn = flatten([Coordinate(axis).expr for axis in meeting], row_major(tuple(shape[axis] for axis in meeting)))
    (monoid,) = (each for each in MONOIDS.values() if [stage.op for stage in each.stages] == [op])
    (identity,) = monoid.identity([term.dtype])
    spread = Scatter(IndexMap(shape, (turn % copies, *index)), head.extent, op)
    totals = Term(spread, full((copies, *term.shape), identity, term.dtype), picks, values)
    return pointwise(op, base, Term(Reduce(monoid.name, (0,)), totals))


@derived_by(_in_copies)
def scatter_in_copies(x: Tensor, picks: Tensor, values: Tensor) -> Rewrites:
    """Fewer updates then wait for each other."""
    left = eg.scatter_add(x, picks, values, axis=0)
    yield left, Derived(_in_copies, left)
