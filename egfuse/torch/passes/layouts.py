"""The layouts of values in an ATen graph. A fusion takes any, so only what a call or the user sees is fixed."""

import torch
from torch.fx import Graph, Node

from egfuse.torch.nodes import example, examples, is_item, is_view
from egfuse.torch.passes.common import emit, is_fused, uses_tensor_cores

aten = torch.ops.aten

_IMAGES = {aten.convolution.default: 2, aten.convolution_backward.default: 3}  # how many operands, from the first
_LAST = torch.channels_last


def put_channels_last(graph: Graph) -> None:
    """cuDNN would transpose each operand and result of a convolution in a kernel of its own."""
    moved: dict[Node, torch.Tensor] = {}  # each value that now has its channels last, and what it was
    copies: dict[Node, Node] = {}  # of a value, in the other layout

    def copy(operand: Node, user: Node) -> Node:
        if operand in copies:
            return copies[operand]
        if operand in moved and operand.target is aten.alias.default:  # the copies must share their memory too
            copies[operand] = emit(user, aten.alias.default, copy(operand.all_input_nodes[0], user))
        elif operand in moved:
            # A fusion follows the fake value. PyTorch, which copies what no fusion can, follows the keyword.
            old_format = torch._prims_common.suggest_memory_format(moved[operand])
            copies[operand] = emit(user, aten.clone.default, operand, memory_format=old_format)
            copies[operand].meta["val"] = moved[operand]
        else:
            copies[operand] = emit(user, aten.clone.default, operand, memory_format=_LAST)
        return copies[operand]

    for node in list(graph.nodes):
        images = node.args[: _IMAGES.get(node.target, 0)]
        operands = [operand for operand in node.all_input_nodes if operand in moved]
        if images and all(example(x).dim() == 4 and uses_tensor_cores(example(x)) for x in images):
            if operands or not all(_has_channels_last(example(x)) for x in images):
                images = [x if _has_channels_last(example(x)) else copy(x, node) for x in images]
                node.args = (*images, *node.args[len(images) :])
                _move(node, moved)
        elif is_fused(node) and (not is_view(node) or node.target is aten.alias.default):
            if any(_is_alike(result, moved[operand]) for operand in operands for result in examples(node)):
                _move(node, moved)
        else:
            for operand in operands:
                node.replace_input_with(operand, copy(operand, node))


def _has_channels_last(tensor: torch.Tensor) -> bool:
    return torch._prims_common.suggest_memory_format(tensor) is _LAST


def _is_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dim() == 4 and repr(a.shape[0]) == repr(b.shape[0])


def _move(node: Node, moved: dict[Node, torch.Tensor]) -> None:
    if isinstance(old := example(node), torch.Tensor):
        with old.fake_mode:  # type: ignore[attr-defined]
            moved[node], node.meta["val"] = old, torch.empty_like(old, memory_format=_LAST)
        return
    for item in filter(is_item, node.users):
        if examples(item) and example(item).dim() == 4:
            _move(item, moved)


def reshape_for_as_strided(graph: Graph) -> None:
    """PyTorch uses `as_strided` to choose the strides of axes of one element, as after pooling. That is a reshape."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if _is_whole(node.all_input_nodes[0], *node.args[1:]):
            node.target, node.args = aten.view.default, node.args[:2]
    for node in graph.find_nodes(op="call_function", target=aten.as_strided_scatter.default):
        base, source, *layout = node.args
        if _is_whole(base, *layout):
            dense = emit(node, aten.clone.default, source, memory_format=torch.contiguous_format)
            node.target, node.args = aten.view.default, (dense, list(example(base).shape))


def _is_whole(base: Node, shape: list[int], strides: list[int], offset: int | None = None) -> bool:
    """Whether the layout covers all of `base`, in order. An argument's own offset may change between calls."""
    whole = example(base)
    if not all(isinstance(number, int) for number in (*shape, *strides, *whole.shape, *whole.stride())):
        return False
    part = torch.empty_strided(shape, strides, device="meta")
    is_at_start = offset is None or (offset == 0 and base.op != "placeholder" and whole.storage_offset() == 0)
    return is_at_start and part.is_contiguous() and whole.is_contiguous() and part.numel() == whole.numel()
