"""What a schedule by `mma.sync` chooses, and the shared memory and registers that it takes.

A block's warps form a grid. With 2 x 4 warps, 4 slabs and a width of 64, each has 64 x 64 of the block's 128 x 256.
To all but the feeding of shared memory, each column of warps has a tile of its own.
"""

import math
from dataclasses import dataclass

from egfuse.extract.decisions import FieldValue
from egfuse.extract.loops.body import Read
from egfuse.extract.schedule.tile.axes import Axis
from egfuse.extract.schedule.tile.matrices import PANEL
from egfuse.extract.schedule.tile.program import Staged, Stream, TileProgram
from egfuse.extract.schedule.tile.schedule import WARP_ROWS, TileSchedule
from egfuse.extract.schedule.tile.warps.feeding import feeding_of

REGISTER_FILE, MOST_REGISTERS = 1 << 16, 255  # of a multiprocessor, and of a thread
EVERY_TILE = (1 << 31) - 1  # as `most_blocks`: each tile has a block
_PASSING_FRAGMENTS = 16  # registers for the operands of products that are not loaded ahead
_COMPUTING = 20  # registers for the arithmetic on a piece of an operand


@dataclass(frozen=True, kw_only=True)
class WarpSchedule(TileSchedule):
    warps: tuple[int, int]  # down the rows, and across the columns of the grid
    resident: int = 1  # blocks on a multiprocessor at once

    instruction = "mma.sync"
    has_copy_engine = False

    @property
    def row_warps(self) -> int:
        return self.warps[0]

    @property
    def threads(self) -> int:
        return 32 * math.prod(self.warps)

    def sharers(self, axis: Axis) -> int:
        return self.warps[1] if self.warps[1] > 1 and axis == self.grid else 1

    def pieces(self, staged: Staged) -> int:
        """That each thread brings."""
        return -(-self.span(staged.inner) * self.span(staged.outer) // feeding_of(staged).width // self.threads)

    def feed_accesses(self, program: TileProgram) -> float:
        """Of each thread, for the operands that are held whole. The registers limit those of a stream's step."""
        staged = (*program.for_tile.staged, *program.for_kernel.staged)
        return sum(self.pieces(each) * feeding_of(each).accesses for each in staged)

    def stage_elements(self, program: TileProgram) -> int:
        """The streams share one ring, and a stage of it has all the deliveries of a step."""
        return max((sum(map(self.delivered, stream.deliveries)) for stream in program.streams), default=0)

    def outgoing_elements(self, program: TileProgram) -> int:
        """Each warp stores through 16 rows of a panel."""
        return self.threads // 32 * WARP_ROWS * PANEL if program.boxed else 0

    def stores_through_ring(self, program: TileProgram) -> bool:
        is_free = all(write in program.writes for write in program.boxed)
        return is_free and self.outgoing_elements(program) <= self.stages * self.stage_elements(program)

    def shared_bytes(self, program: TileProgram) -> int:
        elements = self.stages * self.stage_elements(program)
        elements += self.delivered(program.for_tile) + self.delivered(program.for_kernel)
        return 2 * (elements + (0 if self.stores_through_ring(program) else self.outgoing_elements(program)))

    def register_room(self, program: TileProgram) -> int:
        limit = min(MOST_REGISTERS, REGISTER_FILE // (self.threads * self.resident) // 8 * 8)
        return limit - self.feed_registers(program)

    def feed_registers(self, program: TileProgram) -> int:
        def of(stream: Stream) -> float:
            staged = [each for delivery in stream.deliveries for each in delivery.staged]
            loaded = sum(self.pieces(each) * feeding_of(each).registers for each in staged)
            loaded += _COMPUTING * any(not isinstance(feeding_of(each).value.kind, Read) for each in staged)
            if not stream.only_multiplies:
                return loaded + _PASSING_FRAGMENTS
            others = (each.outer if each.inner == stream.axis else each.inner for each in staged)
            return loaded + sum(8 * self.slabs if x == self.axes.rows else self.width_of[x] // 2 for x in others)

        return math.ceil(max(map(of, program.streams), default=_PASSING_FRAGMENTS))

    def _team(self) -> tuple[dict[str, FieldValue], str]:
        text = "{} x {}".format(*self.warps)
        return {"warps": text}, f"{text} warps"
