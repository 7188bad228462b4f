"""What a schedule asks of main memory and the last cache."""

import math
from dataclasses import dataclass

from egfuse.extract.accesses import Access
from egfuse.extract.machine import Machine
from egfuse.extract.nest import Nest
from egfuse.extract.schedule import Schedule
from egfuse.graph.index import typical


@dataclass(frozen=True)
class Traffic:
    """Of the whole kernel."""

    memory_bytes: int
    charged_bytes: float  # the same, with what short runs waste
    cache_bytes: float  # through the last cache


def traffic(nest: Nest, s: Schedule, m: Machine, at_once: float) -> Traffic:
    """`at_once` is the number of blocks that run together."""
    chunks, sharers, tiles = typical(s.chunks), typical(s.sharers), typical(s.tiles)
    owned, tiled = min(nest.owned_size, s.chunk * chunks), min(nest.tiled_size, s.tile)
    held = s.held(nest)
    reread = sum(a.itemsize for a in nest.accesses if a.passes > 1 and a.is_streamed and a not in held)
    missed = min(1.0, max(0.0, m.miss_share * math.log2(max(1, 2 * at_once * owned * tiled * reread) / m.cache_bytes)))

    # Accesses that walk one buffer alike, such as the two halves of a rotation, meet in the first cache.
    alike: dict[object, tuple[int, float, float]] = {}
    for a in nest.accesses:
        times = 1 if s.hold == "registers" or a in held else a.passes
        touched = min(a.footprint, (owned if a.owned.moves else 1) * (tiled if a.tiled.moves else 1) * a.itemsize)
        burst = _burst(a, min(nest.owned_size, s.chunk), tiled, m.line_bytes)
        moved, waste, cached = a.footprint, 1.0, 0.0
        if a.is_partial:
            cached = moved = moved * ((s.persistent or tiles) if nest.body.carried else sharers)
            waste = m.partial_cost + m.few_partials_cost * m.cache_bytes / (m.cache_bytes + moved)
        elif a.scalar and not a.is_streamed and a.footprint > m.cache_bytes:  # between once and once for each block
            moved = int(math.sqrt(a.footprint * max(a.footprint, touched * tiles * sharers)))
        elif a.is_streamed:
            moved = int(moved * (1 + (times - 1) * missed))
        if a.is_streamed and burst < a.footprint and not (s.spans and a in nest.spans):
            waste = _waste(a, s, m, burst, s.unroll * chunks)
        if a.is_streamed or a.footprint > m.near_cache_bytes:
            again = times if touched * at_once / m.multiprocessors > m.near_cache_bytes else 1
            cached = max(cached, tiles * sharers * touched * again * max(1, m.sector_bytes / burst))
        key = (a.buffer, a.owned.stride, a.tiled.stride, a in held)
        alike[key] = max(alike.get(key, (0, 0.0, 0.0)), (moved, moved * waste, cached))
    return Traffic(*map(sum, zip((0, 0.0, 0.0), *alike.values(), strict=True)))


def _waste(a: Access, s: Schedule, m: Machine, burst: int, steps: int) -> float:
    """Bytes charged for each one moved, in runs of `burst` bytes."""
    least = m.burst_bytes if a.scalar else m.write_burst_bytes
    ragged = 0 if a.is_aligned else m.ragged_read_bytes if a.scalar else m.ragged_write_bytes
    waste = float((1 + (least / burst) ** m.burst_norm) ** (1 / m.burst_norm))
    waste += (m.page_bytes + ragged) / max(burst, m.line_bytes)
    if not (a.is_aligned or a.scalar or s.peel is not None):
        split = min(1, m.line_bytes / (m.warp * s.vector * a.itemsize)) if s.skew is None else m.skewed_drift
        waste += m.drift * min(steps, m.warp) * split
    if burst < 2 * m.line_bytes:  # it shares the bursts at its ends with other blocks
        waste += (2 * m.sector_bytes - math.gcd(burst, 2 * m.sector_bytes)) / max(burst, m.line_bytes)
    return waste


def _burst(a: Access, owned: int, tiled: int, line: int) -> int:
    """Contiguous bytes in a block's share of so many steps along the owned and the tiled loops."""
    if a.owned.stride == 1 and a.tiled.stride != 1:
        if a.tiled.stride == a.owned.run <= owned:
            return a.itemsize * a.owned.run * tiled
        # Whole lines, such as the halves of a rotated row, come with their neighbours in the same sweep.
        return a.itemsize * (owned if a.owned.run * a.itemsize >= line else min(owned, a.owned.run))
    return a.itemsize * min(tiled, a.tiled.run) * (owned if a.owned.stride == a.tiled.run <= tiled else 1)
