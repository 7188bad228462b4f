"""The work on one tile, in order: some streams, and then the epilogue.

A column axis is divided over the grid, held whole, or **streamed**: run in steps, with its operands arriving through
rings in shared memory. What is summed over a whole axis is computed where it is used.

    gelu(x @ w + bias)        a stream over k, which delivers x and w at each step; the epilogue does the rest
    min(x @ c.T, axis=1)      a stream over j, which delivers c; x stays for the tile, and each step has a product
    relu(x @ v) @ w           no stream; x stays for the tile, v and w for the whole kernel
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from egfuse.extract.loops.body import Apply, Combine, Convert, Field, Position, Read, Refusal, Scalar, Write, cone
from egfuse.extract.loops.space import multiple_of, size_of
from egfuse.extract.schedule.tile.axes import Axis, Product, TileNest
from egfuse.extract.schedule.tile.masks import Limit, conditions_of, limits_of
from egfuse.extract.schedule.tile.matrices import ALIGNED, PANEL, Matrix, inner_and_outer, matrix_of
from egfuse.ir.dtypes import float32
from egfuse.ir.index import typical
from egfuse.ir.terms import postorder
from egfuse.support.lazy import cached_on_first, cached_property


@dataclass(frozen=True)
class Staged:
    """A value over two axes that is kept in shared memory, in panels that run along `inner`."""

    scalar: Scalar
    inner: Axis
    outer: Axis
    matrix: Matrix | None = field(compare=False)  # for the copy engine; None: the threads bring it


@dataclass(frozen=True, eq=False)
class Delivery:
    """Matrices that share a stage of a ring, so they arrive together and are released together."""

    staged: tuple[Staged, ...]
    users: frozenset[Scalar] = frozenset()  # released after these products; if none, when the step or the tile ends


@dataclass(frozen=True, eq=False)
class Stream:
    """A main loop along `axis`, with the reductions, products and writes that run in its steps."""

    axis: Axis
    folds: list[Scalar]
    products: list[Product]  # that sum over it
    writes: list[Write]
    scalars: list[Scalar]  # that a step needs, operands first, but without the operands of loop invariants
    deliveries: list[Delivery]  # of each step, in the order of their first use
    limits: list[Limit]
    column_work: list[Scalar]  # on the columns alone, which a warp's lanes divide; its reads are made a step ahead
    column_values: list[Scalar]  # those of them that the rest of a step uses
    samples: dict[object, list[float]] = field(default_factory=dict)  # the cost model's cache of step counts

    @property
    def only_multiplies(self) -> bool:
        return not (self.folds or self.writes or self.scalars)

    @cached_property
    def can_pipeline(self) -> bool:
        """Whether a step has products of its own, from whose sums it computes the operands of the stream's.

        ptxas runs all products one at a time if the registers of an operand in flight have another use.
        """
        inner = {scalar for scalar in self.scalars if scalar.factors and scalar.loops & self.axis.set}
        used = {*(write.value for write in self.writes), *(x for s in (*self.scalars, *self.folds) for x in s.operands)}
        rounded = [product.a for product in self.products if not product.is_online]
        are_fresh = all(
            isinstance(a.kind, Convert) and a.operands[0].dtype is float32 and a not in used for a in rounded
        )
        return bool(inner and self.products) and are_fresh

    def online_with(self, fold: Scalar) -> Product | None:
        """The online product that has the same maximum and exponentials as `fold`."""
        key = fold.combine.monoid, fold.operands[0], fold.operands[2:]
        alike = (p for p in self.products if (p.combine.combine.monoid, p.a, p.combine.operands[2:]) == key)
        return next((product for product in alike if product.is_online), None)


class _StreamGroup(NamedTuple):
    """The work of one stream, while it is being collected."""

    level: int  # the length of the longest chain of streams that ends with it
    axis: Axis | None
    sources: set[Scalar]  # the reads and products that its steps use
    members: list[Scalar | Write]


class TileProgram:
    """Raises `Refusal` if the body cannot be run with these axes streamed, and this one divided over the grid."""

    def __init__(self, nest: TileNest, streamed: frozenset[Axis], grid: Axis | None, has_copy_engine: bool) -> None:
        self.nest, self.grid, self._streamed, self._has_copy_engine = nest, grid, streamed, has_copy_engine
        self._steps = frozenset(loop for axis in streamed for loop in axis.loops)
        self.accumulated = [s for s in nest.scalars if isinstance(s.kind, Combine) and s.kind.over & self._steps]
        if any(combine.loops & self._steps for combine in self.accumulated):
            raise Refusal("a stream would run inside another")
        if any(
            fold.combine.over & nest.axes.rows.set and (fold.loops | fold.combine.over) & self._steps
            for fold in nest.folds
        ):
            raise Refusal("a reduction across the rows would run inside a stream")
        if len({product.b.dtype for product in nest.products.values()}) > 1:
            raise Refusal("the rings hold one dtype")
        if any(product.is_online and product.summed not in streamed for product in nest.products.values()):
            raise Refusal("an online sum needs a stream")
        self.conditions = conditions_of(nest.scalars)
        self.staged = dict(self._stage())
        self.accumulator_of = self._share_accumulators()
        self.streams = self._streams()
        self.writes = [write for write in nest.body.writes if not write.loops & self._steps]
        self.epilogue = postorder((write.value for write in self.writes), self.operands)
        resident = [staged for staged in self.staged.values() if not staged.scalar.loops & self._steps]
        varying = nest.axes.rows.set.union(nest.axes.batch, grid.loops if grid else ())
        self.for_tile = Delivery(tuple(staged for staged in resident if staged.scalar.loops & varying))
        self.for_kernel = Delivery(tuple(staged for staged in resident if not staged.scalar.loops & varying))
        self.boxed = {write: matrix for write in nest.body.writes if (matrix := self._boxed(write))}

    def operands(self, scalar: Scalar) -> Sequence[Scalar]:
        """What must be in registers before `scalar` can be."""
        if scalar in self.accumulator_of or scalar in self.accumulated or scalar in self.conditions:
            return ()
        if (product := self.nest.products.get(scalar)) and self.staged_a(product):
            return ()
        return self.nest.operands(scalar)

    @cached_property
    def shares(self) -> dict[Scalar, float]:
        """The fraction of a tile's elements at which each scalar is computed.

        A `where` on the position in a short loop, as in a concat of two halves, is decided at compile time for each
        column, so each of its sides counts half.
        """
        shares = dict.fromkeys((write.value for write in self.nest.body.writes), 1.0)
        for scalar in reversed(self.nest.scalars):
            operands, share = self.nest.operands(scalar), shares[scalar]
            if isinstance(scalar.kind, Apply) and scalar.kind.op == "where" and operands[0] in self.conditions:
                tested = operands[0].loops
                if len(tested) == 1 and typical(size_of(tested)) <= 4 * PANEL:
                    share /= 2
            for operand in operands:
                shares[operand] = 1 if isinstance(scalar.kind, Combine) else min(1, shares.get(operand, 0) + share)
        return shares

    def staged_a(self, product: Product) -> Staged | None:
        """None if it is computed in registers."""
        return self.staged.get((product.a, frozenset((self.nest.axes.rows, product.summed))))

    def staged_b(self, product: Product) -> Staged:
        return self.staged[product.b, frozenset((product.summed, product.columns))]

    def staged_read(self, read: Scalar) -> Staged | None:
        return self.staged.get((read, frozenset((self.nest.axes.rows, self.nest.axis_of[read]))))

    def epilogue_needs(self, delivery: Delivery) -> bool:
        products = (self.nest.products[s] for s in self.epilogue if s in self.nest.products)
        operands = (x for p in products if p.combine not in self.accumulated for x in self._staged_operands(p))
        return not {*operands, *map(self.staged_read, self.epilogue)}.isdisjoint(delivery.staged)

    def _stage(self) -> Iterable[tuple[tuple[Scalar, frozenset[Axis | None]], Staged]]:
        """The operands of products, and the large reads in streams, whose latency nothing else would hide."""
        nest, rows = self.nest, self.nest.axes.rows
        wanted = [(p.b, p.summed, p.columns, True) for p in nest.products.values()]
        wanted += [(p.a, p.summed, rows, False) for p in nest.products.values() if not p.is_online]
        alike = (scalar for scalar in nest.scalars if scalar.dtype is wanted[0][0].dtype)
        wanted += [(s, axis, rows, False) for s in alike if (axis := nest.axis_of[s]) and axis in self._streamed]
        firsts = {(p.a, p.summed) for p in nest.products.values()}
        for scalar, one, other, is_needed in wanted:
            read = scalar.kind
            if not self._has_copy_engine:
                if is_needed or _comes_from_memory(scalar, rows, (scalar, one) in firsts):
                    yield (scalar, frozenset((one, other))), Staged(scalar, *inner_and_outer(scalar, one, other), None)
            elif isinstance(read, Read) and not read.guards and (m := matrix_of(read.buffer, read.offset, one, other)):
                yield (scalar, frozenset((one, other))), Staged(scalar, m.inner, m.outer, m)
            elif is_needed:
                raise Refusal("the copy engine cannot bring an operand")

    def _boxed(self, write: Write) -> Matrix | None:
        """The write as a matrix, if the copy engine can make it. That moves whole pieces of 16 bytes."""
        nest, rows = self.nest, self.nest.axes.rows
        if (axis := nest.axis_in(write.loops)) is None or write.loops != rows.set.union(nest.axes.batch, axis.loops):
            return None
        if nest.partial_under(write.value) or (self.grid and axis != self.grid):
            return None
        matrix = matrix_of(write.buffer, write.offset, axis, rows)
        return matrix if matrix and matrix.inner == axis and multiple_of(matrix.runs[0]) % ALIGNED == 0 else None

    def _share_accumulators(self) -> dict[Scalar, Scalar]:
        """Maps each streamed product, and each sum of such products, to the product whose accumulator holds it.

        The two products of `a @ b + c @ d` share one accumulator, unless either has another use.
        """
        nest, products, terms = self.nest, self.nest.products, dict[Scalar, list[Scalar]]()
        uses = Counter([*(w.value for w in nest.body.writes), *(x for s in nest.scalars for x in nest.operands(s))])
        for scalar in nest.scalars:
            match scalar.kind, scalar.operands:
                case Field(position), (product,) if product in products and product in self.accumulated:
                    if position == (1 if products[product].is_online else 0):  # an online sum's first is its maximum
                        terms[scalar] = [product]
                case Apply("add"), (a, b) if a in terms and b in terms and a.loops == b.loops:
                    is_plain = not any(products[product].is_online for product in terms[a] + terms[b])
                    if is_plain and uses[a] == uses[b] == 1:
                        terms[scalar] = terms.pop(a) + terms.pop(b)
        owners = {product: product for product in self.accumulated if product in products}
        return owners | {scalar: each[0] for value, each in terms.items() for scalar in (value, *each)}

    def _streams(self) -> list[Stream]:
        """Work over one axis shares a stream if it shares a read or a product, and needs none of the other's totals."""
        nest, depth = self.nest, dict[Scalar, int]()
        for scalar in nest.scalars:
            depth[scalar] = max((depth[x] for x in nest.operands(scalar)), default=0) + (scalar in self.accumulated)
        members: list[tuple[int, Axis | None, Scalar | Write]] = [
            *((depth[c], nest.axis_in(c.combine.over), c) for c in self.accumulated),
            *((depth[w.value] + 1, nest.axis_in(w.loops), w) for w in nest.body.writes if w.loops & self._steps),
        ]
        groups: list[_StreamGroup] = []
        for level, axis, member in members:
            scalars = self._in_step([member])
            sources = {s for s in scalars if isinstance(s.kind, Read | Combine) and s.loops & self._steps}
            sources |= {nest.products[s].b for s in (*scalars, member) if s in nest.products}
            if member in nest.products:
                sources.add(nest.products[member].a)
            joined = [g for g in groups if (g.level, g.axis) == (level, axis) and g.sources & sources]
            together = [*(other for group in joined for other in group.members), member]
            groups = [group for group in groups if group not in joined]
            groups.append(_StreamGroup(level, axis, sources.union(*(group.sources for group in joined)), together))
        return [self._stream(g.axis, g.members) for g in sorted(groups, key=lambda g: g.level) if g.axis]

    def _in_step(self, members: Iterable[Scalar | Write]) -> list[Scalar]:
        roots: list[Scalar] = []
        for member in members:
            if isinstance(member, Write):
                roots.append(member.value)
            elif member not in self.nest.products or not self.staged_a(self.nest.products[member]):
                roots += self.nest.operands(member)
        # The walk stops at loop invariants, which are computed before the stream.
        return postorder(roots, lambda scalar: self.operands(scalar) if scalar.loops & self._steps else ())

    def _stream(self, axis: Axis, members: list[Scalar | Write]) -> Stream:
        nest = self.nest
        writes = [member for member in members if isinstance(member, Write)]
        folds = [member for member in members if isinstance(member, Scalar) and member not in nest.products]
        products = [nest.products[member] for member in members if member in nest.products]
        scalars = self._in_step([*folds, *writes, *(product.combine for product in products)])
        inner = [nest.products[s] for s in scalars if s in nest.products and s.loops & axis.set]
        reads = [staged for s in scalars if s.loops & axis.set and (staged := self.staged_read(s))]
        # Products with one first operand may be one instruction, so their second operands lie side by side.
        users: dict[object, list[Product]] = {}
        for product in (*inner, *products):
            users.setdefault((product.a, product.summed), []).append(product)
        batches = [[staged for p in each for staged in self._staged_operands(p)] for each in users.values()]
        batches.insert(1 if inner else 0, reads)
        deliveries, seen = [], set[Staged]()
        for batch in batches:
            if new := [s for s in dict.fromkeys(batch) if s not in seen and s.scalar.loops & axis.set]:
                using = (p.combine for p in (*inner, *products) if set(self._staged_operands(p)).intersection(new))
                deliveries.append(Delivery(tuple(new), frozenset(using if set(reads).isdisjoint(new) else ())))
                seen.update(new)
        combines = [*folds, *(product.combine for product in products)]
        limits = [] if writes else limits_of(nest, axis, combines)
        # Between two products a step has no other work that would hide the latency of a read.
        is_chain = self._has_copy_engine and inner and products and not writes
        values = self._column_values(axis, scalars, combines) if is_chain else []
        work = [scalar for scalar in cone(values) if scalar.loops & axis.set]
        return Stream(axis, folds, products, writes, scalars, deliveries, limits, work, values)

    def _column_values(self, axis: Axis, scalars: list[Scalar], combines: list[Scalar]) -> list[Scalar]:
        """The last numbers that follow from reads along `axis`, and that are the same for all rows."""
        plain, loaded = set[Scalar](), set[Scalar]()
        for scalar in (s for s in scalars if s.loops & axis.set and not s.loops & self.nest.axes.rows.set):
            is_read = isinstance(scalar.kind, Read) and not scalar.operands
            is_computed = isinstance(scalar.kind, Apply | Convert | Position) and not scalar.picks
            if scalar.dtype.itemsize == 1 or not (is_read or is_computed):
                continue
            if plain.issuperset(x for x in scalar.operands if x.loops & axis.set):
                plain.add(scalar)
                if is_read or not loaded.isdisjoint(scalar.operands):
                    loaded.add(scalar)
        used = [x for scalar in scalars if scalar not in plain for x in self.operands(scalar)]
        used += [x for combine in combines for x in self.nest.operands(combine)]
        return [scalar for scalar in dict.fromkeys(used) if scalar in loaded]

    def _staged_operands(self, product: Product) -> list[Staged]:
        return [staged for staged in (self.staged_a(product), self.staged_b(product)) if staged]


def _comes_from_memory(scalar: Scalar, rows: Axis, is_operand: bool) -> bool:
    """Whether threads should bring a value over the rows to shared memory: a read, or an operand made of reads."""
    if is_operand:
        return not any(isinstance(each.kind, Combine) for each in cone([scalar]))
    return isinstance(scalar.kind, Read) and bool(scalar.loops & rows.set)


@cached_on_first
def program_of(nest: TileNest, streamed: frozenset[Axis], grid: Axis | None, has_copy_engine: bool) -> TileProgram:
    return TileProgram(nest, streamed, grid, has_copy_engine)
