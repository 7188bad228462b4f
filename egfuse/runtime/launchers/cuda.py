"""Runs kernels on a GPU, on the caller's stream, without waiting for them."""

import ctypes
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from egfuse.runtime import driver
from egfuse.runtime.arrays.dlpack import STREAM
from egfuse.runtime.executable import Executable, Kernel
from egfuse.runtime.launchers import Body, Call, Launch, Launcher, slots_format
from egfuse.runtime.launchers.faults import FAULTS, Words, is_clear
from egfuse.runtime.launchers.modules import MODULES

_SLOTS = 4096  # a kernel's parameters take at most 32 KB


class _Parameters(threading.local):
    """This thread's slots for a kernel's parameters, and the table of pointers to them that the driver copies by."""

    def __init__(self) -> None:
        slots = (ctypes.c_int64 * _SLOTS)()
        self.table = ctypes.addressof(slots) + 8 * np.arange(_SLOTS, dtype=np.int64)
        self.frame = (slots, self.table.ctypes.data)


_PARAMETERS = _Parameters()


class CudaLauncher(Launcher):
    """The state of a call is its stream."""

    def __init__(self, executable: Executable, gpu: int, stream: Callable[[], int]) -> None:
        self.gpu, self.stream, self.checks = gpu, stream, executable.checks
        self.modules = MODULES.load([kernel.binary for kernel in executable.kernels], gpu, stream)

    def launch(self, kernel: Kernel, blocks: int) -> Launch:
        module, pack = self.modules[kernel.binary], struct.Struct(slots_format(kernel)).pack_into
        threads, shared_bytes = kernel.binary.threads, kernel.binary.shared_bytes
        launch_kernel = driver.api().cuLaunchKernel

        def launch(stream: int, *values: object) -> None:
            if stream > STREAM and not module.is_kept:
                MODULES.keep(module)
            slots, table = _PARAMETERS.frame
            pack(slots, 0, *values)
            (status,) = launch_kernel(module.function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, table, 0)
            if status:
                raise driver.failure(f"cuLaunchKernel of {kernel.name}", status)

        return launch

    def wrap(self, body: Body) -> Call:
        gpu, stream, words = self.gpu, self.stream, Words(FAULTS, self.checks, self.gpu) if self.checks else None
        context, get_context = driver.primary_context(gpu), driver.api().cuCtxGetCurrent

        def call(arguments: tuple[Any, ...]) -> Any:
            if not is_clear(FAULTS.watched):
                FAULTS.raise_failed()
            faults = 0 if words is None else words.address
            if get_context()[1] == context:
                return body(stream(), faults, arguments)
            with driver.on_gpu(gpu):  # which also raises whatever made `get_context` fail
                return body(stream(), faults, arguments)

        return call

    def wait(self) -> None:
        driver.call("cuStreamSynchronize", self.stream())
        FAULTS.raise_failed()


def synchronize() -> None:
    """Waits for all work on the GPUs that egfuse has used, and raises if an index was out of range there."""
    for gpu in sorted(MODULES.gpus):
        with driver.on_gpu(gpu):
            driver.call("cuCtxSynchronize")
    FAULTS.raise_all_failed()
