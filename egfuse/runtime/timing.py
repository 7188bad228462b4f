"""How long one call takes."""

import statistics
import time
from collections.abc import Callable

from egfuse.runtime import driver
from egfuse.runtime.arrays.device import Memory
from egfuse.runtime.driver import STREAM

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
    """The median, in microseconds, for a call that works on `STREAM`.

    Before each call the L2 cache is overwritten. While the GPU does that the host queues the call, so the events time
    the kernels and not Python.
    """
    with driver.on_gpu(gpu):
        flush = Memory(gpu, _FLUSH_BYTES)
        pairs = [(driver.call("cuEventCreate", 0), driver.call("cuEventCreate", 0)) for _ in range(_GPU_CALLS)]
        for start, end in pairs:
            driver.call("cuMemsetD8Async", flush.address, 0, _FLUSH_BYTES, STREAM)
            driver.call("cuEventRecord", start, STREAM)
            call()
            driver.call("cuEventRecord", end, STREAM)
        driver.call("cuStreamSynchronize", STREAM)
        milliseconds = [float(driver.call("cuEventElapsedTime", start, end)) for start, end in pairs]
        for pair in pairs:
            for event in pair:
                driver.call("cuEventDestroy", event)
    return statistics.median(milliseconds) * 1e3
