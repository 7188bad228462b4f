"""Convolutions over few channels, such as an image's three, for which cuDNN has no fast kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from egfuse.torch.nodes import traced
from egfuse.torch.passes.common import named_arguments, uses_tensor_cores

_NAMES = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_ALIGNED = 8  # channels


def multiply_patches(graph: Graph) -> None:
    """Where the windows tile the image, the convolution is one matrix product."""
    for call in graph.find_nodes(op="call_function", target=torch.conv2d):
        given = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1} | named_arguments(call, _NAMES)
        result, weight = traced(call), traced(given["weight"])
        if result is None or result.dim() != 4 or not uses_tensor_cores(result) or given["groups"] != 1:
            continue
        if not all(isinstance(extent, int) for extent in weight.shape) or weight.shape[1] % _ALIGNED == 0:
            continue
        if [_pair(given[name]) for name in ("stride", "padding", "dilation")] == [weight.shape[2:], (0, 0), (1, 1)]:
            layout = torch._prims_common.suggest_memory_format(result)
            with graph.inserting_before(call):
                new = graph.call_function(_patches, (given["input"], given["weight"], given["bias"], layout))
            new.meta = call.meta
            call.replace_all_uses_with(new)
            graph.erase_node(call)


def _pair(value: Any) -> tuple[Any, ...]:
    return (tuple(value) * 2)[:2] if isinstance(value, list | tuple) else (value, value)


def _patches(x: Tensor, weight: Tensor, bias: Tensor | None, layout: torch.memory_format) -> Tensor:
    height, width = weight.shape[2:]
    rows, columns = x.shape[2] // height, x.shape[3] // width
    tiled = x[:, :, : rows * height, : columns * width].reshape(*x.shape[:2], rows, height, columns, width)
    product = torch.nn.functional.linear(tiled.permute(0, 2, 4, 1, 3, 5).flatten(3), weight.flatten(1), bias)
    return product.permute(0, 3, 1, 2).clone(memory_format=layout)
