"""The fusions that `--calibrate` times: between them, every cost that the model counts is the limit somewhere."""

from collections.abc import Callable, Iterator

import egfuse as eg
from egfuse.graph.fusion import Fusion
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import DType


def _softmax(x: Tensor, axis: int) -> Tensor:
    raised = eg.exp(x - eg.max(x, axis=axis, keepdims=True))
    return raised / eg.sum(raised, axis=axis, keepdims=True)


def _both_ways(x: Tensor) -> tuple[Tensor, Tensor]:
    return x - eg.mean(x, axis=1, keepdims=True), eg.sum(x, axis=0)


_PROBES: dict[str, tuple[Callable[[Tensor], Tensor | tuple[Tensor, ...]], tuple[int, ...]]] = {
    # The function, and the lengths of its rows.
    "stream": (lambda x: x + 1, (4096,)),
    "arithmetic": (lambda x: eg.sin(eg.erf(x) * eg.log1p(x * x)), (4096,)),
    "transpose": (lambda x: eg.reshape(x.T, (-1,)) + 1, (1000, 4096)),
    "row_sum": (lambda x: eg.sum(x, axis=1), (12, 1000, 1 << 19)),
    "column_sum": (lambda x: eg.sum(x, axis=0), (64, 4096)),
    "softmax": (lambda x: _softmax(x, 1), (197, 4096, 50257)),
    "column_softmax": (lambda x: _softmax(x, 0), (16384,)),
    "both_ways": (_both_ways, (768, 8192)),
}


def probes(elements: int) -> Iterator[tuple[str, Fusion]]:
    """Each probe with about `elements`, which should far exceed the cache, and with far fewer, to show latency."""
    for name, (function, lengths) in _PROBES.items():
        cases = [(elements, length, (eg.bfloat16, eg.float32)[n % 2]) for n, length in enumerate(lengths)]
        for count, length, dtype in [*cases, (elements >> 8, lengths[0], eg.float32)]:
            rows = max(2, count // length)
            yield f"{name} {rows} x {length}", _fusion(function, (rows, length), dtype)


def _fusion(function: Callable[[Tensor], Tensor | tuple[Tensor, ...]], shape: tuple[int, int], dtype: DType) -> Fusion:
    fusion = Fusion()
    results = function(eg.astype(fusion.input(shape, dtype), eg.float32))
    for result in results if isinstance(results, tuple) else (results,):
        fusion.output(eg.astype(result, dtype))
    return fusion
