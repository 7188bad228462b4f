"""Runs kernels on the CPU."""

import ctypes
import struct
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from egfuse.extract.machines.cpu import host_cpu
from egfuse.ir.index import typical
from egfuse.runtime.arrays.library import Library
from egfuse.runtime.executable import Binary, Executable, Kernel
from egfuse.runtime.launchers import Body, Call, Launch, Launcher, slots_format
from egfuse.runtime.launchers.threads import ParallelRun
from egfuse.runtime.parallel import thread_count
from egfuse.support.errors import OutOfRange

_THREAD_US = 40.0  # of estimated work for each thread: two threads were measured to pay from 70 to 90 in all
_SMALL_SCRATCH_BYTES = 8 << 10  # any thread's stack has room for this: Python allows none under 32 KB
# A call releases the GIL. It has no `argtypes`, which double its time: ctypes already passes bytes and ints rightly.
_Entry = ctypes.CFUNCTYPE(None)


@lru_cache(maxsize=1024)
def _load(binary: Binary) -> Any:
    from egfuse.runtime.compilers.llvm import load_cpu
    from egfuse.runtime.launchers.stacks import on_large_stack

    kernel = load_cpu(binary.image, binary.name)
    code = on_large_stack(kernel) if binary.shared_bytes > _SMALL_SCRATCH_BYTES else kernel
    entry: Any = _Entry(code.address)
    entry.code, entry.kernel = code, kernel  # keeps the machine code loaded
    return entry


def _block_us(kernel: Kernel) -> float:
    """One core's time for one block. The estimate is for several cores at once."""
    machine = host_cpu()
    return (kernel.estimate_us - machine.launch_us) / max(1, -(-typical(kernel.blocks) // machine.multiprocessors))


class CpuLauncher(Launcher):
    def __init__(self, executable: Executable, library: Library) -> None:
        self.checks, self.library = executable.checks, library

    def launch(self, kernel: Kernel, blocks: int) -> Launch:
        entry, pack = _load(kernel.binary), struct.Struct(slots_format(kernel)).pack
        work_us = _block_us(kernel) * blocks
        threads = min(thread_count(), blocks, int(work_us / _THREAD_US))
        if threads <= 1:
            return lambda _, *values: entry(pack(*values), 0, blocks)
        run = ParallelRun(entry.code.address, blocks, work_us, threads, self.library.openmp())
        return lambda _, *values, loaded=entry: run(pack(*values))

    def wrap(self, body: Body) -> Call:
        return checked(body, self.checks)


def checked(body: Body, checks: Sequence[str], state: object = None) -> Call:
    """`body` with fault words in host memory, which are read as soon as it returns."""
    if not checks:
        return partial(body, state, 0)
    words_type = ctypes.c_int32 * len(checks)

    def call(arguments: tuple[Any, ...]) -> Any:
        words = words_type()
        results = body(state, ctypes.addressof(words), arguments)
        if any(words):
            raise OutOfRange(next(message for message, word in zip(checks, words, strict=True) if word))
        return results

    return call
