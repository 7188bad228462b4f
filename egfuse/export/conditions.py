"""The sizes for which a specialization holds, as conditions that a launcher can test.

At each call the runtime picks a specialization, and `measure` judges the sizes. An exported launcher cannot, so it
gets the same tests as expressions over the sizes that its caller passes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from egfuse.graph.fusion import Fusion
from egfuse.graph.specialization import SizeClass, Specialization
from egfuse.ir.bounds import range_conditions
from egfuse.ir.extents import Condition, names_in, no_overlap, value_of, values_of
from egfuse.ir.index import Index, Symbol, atom_of, is_nonnegative, substitute, variables
from egfuse.ir.terms import walk

_STRIDE_SLACK = 16  # no class of strides reaches further above one of its members


@dataclass(frozen=True)
class Range:
    """The multiples of `multiple` from `low` to `high`."""

    low: int
    high: int
    multiple: int


class Domain:
    """Says what the fusion declares, and what a plan computes, in terms of the caller's sizes within `ranges`."""

    def __init__(self, fusion: Fusion, specialization: Specialization, sizes: Mapping[str, int]) -> None:
        self._fusion, self._specialization, self._sizes = fusion, specialization, sizes
        classes = dict(specialization.classes)
        own = {name: classes.get(name) or SizeClass(1, 0, _STRIDE_SLACK * size) for name, size in sizes.items()}
        self.ranges = {name: Range(c.multiple * c.low, c.multiple * c.high, c.multiple) for name, c in own.items()}
        self._extents = {name: size_class.extent(name) for name, size_class in own.items()}
        self._values: dict[str, Index] = {  # of each symbol of the plan
            name: Symbol(name, r.low, r.high).expr // r.multiple for name, r in self.ranges.items()
        }
        self._limits: list[Condition] = []
        for argument, strides in zip(fusion.arguments, specialization.strides, strict=True):
            for declared, stride in zip(argument.strides, strides, strict=True):
                for sign in (1, -1):
                    if isinstance(free := atom_of(sign * stride), Symbol) and free.name not in self._values:
                        size_class = classes[free.name]
                        value = self._values[free.name] = sign * self.declared(declared) // size_class.multiple
                        self._limits += [(value - size_class.low,), (size_class.high - value,)]

    def planned(self, index: Index) -> Index:
        return _with(index, self._values)

    def declared(self, index: Index) -> Index:
        return self.planned(_with(index, self._extents))

    def conditions(self) -> list[Condition]:
        """Those that the ranges do not settle."""
        found = [*self._limits, *self._of_strides(), *(tuple(map(self.declared, c)) for c in self._of_fusion())]
        return undecided(found)

    def _of_strides(self) -> Iterator[Condition]:
        classes = {name: size_class.extent(name) for name, size_class in self._specialization.classes}
        for argument, strides in zip(self._fusion.arguments, self._specialization.strides, strict=True):
            shape = [self.declared(extent) for extent in argument.term.shape]
            for extent, declared, stride in zip(shape, argument.strides, strides, strict=True):
                if 0 not in shape:
                    difference = self.declared(declared) - self.planned(_with(stride, classes))
                    yield from [(difference, 1 - extent), (-difference, 1 - extent)]

    def _of_fusion(self) -> Iterator[Condition]:
        fusion = self._fusion
        yield from ((constraint.slack,) for constraint in fusion.constraints.values())
        terms = walk([*(argument.term for argument in fusion.arguments), *fusion.roots])
        for extent in dict.fromkeys(extent for term in terms for extent in term.shape):
            if names_in(self.declared(extent)):  # a plan takes it that no symbolic extent is 0
                yield (extent - 1,)
        for result in fusion.results:
            if result.strides is not None:
                yield from self._no_overlap(result.term.shape, result.strides)
        for argument in (fusion.arguments[position] for position in fusion.updates):
            steps = [stride if value_of(stride, self._sizes) >= 0 else -stride for stride in argument.strides]
            yield from self._no_overlap(argument.term.shape, steps)
        for term in fusion.unproved:
            yield from range_conditions(term)

    def _no_overlap(self, shape: Sequence[Index], strides: Sequence[Index]) -> Iterator[Condition]:
        """Each axis steps over those that are faster at the sizes given."""
        if 0 not in values_of(shape, self._sizes):
            yield from no_overlap(sorted(zip(strides, shape, strict=True), key=lambda a: values_of(a, self._sizes)))


def undecided(conditions: Sequence[Condition]) -> list[Condition]:
    """`conditions`, less those that always hold, and less the alternatives that never do."""
    open_ = (condition for condition in conditions if not any(map(is_nonnegative, condition)))
    return list(dict.fromkeys(tuple(i for i in condition if not is_nonnegative(-1 - i)) for condition in open_))


def _with(index: Index, values: Mapping[str, Index]) -> Index:
    return substitute(index, {v: values[v.name] for v in variables(index) if isinstance(v, Symbol)})
