"""The kernel IR: structured, typed, and the same for every target.

A kernel is the program of one thread, run by `threads` threads in each of `blocks` blocks. On the CPU a block has
one thread, no barrier, shuffle, copy or mailbox, and its shared memory is on the stack.

A value is a vector of `width` elements (1 is a scalar), defined once and visible to the end of its block of
statements. Narrow floats are only loaded, stored, packed, converted, and chosen by `where`. A bool takes one byte
in memory, and any byte but 0 is true. Integers wrap.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from egfuse.extract.buffers import Buffer
from egfuse.ir.dtypes import DType, Number
from egfuse.ir.index import Index


@dataclass(frozen=True, eq=False)
class Value:
    name: str  # an ASCII identifier that no other value or memory of the kernel has, and no target reserves
    dtype: DType
    width: int = 1


@dataclass(frozen=True)
class Constant:
    bits: int
    dtype: DType
    width: int = 1  # all alike

    @property
    def value(self) -> Number:
        return self.dtype.from_bits(self.bits)


Operand: TypeAlias = Value | Constant


@dataclass(frozen=True, eq=False)
class Global:
    """A pointer to element (0, ..., 0) of a buffer. Nothing aliases. What a kernel writes, it does not read, unless
    it is `in_place`: then a thread may read the elements that it later writes itself."""

    name: str
    dtype: DType
    written: bool = False
    in_place: bool = False


@dataclass(frozen=True, eq=False)
class Shared:
    """`size` elements for each block, 16-byte aligned, holding nothing at first."""

    name: str
    dtype: DType
    size: int


Memory: TypeAlias = Global | Shared


@dataclass(frozen=True)
class Address:
    """Element `index + offset` of `memory`. `index` is a scalar int32 or int64, and either may be negative.

    An access covers as many elements as its value has. On a GPU that is 1, 2, 4, 8 or 16 bytes, at a multiple
    of that size. On the CPU it is any number of elements, aligned like one.
    """

    memory: Memory
    index: Operand
    offset: int = 0


@dataclass(frozen=True)
class Position:
    """The int32 number of this thread in its block, or of this block in the grid."""

    result: Value
    of: Literal["thread", "block"]


@dataclass(frozen=True)
class Let:
    """A row of the op table, element by element. An operand has the result's width, or is a scalar.

    Each op rounds once: a printer neither contracts nor reassociates.
    """

    result: Value
    op: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Convert:
    """The operand's value in the result's dtype; or with `bitwise`, its bits, in a dtype of the same size."""

    result: Value
    operand: Operand
    bitwise: bool = False


@dataclass(frozen=True)
class Pack:
    """A value made of elements of others: one `(operand, position)` for each element of the result."""

    result: Value
    elements: tuple[tuple[Operand, int], ...]


@dataclass(frozen=True)
class Declare:
    """Defines a value that `Assign` may change. `initial` has its dtype and width."""

    result: Value
    initial: Operand


@dataclass(frozen=True)
class Assign:
    target: Value
    value: Operand


@dataclass(frozen=True)
class Load:
    """Where `mask`, a scalar bool, is false, nothing is read and the result is 0."""

    result: Value
    address: Address
    mask: Operand | None = None


@dataclass(frozen=True)
class Prefetch:
    """On the CPU, asks for the cache line of an address, which need not be inside its memory."""

    address: Address


@dataclass(frozen=True)
class Store:
    address: Address
    value: Operand
    mask: Operand | None = None


@dataclass(frozen=True)
class Put:
    """Stores in global memory, or with `add` adds to it, where other threads may do the same at once.

    Each element is changed atomically. Only dtypes of 4 and 8 bytes are added.
    """

    address: Address
    value: Operand
    mask: Operand | None
    add: bool


@dataclass(frozen=True)
class Report:
    """Where `mask` holds, stores the int32 1 to say that a check failed. Any number of threads may, at once."""

    address: Address
    mask: Operand


@dataclass(frozen=True)
class Copy:
    """Starts to copy `width` elements (4, 8 or 16 bytes) from global to shared memory, where `mask` holds."""

    target: Address
    source: Address
    width: int
    mask: Operand | None = None


@dataclass(frozen=True)
class CommitCopies:
    """Closes a group, perhaps empty, of the copies that this thread has started since the last."""


@dataclass(frozen=True)
class WaitCopies:
    """Waits for all but the last `pending` groups of this thread. Other threads need a barrier as well."""

    pending: int = 0


@dataclass(frozen=True)
class Shuffle:
    """`value` as the thread `thread ^ distance` of this warp has it. All 32 threads of the warp take part."""

    result: Value
    value: Operand
    distance: int


@dataclass(frozen=True)
class Barrier:
    """Waits for all threads of the block, and orders their accesses to shared memory."""


@dataclass(frozen=True)
class OpenMailboxes:
    """Readies each mailbox for one delivery of all its elements. All threads run it, once, before `JoinCluster`.

    On sm_90 thread 0 makes an mbarrier for each, expecting its bytes, and all threads arrive at the cluster barrier.
    """

    mailboxes: tuple[Shared, ...]


@dataclass(frozen=True)
class JoinCluster:
    """Waits until all blocks of the cluster have opened their mailboxes. All threads run it once, before any `Send`
    or `Receive`."""


@dataclass(frozen=True)
class Send:
    """Stores a scalar of 4 or 8 bytes in a mailbox of the block of this cluster that has the int32 `rank`.

    A block's rank is its number modulo the cluster's size. On sm_90 this is `st.async`.
    """

    address: Address
    rank: Operand
    value: Operand
    mask: Operand | None = None


@dataclass(frozen=True)
class Receive:
    """Waits until every element of this block's mailbox has been sent. After it, this thread may load them."""

    mailbox: Shared


@dataclass(frozen=True)
class For:
    """Runs `body` for `counter` in `[0, count)`; both have one integer dtype. It is not to be unrolled."""

    counter: Value
    count: Operand
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class If:
    condition: Operand
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Comment:
    text: str  # one line of printable ASCII


Statement: TypeAlias = (
    Position | Let | Convert | Pack | Declare | Assign | Load | Store | Put | Report | Copy | CommitCopies
    | Prefetch | WaitCopies | Shuffle | Barrier | OpenMailboxes | JoinCluster | Send | Receive | For | If | Comment
)  # fmt: skip


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: tuple[Global | Value, ...]  # a value is a scalar
    shared: tuple[Shared, ...]
    body: tuple[Statement, ...]
    threads: int  # in a block: a multiple of 32 on a GPU, 1 on the CPU
    cluster: int = 1  # blocks in a cluster
    resident: int = 1  # blocks that should fit on a multiprocessor at once
    header: tuple[str, ...] = ()  # lines of printable ASCII that give the schedule
    must_fit: bool = False  # even at the price of spills; otherwise the compiler takes the registers that it needs


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: Index  # a multiple of the cluster's size
    arguments: tuple[Buffer | Index, ...]  # for each parameter: a buffer, a scalar's buffer, or a size


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth."""
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from walk(statement.body)
