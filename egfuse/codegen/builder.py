"""Appends statements to a kernel, names their values, and computes nothing twice.

>>> from egfuse.ir.dtypes import float32
>>> builder = Builder()
>>> x = builder.value("x", float32, width=4)
>>> builder.apply("add", x, 1) is builder.apply("add", x, 1), len(builder.statements)
(True, 1)
"""

from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any, TypeVar

from egfuse.codegen import ir
from egfuse.ir.dtypes import DType, Number, bool_
from egfuse.ir.ops import OPS

T = TypeVar("T")


@lru_cache(maxsize=4096, typed=True)
def _constant(value: Number, text: str, dtype: DType, width: int) -> ir.Constant:
    return ir.Constant(dtype.to_bits(value), dtype, width)


def constant(value: Number, dtype: DType, width: int = 1) -> ir.Constant:
    return _constant(value, repr(value), dtype, width)  # the text tells 0.0 from -0.0


class Builder:
    def __init__(self) -> None:
        self.statements: list[ir.Statement] = []
        self._known: ChainMap[Hashable, Any] = ChainMap()
        self._names: Counter[str] = Counter()

    def name(self, hint: str) -> str:
        """A new identifier like `hint`, which may be any text. The number keeps it from being a keyword."""
        words = "".join(c if c.isascii() and c.isalnum() else " " for c in hint).split()
        stem = "_".join(words)[:32].lstrip("0123456789_").rstrip("_").lower() or "v"
        self._names[stem] += 1
        return f"{stem}_{self._names[stem]}"

    def value(self, hint: str, dtype: DType, width: int = 1) -> ir.Value:
        return ir.Value(self.name(hint), dtype, width)

    def emit(self, statement: ir.Statement) -> None:
        self.statements.append(statement)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for this key in this block or one around it; `make` runs if there is none."""
        for scope in self._known.maps:
            if key in scope:
                return scope[key]  # type: ignore[no-any-return]
        made = self._known[key] = make()
        return made

    @contextmanager
    def collected(self) -> Iterator[list[ir.Statement]]:
        """Gives the list that statements go to meanwhile. What they compute is forgotten at the end."""
        outer, self.statements, self._known = self.statements, [], self._known.new_child()
        yield self.statements
        self.statements, self._known = outer, self._known.parents

    @contextmanager
    def block(self, close: Callable[[tuple[ir.Statement, ...]], ir.Statement]) -> Iterator[None]:
        """Collects statements, and emits `close` of them."""
        with self.collected() as inner:
            yield
        self.emit(close(tuple(inner)))

    def when(self, condition: ir.Operand) -> AbstractContextManager[None]:
        return self.block(lambda body: ir.If(condition, body))

    def apply(self, op: str, /, *operands: ir.Operand | Number) -> ir.Operand:
        """One op, as it is. A Python number takes the dtype of the operands beside it."""
        typed = typed_operands(op, operands)

        def make() -> ir.Value:
            dtype = bool_ if OPS[op].predicate else typed[-1].dtype
            result = self.value(op, dtype, max(operand.width for operand in typed))
            self.emit(ir.Let(result, op, typed))
            return result

        return self.once((op, typed), make)

    def convert(self, operand: ir.Operand, dtype: DType, bitwise: bool = False) -> ir.Operand:
        def make() -> ir.Value:
            result = self.value("bits" if bitwise else f"as_{dtype.name}", dtype, operand.width)
            self.emit(ir.Convert(result, operand, bitwise))
            return result

        return operand if operand.dtype is dtype else self.once((operand, dtype, bitwise), make)

    def pack(self, elements: Sequence[tuple[ir.Operand, int]]) -> ir.Operand:
        first, picks = elements[0][0], tuple(elements)
        if picks == tuple((first, element) for element in range(first.width)):
            return first
        if isinstance(first, ir.Constant) and all(operand == first for operand, _ in picks):
            return ir.Constant(first.bits, first.dtype, len(picks))

        def make() -> ir.Value:
            result = self.value("lane" if len(picks) == 1 else "lanes", first.dtype, len(picks))
            self.emit(ir.Pack(result, picks))
            return result

        return self.once(picks, make)

    def element(self, operand: ir.Operand, position: int) -> ir.Operand:
        return operand if operand.width == 1 else self.pack([(operand, position)])

    def iota(self, width: int, dtype: DType) -> ir.Operand:
        """The vector 0, 1, 2, ..."""
        return self.pack([(constant(element, dtype), 0) for element in range(width)])

    def widen(self, operand: ir.Operand, width: int) -> ir.Operand:
        return operand if operand.width == width else self.pack([(operand, 0)] * width)

    def fold(self, op: str, values: Sequence[ir.Operand]) -> ir.Operand:
        """As a balanced tree, which is both the shortest chain and the most accurate sum."""
        values = list(values)
        while len(values) > 1:
            pairs = [self.apply(op, a, b) for a, b in zip(values[::2], values[1::2], strict=False)]
            values = pairs + values[2 * len(pairs) :]
        return values[0]

    def fold_elements(self, op: str, value: ir.Operand) -> ir.Operand:
        while value.width % 2 == 0:
            half = value.width // 2
            value = self.apply(op, *(self.pack([(value, k + n) for n in range(half)]) for k in (0, half)))
        return self.fold(op, [self.element(value, k) for k in range(value.width)])

    def shuffle(self, value: ir.Operand, distance: int) -> ir.Value:
        result = self.value("other", value.dtype, value.width)
        self.emit(ir.Shuffle(result, value, distance))
        return result

    def declare(self, hint: str, initial: ir.Operand) -> ir.Value:
        """A value that can be assigned. Use it only through `read`, since equal ops on it are computed once."""
        result = self.value(hint, initial.dtype, initial.width)
        self.emit(ir.Declare(result, initial))
        return result

    def read(self, variable: ir.Value) -> ir.Value:
        result = self.value("current", variable.dtype, variable.width)
        self.emit(ir.Pack(result, tuple((variable, element) for element in range(variable.width))))
        return result


def typed_operands(op: str, operands: Sequence[ir.Operand | Number]) -> tuple[ir.Operand, ...]:
    """`operands`, with each Python number as a constant of the others' dtype."""
    dtype = next(o.dtype for o in operands[op == "where" :] if isinstance(o, ir.Value | ir.Constant))
    return tuple(o if isinstance(o, ir.Value | ir.Constant) else constant(o, dtype) for o in operands)
