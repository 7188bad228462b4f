"""The lists and dicts among the arguments. A traced function changes copies, and each call changes the caller's."""

from collections.abc import Iterator, Sequence
from typing import Any

from egfuse.graph.tensor import Tensor
from egfuse.jit import nesting
from egfuse.jit.arguments import Same
from egfuse.jit.nesting import Structure

Changed = tuple[tuple[int, Structure], ...]  # a position among the containers, and the structure of its new items


def containers(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        yield value
    if isinstance(value, list | dict | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def changes(before: Sequence[tuple[Any, list[Any]]], known: Sequence[Any]) -> tuple[Changed, list[Any]]:
    """The containers whose contents are not those from `before`, and all their leaves."""
    leaves: list[Any] = []
    changed = tuple(
        (position, nesting.flatten(container, leaves))
        for position, (container, old) in enumerate(before)
        if list(map(id, contents(container))) != list(map(id, old))
    )
    positions = {id(leaf): position for position, leaf in enumerate(known) if isinstance(leaf, Tensor | float)}
    return changed, [Same(positions[id(leaf)]) if id(leaf) in positions else leaf for leaf in leaves]


def store(arguments: Any, changed: Changed, leaves: Iterator[Any]) -> None:
    found = list(containers(arguments))
    for position, structure in changed:
        refill(found[position], nesting.unflatten(structure, leaves))


def refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(items)
