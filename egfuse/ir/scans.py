"""A prefix scan, such as a running sum, in terms of reductions, so that it needs no kind of kernel of its own.

The axis is cut into blocks. An element is the sum of its block up to itself, plus the running sum of the totals of
the blocks before, which is found in the same way. That repeats a block's length of additions for each element, so
blocks are short where elements are many, and long at the levels above, to keep those few.

For 2**20 floats the blocks have 8 elements. Their 2**17 totals are scanned in the same way, and so on, until what is
left fits one masked reduction.
"""

from functools import partial, reduce

from egfuse.ir.builders import pointwise, replaced, view
from egfuse.ir.index import Index, ceil_divide, exact_quotient, interval, minimum, product, typical
from egfuse.ir.monoids import MONOIDS
from egfuse.ir.terms import IndexMap, Iota, Reduce, Scan, Select, Term, coordinates, full

_SHORTEST, _LONGEST = 8, 512  # blocks; a GPU does the additions of the shortest while it waits for memory
_FREE_ADDITIONS = 1 << 20  # that take about as long as a launch


def expand_scan(x: Term, scan: Scan) -> Term:
    """A term that equals `scan` of `x`. The extent of its axis must be bounded."""
    return x if 0 in x.shape else _level(x, scan, max(_FREE_ADDITIONS, typical(product(x.shape))))


def _level(x: Term, scan: Scan, additions: int) -> Term:
    axis, op = scan.axis, MONOIDS[scan.monoid].stages[0].op
    extent, index = x.shape[axis], coordinates(len(x.shape))
    block = _SHORTEST
    while block < _LONGEST and 2 * block * typical(product(x.shape)) <= additions:
        block *= 2
    *point, step = coordinates(len(x.shape) + 1)
    if interval(extent)[1] <= 2 * block:
        return x if extent == 1 else _fold(x, scan, (*x.shape, extent), step, point[axis] - step)

    def inside(position: Index) -> Index:
        return minimum(position, extent - 1) if exact_quotient(extent, block) is None else position

    # No block comes after the last. So if that is short, its total may be left out, or count an element twice.
    count, position = extent // block, point[axis] * block + step
    if interval(extent)[0] < block:
        count, position = ceil_divide(extent, block), inside(position)
    totals = _fold(x, scan, (*replaced(x.shape, axis, count), block), position, None)
    earlier = IndexMap(x.shape, replaced(index, axis, index[axis] // block - 1))
    head = Select(index[axis] - block, earlier, IndexMap(x.shape, ()))
    before = Term(head, _level(totals, scan, additions), _identity(x, scan, ()))
    start, within = index[axis] // block * block, index[axis] % block
    if block > _SHORTEST:
        return pointwise(op, before, _fold(x, scan, (*x.shape, block), inside(start + step), within - step))
    own = (_element(x, scan, x.shape, inside(start + k), within - k if k else None) for k in range(block))
    return pointwise(op, before, reduce(partial(pointwise, op), own))  # unrolled, so that it is pointwise


def _fold(x: Term, scan: Scan, shape: tuple[Index, ...], position: Index, condition: Index | None) -> Term:
    return Term(Reduce(scan.monoid, (len(x.shape),)), _element(x, scan, shape, position, condition))


def _element(x: Term, scan: Scan, shape: tuple[Index, ...], position: Index, condition: Index | None) -> Term:
    """`x` at `position` along the axis where `condition >= 0`, and the identity elsewhere."""
    terms = view(x, shape, replaced(coordinates(len(x.shape)), scan.axis, position))
    if condition is not None:  # all are read, so that the lanes of a vector share their loads
        slack = Term(Iota(shape, condition))
        counts = pointwise("greater_equal", slack, full(shape, 0, slack.dtype))
        terms = pointwise("where", counts, terms, _identity(x, scan, shape))
    return terms


def _identity(x: Term, scan: Scan, shape: tuple[Index, ...]) -> Term:
    return full(shape, MONOIDS[scan.monoid].identity([x.dtype])[0], x.dtype)
