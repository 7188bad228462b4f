"""Times kernels with a cold cache."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import egfuse as eg
from egfuse.graph.fusion import Fusion
from egfuse.runtime.devices import Block, Device
from egfuse.support.lazy import cached_property
from egfuse.tune.raw_calls import nothing, own_program

_ROW = 4096
_KERNELS_PER_EVICTION = 6  # that the host can queue while a GPU flushes its cache once

Work = Callable[[Callable[[], object]], object]  # takes what to call between two kernels


class Stopwatch:
    """Before each run, it reads several times the size of the last-level cache, which leaves that cold and clean.

    On a GPU the run is queued during that read, so the host is no part of the time. What the two events add is
    measured, and taken off. A run that follows another plan's is slower by up to 2 us even after that read, so each
    timed run follows an untimed one of the same plan.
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
