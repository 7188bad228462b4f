"""Guards: tests, run at each call, that the state which a trace depends on has not changed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from egfuse.runtime.calls import MISS

# `guard(call, arguments)` is `call(arguments)`, or `MISS` once the state has changed.
Guard = Callable[[Callable[[Any], Any], Any], Any]


class Site(NamedTuple):
    """A use in the user's code, which is blamed for all that it leads to."""

    text: str
    file: str
    line: int


class Conditions:
    def __init__(self) -> None:
        self._constants: dict[int, tuple[str, object]] = {}  # of the guard, by id
        self._conditions: dict[str, Site] = {}  # each is true once something has changed

    def add(self, site: Site | None, condition: str, *values: object) -> None:
        """`condition` is an expression with a `{}` for each of `values`. With no site it is not watched."""
        if site is not None:
            names = (self._constants.setdefault(id(v), (f"c{len(self._constants)}", v))[0] for v in values)
            self._conditions.setdefault(condition.format(*names), site)

    def guard(self) -> Guard | None:
        """As Python source, which takes a fraction of the time of a loop. None if nothing is watched."""
        if not self._conditions:
            return None
        namespace: dict[str, Any] = {"MISS": MISS, **dict(self._constants.values())}
        test = f"try:\n  if {' or '.join(self._conditions)}: return MISS\n except Exception: return MISS"
        exec(f"def guard(call, arguments):\n {test}\n return call(arguments)", namespace)
        guard: Guard = namespace["guard"]
        return guard

    def changed(self) -> Site | None:
        """The use of something that has changed since it was examined."""
        namespace = dict(self._constants.values())
        for condition, site in self._conditions.items():
            try:
                if eval(condition, namespace):
                    return site
            except Exception:  # it has been deleted
                return site
        return None
