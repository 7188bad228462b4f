"""Finds the ways in which a graph may spell a left side, by running it on tensors of many shapes and dtypes.

>>> import egfuse as eg
>>> negated = eg.rule(lambda x: (eg.max(-x, axis=0), -eg.min(x, axis=0), x.dtype.is_float))
>>> [len(spelling.slots) for spelling in searched(negated)]  # the second has a cast on each side of the maximum
[3, 5]
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

from egfuse.ir.dtypes import DType, bfloat16, bool_, float32, int32, int64
from egfuse.ir.index import Symbol
from egfuse.ir.terms import Shape
from egfuse.rules.check.samples import Generator, Sampler, Tensors
from egfuse.rules.language.attributes import Bindings, Extent, parts_of
from egfuse.rules.language.equation import MISSES, OTHER_TERM, Equation, Query
from egfuse.rules.language.rule import Rule
from egfuse.rules.language.spelling import Spelling
from egfuse.rules.language.variables import AnyTensor, Argument
from egfuse.support.errors import Error

_M, _N = (48 * Symbol(name, 2, 1024).expr for name in "mn")
# A view that changes nothing is left out of a graph, so some of these are small, square, or have unit axes.
_SHAPES: list[Shape] = [
    *((24, 48, 720, 5040, 40320)[5 - rank :] for rank in range(6)),
    *((extent,) * rank for extent in (1, 2, 48) for rank in (1, 2, 3)),
    *((2,) * rank for rank in (6, 7, 8)),  # `pad` makes nodes for each axis
    *[(1, 48), (48, 1), (1, 24, 48), (24, 1, 48), (_N,), (_M, 48), (48, _N), (_M, _N), (24, _M, _N)],
]
_DTYPES = (float32, bfloat16, int32, int64, bool_)
_UNLIKE_PROBES = 150  # for each tensor variable but the first
_CONSTANTS = (101, 103, 107, 109, 113, 127, 97, 89)  # values of every dtype but bool, which a rule is unlikely to name

_searched: WeakKeyDictionary[Rule, list[Equation]] = WeakKeyDictionary()


class _Prober(Sampler):
    def constant(self, dtype: DType) -> int:
        return next(self._constants)

    def probes(self, tensors: Tensors) -> Iterator[Bindings | Exception]:
        """Values of the variables for which the left side was built, or why it was not."""
        written = list(parts_of([self.equation.sides, self.equation.conditions]))
        numbers = [n for n in dict.fromkeys(n for n in written if type(n) is int) if n > 2]
        shapes = [*_SHAPES, *self.shapes, *(s for n in numbers for s in ((n,), (n, n), (2 * n, 3 * n)))]
        dtypes = dict.fromkeys([*_DTYPES, *(part for part in written if isinstance(part, DType))])
        picks: list[Callable[[Sequence[Any]], Any]] = [self.rng.choice]
        if any(isinstance(variable, Equation.SOLVABLE) for variable in self.equation.variables):
            picks += [itemgetter(0), itemgetter(-1)]
        cases = list(itertools.product(dtypes, shapes, picks))
        if tensors is Tensors.UNLIKE:
            count = _UNLIKE_PROBES * (sum(isinstance(v, AnyTensor | Argument) for v in self.equation.variables) - 1)
            cases = [
                (self.rng.choice(_DTYPES[:2] * 3 + _DTYPES), self.rng.choice(shapes), picks[0]) for _ in range(count)
            ]
        for dtype, shape, pick in cases:
            self._constants = itertools.cycle(_CONSTANTS)
            generator = Generator(self, pick, lambda shape=shape: shape, dtype, tensors)  # type: ignore[misc]
            try:
                generator.sides()
            except (*MISSES, KeyError) as error:
                yield error
            else:
                yield generator.bindings


def searched(rule: Rule) -> list[Equation]:
    """The equations of `rule` that have a query, and its other spellings. A built-in rule is matched as it stands."""
    if rule not in _searched:
        found = [equation for equation in rule.equations if equation.slots]
        for equation in rule.equations:
            if equation.calls_functions and not equation.symbolic and not (rule.built_in and equation.slots):
                found += _spellings(equation, rule.check)
        _searched[rule] = found
    return _searched[rule]


def _spellings(equation: Equation, is_checked: bool) -> list[Equation]:
    """One in which variables are broadcast or promoted says more than the author may have meant, so needs the check."""
    prober, found = _Prober(equation), dict[Query, Equation]()
    own = {each.query for each in equation.for_each_count() if each.slots}
    for tensors in (Tensors.ALIKE, Tensors.UNLIKE) if is_checked else (Tensors.ALIKE,):
        for bindings in prober.probes(tensors):
            if isinstance(bindings, dict):
                with suppress(*MISSES):
                    spelling = Spelling(equation, bindings, is_incidental=bool(own) or tensors is Tensors.UNLIKE)
                    found.setdefault(spelling.query, spelling)
    return [spelling for query, spelling in found.items() if query not in own]


def require_matchable(equation: Equation) -> None:
    """Raises unless the left side can be built, and a match can tell from that term what its variables were."""
    prober, errors, is_built = _Prober(equation), Counter[str](), False
    for bindings in itertools.chain(prober.probes(Tensors.ALIKE), prober.probes(Tensors.UNLIKE)):
        if isinstance(bindings, Exception):
            errors.update([str(bindings)] if isinstance(bindings, Error) else [])
            continue
        is_built = True
        try:
            spelling = Spelling(equation, bindings)
        except MISSES:
            continue
        extents = [variable for variable in spelling.unknowns if isinstance(variable, Extent)]
        if spelling.attempt(spelling.heads, [True] * len(spelling.facts)) is OTHER_TERM and extents:
            raise Error(f"a match cannot tell what `{extents[0]}` is: write a number, or compute it from a shape")
        return
    if is_built:
        raise Error(
            f"a graph holds no op for `{equation.left}`, or does not show each of its variables: "
            "apply an op to every variable, and give a `Constant` as an operand"
        )
    example = f", as in {next(iter(errors))}" if errors else ""
    raise Error(
        f"`{equation.left}` could not be built from any tensors that were tried{example}. "
        "If it needs one shape, add a condition such as `x.shape == (6, 4)`"
    )
