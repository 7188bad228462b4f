"""Runs kernels on a GPU, in the caller's context and on its stream, without waiting for them."""

import ctypes
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from egfuse.runtime import driver
from egfuse.runtime.executable import Executable, Kernel
from egfuse.runtime.launchers import MISS, Body, Call, Launch, Launcher, slots_format
from egfuse.runtime.launchers.faults import FAULTS, ThreadFlags, is_clear
from egfuse.runtime.launchers.modules import MODULES
from egfuse.runtime.memo import Memo

_SLOTS = 4096  # a kernel's parameters take at most 32 KB


class _Parameters(threading.local):
    """This thread's slots for a kernel's parameters, and the table of pointers to them that the driver copies by."""

    def __init__(self) -> None:
        slots = (ctypes.c_int64 * _SLOTS)()
        self.table = ctypes.addressof(slots) + 8 * np.arange(_SLOTS, dtype=np.int64)
        self.frame = (slots, self.table.ctypes.data)


_PARAMETERS = _Parameters()


class CudaLauncher(Launcher):
    """The state of a call is its stream. It serves the streams of one context: that of `stream` when this is made."""

    def __init__(self, executable: Executable, gpu: int, stream: Callable[[], int]) -> None:
        self.gpu, self.stream, self.checks = gpu, stream, executable.checks
        self.context = driver.context_of(gpu, stream)
        self.modules = MODULES.load([kernel.binary for kernel in executable.kernels], self.context, stream)

    def launch(self, kernel: Kernel, blocks: int) -> Launch:
        module, pack = self.modules[kernel.binary], struct.Struct(slots_format(kernel)).pack_into
        threads, shared_bytes = kernel.binary.threads, kernel.binary.shared_bytes
        launch_kernel = driver.api().cuLaunchKernel

        def launch(stream: int, *values: object) -> None:
            slots, table = _PARAMETERS.frame
            pack(slots, 0, *values)
            (status,) = launch_kernel(module.function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, table, 0)
            if status:
                raise driver.failure(f"cuLaunchKernel of {kernel.name}", status)

        return launch

    def wrap(self, body: Body) -> Call:
        gpu, stream, words = self.gpu, self.stream, ThreadFlags(FAULTS, self.checks, self.gpu) if self.checks else None
        context_id = driver.api().cuCtxGetId
        known: Memo[int, Memo[int, bool]] = Memo(64)  # the streams that it serves, by the current context's id

        def call(arguments: tuple[Any, ...]) -> Any:
            if not is_clear(FAULTS.watched):
                FAULTS.raise_failed()
            faults = 0 if words is None else words.address
            if (streams := known.get(context_id(None)[1])) and (current := stream()) in streams:
                return body(current, faults, arguments)
            with driver.on_gpu(gpu):  # which also raises whatever made `context_id` fail
                streams = known.keep(driver.call("cuCtxGetId", None), Memo(256))
                if (current := stream()) not in streams:
                    if driver.context_of(gpu, lambda: current) is not self.context:
                        return MISS
                    if current > driver.STREAM:
                        MODULES.keep(self.modules.values())
                    streams.keep(current, True)
                return body(current, faults, arguments)

        return call

    def wait(self) -> None:
        driver.call("cuStreamSynchronize", self.stream())
        FAULTS.raise_failed()


def synchronize() -> None:
    """Waits for all work on the GPUs that egfuse has used, and raises if an index was out of range there."""
    for gpu in sorted(MODULES.gpus):
        driver.wait(gpu)
    FAULTS.raise_all_failed()
