"""How long one call takes."""

import statistics
import time
from collections.abc import Callable

from egfuse.runtime import driver
from egfuse.runtime.devices import gpu_device

_GPU_CALLS = 30
_FLUSH_BYTES = 512 << 20  # several times any L2 cache
_CPU_SECONDS, _CPU_CALLS = 0.1, 3


def on_cpu(call: Callable[[], object]) -> float:
    """The median, in microseconds."""
    seconds: list[float] = []
    end = time.perf_counter() + _CPU_SECONDS
    while (start := time.perf_counter()) < end or len(seconds) < _CPU_CALLS:
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e6


def on_gpu(call: Callable[[], object], gpu: int) -> float:
    """The median, in microseconds, for a call that works on the default stream.

    Before each call the L2 cache is overwritten. While the GPU does that the host queues the call, so the events time
    the kernels and not Python.
    """
    device, marks = gpu_device(gpu), []
    with driver.on_gpu(gpu):
        flush = device.allocate(_FLUSH_BYTES)
        for _ in range(_GPU_CALLS):
            device.fill(flush.address, 0, _FLUSH_BYTES)
            marks.append(device.mark())
            call()
            marks.append(device.mark())
        moments = device.moments(marks)
    return statistics.median(end - start for start, end in zip(moments[::2], moments[1::2], strict=True))
