"""Attention whose mask is known before the graph runs.

A model that would pass `is_causal` in eager often builds the mask when it is traced, since it may not look at values
then. With a mask, attention reads it and does all the work. Without one it skips the half above the diagonal.
"""

from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Graph, Node, map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from egfuse.ir.terms import postorder
from egfuse.torch.attention.sdpa import NAMES, SDPA
from egfuse.torch.attention.terms import laid_out
from egfuse.torch.nodes import storage_id, traced
from egfuse.torch.passes.common import named_arguments

_LAYOUT_BLIND = ("transpose", "permute", "reshape", "contiguous")  # methods that work with any strides


def drop_known_masks(graph: Graph) -> None:
    """A constant mask that allows everything goes, and a causal one becomes `is_causal`."""
    calls = graph.find_nodes(op="call_function", target=SDPA)
    constants = _constants(graph) if calls else set()
    causal: dict[Node, bool | None] = {}
    for call in calls:
        given = named_arguments(call, NAMES)
        if (mask := given.get("attn_mask")) not in constants or given.get("is_causal", False) is not False:
            continue
        if mask not in causal:
            causal[mask] = _is_causal(mask)
        given |= {"attn_mask": None, "is_causal": causal[mask]}
        if causal[mask] is not None and all(isinstance(stride, int) for stride in traced(call).stride()):
            call.args, call.kwargs = (), given
            if not _hides_layout(call):
                _keep_layout(call)


def _constants(graph: Graph) -> set[Node]:
    """The nodes that depend on no argument and are never written to. Floats are left out: autocast may change them."""
    values = {node: value for node in graph.nodes if isinstance(value := traced(node), torch.Tensor)}
    memory = {node: storage_id(t) for node, t in values.items() if torch._C._has_storage(t)}
    written = {memory[node] for node in memory if _is_written(values[node]) or any(map(_is_opaque, node.users))}
    constants: set[Node] = set()
    for node in memory:
        is_pure = node.op in ("call_function", "call_method") and memory[node] not in written
        if is_pure and not values[node].is_floating_point() and all(n in constants for n in node.all_input_nodes):
            constants.add(node)
    return constants


def _is_written(value: torch.Tensor) -> bool:
    """Tracing has run the whole graph on this fake tensor. One of inference mode keeps no count."""
    return value.is_inference() or value._version > 0


def _is_opaque(call: Node) -> bool:
    """Whether it may write to an operand and not be counted, as a custom op, a Triton kernel and `_foreach_*` do."""
    is_registered = isinstance(call.target, OpOverload | OpOverloadPacket | HigherOrderOperator)
    return is_registered or getattr(call.target, "__name__", "").startswith("_foreach_")


class _Repeatable(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Refuses an op whose result may differ from one run to the next."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name():
            raise RuntimeError(f"{op} is not a constant")
        return op(*args, **(kwargs or {}))


def _is_causal(mask: Node) -> bool | None:
    """False if the mask allows everything, and None if it is of another kind."""
    values: dict[Node, Any] = {}
    try:
        with _Repeatable():  # type: ignore[no-untyped-call]
            for node in postorder([mask], lambda node: node.all_input_nodes):
                args: Any
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
                values[node] = function(*args, **kwargs)
            allowed = values[mask]
            if allowed.dtype is not torch.bool or allowed.dim() < 2:
                return None
            if allowed.all():
                return False
            rows, columns = allowed.shape[-2:]
            return (rows == columns and bool((allowed == allowed.new_ones(rows, rows).tril()).all())) or None
    except RuntimeError:
        return None


def _hides_layout(node: Node) -> bool:
    """Whether the value is made contiguous before anything could tell its strides."""
    pending = list(node.users)
    for user in pending:
        if user.op != "call_method" or user.target not in _LAYOUT_BLIND or _is_written(traced(user)):
            return False
        pending += user.users if user.target != "contiguous" else ()
    return True


def _keep_layout(call: Node) -> None:
    """Without a mask PyTorch may pick a kernel that gives other strides, on which a later `view` would fail."""
    with call.graph.inserting_after(call):
        kept = call.graph.call_function(_with_strides, (call, traced(call).stride()))
    kept.meta = dict(call.meta)
    call.replace_all_uses_with(kept, lambda user: user is not kept)


def _with_strides(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return x if x.stride() == strides else laid_out(x, sorted(range(-x.dim(), 0), key=lambda axis: -strides[axis]))
