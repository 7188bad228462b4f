"""The tensors of a rule, and the patterns that operators and array functions make of them.

A pattern means the term that `build` makes of it, on either side of a rule. So the left side matches a term exactly
when building it, from the variables found there, gives that term back. With `AS_WRITTEN` among the bindings, building
runs the array functions that the author called. Without it, a `Node` is one term, with no cast or view around it.

>>> from egfuse.ir.dtypes import float32
>>> from egfuse.rules.language.variables import AnyTensor
>>> x = AnyTensor("x")
>>> (pattern := functions.sum(x * 2, axis=1))
sum(x * 2, axis=1)
>>> pattern.build({x: Term(terms.Input(0, (4, 6), float32))})
<Reduce(monoid='sum', axes=(1,), parts=None) -> float32[4]>
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from egfuse.graph import functions
from egfuse.graph.functions.calls import flattened
from egfuse.graph.registry import advice, own_name
from egfuse.graph.tensor import Tensor
from egfuse.ir import terms
from egfuse.ir.builders import cast
from egfuse.ir.dtypes import DType, bool_
from egfuse.ir.graph import Check
from egfuse.ir.index import Expr
from egfuse.ir.ops import OPS
from egfuse.ir.terms import Cast, Iota, Pointwise, Reduce, Shape, Term, View
from egfuse.rules.language import maps
from egfuse.rules.language.attributes import (
    Attribute,
    Axes,
    Axis,
    Bindings,
    Computed,
    NoMatch,
    Pattern,
    Variable,
    evaluate,
    operand_text,
    operator_text,
    parts_of,
)
from egfuse.support.errors import Error
from egfuse.support.lazy import cached_property

AS_WRITTEN = Pattern()
PRODUCTS = ("matmul", "einsum", "tensordot", "vecdot")  # the array functions that sum products


def _operator(op: str, swapped: bool = False) -> Any:
    return lambda self, *other: self.__egfuse_function__(op, (*other, self) if swapped else (self, *other), {})


class TensorPattern(Pattern):
    scalar = False  # it has one value, and takes the shape of whatever stands beside it

    def build(self, bindings: Bindings, shape: Shape | None = None, dtype: DType | None = None) -> Term:
        """The term for these bindings. A scalar pattern takes `shape` and `dtype` from the operands beside it."""
        term: Term = bindings[self]
        return term

    def evaluate(self, bindings: Bindings) -> Term:
        return self.build(bindings)

    @property
    def shape(self) -> Any:
        return Computed("{}.shape", lambda term: term.shape, self)

    @property
    def dtype(self) -> Any:
        return Computed("{}.dtype", lambda term: term.dtype, self)

    @property
    def ndim(self) -> Any:
        return Computed("{}.ndim", lambda term: len(term.shape), self)

    @property
    def size(self) -> Any:
        return maps.size(self.shape)

    @property
    def T(self) -> TensorPattern:
        return Call("permute_dims", (self, (1, 0)), {})

    @property
    def mT(self) -> TensorPattern:
        return Call("matrix_transpose", (self,), {})

    def __egfuse_function__(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TensorPattern:
        return pattern_of(name, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> TensorPattern:  # type: ignore[override]
        """`np.exp(x)` is `exp(x)`. An operator with a NumPy scalar on its left also comes here."""
        if (name := own_name(ufunc.__name__)) is None or method != "__call__" or keywords:
            raise Error(f"a rule takes only plain calls of the ufuncs that egfuse has, and not this {ufunc.__name__}")
        operands = [value[()] if isinstance(value, np.ndarray) and not value.ndim else value for value in inputs]
        return self.__egfuse_function__(name, operands, {})

    def __array_function__(self, function: Callable[..., Any], *_: Any) -> Any:
        if function in (np.shape, np.ndim):
            return getattr(self, function.__name__)
        raise Error(f"NumPy's {function.__name__} cannot take `{self}`, {advice(function.__name__)}")

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        raise Error(f"PyTorch's {function.__name__} cannot take a rule's tensor, {advice(function.__name__)}")

    def __getitem__(self, key: Any) -> TensorPattern:
        return Call("getitem", (self, key), {})

    def __len__(self) -> NoReturn:
        raise Error(f"the length of `{self}` is not known until the rule matches: write `{self}.shape[0]`")

    def __pos__(self) -> TensorPattern:
        return self

    __iter__ = None
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", True)
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _operator("bitwise_right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("bitwise_invert")
    __hash__ = Pattern.__hash__


Attribute.__egfuse_function__ = TensorPattern.__egfuse_function__  # type: ignore[attr-defined]  # for `ones(x.shape)`


class Number(TensorPattern):
    """A number, or an attribute that gives one, where a tensor belongs."""

    scalar = True

    def __init__(self, value: Any) -> None:
        if not isinstance(value, int | float | np.number | np.bool_ | Attribute):
            raise Error(f"a rule is made of its own variables and of numbers, and {value!r} is neither")
        self.parts = (value.item() if isinstance(value, np.generic) else value,)
        self.sign = value.sign if isinstance(value, Attribute) else "unary" if repr(self).startswith("-") else None

    def build(self, bindings: Bindings, shape: Shape | None = None, dtype: DType | None = None) -> Term:
        if dtype is None:
            raise NoMatch
        value = evaluate(self.parts[0], bindings)
        if isinstance(value, Expr):
            return cast(Term(Iota(shape or (), value)), dtype)
        if not dtype.is_float and not (dtype.lowest <= value <= dtype.highest and value == int(value)):
            raise NoMatch
        return terms.full(shape or (), value, dtype)

    def __repr__(self) -> str:
        return repr(self.parts[0])


class HeadPattern(Pattern):
    """A head, whose fields may be patterns."""

    def __init__(self, kind: type, *fields: Any) -> None:
        self.kind, self.parts = kind, fields

    def evaluate(self, bindings: Bindings) -> Any:
        return self.kind(*evaluate(self.parts, bindings))


class Operation(Variable):
    """Any head of one kind. Call it on operands."""

    kind: type
    arities: tuple[int, ...]

    def __call__(self, *operands: Any) -> Any:
        if len(operands) not in self.arities:
            raise Error(f"`{self}` is {type(self).__name__}, and cannot take {len(operands)} operands")
        return Node(self, *operands)


def as_tensor(value: Any) -> TensorPattern:
    return value if isinstance(value, TensorPattern) else Number(value)


class Node(TensorPattern):
    """A head and its operands. `call` is the graph function that it was written with, if it was."""

    def __init__(self, head: HeadPattern | Operation, *operands: Any, call: Call | None = None) -> None:
        self.head, self.operands, self.call = head, tuple(map(as_tensor, operands)), call
        self.parts, self.sign = (head, *self.operands), None if call is None else call.sign
        self.scalar = head.kind in (Pointwise, Cast) and all(operand.scalar for operand in self.operands)

    def build(self, bindings: Bindings, shape: Shape | None = None, dtype: DType | None = None) -> Term:
        if self in bindings:
            known: Term = bindings[self]
            return known
        if self.call is not None and AS_WRITTEN in bindings and not self.scalar:
            written = bindings[self] = self.call.build(bindings)
            return written
        head = self.head.evaluate(bindings)
        try:
            term = Term(head, *self._operands(head, bindings, shape, dtype))
        except Error:
            if self.call is None:
                raise
            term = self.call.build(bindings)  # the array function promotes unlike dtypes
        is_extreme = self.call is not None and isinstance(head, Reduce) and head.monoid in ("max", "min")
        if is_extreme and any(self.operands[0].build(bindings).shape[axis] == 0 for axis in head.axes):
            raise NoMatch("an empty axis has no maximum and no minimum")
        if not self.scalar:
            bindings[self] = term
        return term

    def _operands(self, head: Any, bindings: Bindings, shape: Shape | None, dtype: DType | None) -> list[Term]:
        if not isinstance(head, Pointwise | Cast | Reduce) or len(self.operands) == 1:
            like = dtype if isinstance(head, Pointwise) else None
            return [operand.build(bindings, shape if self.scalar else None, like) for operand in self.operands]
        built = {i: operand.build(bindings) for i, operand in enumerate(self.operands) if not operand.scalar}
        if built:
            shape = _common_shape([term.shape for term in built.values()])
            built = {i: _broadcast(term, shape) for i, term in built.items()}
        condition = 0 if head == Pointwise("where") else None
        # A bare number has no dtype of its own, so it comes after every operand that could lend it one.
        order = sorted(range(len(self.operands)), key=lambda i: (i not in built, isinstance(self.operands[i], Number)))
        for i in order:
            if i not in built:
                built[i] = self.operands[i].build(bindings, shape, bool_ if i == condition else dtype)
            if i != condition:
                dtype = built[i].dtype
            shape = built[i].shape
        return [built[i] for i in range(len(self.operands))]

    def __repr__(self) -> str:
        if self.call is not None:
            return repr(self.call)
        if isinstance(self.head, Operation):
            return f"{self.head}({', '.join(map(repr, self.operands))})"
        return f"{self.head.kind.__name__.lower()}({', '.join(map(repr, (*self.operands, *self.head.parts)))})"


def _common_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    common = tuple(next((extent for extent in extents if extent != 1), 1) for extents in zip(*padded, strict=True))
    if any(extent not in (1, wanted) for shape in padded for extent, wanted in zip(shape, common, strict=True)):
        raise NoMatch
    return common


def _broadcast(term: Term, shape: Shape) -> Term:
    if term.shape == shape:
        return term
    outer = maps.broadcasting(term.shape, shape)
    if isinstance(term.head, View):
        return Term(View(maps.compose(term.head.map, outer)), *term.operands)
    return Term(View(outer), term)


SIGNS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//", "remainder": "%", "pow": "**",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "bitwise_left_shift": "<<", "bitwise_right_shift": ">>",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!=",
    "matmul": "@", "negative": "-", "bitwise_invert": "~",
}  # fmt: skip


def _key_text(key: Any) -> str:
    match key:
        case tuple() if key:
            return ", ".join(map(_key_text, key))
        case slice():
            ends = ("" if end is None else repr(end) for end in (key.start, key.stop, key.step))
            return ":".join(ends).removesuffix(":")
    return "..." if key is ... else repr(key)


class Call(TensorPattern):
    """Any array function. It may make several terms, so on the left of a rule it is matched through a `Spelling`."""

    def __init__(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if name == "assign":
            raise Error("`assign` writes to an input, and a rule is an equation between values: use the value itself")
        self.name, self.keywords, self.parts = name, tuple(kwargs), (tuple(args), tuple(kwargs.values()))
        self.sign = "unary" if name in SIGNS and len(args) == 1 else SIGNS.get(name)
        self.operands = tuple(part for part in flattened((*args, *kwargs.values())) if isinstance(part, TensorPattern))
        for part in parts_of(self.parts):
            if isinstance(part, Tensor) and part.fusion is not None:
                raise Error(f"a rule is made of its own variables and of numbers, and {part!r} belongs to a fusion")

    def build(self, bindings: Bindings, shape: Shape | None = None, dtype: DType | None = None) -> Term:
        if self in bindings:
            known: Term = bindings[self]
            return known

        def wrap(value: Any) -> Any:
            match value:
                case tuple() | list():
                    return tuple(map(wrap, value))
                case TensorPattern(scalar=True) if AS_WRITTEN in bindings and isinstance(value, Variable):
                    return bindings[value].head.value  # a user's code has a number there
                case TensorPattern():
                    return Tensor(value.build(bindings, () if value.scalar else None))
            return evaluate(value, bindings)

        args, values = wrap(self.parts)
        result: Tensor = getattr(functions, self.name)(*args, **dict(zip(self.keywords, values, strict=True)))
        # A gather has a value at any index, so it needs no check of its own. The fusion keeps the checks that it has.
        if not all(isinstance(condition, Check) for condition in result.conditions):
            raise NoMatch(f"`{self}` would need a check of sizes at the call")
        bindings[self] = result.term
        return result.term

    @cached_property
    def arguments(self) -> list[tuple[str, Any]]:
        """Each with the name of its parameter."""
        signature = inspect.signature(getattr(functions, self.name))
        return list(
            signature.bind(*self.parts[0], **dict(zip(self.keywords, self.parts[1], strict=True))).arguments.items()
        )

    def __repr__(self) -> str:
        if self.name in SIGNS:
            return operator_text(SIGNS[self.name], self.parts[0])
        if self.name == "getitem":
            return f"{operand_text(self.parts[0][0])}[{_key_text(self.parts[0][1])}]"
        named = [f"{keyword}={value!r}" for keyword, value in zip(self.keywords, self.parts[1], strict=True)]
        return f"{self.name}({', '.join([*map(repr, self.parts[0]), *named])})"


def call_of(pattern: Pattern) -> Call | None:
    """The array function that a tensor was written with, unless it is work on constants alone."""
    if isinstance(pattern, Node):
        return None if pattern.scalar else pattern.call
    return pattern if isinstance(pattern, Call) else None


def bind(pattern: Any, value: Any, bindings: Bindings) -> None:
    """Gives each variable that stands bare in `pattern` its part of `value`, unless it has a value already."""
    match pattern:
        case Variable():
            bindings.setdefault(pattern, value)
        case HeadPattern(kind=kind) if isinstance(value, kind) and dataclasses.is_dataclass(value):
            for part, field in zip(pattern.parts, dataclasses.fields(value), strict=False):
                bind(part, getattr(value, field.name), bindings)
        case tuple() if isinstance(value, tuple) and len(value) == len(pattern):
            for part, item in zip(pattern, value, strict=True):
                bind(part, item, bindings)
        case HeadPattern() | tuple():
            raise NoMatch


# What a call of an array function means in a rule: the pattern of the terms that it leaves in a graph.


class Count(Number):
    """What a mean divides by. A graph holds it as a constant, or as the term `symbolic` if an extent is symbolic."""

    def __init__(self, value: Any, total: TensorPattern) -> None:
        super().__init__(value)
        self.symbolic = Node(HeadPattern(Cast, total.dtype), Node(HeadPattern(Iota, total.shape, value)))


class KeptAxes(Node):
    """The view that puts reduced axes back. It stays outside pointwise work, where the `peel` family moves it."""


class Broadcast(Node):
    """The broadcast of a reduction to the tensor that it came from, as in `x - mean(x)`. A match must find it."""

    def __repr__(self) -> str:
        return operand_text(self.operands[0])


def _pointwise_leaves(pattern: Any) -> list[TensorPattern]:
    """The tensors that `pattern` is pointwise work on. It has their shape."""
    if not isinstance(pattern, TensorPattern) or pattern.scalar:
        return []
    if isinstance(pattern, Node) and pattern.head.kind in (Pointwise, Cast):
        return [leaf for operand in pattern.operands for leaf in _pointwise_leaves(operand)]
    return [pattern]


def _beside_source(operand: Any, siblings: Sequence[Any]) -> Any:
    """`operand`, broadcast if it is made of reductions alone, and one of `siblings` is a tensor that they reduce."""
    leaves = _pointwise_leaves(operand)
    folds = [leaf for leaf in leaves if isinstance(leaf, Node) and leaf.head.kind is Reduce]
    sources = {source for fold in folds for source in _pointwise_leaves(fold.operands[0])}
    if len(folds) < len(leaves):
        return operand
    for sibling in siblings:
        if not sources.isdisjoint(_pointwise_leaves(sibling)):
            return Broadcast(HeadPattern(View, maps.broadcasting(operand.shape, sibling.shape)), operand)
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
    folded = Call("sum" if call.name == "mean" else call.name, [x], {} if axis is None else {"axis": axis})
    result: TensorPattern = Node(HeadPattern(Reduce, folded.name, axes), x, call=folded)
    if call.name == "mean":
        count = Count(maps.count(x.shape, axes), result)
        result = Node(
            HeadPattern(Pointwise, "divide"),
            result,
            count,
            call=Call("mean", [x], {} if axis is None else {"axis": axis}),
        )
    return KeptAxes(HeadPattern(View, maps.keeping(x.shape, axes)), result, call=call) if keepdims else result


def pattern_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TensorPattern:
    call = Call(name, args, kwargs)
    bound = inspect.signature(getattr(functions, name)).bind(*args, **kwargs)
    if isinstance(axis := bound.arguments.get("axis"), TensorPattern):
        raise Error(f"`{axis}` is a tensor, and is given as an axis: annotate it with `Axis` or `Axes` of egfuse.rules")
    match name, *bound.args:
        case _ if any(isinstance(argument, Tensor) for argument in args):  # such as `arange(8)`
            return call
        case op, *operands if op in OPS and len(operands) == OPS[op].arity:
            return _applied(HeadPattern(Pointwise, op), operands, call)
        case "astype", x, dtype:
            return _applied(HeadPattern(Cast, dtype), [x], call)
        case "sum" | "prod" | "max" | "min" | "mean", x, *_ if bound.arguments.get("dtype") is None:
            return _reduction(call, as_tensor(x), bound.arguments.get("axis"), bound.arguments.get("keepdims", False))
    return call


def _applied(head: HeadPattern, operands: Sequence[Any], call: Call) -> TensorPattern:
    tensors = {operand: None for operand in operands if isinstance(operand, TensorPattern) and not operand.scalar}
    match list(tensors):
        case [KeptAxes() as kept]:
            inner = [kept.operands[0] if operand is kept else operand for operand in operands]
            work = Node(head, *inner, call=Call(call.name, [*inner, *call.parts[0][len(inner) :]], {}))
            return KeptAxes(kept.head, work, call=call)
    return Node(head, *(_beside_source(operand, operands) for operand in operands), call=call)
