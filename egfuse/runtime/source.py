"""Builds the Python function of a prepared call from lines of text.

Every object that a line needs, a size too, is a constant with a numbered name. So calls of one structure have the same
text, and Python compiles it once.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from egfuse.runtime.launchers import MISS, Body


class Source:
    """The lines of `body(state, faults, arguments)`. They may use `MISS`."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: list[object] = []

    def add(self, *lines: str) -> None:
        self._lines += lines

    def constant(self, value: object) -> str:
        """A name for `value`."""
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def function(self) -> Body:
        return _factory(len(self._constants), tuple(self._lines))(*self._constants)


@lru_cache(maxsize=512)
def _factory(constants: int, lines: tuple[str, ...]) -> Callable[..., Body]:
    text = [
        f"def factory({', '.join(f'c{n}' for n in range(constants))}):",
        "    def body(state, faults, arguments):",
        *(f"        {line}" for line in lines),
        "    return body",
    ]
    namespace: dict[str, Any] = {"MISS": MISS, "__name__": __name__}
    exec(compile("\n".join(text), "<egfuse call>", "exec"), namespace)
    factory: Callable[..., Body] = namespace["factory"]
    return factory
