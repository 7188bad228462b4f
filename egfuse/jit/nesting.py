"""Nested tuples, lists and dicts, taken apart into their leaves and put together again."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, TypeAlias

from egfuse.support.errors import Error

# None for a leaf; else a container's type, its keys if it is a dict, and the structure of each item.
Structure: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Structure, ...]] | None"


class _Keys(tuple[Any, ...]):
    """Keys that a function can tell apart although they are equal, as 1, 1.0 and True are, make another structure."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and repr(self) == repr(other)


def flatten(value: Any, leaves: list[Any]) -> Structure:
    """Appends the leaves of `value` to `leaves`."""
    kind, parts = type(value), []
    if kind is dict or kind is OrderedDict:
        keys, items = tuple(value), value.values()
        for key in keys:
            if type(key) is not str:
                keys = _Keys(keys)
                break
    elif kind is list or isinstance(value, tuple):
        keys, items = None, value
    else:
        leaves.append(value)
        return None
    for item in items:  # a warm call comes here, and a comprehension costs as much as a call
        parts.append(flatten(item, leaves))
    return kind, keys, tuple(parts)


def flatten_like(value: Any, structure: Structure, leaves: list[Any]) -> None:
    """`flatten`, taking the items of each dict in the order of its counterpart in `structure`."""
    _, keys, parts = structure or (None, None, ())
    if isinstance(value, dict):
        if keys is None or not value.keys() <= set(keys):
            raise Error(
                f"out has the keys {list(value)}, where the results have {'none' if keys is None else list(keys)}"
            )
        pairs = [(value[key], part) for key, part in zip(keys, parts, strict=True) if key in value]
    elif isinstance(value, list | tuple):
        pairs = list(zip(value, parts if len(parts) == len(value) else [None] * len(value), strict=True))
    else:
        leaves.append(value)
        return
    for item, part in pairs:
        flatten_like(item, part, leaves)


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    items = [unflatten(part, leaves) for part in parts]
    return getattr(kind, "_make", kind)(items) if keys is None else kind(zip(keys, items, strict=True))


def names(structure: Structure, name: str) -> Iterator[str]:
    """A name for each leaf: `name`, then the keys, fields or positions that lead to it."""
    if structure is None:
        yield name
        return
    kind, keys, parts = structure
    labels: Any = getattr(kind, "_fields", None) or keys or range(len(parts))
    for key, part in zip(labels, parts, strict=True):
        yield from names(part, f"{name}_{key}")
