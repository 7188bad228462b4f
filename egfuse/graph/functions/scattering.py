"""Functions that put values into a tensor: at indices, or into an input itself."""

from egfuse.graph.functions.calls import Call, Operand, as_operand, public, term_of
from egfuse.graph.functions.indexing import check_picks
from egfuse.graph.functions.promotion import conform, require_stretches, stretch
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import cast, replaced
from egfuse.ir.dtypes import bool_, int32
from egfuse.ir.extents import as_axis
from egfuse.ir.index import Index
from egfuse.ir.terms import IndexMap, Scatter, Term, coordinates
from egfuse.support.errors import Error


def scattered(base: Term, picks: Term, values: Term, mapping: IndexMap, extent: Index, add: bool) -> Term:
    """Small dtypes are added in 32 bits, and rounded once."""
    dtype = base.dtype
    wide = dtype if not add or dtype.itemsize >= 4 else dtype.computed if dtype.is_float else int32
    return cast(Term(Scatter(mapping, extent, add), cast(base, wide), picks, cast(values, wide)), dtype)


def _along_axis(call: Call, x: Tensor, indices: Tensor, values: Operand, axis: int, add: bool) -> Term:
    base, picks, given = term_of(x), term_of(indices), as_operand(values)
    if len(base.shape) != len(picks.shape):
        raise Error("the tensor and the indices must have the same number of axes")
    if add and base.dtype is bool_:
        raise Error("bools cannot be added to")
    axis = as_axis(axis, len(base.shape))
    check_picks(call, picks, axis, base.shape[axis])
    shape = replaced(base.shape, axis, picks.shape[axis])
    for operand in (picks, given) if isinstance(given, Tensor) else (picks,):
        require_stretches(call, operand.shape, shape)
    *index, pick = coordinates(len(shape) + 1)
    mapping = IndexMap(shape, replaced(index, axis, pick))
    values_term = conform(call, given, shape, base.dtype)
    return scattered(base, stretch(picks, shape), values_term, mapping, base.shape[axis], add)


@public
def scatter(call: Call, x: Tensor, indices: Tensor, values: Operand, /, axis: int = -1) -> Term:
    """`x`, with `values` at `indices` along `axis`. Both broadcast to `x` along the other axes."""
    return _along_axis(call, x, indices, values, axis, add=False)


@public
def scatter_add(call: Call, x: Tensor, indices: Tensor, values: Operand, /, axis: int = -1) -> Term:
    """Like `scatter`, but adds. Values that meet are added in any order, so floats may differ between runs."""
    return _along_axis(call, x, indices, values, axis, add=True)


@public
def assign(call: Call, x: Tensor, value: Operand, /) -> Term:
    """Makes the call write `value` into the input `x`, and gives what is written. `x` itself keeps its old value."""
    target, given = term_of(x), as_operand(value)
    if x.fusion is None:
        raise Error(f"only an array input can be written into, and {x} is not one")
    if isinstance(given, Tensor):
        require_stretches(call, given.shape, target.shape)
    new = call.finish(conform(call, given, target.shape, target.dtype))
    x.fusion.add_update(x.term, new.term)
    return new.term
