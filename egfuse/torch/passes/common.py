"""What the passes share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from egfuse.torch.nodes import example, is_item, is_library_call, is_tensor_work
from egfuse.torch.ops import row_for

# The kinds of device whose libraries are fast only on 16-bit matrices with aligned rows.
TENSOR_CORES = ("cuda",)
_INHERITED = ("stack_trace", "recompute", "ac_graph_id", "partitioner_tag", "custom")


def uses_tensor_cores(tensor: torch.Tensor) -> bool:
    return tensor.device.type in TENSOR_CORES and tensor.dtype in (torch.bfloat16, torch.float16)


def is_fused(node: Node) -> bool:
    """Whether a fusion is likely to take the node. Its row may still refuse the arguments."""
    node = node.all_input_nodes[0] if is_item(node) else node
    return is_tensor_work(node) and row_for(node.target) is not None and not is_library_call(node)


def emit(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node of an ATen graph, with its fake value, which is part of the work of `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.meta = {key: before.meta[key] for key in _INHERITED if key in before.meta}
    with example(node.all_input_nodes[0]).fake_mode, enable_python_dispatcher():
        node.meta["val"] = op(*map_arg(args, example), **map_arg(kwargs, example))
    return node


def recomputed(node: Node) -> Node:
    """Tells the partitioner not to save it, as activation checkpointing does."""
    node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
    node.meta.setdefault("ac_graph_id", 0)
    return node


def named_arguments(node: Node, names: Sequence[str]) -> dict[str, Any]:
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}
