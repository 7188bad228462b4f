"""How the loops of a body are dealt out to blocks, threads and vectors.

The parallel loops, flattened, are cut into tiles, and a block takes one. It has `teams` of `team_size` threads.
A team sweeps the reduction loops, flattened, in chunks: each of its threads takes `unroll` steps a chunk. Several
blocks may share that sweep, chunk by chunk: a cluster if they must combine, else independent `parts`.
"""

from dataclasses import dataclass
from typing import Literal

from egfuse.extract.decisions import Fields, FieldValue
from egfuse.extract.loops.accesses import Access
from egfuse.extract.loops.body import Body
from egfuse.extract.loops.nest import Nest
from egfuse.extract.loops.space import size_of
from egfuse.ir.index import Index, Loop, ceil_divide
from egfuse.support.lazy import cached_property

Hold = Literal["registers", "shared", "reread"]
_UNUSED = {"run": 1, "cluster": 1, "parts": "1", "strips": 1, "hold": "reread"}  # for other fields: false or 0


@dataclass(frozen=True)
class SimtSchedule:
    parallel: tuple[Loop, ...]  # outermost first
    reduction: tuple[Loop, ...]
    columns: bool  # vectors and neighbouring threads run along the parallel loops; otherwise along the reduction
    vector: int  # elements
    team_size: int  # threads of a team in one block
    teams: int  # in a block
    unroll: int
    chunks: Index  # that one block takes; a constant wherever the tile is held
    hold: Hold = "reread"  # where a value waits for a later pass; in registers, the sweep is one chunk
    run: int = 1  # in columns: steps of a thread that are neighbours, so that it can access them as a vector
    staged: bool = False  # reads that run along the reduction loops are transposed through shared memory
    skew: Index | None = None  # staged: at each step the threads turn round the tile, to store at this offset aligned
    spans: bool = False  # a tile of short rows goes through shared memory, where the tensor has them end to end
    cluster: int = 1
    parts: Index = 1
    interleaved: bool = True  # blocks that share a sweep or the tiles take turns; otherwise each takes one stretch
    persistent: int = 0  # if not 0, only so many blocks run, and each takes many tiles
    prefetch: int = 0  # tiles that a persistent block copies to shared memory ahead of the one it works on
    peel: Index | None = None  # vectors start where this offset is aligned, and the elements at both ends go singly

    @property
    def threads(self) -> int:
        return self.team_size * self.teams

    @property
    def sharers(self) -> Index:
        return self.cluster * self.parts

    @property
    def tile(self) -> int:
        return self.teams * (self.vector if self.columns else 1)

    @property
    def chunk(self) -> int:
        return self.team_size * self.unroll * (1 if self.columns else self.vector)

    @cached_property
    def tiles(self) -> Index:
        return ceil_divide(size_of(self.parallel), self.tile)

    @property
    def blocks(self) -> Index:
        return (self.persistent or self.tiles) * self.sharers

    @property
    def rereads(self) -> bool:
        return self.hold == "reread"

    @property
    def can_share_kernel(self) -> bool:
        return self.cluster == 1 and self.hold != "shared" and not self.persistent

    @property
    def limits_registers(self) -> bool:
        """With no limit the compiler saves registers by loading late. With one, long unrolled streams may spill."""
        return not self.rereads or self.vector * self.unroll <= 32

    def partial_results(self, body: Body) -> Index:
        return self.persistent or self.tiles if body.carried else self.parts

    def held(self, nest: Nest) -> list[Access]:
        """The reads that wait in shared memory for a later pass."""
        return nest.held(bool(self.persistent)) if self.hold == "shared" else []

    @property
    def end_turns(self) -> int:
        """The most that a team takes over the single elements that peeling leaves."""
        return (2 if self.peel else 1) * -(-(self.vector - 1) // self.team_size)

    def staged_padding(self, itemsize: int) -> int:
        """Elements left free after each team's rows of a staged tile, which puts the teams in different banks."""
        return max(self.vector, 4 // itemsize)

    def staged_size(self, itemsize: int) -> int:
        return self.tile * self.chunk + self.teams * self.staged_padding(itemsize)

    def exchanges(self, warp: int) -> tuple[int, int]:
        """The shuffles in a team's combine, and the warps that it then joins."""
        in_warp = max(1, min(self.team_size, warp // self.teams)) if self.columns else min(self.team_size, warp)
        return in_warp.bit_length() - 1, self.team_size // in_warp

    def fields(self) -> Fields:
        """A technique that is not in use is left out, so a new one changes no stored schedule."""
        fields = self._fields().items()
        return tuple(sorted((name, value) for name, value in fields if value != _UNUSED.get(name, False)))

    def _fields(self) -> dict[str, FieldValue]:
        return {
            "parallel_extents": tuple(str(loop.extent) for loop in self.parallel),
            "reduction_extents": tuple(str(loop.extent) for loop in self.reduction),
            "loop_order": tuple(loop.name for loop in (*self.parallel, *self.reduction)),
            "blocks": str(self.blocks),
            "persistent": bool(self.persistent),
            "teams": self.teams,
            "team_threads": self.team_size,
            "vector": self.vector,
            "across_rows": self.columns,
            "peeled": self.peel is not None,
            "chunks": str(self.chunks),
            "unroll": self.unroll,
            "run": self.run,
            "staged": self.staged,
            "aligned_stores": self.skew is not None,
            "spans": self.spans,
            "cluster": self.cluster,
            "parts": str(self.parts),
            "hold": self.hold,
            "prefetch": self.prefetch,
        }

    def describe(self, body: Body) -> str:
        rows, row = (
            " x ".join(shown(loop.extent) for loop in loops) or "1" for loops in (self.parallel, self.reduction)
        )
        length = f"reduced over {row}" if body.combines else f"of {counted(row, 'element')}"
        facts = [
            f"{rows} rows in parallel, each {length}" if self.parallel else f"one row, {length}",
            self._describe_blocks(),
            f"vectors of {self.vector} {'across the rows' if self.columns else 'along a row'}",
            f"{counted(self.chunks, 'chunk')} of {counted(self.unroll, 'step')}",
        ]
        return "; ".join([*facts, *(fact for fact, holds in self._techniques().items() if holds)])

    def _describe_blocks(self) -> str:
        blocks = counted(self.blocks, "persistent block" if self.persistent else "block")
        return f"{blocks} of {self.teams} x {self.team_size} threads"

    def _techniques(self) -> dict[str, bool]:
        return {
            "ends peeled": self.peel is not None,
            f"runs of {self.run} neighbouring steps": self.run > 1,
            "staged through shared memory": self.staged,
            "stores aligned": self.skew is not None,
            "rows staged as one span": self.spans,
            f"clusters of {self.cluster}": self.cluster > 1,
            f"each row in {counted(self.parts, 'part')}": self.parts != 1,
            "held in registers": self.hold == "registers",
            "held in shared memory": self.hold == "shared",
            f"prefetching {self.prefetch}": bool(self.prefetch),
        }


def shown(number: Index | str) -> str:
    return f"{number:,}" if isinstance(number, int) else str(number)


def counted(number: Index | str, noun: str) -> str:
    return f"1 {noun}" if number in (1, "1") else f"{shown(number)} {noun}s"
