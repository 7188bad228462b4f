"""PyTorch's symbolic integers as index expressions."""

import math
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from egfuse.ir import index
from egfuse.ir.index import Index, Symbol
from egfuse.torch.nodes import example, examples, is_item


def hint(value: Any) -> Any:
    """The value that a symbol has in the call that is traced. Unlike `int(value)`, it adds no guard."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    if value.node.hint is None:
        raise LookupError("the value depends on the data")
    return value.node.hint


def typical(size: int | torch.SymInt) -> int:
    """For estimates: the size's hint, or 1 if it depends on the data."""
    return int(size.node.hint or 1) if isinstance(size, torch.SymInt) else size


def typical_elements(node: Node) -> int:
    """Of the node's first result."""
    return sum(math.prod(map(typical, tensor.shape)) for tensor in examples(node)[:1])


def typical_bytes(node: Node) -> int:
    return sum(typical_elements(node) * tensor.element_size() for tensor in examples(node))


class Sizes:
    """The symbols of one graph whose values can be read from its arguments."""

    def __init__(self, graph: Graph) -> None:
        self.sources: dict[str, tuple[Node, str]] = {}  # an argument, and the Python that takes the value from it
        self.hints: dict[str, int] = {}  # the value of each in the call that was traced
        self._known: dict[Any, Index | None] = {}
        strides = []
        for node in graph.find_nodes(op="placeholder"):
            match node.meta.get("val"):
                case torch.SymInt() as value:
                    self._offer(value, node, "")
                case torch.Tensor(layout=torch.strided, is_nested=False) as value:
                    for axis in range(value.dim()):
                        self._offer(value.shape[axis], node, f".size({axis})")
                        strides.append((value.stride(axis), node, f".stride({axis})"))
        for stride in strides:  # last, since a real stride need not be the size that it was traced to equal
            self._offer(*stride)

    def _offer(self, value: int | torch.SymInt, node: Node, access: str) -> None:
        # The hint of a jagged axis is no number.
        if not isinstance(value, torch.SymInt) or not isinstance(value.node.hint, int):
            return
        if not (symbol := value.node.expr).is_Symbol:
            return
        # An int argument may be negative, which an index symbol may not.
        if value.node.shape_env.bound_sympy(symbol).lower >= 0:
            self.sources.setdefault(symbol.name, (node, access))
            self.hints[symbol.name] = int(value.node.hint)

    def convert(self, value: int | torch.SymInt) -> Index | None:
        """`value` in terms of those symbols, or None if it depends on anything else."""
        if not isinstance(value, torch.SymInt):
            return value
        # An extent such as `n // 2` broadcasts if it is 1. PyTorch then guards the graph on that.
        if isinstance(value.node.hint, int) and value.node.hint == 1 and statically_known_true(value == 1):
            return 1
        return self._convert(value.node.expr)

    def convert_all(self, values: Any) -> tuple[Index, ...] | None:
        converted = [each for each in map(self.convert, values) if each is not None]
        return tuple(converted) if len(converted) == len(values) else None

    def _convert(self, expression: Any) -> Index | None:
        if expression not in self._known:
            self._known[expression] = self._build(expression)
        return self._known[expression]

    def _name(self, symbol: str) -> str:
        return symbol

    def _build(self, expression: Any) -> Index | None:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return Symbol(self._name(expression.name)).expr if expression.name in self.sources else None
        operands = [each for each in map(self._convert, expression.args) if each is not None]
        if len(operands) < len(expression.args):
            return None
        match type(expression).__name__, operands:
            case "Add", _:
                return index.total(operands)
            case "Mul", _:
                return index.product(operands)
            case "Pow" | "PowByNatural", [base, int(exponent)] if exponent >= 0:
                return index.product([base] * exponent)
            case "FloorDiv" | "CleanDiv", [dividend, divisor] if index.is_nonnegative(divisor):
                return index.quotient(dividend, divisor)
            case "Mod" | "PythonMod", [dividend, divisor] if index.is_nonnegative(divisor):
                return index.remainder(dividend, divisor)
            case "Min", _:
                return reduce(index.minimum, operands)
            case "Max", _:
                return reduce(index.maximum, operands)
        return None


def is_size(node: Node, sizes: Sizes) -> bool:
    """Whether the node's value follows from the sizes of the graph's arguments.

    One from the data does not, even if tracing has assumed a value for it: an assertion must see the real one.
    """
    if not isinstance(value := example(node), torch.SymInt):
        return False
    return sizes.convert(value) is not None and not free_unbacked_symbols(value.node._expr)


def check_assumed_extents(graph: Graph, sizes: Sizes) -> None:
    """For `x[mask] + y`, tracing assumes that `x[mask]` is as long as `y`. If that is symbolic, it asserts nothing."""
    for node in list(graph.nodes):
        call = node.all_input_nodes[0] if is_item(node) else node
        if not call.meta.get("unbacked_bindings") or not isinstance(value := example(node), torch.Tensor):
            continue
        for axis, extent in enumerate(value.shape):
            if isinstance(extent, torch.SymInt) and sizes.convert(extent) is not None:
                with graph.inserting_after(node):
                    check = graph.call_function(_check_extent)
                check.args = (node, axis, extent)  # `call_function` warns of a symbol that is no node


@torch.fx.node.has_side_effect
def _check_extent(x: torch.Tensor, axis: int, assumed: int) -> None:
    if x.shape[axis] != assumed:
        raise RuntimeError(f"a size that depends on the data is {x.shape[axis]}, and its uses need it to be {assumed}")


class LocalSizes(Sizes):
    """Names the symbols in the order in which one piece meets them, so that graphs that are alike share a program."""

    def __init__(self, sizes: Sizes) -> None:
        self.sources, self.hints, self._known = sizes.sources, sizes.hints, {}
        self._names: dict[str, str] = {}

    def _name(self, symbol: str) -> str:
        return self._names.setdefault(symbol, f"n{len(self._names)}")

    def original(self, name: str) -> str:
        return list(self._names)[int(name.removeprefix("n"))]
