"""Index expressions to IR. Each is computed in 32 bits if its bounds prove that it fits.

Conditions are simplified first. In a row of 400, a vector of 4 is wholly inside or outside, so one test serves it:

>>> thread, element = Loop("thread", 128), Loop("element", 4)
>>> simplify(399 - (4 * thread.expr + element.expr), element) == 99 - thread.expr
True
"""

import math
from collections.abc import Iterable

from egfuse.codegen import ir
from egfuse.codegen.builder import Builder, constant
from egfuse.ir.dtypes import DType, bool_, int32, int64
from egfuse.ir.index import (
    Atom,
    Expr,
    Index,
    Loop,
    Minimum,
    Monomial,
    Remainder,
    Symbol,
    Variable,
    interval,
    is_nonnegative,
    polynomial,
    terms_of,
    total,
)

Mask = tuple[Index, ...]  # holds where each is >= 0


def split_constant(index: Index) -> tuple[Index, int]:
    offset = terms_of(index).get((), 0)
    return index - offset, offset


def _magnitude(index: Index) -> float:
    """A bound on every partial sum of `index`."""
    return sum(
        abs(scale) * math.prod(max(1, *map(abs, atom.interval)) for atom in atoms)
        for atoms, scale in terms_of(index).items()
    )


def _dtype_for(*indices: Index) -> DType:
    return int32 if all(_magnitude(index) < 2**31 for index in indices) else int64


def simplify(condition: Index, element: Loop) -> Index:
    """An equivalent of `condition >= 0`: 0 or -1 if it is decided, and without `element` if that is of no effect."""
    if is_nonnegative(condition):
        return 0
    if is_nonnegative(-1 - condition):
        return -1
    terms = terms_of(condition)
    coarse = {atoms: scale for atoms, scale in terms.items() if atoms not in ((), (element,))}
    step = math.gcd(*coarse.values())
    low, high = interval(polynomial({atoms: scale for atoms, scale in terms.items() if atoms not in coarse}))
    if step > 1 and low // step == high // step:
        return polynomial({atoms: scale // step for atoms, scale in coarse.items()}) + int(low // step)
    return condition


def simplify_all(conditions: Iterable[Index], element: Loop) -> Mask:
    """The mask of the conditions, without those that always hold."""
    return tuple(simple for condition in conditions if (simple := simplify(condition, element)) != 0)


def is_multiple(index: Index, factor: int) -> bool:
    """Whether `index` is provably a multiple of `factor`."""
    parts = []
    for atoms, scale in terms_of(index).items():
        match atoms:
            case (Remainder(operands=(dividend, int(divisor))),) if scale % factor and scale * divisor % factor == 0:
                parts.append(dividend * scale)
            case _:
                parts.append(polynomial({atoms: scale % factor}))
    return all(scale % factor == 0 for scale in terms_of(total(parts)).values())


class Indices:
    def __init__(self, builder: Builder) -> None:
        self.sizes: dict[Symbol, ir.Value] = {}  # the kernel's parameters, as they come to be needed
        self._builder = builder
        self._values: dict[Variable, ir.Operand] = {}

    def variable(self, operand: ir.Operand, extent: Index) -> Index:
        """An index that stands for `operand`, a scalar in `[0, extent)`."""
        if isinstance(operand, ir.Constant):
            return int(operand.value)
        if extent == 1:
            return 0
        self._values[loop := Loop(operand.name, extent)] = operand
        return loop.expr

    def value(self, index: Index, dtype: DType | None = None) -> ir.Operand:
        """`index`, in `dtype` or else the narrowest that holds it."""
        natural = _dtype_for(index)
        if isinstance(index, int):
            return constant(index, dtype or natural)
        return self._builder.convert(self._builder.once(index, lambda: self._sum(index, natural)), dtype or natural)

    def test(self, condition: Index) -> ir.Operand:
        if isinstance(condition, int):
            return constant(condition >= 0, bool_)
        moving, offset = split_constant(condition)
        dtype = _dtype_for(condition)
        if all(scale < 0 for scale in terms_of(moving).values()):
            return self._builder.apply("less_equal", self.value(-moving, dtype), offset)
        return self._builder.apply("greater_equal", self.value(moving, dtype), -offset)

    def mask(self, conditions: Iterable[Index]) -> ir.Operand | None:
        result = None
        for condition in conditions:
            if condition != 0:
                test = self.test(condition)
                result = test if result is None else self._builder.apply("bitwise_and", result, test)
        return result

    def address(self, memory: ir.Memory, index: Index) -> ir.Address:
        base, offset = split_constant(index)
        return ir.Address(memory, self.value(base), offset)

    def _sum(self, index: Expr, dtype: DType) -> ir.Operand:
        base, offset = split_constant(index)
        if offset:
            return self._builder.apply("add", self.value(base, dtype), offset)
        # The large terms change least often, so they go first, and the sum of them is shared.
        *rest, (atoms, scale) = sorted(index.ordered, key=lambda term: -_magnitude(polynomial(dict([term]))))
        if not rest:
            return self._product(atoms, scale, dtype)
        last = self.value(polynomial({atoms: abs(scale)}), dtype)
        return self._builder.apply("add" if scale > 0 else "subtract", self.value(polynomial(dict(rest)), dtype), last)

    def _product(self, atoms: Monomial, scale: int, dtype: DType) -> ir.Operand:
        if scale != 1:
            return self._builder.apply("multiply", self.value(polynomial({atoms: 1}), dtype), scale)
        if len(atoms) > 1:
            rest = self.value(polynomial({atoms[:-1]: 1}), dtype)
            return self._builder.apply("multiply", rest, self.value(atoms[-1].expr, dtype))
        return self._builder.convert(self._atom(atoms[0]), dtype)

    def _atom(self, atom: Atom) -> ir.Operand:
        if isinstance(atom, Symbol):
            if atom not in self.sizes:
                self.sizes[atom] = self._builder.value(atom.name, _dtype_for(atom.expr))
            return self.sizes[atom]
        if isinstance(atom, Variable):
            return self._values[atom]
        a, b = (self.value(operand, _dtype_for(*atom.operands)) for operand in atom.operands)
        if isinstance(atom, Minimum):
            return self._builder.apply("minimum", a, b)
        if interval(atom.operands[1])[0] < 1:
            b = self._builder.apply("maximum", b, 1)
        is_remainder = isinstance(atom, Remainder)
        if not is_nonnegative(atom.operands[0]):
            return self._builder.apply("remainder" if is_remainder else "floor_divide", a, b)
        return self._builder.apply("unsigned_remainder" if is_remainder else "unsigned_quotient", a, b)
