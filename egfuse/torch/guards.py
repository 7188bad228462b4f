"""Checks made at each call, for the cases that neither Dynamo nor AOTAutograd guards against."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from egfuse.runtime.destinations import recent_addresses
from egfuse.support.errors import Error
from egfuse.torch.counts import count
from egfuse.torch.nodes import is_plain, storage_id, traced
from egfuse.torch.sizes import hint

Function = Callable[..., Any]


def uncompiled(eager: Function, reason: str, fallback: bool) -> Function:
    """`eager`, with a warning, if the user allows it."""
    if not fallback:
        raise Error(f"fallback=False, and this graph must run in PyTorch: {reason}")
    warnings.warn(f"egfuse leaves this graph to PyTorch: {reason}", stacklevel=2)
    count(uncompiled=[reason])
    return eager


def guarded(
    compiled: Function, eager: GraphModule, example_inputs: Sequence[Any], written: Collection[int], fallback: bool
) -> Function:
    """`compiled`, for arguments like `example_inputs`, and `eager` for the others.

    `written` has the positions of the arguments that the graph changes.
    """
    overlaps_otherwise = _OverlapGuard(eager.graph, example_inputs, written).fails if written else None

    def run(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            reason = "in this call an argument has a tangent for forward-mode differentiation"
        elif overlaps_otherwise and overlaps_otherwise(arguments):
            reason = "in this call an argument that it changes overlaps the others in a way that was not traced"
        else:
            return compiled(*arguments)
        return uncompiled(eager, reason, fallback)(*arguments)

    return run


def _has_tangent(argument: Any) -> bool:
    if not isinstance(argument, torch.Tensor):
        return False
    return forward_ad.unpack_dual(argument).tangent is not None  # type: ignore[no-untyped-call]


class _OverlapGuard:
    """Tracing sees that two arguments overlap only if they have one storage, and Dynamo does not guard even that."""

    def __init__(self, graph: Graph, example_inputs: Sequence[Any], written: Collection[int]) -> None:
        self._written = written
        self._positions = [position for position, argument in enumerate(example_inputs) if is_plain(argument)]
        examples = [traced(node) for node in graph.find_nodes(op="placeholder")]
        symbolic = {p for p in self._positions if examples[p] is not None and has_free_symbols(examples[p])}
        self._lengths = [(p, 0 if p in symbolic else _length(example_inputs[p])) for p in self._positions]
        self._fixed = [] if symbolic else [length for _, length in self._lengths]
        self._disjoint = recent_addresses()  # at which tensors of those lengths do not overlap
        self._expected = self._overlaps(example_inputs, _place_in_storage)

    def fails(self, arguments: Sequence[Any]) -> bool:
        if self._positions and type(arguments[self._positions[0]]) is FakeTensor:  # Dynamo's DDP optimizer runs it so
            return False
        if (addresses := [arguments[position].data_ptr() for position in self._positions]) in self._disjoint:
            return bool(self._expected)
        # The usual call has no overlap at all. A length that varies is at most that of the storage.
        lengths = self._fixed or [n or arguments[p].untyped_storage().nbytes() for p, n in self._lengths]
        end = 0
        for start, length in sorted(zip(addresses, lengths, strict=True)):
            if start < end:
                break
            end = start + length
        else:
            if self._fixed:
                self._disjoint.appendleft(addresses)
            return bool(self._expected)
        if len(found := self._overlaps(arguments, _place_in_memory)) != len(self._expected):
            return True
        return bool(found) and self._overlaps(arguments, _place_in_storage) != self._expected

    def _overlaps(self, arguments: Sequence[Any], place: Callable[[Any], tuple[int, int]]) -> set[tuple[int, ...]]:
        """The positions and the starts of each two tensors whose bytes may meet, where one of them is written."""
        found: set[tuple[int, ...]] = set()
        reaching: list[tuple[tuple[int, int], int, int]] = []
        for (space, start), position, fixed in sorted((place(arguments[p]), p, n) for p, n in self._lengths):
            if length := fixed or _length(arguments[position]):
                reaching = [earlier for earlier in reaching if earlier[0] > (space, start)]
                for _, other_start, other in reaching:
                    if position in self._written or other in self._written:
                        found.add((other, position, other_start, start))
                reaching.append(((space, start + length), start, position))
        return found


def _place_in_memory(tensor: torch.Tensor) -> tuple[int, int]:
    """The host and all GPUs share one address space."""
    return 0, tensor.data_ptr()


def _place_in_storage(tensor: torch.Tensor) -> tuple[int, int]:
    return storage_id(tensor), hint(tensor.storage_offset()) * tensor.itemsize


def _length(tensor: torch.Tensor) -> int:
    """In bytes, from its first element to the end of its last."""
    if tensor.is_contiguous():
        return int(hint(tensor.numel())) * tensor.itemsize
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(hint(last)) + 1) * tensor.itemsize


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
