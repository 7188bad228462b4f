"""Calls whose arguments share memory. A trace takes them to be separate, so the plain function may have to run."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from egfuse.jit import nesting
from egfuse.jit.leaves import is_number
from egfuse.runtime import destinations
from egfuse.runtime.arguments import Operand
from egfuse.runtime.arrays import library_of
from egfuse.support.errors import Error


def _is_array(leaf: object) -> bool:
    kind: type = type(leaf)
    return library_of(kind) is not None and not is_number(leaf)


def has_repeats(leaves: Sequence[Any]) -> bool:
    """Whether one array is given twice."""
    arrays = [id(leaf) for leaf in leaves if _is_array(leaf)]
    return len(set(arrays)) < len(arrays)


def overlap(leaves: Sequence[Any], written: Collection[int]) -> bool:
    """Whether an array at one of the positions `written` shares an element with another."""
    if not written or len(leaves) < 2:
        return False
    operands = [Operand("an argument", leaf, scalar=not _is_array(leaf)) for leaf in leaves]
    finder = destinations.Overlaps(operands, written)
    return bool(finder.find(*(operands[position].address for position in finder.positions)))


def into(out: Any, results: Any) -> Any:
    """The plain function's `results`, copied into the arrays of `out` if there is one."""
    if out is None:
        return results
    leaves: list[Any] = []
    arrays: list[Any] = []
    nesting.flatten_like(out, structure := nesting.flatten(results, leaves), arrays)
    positions = [n for n, leaf in enumerate(leaves) if _is_array(leaf) or isinstance(leaf, np.generic)]
    outputs = destinations.given(arrays, len(positions))
    for position, output in zip(positions, outputs, strict=True):
        if (output.value.dtype, output.value.shape) != (leaves[position].dtype, leaves[position].shape):
            raise Error(f"{output.name} must be {leaves[position].dtype}{list(leaves[position].shape)}")
    drafts = destinations.temporaries(outputs)  # a result may be a view of an argument that is among `out`
    for position, draft in zip(positions, drafts, strict=True):
        draft.value[...] = leaves[position]
    destinations.copy(drafts, outputs)
    for position, output in zip(positions, outputs, strict=True):
        leaves[position] = output.value
    return nesting.unflatten(structure, iter(leaves))
