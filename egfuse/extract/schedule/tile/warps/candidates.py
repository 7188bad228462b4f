"""Lists the schedules by `mma.sync` of a body. Where `wgmma` can do it, a few are enough."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from egfuse.extract.loops.body import Body
from egfuse.extract.machines.description import Machine
from egfuse.extract.schedule.tile import candidates as tiles
from egfuse.extract.schedule.tile.program import TileProgram
from egfuse.extract.schedule.tile.resources import EPILOGUE_REGISTERS, registers
from egfuse.extract.schedule.tile.schedule import WARP_ROWS, Use
from egfuse.extract.schedule.tile.warps.schedule import EVERY_TILE, MOST_REGISTERS, REGISTER_FILE, WarpSchedule
from egfuse.ir.index import interval, typical

MOST_RESIDENT = 4
_DEEP_RINGS = 8, 6  # stages
# The most accesses that one thread may make to copy operands to shared memory. They are all unrolled, and ptxas takes
# 20 s for 1,300. The limit still lets 128 threads copy 256 x 256 elements one at a time.
_MOST_ACCESSES = 768
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block


class _Team(NamedTuple):
    warps: tuple[int, int]
    slabs: int
    columns: int = 0  # of a warp along the grid; 0: any width


_FEW = _Team((2, 2), 4, 64), _Team((4, 2), 2, 64), _Team((4, 1), 1), _Team((1, 4), 1, 16), _Team((1, 1), 1)
_MORE = (
    *(_Team((2, 4), 4, 64), _Team((2, 4), 4, 32), _Team((4, 2), 2, 128), _Team((4, 2), 2, 32)),
    *(_Team((2, 2), 2, 64), _Team((2, 2), 2, 32), _Team((1, 4), 2, 32), _Team((1, 4), 1, 32)),
    *(_Team((4, 1), 2), _Team((8, 1), 1), _Team((2, 1), 1)),
)


def candidates(body: Body, machine: Machine) -> Iterator[WarpSchedule]:
    cores = machine.tensor_cores
    if not (cores and body.products) or body.bound:
        return
    teams = _FEW if any(tiles.candidates(body, machine)) else _FEW + _MORE
    for uses, program in tiles.programs(body, has_copy_engine=False):
        for team in teams:
            for base in _with_widths(program, uses, team):
                if _is_legal(program, base) and (s := _with_stages(program, base, cores.shared_bytes, machine)):
                    for divided in tiles.in_parts(program, s, s.resident * machine.multiprocessors):
                        yield _deepened(program, divided, cores.shared_bytes, machine)


def _with_widths(program: TileProgram, uses: tuple[Use, ...], team: _Team) -> Iterator[WarpSchedule]:
    nest = program.nest
    rows = max(WARP_ROWS, interval(nest.axes.rows.extent)[1])
    if WARP_ROWS * team.slabs * team.warps[0] >= 2 * rows or (team.warps in ((1, 1), (2, 1)) and rows > 2 * WARP_ROWS):
        return
    if team.columns and not (program.grid and team.columns * team.warps[1] < 2 * interval(program.grid.extent)[1]):
        return
    options = (
        [team.columns] if team.columns and use == "grid" else tiles.widths_of(nest, axis, use)
        for axis, use in zip(nest.axes.columns, uses, strict=True)
    )
    for widths in product(*options):
        yield WarpSchedule(nest.axes, uses, widths, team.slabs, EVERY_TILE, warps=team.warps)


def _is_legal(program: TileProgram, s: WarpSchedule) -> bool:
    fits = registers(program, s) <= s.register_room(program)
    return fits and tiles.holds_shifts(program, s) and s.feed_accesses(program) <= _MOST_ACCESSES


def _with_stages(program: TileProgram, s: WarpSchedule, room: int, machine: Machine) -> WarpSchedule | None:
    """Four stages, or three if more blocks then fit at once, or two if nothing else fits. Blocks are persistent only if
    something stays for the whole kernel."""
    needed = min(MOST_REGISTERS, registers(program, s) + s.feed_registers(program) + EPILOGUE_REGISTERS)
    most = min(MOST_RESIDENT, REGISTER_FILE // (s.threads * -(-needed // 8) * 8))
    resident: dict[int, int] = {}
    for stages in (4, 3, 2) if program.streams else (1,):
        if stages != 2 or not any(resident.values()):
            size = replace(s, stages=stages).shared_bytes(program)
            resident[stages] = min(most, (room + _RESERVED_BYTES) // (size + _RESERVED_BYTES))
    stages, count = max(resident.items(), key=lambda pair: pair[1])
    blocks = count * machine.multiprocessors if program.for_kernel.staged else EVERY_TILE
    return replace(s, stages=stages, resident=count, most_blocks=blocks) if count else None


def _deepened(program: TileProgram, s: WarpSchedule, room: int, machine: Machine) -> WarpSchedule:
    """Where there are too few tiles to fill the multiprocessors, their spare shared memory goes to more stages."""
    resident = max(1, -(-typical(s.tiles) // machine.multiprocessors))
    if not program.streams or resident > s.resident or s.most_blocks != EVERY_TILE:
        return s
    steps = max(typical(s.steps(stream.axis)) for stream in program.streams)
    deeper = (replace(s, stages=stages, resident=resident) for stages in _DEEP_RINGS if stages <= steps)
    return next((x for x in deeper if resident * (x.shared_bytes(program) + _RESERVED_BYTES) <= room), s)
