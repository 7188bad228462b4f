"""The kernels that are loaded on the GPUs.

One is unloaded when no program holds it and it is not among the latest to be loaded. One that has run anywhere but on
the primary context's default stream stays: a CUDA graph may have captured it, and can launch it at any later time.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from egfuse.graph.errors import Error
from egfuse.runtime import driver
from egfuse.runtime.attributes import function_attributes
from egfuse.runtime.driver import STREAM
from egfuse.runtime.executable import Binary
from egfuse.runtime.parallel import interruptible, map_distinct


@dataclass(eq=False)
class Module:
    """Its function may be launched while it lives."""

    function: Any


class Modules:
    def __init__(self, recent: int = 512) -> None:
        self.gpus: set[int] = set()
        self._living = weakref.WeakValueDictionary[tuple[int, Binary], Module]()
        self._recent: deque[Module] = deque(maxlen=recent)
        self._kept: set[Module] = set()
        self._dead: defaultdict[int, list[Any]] = defaultdict(list)  # the driver's handles, by GPU

    def load(self, binaries: Sequence[Binary], gpu: int, stream: Callable[[], int]) -> dict[Binary, Module]:
        """`stream` gives the caller's."""
        self.gpus.add(gpu)
        if self._dead[gpu]:
            self._unload(gpu, stream)
        found = {binary: module for binary in binaries if (module := self._living.get((gpu, binary)))}
        missing = [binary for binary in binaries if binary not in found]
        return found | dict(zip(missing, map_distinct(partial(self._load, gpu), missing), strict=True))

    def keep(self, modules: Iterable[Module]) -> None:
        self._kept.update(modules)

    @interruptible  # the driver compiles PTX
    def _load(self, gpu: int, binary: Binary) -> Module:
        device = partial(driver.attribute, gpu)
        wanted = function_attributes(binary.threads, binary.cluster, binary.resident, binary.shared_bytes, device)
        try:
            library, function = driver.load_kernel(gpu, binary.image, binary.name, wanted)
        except Error as error:
            raise Error(f"{error} for {binary.name}\n{_log(gpu, binary)}".strip()) from None
        weakref.finalize(module := Module(function), self._dead[gpu].append, library)
        self._recent.append(module)
        self._living[gpu, binary] = module
        return module

    def _unload(self, gpu: int, stream: Callable[[], int]) -> None:
        """It waits for the default stream, which would break a capture that is under way."""
        with driver.setting_up(gpu):
            if stream() > STREAM or driver.api().cuStreamIsCapturing(STREAM)[0]:
                return
            with suppress(IndexError):
                while True:
                    handle = self._dead[gpu].pop()
                    driver.call("cuStreamSynchronize", STREAM)
                    driver.call("cuLibraryUnload", handle)


def _log(gpu: int, binary: Binary) -> str:
    """What the driver has to say of an image that it has refused."""
    api, log = driver.api(), bytearray(1 << 13)
    options = [api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    with driver.setting_up(gpu):
        api.cuModuleLoadDataEx(binary.image, len(options), options, [log, len(log)])
    return log.partition(b"\0")[0].decode(errors="replace")


MODULES = Modules()
