"""Nodes of an ATen graph as Python statements, for PyTorch to run.

A chain of views costs one step, and each value is deleted after its last use. For `geqrf(x.t()[1:])`:

    if v_x.stride() != (4, 1): v_x = _restride(v_x, (4, 1))
    v_slice = _reinterpret(v_x, (3, 5), (1, 4), 1)
    v_geqrf = _c4(v_slice)
    del v_x, v_slice
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from egfuse.ir.extents import names_in
from egfuse.ir.index import Index
from egfuse.torch.nodes import example, is_item, is_view
from egfuse.torch.sizes import Sizes, is_size

# Skips the dispatcher, and takes an offset from the tensor's own, which Dynamo does not guard.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def _lasting_view(x: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    """Unlike `reinterpret`'s, it shares the count of writes with `x`, by which autograd knows a stale saved value."""
    return x.as_strided(shape, strides, x.storage_offset() + offset).detach()


def _restride(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """`x` with the strides that tracing promised, which a kernel of PyTorch's need not keep."""
    if all(extent <= 1 or a == b for extent, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


class Statements:
    """The body of one function. The `lasting` views may outlive it."""

    def __init__(self, sizes: Sizes, lasting: Collection[Node]) -> None:
        self.sizes, self.lasting = sizes, lasting
        self.scope = dict[str, Any](_reinterpret=reinterpret, _lasting_view=_lasting_view, _restride=_restride)
        self.steps: list[list[str]] = [[]]  # the lines of each; what it was the last to use is deleted after them
        self.names: dict[Node, str] = {}
        self.last_use: dict[Node, int] = {}
        self.laid_out: set[Node] = set()  # the values that surely have their traced strides
        self._indices: list[Index] = []

    @property
    def symbols(self) -> list[str]:
        """The variables that the lines so far take sizes from."""
        return names_in(*self._indices)

    def add(self, *lines: str) -> None:
        self.steps[-1] += lines

    def next_step(self) -> None:
        self.steps.append([])

    def define(self, nodes: Sequence[Node]) -> str:
        for node in nodes:
            self.names[node], self.last_use[node] = f"v_{node.name}", len(self.steps) - 1
        return ", ".join(self.names[node] for node in nodes)

    def constant(self, value: Any) -> str:
        self.scope[name := f"_c{len(self.scope)}"] = value
        return name

    def text(self, value: Any) -> str:
        match value:
            case Node():
                return self._node(value)
            case list():
                return f"[{', '.join(map(self.text, value))}]"
            case tuple():
                return f"({''.join(f'{self.text(each)}, ' for each in value)})"
            case dict():
                return f"{{{', '.join(f'{key!r}: {self.text(each)}' for key, each in value.items())}}}"
            case torch.SymInt():
                size = self.sizes.convert(value)
                assert size is not None, "a size that depends on data is a node"
                self._indices.append(size)
                return f"({size})"
            case None | bool() | int():
                return repr(value)
        return self.constant(value)

    def invocation(self, node: Node) -> str:
        arguments = [*map(self.text, node.args), *(f"{key}={self.text(each)}" for key, each in node.kwargs.items())]
        if is_item(node):
            return f"{arguments[0]}[{arguments[1]}]"
        # An overload's `_op` is what its `__call__` passes the arguments on to.
        function = node.target._op if type(node.target) is OpOverload else node.target
        return f"{self.constant(function)}({', '.join(arguments)})"

    def function(self, parameters: str, file: str) -> Callable[..., Any]:
        """The last step must return."""
        dead: list[list[str]] = [[] for _ in self.steps]
        for node, position in self.last_use.items():
            dead[position].append(self.names[node])
        lines = [f"def run({parameters}):"]
        for step, names in zip(self.steps, [*dead[:-1], []], strict=True):
            lines += step
            if names:
                lines.append(f"del {', '.join(names)}")
        exec(compile("\n    ".join(lines) + "\n", file, "exec"), self.scope)
        function: Callable[..., Any] = self.scope["run"]
        return function

    def _node(self, node: Node) -> str:
        if node in self.names:
            self.last_use[node] = len(self.steps) - 1
            return self.names[node]
        if node.op == "get_attr":
            compiled = node.meta.get("compiled")  # the body of a branch or a loop
            return self.constant(compiled or operator.attrgetter(str(node.target))(node.graph.owning_module))
        return self.text(example(node)) if is_size(node, self.sizes) else self._view(node)

    def _view(self, node: Node) -> str:
        """A whole chain of views, as one. It gets a name, so that all its users see one tensor."""
        base = node
        while base not in self.names and is_view(base):
            base = base.all_input_nodes[0]
        view, whole = example(node), example(base)
        parts = (view.shape, view.stride(), (view.storage_offset(), whole.storage_offset()), whole.stride())
        shape, strides, offsets, base_strides = map(self.sizes.convert_all, parts)
        is_special = base.op == "get_attr" or whole.is_conj()  # `reinterpret` would drop the lazy conjugation
        if shape is None or strides is None or offsets is None or base_strides is None or is_special:
            text = self.invocation(node)
        else:
            function, offset = "_lasting_view" if node in self.lasting else "_reinterpret", offsets[0] - offsets[1]
            text = f"{function}({self._laid_out(base, base_strides)}, {shape}, {strides}, {offset})"
            self._indices += [*shape, *strides, *base_strides, offset]
            self.laid_out.add(node)
        self.add(f"{self.define([node])} = {text}")
        return self.names[node]

    def _laid_out(self, node: Node, strides: object) -> str:
        name = self._node(node)
        if node not in self.laid_out:
            self.laid_out.add(node)
            self.add(f"if {name}.stride() != {strides}: {name} = _restride({name}, {strides})")
        return name
