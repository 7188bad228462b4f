"""`@rule`, which makes a `Rule` of a function."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator
from itertools import islice
from types import CodeType
from typing import Any, TypeAlias, get_args, overload

from egfuse.graph.errors import Error
from egfuse.graph.lazy import cached_property
from egfuse.graph.signature import Numerics
from egfuse.graph.tensor import Tensor
from egfuse.graph.terms import Term
from egfuse.rules import attributes, conditions, patterns
from egfuse.rules.attributes import Computed, Variable, patterns_in
from egfuse.rules.equation import Equation
from egfuse.rules.samples import Sampler

Rewrite: TypeAlias = tuple[Any, ...]  # the left side, the right side, then any conditions
Rewrites: TypeAlias = Iterator[Rewrite]

MODES: tuple[Numerics, ...] = get_args(Numerics)  # from the strictest
_ATTEMPTS, _ENOUGH = 400, 6
_FAMILIES = "egfuse.rules.families."
_KINDS = {
    kind.__name__: kind
    for module in (attributes, patterns, conditions)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Variable) and kind not in (Variable, patterns.Operation)
}


class Rule:
    """A named equation between tensors, or a few that are alike."""

    def __init__(
        self, function: Callable[..., Any], numerics: Numerics, family: str | None, both: bool, preferred: bool
    ) -> None:
        if not inspect.isfunction(function):
            raise Error(f"@rule goes on a function, with its options by keyword, and got {function!r}")
        self.function, self.numerics, self.both, self.preferred = function, numerics, both, preferred
        self.name, self.doc = function.__name__, inspect.getdoc(function) or ""
        self.built_in = (function.__module__ or "").startswith(_FAMILIES)
        self.family = family or (function.__module__.removeprefix(_FAMILIES) if self.built_in else "user")
        self.line = f"{os.path.basename(function.__code__.co_filename)}:{function.__code__.co_firstlineno}"
        if numerics not in MODES:
            raise self.error(f"numerics must be one of {', '.join(MODES)}, and is {numerics!r}")

    def error(self, message: str) -> Error:
        return Error(f"rule {self.name} at {self.line}: {message}")

    @cached_property
    def equations(self) -> tuple[Equation, ...]:
        try:
            parameters = inspect.signature(self.function).parameters.values()
            result = self.function(*(self._variable(parameter) for parameter in parameters))
            rewrites = list(result) if isinstance(result, Iterator) else [result]
            if not rewrites or not all(isinstance(rewrite, tuple) and len(rewrite) >= 2 for rewrite in rewrites):
                raise Error("it must return, or yield, its left side, its right side, and then any conditions")
            if self.both:
                rewrites += [(right, left, *rest) for left, right, *rest in rewrites]
            return tuple(equation for rewrite in rewrites for equation in Equation(*rewrite).variants())
        except (Error, TypeError, AttributeError) as error:
            raise self.error(str(error)) from error

    def _variable(self, parameter: inspect.Parameter) -> Variable:
        kind = parameter.annotation
        if isinstance(kind, str):  # under `from __future__ import annotations`
            kind = Tensor if kind.rpartition(".")[2] == "Tensor" else _KINDS.get(kind.rpartition(".")[2], kind)
        if kind is parameter.empty or kind is Tensor:
            return patterns.AnyTensor(parameter.name)
        if kind not in _KINDS.values():
            kinds = ", ".join(sorted({"Tensor", *_KINDS} - {"AnyTensor"}))
            raise Error(f"the annotation of `{parameter.name}` must be one of {kinds}")
        variable: Variable = kind(parameter.name)
        return variable

    @cached_property
    def fingerprint(self) -> str:
        """Text that changes whenever the rule's meaning does. egfuse's own code is keyed apart."""
        if self.built_in:
            return f"{self.family}.{self.name}"
        parts = list(patterns_in([(e.right, e.conditions, [s.pattern for s in e.slots]) for e in self.equations]))
        kinds = dict.fromkeys(f"{part}: {type(part).__name__}" for part in parts if isinstance(part, Variable))
        helpers = dict.fromkeys(_describe(part.function) for part in parts if isinstance(part, Computed))
        return repr((self.name, self.numerics, self.preferred, self.equations, *kinds, *helpers))

    def require_same_type(self) -> None:
        """Tries each equation on a few terms, so that a slip is reported where the rule is written."""
        for equation in self.equations:
            attempts = islice(iter(Sampler(equation).at_random, ...), _ATTEMPTS)
            alike, unlike = 0, None
            for sample in filter(None, attempts):
                self.require_same_shape(sample.left, sample.right)
                if sample.left.type != sample.right.type:
                    unlike = sample
                elif (alike := alike + 1) == _ENOUGH:
                    break
            if unlike is not None and not alike:
                raise self.error(f"it changes the dtype {unlike.left.dtype} to {unlike.right.dtype}")

    def require_same_shape(self, left: Term, right: Term) -> None:
        if left.shape != right.shape:
            raise self.error(f"it changes the shape {list(left.shape)} to {list(right.shape)}")

    def __repr__(self) -> str:
        return f"<rule {self.family}.{self.name}>"

    def show(self) -> str:
        """The rule in words, and each equation with the egglog query that finds its matches."""
        lines = [f"{self.name} (family {self.family}, numerics {self.numerics}, {self.line})", self.doc]
        for number, equation in enumerate(self.equations):
            lines += [f"\n; {equation}", equation.query.text(number)]
        return "\n".join(filter(None, lines))


def _describe(value: Any, seen: tuple[Any, ...] = ()) -> str:
    """A user's `computed` function as text, with the values and functions that it names."""
    value = inspect.unwrap(value) if inspect.isfunction(value) else value
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [_describe(constant) for constant in value.co_consts]))
    if not inspect.isfunction(value):
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value)))
        return getattr(value, "__name__", "") if callable(value) else repr(value)
    if value in seen or (value.__module__ or "").startswith("egfuse."):
        return value.__name__
    named = inspect.getclosurevars(value)
    used = sorted({**named.globals, **named.nonlocals}.items())
    inner = [(name, _describe(item, (*seen, value))) for name, item in used]
    return repr((_describe(value.__code__), value.__defaults__, inner))


@overload
def rule(function: Callable[..., Any], /) -> Rule: ...
@overload
def rule(
    *, numerics: Numerics = ..., family: str | None = ..., both: bool = ..., preferred: bool = ...
) -> Callable[[Callable[..., Any]], Rule]: ...
def rule(
    function: Callable[..., Any] | None = None,
    /,
    *,
    numerics: Numerics = "strict",
    family: str | None = None,
    both: bool = False,
    preferred: bool = False,
) -> Rule | Callable[[Callable[..., Any]], Rule]:
    """Makes a rule of a function that returns its left side, its right side, and then any conditions.

    `numerics` is the strictest mode in which it holds. With `both`, it also rewrites from right to left. A
    `preferred` right side is chosen whatever it costs.
    """

    def define(function: Callable[..., Any]) -> Rule:
        made = Rule(function, numerics, family, both, preferred)
        if not made.built_in:  # the tests check those, so that importing egfuse need not
            made.require_same_type()
        return made

    return define if function is None else define(function)
