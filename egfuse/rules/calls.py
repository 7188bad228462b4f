"""What a call of an array function means in a rule: the pattern of the terms that it leaves in a graph."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from egfuse.graph import functions
from egfuse.graph.ops import OPS
from egfuse.graph.terms import Cast, Pointwise, Reduce, View
from egfuse.rules import maps
from egfuse.rules.attributes import Axes, Axis, Computed, NoMatch
from egfuse.rules.patterns import Call, Form, Node, Number, TensorPattern, as_tensor
from egfuse.rules.primitives import iota


class Count(Number):
    """What a mean divides by. In a graph it is a constant, or else the term `symbolic`."""

    def __init__(self, value: Any, total: TensorPattern) -> None:
        super().__init__(value)
        self.symbolic = Node(Form(Cast, total.dtype), iota(total.shape, value))


class Kept(Node):
    """The view that puts reduced axes back. It stays outside pointwise work, where the `peel` family moves it."""


class Spread(Node):
    """The broadcast of a reduction to the tensor that it came from, as in `x - mean(x)`. A match must find it."""

    def __repr__(self) -> str:
        return repr(self.operands[0])


def _pointwise_leaves(pattern: Any) -> list[TensorPattern]:
    """The tensors that `pattern` is pointwise work on. It has their shape."""
    if not isinstance(pattern, TensorPattern) or pattern.scalar:
        return []
    if isinstance(pattern, Node) and pattern.head.kind in (Pointwise, Cast):
        return [leaf for operand in pattern.operands for leaf in _pointwise_leaves(operand)]
    return [pattern]


def _spread(operand: Any, siblings: Sequence[Any]) -> Any:
    """`operand`, broadcast if it is work on reductions alone, and stands beside a tensor that they came from."""
    leaves = _pointwise_leaves(operand)
    folds = [leaf for leaf in leaves if isinstance(leaf, Node) and leaf.head.kind is Reduce]
    sources = {source for fold in folds for source in _pointwise_leaves(fold.operands[0])}
    if len(folds) < len(leaves):
        return operand
    for sibling in siblings:
        if not sources.isdisjoint(_pointwise_leaves(sibling)):
            return Spread(Form(View, maps.broadcasting(operand.shape, sibling.shape)), operand)
    return operand


def _ascending(axis: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    axes = range(rank) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    if not all(-rank <= each < rank for each in axes):
        raise NoMatch
    return tuple(sorted(each % rank for each in axes))


def _reduction(call: Call, x: TensorPattern, axis: Any, keepdims: bool) -> TensorPattern:
    axes: Any = axis if isinstance(axis, Axes) else (axis,)
    if not isinstance(axis, Axis | Axes):
        axes = Computed("axes({}, {})", _ascending, axis, x.ndim)
    folded = Call("sum" if call.name == "mean" else call.name, [x], {"axis": axis})
    result: TensorPattern = Node(Form(Reduce, folded.name, axes), x, call=folded)
    if call.name == "mean":
        count = Count(maps.count(x.shape, axes), result)
        result = Node(Form(Pointwise, "divide"), result, count, call=Call("mean", [x], {"axis": axis}))
    return Kept(Form(View, maps.keeping(x.shape, axes)), result, call=call) if keepdims else result


def pattern_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TensorPattern:
    call = Call(name, args, kwargs)
    bound = inspect.signature(getattr(functions, name)).bind(*args, **kwargs)
    match name, *bound.args:
        case op, *operands if op in OPS and len(operands) == OPS[op].arity:
            return _applied(Form(Pointwise, op), operands, call)
        case "astype", x, dtype:
            return _applied(Form(Cast, dtype), [x], call)
        case "sum" | "prod" | "max" | "min" | "mean", x, *_ if bound.arguments.get("dtype") is None:
            return _reduction(call, as_tensor(x), bound.arguments.get("axis"), bound.arguments.get("keepdims", False))
    return call


def _applied(head: Form, operands: Sequence[Any], call: Call) -> TensorPattern:
    tensors = {operand: None for operand in operands if isinstance(operand, TensorPattern) and not operand.scalar}
    match list(tensors):
        case [Kept() as kept]:
            inner = [kept.operands[0] if operand is kept else operand for operand in operands]
            work = Node(head, *inner, call=Call(call.name, [*inner, *call.parts[0][len(inner) :]], {}))
            return Kept(kept.head, work, call=call)
    return Node(head, *(_spread(operand, operands) for operand in operands), call=call)
