"""Tensors that are made from scalars: constant, counting or random."""

import math

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import DType, category, float32, int64
from egfuse.ir.index import flatten, row_major
from egfuse.ir.terms import Iota, Term, coordinates
from egfuse.nvfuser.builder import Builder, Quantity, as_tensor
from egfuse.nvfuser.ops.table import Extent, Vector, op
from egfuse.support.errors import Error

OFFSET_STEP = 0x1CE4E5B9F4A7C151  # each offset is another stream, whose seed is this much further on

_ZERO, _ONE = Quantity(int64, 0), Quantity(int64, 1)


@op("full")
def _full(b: Builder, shape: Vector, fill_value: Quantity, dtype: DType) -> Tensor:
    result = eg.full(shape, as_tensor(fill_value, dtype))
    b.filled.add(result.term)
    return result


@op("iota")
def _iota(
    b: Builder, length: Extent, start: Quantity | None = None, step: Quantity | None = None, dtype: DType = int64
) -> Tensor:
    for x in filter(None, (start, step)):
        if category(x.dtype) != category(dtype):
            raise Error(f"a start or a step of {x.dtype} cannot give {dtype}")
        if isinstance(x.value, float) and not math.isfinite(x.value):
            raise Error(f"the start and the step must be finite, and one is {x.value}")
    if b.is_draft and step is not None and isinstance(step.value, int | float) and step.value == 0:
        raise Error("the step cannot be 0")
    b.require(length, f"the length cannot be {length}")
    first, distance = (as_tensor(x, dtype.computed) for x in (start or _ZERO, step or _ONE))
    return eg.astype(first + eg.arange(length, dtype=dtype.computed) * distance, dtype)


def _draw(b: Builder, name: str, shape: Vector, dtype: DType, seed: Quantity | None, offset: Quantity | None) -> Tensor:
    if seed is not None and offset is not None:
        key, stream = as_tensor(seed, int64), as_tensor(offset, int64)
    elif seed is None and offset is None:
        key, count = b.next_draw()
        stream = eg.full((), count)
    else:
        raise Error("rng_seed and rng_offset must be given together")
    b.fusion.assume(eg.zeros(extents := tuple(shape)).conditions)
    counter = Tensor(Term(Iota(extents, flatten(coordinates(len(extents)), row_major(extents)))))
    drawn: Tensor = getattr(eg, name)(key + stream * OFFSET_STEP, counter, dtype=dtype)
    return drawn


def _is(x: Quantity, number: int) -> bool:
    return isinstance(x.value, int | float) and x.value == number


@op("uniform")
def _uniform(
    b: Builder,
    minval: Quantity,
    maxval: Quantity,
    shape: Vector,
    rng_seed: Quantity | None = None,
    rng_offset: Quantity | None = None,
    dtype: DType = float32,
) -> Tensor:
    if _is(minval, 0) and _is(maxval, 1):  # drawn in the dtype itself, so that it is never rounded up to 1
        return _draw(b, "uniform", shape, dtype, rng_seed, rng_offset)
    low, high = as_tensor(minval, dtype.computed), as_tensor(maxval, dtype.computed)
    drawn = eg.astype(low + _draw(b, "uniform", shape, dtype.computed, rng_seed, rng_offset) * (high - low), dtype)
    return eg.where(drawn == eg.astype(high, dtype), eg.astype(low, dtype), drawn)  # the range is open at the top


@op("normal")
def _normal(
    b: Builder,
    mean: Quantity,
    std: Quantity,
    shape: Vector,
    rng_seed: Quantity | None = None,
    rng_offset: Quantity | None = None,
    dtype: DType = float32,
) -> Tensor:
    drawn = _draw(b, "normal", shape, dtype.computed, rng_seed, rng_offset)
    return eg.astype(as_tensor(mean, drawn.dtype) + drawn * as_tensor(std, drawn.dtype), dtype)


@op("rand_like")
def _rand_like(b: Builder, arg: Tensor) -> Tensor:
    return _draw(b, "uniform", list(arg.shape), arg.dtype, None, None)


@op("randn_like")
def _randn_like(b: Builder, arg: Tensor) -> Tensor:
    return _draw(b, "normal", list(arg.shape), arg.dtype, None, None)
