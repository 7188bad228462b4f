"""Pooling, as one view of the input for each place in the window."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import egfuse as eg
from egfuse.graph.tensor import Tensor
from egfuse.ir import index
from egfuse.ir.dtypes import DType
from egfuse.ir.index import Index
from egfuse.ir.terms import Shape, coordinates
from egfuse.support.errors import Error
from egfuse.torch.ops.movement import along
from egfuse.torch.ops.table import Result, convert, row, viewed

_LARGEST_WINDOW = 25  # the code grows with it

Window = Sequence[Sequence[int]]


def _window(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    """The size, the stride and the padding, each for both axes."""
    pairs = [
        ([value] if isinstance(value, int) else list(value)) * 2 for value in (size, stride or size, padding, dilation)
    ]
    if not x.dtype.is_float or pairs[3][:2] != [1, 1] or math.prod(pairs[0][:2]) > _LARGEST_WINDOW:
        raise Error(f"only floats are pooled, in windows of at most {_LARGEST_WINDOW} elements with no dilation")
    return [pair[:2] for pair in pairs[:3]]


def _places(x: Tensor, shape: Shape, window: Window, outside: float) -> Iterator[tuple[int, int, Tensor]]:
    """For each place in the window, what every window has there."""
    size, stride, padding = window
    *outer, i, j = coordinates(x.ndim)
    reach = [(shape[a] - 1) * stride[a] + size[a] - padding[a] for a in (-2, -1)]
    widths = [(padding[a], index.maximum(0, reach[a] - x.shape[a])) for a in (-2, -1)]
    padded = eg.pad(x, [(0, 0)] * len(outer) + widths, constant_values=outside)
    for down, across in itertools.product(*map(range, size)):
        yield down, across, viewed(padded, shape, (*outer, i * stride[0] + down, j * stride[1] + across))


def _covering(pooled: Tensor, shape: Shape, window: Window, outside: int) -> Iterator[tuple[int, int, Tensor]]:
    """For each of the few windows that may cover an element, how many strides it is before the last, and its value."""
    size, stride, padding = window
    *outer, i, j = coordinates(len(shape))
    earlier = [(size[a] - 1) // stride[a] for a in (-2, -1)]
    last = [(shape[a] - 1 + padding[a]) // stride[a] for a in (-2, -1)]
    widths = [(earlier[a], index.maximum(0, last[a] + 1 - pooled.shape[a])) for a in (-2, -1)]
    padded = eg.pad(pooled, [(0, 0)] * len(outer) + widths, constant_values=outside)
    for down, across in itertools.product(range(earlier[0] + 1), range(earlier[1] + 1)):
        at = (*outer, (i + padding[0]) // stride[0] + down, (j + padding[1]) // stride[1] + across)
        yield earlier[0] - down, earlier[1] - across, viewed(padded, shape, at)


def _place_dtype(x: Tensor) -> DType:
    area = x.shape[-2] * x.shape[-1]
    return eg.int32 if isinstance(area, int) and area * _LARGEST_WINDOW < 2**31 else eg.int64


@row("max_pool2d_with_indices")
def _max_pool(
    out: Result, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    size, stride, padding = _window(x, size, stride, padding, dilation)
    top, left = (along(x.ndim + a, out.shape[a], x.ndim) * stride[a] - padding[a] for a in (-2, -1))
    best = eg.full(out.shape, -math.inf, dtype=x.dtype)
    # As in PyTorch: the first of equal values, the last NaN, and the first place inside if all are -inf.
    place = convert(eg.maximum(-top, 0) * x.shape[-1] + eg.maximum(-left, 0), _place_dtype(x))
    for down, across, value in _places(x, out.shape, (size, stride, padding), -math.inf):
        wins = (value > best) | eg.isnan(value)
        best, place = eg.where(wins, value, best), eg.where(wins, down * x.shape[-1] + across, place)
    return best, place + (top * x.shape[-1] + left)


@row("max_pool2d_with_indices_backward")
def _max_pool_backward(
    out: Result, dy: Tensor, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, _: bool, places: Tensor
) -> Tensor:
    """Each element asks the few windows that cover it whether it won, so nothing is scattered."""
    window, places = _window(x, size, stride, padding, dilation), convert(places, _place_dtype(x))
    here = convert(along(x.ndim - 2, x.shape[-2], x.ndim) * x.shape[-1] + eg.arange(x.shape[-1]), places.dtype)
    winners, gradients = (
        _covering(places, x.shape, window, -1),
        _covering(convert(dy, out.dtype.computed), x.shape, window, 0),
    )
    shares = [eg.where(winner == here, share, 0) for (*_, winner), (*_, share) in zip(winners, gradients, strict=True)]
    return convert(sum(shares[1:], shares[0]), out.dtype)


def _divisor(x: Tensor, pooled: Shape, window: Window, counts_padding: bool, given: int | None) -> Tensor:
    """A window that hangs over the padding's end is cut there."""
    counts = []
    for axis, size, stride, padding in zip((-2, -1), *window, strict=True):
        start, margin = along(axis + 2, pooled[axis], 2) * stride - padding, padding * counts_padding
        counts.append(eg.minimum(start + size, x.shape[axis] + margin) - eg.maximum(start, -margin))
    return convert(counts[0] * counts[1] if given is None else given, x.dtype.computed)


@row("avg_pool2d")
def _average_pool(
    out: Result, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
    counts_padding: bool = True, divisor: int | None = None,
) -> Tensor:  # fmt: skip
    window = _window(x, size, stride, padding, 1)
    values = [value for *_, value in _places(convert(x, out.dtype.computed), out.shape, window, 0)]
    return convert(sum(values[1:], values[0]) / _divisor(x, out.shape, window, counts_padding, divisor), out.dtype)


@row("avg_pool2d_backward")
def _average_pool_backward(
    out: Result, dy: Tensor, x: Tensor, size: Any, stride: Any, padding: Any, _: bool, *counting: Any
) -> Tensor:
    size, stride, padding = window = _window(x, size, stride, padding, 1)
    rows, columns = ((along(a + 2, x.shape[a], 2) + padding[a]) % stride[a] for a in (-2, -1))
    share = convert(dy, out.dtype.computed) / _divisor(x, dy.shape, window, *counting)
    shares = [
        eg.where((rows + up * stride[0] < size[0]) & (columns + back * stride[1] < size[1]), value, 0)
        for up, back, value in _covering(share, x.shape, window, 0)
    ]
    return convert(sum(shares[1:], shares[0]), out.dtype)


def _tiles(whole: Shape, pooled: Shape) -> tuple[Index, ...]:
    """The shape in which axes -3 and -1 run within a window."""
    extents = [extent for extent in (*whole[-2:], *pooled[-2:]) if isinstance(extent, int) and extent]
    if len(extents) < 4 or extents[0] % extents[2] or extents[1] % extents[3]:
        raise Error("the windows do not tile the image evenly")
    return (*pooled[:-1], extents[0] // extents[2], extents[3], extents[1] // extents[3])


@row("_adaptive_avg_pool2d")
def _adaptive_average_pool(out: Result, x: Tensor, size: Any) -> Tensor:
    return eg.mean(eg.reshape(x, _tiles(x.shape, out.shape)), (-3, -1))


@row("_adaptive_avg_pool2d_backward")
def _adaptive_average_pool_backward(out: Result, dy: Tensor, x: Tensor) -> Tensor:
    tiles = _tiles(x.shape, dy.shape)
    return eg.reshape(eg.broadcast_to(dy[..., None, :, None] / (tiles[-3] * tiles[-1]), tiles), out.shape)
