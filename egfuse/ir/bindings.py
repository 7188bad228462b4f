"""What the bound loops of a hand schedule ask of its kernel, and which orders of them a kernel can have.

A kernel flattens its parallel loops, and deals them out to blocks and then to the teams of a block. A team sweeps the
reduction loops, flattened too: a step at a time, with neighbouring vectors on neighbouring threads.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from egfuse.ir.index import Index
from egfuse.support.errors import Error

Binding = Literal["grid", "cluster", "thread", "vector", "unroll"]
BINDINGS: tuple[Binding, ...] = get_args(Binding)

_MOST = {"cluster": 16, "thread": 1024, "vector": 64, "unroll": 64}
_MOST_ELEMENTS = 256  # that one thread takes in one iteration of its loop

# The orders that have a kernel, by the first letter of each loop's binding; "o" is an open, or unbound, loop.
_KEPT, _REDUCED = re.compile("[go]*t*v?"), re.compile("(c*o*|o*c*)u*t*v?")
_PARALLEL, _SWEPT = re.compile("[go]*t*"), re.compile("[go]*u*t*v?")


@dataclass(frozen=True)
class BoundLoop:
    extent: Index
    reduced: bool
    binding: Binding | None


@dataclass(frozen=True)
class Arrangement:
    """One way to read the loops of a stage as those of a kernel."""

    parallel: tuple[BoundLoop, ...]
    reduction: tuple[BoundLoop, ...]
    columns: bool | None  # whether vectors and neighbouring threads run along the parallel loops, if that is settled


def bound_extent(loops: Sequence[BoundLoop], binding: Binding) -> int | None:
    """The product of the loops that have this binding, if any has."""
    extents = [loop.extent for loop in loops if loop.binding == binding and isinstance(loop.extent, int)]
    return math.prod(extents) if extents else None


def require_bindable(binding: Binding, extent: Index, reduced: bool, in_reduction: bool) -> None:
    """Raises if no later step could give this binding a kernel."""
    if binding == "grid":
        if reduced:
            raise Error(
                "a reduced loop cannot be on the grid, since blocks cannot combine their results: rfactor the other "
                "reduced loops (split this one if there is none), and bind it in the stage that rfactor returns"
            )
        return
    if binding == "cluster" and not reduced:
        raise Error("the blocks of a cluster share a reduction, and this loop is not reduced: bind it to 'grid'")
    if binding == "unroll" and in_reduction and not reduced:
        raise Error("a reduction unrolls only its reduced loops: bind this one to 'vector' or 'thread'")
    is_power = binding in ("vector", "cluster")
    if not isinstance(extent, int) or not 1 <= extent <= _MOST[binding] or (is_power and extent & (extent - 1)):
        raise Error(
            f"the extent of a {binding!r} loop must be a constant {'power of 2 ' if is_power else ''}from 1 to "
            f"{_MOST[binding]}, and is {extent}: split the loop by such a factor, and bind that half"
        )


def arrangements(loops: Sequence[BoundLoop]) -> tuple[Arrangement, ...]:
    """The kernels that have these loops, the best first. Raises if there is none."""
    if sum(loop.binding == "vector" for loop in loops) > 1:
        raise Error("only one loop can be bound to 'vector': merge them first")
    if (elements := (bound_extent(loops, "unroll") or 1) * (bound_extent(loops, "vector") or 1)) > _MOST_ELEMENTS:
        raise Error(f"a thread takes at most {_MOST_ELEMENTS} elements at a time, and not {elements}: unroll less")
    if any(loop.reduced for loop in loops):
        return (_of_reduction(loops),)
    cuts = [(tuple(loops[:cut]), tuple(loops[cut:])) for cut in range(len(loops))]
    found = [Arrangement(a, b, columns=False) for a, b in cuts if _fits(_PARALLEL, a) and _fits(_SWEPT, b)]
    if not found:
        raise Error(
            "no kernel has its loops in this order: reorder them as grid and open loops, unroll, thread, vector. "
            "One more run of thread loops may come before those"
        )
    return tuple(found)


def _of_reduction(loops: Sequence[BoundLoop]) -> Arrangement:
    kept, reduced = (tuple(loop for loop in loops if loop.reduced == side) for side in (False, True))
    if not _fits(_KEPT, kept):
        raise Error("no kernel has its kept loops in this order: reorder them as grid and open loops, thread, vector")
    if not _fits(_REDUCED, reduced):
        raise Error(
            "no kernel has its reduced loops in this order: reorder them as open loops, cluster, unroll, thread, "
            "vector. The cluster may also come first"
        )
    threads = [loop.reduced for loop in loops if loop.binding == "thread"]
    vectors = [loop.reduced for loop in loops if loop.binding == "vector"]
    if not vectors and len(set(threads)) < 2:
        return Arrangement(kept, reduced, None)
    along_reduced = (vectors or threads)[-1]
    if threads != sorted(threads, reverse=not along_reduced):
        inner, outer = ("reduced", "kept") if along_reduced else ("kept", "reduced")
        raise Error(
            f"vectors and neighbouring threads run along the same loops: reorder the {inner} thread loops after "
            f"the {outer} ones"
        )
    return Arrangement(kept, reduced, columns=not along_reduced)


def _fits(order: re.Pattern[str], loops: Sequence[BoundLoop]) -> bool:
    return order.fullmatch("".join((loop.binding or "open")[0] for loop in loops)) is not None
