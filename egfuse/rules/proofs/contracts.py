"""Shapes, indices and maps of any rank, and what the functions of `language.maps` promise about them.

An index is a value of which nothing is known, and a map is any function of one. A proof that uses a promise says so:
it shows that the rule is right if that function is. A condition promises something only where it holds.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import z3

from egfuse.rules.proofs.arithmetic import function
from egfuse.rules.proofs.theory import Theory

INDEX, SHAPE, AXES = map(z3.DeclareSort, ("Index", "Shape", "Axes"))
NO_PICK = z3.IntVal(0)
_ORIGIN = z3.Const("origin", INDEX)


class AnyMap(NamedTuple):
    shape: Any
    at: Callable[[Any, Any], Any]  # of an index, and of a gather's pick
    picks: Any = None  # the pick's extent, if the map was simplified under it
    stretches_to: Any = None  # the shape that its unit axes broadcast to, without a change to `at`


class AnyExpression(NamedTuple):
    at: Callable[[Any], Any]


class AnyProduct(NamedTuple):
    """The labels of a product. Each function takes the side of an operand first."""

    summed: Callable[[int], Any]  # its summed axes
    at: Callable[[int, Any, Any], Any]  # its index, from the result's and from a point of the sum
    shapes: Callable[[Any, Any], tuple[Any, Any]]  # of the result and of the sum, from both operands' shapes

    @staticmethod
    def named(name: str) -> "AnyProduct":
        def summed(side: int) -> Any:
            return z3.Const(f"{name}.summed{side}", AXES)

        return AnyProduct(
            summed,
            lambda side, i, point: joined(summed(side), function(f"{name}.kept{side}", INDEX, i), point),
            lambda a, b: (function(f"{name}.shape", SHAPE, a, b), along(a, summed(0))),
        )


def inside(shape: Any, index: Any) -> Any:
    return function("inside", z3.BoolSort(), shape, index)


def reduced(shape: Any, axes: Any) -> Any:
    return function("reduced", SHAPE, shape, axes)


def along(shape: Any, axes: Any) -> Any:
    """The shape of what one result is reduced from."""
    return function("along", SHAPE, shape, axes)


def joined(axes: Any, kept: Any, folded: Any) -> Any:
    """The index that is `folded` along `axes`, and `kept` along the others."""
    return function("joined", INDEX, axes, kept, folded)


def _kept(axes: Any, index: Any) -> Any:
    return _parted(axes, index)[0]


def _parted(axes: Any, index: Any) -> tuple[Any, Any]:
    """The inverse of `joined`."""
    if index.decl().name().endswith("joined") and z3.eq(index.arg(0), axes):
        return index.arg(1), index.arg(2)
    return function("kept", INDEX, axes, index), function("folded", INDEX, axes, index)


def _flat(shape: Any, index: Any) -> Any:
    return function("flat", z3.IntSort(), shape, index)


def _unflat(shape: Any, position: Any) -> Any:
    return function("unflat", INDEX, shape, position)


class Indices:
    """States each law at every index and pick that is read, so that the solver meets no quantifier."""

    def __init__(self, theory: Theory) -> None:
        self._theory, self._facts = theory, theory.arithmetic.facts
        self._laws: list[Callable[[Any, Any], Any]] = []
        self._reads: dict[tuple[int, int], tuple[Any, Any]] = {}

    def read(self, index: Any, pick: Any = NO_PICK) -> None:
        if (key := (index.get_id(), pick.get_id())) not in self._reads:
            self._reads[key] = index, pick
            self._facts += [law(index, pick) for law in self._laws]

    def promise(self, law: Callable[[Any, Any], Any]) -> Any:
        """A condition that holds only if `law` does at every index and pick."""
        holds = self._theory.fresh(z3.BoolSort())
        self._laws.append(lambda index, pick: z3.Implies(holds, law(index, pick)))
        self._facts += [self._laws[-1](*read) for read in self._reads.values()]
        return holds

    def all_over(self, shape: Any, law: Callable[[Any], Any]) -> Any:
        return self.promise(lambda i, _: z3.Implies(inside(shape, i), law(i)))


class Contracts(Indices):
    """Each public method stands for the function of its name."""

    def count(self, shape: Any, axes: Any) -> Any:
        self._facts.append((length := function("count", z3.IntSort(), along(shape, axes))) >= 0)
        return length

    def compose(self, inner: AnyMap, outer: AnyMap) -> AnyMap:
        return AnyMap(outer.shape, lambda i, _: inner.at(outer.at(i, NO_PICK), NO_PICK))

    def compose_picked(self, inner: AnyMap, outer: AnyMap, extent: Any) -> AnyMap:
        return AnyMap(outer.shape, lambda i, pick: inner.at(outer.at(i, pick), NO_PICK), extent)

    def compose_picking(self, inner: AnyMap, outer: AnyMap, extent: Any) -> AnyMap:
        return AnyMap(outer.shape, lambda i, pick: inner.at(outer.at(i, NO_PICK), pick), extent)

    def pulled_back(self, expression: AnyExpression, outer: AnyMap) -> AnyExpression:
        return AnyExpression(lambda i: expression.at(outer.at(i, NO_PICK)))

    def reshaping(self, source: Any, shape: Any) -> AnyMap:
        return AnyMap(shape, lambda i, _: _unflat(source, _flat(shape, i)))

    def keeping(self, shape: Any, axes: Any) -> AnyMap:
        return AnyMap(function("keeping", SHAPE, shape, axes), lambda i, _: _kept(axes, i), stretches_to=shape)

    def without_axes(self, mapping: AnyMap, axes: Any) -> AnyMap:
        return AnyMap(reduced(mapping.shape, axes), lambda i, _: mapping.at(joined(axes, i, _ORIGIN), NO_PICK))

    def between_operands(self, mapping: AnyMap, source: Any, axes: Any) -> tuple[AnyMap, Any]:
        shape, own = self._theory.fresh(SHAPE), self._theory.fresh(AXES)
        self._facts += [along(shape, own) == along(source, axes), reduced(shape, own) == mapping.shape]
        return AnyMap(shape, lambda i, _: joined(axes, mapping.at(_kept(own, i), NO_PICK), _parted(own, i)[1])), own

    def summed_axes(self, product: AnyProduct, side: int) -> Any:
        return product.summed(side)

    def through_view(self, product: AnyProduct, side: int, mapping: AnyMap) -> tuple[AnyProduct, AnyMap]:
        """The new labels read what is left of the view at a place from which it reads what the whole view did."""
        shape, name = self._theory.fresh(SHAPE), str(self._theory.fresh(INDEX))
        rest = AnyMap(shape, lambda i, _: function(f"rest {name}", INDEX, i))

        def at(which: int, i: Any, point: Any) -> Any:
            if which != side:
                return product.at(which, i, point)
            self.read(place := function(f"place {name}", INDEX, old := product.at(which, i, point)))
            self._facts.append(rest.at(place, NO_PICK) == mapping.at(old, NO_PICK))
            self._facts.append(inside(shape, place) == inside(mapping.shape, old))
            return place

        def shapes(a: Any, b: Any) -> tuple[Any, Any]:
            return product.shapes(a, mapping.shape) if side else product.shapes(mapping.shape, b)

        return AnyProduct(lambda _: self._theory.fresh(AXES), at, shapes), rest

    def onto_result(self, product: AnyProduct, side: int, mapping: AnyMap, shape: Any) -> AnyMap:
        return AnyMap(shape, lambda i, _: mapping.at(product.at(side, i, _ORIGIN), NO_PICK))

    def is_identity(self, mapping: AnyMap, source: Any) -> Any:
        return z3.And(mapping.shape == source, self.all_over(source, lambda i: mapping.at(i, NO_PICK) == i))

    def is_reshape(self, mapping: AnyMap, source: Any) -> Any:
        """An element keeps its position in row-major order, and that position tells which element it is."""
        keeps = self.all_over(mapping.shape, lambda i: _flat(source, mapping.at(i, NO_PICK)) == _flat(mapping.shape, i))
        return z3.And(keeps, self.all_over(source, lambda i: _unflat(source, _flat(source, i)) == i))

    def is_uniform(self, expression: AnyExpression) -> Any:
        return self.promise(lambda i, _: expression.at(i) == expression.at(_ORIGIN))

    is_constant = is_uniform

    def always(self, condition: AnyExpression, shape: Any) -> Any:
        return self.all_over(shape, lambda i: condition.at(i) >= 0)

    def ignores(self, mapping: AnyMap, axes: Any) -> Any:
        once = self.without_axes(mapping, axes)
        return self.all_over(mapping.shape, lambda i: mapping.at(i, NO_PICK) == once.at(_kept(axes, i), NO_PICK))

    def ignores_pick(self, mapping: AnyMap) -> Any:
        def law(i: Any, pick: Any) -> Any:
            is_used = z3.And(inside(mapping.shape, i), pick >= 0, mapping.picks is None or pick < mapping.picks)
            return z3.Implies(is_used, mapping.at(i, pick) == mapping.at(i, NO_PICK))

        return self.promise(law)
