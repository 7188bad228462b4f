"""The kernels that are loaded on the GPUs.

One is unloaded when no program holds it and it is not among the latest to be loaded. One that has run on a stream other
than the default stays: that stream may have been capturing a CUDA graph, which can launch it at any later time, and to
ask at each launch would slow the call.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from egfuse.graph.errors import Error
from egfuse.runtime import driver
from egfuse.runtime.arrays.dlpack import STREAM
from egfuse.runtime.attributes import function_attributes
from egfuse.runtime.executable import Binary
from egfuse.runtime.parallel import interruptible, map_distinct


@dataclass(eq=False)
class Module:
    """Its function may be launched while it lives."""

    function: Any
    is_kept: bool = False


class Modules:
    def __init__(self, recent: int = 512) -> None:
        self.gpus: set[int] = set()
        self._living = weakref.WeakValueDictionary[tuple[int, Binary], Module]()
        self._recent: deque[Module] = deque(maxlen=recent)
        self._kept: list[Module] = []
        self._dead: defaultdict[int, list[Any]] = defaultdict(list)  # the driver's handles, by GPU

    def load(self, binaries: Sequence[Binary], gpu: int, stream: Callable[[], int]) -> dict[Binary, Module]:
        """`stream` gives the caller's."""
        self.gpus.add(gpu)
        if self._dead[gpu]:
            self._unload(gpu, stream)
        found = {binary: module for binary in binaries if (module := self._living.get((gpu, binary)))}
        missing = [binary for binary in binaries if binary not in found]
        return found | dict(zip(missing, map_distinct(partial(self._load, gpu), missing), strict=True))

    def keep(self, module: Module) -> None:
        self._kept.append(module)
        module.is_kept = True

    @interruptible  # the driver compiles PTX
    def _load(self, gpu: int, binary: Binary) -> Module:
        api, device = driver.api(), partial(driver.attribute, gpu)
        with driver.setting_up(gpu):
            status, handle = api.cuModuleLoadData(binary.image)  # `bytes` end in the NUL that PTX needs
            if status:
                raise Error(f"{driver.failure('cuModuleLoadData', status)} for {binary.name}\n{_log(binary)}".strip())
            module = Module(driver.call("cuModuleGetFunction", handle, binary.name.encode()))
            weakref.finalize(module, self._dead[gpu].append, handle)
            wanted = function_attributes(binary.threads, binary.cluster, binary.resident, binary.shared_bytes, device)
            for name, value in wanted.items():
                which = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                driver.call("cuFuncSetAttribute", module.function, which, value)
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
                    driver.call("cuModuleUnload", handle)


def _log(binary: Binary) -> str:
    """What the driver has to say of an image that it has refused."""
    api, log = driver.api(), bytearray(1 << 13)
    options = [api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    api.cuModuleLoadDataEx(binary.image, len(options), options, [log, len(log)])
    return log.partition(b"\0")[0].decode(errors="replace")


MODULES = Modules()
