"""Gives a function the dtypes and the layout of the call of attention that it stands in for."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from egfuse.torch.nodes import traced
from egfuse.torch.sizes import hint

_OPERANDS = ("query", "key", "value")


def in_place_of(call: Node, function: Callable[..., Any]) -> Callable[..., Any]:
    """Autocast has chosen the call's dtype, and is off inside.

    A later `view` may rely on the result's strides, so `function` is also given the `order` of its axes in memory.
    """
    like = tree_leaves(traced(call))[0]
    dtype, device = like.dtype, like.device.type
    order = sorted(range(-like.dim(), 0), key=lambda axis: -hint(like.stride(axis)))

    def rounded(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        operands = [*args[:3], *(kwargs.pop(name) for name in _OPERANDS[len(args) :])]
        if torch.is_autocast_enabled(device):  # it also rounds a bias, and the least float32 becomes -inf
            args, kwargs = tuple(map(rounded, args)), {name: rounded(value) for name, value in kwargs.items()}
        with torch.autocast(device, enabled=False):
            return function(*(x.to(dtype) for x in operands), *args[3:], **kwargs, order=order)

    return stand_in
