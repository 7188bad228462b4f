"""All that CUDA graphs ask of the driver and of `torch.cuda`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from egfuse.runtime import driver
from egfuse.runtime.launchers import faults
from egfuse.torch.nodes import is_plain

KINDS = ("cuda",)  # of the devices that have graphs

_IDLE_STREAMS: defaultdict[int, list[Any]] = defaultdict(list)  # by GPU


def current_stream(device: torch.device) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device.index))


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def can_capture(device: torch.device) -> bool:
    """A graph's kernels run in the context of the stream that captured them, which is the primary one."""
    return driver.context_of(device.index, lambda: current_stream(device)).is_primary


def total_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def release_cached_memory() -> None:
    torch.cuda.empty_cache()


def raise_failed_checks() -> None:
    """As every call of a program does before it launches."""
    faults.FAULTS.raise_failed()


class Recording:
    """The launches of one function. All that it allocates is in a pool that nothing else uses.

    It has a stream to itself as long as it lives. cuBLAS keeps a workspace for each stream, which the graph goes on
    using, and PyTorch frees that workspace when any graph that was captured on the stream is destroyed.

    Replays run on the caller's stream, and the allocator must be told so. With expandable segments it would otherwise
    wait only for the capturing stream before it unmaps a dead graph's pool, which a queued replay may still use.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._idle = device, _IDLE_STREAMS[device.index]
        self._graph: Any = torch.cuda.CUDAGraph()
        self._stream = self._idle.pop() if self._idle else _new_stream(device)
        self._in_pool: torch.Tensor | None = None  # freed with the graph, which makes the allocator wait for replays
        self.bytes = 0  # of its pool

    def capture(self, function: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """Calls `function`, whose launches are recorded and not run."""
        caller, before = torch.cuda.current_stream(self._device), torch.cuda.memory_reserved(self._device)
        # Beginning a capture resets the generator's state on the GPU, which other graphs' replays read.
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                with torch.inference_mode(False):  # that state must stay writable outside this mode
                    self._graph.capture_begin(capture_error_mode="relaxed")  # other threads may use CUDA meanwhile
                try:
                    results = function()
                    self._in_pool = torch.empty(1, device=self._device)
                finally:
                    self._graph.capture_end()
        finally:
            caller.wait_stream(self._stream)
        self.bytes = max(0, torch.cuda.memory_reserved(self._device) - before)
        for each in (self._in_pool, *results):  # a result that is lent may outlive the graph
            if is_plain(each) and each.is_cuda:
                each.record_stream(caller)
        return results

    def replay(self) -> None:
        """On the current stream."""
        self._graph.replay()

    def __del__(self) -> None:
        self._in_pool = self._graph = None  # before another graph can take the stream
        if hasattr(self, "_stream"):
            self._idle.append(self._stream)


def _new_stream(device: torch.device) -> Any:
    """`torch.cuda.Stream()` would give one of a few that everybody shares."""
    with driver.in_context(driver.primary_context(device.index)):
        handle = driver.call("cuStreamCreate", int(driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING))
    return torch.cuda.ExternalStream(int(handle), device)  # type: ignore[no-untyped-call]
