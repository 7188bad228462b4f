"""Computes a body's scalars, and makes its writes, for several slots at once."""

from collections.abc import Callable, Sequence

from egfuse.codegen import ir
from egfuse.codegen.builder import constant
from egfuse.codegen.lower import access
from egfuse.codegen.lower.access import Element, Vector
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.exchange import fold_elements
from egfuse.codegen.lower.indices import Mask, simplify, split_constant
from egfuse.codegen.lower.simt.places import Slot
from egfuse.codegen.math import compute
from egfuse.extract.loops.body import (
    PART,
    Apply,
    Convert,
    Fixed,
    Parameter,
    Position,
    Read,
    Scalar,
    Scattered,
    Test,
    Write,
    cone,
)
from egfuse.extract.loops.nest import Nest
from egfuse.ir.dtypes import bool_, int64
from egfuse.ir.index import Index, Variable, substitute, terms_of, variables

Fetch = Callable[[Scalar, Sequence[Slot]], list[ir.Operand] | None]  # a read from a tile that is held, if it is
Store = Callable[[Context, ir.Memory, Sequence[Vector], Sequence[ir.Operand]], bool]  # a better way, if it applies


class Values:
    """Of one tile. What is the same throughout it is kept in the tile's slot, and computed once."""

    def __init__(self, context: Context, nest: Nest, tile: Slot, fetch: Fetch = lambda *_: None) -> None:
        self.tile = tile
        self._context, self._builder, self._fetch = context, context.builder, fetch
        self._reduction, self._parallel = frozenset(nest.reduction), frozenset(nest.parallel)

    def of(self, scalar: Scalar, slot: Slot) -> ir.Operand:
        return (slot if scalar.loops & self._reduction else self.tile).values[scalar]

    def compute(self, roots: Sequence[Scalar], slots: Sequence[Slot] = ()) -> None:
        """All plain reads come first, so that they are in flight together. With no slots: what is in the tile's."""
        needed = cone(roots, lambda s: s in self.tile.values or (bool(slots) and all(s in k.values for k in slots)))
        needed.sort(key=lambda scalar: not isinstance(scalar.kind, Read) or bool(scalar.operands))
        for scalar in needed:
            pending = [s for s in (slots if scalar.loops & self._reduction else [self.tile]) if scalar not in s.values]
            if pending:
                for slot, value in zip(pending, self._compute(scalar, pending), strict=True):
                    slot.values[scalar] = value

    def write(
        self, write: Write, slots: Sequence[Slot], only: Mask = (), part: Index = 0, store: Store | None = None
    ) -> None:
        """`slots` have the value already. Of the points that differ only in loops that it lacks, the first stores."""
        vectors, kind = [], write.value.kind
        for slot in slots:
            spare = [-index for loop, index in slot.index.items() if loop not in write.loops]
            mask = (*slot.in_parallel, *slot.in_reduction, *spare, *only)
            if isinstance(kind, Scattered):
                vector = self._picked_elements(write.value, slot, write.offset, (kind.guard,), mask)
                vectors.append([vector[k % len(vector)] for k in range(slot.width)])
            else:
                vectors.append(list(self.elements(slot, substitute(write.offset, slot.index | {PART: part}), mask)))
        memory, values = self._context.memories[write.buffer], [self.of(write.value, slot) for slot in slots]
        if isinstance(kind, Scattered):
            access.put(self._context, memory, vectors, values, write.buffer.alignment, kind.add)
            return
        if write.buffer.role != "faults":
            if not (store and store(self._context, memory, vectors, values)):
                access.store(self._context, memory, vectors, values, write.buffer.alignment)
            return
        for vector, given in zip(vectors, values, strict=True):
            value = given if len(vector) > 1 else fold_elements(self._builder, "bitwise_or", given)
            for k, element in enumerate(vector):
                if element is not None:
                    failed, inside = self._builder.element(value, k), self._context.indices.mask(element.mask)
                    failed = failed if inside is None else self._builder.apply("bitwise_and", failed, inside)
                    self._builder.emit(ir.Report(access.address_of(self._context, memory, element), failed))

    def elements(self, slot: Slot, offset: Index, conditions: Sequence[Index]) -> Vector:
        """The memory at `offset` for each element of the slot; just one, if all have the same."""
        along = slot.element
        mask = tuple(simple for condition in conditions if (simple := simplify(condition, along)) != 0)
        mask_moves = any(along in variables(condition) for condition in mask)
        stride = terms_of(offset).get((along,), 0)
        start = offset - along.expr * stride
        base, first = split_constant(start)
        is_linear = along not in variables(start)
        is_uniform = is_linear and stride == 0 and not mask_moves
        vector: list[Element | None] = []
        for k in range(1 if is_uniform else slot.width):
            here = mask
            if mask_moves:
                here = tuple(simple for c in mask if (simple := simplify(substitute(c, {along: k}), along)) != 0)
            place = (base, first + stride * k) if is_linear else split_constant(substitute(offset, {along: k}))
            vector.append(None if -1 in here else Element(*place, here))
        return vector

    def read_elements(self, scalar: Scalar, slot: Slot) -> Vector:
        read = scalar.read
        inside = (*slot.in_parallel * bool(scalar.loops & self._parallel), *slot.in_reduction)
        if self._context.memories[read.buffer].in_place:  # only the thread that will write an element may read it
            inside = (*slot.in_parallel, *slot.in_reduction, *slot.leader)
        return self._picked_elements(scalar, slot, read.offset, read.guards, inside)

    def _picked_elements(self, scalar: Scalar, slot: Slot, offset: Index, guards: Mask, inside: Mask) -> Vector:
        def elements(index: dict[Variable, Index]) -> Vector:
            return self.elements(slot, substitute(offset, index), (*inside, *(substitute(g, index) for g in guards)))

        indices = self._with_picks(scalar, slot)
        vectors = [elements(index) for index in indices]
        return vectors[0] if len(vectors) == 1 else [vector[k % len(vector)] for k, vector in enumerate(vectors)]

    def mask(self, slot: Slot, conditions: Mask) -> ir.Operand | None:
        """Where the conditions hold, for each element."""
        vector = self.elements(slot, 0, conditions)
        tests = [self._context.indices.mask(element.mask if element else (-1,)) for element in vector]
        if all(test is None for test in tests):
            return None
        return self._builder.pack([(test or constant(True, bool_), 0) for test in tests])

    def _with_picks(self, scalar: Scalar, slot: Slot) -> list[dict[Variable, Index]]:
        """The slot's index with the scalar's picks: one for each element if they differ."""
        if not scalar.picks:
            return [slot.index]
        picked = [self.of(operand, slot) for operand in scalar.operands[-len(scalar.picks) :]]
        return [
            slot.index
            | {
                pick: self._context.indices.variable(self._builder.element(value, k), pick.extent)
                for pick, value in zip(scalar.picks, picked, strict=True)
            }
            for k in range(max(value.width for value in picked))
        ]

    def _compute(self, scalar: Scalar, slots: Sequence[Slot]) -> list[ir.Operand]:
        context, builder = self._context, self._builder
        match scalar.kind:
            case Fixed(bits):
                return [ir.Constant(bits, scalar.dtype)]
            case Parameter(buffer):
                return [context.scalars[buffer]]
            case Read(buffer):
                return self._fetch(scalar, slots) or access.load(
                    context, context.memories[buffer], [self.read_elements(scalar, s) for s in slots], buffer.alignment
                )
            case Position(value):
                return [
                    self._per_element(scalar, value, slot, lambda i: context.indices.value(i, int64)) for slot in slots
                ]
            case Test(condition):
                return [self._per_element(scalar, condition, slot, context.indices.test) for slot in slots]
            case Scattered():
                return [self.of(scalar.operands[0], slot) for slot in slots]
            case Convert():
                return [builder.convert(self.of(scalar.operands[0], slot), scalar.dtype) for slot in slots]
            case Apply(op, accuracy):
                operands = [[self.of(operand, slot) for operand in scalar.operands] for slot in slots]
                return [compute(builder, op, each, accuracy, context.machine.is_gpu) for each in operands]
        raise AssertionError(f"{scalar.kind} was needed before its combine had ended")

    def _per_element(self, scalar: Scalar, index: Index, slot: Slot, emit: Callable[[Index], ir.Operand]) -> ir.Operand:
        placed = [substitute(index, each) for each in self._with_picks(scalar, slot)]
        if isinstance(scalar.kind, Test):
            placed = [simplify(condition, slot.element) for condition in placed]
        if len(placed) == 1 and slot.element not in variables(placed[0]):
            return emit(placed[0])
        stride = terms_of(placed[0]).get((slot.element,), 0)
        is_linear = len(placed) == 1 and slot.element not in variables(start := placed[0] - slot.element.expr * stride)
        if is_linear and isinstance(scalar.kind, Position) and not self._context.machine.is_gpu:
            steps = self._builder.apply("multiply", self._builder.iota(slot.width, int64), stride)
            return self._builder.apply("add", emit(start), steps)
        scalars = [emit(substitute(placed[k % len(placed)], {slot.element: k})) for k in range(slot.width)]
        return self._builder.pack([(value, 0) for value in scalars])
