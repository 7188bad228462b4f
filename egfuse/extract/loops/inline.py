"""Turns the terms of one kernel into its `Body`, by inlining all that is not stored."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from egfuse.extract.buffers import Buffer
from egfuse.extract.loops.body import (
    PART,
    Apply,
    Body,
    Combine,
    Convert,
    Field,
    Fixed,
    Kind,
    Parameter,
    Pick,
    Position,
    Prefix,
    Ranked,
    Read,
    Refusal,
    Scalar,
    Scattered,
    Shifted,
    Sorting,
    Test,
    Write,
)
from egfuse.extract.loops.distances import exact_in_float32
from egfuse.extract.loops.sites import Site, Sources, find_sites, is_partial, seeds_of
from egfuse.extract.loops.space import LoopSpace, position_in, size_of
from egfuse.extract.loops.switches import switch_for
from egfuse.extract.terms.precision import Accuracy, Precision
from egfuse.ir import terms
from egfuse.ir.builders import replaced
from egfuse.ir.dtypes import DType, Number, bool_, float32, int64
from egfuse.ir.index import (
    Index,
    Loop,
    Symbol,
    Variable,
    atom_of,
    flatten,
    is_nonnegative,
    is_within,
    substitute,
    typical,
    variables,
)
from egfuse.ir.monoids import MONOIDS
from egfuse.ir.ops import OPS
from egfuse.ir.scans import SCANS
from egfuse.ir.terms import Term, at, postorder, whole_of

Orders = Callable[[Site], Sequence[Index]]  # positions that the loops of a site must still count, once merged
NO_COMMON_LOOPS = "their index spaces have no loops in common that cover both"


@dataclass(frozen=True)
class Store:
    """Stores a term, in one buffer for each of its values; or reports it as the check at `offset`."""

    term: Term
    buffers: tuple[Buffer, ...]
    offset: int = 0


def inline(stores: Sequence[Store], sources: Sources, precision: Precision, orders: Orders = lambda _: ()) -> Body:
    """Raises `Refusal` if the stores cannot share one nest of loops, or one tree of loops around products."""
    space = LoopSpace()
    roots, computed = find_sites([store.term for store in stores], sources, space)
    sites = postorder(roots, lambda site: site.needs)
    scans = [site for site in sites if site.folded and isinstance(site.term.head, terms.Scan)]
    for site in scans:
        space.turn(site.folded[0])
    products = [term for term in computed if isinstance(term.head, terms.Contract) or _is_online(term)]
    sorts = [site for site in sites if site.folded and isinstance(site.term.head, terms.ShortSort)]
    if sorts and scans:
        raise Refusal("a scan and a sort have no schedule in common")
    # To match the loops of a chain of products by their extents would tie a summed loop to a parallel one.
    aligned = None if sorts or _is_chain(products, set(computed)) else space.align()
    if aligned is None and not (products or sorts):
        raise Refusal(NO_COMMON_LOOPS)
    loops = space.loops_in(index for scope in space.scopes for index in scope) if aligned is None else aligned

    places = [
        (store, root, k, b) for store, root in zip(stores, roots, strict=True) for k, b in enumerate(store.buffers)
    ]
    offsets = [_offset_in(buffer, root, store) for store, root, _, buffer in places]
    indices = [*offsets, *(index for site in sites if not site.same_as for index in _indices_of(site, sources))]
    indices += (ordered := [index for site in sites if not site.same_as for index in orders(site)])
    indices += (index for site in sorts for index in (site.index[-1], *site.folded))
    sets = [*(root.index for root in roots), *(s.folded for s in sites if s.folded), *(s.index[:-1] for s in sorts)]
    loops = space.merge(loops, indices, sets)

    scalars = _Scalars(
        space, sources, precision, {site.pick: site for site in sites if site.pick}, not (products or sorts)
    )
    for site in sites:
        scalars.build(site)
    writes = []
    for (_, root, position, buffer), offset in zip(places, offsets, strict=True):
        value, offset = scalars.values[root][position], scalars.resolve(offset)
        assert root.folded or not is_partial(root.term), "the rfactor rules leave empty reductions alone"
        writes.append(Write(buffer, offset, value, frozenset(space.loops_in(root.index))))
    reduction = None if aligned is None or any(site.shift for site in sites) else _reduction(loops, scalars.combines)
    if scalars.prefixes:
        reduction = _scanned(scalars.prefixes, scalars.combines, reduction is not None)
    body = Body(
        tuple(loops),
        tuple(writes),
        reduction or frozenset(),
        tuple(computed),
        tuple(map(space.resolve, ordered)),
        is_flat=reduction is not None,
    )
    if sorts and body.products:
        raise Refusal("a product and a sort have no schedule in common")
    if not (body.is_flat or body.products or sorts or any(scalar.narrow_factors for scalar in body.scalars)):
        raise Refusal(NO_COMMON_LOOPS if aligned is None else "they reduce over different loops")
    return body


def _is_online(term: Term) -> bool:
    """Whether it may be a product: an online sum whose factors are no constant."""
    is_online = isinstance(term.head, terms.Reduce) and MONOIDS[term.head.monoid].is_online
    return is_online and not isinstance(term.operands[1].head, terms.Full)


def _is_chain(products: Sequence[Term], computed: set[Term]) -> bool:
    """Whether one of the products is computed from another."""
    below = terms.walk((x for product in products for x in product.operands), lambda term: term not in computed)
    return len(products) > 1 and not set(products).isdisjoint(below)


def _offset_in(buffer: Buffer, root: Site, store: Store) -> Index:
    if buffer.role == "faults":
        return store.offset
    if isinstance(store.term.head, terms.Scatter) and root.pick:
        return flatten(store.term.head.map((*root.index, root.pick.expr)), buffer.strides)
    return flatten((PART.expr, *root.index) if is_partial(store.term) else root.index, buffer.strides)


def _indices_of(site: Site, sources: Sources) -> list[Index]:
    """The expressions that a site's scalar will hold."""
    if buffers := sources(site.term) or sources(whole_of(site.term)):
        return [*(flatten(site.index, buffer.strides) for buffer in buffers), *site.guards]
    match site.term.head:
        case terms.Iota(value=value) | terms.Select(condition=value):
            return [at(value, site.index)]
        case terms.Scan():
            return [*site.folded, *(index for seed in seeds_of(site) for index in _indices_of(seed, sources))]
    return []


def _scanned(prefixes: Sequence[Prefix], combines: Sequence[Combine], is_flat: bool) -> frozenset[Loop]:
    """The reduction loops of a body with scans."""
    order, block = prefixes[0].order, prefixes[0].block
    if not is_flat or any((prefix.order, prefix.block) != (order, block) for prefix in prefixes):
        raise Refusal("they scan or reduce along different loops")
    if any(block or combine.over != frozenset(order) for combine in combines):
        raise Refusal("a reduction beside a scan must fold just the loops that one team scans")
    return frozenset(order)


def _reduction(loops: Sequence[Loop], combines: Sequence[Combine]) -> frozenset[Loop] | None:
    """The reduction loops of one nest that holds all the combines, if there is one."""
    whole = [combine.over for combine in combines if not combine.partial]
    reduction = max(whole or [c.over for c in combines], key=lambda over: typical(size_of(over)), default=frozenset())
    for combine in combines:
        is_carried = whole and combine.partial and combine.over == frozenset(loops) - reduction
        if combine.over != reduction and not is_carried:
            return None
    return reduction


class _Scalars:
    """Builds the scalar of each site, and each equal scalar once."""

    def __init__(
        self, space: LoopSpace, sources: Sources, precision: Precision, picks: dict[Pick, Site], may_branch: bool
    ) -> None:
        self._may_branch = may_branch  # tensor cores and sorting networks take their operands whole
        self.values: dict[Site, tuple[Scalar, ...]] = {}
        self.combines: list[Combine] = []
        self.prefixes: list[Prefix] = []
        self._space, self._sources, self._precision = space, sources, precision
        self._known: dict[object, Scalar] = {}
        self._picked_from = picks
        self._picks: dict[Scalar, Pick] = {}
        self._picked: dict[Pick, Scalar] = {}

    def build(self, site: Site) -> None:
        self.values[site] = self.values[site.same_as] if site.same_as else self._build(site)
        if site.shift:
            if not isinstance(loop := atom_of(self.resolve(site.shift[0])), Loop):
                raise Refusal("a product would be read across the loops that compute it", site.term)
            self.values[site] = (self._make(Shifted(loop, site.shift[1]), site.term.dtype, *self.values[site]),)

    def _build(self, site: Site) -> tuple[Scalar, ...]:
        term = site.term
        if buffers := self._sources(term):
            return tuple(self._read(site, buffer) for buffer in buffers)
        operands = [self.values[operand][0] for operand in site.operands if operand is not None]
        match term.head:
            case terms.Full(bits=bits):
                return (self._make(Fixed(bits), term.dtype),)
            case terms.Iota(value=value):
                return (self._position(at(value, site.index)),)
            case terms.Pointwise(op):
                return (self._pointwise(op, site, operands),)
            case terms.Cast(dtype):
                return (self._convert(operands[0], dtype),)
            case terms.Select(condition) if len(operands) == 2:
                return (self._select(self.resolve(at(condition, site.index)), *operands),)
            case terms.Scatter(extent=extent, op=combine) if site.pick:
                guard = self.resolve(extent - 1 - site.pick.expr)
                return (self._make(Scattered(guard, combine), term.dtype, operands[0], indices=[guard]),)
            case terms.View() | terms.Gather() | terms.Select() | terms.Copy():
                return (operands[0] if operands else self._fixed(0, term.dtype),)
            case terms.Reduce():
                return self._reduce(term.head, site, operands)
            case terms.Scan():
                return self._scan(term.head, site, operands)
            case terms.Contract(parts=parts):
                factors = [self._convert(operand, term.dtype) for operand in operands]
                products = [self._apply("exact", "multiply", *factors)] if factors else []
                return self._reduce(terms.Reduce("sum", (), parts), site, products)
            case terms.ShortSort():
                return self._sort(term.head, site, operands)
            case terms.Component(position):
                return (self.values[site.needs[0]][position],)
        raise AssertionError(f"{term} has no source")

    def _make(self, kind: Kind, dtype: DType, *operands: Scalar, indices: Iterable[Index] = ()) -> Scalar:
        if (scalar := self._known.get(key := (kind, dtype, operands, *indices))) is None:
            free = sorted({variable for index in indices for variable in variables(index)})
            picks = tuple(variable for variable in free if isinstance(variable, Pick))
            operands = (*operands, *(self._picked[pick] for pick in picks))
            loops = frozenset(v for v in free if isinstance(v, Loop) and v != PART).union(*(o.loops for o in operands))
            level = max((operand.level for operand in operands), default=0)
            if isinstance(kind, Combine | Sorting):
                loops, level = loops - kind.over, level + 1
            elif isinstance(kind, Prefix):
                loops = loops.union(kind.order)
            scalar = self._known[key] = Scalar(kind, dtype, operands, picks, loops, level)
        return scalar

    def _fixed(self, value: Number, dtype: DType) -> Scalar:
        return self._make(Fixed(dtype.to_bits(value)), dtype)

    def _convert(self, scalar: Scalar, dtype: DType) -> Scalar:
        if isinstance(scalar.kind, Fixed) and scalar.dtype.is_narrow and dtype is scalar.dtype.computed:
            return self._fixed(scalar.dtype.from_bits(scalar.kind.bits), dtype)
        if dtype is float32 and (parts := exact_in_float32(scalar)):
            floats: dict[Scalar, Scalar] = {}
            for part in parts:
                if isinstance(part.kind, Apply):
                    floats[part] = self._apply("exact", part.kind.op, *(floats[x] for x in part.operands))
                else:
                    floats[part] = self._make(Convert(), dtype, part)
            return floats[scalar]
        return scalar if scalar.dtype is dtype else self._make(Convert(), dtype, scalar)

    def _apply(self, accuracy: Accuracy, op: str, /, *operands: Scalar | Number) -> Scalar:
        dtype = next(operand.dtype for operand in operands[op == "where" :] if isinstance(operand, Scalar))
        typed = [operand if isinstance(operand, Scalar) else self._fixed(operand, dtype) for operand in operands]
        return self._make(Apply(op, accuracy), bool_ if OPS[op].predicate else dtype, *typed)

    def _select(self, condition: Index, *sides: Scalar) -> Scalar:
        select = self._apply("exact", "where", self._make(Test(condition), bool_, indices=[condition]), *sides)
        if not (self._may_branch and (found := switch_for(select))):
            return select
        kind, pieces = found
        return self._make(kind, select.dtype, *pieces, indices=[kind.key])

    def _position(self, index: Index) -> Scalar:
        value = self.resolve(index)
        if isinstance(value, int):
            return self._fixed(value, int64)
        return self._make(Position(value), int64, indices=[value])

    def resolve(self, index: Index) -> Index:
        """`index` over the final loops, with one variable for each distinct picked value."""
        index = self._space.resolve(index)
        picks = sorted(variable for variable in variables(index) if isinstance(variable, Pick))
        values: dict[Variable, Index] = {pick: self._canonical(pick) for pick in picks}
        return substitute(index, values)

    def _canonical(self, pick: Pick) -> Index:
        site, apply = self._picked_from[pick], partial(self._apply, "exact")
        head = site.term.head
        assert isinstance(head, terms.Gather | terms.Scatter)
        given = self._convert(self.values[site.needs[0]][0], int64)
        match given.kind:
            case Position(known) | Fixed(known) if not given.picks and is_within(known, head.extent):
                return known  # no data: a slice, whose elements can be accessed as vectors
        last = self._position(pick.extent - 1)
        wrapped = apply("where", apply("less", given, 0), apply("add", given, self._position(head.extent)), given)
        if isinstance(head, terms.Gather):
            clamped = apply("minimum", apply("maximum", wrapped, 0), last)
        else:
            clamped = apply("where", apply("less", wrapped, 0), last, apply("minimum", wrapped, last))
        self._picked[first := self._picks.setdefault(clamped, pick)] = clamped
        return first.expr

    def _read(self, site: Site, buffer: Buffer) -> Scalar:
        if buffer.role == "scalar":
            return self._make(Parameter(buffer), buffer.dtype)
        if 0 in buffer.shape:
            return self._fixed(0, buffer.dtype)
        offset = flatten(site.index, buffer.strides)
        assert offset in self._space.kept, "a merge of loops may change it"
        offset, guards = self.resolve(offset), tuple(map(self.resolve, site.guards))
        if guards and all(is_within(self._space.resolve(i), n) for i, n in zip(site.index, buffer.shape, strict=True)):
            guards = tuple(guard for guard in guards if variables(guard) <= variables(offset))
        return self._make(Read(buffer, offset, guards), buffer.dtype, indices=[offset, *guards])

    def _pointwise(self, op: str, site: Site, operands: list[Scalar]) -> Scalar:
        term, apply = site.term, partial(self._apply, self._precision.accuracy(site.term))
        if op == "where":
            return apply(op, *operands)
        loose = [self._precision.may_skip_rounding(term, o) and not self._sources(o) for o in term.operands]
        if adds_two_products := self._precision.adds_two_products(term):
            loose = [all(loose)] * 2
        operands = [
            scalar.operands[0]
            if unrounded and isinstance(scalar.kind, Convert)
            else self._convert(scalar, scalar.dtype.computed)
            for scalar, unrounded in zip(operands, loose, strict=True)
        ]
        for side in (0, 1) if op in ("add", "subtract") and term.dtype.is_float and not adds_two_products else ():
            kind = operands[side].kind
            if loose[side] and isinstance(kind, Apply) and kind.op == "multiply":
                (a, b), c = operands[side].operands, operands[1 - side]
                if op == "subtract":
                    a, c = (a, apply("negative", c)) if side == 0 else (apply("negative", a), c)
                return self._convert(apply("fma", a, b, c), term.dtype)
        return self._convert(apply(op, *operands), term.dtype)

    def _scan(self, head: terms.Scan, site: Site, state: list[Scalar]) -> tuple[Scalar, ...]:
        """The site must step through the scan's elements in order, from the first one or from before it."""
        term, along, monoid = site.term, self.resolve(site.folded[0]), SCANS[head.monoid]
        if along == 0 and not head.block:
            return tuple(state)
        order = tuple(self._space.loops_in(site.folded))
        start, across = along - position_in(order), self._space.loops_in(replaced(site.index, head.axis))
        is_in_order = all(isinstance(v, Symbol) for v in variables(start)) and is_nonnegative(-start)
        if not (order and is_in_order and set(order).isdisjoint(across)) or (head.block and start != 0):
            raise Refusal("a scan would not be read in the order of its elements", term)
        if head.block and len(order) > 1:
            inlined = (x for x in term.operands if x.operands and not self._sources(whole_of(x)))
            raise Refusal("a scan in blocks needs one loop along its axis", next(inlined, None))
        if start != 0:
            is_inside = self._make(Test(along), bool_, indices=[along])
            pairs = zip(state, monoid.identity(term.type.dtypes), strict=True)
            state = [self._apply("exact", "where", is_inside, value, idle) for value, idle in pairs]
        for seed in seeds_of(site):
            if not (buffers := self._sources(whole_of(seed.term))):
                raise Refusal("the blocks of a scan can start only when all their seeds are stored", seed.term)
            position = seed.term.head.position if isinstance(seed.term.head, terms.Component) else 0
            state.append(self._read(seed, buffers[position]))
        accuracy: Accuracy = "exact" if self._precision.accuracy(term) == "exact" else "single"
        self.prefixes.append(Prefix(head.monoid, order, head.block, accuracy))
        prefix = self._make(self.prefixes[-1], term.dtype, *state)
        return tuple(self._make(Field(position), dtype, prefix) for position, dtype in enumerate(term.type.dtypes))

    def _sort(self, head: terms.ShortSort, site: Site, row: list[Scalar]) -> tuple[Scalar, ...]:
        *rows, rank = map(self.resolve, site.index)
        over, place = frozenset(self._space.loops_in(site.folded)), self.resolve(site.folded[0])
        kind = Sorting(over, place, head.count, head.descending, head.bitonic)
        # A row is sorted for every point of its index, even where it does not vary along it.
        sorting = self._make(kind, row[0].dtype, *row, indices=rows)
        if sorting.picks:
            raise Refusal("the rows of a sort would be picked by data", site.term)
        return tuple(self._make(Ranked(rank, k), x.dtype, sorting, indices=[rank]) for k, x in enumerate(row))

    def _reduce(self, head: terms.Reduce, site: Site, state: list[Scalar]) -> tuple[Scalar, ...]:
        monoid, dtypes, accuracy = MONOIDS[head.monoid], site.term.type.dtypes, self._precision.accuracy(site.term)
        if not state:
            return tuple(self._fixed(value, d) for value, d in zip(monoid.identity(dtypes), dtypes, strict=True))
        if not (over := frozenset(self._space.loops_in(site.folded))):
            return tuple(monoid.merge(partial(self._apply, accuracy), [state], lambda _, values: values[0]))
        self.combines.append(Combine(head.monoid, over, head.parts is not None, accuracy))
        # Partial results are stored for every point of their index, even where they do not vary along it.
        index = tuple(map(self.resolve, site.index)) if head.parts is not None else ()
        combine = self._make(self.combines[-1], dtypes[0], *state, indices=index)
        fields = tuple(self._make(Field(position), dtype, combine) for position, dtype in enumerate(dtypes))
        return fields if head.parts is not None else tuple(monoid.refine(partial(self._apply, accuracy), fields))
