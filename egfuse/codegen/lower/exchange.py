"""Folds values across threads: by shuffles in a warp, shared memory in a block, and mailboxes in a cluster.

A sum over 128 threads takes five shuffles, then each of the four warps stores its total, and all threads add those.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from egfuse.codegen import ir
from egfuse.codegen.lower import access
from egfuse.codegen.lower.access import contiguous
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.indices import Mask
from egfuse.ir.dtypes import DType, int32
from egfuse.ir.index import Index, divide, is_nonnegative


@dataclass(frozen=True)
class Peers:
    """The threads that fold together: `count` of each block, `stride` apart, in each of `cluster` blocks."""

    stride: int
    count: int
    which: Index  # tells this thread's peers from the other sets of peers in the block
    cluster: int = 1
    rank: Index = 0
    turn: Index = 0  # alternates between 0 and 1 in a loop, so that no thread overwrites what another has yet to read


def exchange(context: Context, peers: Peers, items: Sequence[tuple[str, ir.Operand]]) -> list[ir.Operand]:
    """Each value folded with its op over the peers. All of them get the same bits. All threads must take part."""
    if peers.count == peers.cluster == 1:
        return [value for _, value in items]
    builder, warp = context.builder, context.machine.warp
    values = [builder.convert(value, int32) if value.dtype.itemsize < 4 else value for _, value in items]
    lanes = max(1, min(peers.count, warp // peers.stride))
    for step in range(lanes.bit_length() - 1):
        for n, (op, _) in enumerate(items):
            values[n] = builder.apply(op, values[n], builder.shuffle(values[n], peers.stride << step))
    if lanes < peers.count or peers.cluster > 1:
        kinds: dict[tuple[str, DType], list[int]] = {}
        for n, (op, _) in enumerate(items):
            kinds.setdefault((op, values[n].dtype), []).append(n)
        tables = [_Table(context, peers, lanes, op, [values[n] for n in members]) for (op, _), members in kinds.items()]
        builder.emit(ir.Barrier())
        if peers.cluster > 1 and not context.mailboxes:
            builder.emit(ir.JoinCluster())
        for table in tables:
            table.fold_columns()
        if any(table.needs_barrier for table in tables):
            builder.emit(ir.Barrier())
        for table, members in zip(tables, kinds.values(), strict=True):
            for n, value in zip(members, table.results(), strict=True):
                values[n] = value
    return [builder.convert(value, given.dtype) for value, (_, given) in zip(values, items, strict=True)]


class _Table:
    """Partial results in shared memory: a column for each element of each value of each set of peers, a row a warp.

    Scalars are few, so each thread folds its own column. For vectors, each column is folded by one thread.
    """

    def __init__(self, context: Context, peers: Peers, lanes: int, op: str, values: list[ir.Operand]) -> None:
        self._context, self._peers, self._op, self._values = context, peers, op, values
        self._rows, self._dtype = peers.count // lanes, values[0].dtype
        self._sets = context.threads // peers.count
        self._columns = self._sets * sum(value.width for value in values)
        self.needs_barrier = any(value.width > 1 for value in values)
        starts = [self._sets * sum(value.width for value in values[:n]) for n in range(len(values))]
        self._own = [start + peers.which * value.width for start, value in zip(starts, values, strict=True)]
        size = -(-self._rows * self._columns // 4) * 4
        self._table = context.allocate("partials", self._dtype, size if peers.turn == 0 else 2 * size)
        self._start = peers.turn * size
        place = context.thread // peers.stride % peers.count
        is_first: Mask = (-(place % lanes),)
        cells = [self._start + self._cell(column, place // lanes, self._rows) for column in self._own]
        vectors = [contiguous(cell, value.width, is_first) for cell, value in zip(cells, values, strict=True)]
        access.store(context, self._table, vectors, values)

    def fold_columns(self) -> None:
        context, peers = self._context, self._peers
        if peers.cluster > 1:
            self._send()
        if not self.needs_barrier:
            return
        source = (self._mailbox, 0) if peers.cluster > 1 else (self._table, self._start)
        self._totals = context.allocate("totals", self._dtype, self._columns)
        for first in range(0, self._columns, context.threads):
            column = context.thread + first
            mask = () if is_nonnegative(self._columns - 1 - column) else (self._columns - 1 - column,)
            total = self._column(*source, column, peers.cluster if peers.cluster > 1 else self._rows, mask)
            access.store(context, self._totals, [contiguous(column, 1, mask)], [total])

    def _send(self) -> None:
        """Gives each block this one's total of each column. The lanes that a few columns leave idle share that work."""
        context, peers, builder = self._context, self._peers, self._context.builder
        self._mailbox = context.allocate("mailbox", self._dtype, peers.cluster * self._columns)
        context.mailboxes.append(self._mailbox)
        senders = min(peers.cluster, 1 << max(1, context.machine.warp // self._columns).bit_length() - 1)
        for first in range(0, self._columns * senders, context.threads):
            column, sender = divide(context.thread + first, senders)
            with builder.when(context.indices.test(self._columns - 1 - column)):
                total = self._column(self._table, self._start, column, self._rows, ())
                cell = context.indices.address(self._mailbox, self._cell(column, peers.rank, peers.cluster))
                for rank in range(0, peers.cluster, senders):
                    builder.emit(ir.Send(cell, context.indices.value(rank + sender, int32), total))
        builder.emit(ir.Receive(self._mailbox))

    def results(self) -> list[ir.Operand]:
        if self.needs_barrier:
            vectors = [contiguous(column, value.width) for column, value in zip(self._own, self._values, strict=True)]
            return access.load(self._context, self._totals, vectors)
        if self._peers.cluster > 1:
            return [self._column(self._mailbox, 0, column, self._peers.cluster, ()) for column in self._own]
        return [self._column(self._table, self._start, column, self._rows, ()) for column in self._own]

    def _cell(self, column: Index, row: Index, rows: int) -> Index:
        return row * self._columns + column if self.needs_barrier else column * rows + row

    def _column(self, memory: ir.Shared, start: Index, column: Index, rows: int, mask: Mask) -> ir.Operand:
        cells = [contiguous(start + self._cell(column, row, rows), 1, mask) for row in range(rows)]
        return self._context.builder.fold(self._op, access.load(self._context, memory, cells))
