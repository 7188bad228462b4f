"""A bounded dictionary for what is costly to make."""

from contextlib import suppress
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(dict[Key, Value]):
    """Evicts the oldest entry. It has no lock, which a fork could leave held, so two threads may compute one value."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def keep(self, key: Key, value: Value, limit: int | None = None) -> Value:
        """Like `setdefault`, after making room. `limit` overrides the memo's own."""
        with suppress(KeyError, RuntimeError):  # another thread is making room too
            while key not in self and len(self) >= (limit or self.limit):
                del self[next(iter(self))]
        return self.setdefault(key, value)
