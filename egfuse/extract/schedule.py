"""How the loops of a body are dealt out to blocks, threads and vector lanes.

The tiled loops, flattened, are cut into tiles, and a block takes one. In it are `teams` teams of `lanes` threads.
A team sweeps the owned loops, flattened, in chunks: each of its threads takes `unroll` steps a chunk. Several
blocks may share that sweep, chunk by chunk: a cluster if they must combine, else independent `parts`.
"""

from dataclasses import dataclass
from typing import Literal

from egfuse.extract.loops import size_of
from egfuse.graph.index import Index, Loop, ceil_divide
from egfuse.graph.lazy import cached_property

Hold = Literal["registers", "shared", "reread"]


@dataclass(frozen=True)
class Schedule:
    tiled: tuple[Loop, ...]  # outermost first
    owned: tuple[Loop, ...]
    columns: bool  # vectors and neighbouring threads run along the tiled loops; otherwise along the owned
    vector: int  # elements
    lanes: int  # threads of a team in one block
    teams: int  # in a block
    unroll: int
    chunks: Index  # that one block takes; a constant wherever the tile is held
    hold: Hold = "reread"  # where a value waits for a later pass; in registers, the sweep is one chunk
    run: int = 1  # in columns: steps of a thread that are neighbours, so that it can access them as a vector
    staged: bool = False  # reads that run along the owned loops are transposed through shared memory
    skew: Index | None = None  # staged: at each step the threads turn round the tile, to store at this offset aligned
    spans: bool = False  # a tile of short rows goes through shared memory, where the tensor has them end to end
    cluster: int = 1
    parts: Index = 1
    interleaved: bool = True  # blocks that share a sweep or the tiles take turns; otherwise each takes one stretch
    persistent: int = 0  # if not 0, only so many blocks run, and each takes many tiles
    prefetch: int = 0  # tiles that a persistent block copies to shared memory ahead of the one it works on
    peel: Index | None = None  # vectors start where this offset is aligned, and the elements at both ends go singly
    resident: int = 1  # blocks on a multiprocessor at once

    @property
    def threads(self) -> int:
        return self.lanes * self.teams

    @property
    def sharers(self) -> Index:
        return self.cluster * self.parts

    @property
    def tile(self) -> int:
        return self.teams * (self.vector if self.columns else 1)

    @property
    def chunk(self) -> int:
        return self.lanes * self.unroll * (1 if self.columns else self.vector)

    @cached_property
    def tiles(self) -> Index:
        return ceil_divide(size_of(self.tiled), self.tile)

    @property
    def blocks(self) -> Index:
        return (self.persistent or self.tiles) * self.sharers

    @property
    def end_turns(self) -> int:
        """The most that a team takes over the single elements that peeling leaves."""
        return (2 if self.peel else 1) * -(-(self.vector - 1) // self.lanes)

    def staged_padding(self, itemsize: int) -> int:
        """Elements left free after each team's rows of a staged tile, which puts the teams in different banks."""
        return max(self.vector, 4 // itemsize)

    def staged_size(self, itemsize: int) -> int:
        return self.tile * self.chunk + self.teams * self.staged_padding(itemsize)

    def exchanges(self, warp: int) -> tuple[int, int]:
        """The shuffles in a team's combine, and the warps that it then joins."""
        in_warp = max(1, min(self.lanes, warp // self.teams)) if self.columns else min(self.lanes, warp)
        return in_warp.bit_length() - 1, self.lanes // in_warp

    def __str__(self) -> str:
        def extents(loops: tuple[Loop, ...]) -> str:
            return " x ".join(str(loop.extent) for loop in loops) or "nothing"

        facts = [
            f"tiles {extents(self.tiled)}, owns {extents(self.owned)}",
            f"{self.blocks} {'persistent ' * bool(self.persistent)}blocks of {self.teams} x {self.lanes} threads",
            f"vectors of {self.vector} along the {'tiled' if self.columns else 'owned'} loops"
            + ", ends peeled" * (self.peel is not None),
            f"{self.chunks} x {self.unroll} steps",
        ]
        facts += [f"runs of {self.run}"] * (self.run > 1)
        facts += ["staged through shared memory" + ", stores aligned" * (self.skew is not None)] * self.staged
        facts += ["rows staged as one span"] * self.spans
        facts += [f"clusters of {self.cluster}"] * (self.cluster > 1)
        facts += [f"{self.parts} parts"] * (self.parts != 1)
        facts += {"registers": ["held in registers"], "shared": ["held in shared memory"], "reread": []}[self.hold]
        facts += [f"prefetching {self.prefetch}"] * bool(self.prefetch)
        return "; ".join(facts)
