"""The running state of an online sum whose factors are a matrix, so that the sum is a product.

The state of `sum(exp(x[i, j] - max) * v[j, e], j)` is a maximum for each row, and the product's sums. A step raises the
maximum, scales the sums down to match, and gives its exponentials as the product's first operand. The four lanes of a
row must agree on the maximum for that. Other online sums of the same `x` share it, and each lane has a part of them.
"""

import math
from collections.abc import Sequence

from egfuse.codegen import ir
from egfuse.codegen.builder import constant
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.exchange import exchange
from egfuse.codegen.lower.tile.cores import Sums
from egfuse.codegen.lower.tile.fragments import ROW_PEERS, Fragments
from egfuse.codegen.lower.tile.places import FragmentSlot
from egfuse.codegen.math.portable import LOG2_E
from egfuse.extract.loops.body import Fixed, Scalar
from egfuse.extract.schedule.tile.axes import Product
from egfuse.ir.dtypes import float32


class OnlineSums:
    def __init__(self, context: Context, products: Sequence[Product], folds: Sequence[Scalar], slabs: int) -> None:
        """All of them have one monoid, one `x` and one scale."""
        self._context, self._builder, self.products = context, context.builder, products
        self._x, self._axis, self._rows = products[0].a, products[0].summed, range(2 * slabs)
        scales = [s.kind for s in products[0].combine.operands[2:] if isinstance(s.kind, Fixed)]
        self._scale = [ir.Constant(scale.bits, float32) for scale in scales]  # a list of one, or of none
        self._maxima = [context.builder.declare("maximum", constant(-math.inf, float32)) for _ in self._rows]
        zero = constant(0, float32)
        self._totals = {fold: [context.builder.declare("total", zero) for _ in self._rows] for fold in folds}
        self._factors: list[ir.Operand] = []  # by which the latest step has scaled each row's sums down

    def step(self, values: Fragments) -> dict[Product, dict[FragmentSlot, ir.Operand]]:
        """Gives each product's first operand, not yet rounded. `rescale` must come before they are multiplied."""
        builder, slots = self._builder, values.slots(self._axis)
        values.compute([self._x], slots)
        weights, self._factors = dict[FragmentSlot, ir.Operand](), []
        for row, maximum in zip(self._rows, self._maxima, strict=True):
            own = [slot for slot in slots if slot.row == row]
            x = [
                builder.widen(values.inside_axis(slot, values.of(self._x, slot), -math.inf), slot.width) for slot in own
            ]
            old = builder.read(maximum)
            largest = builder.fold("maximum", [old, *(builder.fold_elements("maximum", each) for each in x)])
            (new,) = exchange(self._context, ROW_PEERS, [("maximum", largest)])
            builder.emit(ir.Assign(maximum, new))
            # While all elements so far are -inf, subtracting their maximum would make a NaN that stays.
            shift = builder.apply("where", builder.apply("equal", new, -math.inf), 0, new)
            self._factors.append(self._exp(old, shift))
            weights |= {slot: self._exp(each, shift) for slot, each in zip(own, x, strict=True)}
            for fold, totals in self._totals.items():
                terms = (self._times(values, fold.operands[1], slot, weights[slot]) for slot in own)
                total = builder.fold("add", [builder.fold_elements("add", term) for term in terms])
                builder.emit(
                    ir.Assign(totals[row], builder.apply("fma", builder.read(totals[row]), self._factors[-1], total))
                )
        return {p: {slot: self._times(values, p.gain, slot, w) for slot, w in weights.items()} for p in self.products}

    def rescale(self, sums: Sums) -> None:
        builder = self._builder
        for slab, variable in sums.items():
            factors = builder.pack([(self._factors[2 * slab + k // 2 % 2], 0) for k in range(variable.width)])
            builder.emit(ir.Assign(variable, builder.apply("multiply", builder.read(variable), factors)))

    def publish(self, values: Fragments) -> None:
        for row, maximum in zip(self._rows, map(self._builder.read, self._maxima), strict=True):
            for fold, totals in self._totals.items():
                (total,) = exchange(self._context, ROW_PEERS, [("add", self._builder.read(totals[row]))])
                values.publish(fold, values.slot(row, None), [maximum, total, *self._scale])
            for product in self.products:
                for slot in (slot for slot in values.slots(product.columns, [row // 2]) if slot.row == row):
                    values.publish(product.combine, slot, [maximum, None, *self._scale])

    def _exp(self, x: ir.Operand, shift: ir.Operand) -> ir.Operand:
        """The maximum is subtracted before the scale is applied, or a row that is masked with -3e38 would overflow."""
        factor = LOG2_E * math.prod(scale.value for scale in self._scale)
        exponent = self._builder.apply("multiply", self._builder.apply("subtract", x, shift), factor)
        return self._builder.apply("hardware_exp2", exponent)

    def _times(self, values: Fragments, factor: Scalar | None, slot: FragmentSlot, weight: ir.Operand) -> ir.Operand:
        if factor is None or factor.kind == Fixed(float32.to_bits(1)):
            return weight
        values.compute([factor], [slot])
        return values.inside_axis(slot, self._builder.apply("multiply", weight, values.of(factor, slot)), 0)
