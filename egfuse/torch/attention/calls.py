"""Exchanges the calls of attention in Dynamo's graph for their terms, while AOTAutograd traces it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from egfuse.compiler.options import Options
from egfuse.torch.attention.blocks import flex_by_blocks
from egfuse.torch.attention.choice import terms_win
from egfuse.torch.attention.flex import flex_terms
from egfuse.torch.attention.sdpa import NAMES, SDPA, sdpa_library, sdpa_terms
from egfuse.torch.attention.stand_in import in_place_of
from egfuse.torch.nodes import edited, is_plain, op_name, traced, with_subgraphs
from egfuse.torch.passes.common import named_arguments, uses_tensor_cores


def attention_as_terms(root: GraphModule, options: Options) -> AbstractContextManager[None]:
    nodes = [node for module in with_subgraphs(root) for node in module.graph.nodes if node.op == "call_function"]
    may_choose = not _has_chosen_kernels(nodes)

    def prefers_terms(call: Node) -> bool:
        return not options.library or (may_choose and terms_win(call, options))

    exchanged: dict[Node, Callable[..., Any]] = {}
    for node in nodes:
        if op_name(node) == "flex_attention" and _is_ordinary(node):
            exchanged[node] = flex_by_blocks(node, options) or flex_terms
        elif node.target is SDPA and _is_ordinary(node):
            if prefers_terms(node):
                exchanged[node] = sdpa_terms
            elif uses_tensor_cores(traced(node)) and _has_boolean_mask(node):
                exchanged[node] = sdpa_library
    return edited(root, {node: in_place_of(node, terms) for node, terms in exchanged.items()})


def _is_ordinary(call: Node) -> bool:
    """A subclass, such as a jagged tensor, has attention of its own. An empty operand has no maximum."""
    values = tree_leaves([traced(call), *map(traced, call.all_input_nodes)])
    tensors = [each for each in values if isinstance(each, Tensor)]
    is_empty = any(isinstance(extent, int) and extent == 0 for each in tensors for extent in each.shape)
    return traced(call) is not None and all(map(is_plain, tensors)) and not is_empty


def _has_boolean_mask(call: Node) -> bool:
    mask = named_arguments(call, NAMES).get("attn_mask")
    return mask is not None and traced(mask).dtype is torch.bool


def _has_chosen_kernels(nodes: list[Node]) -> bool:
    """Whether the user has asked for some of PyTorch's kernels, around the compiled call or inside it."""
    flags: Any = torch.backends.cuda
    are_enabled = flags.flash_sdp_enabled() and flags.mem_efficient_sdp_enabled() and flags.math_sdp_enabled()
    return not are_enabled or any(op_name(node) == "_sdpa_kernel" for node in nodes)
