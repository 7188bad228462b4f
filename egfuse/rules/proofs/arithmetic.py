"""What one element means to the solver: nothing, its bits, or a real number.

An op that is not described here is a function of which nothing is known. That can lose a proof, and cannot fake one.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import z3

from egfuse.ir.dtypes import DType, bool_, convert, float8_e4m3fn, float32, int64, uint64
from egfuse.ir.ops import OPS
from egfuse.ir.rounding import finfo
from egfuse.rules.language.ranges import Range

NEAREST = z3.RNE()
COMPARISONS: dict[str, Callable[..., Any]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
RING: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "square": lambda x: x * x,
    "abs": lambda x: z3.If(x < 0, -x, x),
    "maximum": lambda a, b: z3.If(a < b, b, a),
    "minimum": lambda a, b: z3.If(b < a, b, a),
    **COMPARISONS,
}
_INTEGERS: dict[str, Callable[..., Any]] = RING | {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "remainder": lambda a, b: z3.If(b == 0, 0, a % b),
    "fmod": lambda a, b: z3.If(b == 0, 0, z3.SRem(a, b)),
    "floor_divide": lambda a, b: z3.If(b == 0, 0, z3.If(a % b == z3.SRem(a, b), a / b, a / b - 1)),
}
_INT128 = DType("int128", "int", 16, np.dtype(object))
_NEED_NO_WIDENING = ("negative", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert")


def _signed(dtype: DType) -> DType:
    """A signed type that holds every value of the integer or bool `dtype`."""
    return _INT128 if dtype is uint64 else int64


def _symmetric(op: Callable[..., Any], /, *operands: Any) -> Any:
    """Rounding to nearest ignores the sign. With negations moved outside, the solver need not find that in the bits."""
    signs = [z3.is_app_of(x, z3.Z3_OP_FPA_NEG) for x in operands]
    result = op(*(x.arg(0) if is_negated else x for x, is_negated in zip(operands, signs, strict=True)))
    return -result if sum(signs) % 2 else result


_FLOATS: dict[str, Callable[..., Any]] = RING | {
    "subtract": lambda a, b: a + -b,
    "multiply": partial(_symmetric, operator.mul),
    "divide": partial(_symmetric, operator.truediv),
    "reciprocal": lambda x: 1 / x,
    "sqrt": lambda x: z3.fpSqrt(NEAREST, x),
    "abs": z3.fpAbs,
    "maximum": lambda a, b: z3.If(z3.Or(z3.fpIsNaN(a), a > b, z3.And(z3.fpEQ(a, b), z3.fpIsPositive(a))), a, b),
    "minimum": lambda a, b: z3.If(z3.Or(z3.fpIsNaN(a), a < b, z3.And(z3.fpEQ(a, b), z3.fpIsNegative(a))), a, b),
    "equal": z3.fpEQ,
    "not_equal": z3.fpNEQ,
    "isnan": z3.fpIsNaN,
    "isinf": z3.fpIsInf,
    "isfinite": lambda x: z3.Not(z3.Or(z3.fpIsNaN(x), z3.fpIsInf(x))),
    "floor": lambda x: z3.fpRoundToIntegral(z3.RTN(), x),
    "ceil": lambda x: z3.fpRoundToIntegral(z3.RTP(), x),
    "trunc": lambda x: z3.fpRoundToIntegral(z3.RTZ(), x),
    "round": lambda x: z3.fpRoundToIntegral(NEAREST, x),
}


class Unprovable(Exception):
    """The reason why there is no proof."""


class Value(NamedTuple):
    expr: Any
    dtype: Any  # a `DType`; in `Arithmetic` itself, a name for whichever dtype it is


def function(name: str, result: Any, *operands: Any) -> Any:
    """The application of a function of which nothing is known. The prefix keeps it from being one of Z3, like `exp`."""
    return z3.Function(f"some {name}", *(operand.sort() for operand in operands), result)(*operands)


def _is_index(x: Any) -> bool:
    """Whether it is an index or an extent as an int64, which it always fits."""
    return bool(x.decl().name() == "some index")


def _is_cast_of_index(x: Any) -> bool:
    while x.decl().kind() in (z3.Z3_OP_EXTRACT, z3.Z3_OP_SIGN_EXT, z3.Z3_OP_ZERO_EXT):
        x = x.arg(0)
    return _is_index(x)


class Arithmetic:
    """Nothing is known of any op or dtype, which is enough for a rule that only moves elements about."""

    exactness = "bit for bit"

    def __init__(self) -> None:
        self.facts: list[Any] = []
        self.assumed: dict[str, None] = {}  # what a proof rests on, besides the meaning of the ops
        self._guards: list[Any] = []

    @contextmanager
    def only_if(self, condition: Any) -> Iterator[None]:
        """What is computed inside is used only if `condition` holds."""
        self._guards.append(condition)
        yield
        self._guards.pop()

    def assume(self, fact: Any) -> None:
        self.facts.append(z3.Implies(z3.And(self._guards), fact) if self._guards else fact)

    def sort(self, dtype: Any) -> Any:
        return z3.DeclareSort("Element")

    def constant(self, value: Any, dtype: Any) -> Value:
        return Value(z3.Const(f"{value!r} as {dtype}", self.sort(dtype)), dtype)

    def of_index(self, index: Any, dtype: Any) -> Value:
        return self.cast(Value(function("index", self.sort(int64), index), int64), dtype)

    def cast(self, x: Value, dtype: Any) -> Value:
        return x if x.dtype is dtype else Value(function(f"as {dtype}", self.sort(dtype), x.expr), dtype)

    def apply(self, op: str, /, *operands: Any) -> Value:
        return Value(function(op, self.sort(None), *(x.expr for x in operands)), None)

    def choose(self, condition: Any, first: Callable[[], Value], second: Callable[[], Value]) -> Value:
        if z3.is_true(known := z3.simplify(condition)) or z3.is_false(known):
            return first() if z3.is_true(known) else second()
        with self.only_if(condition):
            a = first()
        with self.only_if(z3.Not(condition)):
            b = second()
        return Value(z3.If(condition, self.finite(a), self.finite(b)), a.dtype)

    def finite(self, x: Value) -> Any:
        """Its expression. Over the reals, an infinity or a NaN has none, and stays a Python float."""
        if isinstance(x.expr, float):
            raise Unprovable(f"{x.expr} is no real number")
        return x.expr

    def within(self, x: Value, allowed: Range) -> Any:
        return z3.BoolVal(True)


class Bits(Arithmetic):
    """IEEE floats, of which all NaNs are one, and integers that wrap. A bool is an integer of one bit."""

    def sort(self, dtype: DType) -> Any:
        if dtype is float8_e4m3fn:
            raise Unprovable("float8_e4m3fn is no IEEE format")
        if dtype.is_float:
            return z3.FPSort(finfo(dtype).nexp, finfo(dtype).nmant + 1)
        return z3.BitVecSort(1 if dtype is bool_ else 8 * dtype.itemsize)

    def constant(self, value: Any, dtype: DType) -> Value:
        if not dtype.is_float:
            return Value(z3.BitVecVal(int(value), self.sort(dtype)), dtype)
        return Value(
            z3.simplify(z3.fpBVToFP(z3.BitVecVal(dtype.to_bits(value), 8 * dtype.itemsize), self.sort(dtype))), dtype
        )

    def number(self, x: Value) -> Any:
        """The Python number that a model gives as `x`."""
        bits = z3.simplify(z3.fpToIEEEBV(x.expr)) if x.dtype.is_float else x.expr
        return math.nan if x.dtype.is_float and x.expr.isNaN() else x.dtype.from_bits(bits.as_long())

    def of_index(self, index: Any, dtype: DType) -> Value:
        """To turn an integer into bits is slow, so only a known one is."""
        if z3.is_int_value(index):
            return self.cast(self.constant(index.as_long(), int64), dtype)
        return super().of_index(index, dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype is dtype:
            return x
        if dtype is bool_:
            return self.apply("not_equal", x, 0)
        if x.dtype.is_float or dtype.is_float:
            return self._cast_float(x, dtype)
        width, extend = self.sort(dtype).size(), z3.SignExt if x.dtype.number_kind == "int" else z3.ZeroExt
        return Value(z3.Extract(width - 1, 0, extend(max(0, width - x.expr.size()), x.expr)), dtype)

    def _cast_float(self, x: Value, dtype: DType) -> Value:
        if not dtype.is_float:
            return Arithmetic.cast(self, self.cast(x, x.dtype.computed), dtype)
        if dtype.is_narrow:
            x = self.cast(x, float32)
        if not x.dtype.is_float:
            return Value(z3.fpSignedToFP(NEAREST, self.cast(x, _signed(x.dtype)).expr, self.sort(dtype)), dtype)
        return Value(_symmetric(lambda size: z3.fpFPToFP(NEAREST, size, self.sort(dtype)), x.expr), dtype)

    def apply(self, op: str, /, *operands: Any) -> Value:
        """As `ir.monoids.Apply`: a Python number takes the dtype of the operands beside it."""
        dtype = next(x.dtype for x in operands[op == "where" :] if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
        if op == "where":
            return self.choose(values[0].expr == 1, lambda: values[1], lambda: values[2])
        if op == "pow" and (power := self._power(*values)) is not None:
            return power
        # NumPy and the kernels compute narrow floats in float32. Unsigned integers fit the next signed type.
        wide = dtype.computed if dtype.is_float or dtype.number_kind == "int" else _signed(dtype)
        wide = dtype if op in _NEED_NO_WIDENING else wide
        values = [self.cast(x, wide) for x in values]
        if wide.is_float:
            result = self._float(op, values)
        elif op == "multiply" and any(_is_cast_of_index(x.expr) for x in values):  # unknown bits need no circuit
            result = function(op, self.sort(wide), *sorted((x.expr for x in values), key=_is_cast_of_index))
        else:
            result = _INTEGERS[op](*(x.expr for x in values)) if op in _INTEGERS else None
        if result is None:
            result = function(op, z3.BoolSort() if OPS[op].predicate else self.sort(wide), *map(self.finite, values))
        if OPS[op].predicate:
            return Value(z3.If(result, z3.BitVecVal(1, 1), z3.BitVecVal(0, 1)), bool_)
        return self.cast(Value(result, wide), dtype)

    def _power(self, base: Value, exponent: Value) -> Value | None:
        powers: dict[int, Callable[[], Value]] = {1: lambda: base, 2: lambda: self.apply("square", base)}
        if base.dtype.is_float:
            powers[-1] = lambda: self.apply("reciprocal", base)
        for n, power in powers.items():
            if z3.eq(self.finite(exponent), self.constant(n, base.dtype).expr):
                self.assumed["a correctly rounded pow"] = None
                return power()
        return None

    def _float(self, op: str, values: list[Value]) -> Any:
        if OPS[op].sees_sign:
            raise Unprovable(f"{op} sees the sign of a NaN, which the solver's floats lack")
        return _FLOATS[op](*(x.expr for x in values)) if op in _FLOATS else None

    def within(self, x: Value, allowed: Range) -> Any:
        def holds(op: str, *operands: Any) -> Any:
            return self.apply(op, *operands).expr == 1

        kinds = {"negative": holds("less", x, 0), "0": holds("equal", x, 0), "positive": holds("greater", x, 0)}
        if z3.is_fp(x.expr):
            kinds = {kind: z3.And(test, z3.Not(z3.fpIsInf(x.expr))) for kind, test in kinds.items()}
            kinds |= {repr(v).removesuffix(".0"): x.expr == self.constant(v, x.dtype).expr for v in _EDGES}
        return z3.Or([test for kind, test in kinds.items() if kind in allowed])


_EDGES = (0.0, -0.0, math.inf, -math.inf, math.nan)


class Reals(Bits):
    """Floats are real numbers, and nothing is rounded. Every op that is used is taken to be defined."""

    exactness = "over the reals"

    def __init__(self) -> None:
        super().__init__()
        self._exponents: dict[int, Any] = {}

    def sort(self, dtype: DType) -> Any:
        return z3.RealSort() if dtype.is_float else super().sort(dtype)

    def constant(self, value: Any, dtype: DType) -> Value:
        if not dtype.is_float:
            return super().constant(value, dtype)
        return Value(z3.RealVal(Fraction(value)) if math.isfinite(value) else float(value), dtype)

    def number(self, x: Value) -> Any:
        if not x.dtype.is_float:
            return super().number(x)
        near = x.expr.approx(20) if z3.is_algebraic_value(x.expr) else x.expr
        return float(convert(float(near.as_fraction()), x.dtype))

    def _cast_float(self, x: Value, dtype: DType) -> Value:
        if not dtype.is_float:
            return Arithmetic.cast(self, Value(self.finite(x), x.dtype), dtype)
        if x.dtype is int64 and _is_index(x.expr):
            return Value(z3.ToReal(x.expr.arg(0)), dtype)
        return Value(x.expr if x.dtype.is_float else z3.ToReal(z3.BV2Int(x.expr, x.dtype.number_kind == "int")), dtype)

    def _power(self, base: Value, exponent: Value) -> Value | None:
        if not base.dtype.is_float:
            return super()._power(base, exponent)
        n = self.finite(exponent)
        if not z3.is_rational_value(n) or n.as_fraction() not in range(-8, 9):
            return None
        count = int(n.as_fraction())
        power = Value(math.prod([self.finite(base)] * abs(count), start=z3.RealVal(1)), base.dtype)
        return power if count >= 0 else self.apply("reciprocal", power)

    def _float(self, op: str, values: list[Value]) -> Any:
        if op in ("equal", "not_equal") and sum(isinstance(x.expr, float) for x in values) == 1:
            return z3.BoolVal(op == "not_equal")
        call: list[Any] = [op, *map(self.finite, values)]
        match call:
            case "isnan" | "isinf" | "isfinite", _:
                return z3.BoolVal(op == "isfinite")
            case "multiply" | "divide", a, b if a.decl().name() == b.decl().name() == "some exp":
                return self._exp(a.arg(0) + b.arg(0) if op == "multiply" else a.arg(0) - b.arg(0))
            case "divide", a, b:
                self._needs(b != 0)
                return a / b
            case "reciprocal", x:
                self._needs(x != 0)
                return 1 / x
            case "fma", a, b, c:
                return a * b + c
            case "sqrt", x:
                root = function("sqrt", x.sort(), x)
                self._needs(z3.And(root >= 0, root * root == x))
                return root
            case "rsqrt", _:
                return self.apply("reciprocal", self.apply("sqrt", *values)).expr
            case "exp", x:
                return self._exp(x)
            case "exp2" | "flushed_exp2", x:
                self.assumed["log(2) as its nearest float64"] = None
                return self._exp(x * z3.RealVal(Fraction(math.log(2))))
            case "sigmoid", x:
                return 1 / (1 + self._exp(-x))
            case "log", x:
                logarithm = function("log", x.sort(), x)
                self._needs(self._exp(logarithm) == x)
                return logarithm
            case _, *operands if op in RING:
                return RING[op](*operands)
        return None

    def _needs(self, fact: Any) -> None:
        if z3.is_false(known := z3.simplify(fact)):
            raise Unprovable("it divides by 0")
        if not z3.is_true(known):
            self.assumed["both sides defined"] = None
            self.assume(fact)

    def _exp(self, x: Any) -> Any:
        """It is positive and increasing, and 1 at 0."""
        x = z3.simplify(x, som=True)
        result = function("exp", x.sort(), x)
        if x.get_id() not in self._exponents:
            self.facts += [result > 0, (x == 0) == (result == 1)]
            self.facts += [(x < y) == (result < function("exp", x.sort(), y)) for y in self._exponents.values()]
            self.facts += [(x > y) == (result > function("exp", x.sort(), y)) for y in self._exponents.values()]
            self._exponents[x.get_id()] = x
        return result
