"""Shape specialisation: the class of sizes and layouts that one compiled form of a fusion serves.

A specialization depends on the layouts of that call alone, never on earlier calls, so the same input always gives the
same bits. It holds each symbolic extent to a class of sizes, within which one plan is good.

>>> (fusion := Fusion()).output(-fusion.input(("rows", 768), "float32"))
>>> bind(fusion, declared_layouts(fusion, rows=1000))[0].classes
(('rows', SizeClass(multiple=1, low=257, high=4096)),)
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from egfuse.graph.fusion import Fusion
from egfuse.graph.schedules import pin
from egfuse.graph.sizes import measure
from egfuse.ir.extents import as_int, names_in, require_reach, require_shape, value_of, values_of
from egfuse.ir.graph import Argument, Check, Graph, Output, Update
from egfuse.ir.index import Expr, Index, Symbol, Variable, row_major, substitute, variables
from egfuse.ir.sorts import without_sorts
from egfuse.ir.terms import Component, Contract, Reduce, Scan, Search, Shape, Sort, Term, map_indices, walk
from egfuse.support.errors import Error, within

# The ratio between the ends of a class. A plan depends most on the axis that vectors and lanes run along.
_FASTEST, _REDUCED, _OTHER = 2, 4, 16
# A tensor this many times smaller than the largest, such as a norm's mean, is not worth specializations of its own.
_NEGLIGIBLE = 16


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    alignment: int  # bytes, at most 16


@dataclass(frozen=True)
class SizeClass:
    """The sizes `multiple * k`, for `k` in `[low, high]`."""

    multiple: int
    low: int
    high: int

    @property
    def middle(self) -> int:
        """The `k` that plans are costed at."""
        return math.isqrt(self.low * self.high)

    def half_with(self, size: int) -> "SizeClass":
        is_lower = size // self.multiple <= self.middle
        return replace(self, high=self.middle) if is_lower else replace(self, low=self.middle + 1)

    def extent(self, name: str) -> Index:
        if self.low == self.high:
            return self.multiple * self.low
        return self.multiple * Symbol(name, self.low, self.high, self.middle).expr


@dataclass(frozen=True)
class Specialization:
    classes: tuple[tuple[str, SizeClass], ...]  # of each symbol, those that stand for strides included
    strides: tuple[tuple[Index, ...], ...]  # of each argument, over those symbols
    alignments: tuple[int, ...]


def declared_layouts(fusion: Fusion, /, **sizes: int) -> list[Layout]:
    """The layouts that the inputs were declared with, at these sizes of the symbols."""
    names = names_in(*(index for argument in fusion.arguments for index in (*argument.term.shape, *argument.strides)))
    if sorted(sizes) != names:
        raise Error(f"sizes are needed for the extents {names}, and were given for {sorted(sizes)}")
    for name, size in sizes.items():
        if as_int(size, f"the size of {name}") < 0:
            raise Error(f"the size of {name} cannot be {size}")
    return [_declared_layout(fusion.arguments[position], sizes) for position in fusion.given]


def _declared_layout(argument: Argument, sizes: Mapping[str, int]) -> Layout:
    with within(f"argument {argument.name!r}"):
        layout = Layout(values_of(argument.term.shape, sizes), values_of(argument.strides, sizes), argument.alignment)
        require_reach(layout.shape, layout.strides, argument.term.dtype.itemsize)
    return layout


def bind(fusion: Fusion, layouts: Sequence[Layout]) -> tuple[Specialization, dict[str, int]]:
    """The specialization for arguments of these layouts, and the value of each symbol of its specialised graph."""
    sizes = measure(fusion, [layout.shape for layout in layouts])
    if fusion.calls:  # their results are laid out as they were declared
        given = dict(zip(fusion.given, layouts, strict=True))
        layouts = [given.get(n) or _declared_layout(argument, sizes) for n, argument in enumerate(fusion.arguments)]
    classes = _classify(fusion, layouts, sizes)
    strides, alignments = [], []
    for position, (argument, layout) in enumerate(zip(fusion.arguments, layouts, strict=True)):
        itemsize, empty = argument.term.dtype.itemsize, 0 in layout.shape
        if layout.alignment < itemsize and not empty:
            raise Error(f"argument {argument.name!r} is not aligned to its {itemsize}-byte elements")
        alignments.append(16 if layout.alignment >= 16 or empty else itemsize)
        expressed, free = _express_strides(position, argument, layout, classes)
        strides.append(expressed)
        for name, size in free.items():
            vector = 16 // itemsize
            sizes[name], classes[name] = size, _size_class(size, _OTHER, 1 if size % vector else vector)
    values = {name: sizes[name] // c.multiple for name, c in classes.items() if c.low < c.high}
    return Specialization(tuple(classes.items()), tuple(strides), tuple(alignments)), values


def _size_class(size: int, ratio: int, multiple: int) -> SizeClass:
    """Classes end at the powers of `ratio`."""
    if size <= 1:
        return SizeClass(1, size, size)
    high = 1
    while high < size:
        high *= ratio
    return SizeClass(multiple, high // ratio // multiple + 1, high // multiple)


@lru_cache(maxsize=256)
def _symbolic_shapes(roots: tuple[Term, ...]) -> tuple[tuple[Shape, ...], frozenset[str]]:
    """Every symbolic shape under `roots`, and the names of the symbols in the extents that are reduced."""
    terms = walk(roots)
    shapes = {term.shape: None for term in terms if any(isinstance(extent, Expr) for extent in term.shape)}
    reduced = (t.operands[0].shape[axis] for t in terms if isinstance(t.head, Reduce) for axis in t.head.axes)
    products = ((t.head, t.operands) for t in terms if isinstance(t.head, Contract))
    summed = (extent for head, (a, b) in products for extent in head.extents(a.shape, b.shape)[head.rank :])
    scanned = (t.shape[t.head.axis] for t in terms if isinstance(t.head, Scan))
    ordered = (e for t in terms if isinstance(t.head, Sort | Search) for e in (t.operands[0].shape[-1], *t.shape[-1:]))
    return tuple(shapes), frozenset(names_in(*reduced, *summed, *scanned, *ordered))


def _classify(fusion: Fusion, layouts: Sequence[Layout], sizes: Mapping[str, int]) -> dict[str, SizeClass]:
    if not sizes:
        return {}
    shapes, reduced = _symbolic_shapes((*(argument.term for argument in fusion.arguments), *fusion.roots))
    extents = {extent: value_of(extent, sizes) for extent in {e: None for shape in shapes for e in shape}}
    for shape in shapes:
        require_shape([extents[extent] for extent in shape])
    if any(size == 0 and isinstance(extent, Expr) for extent, size in extents.items()):
        return {name: SizeClass(1, size, size) for name, size in sizes.items()}
    fastest = _fastest(fusion, layouts, sizes)
    classes = {
        name: _size_class(size, _FASTEST, next(m for m in (16, 8, 1) if size % m == 0))
        if name in fastest
        else _size_class(size, _REDUCED if name in reduced else _OTHER, 1)
        for name, size in sizes.items()
    }
    # No plan can be costed where an extent is negative, as `n - 9` is in the middle of the class from 2 to 16.
    while True:
        middles = {name: each.multiple * each.middle for name, each in classes.items()}
        if not (names := names_in(*(extent for extent in extents if value_of(extent, middles) < 0))):
            return classes
        classes |= {name: classes[name].half_with(sizes[name]) for name in names}


def _fastest(fusion: Fusion, layouts: Sequence[Layout], sizes: Mapping[str, int]) -> list[str]:
    """The symbols in the fastest-varying axis of each argument and output that is large enough to matter."""
    tensors = [(a.term.shape, layout.strides) for a, layout in zip(fusion.arguments, layouts, strict=True)]
    tensors += [(r.term.shape, values_of(r.strides or row_major(r.term.shape), sizes)) for r in fusion.results]
    found: list[tuple[int, Index]] = []
    for shape, strides in tensors:
        axes = [
            (abs(s), size, e)
            for s, size, e in zip(strides, values_of(shape, sizes), shape, strict=True)
            if s and size > 1
        ]
        if axes:
            found.append((math.prod(size for _, size, _ in axes), min(axes, key=lambda axis: axis[0])[2]))
    largest = max((count for count, _ in found), default=0)
    return names_in(*(extent for count, extent in found if count * _NEGLIGIBLE > largest))


def _express_strides(
    position: int, argument: Argument, layout: Layout, classes: Mapping[str, SizeClass]
) -> tuple[tuple[Index, ...], dict[str, int]]:
    """The strides over symbols, and the size of each new symbol that they need."""
    shape = argument.term.shape
    actual = [
        s if size > 1 and 0 not in layout.shape else 0 for s, size in zip(layout.strides, layout.shape, strict=True)
    ]
    strides: list[Index] = list(actual)
    free: dict[str, int] = {}
    if any(classes[name].low < classes[name].high for name in names_in(*shape)):
        dense: dict[int, Index] = {0: 0, 1: 1}  # the strides that are explained so far
        for axis in sorted(range(len(shape)), key=lambda axis: abs(actual[axis])):
            step = abs(actual[axis])
            if step not in dense:
                name = f"_stride{position}_{axis}"
                free[name], dense[step] = step, Symbol(name).expr
            strides[axis] = dense[step] if actual[axis] > 0 else -dense[step]
            dense.setdefault(step * layout.shape[axis], dense[step] * shape[axis])
    return tuple(strides), free


def specialize(fusion: Fusion, specialization: Specialization, shared_bytes: int = 1 << 20) -> Graph:
    """`fusion` with each symbol held to its class, and its sorts cut to fit the `shared_bytes` of a block."""
    extents = {name: size_class.extent(name) for name, size_class in specialization.classes}

    @cache
    def change(index: Index) -> Index:
        if unknown := [name for name in names_in(index) if name not in extents]:
            raise Error(f"the extent {unknown[0]!r} has no size: it must be a whole axis of some input")
        values: dict[Variable, Index] = {v: extents[v.name] for v in variables(index) if isinstance(v, Symbol)}
        return substitute(index, values)

    new: dict[Term, Term] = {}
    terms = walk([*(argument.term for argument in fusion.arguments), *fusion.roots])
    numbered = {term.operands[0] for term in terms if term.head == Component(1)}
    for term in terms:
        new[term] = Term(map_indices(term.head, change), *(new[operand] for operand in term.operands))
        new[term] = without_sorts(new[term], not numbered.isdisjoint(term.operands), shared_bytes)
    arguments = tuple(
        Argument(argument.name, new[argument.term], tuple(map(change, strides)), alignment)
        for argument, strides, alignment in zip(
            fusion.arguments, specialization.strides, specialization.alignments, strict=True
        )
    )
    outputs = tuple(
        Output(result.name, new[result.term], result.strides and tuple(map(change, result.strides)))
        for result in fusion.results
    )
    checks = tuple(Check(new[check.failed], check.message) for check in fusion.checks.values())
    pins = {new[term]: pin(new[term], steps) for term, steps in fusion.schedules.items() if term in new}
    updates = tuple(Update(position, new[term]) for position, term in fusion.updates.items())
    return Graph(arguments, outputs, checks, tuple(pins.values()), updates, tuple(fusion.calls), tuple(fusion.donated))
