"""Each library's arrays, on a stream other than the default, while the kernel that makes their values has yet to run.

Every kernel is loaded before the stream is stalled, since loading one may wait for the GPU.
"""

import os

import numpy as np
import pytest
import torch

import egfuse as eg

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
A_WHILE = 1_000_000_000  # cycles: about 0.5 s
SHAPE = (2048, 1024)
COUNT = SHAPE[0] * SHAPE[1]

sum_and_negate = eg.jit(lambda x: (eg.sum(x), -x))  # two kernels, with scratch between them


class Torch:
    kind = torch.Tensor

    def __init__(self):
        self.stream = torch.cuda.Stream()

    def current(self):
        return torch.cuda.stream(self.stream)

    def zeros(self):
        return torch.zeros(SHAPE, device="cuda")

    def to_numpy(self, array):
        return array.cpu().numpy()


class CuPy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.kind, self.own = self.cupy.ndarray, self.cupy.cuda.Stream(non_blocking=True)
        self.stream = torch.cuda.ExternalStream(self.own.ptr)

    def current(self):
        return self.own

    def zeros(self):
        return self.cupy.zeros(SHAPE, "float32")

    def to_numpy(self, array):
        return array.get()


class Foreign:
    """An array that has only the DLPack protocol."""

    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self._array = array

    def __dlpack__(self, **keywords):
        return self._array.__dlpack__(**keywords)


@pytest.fixture(params=[Torch, CuPy])
def library(request):
    return request.param()


def late_ones(library, use):
    """Zeros that become ones after a while. `use` is first called on them, to compile and load all it needs."""
    x = library.zeros()
    x += 0
    use(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(library.stream):
        torch.cuda._sleep(A_WHILE)
    x += 1
    assert not library.stream.query()
    return x


def test_a_call_is_queued_behind_its_stream_and_does_not_wait(library):
    with library.current():
        x = late_ones(library, sum_and_negate)
        summed, negated = sum_and_negate(x)
        assert not library.stream.query()
        assert type(summed) is type(negated) is library.kind
        assert library.to_numpy(summed) == COUNT and (library.to_numpy(negated) == -1).all()


def test_a_call_on_the_wrong_stream_would_be_seen(library):
    """The control: the same call, on the default stream, runs ahead of the producer."""
    sum_and_negate(library.zeros())  # so that the default stream's pool has the memory
    with library.current():
        x = late_ones(library, sum_and_negate)
    summed, _ = sum_and_negate(x)
    torch.cuda.synchronize()
    assert library.to_numpy(summed) == 0


def test_out_and_an_overlap_are_ordered_too(library):
    shift = eg.jit(lambda x: {"y": [x[:-1] + x[1:]]})
    with library.current():
        x = late_ones(library, lambda x: shift(x, out={"y": [x[1:]]}))
        shift(x, out={"y": [x[1:]]})
        found = library.to_numpy(x)
    assert (found[0] == 1).all() and (found[1:] == 2).all()


def test_any_dlpack_array_is_read_after_its_producer(library):
    with library.current():
        x = late_ones(library, lambda x: sum_and_negate(Foreign(x)))
        summed, negated = sum_and_negate(Foreign(x))
    assert summed.item() == COUNT and (negated == -1).all()


def test_cupy_views_and_strides():
    cupy = pytest.importorskip("cupy")
    fusion = eg.Fusion()
    x = fusion.input(SHAPE, eg.float32)
    fusion.output(x[1:].T)
    fusion.output(-x, strides=(1, 2048))
    x = cupy.arange(COUNT, dtype="float32").reshape(SHAPE)
    view, negated = eg.compile(fusion)(x)
    assert (view.data.ptr, view.strides, negated.strides) == (x.data.ptr + 4096, (4, 4096), (4, 8192))
    np.testing.assert_array_equal(negated.get(), -x.get())


def test_a_graph_that_cupy_captured_keeps_its_scratch():
    library = CuPy()
    with library.current():
        x = library.zeros() + 1
        sum_and_negate(x)
        library.own.begin_capture()
        summed, negated = sum_and_negate(x)
        graph = library.own.end_capture()
        later = [library.cupy.full(1 << n, 7, "uint8") for n in range(9, 20) for _ in range(4)]
        for _ in range(2):
            graph.launch()
        assert summed.get() == COUNT and (negated.get() == -1).all() and all((each.get() == 7).all() for each in later)


def test_jax_whose_producer_is_still_running():
    """JAX never works on the default stream. Each round has new values, so that none is found in old memory."""
    jax = pytest.importorskip("jax")
    f = eg.jit(lambda x: (eg.sum(x), x.T, eg.astype(x, eg.bfloat16)))

    @jax.jit
    def slowly(means, value):
        y = means * len(means) * value
        for _ in range(12):
            y = jax.numpy.matmul(y, means, precision="highest")
        return y[: SHAPE[0], : SHAPE[1]]

    means = jax.numpy.full((8192, 8192), 1 / 8192, "float32")
    f(slowly(means, 0.0))
    for value in (1.0, 2.0, 4.0):
        x = slowly(means, value)
        assert not x.is_ready()
        summed, transposed, narrow = f(x)
        assert isinstance(summed, jax.Array) and summed.device == means.device and float(summed) == value * COUNT
        assert transposed.shape == SHAPE[::-1] and (np.asarray(transposed) == value).all()
        assert narrow.dtype == jax.numpy.bfloat16 and (np.asarray(narrow) == value).all()
