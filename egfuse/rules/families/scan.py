"""A scan along a long axis is cut into blocks, which many teams can take at once.

One kernel finds the total of each block, a small one scans those, and a third scans each block from the total of all
before it. So the operand is read twice, but no block waits for another, and all additions have a fixed order. A running
sum of 1,000,000 elements has 977 blocks of 1,024.
"""

import math
from collections.abc import Sequence

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import components, pointwise, replaced, view
from egfuse.ir.dtypes import Number
from egfuse.ir.index import interval, typical
from egfuse.ir.monoids import MONOIDS
from egfuse.ir.scans import SCANS
from egfuse.ir.terms import IndexMap, Reduce, Scan, Select, Term, coordinates, full
from egfuse.rules.definition import Rewrites, derived_by
from egfuse.rules.language.derivation import Derived

_SHORTEST_BLOCK = 16  # elements: the longest vector of a GPU's thread


def _in_blocks(terms: Sequence[Term], roots: Sequence[Term]) -> dict[Term, Term]:
    found = {}
    for term in terms:
        if isinstance(head := term.head, Scan) and not head.block and 0 not in term.shape:
            extent = term.shape[head.axis]
            block = max(_SHORTEST_BLOCK, 1 << math.isqrt(typical(extent)).bit_length())
            if interval(extent)[0] > block:
                seeds = _seeds(term.operands, head, block)
                found[term] = Term(Scan(head.axis, head.monoid, block), *term.operands, *seeds)
    return found


def _seeds(state: Sequence[Term], head: Scan, block: int) -> Sequence[Term]:
    """For each block, the state of all the elements before it. The last block, which may be short, is not read."""
    axis, shape = head.axis, state[0].shape
    *point, step = coordinates(len(shape) + 1)
    blocks = (*replaced(shape, axis, (shape[axis] - 1) // block), block)
    totals = _totals(head.monoid, [view(x, blocks, replaced(point, axis, point[axis] * block + step)) for x in state])
    identity = SCANS[head.monoid].identity([x.dtype for x in state])
    return components(
        Term(head, *(_padded(x, axis, value, at_start=True) for x, value in zip(totals, identity, strict=True)))
    )


def _totals(monoid: str, state: Sequence[Term]) -> Sequence[Term]:
    """The last state of a scan along the last axis."""
    axis = len(state[0].shape) - 1
    if monoid in MONOIDS:
        return components(Term(Reduce(monoid, (axis,)), *state))
    # A reduction has no order. But each addend only needs the product of the factors after it.
    factors, addends = state
    index, last = coordinates(axis + 1), factors.shape[axis] - 1
    following = view(_padded(factors, axis, 1, at_start=False), factors.shape, (*index[:axis], last + 1 - index[axis]))
    weights = view(Term(Scan(axis, "prod"), following), factors.shape, (*index[:axis], last - index[axis]))
    return [
        Term(Reduce("prod", (axis,)), factors),
        Term(Reduce("sum", (axis,)), pointwise("multiply", weights, addends)),
    ]


def _padded(x: Term, axis: int, value: Number, at_start: bool) -> Term:
    """`x` with one more element along `axis`."""
    shape, index = replaced(x.shape, axis, x.shape[axis] + 1), coordinates(len(x.shape))
    position = index[axis] - 1 if at_start else index[axis]
    inside = position if at_start else x.shape[axis] - 1 - position
    head = Select(inside, IndexMap(shape, replaced(index, axis, position)), IndexMap(shape, ()))
    return Term(head, x, full((), value, x.dtype))


@derived_by(_in_blocks, numerics="strict")
def scan_in_blocks(x: Tensor) -> Rewrites:
    """Many teams can then share one scan, of any monoid."""
    for left in eg.cumulative_sum(x, axis=0), eg.cumulative_max(x, axis=0):
        yield left, Derived(_in_blocks, left)
