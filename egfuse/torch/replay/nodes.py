"""Which of the ops that PyTorch runs may be inside a CUDA graph, and which values may stay in a graph's memory.

An op that waits for the GPU breaks a capture, which PyTorch cannot recover from. One that works on the host would not
be repeated by a replay. Neither shows in an op's schema, so only the ops that are known to do neither are captured.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from egfuse.ir.terms import postorder
from egfuse.torch.nodes import device_of, examples, is_item, is_plain, may_alias, op_name
from egfuse.torch.replay import device
from egfuse.torch.splitter import Piece

_ONLY_LAUNCH_KERNELS = re.compile(
    r"aten\.("
    r"(add|badd)?(mm|bmm|mv)|v?dot|_int_mm|_scaled_mm|_weight_int\dpack_mm"
    r"|convolution|_scaled_dot_product_(flash|efficient|cudnn)_attention"
    r"|sort|topk|cummax|cummin|logcumsumexp"
    r"|(max|avg|adaptive_max|_adaptive_avg)_pool\dd(_with_indices)?|_?upsample_\w+|grid_sampler_\dd"
    r"|randn?|randint|native_dropout"
    r")(_backward)?\.\w+"
)


def outside_graphs(graph: Graph, fusible: Collection[Node]) -> set[Node]:
    """The nodes that must run between programs."""
    if not any(device_of(node).type in device.KINDS for node in fusible):
        return set()
    calls = (node for node in graph.nodes if node.op.startswith("call_") and node not in fusible)
    return {node for node in calls if not is_item(node) and not _can_be_captured(node)}


def saved_alone(steps: Sequence[Piece | Node], first_saved: int | None) -> set[Node]:
    """The values whose memory only this pass and the backward one see. A user may hand any other to any stream."""
    if first_saved is None:
        return set()
    *between, output = [step for step in steps if isinstance(step, Node)]
    results: Any = output.args[0]

    def sharing(nodes: Sequence[Any]) -> set[Node]:
        def bases(node: Node) -> Sequence[Node]:
            return node.all_input_nodes if node.op == "call_function" and may_alias(node) else ()

        return set(postorder([node for node in nodes if isinstance(node, Node)], bases))

    shown = [*results[:first_saved], *(operand for node in between for operand in node.all_input_nodes)]
    return sharing(results[first_saved:]) - sharing(shown)


def _can_be_captured(node: Node) -> bool:
    if not isinstance(op := node.target, torch._ops.OpOverload) or not examples(node):
        return False
    operands = [tensor for operand in node.all_input_nodes for tensor in examples(operand)]
    if not all(is_plain(tensor) and tensor.device == device_of(node) for tensor in [examples(node)[0], *operands]):
        return False
    given = {**{each.name: value for each, value in zip(op._schema.arguments, node.args, strict=False)}, **node.kwargs}
    # Attention's seed for dropout is on the GPU if it is captured, and on the host if not. Both passes must agree.
    if given.get("dropout_p") or given.get("generator") is not None:
        return False
    return (op.is_view and op.namespace == "aten") or _ONLY_LAUNCH_KERNELS.fullmatch(op_name(node)) is not None
