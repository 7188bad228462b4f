"""A bounded dictionary for what is costly to make."""

from contextlib import suppress
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(dict[Key, Value]):
    """Forgets the oldest. It has no lock for a fork or an interrupt to leave held: two threads may make one value."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def keep(self, key: Key, value: Value, limit: int | None = None) -> Value:
        """The value that `key` now has: `value`, unless another thread came first. It may set a lower `limit`."""
        with suppress(KeyError, RuntimeError):  # another thread is making room too
            while key not in self and len(self) >= (limit or self.limit):
                del self[next(iter(self))]
        return self.setdefault(key, value)
