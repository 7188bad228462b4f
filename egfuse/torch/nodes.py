"""Queries on PyTorch's graphs: the fake value of a node, and what kind of work it is."""

import operator
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node

_LIBRARY = re.compile(
    r"aten\.(_(scaled_|int_|grouped_|scaled_grouped_))?(add|badd)?(mm|bmm|mv|dot|vdot|mm_v2)\..*"
    r"|aten\..*(convolution|attention).*"
    r"|egfuse\.attention_by_blocks\..*"
    r"|_?c10d\w*\..*"
    r"|\w*run_\w+_rng_state"
)
_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool, int, float
_PRODUCT = re.compile(r"aten\.((add)?(mm|bmm|mv)|baddbmm|v?dot)\..*")


def example(node: Node) -> Any:
    """The fake value that tracing gave the node."""
    return node.meta.get("val")


def traced(node: object) -> Any:
    """The fake value of a node of Dynamo's graph."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def examples(node: Node) -> list[torch.Tensor]:
    """The tensors among the node's results."""
    value = example(node)
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, torch.Tensor)]


def with_subgraphs(root: GraphModule) -> list[GraphModule]:
    """The module, and the bodies of its checkpoints, conditionals and custom autograd functions."""
    return [module for module in root.modules() if isinstance(module, GraphModule)]


@contextmanager
def edited(root: GraphModule, targets: Mapping[Node, Callable[..., Any]], added: Sequence[Node] = ()) -> Iterator[None]:
    """Gives nodes other `targets`. At the end it restores them and erases those `added`: the graph may yet be run."""
    originals = {node: (node.op, node.target) for node in targets}
    graphs = {node.graph for node in (*targets, *added)}
    modules = [module for module in with_subgraphs(root) if module.graph in graphs]
    try:
        for node, target in targets.items():
            node.op, node.target = "call_function", target
        for module in modules:
            module.recompile()
        yield
    finally:
        for node in added:
            node.graph.erase_node(node)
        for node, original in originals.items():
            node.op, node.target = original
        for module in modules:
            module.recompile()


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors of one storage, fake or real."""
    return int(tensor.untyped_storage()._cdata)


def device_of(node: Node) -> torch.device:
    return examples(node)[0].device


def op_name(node: Node) -> str:
    return str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", node.name)


def family_of(node: Node) -> object:
    """`aten.add` for each of its overloads, and None for a node that is no op."""
    return getattr(node.target, "overloadpacket", None)


def is_plain(value: object) -> bool:
    """Whether it is a tensor with strides and memory of its own, and of no subclass."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter, FakeTensor):
        return False
    return is_dense(value) and torch._C._has_storage(value)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def is_complex(node: Node) -> bool:
    return any(tensor.is_complex() for tensor in examples(node))


def is_item(node: Node) -> bool:
    """Whether the node picks one result of an op that has several."""
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    """Whether the node's one result shares the memory and the dtype of its first operand. A conjugate is computed."""
    return (
        isinstance(op := node.target, OpOverload)
        and (op.is_view or op is torch.ops.aten._unsafe_view.default)
        and op is not torch.ops.aten._conj.default
        and isinstance(example(node), torch.Tensor)
        and example(node).dtype == example(node.all_input_nodes[0]).dtype
    )


def base_of(node: Node, stops: Container[Node] = ()) -> Node:
    """What the node is a view of, through any number of views, or the node itself."""
    while is_view(node) and node not in stops:
        node = node.all_input_nodes[0]
    return node


def with_views(node: Node) -> list[Node]:
    """The node, and all that are views of it, each after its operand."""
    found = [node]
    for alias in found:
        found += [user for user in alias.users if is_view(user) and user.all_input_nodes[0] is alias]
    return found


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def effect_of(call: Node) -> str | None:
    """What the call may change besides its results. Calls that give the same answer must keep their order."""
    if op_name(call).startswith(("aten.", "prims.")):
        return f"the generator of {device_of(call)}" if is_random(call) else None
    return None if is_item(call) or isinstance(example(call), _NUMBERS) else "anything"


def may_alias(call: Node) -> bool:
    """Whether a call's operands may be read after it: through its result, by a collective, or by the graph's caller."""
    while is_item(call):
        call = call.all_input_nodes[0]
    if (schema := getattr(call.target, "_schema", None)) is None:
        return not isinstance(example(call), _NUMBERS)
    return is_view(call) or "c10d" in schema.name or any(result.alias_info for result in schema.returns)


def is_rounded(node: Node) -> bool:
    """Whether all that leads to the node must round as it is written, since both passes compute it."""
    return bool(node.meta.get("is_rounded"))


def is_product(node: Node) -> bool:
    return _PRODUCT.fullmatch(op_name(node)) is not None


def is_update(node: Node) -> bool:
    """Whether the node writes the new value of one of the graph's arguments back."""
    return node.target is torch.ops.aten.copy_.default and node.all_input_nodes[0].op == "placeholder"


def writes_in_place(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(node.target._schema.is_mutable)


def is_library_call(node: Node) -> bool:
    """Matrix products, convolutions, attention, collectives, transfers between devices, and replayed random ops.

    Also what runs no kernel of PyTorch's: a view of another dtype, and a branch or a loop whose bodies are compiled.
    """
    if node.target is torch.ops.aten.view.dtype or node.meta.get("has_compiled_bodies"):
        return True
    if node.target in (torch.ops.aten._to_copy.default, torch.ops.aten.copy.default):
        return any(device_of(operand) != device_of(node) for operand in node.all_input_nodes)
    return _LIBRARY.fullmatch(op_name(node)) is not None


def is_tensor_work(node: Node) -> bool:
    """Whether the node computes on tensors, as opposed to picking a result, or to arithmetic on sizes."""
    return node.op == "call_function" and not is_item(node) and bool(examples(node))


def user_line(node: Node) -> str:
    """The innermost line of the traced program outside PyTorch, as ` at file:line`, if tracing recorded it."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.stack_trace or "")
    outside = [f" at {file}:{line}" for file, line in frames if not file.startswith(torch.__path__[0])]
    return outside[-1] if outside else ""


def drop_assertions(graph: Graph) -> None:
    """Removes the checks of dtype and device that tracing leaves: each would force its tensor to be stored."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(node)
