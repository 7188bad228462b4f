"""Where each array, and each mailbox's barrier, lies in a block's shared memory. All of it is dynamic."""

from collections.abc import Sequence
from itertools import accumulate

from egfuse.codegen import ir
from egfuse.ir.dtypes import int64

ALIGNMENT = 16


def barriers(kernel: ir.Kernel) -> dict[ir.Shared, ir.Shared]:
    """For each mailbox, an array of one mbarrier."""
    mailboxes = (box for s in ir.walk(kernel.body) if isinstance(s, ir.OpenMailboxes) for box in s.mailboxes)
    return {mailbox: ir.Shared(f"{mailbox.name}_barrier", int64, 1) for mailbox in mailboxes}


def offsets(arrays: Sequence[ir.Shared]) -> list[int]:
    """The byte at which each array starts, and then the size of them all."""
    sizes = (-(-array.size * array.dtype.itemsize // ALIGNMENT) * ALIGNMENT for array in arrays)
    return list(accumulate(sizes, initial=0))


def shared_bytes(kernel: ir.Kernel) -> int:
    return offsets([*kernel.shared, *barriers(kernel).values()])[-1]
