"""A schedule for a body that sorts, and the list of them."""

from collections.abc import Iterator
from dataclasses import dataclass

from egfuse.extract.decisions import Fields
from egfuse.extract.loops.body import Body, Scalar
from egfuse.extract.loops.space import size_of
from egfuse.extract.machines.description import Machine
from egfuse.extract.schedule.network.program import Columns, padded, padded_length, program_of
from egfuse.extract.schedule.network.rounds import Round, rounds
from egfuse.extract.schedule.tiling import counted
from egfuse.ir.index import Index, Loop, ceil_divide, interval

MOST_COLUMNS = 1 << 16  # of a sweep, for each row
_MOST_UNROLLED = 256  # columns of one thread
_MOST_LOOKUPS = 4  # gathers for a whole row: a block would wait for each in turn
_BLOCK_SIZES = (128, 256, 512, 1024, 64, 32)  # of equal estimates, the first wins


@dataclass(frozen=True)
class NetworkSchedule:
    """A block takes a tile of the rows, and the members of a team share each row.

    On a GPU they are threads. On the CPU they are the steps of a loop, and a vector has an element from each row.
    """

    rows: tuple[Loop, ...]
    tile: int  # rows
    members: int
    width: int  # keys that a member holds at once
    vector: int  # neighbouring columns that a member takes together
    threads: int
    across: bool = False  # neighbouring threads take neighbouring rows, and not neighbouring columns

    cluster = 1
    can_share_kernel = limits_registers = False

    @property
    def blocks(self) -> Index:
        return ceil_divide(size_of(self.rows), self.tile)

    @property
    def rereads(self) -> bool:
        return self.threads == 1

    def share(self, columns: Columns) -> int:
        """The most columns that one member takes. They are unrolled, so the CPU's loop gets more steps instead."""
        length = padded_length(columns)
        return min(self.width, length) if self.threads == 1 else max(1, length // self.members)

    def rounds(self, sort: Scalar, columns: Columns) -> tuple[Round, ...]:
        size = max(2, padded_length(columns))
        return rounds(size, min(size, padded(sort.sorting.count)), min(size, self.width), sort.sorting.bitonic)

    def partial_results(self, body: Body) -> Index:
        return 1

    def fields(self) -> Fields:
        return ("across_rows", self.across), ("keys", self.width), ("team_threads", self.members), ("teams", self.tile)

    def describe(self, body: Body) -> str:
        share = f"{counted(self.members, 'thread')} a row" if self.threads > 1 else "vectors across the rows"
        share += ", neighbours across the rows" if self.across else ""
        blocks = f"{counted(self.blocks, 'block')} of {counted(self.tile, 'row')}"
        return (
            f"{counted(size_of(self.rows), 'row')} sorted by a network; {blocks}; {share}; {self.width} keys at a time"
        )


def candidates(body: Body, machine: Machine) -> Iterator[NetworkSchedule]:
    if body.is_flat or body.bound or (program := program_of(body)) is None:
        return
    if any(interval(size_of(columns))[1] > MOST_COLUMNS for columns in program.columns):
        return
    if sum(bool(scalar.picks) for scalar in body.scalars if scalar.loops <= {*program.rows}) > _MOST_LOOKUPS:
        return
    longest = max(2, *(padded_length(program.folds[sort]) for sort in program.sorts))
    if not machine.is_gpu:
        # A combine would have to read its rows again, transposed. The CPU's own family does that work better.
        if len(program.sorts) == len(program.folds):
            tile, width = min(machine.simd_width, padded(size_of(program.rows))), min(longest, 8)
            yield NetworkSchedule(program.rows, tile, longest // width, width, width, threads=1)
        return
    for width in dict.fromkeys(min(longest, keys) for keys in (16, 8, 32)):
        members = longest // width
        if max(map(padded_length, program.columns)) > members * _MOST_UNROLLED:
            continue
        for threads in (size for size in _BLOCK_SIZES if size >= members and size in machine.block_sizes):
            yield NetworkSchedule(program.rows, threads // members, members, width, min(width, 4), threads)
            if 1 < members < threads:
                yield NetworkSchedule(program.rows, threads // members, members, width, 1, threads, across=True)
