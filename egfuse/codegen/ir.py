"""The kernel IR: structured, typed, and the same for every target.

A kernel is the program of one thread, run by `threads` threads in each of `blocks` blocks. On the CPU a block has
one thread, no barrier, shuffle, copy or mailbox, and its shared memory is on the stack.

A value is a vector of `width` elements (1 is a scalar), defined once and visible to the end of its block of
statements. Narrow floats are only loaded, stored, packed, converted, shuffled, and chosen by `where`. A bool takes one
byte in memory, and any byte but 0 is true. Integers wrap.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from egfuse.extract.buffers import Buffer, Tiled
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
    """`size` elements for each block, holding nothing at first."""

    name: str
    dtype: DType
    size: int
    alignment: int = 16  # bytes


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
    """The int32 number of this thread or its warp in the block, or of this block in the grid.

    All threads of a warp ask for its number together, so the compiler knows that they have the same.
    """

    result: Value
    of: Literal["thread", "warp", "block"]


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
    """Asks for the cache line of an address. On the CPU it need not be inside its memory. On a GPU it goes to L2."""

    address: Address
    mask: Operand | None = None  # on a GPU


@dataclass(frozen=True)
class Store:
    address: Address
    value: Operand
    mask: Operand | None = None


@dataclass(frozen=True)
class Put:
    """Stores in global memory, or combines with it by `op`, where other threads may do the same at once.

    Each element is changed atomically. Only dtypes of 4 and 8 bytes are combined. On the CPU that is not atomic,
    so it must be left to one block.
    """

    address: Address
    value: Operand
    mask: Operand | None
    op: str | None  # "add", "multiply", "maximum" or "minimum"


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
    fills: bool = False  # where `mask` does not hold, it reads nothing and writes zeros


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
class WarpBarrier:
    """The same for the threads of one warp."""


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


@dataclass(frozen=True)
class Receive:
    """Waits until every element of this block's mailbox has been sent. After it, this thread may load them."""

    mailbox: Shared


# Tensor cores. A fragment is a matrix that the 32 lanes of a warp hold together, and all of them take part. Of a
# fragment of 16 rows, lane `l` has as its element `i` the row `l // 4 + 8 * (i // 2 % 2)` and the column
# `8 * (i // 4) + 2 * (l % 4) + i % 2`.


@dataclass(frozen=True)
class LoadFragment:
    """Loads four 8 x 8 matrices of a 16-bit dtype from shared memory (`ldmatrix`), as a result of width 8.

    Lane `l` gives the address of row `l % 8` of matrix `l // 8`. Its elements `2 * m` and `2 * m + 1` are those of
    matrix `m`, or of its transpose, in the row `l // 4` and from the column `2 * (l % 4)`.
    """

    result: Value
    address: Address
    transposed: bool = False


@dataclass(frozen=True)
class StoreFragment:
    """The inverse of `LoadFragment` (`stmatrix`, from sm_90 on)."""

    address: Address
    value: Operand


@dataclass(frozen=True)
class WarpProduct:
    """`result = a @ b + addend` for fragments (`mma.sync`): 16 x 16 and 16 x 8 of a 16-bit float, and float32 sums.

    Element `i` of `b`, of width 4, is its row `8 * (i // 2) + 2 * (l % 4) + i % 2` and its column `l // 4`.
    """

    result: Value
    a: Operand
    b: Operand
    addend: Operand


# The statements from here to `Roles` are sm_90's. A panel is a matrix in shared memory with rows of 64 16-bit elements,
# from a multiple of 1,024 bytes on. It is swizzled: its element `(r, c)` lies at `64 * r + (c ^ 8 * (r % 8))`.

PANEL_ALIGNMENT = 1024  # bytes, after which the swizzle repeats
MOST_IN_PHASE = (1 << 20) - 1  # arrivals, and bytes, that an mbarrier can count


@dataclass(frozen=True, eq=False)
class PhaseBarriers:
    """`size` barriers for each block (`mbarrier`), ready when the kernel's body starts.

    A phase ends when it has had `arrivals`, and all the bytes that they announced. The first phase has parity 0.
    """

    name: str
    size: int
    arrivals: int


@dataclass(frozen=True)
class Arrive:
    """Each thread where `mask` holds arrives at a barrier, and announces so many bytes of `LoadBox`.

    What its warp did in shared memory before is then ordered before the return of a wait for that phase, if that was
    a statement of the whole warp (a product's wait, or a fragment's load), or if a `WarpBarrier` came between.
    """

    barriers: PhaseBarriers
    index: Operand
    mask: Operand | None = None
    expected_bytes: int = 0


@dataclass(frozen=True)
class WaitPhase:
    """Waits until the barrier's current phase is not of this int32 `parity`: at once for 1, on a new barrier."""

    barriers: PhaseBarriers
    index: Operand
    parity: Operand


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A parameter through which the copy engine moves boxes of a 16-bit tensor. Its argument is a `Tiled` buffer.

    `box` has an extent for each of 2 to 5 axes, the contiguous one first: 64, then up to 256, and then only 1. In
    shared memory a box is a panel.
    """

    name: str
    dtype: DType
    box: tuple[int, ...]
    written: bool = False


@dataclass(frozen=True)
class LoadBox:
    """Starts to copy the box from these int32 coordinates on, with zeros for what is outside the tensor.

    All its bytes count for the barrier's current phase, whose end shows that they have arrived.
    """

    target: Address
    map: TensorMap
    coordinates: tuple[Operand, ...]
    barriers: PhaseBarriers
    index: Operand


@dataclass(frozen=True)
class StoreBox:
    """Where `mask` holds, starts to copy a box to the tensor, leaving out what is outside it.

    It writes whole pieces of 16 bytes, so the tensor's first extent must be a multiple of 8.
    """

    source: Address
    map: TensorMap
    coordinates: tuple[Operand, ...]
    mask: Operand | None = None


@dataclass(frozen=True)
class WaitBoxes:
    """Waits until all but the last `pending` of this thread's `StoreBox` have read their shared memory.

    None may be pending when a thread ends.
    """

    pending: int = 0


@dataclass(frozen=True)
class AsyncFence:
    """Orders this thread's earlier accesses to shared memory before the box copies and `StartProducts` that follow
    them, here or through a barrier. Without it, those may see old values, or overwrite what is still to be read."""


@dataclass(frozen=True)
class Elect:
    """True in one lane of the warp, the same one each time. All 32 take part."""

    result: Value


@dataclass(frozen=True)
class Panels:
    """An operand of a `GroupProduct` in shared memory: 16 steps of the summed axis, from `address` on.

    `address` is that of the first element as if there were no swizzle, in a row that is a multiple of 8. If
    `stride` is None, the summed axis runs along the rows of one panel. Otherwise it runs down the panels, each of which
    has 64 of the other axis and starts `stride` elements after the last.
    """

    address: Address
    stride: int | None = None


@dataclass(frozen=True)
class GroupProduct:
    """`sums = a @ b`, or `+=` if it `adds`, by the four warps of a warpgroup (`wgmma`).

    `a` is 64 x 16, and `b` 16 x n, for a multiple of 8 up to 256. Warp `w` has the rows from `16 * w` on, as
    fragments: of the float32 `sums`, a declared value of width `n / 2`, and of `a` if that is a value, of width 8.
    """

    sums: Value
    a: Panels | Operand
    b: Panels
    adds: bool


@dataclass(frozen=True)
class StartProducts:
    """Starts a group of products, in order. Until it is waited for, only other products may use their `sums`, and
    their operands must not change."""

    products: tuple[GroupProduct, ...]


@dataclass(frozen=True)
class WaitProducts:
    """Waits for all but the warp's last `pending` groups of products. `sums` are those that may be used after it."""

    pending: int
    sums: tuple[Value, ...]


@dataclass(frozen=True)
class Pin:
    """These float32 values are computed before the statements that follow. It does nothing else."""

    values: tuple[Value, ...]


@dataclass(frozen=True)
class Role:
    warps: int  # a multiple of 4, unless it is the last role and keeps its registers
    registers: int | None  # of each thread; what one role gives up, another may take. None: as the kernel starts with
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Roles:
    """Divides the block's warps, in order, among programs that run at their own pace. It is the kernel's last
    statement, and holds no `Barrier`."""

    roles: tuple[Role, ...]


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
    | Prefetch | WaitCopies | Shuffle | Barrier | WarpBarrier | OpenMailboxes | JoinCluster | Send | Receive
    | LoadFragment | StoreFragment | WarpProduct | Arrive | WaitPhase | LoadBox | StoreBox | WaitBoxes | AsyncFence
    | Elect | StartProducts | WaitProducts | Pin | Roles | For | If | Comment
)  # fmt: skip


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: tuple[Global | Value | TensorMap, ...]  # a value is a scalar
    shared: tuple[Shared, ...]
    body: tuple[Statement, ...]
    threads: int  # in a block: a multiple of 32 on a GPU, 1 on the CPU
    cluster: int = 1  # blocks in a cluster
    resident: int = 1  # blocks that should fit on a multiprocessor at once
    header: tuple[str, ...] = ()  # lines of printable ASCII that give the schedule
    must_fit: bool = False  # even at the price of spills; otherwise the compiler takes the registers that it needs
    barriers: tuple[PhaseBarriers, ...] = ()
    dependent: bool = False  # it may start before the previous kernel ends, and first waits for that (sm_90 on)
    changing: tuple[str, ...] = ()  # the names of the globals that earlier kernels may be writing until then
    hides_indices: bool = False  # into shared memory, from the optimiser: see `stale_addresses.py`


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: Index  # a multiple of the cluster's size
    arguments: tuple[Buffer | Index | Tiled, ...]  # for each parameter: a buffer, a scalar's buffer, a size, or a map's


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth."""
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from walk(statement.body)
        for role in statement.roles if isinstance(statement, Roles) else ():
            yield from walk(role.body)
