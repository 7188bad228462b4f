"""The Python function that runs a cut graph: one line a step, and nothing else between the calls."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from egfuse.ir.terms import postorder
from egfuse.torch.nodes import example, is_item, is_view
from egfuse.torch.programs import Compiled, describe, failure
from egfuse.torch.regions import Region, is_size
from egfuse.torch.sizes import Sizes
from egfuse.torch.translation import is_number

# Skips the dispatcher, and takes an offset from the tensor's own, which Dynamo does not guard.
_reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def _lasting_view(x: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    """Unlike `_reinterpret`'s, it shares the count of writes with `x`, by which autograd knows a stale saved value."""
    return x.as_strided(shape, strides, x.storage_offset() + offset).detach()


@cache
def _one_element(device: torch.device) -> torch.Tensor:
    return torch.empty(1, dtype=torch.bool, device=device)


def _size_carrier(length: int, device: torch.device) -> Any:
    return _reinterpret(_one_element(device), (length,), (0,), 0)


def _restride(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """`x` with the strides that tracing promised, which a kernel of PyTorch's need not keep."""
    if all(extent <= 1 or a == b for extent, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def wrap(
    module: GraphModule, steps: Sequence[Region | Node], programs: Mapping[Region, Compiled], sizes: Sizes
) -> Callable[[list[Any]], Any]:
    """The function takes its arguments as one list, and empties it, so that each is freed after its last use."""
    writer = _Writer(module, sizes)
    for step in steps:
        if isinstance(step, Region):
            writer.region(step, programs[step])
        else:
            writer.call(step)
    exec(compile(writer.source(), "<egfuse graph>", "exec"), writer.scope)
    function: Callable[[list[Any]], Any] = writer.scope["run"]
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


class _Writer:
    def __init__(self, module: GraphModule, sizes: Sizes) -> None:
        self.module, self.sizes = module, sizes
        helpers = (_lasting_view, _restride, _size_carrier)
        self.scope: dict[str, Any] = {helper.__name__: helper for helper in helpers}
        self.scope |= {"_reinterpret": _reinterpret, "_OutOfMemory": torch.OutOfMemoryError}
        lines: list[str] = []
        self.statements = [lines]  # the lines of each step; what it was the last to use is deleted after them
        self.names: dict[Node, str] = {}
        self.last_use: dict[Node, int] = {}
        self.laid_out: set[Node] = set()  # the values that surely have their traced strides
        results = module.graph.output_node().all_input_nodes
        # The results, and all that they are views of.
        self.lasting = set(postorder(results, lambda node: node.all_input_nodes[:1] if is_view(node) else ()))
        lines += [f"[{self._define(module.graph.find_nodes(op='placeholder'))}] = arguments", "arguments.clear()"]
        lines += [f"{name} = {self.names[node]}{access}" for name, (node, access) in sizes.sources.items()]

    def _define(self, nodes: Sequence[Node]) -> str:
        for node in nodes:
            self.names[node], self.last_use[node] = f"v_{node.name}", len(self.statements) - 1
        return ", ".join(self.names[node] for node in nodes)

    def _constant(self, value: Any) -> str:
        self.scope[name := f"_c{len(self.scope)}"] = value
        return name

    def _text(self, value: Any) -> str:
        match value:
            case Node():
                return self._node(value)
            case list():
                return f"[{', '.join(map(self._text, value))}]"
            case tuple():
                return f"({''.join(f'{self._text(each)}, ' for each in value)})"
            case dict():
                return f"{{{', '.join(f'{key!r}: {self._text(each)}' for key, each in value.items())}}}"
            case torch.SymInt():
                return f"({self.sizes.convert(value)})"
            case None | bool() | int():
                return repr(value)
        return self._constant(value)

    def _node(self, node: Node) -> str:
        if node in self.names:
            self.last_use[node] = len(self.statements) - 1
            return self.names[node]
        if node.op == "get_attr":
            return self._constant(operator.attrgetter(str(node.target))(self.module))
        if is_size(node, self.sizes):
            return f"({self.sizes.convert(example(node))})"
        return self._view(node)

    def _view(self, node: Node) -> str:
        """A whole chain of views, as one. It gets a name, so that all its users see one tensor."""
        base = node
        while base not in self.names and is_view(base):
            base = base.all_input_nodes[0]
        view, whole = example(node), example(base)
        parts = (view.shape, view.stride(), (view.storage_offset(), whole.storage_offset()), whole.stride())
        shape, strides, offsets, base_strides = map(self.sizes.convert_all, parts)
        if shape is None or strides is None or offsets is None or base_strides is None or base.op == "get_attr":
            text = self._invocation(node)
        else:
            function = "_lasting_view" if node in self.lasting else "_reinterpret"
            text = f"{function}({self._laid_out(base, base_strides)}, {shape}, {strides}, {offsets[0] - offsets[1]})"
            self.laid_out.add(node)
        self.statements[-1].append(f"{self._define([node])} = {text}")
        return self.names[node]

    def _laid_out(self, node: Node, strides: object) -> str:
        name = self._node(node)
        if node not in self.laid_out:
            self.laid_out.add(node)
            self.statements[-1].append(f"if {name}.stride() != {strides}: {name} = _restride({name}, {strides})")
        return name

    def _invocation(self, node: Node) -> str:
        arguments = [*map(self._text, node.args), *(f"{key}={self._text(each)}" for key, each in node.kwargs.items())]
        if is_item(node):
            return f"{arguments[0]}[{arguments[1]}]"
        # An overload's `_op` is what its `__call__` passes the arguments on to.
        function = node.target._op if type(node.target) is OpOverload else node.target
        return f"{self._constant(function)}({', '.join(arguments)})"

    def call(self, node: Node) -> None:
        self.statements.append(lines := [])
        if node.op == "output":
            lines.append(f"return {self._text(node.args[0])}")
        else:
            text = self._invocation(node)
            lines.append(f"{self._define([node])} = {text}")

    def _argument(self, node: Node, device: torch.device) -> str:
        is_on_host = is_number(node, device) and isinstance(example(node), torch.Tensor)
        return f"{self._node(node)}.item()" if is_on_host else self._node(node)

    def region(self, region: Region, compiled: Compiled) -> None:
        self.statements.append(lines := [])
        arguments = [self._argument(node, region.device) for node in region.inputs]
        arguments += [f"_size_carrier({length}, {self._constant(region.device)})" for length in compiled.size_carriers]
        fail = self._constant(partial(failure, fusion=compiled.program.fusion, description=describe(region)))
        call = f"{self._constant(compiled.program.__call__)}({', '.join(arguments)})"
        lines += [f"try: {self._define(region.outputs) or '_'} = {call}", "except _OutOfMemory: raise"]
        lines += [f"except Exception as error: raise {fail}(error) from error"]
        lines += [f"{self._define([node])} = {self._node(argument)}" for node, argument in region.in_arguments]
        self.laid_out.update(region.outputs)

    def source(self) -> str:
        dead: list[list[str]] = [[] for _ in self.statements]
        for node, position in self.last_use.items():
            dead[position].append(self.names[node])
        lines = ["def run(arguments):"]
        for statement, names in zip(self.statements, [*dead[:-1], []], strict=True):
            lines += statement
            if names:
                lines.append(f"del {', '.join(names)}")
        return "\n    ".join(lines) + "\n"
