"""A PyTorch function as one fusion."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import egfuse as eg
from egfuse.graph.fusion import Fusion
from egfuse.ir.extents import overlaps
from egfuse.support.errors import Error, located
from egfuse.torch.decompositions import decompositions
from egfuse.torch.nodes import base_of, drop_assertions, example, examples, op_name, writes_in_place
from egfuse.torch.ops import dtype_of
from egfuse.torch.sizes import Sizes
from egfuse.torch.translation import Builder


def capture(fn: Callable[..., Any], /, *tensors: torch.Tensor) -> Fusion:
    """The fusion that computes `fn` on tensors of these shapes and strides. Its outputs have eager's strides."""
    with located("capture"):
        if wrong := [type(tensor).__name__ for tensor in tensors if not isinstance(tensor, torch.Tensor)]:
            raise Error(f"each argument must be a tensor, and one is a {wrong[0]}: bind it in the function")
        try:
            graph = _trace(fn, tensors)
        except RuntimeError as error:
            raise Error(f"PyTorch cannot trace the function: {error}") from error
        _require_one_device(graph)
        builder = Builder(Sizes(graph))
        for node in graph.nodes:
            if node.op == "placeholder":
                builder.declare(node)
            elif node.op == "get_attr":
                builder.values[node] = _constant(node)
            elif node.op == "output":
                for result in node.args[0]:
                    _output(builder, result)
            elif node.target is torch.ops.aten.copy_.default:
                raise Error("the function writes to an argument: return the new value, or use torch.compile")
            else:
                try:
                    builder.apply(node)
                except (Error, TypeError) as error:
                    shapes = ", ".join(str(list(t.shape)) for n in node.all_input_nodes for t in examples(n))
                    raise Error(f"{op_name(node)} of {shapes or 'numbers'} cannot be compiled: {error}") from None
        return builder.fusion


def _trace(fn: Callable[..., Any], tensors: tuple[torch.Tensor, ...]) -> Graph:
    def traced(function: Callable[..., Any], table: Any = None) -> torch.fx.GraphModule:
        # Detached, so that a tensor that is given twice is still two inputs.
        arguments = [tensor.detach() for tensor in tensors]
        with torch.no_grad(), enable_python_dispatcher():
            return make_fx(function, table, tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)

    module = traced(lambda *arguments: tree_leaves(fn(*arguments)), decompositions())
    if any(map(writes_in_place, module.graph.nodes)):
        module = traced(torch.func.functionalize(module), decompositions())
    drop_assertions(module.graph)
    module.graph.eliminate_dead_code()
    return module.graph


def _require_one_device(graph: Graph) -> None:
    """A tensor with no axes may stay on the host, unless it is a result."""
    results = graph.output_node().all_input_nodes
    placed = [t for node in graph.nodes for t in examples(node) if t.dim() or not t.is_cpu or node in results]
    if len(devices := sorted({str(tensor.device) for tensor in placed})) > 1:
        raise Error(f"a fusion runs on one device, and the function has tensors on {' and '.join(devices)}")


def _constant(node: Node) -> eg.Tensor:
    """A `torch.tensor(2.5)` in the function. One from outside may change later, and the fusion would not follow."""
    tensor = getattr(node.graph.owning_module, str(node.target))
    if tensor.numel() != 1 or any(user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users):
        raise Error(f"the function uses a tensor of shape {list(tensor.shape)} that is not among its arguments")
    return eg.full(tuple(tensor.shape), tensor.item(), dtype=dtype_of(tensor.dtype))


def _output(builder: Builder, result: object) -> None:
    if not isinstance(result, Node) or not isinstance(example(result), torch.Tensor):
        raise Error(f"the function must return tensors, and returns {result!r}")
    value = example(result)
    if base_of(result).op == "placeholder" or overlaps(value.shape, value.stride()):
        builder.fusion.output(builder.values[result])  # with no strides, a view of an argument stays one
    else:
        builder.output(result)
