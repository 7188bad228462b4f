"""What a schedule asks of main memory and L2."""

import math
from dataclasses import dataclass

from egfuse.extract.loops.accesses import Access
from egfuse.extract.loops.nest import Nest
from egfuse.extract.machines.description import Machine
from egfuse.extract.schedule.simt.schedule import SimtSchedule
from egfuse.ir.index import typical


@dataclass(frozen=True)
class Traffic:
    """Of the whole kernel."""

    memory_bytes: int
    charged_bytes: float  # the same, with what short runs waste
    cache_bytes: float  # through L2


def traffic(nest: Nest, s: SimtSchedule, m: Machine, at_once: float) -> Traffic:
    """`at_once` is the number of blocks that run together."""
    chunks, sharers, tiles = typical(s.chunks), typical(s.sharers), typical(s.tiles)
    reduction, parallel = min(nest.reduction_size, s.chunk * chunks), min(nest.parallel_size, s.tile)
    held = s.held(nest)
    reread = sum(a.itemsize for a in nest.accesses if a.passes > 1 and a.is_streamed and a not in held)
    kept = max(1, 2 * at_once * reduction * parallel * reread)  # bytes that L2 must hold between two passes
    missed = min(1.0, max(0.0, m.miss_share * math.log2(kept / m.cache_bytes)))

    # Accesses that walk one buffer alike, such as the two halves of a rotation, meet in L1.
    alike: dict[object, tuple[int, float, float]] = {}
    for a in nest.accesses:
        times = 1 if s.hold == "registers" or a in held else a.passes
        elements = (reduction if a.reduction.moves else 1) * (parallel if a.parallel.moves else 1)
        touched = min(a.footprint, elements * a.itemsize)
        burst = _burst(a, min(nest.reduction_size, s.chunk), parallel, m.line_bytes)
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
        if a.is_streamed or a.footprint > m.l1_bytes:
            again = times if touched * at_once / m.multiprocessors > m.l1_bytes else 1
            cached = max(cached, tiles * sharers * touched * again * max(1, m.sector_bytes / burst))
        key = (a.buffer, a.reduction.stride, a.parallel.stride, a in held)
        alike[key] = max(alike.get(key, (0, 0.0, 0.0)), (moved, moved * waste, cached))
    return Traffic(*map(sum, zip((0, 0.0, 0.0), *alike.values(), strict=True)))


def _waste(a: Access, s: SimtSchedule, m: Machine, burst: int, steps: int) -> float:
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


def _burst(a: Access, reduction: int, parallel: int, line: int) -> int:
    """Contiguous bytes in a block's share of so many steps along the reduction and the parallel loops."""
    if a.reduction.stride == 1 and a.parallel.stride != 1:
        if a.parallel.stride == a.reduction.run <= reduction:
            return a.itemsize * a.reduction.run * parallel
        # Whole lines, such as the halves of a rotated row, come with their neighbours in the same sweep.
        return a.itemsize * (reduction if a.reduction.run * a.itemsize >= line else min(reduction, a.reduction.run))
    rows = reduction if a.reduction.stride == a.parallel.run <= parallel else 1
    return a.itemsize * min(parallel, a.parallel.run) * rows
