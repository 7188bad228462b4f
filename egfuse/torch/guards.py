"""Calls for which a compiled graph would be wrong, and which neither Dynamo nor AOTAutograd tells from the others."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from egfuse.graph.errors import Error
from egfuse.torch.nodes import is_plain

Function = Callable[..., Any]


def guarded(
    compiled: Function, eager: Function, traced: Sequence[Any], written: Collection[int], fallback: bool
) -> Function:
    """`compiled`, for arguments like those that it was `traced` with, and `eager` for the others.

    `written` has the positions of the arguments that the graph changes.
    """
    tensors = [position for position, argument in enumerate(traced) if is_plain(argument)]
    expected = _overlaps(traced, tensors, written) if written else []

    def run(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            reason = "an argument has a tangent for forward-mode differentiation"
        elif written and _overlaps(arguments, tensors, written) != expected:
            reason = "an argument that it changes overlaps the others differently than when it was traced"
        else:
            return compiled(*arguments)
        if not fallback:
            raise Error(f"fallback=False, and this call of the graph must run in PyTorch: {reason}")
        warnings.warn(f"egfuse leaves this call of the graph to PyTorch: {reason}", stacklevel=2)
        return eager(*arguments)

    return run


def _has_tangent(argument: Any) -> bool:
    if not isinstance(argument, torch.Tensor):
        return False
    return forward_ad.unpack_dual(argument).tangent is not None  # type: ignore[no-untyped-call]


def _overlaps(arguments: Sequence[Any], tensors: Sequence[int], written: Collection[int]) -> list[tuple[int, ...]]:
    """The positions and the offsets of each two tensors whose bytes may meet, where one of them is written."""
    storages = [arguments[position].untyped_storage() for position in tensors]  # one object for all its views
    if len(set(storages)) == len(storages):
        return []
    sharing = defaultdict(list)
    for position, storage in zip(tensors, storages, strict=True):
        sharing[storage].append(position)
    found: list[tuple[int, ...]] = []
    for group in sharing.values():
        if len(group) > 1 and any(position in written for position in group):
            spans = sorted((*_span(arguments[position]), position) for position in group if arguments[position].numel())
            reaching: list[tuple[int, int, int]] = []
            for start, end, position in spans:
                reaching = [earlier for earlier in reaching if earlier[1] > start]
                for other_start, _, other in reaching:
                    if position in written or other in written:
                        found.append((other, position, other_start, start))
                reaching.append((start, end, position))
    return found


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The first byte of its storage that it covers, and the one after the last."""
    first = int(tensor.storage_offset())
    last = first + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def differentiable_once(backward: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Refuses `create_graph=True`: the gradients would not depend on the inputs, and a second one would lack a term."""

    def run(arguments: list[Any]) -> Any:
        # AOTAutograd may have turned the mode off by now. The engine restores it for its callbacks.
        if torch._C._current_graph_task_id() >= 0:
            torch.autograd.Variable._execution_engine.queue_callback(_refuse_grad_mode)
        return backward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _refuse_grad_mode() -> None:
    if torch.is_grad_enabled():
        raise Error(
            "create_graph=True asks for gradients that can be differentiated, and a compiled backward pass gives none: "
            "run that function without torch.compile, or compile a function that uses torch.func.grad"
        )
