"""Bringing operands to one shape and one dtype."""

from collections.abc import Sequence
from functools import reduce

from egfuse.graph.functions.calls import DEFAULT_DTYPES, Call, Operand
from egfuse.graph.tensor import Tensor
from egfuse.ir.builders import cast, view
from egfuse.ir.dtypes import DType, bool_, category, float64, int64, promote
from egfuse.ir.index import Index, interval, minimum
from egfuse.ir.terms import Shape, Term, coordinates
from egfuse.support.errors import Error


def is_weak(operand: Operand) -> bool:
    return not isinstance(operand, Tensor) or operand.weak


def own_dtype(operand: Operand) -> DType:
    if isinstance(operand, Tensor):
        return operand.dtype
    return bool_ if isinstance(operand, bool) else float64 if isinstance(operand, float) else int64


def default_dtype(operand: Operand) -> DType:
    """The dtype of `operand` where it meets no other."""
    return DEFAULT_DTYPES[category(own_dtype(operand))] if is_weak(operand) else own_dtype(operand)


def common_dtype(operands: Sequence[Operand], weak: bool) -> DType:
    """Within the highest category, tensors decide before scalar arguments, and those before numbers.

    Scalars decide only for a `weak` result: otherwise they give the category's default.
    """
    highest = max(category(own_dtype(operand)) for operand in operands)
    leading = [operand for operand in operands if category(own_dtype(operand)) == highest]
    deciding = [operand for operand in leading if not is_weak(operand)]
    if weak:
        deciding = [operand for operand in leading if isinstance(operand, Tensor)] or leading
    return reduce(promote, map(own_dtype, deciding)) if deciding else DEFAULT_DTYPES[highest]


def common_extent(call: Call, extents: Sequence[Index], otherwise: str) -> Index:
    """The one extent that all of `extents` must be, a constant if any is."""
    chosen = min(extents, key=lambda extent: not isinstance(extent, int))
    for extent in extents:
        if extent != chosen:
            call.require_equal(extent, chosen, otherwise)
    return chosen


def stretches(extent: Index) -> bool:
    """Whether `extent` is never more than 1. That of `x[:1]` may also be 0."""
    return interval(extent)[1] == 1


def _require_stretches(call: Call, extent: Index, wanted: Index, otherwise: str) -> None:
    if stretches(extent):
        call.require(extent - minimum(1, wanted) if extent != 1 else 0, otherwise)
    else:
        call.require_equal(extent, wanted, otherwise)


def common_shape(call: Call, shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    otherwise, common = f"the shapes {' and '.join(map(str, shapes))} do not broadcast", []
    for axis in range(-max(map(len, shapes)), 0):
        extents = [shape[axis] for shape in shapes if len(shape) >= -axis]
        if fixed := [extent for extent in extents if not stretches(extent)]:
            common.append(common_extent(call, fixed, otherwise))
            for extent in filter(stretches, extents):
                _require_stretches(call, extent, common[-1], otherwise)
        else:
            common.append(reduce(minimum, extents))
    return tuple(common)


def stretch(term: Term, shape: Shape) -> Term:
    """`term` broadcast to a shape that it is known to broadcast to."""
    if term.shape == shape:
        return term
    index = coordinates(len(shape))[len(shape) - len(term.shape) :]
    return view(term, shape, [0 if stretches(extent) else i for i, extent in zip(index, term.shape, strict=True)])


def require_stretches(call: Call, source: Shape, shape: Shape) -> None:
    otherwise = f"the shape {source} does not broadcast to {shape}"
    if len(source) > len(shape):
        raise Error(otherwise)
    for extent, wanted in zip(reversed(source), reversed(shape), strict=False):
        _require_stretches(call, extent, wanted, otherwise)


def conform(call: Call, operand: Operand, shape: Shape, dtype: DType) -> Term:
    if isinstance(operand, Tensor):
        return stretch(cast(operand.term, dtype), shape)
    return call.constant(operand, shape, dtype)
