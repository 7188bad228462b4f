"""Random arguments for a fusion."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from egfuse.graph.fusion import Fusion, is_scalar
from egfuse.graph.sizes import measure
from egfuse.graph.specialization import declared_layouts
from egfuse.ir.dtypes import DType, bool_
from egfuse.ir.extents import value_of
from egfuse.ir.terms import Gather, Scatter, Term, walk
from egfuse.runtime.arrays.library import Description
from egfuse.support.errors import Error

_SMALL = 8  # the bound on integers that are not indices


def make_inputs(fusion: Fusion, sizes: Mapping[str, int], seed: int) -> list[Any]:
    """With the declared strides. Floats are normal, and an integer that leads to a gather is below its extent."""
    layouts = declared_layouts(fusion, **sizes)
    measure(fusion, [layout.shape for layout in layouts])
    rng, limits, inputs = np.random.default_rng(seed), index_limits(fusion, sizes), []
    for argument, layout in zip(fusion.arguments, layouts, strict=True):
        dtype = argument.term.dtype
        description = Description(dtype, layout.shape, layout.strides, None)
        if description.span * dtype.computed.itemsize > sys.maxsize:
            raise Error(f"argument {argument.name!r}, of the shape {layout.shape}, cannot fit in memory")
        values = draw(rng, description.span, dtype, limits.get(argument.term, _SMALL))
        if is_scalar(argument):
            inputs.append(float(values[0]) if dtype.is_float else values.item())
        elif description.span:
            memory, before = values.view(np.uint8), description.lead_bytes
            inputs.append(np.ndarray(layout.shape, dtype.numpy, memory, before, description.byte_strides))
        else:
            inputs.append(values.reshape(layout.shape))
    return inputs


def index_limits(fusion: Fusion, sizes: Mapping[str, int]) -> dict[Term, int]:
    """For each integer term that leads to the index of a gather or a scatter, the smallest extent that it indexes."""
    limits: dict[Term, int] = {}
    for term in reversed(walk(fusion.roots)):
        passed = [limits.get(term)] * len(term.operands)
        if isinstance(term.head, Gather | Scatter):
            passed[1] = value_of(term.head.extent, sizes)
        for operand, limit in zip(term.operands, passed, strict=True):
            if limit is not None and operand.dtype.is_integer:
                limits[operand] = min(limit, limits.get(operand, limit))
    return limits


def draw(rng: np.random.Generator, count: int, dtype: DType, limit: int = _SMALL) -> Any:
    if dtype.is_float:
        return rng.standard_normal(count, dtype.computed.numpy).astype(dtype.numpy, copy=False)
    return rng.integers(0, 2 if dtype is bool_ else max(1, min(limit, int(dtype.highest) + 1)), count, dtype.numpy)
