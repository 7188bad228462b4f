"""Lists the tile schedules of a body: a use and a width for each column axis, the warpgroups, and the parts."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import TypeVar

from egfuse.extract.loops.body import Body, Combine, Refusal, Shifted
from egfuse.extract.machines.description import Machine
from egfuse.extract.machines.tensor_cores import TensorCores
from egfuse.extract.schedule.tile.axes import Axis, TileNest, nests_of
from egfuse.extract.schedule.tile.matrices import PANEL
from egfuse.extract.schedule.tile.program import TileProgram, program_of
from egfuse.extract.schedule.tile.resources import registers, shared_bytes
from egfuse.extract.schedule.tile.schedule import SLAB, WARP_ROWS, WIDEST, GroupSchedule, TileSchedule, Use
from egfuse.ir.index import interval, typical

S = TypeVar("S", bound=TileSchedule)
MOST_STAGES = 12  # only small tiles have room for so many, and they need them to cover main memory's latency
# The warpgroups, the slabs of each, and whether they run in ping-pong
_WARPGROUPS = (2, 1, False), (2, 2, True), (2, 2, False), (2, 1, True), (3, 1, False), (1, 1, False)


def candidates(body: Body, machine: Machine) -> Iterator[GroupSchedule]:
    cores = machine.tensor_cores
    if not (cores and cores.has_warpgroups and body.products) or body.bound:
        return
    for uses, program in programs(body, has_copy_engine=True):
        nest, blocks = program.nest, machine.multiprocessors
        for widths in product(*(widths_of(nest, *each) for each in zip(nest.axes.columns, uses, strict=True))):
            for groups, slabs, ping_pong in _WARPGROUPS:
                base = GroupSchedule(nest.axes, uses, widths, slabs, blocks, groups=groups, ping_pong=ping_pong)
                yield from _completed(program, base, cores)


def _completed(program: TileProgram, base: GroupSchedule, cores: TensorCores) -> Iterator[GroupSchedule]:
    can_pipeline = any(stream.can_pipeline for stream in program.streams)
    for s in (replace(base, pipelined=True), base) if can_pipeline else (base,):
        if _is_legal(program, s) and (staged := _with_stages(program, s, cores.shared_bytes)):
            for run in (1, 2) if any(map(s.limits, program.streams)) else (1,):
                yield from in_parts(program, replace(staged, run=run), s.most_blocks)


def programs(body: Body, has_copy_engine: bool) -> Iterator[tuple[tuple[Use, ...], TileProgram]]:
    """One for each sorting of the loops, and each use of its column axes."""
    for nest in nests_of(body):
        for uses in product(*(_uses(nest, axis) for axis in nest.axes.columns)):
            if program := _program(nest, uses, has_copy_engine):
                yield uses, program


def _folding(nest: TileNest, axis: Axis) -> list[Combine]:
    return [s.kind for s in nest.scalars if isinstance(s.kind, Combine) and axis.set <= s.kind.over]


def _uses(nest: TileNest, axis: Axis) -> list[Use]:
    folding, most = _folding(nest, axis), interval(axis.extent)[1]
    uses: list[Use] = []
    if all(combine.partial for combine in folding) and all(p.summed != axis for p in nest.products.values()):
        uses.append("grid")
    if folding and most <= WIDEST:
        uses.append("whole")
    if folding and (most > PANEL or any(p.is_online and p.summed == axis for p in nest.products.values())):
        uses.append("streamed")
    return uses


def _program(nest: TileNest, uses: tuple[Use, ...], has_copy_engine: bool) -> TileProgram | None:
    used = list(zip(nest.axes.columns, uses, strict=True))
    if len(grids := [axis for axis, use in used if use == "grid"]) > 1:
        return None
    try:
        streamed = frozenset(axis for axis, use in used if use == "streamed")
        return program_of(nest, streamed, next(iter(grids), None), has_copy_engine)
    except Refusal:
        return None


def widths_of(nest: TileNest, axis: Axis, use: Use) -> list[int]:
    most = int(min(interval(axis.extent)[1], 2 * WIDEST))
    padded = -(-most // WARP_ROWS) * WARP_ROWS
    if use == "whole":
        return [padded]
    if use == "streamed":
        return [128, PANEL] if any(product.columns == axis for product in nest.products.values()) else [PANEL]
    return [*([padded] if padded <= WIDEST else []), *(n for n in (WIDEST, 192, 128, PANEL) if n < padded)]


def _is_legal(program: TileProgram, s: GroupSchedule) -> bool:
    rows, width = s.axes.rows, s.width_of
    if s.tile_rows >= 2 * max(SLAB, interval(rows.extent)[1]) or registers(program, s) > s.register_room(program):
        return False
    if s.ping_pong and not (program.streams and all(stream.only_multiplies for stream in program.streams)):
        return False
    # One instruction must fit the registers that a thread starts with, which is before the producer gives up its own.
    joints = [joint for stream in program.streams for joint in s.joints(program, stream)]
    joints += [[product] for product in program.nest.products.values()]
    if s.groups > 2 and any(len(joint) * width[joint[0].columns] > 192 for joint in joints):
        return False
    fits = all(x.matrix and x.matrix.takes(width[x.inner], width[x.outer]) for x in program.staged.values())
    return fits and holds_shifts(program, s)


def holds_shifts(program: TileProgram, s: TileSchedule) -> bool:
    """Whether each shifted use of a product, as in RoPE, finds the other column in the same thread."""
    width = s.width_of
    for scalar in program.nest.scalars:
        if isinstance(shift := scalar.kind, Shifted):
            axis, run = program.nest.axis_of[scalar], shift.loop.extent
            if not (axis and axis.loops[-1] == shift.loop and isinstance(run, int) and shift.steps % 8 == 0):
                return False
            if width[axis] % run and not (len(axis.loops) == 1 and width[axis] > run):
                return False
    return True


def _with_stages(program: TileProgram, s: GroupSchedule, room: int) -> GroupSchedule | None:
    """As many as fit. In ping-pong each warpgroup needs a stage of its own for what stays through its tile."""
    options = [(stages, 2) for stages in range(MOST_STAGES, 2, -1)] if program.streams else [(1, 4), (1, 3), (1, 2)]
    if not s.ping_pong:
        options += [(3, 1), (2, 2), (2, 1)] if program.streams else [(1, 1)]
    size = shared_bytes(program, s)
    return next((replace(s, stages=n, tile_stages=m) for n, m in options if size.total(n, m) <= room), None)


def in_parts(program: TileProgram, s: S, blocks: int) -> Iterator[S]:
    """`s`, and its split-K variants that fill one to four waves of `blocks`, if it stores only partial results."""
    nest, counts = program.nest, [1]
    is_partial = all(nest.partial_under(write.value) in program.accumulated for write in program.writes)
    if len(s.streamed) == 1 and is_partial and all(combine.combine.partial for combine in program.accumulated):
        steps, tiles = typical(s.count(next(iter(s.streamed)))), max(1, typical(s.tiles))
        counts += [min(steps, max(1, waves * blocks // tiles)) for waves in (1, 2, 3, 4)]
    for parts in dict.fromkeys(counts):
        found = (divided := replace(s, parts=parts)).part_counts(nest.body)
        if len(found) <= 1 and all(isinstance(count, int) for count in found):
            yield divided
