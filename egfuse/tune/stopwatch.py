"""Executables bound to raw memory, and how long they take with a cold cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import egfuse as eg
from egfuse.extract.buffers import Buffer
from egfuse.graph.fusion import Fusion
from egfuse.graph.specialization import declared_layouts
from egfuse.ir.extents import value_of, values_of
from egfuse.runtime.arrays import NUMPY
from egfuse.runtime.arrays.library import Description
from egfuse.runtime.devices import ALIGNMENT, Block, Device
from egfuse.runtime.driver import default_stream
from egfuse.runtime.executable import Executable
from egfuse.runtime.launchers.cpu import CpuLauncher
from egfuse.runtime.launchers.cuda import CudaLauncher
from egfuse.runtime.targets import target_named
from egfuse.support.lazy import cached_property
from egfuse.tune.subject import Subject

Place = tuple[str, int]  # the role and the position of a buffer that is not scratch
_ROW = 4096
_KERNELS_PER_EVICTION = 6  # that the host can queue while a GPU does one


def nothing(*_: object) -> None:
    pass


def byte_range(buffer: Buffer, sizes: Mapping[str, int]) -> tuple[int, int]:
    return Description(buffer.dtype, values_of(buffer.shape, sizes), values_of(buffer.strides, sizes), None).byte_range


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Run:
    """An executable at fixed sizes. `scratch` gives memory of at least so many bytes."""

    def __init__(
        self, device: Device, executable: Executable, sizes: Mapping[str, int], scratch: Callable[[int], Block]
    ) -> None:
        offsets, end = {}, 0
        for buffer in (buffer for buffer in executable.buffers if buffer.role == "scratch"):
            low, high = byte_range(buffer, sizes)
            offsets[buffer] = rounded_up(end - low, ALIGNMENT)
            end = offsets[buffer] + high
        self.scratch, self.scratch_bytes = scratch(end), end
        gpu, launches = device.gpu, []
        launcher = CpuLauncher(executable, NUMPY) if gpu is None else CudaLauncher(executable, gpu, default_stream)
        for kernel in executable.kernels:
            values: list[Any] = [
                value_of(x, sizes) if not isinstance(x, Buffer)
                else self.scratch.address + offsets[x] if x in offsets
                else (x.role, 0 if x.role == "faults" else x.position)
                for x in kernel.arguments
            ]  # fmt: skip
            blocks = value_of(kernel.blocks, sizes)
            launches.append((launcher.launch(kernel, blocks) if blocks else nothing, values))

        def body(state: Any, faults: int, arguments: tuple[Any, ...]) -> None:
            places, between = {**arguments[0], ("faults", 0): faults}, arguments[1]
            for n, (launch, values) in enumerate(launches):
                if n:
                    between()
                launch(state, *[places[value] if type(value) is tuple else value for value in values])

        self.kernels, self._call, self.wait = len(launches), launcher.wrap(body), launcher.wait

    def __call__(self, places: Mapping[Place, object], between: Callable[[], object] = nothing) -> None:
        """`places` has an address for each array, and bytes for each scalar."""
        self._call((places, between))


def own_program(device: Device, fusion: Fusion) -> Run:
    """One of the tuner's tools, of fixed shapes."""
    target = target_named("cpu" if device.gpu is None else "cuda", device.gpu)
    subject = Subject("", fusion.to_json(), tuple(declared_layouts(fusion)), target, (("numerics", "strict"),))
    pipeline, request = subject.stages()
    return Run(device, pipeline.executable(request), {}, device.allocate)


Work = Callable[[Callable[[], object]], object]  # takes what to call between two kernels


class Stopwatch:
    """Before each run, a read of several times the last cache leaves it cold, and with nothing to write back.

    On a GPU the run is queued during that read, so the host is no part of the time. What the two events add is
    measured, and taken off. There a run that follows another plan's is slower by up to 2 us, eviction or not, so each
    timed run follows one of its own.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._overhead_us = device, 0.0
        self._rows = max(1, device.cache_bytes // _ROW)  # of float32: four times the cache
        fusion = Fusion()
        fusion.output(eg.max(fusion.input((self._rows, _ROW), eg.float32), axis=1))
        self._evict = self._bound(fusion, 4 * self._rows * _ROW, 4 * self._rows)
        least = self._negation(1)
        once, twice = self.medians([least, lambda between: (least(between), least(between))], 31 if self._is_gpu else 5)
        if self._is_gpu:
            self._overhead_us = min(max(0.0, 2 * once - twice), 0.9 * once)
        self.least_us = once - self._overhead_us

    @property
    def _is_gpu(self) -> bool:
        return self._device.gpu is not None

    @cached_property
    def bytes_per_us(self) -> float:
        """Read plus written, by the quicker of a copy and a kernel that streams."""
        size = 4 * self._rows * _ROW * (5 if self._is_gpu else 1)
        source, target = self._filled(size), self._filled(size)
        copy_us = self.medians([lambda _: self._device.copy(target.address, source.address, size)], 5)
        return 2 * size / min(*copy_us, *self.medians([self._negation(size // 4)], 5))

    def medians(self, works: Sequence[Work], repeats: int) -> list[float]:
        return [float(x) for x in np.median(self.times(works, repeats), axis=1)]

    def times(
        self, works: Sequence[Work], repeats: int, before: Callable[[], object] = nothing, kernels: int = 1
    ) -> NDArray[np.float64]:
        """Microseconds, by work and by repeat. The works take turns, and each round starts with another."""
        order = [(n + repeat) % len(works) for repeat in range(repeats) for n in range(len(works))]
        spans = self._spans([works[n] for n in order], before, kernels, is_split=False)
        return np.array([[span[0] for n, span in zip(order, spans, strict=True) if n == k] for k in range(len(works))])

    def kernel_times(self, work: Work, repeats: int, before: Callable[[], object], kernels: int) -> list[float]:
        return [float(x) for x in np.median(self._spans([work] * repeats, before, 2 * kernels, is_split=True), axis=0)]

    def _spans(
        self, works: Sequence[Work], before: Callable[[], object], kernels: int, is_split: bool
    ) -> list[list[float]]:
        marks: list[Any] = []
        starts = []

        def mark() -> None:
            marks.append(self._device.mark())

        for n, work in enumerate(works):
            if self._is_gpu and (n == 0 or work is not works[n - 1]):
                before()
                work(nothing)
            before()
            head_start = kernels // _KERNELS_PER_EVICTION + (3 if n == 0 else 0)  # for the host, to queue the run
            for _ in range(1 + head_start if self._is_gpu else 1):
                self._evict(nothing)
            starts.append(len(marks))
            mark()
            work(mark if is_split else nothing)
            mark()
        spans = np.maximum(np.diff(self._device.moments(marks)) - self._overhead_us, 0.1).tolist()
        return [spans[start : end - 1] for start, end in zip(starts, [*starts[1:], len(marks)], strict=True)]

    def _negation(self, count: int) -> Work:
        fusion = Fusion()
        fusion.output(-fusion.input((count,), eg.float32))
        return self._bound(fusion, 4 * count, 4 * count)

    def _bound(self, fusion: Fusion, *sizes: int) -> Work:
        run, (source, target) = own_program(self._device, fusion), map(self._filled, sizes)

        def work(_: object) -> None:
            run({("argument", 0): source.address, ("output", 0): target.address})

        work(nothing)
        return work

    def _filled(self, size: int) -> Block:
        block = self._device.allocate(size)
        self._device.fill(block.address, 1, size)
        return block
