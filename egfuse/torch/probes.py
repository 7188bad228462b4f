"""Finds the layout that eager gives a call's results, by making the call on small real tensors.

Tracing takes strides and aliases from Python models of the ops, and some models differ from the kernels. Given a
channels-last `x` of shape (64, 32, 56, 56), the model of `x.roll(1, 2)` says contiguous. The same call on a
channels-last tensor of shape (3, 3, 3, 3) shows that the CPU's kernel keeps the channels last.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from egfuse.torch.sizes import hint

_SHORT = 3  # the longest axis in a first probe
_MOST_ELEMENTS = 1 << 20  # of a tensor in any probe


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    operand: int | None = None  # for a result that is an operand itself, its position among the tensor operands

    @property
    def order(self) -> list[int]:
        """The axes, from the slowest to the fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def long_axes(self) -> list[int]:
        """Those of more than one element, in the same order. The strides of the others address nothing."""
        return [axis for axis in self.order if self.shape[axis] > 1]

    @property
    def span(self) -> int:
        """The number of elements from its first to its last in memory, both included."""
        return 1 + sum(max(0, extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))

    def shrunk(self, limit: int) -> "Layout":
        """With no axis longer than `limit`, in the same order, and with a gap wherever this layout has one."""
        shape, strides = tuple(min(extent, limit) for extent in self.shape), {0: 0}  # each stride, and its new value
        span = shrunk_span = 1
        for axis in reversed(self.order):
            if stride := self.strides[axis]:
                new = strides.setdefault(stride, shrunk_span * (1 if stride == span else 2))
                if shape[axis] > 1:
                    span, shrunk_span = stride * self.shape[axis], max(shrunk_span, new * shape[axis])
        return Layout(shape, tuple(strides[stride] for stride in self.strides), self.dtype, self.device)


def layout_of(tensor: torch.Tensor, operand: int | None = None) -> Layout:
    shape, strides = (tuple(map(hint, numbers)) for numbers in (tensor.shape, tensor.stride()))
    return Layout(shape, strides, tensor.dtype, tensor.device, operand)


def eager_layouts(function: Callable[..., Any], args: Any, kwargs: Any, traced: Sequence[torch.Tensor]) -> list[Layout]:
    """One for each of the `traced` results of the call, or none if tracing was right or no probe could tell."""
    leaves, structure = tree_flatten((args, kwargs))
    try:
        operands = [layout_of(leaf) if isinstance(leaf, torch.Tensor) else hint(leaf) for leaf in leaves]
        results = [*map(layout_of, traced)]
        hash(tuple(operands))
    except (LookupError, TypeError):
        return []
    tensors = [each for each in (*operands, *results) if isinstance(each, Layout)]
    sizes = [math.prod(each.shape) for each in tensors]
    named_size = math.prod(each for each in operands if isinstance(each, int) and each > 0)
    if named_size > _MOST_ELEMENTS and max(sizes) > max([_MOST_ELEMENTS, *sizes[: -len(results)]]):
        return []  # as `x.new_zeros(50_000, 50_000)`, which is no smaller for a small `x`
    longest = max([_SHORT, *(extent for each in tensors for extent in each.shape)])
    while longest > _SHORT and any(math.prod(each.shrunk(longest).shape) > _MOST_ELEMENTS for each in tensors):
        longest //= 2
    # Where all is contiguous, only an alias can be mistaken, and the CPU can show that.
    on_device = any(each.long_axes != sorted(each.long_axes) for each in tensors)
    # A kernel may be chosen by size, so a disagreement is tried again as near the real size as is cheap.
    for limit in _SHORT, longest:
        shrunk = [each.shrunk(limit) if isinstance(each, Layout) else each for each in operands]
        found = _probe(function, structure, on_device, *shrunk)
        if [*map(_which_axes_are_long, found)] != [*map(_which_axes_are_long, results)]:
            found = []
        elif all(a.operand is None and a.long_axes == b.long_axes for a, b in zip(found, results, strict=True)):
            return []
    return found


def _which_axes_are_long(layout: Layout) -> list[bool]:
    return [extent > 1 for extent in layout.shape]


@lru_cache(4096, typed=True)
def _probe(function: Callable[..., Any], structure: TreeSpec, on_device: bool, *operands: Any) -> list[Layout]:
    """The CPU goes first: it raises for an index that is out of range, where a GPU would lose its context."""
    devices = {each.device for each in operands if isinstance(each, Layout)}
    gpus = [device for device in devices if device.type == "cuda" and on_device]
    with _disable_current_modes(), no_python_dispatcher(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for value in 0, 1:  # 0 is an index into any axis, and 1 is a divisor
            with suppress(Exception), torch.random.fork_rng(gpus):
                found = _call(function, structure, operands, value, "cpu")
                return _call(function, structure, operands, value, None) if gpus else found
    return []


def _call(function: Callable[..., Any], structure: TreeSpec, operands: Any, value: int, device: Any) -> list[Layout]:
    def filled(like: Layout) -> torch.Tensor:
        memory = torch.full((like.span,), value, dtype=like.dtype, device=device or like.device)
        return memory.as_strided(like.shape, like.strides)

    leaves = [filled(each) if isinstance(each, Layout) else each for each in operands]
    positions = {id(leaf): position for position, leaf in enumerate(filter(torch.is_tensor, leaves))}
    args, kwargs = tree_unflatten(leaves, structure)
    results = filter(torch.is_tensor, tree_leaves(function(*args, **kwargs)))
    return [layout_of(result, positions.get(id(result))) for result in results]
