"""Graphs that choose a stream, or wait for one.

AOTAutograd drops or moves the waits, and keeps the choice of a stream only as a note on each node. So such a graph runs
as Dynamo recorded it, one call after another.
"""

from typing import Any

import torch
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch.fx import GraphModule, Interpreter, Node

from egfuse.torch.nodes import traced, with_subgraphs


def uses_streams(root: GraphModule) -> bool:
    return any(_is_stream_work(node) for module in with_subgraphs(root) for node in module.graph.nodes)


def _chosen_stream(node: Node) -> int | None:
    """The number, in Dynamo's table of objects, of the stream in whose `with` block the node is."""
    return node.meta.get("custom", {}).get("stream") if node.op.startswith("call_") else None


def _is_stream_work(node: Node) -> bool:
    takes_stream = any(isinstance(traced(operand), torch.Stream | torch.Event) for operand in node.all_input_nodes)
    is_stream_op = str(node.target).startswith("streams.")
    return node.op.startswith("call_") and (takes_stream or is_stream_op or _chosen_stream(node) is not None)


def _object(number: int) -> Any:
    """Dynamo may hold a GPU's stream as a `torch.Stream`, whose methods silently ignore a `torch.cuda.Event`."""
    found = get_external_object_by_index(number)
    if type(found) is torch.Stream and found.device.type == "cuda":
        return torch.cuda.Stream(  # type: ignore[no-untyped-call]
            stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type
        )
    return found


class _OnStreams(Interpreter):
    def run_node(self, n: Node) -> Any:
        if (number := _chosen_stream(n)) is None:
            return super().run_node(n)
        stream = _object(number)
        with torch.Stream(stream.stream_id, stream.device_index, stream.device_type):
            return super().run_node(n)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is get_external_object_by_index:
            return _object(*args)
        if target in (torch.ops.streams.wait_event, torch.ops.streams.record_event):
            event, stream = map(_object, args)
            return event.wait(stream) if target is torch.ops.streams.wait_event else event.record(stream)
        return super().call_function(target, args, kwargs)


def run_on_streams(module: GraphModule, *arguments: Any) -> Any:
    """No value is freed before the end: another stream may be reading it, while the user's variable would hold it."""
    return _OnStreams(module, garbage_collect_values=False).run(*arguments)
