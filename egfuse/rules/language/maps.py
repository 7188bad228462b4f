"""The algebra of index maps, for rules. Every map that comes out is simplified under the bounds of its shape.

>>> (flattening := reshaping((4, 6), (24,))).index
((i0 // 6), (i0 % 6))
>>> is_identity(compose(flattening, reshaping((24,), (4, 6))), (4, 6))
True
"""

from collections.abc import Sequence
from functools import lru_cache

from egfuse.ir import index
from egfuse.ir.index import Coordinate, Expr, Index, Loop, Variable
from egfuse.ir.terms import IndexMap, Shape, at
from egfuse.rules.language.attributes import NoMatch, computed

# Reshapes between transposes can double an expression's length at each step. Past this, two views are cheaper.
_LONGEST_EXPRESSION = 600


@lru_cache(maxsize=1024)
def _loops(shape: Shape) -> tuple[tuple[Index, ...], dict[Variable, Index]]:
    """An index that knows its bounds, and the way back from it to coordinates."""
    loops = [Loop(f"@{axis}", extent) for axis, extent in enumerate(shape)]
    back: dict[Variable, Index] = {loop: Coordinate(axis).expr for axis, loop in enumerate(loops)}
    return tuple(0 if loop.extent == 1 else loop.expr for loop in loops), back


@lru_cache(maxsize=4096)
def _through(expressions: tuple[Index, ...], inner: tuple[Index, ...], domain: Shape) -> tuple[Index, ...]:
    """`expressions` at the index `inner`, which is over the coordinates of `domain`."""
    if all(not atom.operands for i in (*expressions, *inner) for atoms in index.terms_of(i) for atom in atoms):
        own = _own(domain)  # with no division anywhere, bounds matter only for unit axes
        return _plainly(expressions, _plainly(inner, own))
    loops, back = _loops(domain)
    bounded = [at(i, loops) for i in inner]
    results = [at(expression, bounded) for expression in expressions]
    if any(isinstance(result, Expr) and len(result.key) > _LONGEST_EXPRESSION for result in results):
        raise NoMatch
    return tuple(index.substitute(result, back) for result in results)


def _plainly(expressions: Sequence[Index], inner: Sequence[Index]) -> tuple[Index, ...]:
    atoms = map(index.atom_of, expressions)
    return tuple(
        inner[a.axis] if isinstance(a, Coordinate) else at(e, inner) for a, e in zip(atoms, expressions, strict=True)
    )


@lru_cache(maxsize=1024)
def _own(shape: Shape) -> tuple[Index, ...]:
    return tuple(0 if extent == 1 else Coordinate(axis).expr for axis, extent in enumerate(shape))


def axes_in(expression: Index) -> list[int]:
    return sorted(variable.axis for variable in index.variables(expression) if isinstance(variable, Coordinate))


@computed
def size(shape: Shape) -> Index:
    return index.product(shape)


@computed
def count(shape: Shape, axes: Sequence[int]) -> Index:
    """How many elements a reduction over `axes` folds into one."""
    return index.product(shape[axis] for axis in axes)


@computed
def compose(inner: IndexMap, outer: IndexMap) -> IndexMap:
    """The one map that does what `view(view(x, inner), outer)` does."""
    return IndexMap(outer.shape, _through(inner.index, outer.index, outer.shape))


@computed
def pulled_back(expression: Index, outer: IndexMap) -> Index:
    return _through((expression,), outer.index, outer.shape)[0]


@computed
def compose_picked(inner: IndexMap, outer: IndexMap, extent: Index) -> IndexMap:
    """`compose`, where `outer` is a gather's map, whose last coordinate is the pick."""
    return IndexMap(outer.shape, _through(inner.index, outer.index, (*outer.shape, extent)))


@computed
def compose_picking(inner: IndexMap, outer: IndexMap, extent: Index) -> IndexMap:
    """`compose`, where `inner` is a gather's map."""
    pick = Coordinate(len(outer.shape)).expr
    return IndexMap(outer.shape, _through(inner.index, (*outer.index, pick), (*outer.shape, extent)))


@computed
def bounded(expression: Index, shape: Shape) -> Index:
    return _through((expression,), _own(shape), shape)[0]


@computed
def simplified(mapping: IndexMap) -> IndexMap:
    return IndexMap(mapping.shape, _through(mapping.index, _own(mapping.shape), mapping.shape))


@computed
def is_constant(expression: Index) -> bool:
    return isinstance(expression, int)


@computed
def is_uniform(expression: Index) -> bool:
    return not any(isinstance(variable, Coordinate) for variable in index.variables(expression))


@computed
def reshaping(source: Shape, shape: Shape) -> IndexMap:
    loops, back = _loops(shape)
    digits = index.unflatten(index.flatten(loops, index.row_major(shape)), source)
    return IndexMap(shape, tuple(index.substitute(digit, back) for digit in digits))


@computed
def keeping(shape: Shape, axes: Sequence[int]) -> IndexMap:
    """Puts the reduced `axes` of `shape` back, with the extent 1."""
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
    return IndexMap(kept, tuple(i for axis, i in enumerate(_own(kept)) if axis not in axes))


@computed
def broadcasting(source: Shape, shape: Shape) -> IndexMap:
    if len(source) > len(shape) or any(a not in (1, b) for a, b in zip(source[::-1], shape[::-1], strict=False)):
        raise NoMatch
    trailing = _own(shape)[len(shape) - len(source) :]
    return IndexMap(shape, tuple(0 if extent == 1 else i for extent, i in zip(source, trailing, strict=True)))


@computed
def is_identity(mapping: IndexMap, source: Shape) -> bool:
    return mapping.shape == source and simplified(mapping).index == _own(source)


@computed
def is_affine(mapping: IndexMap) -> bool:
    """Whether no coordinate is inside a division, a remainder or a minimum."""
    atoms = (atom for i in mapping.index for monomial in index.terms_of(i) for atom in monomial)
    return all(is_uniform(atom.expr) for atom in atoms if atom.operands)


@computed
@lru_cache(maxsize=1024)
def is_reshape(mapping: IndexMap, source: Shape) -> bool:
    if index.product(source) != index.product(mapping.shape) or 0 in source:
        return False
    loops, _ = _loops(mapping.shape)
    read = index.flatten(mapping(loops), index.row_major(source))
    return read == index.flatten(loops, index.row_major(mapping.shape))


def _keeps_axes(mapping: IndexMap, source: Shape) -> bool:
    """Whether each axis of the source, unit axes aside, is one whole axis of the result, in order."""
    atoms = [(index.atom_of(i), extent) for i, extent in zip(mapping.index, source, strict=True) if extent != 1]
    axes = [a.axis for a, extent in atoms if isinstance(a, Coordinate) and mapping.shape[a.axis] == extent]
    return len(axes) == len(atoms) and axes == sorted(set(axes))


@computed
def is_broadcast(mapping: IndexMap, source: Shape) -> bool:
    """Whether the map only adds axes, or stretches unit ones."""
    return len(mapping.shape) >= len(source) and mapping.shape != source and _keeps_axes(mapping, source)


@computed
def is_squeeze(mapping: IndexMap, source: Shape) -> bool:
    return len(mapping.shape) < len(source) and size(mapping.shape) == size(source) and _keeps_axes(mapping, source)


@computed
def is_smaller(shape: Shape, other: Shape) -> bool:
    """Whether `shape` has fewer elements, at typical sizes. It says when a rule pays, and proves nothing."""
    return index.typical(size(shape)) < index.typical(size(other))


@computed
def always(condition: Index, shape: Shape) -> bool:
    """Whether `condition >= 0` all over `shape` can be proved."""
    return index.is_nonnegative(at(condition, _loops(shape)[0]))


@computed
def ignores(mapping: IndexMap, axes: Sequence[int]) -> bool:
    """Whether the map gives the same element all along `axes`."""
    return all(index.variables(i).isdisjoint(map(Coordinate, axes)) for i in mapping.index)


@computed
def counts_along(expression: Index, axes: Sequence[int]) -> bool:
    """Whether there is one axis, and the expression is the position along it."""
    return [index.atom_of(expression)] == [Coordinate(axis) for axis in axes]


@computed
def ignores_pick(mapping: IndexMap) -> bool:
    return bool(ignores(mapping, [len(mapping.shape)]))


@computed
def without_axes(mapping: IndexMap, axes: Sequence[int]) -> IndexMap:
    """The map at 0 along `axes`, which it no longer has."""
    kept = [axis for axis in range(len(mapping.shape)) if axis not in axes]
    inner = tuple(0 if axis in axes else Coordinate(kept.index(axis)).expr for axis in range(len(mapping.shape)))
    shape = tuple(mapping.shape[axis] for axis in kept)
    return IndexMap(shape, _through(mapping.index, inner, shape))
