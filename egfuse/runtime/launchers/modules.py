"""The kernels that are loaded on the GPUs.

A kernel is loaded into each context that runs it. In a primary context it is unloaded when no program holds it and it
is not among the latest to be loaded. One that has run on a stream other than the default stays, since a CUDA graph may
have captured it. Kernels in any other context are left to the driver, since its owner may destroy it at any time.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from egfuse.runtime import driver
from egfuse.runtime.driver import STREAM, Context
from egfuse.runtime.executable import Binary
from egfuse.runtime.kernel_attributes import function_attributes
from egfuse.runtime.parallel import interruptible, map_distinct
from egfuse.support.errors import Error


@dataclass(eq=False)
class Module:
    """Its function may be launched while it lives."""

    function: Any


class Modules:
    def __init__(self, recent: int = 512) -> None:
        self.gpus: set[int] = set()
        self._living = weakref.WeakValueDictionary[tuple[Context, Binary], Module]()
        self._recent: deque[Module] = deque(maxlen=recent)
        self._kept: set[Module] = set()
        self._dead: defaultdict[int, list[Any]] = defaultdict(list)  # the driver's handles, by GPU

    def load(self, binaries: Sequence[Binary], context: Context, stream: Callable[[], int]) -> dict[Binary, Module]:
        """`stream` gives the caller's."""
        self.gpus.add(context.gpu)
        if context.is_primary and self._dead[context.gpu]:
            self._unload(context, stream)
        found = {binary: module for binary in binaries if (module := self._living.get((context, binary)))}
        missing = [binary for binary in binaries if binary not in found]
        return found | dict(zip(missing, map_distinct(partial(self._load, context), missing), strict=True))

    def keep(self, modules: Iterable[Module]) -> None:
        self._kept.update(modules)

    @interruptible  # the driver compiles PTX
    def _load(self, context: Context, binary: Binary) -> Module:
        device = partial(driver.attribute, context.gpu)
        wanted = function_attributes(binary.threads, binary.cluster, binary.resident, binary.shared_bytes, device)
        with driver.setting_up(context.handle):
            try:
                handle, function = driver.load_kernel(binary.image, binary.name, wanted)
            except Error as error:
                raise Error(f"{error} for {binary.name}\n{_log(binary)}".strip()) from None
        module = Module(function)
        if context.is_primary:
            weakref.finalize(module, self._dead[context.gpu].append, handle)
        self._recent.append(module)
        self._living[context, binary] = module
        return module

    def _unload(self, context: Context, stream: Callable[[], int]) -> None:
        """Does nothing while a CUDA graph may be being captured, since waiting for the stream would break that."""
        with driver.setting_up(context.handle):
            if stream() > STREAM or driver.api().cuStreamIsCapturing(STREAM)[0]:
                return
            with suppress(IndexError):
                while True:
                    handle = self._dead[context.gpu].pop()
                    driver.call("cuStreamSynchronize", STREAM)
                    driver.call("cuModuleUnload", handle)


def _log(binary: Binary) -> str:
    """The driver's error log for an image that it has refused."""
    api, log = driver.api(), bytearray(1 << 13)
    options = [api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    api.cuModuleLoadDataEx(binary.image, len(options), options, [log, len(log)])
    return log.partition(b"\0")[0].decode(errors="replace")


MODULES = Modules()
