"""An equation's patterns as a claim about one element, for tensors of every rank and shape, and for every map.

A tensor is a function of an index. For `view(view(x, inner), outer) -> x if is_identity(...)`, the claim is
`x(inner(outer(i))) == x(i)`. A condition that says nothing to the solver is left open, so the proof holds either way.
That both sides have one shape, and read only inside their tensors, is taken as given: it is checked at each match.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import z3

from egfuse.graph import functions
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import DType, bool_, float32, float64, int64
from egfuse.ir.monoids import MONOIDS
from egfuse.ir.ops import OPS
from egfuse.ir.terms import Cast, Component, Contract, Gather, Input, Iota, Pointwise, Reduce, Select, Term, View, full
from egfuse.rules.language import attributes as kinds
from egfuse.rules.language.attributes import Computed, NoMatch, Opaque, Pattern, Variable
from egfuse.rules.language.conditions import Fact, Licence, Present, Within
from egfuse.rules.language.equation import Equation
from egfuse.rules.language.patterns import SIGNS, Node, Number, Operation, TensorPattern
from egfuse.rules.language.variables import Constant, Product, Reduction
from egfuse.rules.proofs.arithmetic import COMPARISONS, RING, Arithmetic, Bits, Reals, Unprovable, Value, function
from egfuse.rules.proofs.cases import Case, Choose, dtypes_of
from egfuse.rules.proofs.contracts import (
    AXES,
    INDEX,
    NO_PICK,
    SHAPE,
    AnyExpression,
    AnyMap,
    AnyProduct,
    Contracts,
    along,
    inside,
    joined,
    reduced,
)
from egfuse.rules.proofs.theory import Domain, Rounds, Theory

# The operators on attributes that the solver is told of, each with its op.
_INFIX = {SIGNS[op]: op for op in (*COMPARISONS, "add", "subtract", "multiply", "divide")}


class _Unknown(NamedTuple):
    """An attribute of which the solver is told nothing."""

    pattern: Any


class _Tensor(NamedTuple):
    shape: Any  # None for a scalar, which takes the shape of what stands beside it
    dtype: Any  # of a reduction with several values, a tuple
    at: Callable[[Any], Any]
    stretches_to: Any = None


def _undescribed(value: Any) -> Unprovable:
    what = f"`{value.pattern}`" if isinstance(value, _Unknown) else "a part of it, at every rank"
    return Unprovable(f"the solver has no description of {what}")


def _needed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise _undescribed(value)
    return value


def _labels_of(node: Node) -> Any:
    """The one pattern that all the labels of a product come from."""
    if isinstance(node.head, Product):
        return node.head
    parts = node.head.parts
    fields = [part.notation if isinstance(part, Computed) else None for part in parts]
    if fields != ["{}.left", "{}.right", "{}.rank"] or len({id(part.parts[0]) for part in parts}) > 1:
        raise Unprovable("the solver has no description of these labels, at every rank")
    return parts[0].parts[0]


class Claim:
    """Raises `NoMatch` if the equation does not apply to the dtypes that are chosen."""

    def __init__(self, equation: Equation, arithmetic: Arithmetic, choose: Choose) -> None:
        self.arithmetic, self._choose, self.theory = arithmetic, choose, Theory(arithmetic)
        self._is_typed, self._contracts = isinstance(arithmetic, Bits), Contracts(self.theory)
        self._known: dict[Pattern, Any] = {}
        self._ranges: dict[Pattern, list[tuple[Any, Within]]] = {}
        self._dtypes: set[DType] = set()
        self._constants: dict[Pattern, Value] = {}
        self._alike = arithmetic.facts  # where the equality of two operands' shapes goes: the left side has matched
        left = self._tensor(equation.left)
        for context in (condition for condition in equation.written if isinstance(condition, Present)):
            self._tensor(context.tensor)
        self._alike = []
        conditions = z3.And([self._truth(self._value(condition)) for condition in equation.conditions])
        if z3.is_false(z3.simplify(conditions)):
            raise NoMatch
        arithmetic.facts.append(conditions)
        right = self._tensor(equation.right, left.dtype)
        if self._is_typed and left.dtype != right.dtype:
            raise NoMatch
        index, shapes = z3.Const("i", INDEX), [side.shape for side in (left, right) if side.shape is not None]
        arithmetic.facts += [z3.And(inside(shape, index), shape == shapes[0]) for shape in shapes]
        pairs = zip(*(x if isinstance(x, list) else [x] for x in (left.at(index), right.at(index))), strict=True)
        claim = z3.And([*self._alike, *(arithmetic.finite(a) == arithmetic.finite(b) for a, b in pairs)])
        self.case = Case(self.theory, claim, frozenset(self._dtypes), "every rank and shape")

    def _dtype(self, variable: Variable, wanted: Any = None) -> Any:
        if not self._is_typed:
            return f"dtype of {variable}"
        self._dtypes.add(dtype := wanted or self._choose(dtypes_of(self.arithmetic)))
        return dtype

    def _tensor(self, pattern: TensorPattern, dtype: Any = None) -> _Tensor:
        """A number, or a variable that has not been met, takes `dtype`."""
        if pattern in self._known:
            known: _Tensor = self._known[pattern]
            return known
        if isinstance(pattern, Number):
            return self._number(self._value(pattern.parts[0]), dtype)
        if not isinstance(pattern, Variable | Node):
            raise Unprovable(f"`{pattern}` has a meaning only at a given rank")
        tensor = self._node(pattern, dtype) if isinstance(pattern, Node) else self._variable(pattern, dtype)
        elements: dict[int, tuple[Any, Any]] = {}

        def at(index: Any) -> Any:
            if index.get_id() not in elements:
                self._contracts.read(index)
                elements[index.get_id()] = index, (value := tensor.at(index))
                for holds, fact in self._ranges.get(pattern, ()):
                    self.arithmetic.assume(z3.Implies(holds, self.arithmetic.within(value, fact._allowed)))
            return elements[index.get_id()][1]

        self._known[pattern] = result = tensor._replace(at=at)
        return result

    def _variable(self, variable: Variable, wanted: Any) -> _Tensor:
        dtype, name = self._dtype(variable, wanted), f"tensor {variable}"
        if isinstance(variable, Constant):
            value = self._constants[variable] = Value(z3.Const(name, self.arithmetic.sort(dtype)), dtype)
            return _Tensor(None, dtype, lambda _: value)
        shape = z3.Const(f"shape of {variable}", SHAPE)
        return _Tensor(shape, dtype, lambda i: Value(function(name, self.arithmetic.sort(dtype), i), dtype))

    def _number(self, value: Any, dtype: Any) -> _Tensor:
        arithmetic = self.arithmetic
        if dtype is None:
            raise Unprovable("a number has no tensor beside it to take its dtype from")
        if isinstance(value, AnyExpression) or z3.is_int(value):
            return _Tensor(
                None, dtype, lambda i: arithmetic.of_index(value if z3.is_int(value) else value.at(i), dtype)
            )
        if isinstance(value, Value):
            if value.dtype.is_float and not dtype.is_float:  # it matches only if it is whole, and is then some integer
                value = Value(function(f"whole {dtype}", arithmetic.sort(dtype), value.expr), dtype)
            return _Tensor(None, dtype, lambda _: arithmetic.cast(value, dtype))
        number = _needed(value, int | float)
        if self._is_typed and not dtype.is_float and not (dtype.lowest <= number <= dtype.highest and number % 1 == 0):
            raise NoMatch
        return _Tensor(None, dtype, lambda _: arithmetic.constant(number, dtype))

    def _operands(self, patterns: Sequence[TensorPattern], dtype: Any, is_where: bool = False) -> list[_Tensor]:
        """They have one shape, and those that have no dtype yet take it from the others."""
        built: dict[int, _Tensor] = {}
        order = sorted(enumerate(patterns), key=lambda p: (isinstance(p[1], Number), p[1] not in self._known))
        for position, pattern in order:
            built[position] = self._tensor(pattern, bool_ if is_where and position == 0 else dtype)
            dtype = dtype if is_where and position == 0 else built[position].dtype
        operands = [built[position] for position in range(len(patterns))]
        if any(x.shape is not None and x.stretches_to is None for x in operands):
            operands = [x if x.stretches_to is None else _Tensor(x.stretches_to, x.dtype, x.at) for x in operands]
        shaped = [x for x in operands if x.shape is not None]
        self._alike += [x.shape == shaped[0].shape for x in shaped[1:]]
        return (
            [x._replace(shape=shaped[0].shape, stretches_to=shaped[0].stretches_to) for x in operands]
            if shaped
            else operands
        )

    def _node(self, node: Node, dtype: Any) -> _Tensor:
        arithmetic, kind = self.arithmetic, node.head.kind
        if kind is Contract:
            return self._contract(node, dtype)
        if isinstance(node.head, Operation):
            if self._is_typed:
                raise Unprovable(f"it needs to know more of `{node.head}` than that it is an op of its kind")
            if kind is Pointwise:
                return self._pointwise(f"op {node.head}", node.operands, None)
        if kind is Pointwise:
            return self._pointwise(_needed(node.head.parts[0], str), node.operands, dtype)
        if kind is Reduce:
            return self._reduce(node, dtype)
        operands = [self._tensor(operand, None if kind is Cast else dtype) for operand in node.operands[:1]]
        operands += [
            self._tensor(operand, operands[0].dtype if kind is Select else None) for operand in node.operands[1:]
        ]
        parts: list[Any] = [kind.__name__, *operands, *map(self._value, node.head.parts)]
        match parts:
            case Cast.__name__, _Tensor() as x, DType() | str() as to:
                return x._replace(dtype=to, at=lambda i: arithmetic.cast(x.at(i), to))
            case View.__name__, x, AnyMap() as m:
                return _Tensor(m.shape, x.dtype, lambda i: self._read(x, m, i), m.stretches_to)
            case Iota.__name__, z3.ExprRef() as shape, value:
                return self._number(value, int64)._replace(shape=shape)
            case Component.__name__, x, int(position):
                return _Tensor(x.shape, x.dtype[position], lambda i: x.at(i)[position])
            case Select.__name__, a, b, AnyExpression() as test, AnyMap() as then, AnyMap() as otherwise:

                def selected(i: Any) -> Value:
                    sides = (lambda: self._read(a, then, i)), (lambda: self._read(b, otherwise, i))
                    return arithmetic.choose(test.at(i) >= 0, *sides)

                return _Tensor(then.shape, a.dtype, selected)
            case Gather.__name__, x, picks, AnyMap() as m, z3.ArithRef() as n:

                def gathered(i: Any) -> Value:
                    pick = function("pick", z3.IntSort(), picks.at(i).expr, n)
                    arithmetic.facts.append(z3.Implies(n > 0, z3.And(pick >= 0, pick < n)))
                    return arithmetic.choose(
                        n > 0, lambda: self._read(x, m, i, pick), lambda: arithmetic.constant(0, x.dtype)
                    )

                return _Tensor(m.shape, x.dtype, gathered)
        raise _undescribed(next((part for part in parts if isinstance(part, _Unknown)), None))

    def _read(self, source: _Tensor, mapping: AnyMap, index: Any, pick: Any = NO_PICK) -> Any:
        self._contracts.read(index, pick)
        there = mapping.at(index, pick)
        if source.shape is not None:
            self.arithmetic.assume(z3.Implies(inside(mapping.shape, index), inside(source.shape, there)))
        return source.at(there)

    def _pointwise(self, op: str, patterns: Sequence[TensorPattern], dtype: Any) -> _Tensor:
        arithmetic, is_where = self.arithmetic, op == "where"
        operands = self._operands(patterns, None if op not in OPS or OPS[op].predicate else dtype, is_where)
        dtype = operands[-1].dtype
        if not self._is_typed:
            dtype = f"dtype of {op}({', '.join(str(x.dtype) for x in operands)})"
            return operands[0]._replace(dtype=dtype, at=lambda i: arithmetic.apply(op, *(x.at(i) for x in operands)))
        is_left, is_mixed = self._alike is arithmetic.facts, any(x.dtype is not dtype for x in operands[is_where:])
        if is_mixed or dtype.number_kind not in OPS[op].kinds or (is_where and operands[0].dtype is not bool_):
            if is_left:
                raise NoMatch
            if is_mixed or OPS[op].keeps_integers or OPS[op].kinds != ("float",):
                raise Unprovable(f"the operands of {op} are promoted")
            dtype = float32

        def at(i: Any) -> Value:
            if is_where:
                return arithmetic.choose(
                    operands[0].at(i).expr == 1, lambda: operands[1].at(i), lambda: operands[2].at(i)
                )
            return arithmetic.apply(op, *(arithmetic.cast(x.at(i), dtype) for x in operands))

        return operands[0]._replace(dtype=bool_ if OPS[op].predicate else dtype, at=at)

    def _reduce(self, node: Node, dtype: Any) -> _Tensor:
        head = node.head
        monoid, axes, *parts = self._value((head.monoid, head.axes) if isinstance(head, Reduction) else head.parts)
        if parts:
            raise Unprovable("the solver has no description of a reduction in parts")
        axes = _needed(axes[0] if type(axes) is tuple and len(axes) == 1 else axes, z3.ExprRef)
        state = self._operands(node.operands, dtype if len(node.operands) == 1 else None)
        shape, dtypes = _needed(state[0].shape, z3.ExprRef), tuple(x.dtype for x in state)
        if self._is_typed:
            self._require_reducible(_needed(monoid, str), dtypes, is_function=node.call is not None)
        domain = Domain((along(shape, axes),), self._contracts.count(shape, axes), lambda: self.theory.fresh(INDEX))

        def at(i: Any) -> Any:
            def element(point: Any) -> list[Value]:
                index = joined(axes, i, point)
                self.arithmetic.assume(z3.Implies(inside(reduced(shape, axes), i), inside(shape, index)))
                return [x.at(index) for x in state]

            if self._is_typed:
                totals = list(self.theory.reduce(monoid, domain, element))
            else:
                whole = self.theory.reduce_by_any(_needed(monoid, str), " ".join(map(str, dtypes)), domain, element)
                totals = [self.arithmetic.apply(f"component {position}", whole) for position in range(len(state))]
            return totals if len(totals) > 1 else totals[0]

        return _Tensor(reduced(shape, axes), dtypes if len(state) > 1 else dtypes[0], at)

    def _contract(self, node: Node, dtype: Any) -> _Tensor:
        if not self._is_typed:
            raise Unprovable("it needs to know that a product adds and multiplies")
        arithmetic, product = self.arithmetic, _needed(self._value(_labels_of(node)), AnyProduct)
        a = self._tensor(node.operands[0])
        b = self._tensor(node.operands[1], a.dtype)
        if a.dtype is not b.dtype or a.dtype is bool_:
            raise NoMatch
        self.theory.require_exact(["add"], wide := a.dtype.computed)
        shape, summed = product.shapes(*(_needed(x.shape, z3.ExprRef) for x in (a, b)))
        arithmetic.facts.append((length := function("count", z3.IntSort(), summed)) >= 0)

        def at(i: Any) -> Value:
            def element(point: Any) -> list[Value]:
                factors = []
                for side, x in enumerate((a, b)):
                    index = product.at(side, i, point)
                    arithmetic.assume(z3.Implies(inside(shape, i), inside(x.shape, index)))
                    factors.append(arithmetic.cast(x.at(index), wide))
                return [arithmetic.apply("multiply", *factors)]

            return self.theory.reduce("sum", Domain((summed,), length, lambda: self.theory.fresh(INDEX)), element)[0]

        return _Tensor(shape, wide, at)

    def _require_reducible(self, monoid: str, dtypes: Sequence[DType], is_function: bool) -> None:
        ops = [stage.op for stage in MONOIDS[monoid].stages]
        if any(dtype.is_narrow for dtype in dtypes) or ("add" in ops[1:] and not dtypes[0].is_float):
            raise NoMatch
        if is_function and getattr(functions, monoid)(Tensor(Term(Input(0, (2,), dtypes[0])))).dtype is not dtypes[0]:
            raise NoMatch  # the array function widens it first
        self.theory.require_exact(ops, dtypes[0])

    def _value(self, pattern: Any) -> Any:
        if isinstance(pattern, TensorPattern):
            return self._tensor(pattern)
        if not isinstance(pattern, Pattern):
            return tuple(map(self._value, pattern)) if isinstance(pattern, tuple | list) else pattern
        if pattern not in self._known:
            self._known[pattern] = self._attribute(pattern)
        return self._known[pattern]

    def _attribute(self, pattern: Pattern) -> Any:
        name = f"attribute {pattern}" if isinstance(pattern, Variable) else ""
        match pattern:
            case kinds.Map():
                return AnyMap(z3.Const(f"{name}.shape", SHAPE), lambda i, pick: function(name, INDEX, i, pick))
            case kinds.Expression():
                return AnyExpression(lambda i: function(name, z3.IntSort(), i))
            case kinds.Shape() | kinds.Axis() | kinds.Axes():
                return z3.Const(name, SHAPE if isinstance(pattern, kinds.Shape) else AXES)
            case kinds.Extent():
                return z3.Int(name)
            case kinds.ElementType():
                return self._dtype(pattern)
            case Product():
                return AnyProduct.named(name)
            case Licence() if self._is_typed and not isinstance(self.arithmetic, Reals):
                raise Rounds
            case Fact():
                holds = self.theory.fresh(z3.BoolSort())
                if isinstance(pattern, Within):
                    self._ranges.setdefault(pattern.tensor, []).append((holds, pattern))
                return holds
            case Computed() if not isinstance(pattern, Opaque):
                result = self._computed(pattern, [self._value(part) for part in pattern.parts])
                return _Unknown(pattern) if result is None else result
        return _Unknown(pattern)

    def _truth(self, value: Any) -> Any:
        if isinstance(value, Value):
            return self.arithmetic.cast(value, bool_).expr == 1
        if isinstance(value, bool):
            return z3.BoolVal(value)
        return value if z3.is_bool(value) else self.theory.fresh(z3.BoolSort())

    def _computed(self, pattern: Computed, parts: list[Any]) -> Any:
        """None if the solver is told nothing of it."""
        arithmetic, notation, name = self.arithmetic, pattern.notation, pattern.notation.partition("(")[0]
        sign = notation.removeprefix("({} ").removesuffix(" {})")
        if all(isinstance(part, int | float | DType) for part in parts):
            return pattern.function(*parts)
        match notation, *parts:
            case "{}.shape", _Tensor() | AnyMap() as x:
                return x.shape
            case "{}.dtype", _Tensor() as x:
                return x.dtype
            case "{}.value", _Tensor() as x if self._is_typed:
                return x.at(self.theory.fresh(INDEX))
            case "{}.monoid", _Unknown(pattern=Reduction() as reduction):
                return repr(reduction)
            case "{}.axes", _Unknown(pattern=Reduction() as reduction):
                return z3.Const(f"axes of {reduction}", AXES)
            case "{}[{}]", tuple() as items, int(position) if type(items) is tuple:
                return items[position]
            case "_inverse({})", z3.ArithRef() as n if isinstance(arithmetic, Reals):
                arithmetic.assumed[name] = None
                return arithmetic.apply("reciprocal", arithmetic.of_index(n, float64))
            case "_value({})", _Tensor() as x if self._is_typed:
                arithmetic.assumed[name] = None
                return x.at(self.theory.fresh(INDEX))
            case "~{}", x:
                return z3.Not(self._truth(x))
            case "-{}", Value() as x if x.dtype.is_float:
                return arithmetic.apply("negative", x)
            case _, a, b if sign in ("&", "|"):
                return (z3.And if sign == "&" else z3.Or)(self._truth(a), self._truth(b))
            case _, a, b if sign in _INFIX:
                return self._infix(sign, a, b)
        sides = (0, 1) if isinstance(parts[0], AnyProduct) else ()
        described = AnyMap | AnyExpression | AnyProduct | z3.ExprRef
        is_described = all(isinstance(part, described) or (type(part) is int and part in sides) for part in parts)
        if is_described and name in vars(Contracts):
            arithmetic.assumed[name] = None
            return getattr(self._contracts, name)(*parts)
        return None

    def _infix(self, sign: str, a: Any, b: Any) -> Any:
        if all(isinstance(x, Value | int | float) for x in (a, b)):
            # Python computes with a constant's value as a float64, or as an integer that never wraps.
            a, b = (
                self.arithmetic.cast(x, float64 if x.dtype.is_float else int64) if isinstance(x, Value) else x
                for x in (a, b)
            )
            dtypes = {x.dtype for x in (a, b) if isinstance(x, Value)}
            is_exact = all(isinstance(x, Value) or (isinstance(x, int) and abs(x) < 2**53) for x in (a, b))
            if dtypes == {float64} or (dtypes == {int64} and is_exact and OPS[_INFIX[sign]].predicate):
                return self.arithmetic.apply(_INFIX[sign], a, b)
        elif op := RING.get(_INFIX[sign]):
            if all(type(x) is int or z3.is_int(x) for x in (a, b)):
                return op(a, b)
            if sign in "+-*" and all(isinstance(x, int | AnyExpression) for x in (a, b)):
                return AnyExpression(lambda i: op(*(x if isinstance(x, int) else x.at(i) for x in (a, b))))
            if sign == "==" and all(z3.is_expr(x) and x.sort() == SHAPE for x in (a, b)):
                return a == b
        return None

    def constants(self) -> dict[Pattern, Term]:
        """Values of the rule's constants at which the solver denies the claim."""
        if not isinstance(self.arithmetic, Bits) or (model := self.theory.model(self.case.claim)) is None:
            return {}
        values = {c: Value(model.eval(x.expr, True), x.dtype) for c, x in self._constants.items()}
        return {c: full((), self.arithmetic.number(x), x.dtype) for c, x in values.items()}
