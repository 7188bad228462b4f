"""`egfuse run` on a driver whose memory is the host's, and whose every kernel negates 64 floats."""

import ctypes
import sys
from contextlib import suppress

import numpy as np
import pytest
from cuda.bindings import driver as bindings

import egfuse as eg
from egfuse.cli import main
from egfuse.runtime import driver
from egfuse.runtime.devices import gpu_device
from egfuse.runtime.launchers import cuda, faults, modules
from egfuse.runtime.transfer import to_gpu, to_numpy
from tests.conftest import has_gpu
from tests.runtime.test_cuda_launcher import OK, Driver


def like_the_real_one(method):
    """With no GPU, the real binding still checks its arguments, before it finds that there is no driver."""

    def checked(self, *arguments):
        assert self.context(), f"{method.__name__} needs a context"
        if not has_gpu():
            with suppress(RuntimeError):
                getattr(bindings, method.__name__)(*arguments)
        return method(self, *arguments)

    return checked


class Gpu(Driver):
    def __init__(self):
        super().__init__()
        self.blocks, self.events, self.milliseconds, self.sign, self.waited = [], {}, 0.0, -1, False

    def require_allocated(self, address, size):
        assert any(0 <= address - block.ctypes.data <= block.size - size for block in self.blocks)

    @like_the_real_one
    def cuMemAlloc(self, size):
        assert size > 0
        if size + sum(block.size for block in self.blocks) > self.room:
            return bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self.blocks.append(np.empty(size, np.uint8))
        return OK, bindings.CUdeviceptr(self.blocks[-1].ctypes.data)

    @like_the_real_one
    def cuMemFree(self, address):
        assert self.waited
        self.blocks = [block for block in self.blocks if block.ctypes.data != address]
        return (OK,)

    @like_the_real_one
    def cuMemcpyHtoD(self, target, source, size):
        self.require_allocated(target, size)
        ctypes.memmove(target, source, size)
        return (OK,)

    @like_the_real_one
    def cuMemcpyDtoH(self, target, source, size):
        self.require_allocated(source, size)
        ctypes.memmove(target, source, size)
        return (OK,)

    @like_the_real_one
    def cuMemsetD8Async(self, target, value, size, stream):
        self.require_allocated(target, size)
        self.milliseconds += 1
        return (OK,)

    @like_the_real_one
    def cuEventCreate(self, flags):
        self.events[len(self.events) + 1] = None
        return OK, bindings.CUevent(len(self.events))

    @like_the_real_one
    def cuEventRecord(self, event, stream):
        assert stream == self.launches[-1].stream
        self.events[int(event)], self.waited = self.milliseconds, False
        return (OK,)

    @like_the_real_one
    def cuStreamSynchronize(self, stream):
        self.waited = True
        return (OK,)

    @like_the_real_one
    def cuEventElapsedTime(self, start, end):
        assert self.waited
        return OK, self.events[int(end)] - self.events[int(start)]

    def cuLaunchKernel(self, *arguments):
        status = super().cuLaunchKernel(*arguments)
        x, y = (np.ctypeslib.as_array((ctypes.c_float * 64).from_address(p)) for p in self.launches[-1].words[:2])
        y[:] = self.sign * x
        self.milliseconds += 0.004
        return status


@pytest.fixture
def gpu(monkeypatch):
    fake = Gpu()
    monkeypatch.setattr(driver, "api", lambda: fake)
    monkeypatch.setattr(cuda, "MODULES", modules.Modules())
    monkeypatch.setattr(cuda, "FAULTS", faults.Faults())
    monkeypatch.setattr(driver, "_CONTEXTS", {})
    monkeypatch.setitem(sys.modules, "cupy", None)
    caches = driver.attribute, driver.primary_context, gpu_device
    for cached in caches:
        cached.cache_clear()
    yield fake
    for cached in caches:
        cached.cache_clear()


@pytest.fixture
def negation(tmp_path):
    fusion = eg.Fusion()
    x = fusion.input((64,), eg.float32)
    fusion.output(-x)
    fusion.output(eg.broadcast_to(x[3:], (2, 61)))
    fusion.save(tmp_path / "f.json")
    return str(tmp_path / "f.json")


@pytest.mark.parametrize("options", [[], ["--validate", "--emit", "ptx"]])
def test_runs_on_the_gpu_and_times_only_its_kernels(gpu, negation, capsys, options):
    assert main(["run", negation, *options]) == 0
    printed = capsys.readouterr().out
    assert "on cuda\n" in printed and "  right: " in printed and "4.0 us a call, 512 bytes" in printed
    assert len(gpu.launches) > 30 and len(gpu.blocks) == 3  # x, the result, and what flushes the cache
    assert len(gpu.events) == 60 and not gpu.thread.contexts


def test_a_wrong_kernel_fails(gpu, negation, capsys):
    gpu.sign = 1
    assert main(["run", negation]) == 1
    assert capsys.readouterr().err.startswith("egfuse: wrong: output 'out0' is outside its bounds in 64 of 64")


def test_spare_memory_is_given_back_before_running_out_is_an_error(gpu):
    f, x, gpu.room = eg.jit(lambda x: -x), to_gpu(np.ones(64, np.float32), 0), 600
    other = to_gpu(np.ones(80, np.float32), 0)
    with pytest.raises(eg.Error, match=r"cannot allocate 256 bytes on cuda:0.*OUT_OF_MEMORY"):
        f(x)
    del other
    assert (to_numpy(f(x)) == -1).all()


def test_arrays_keep_their_strides_and_their_memory(gpu):
    x = np.arange(60, dtype=np.float32).reshape(6, 10)
    views = [x, x + 1, x.T, x[::-2, 1::3], np.broadcast_to(x[0], (3, 10)), x[:0], np.asarray(x[1, 1])]
    for view, copy in zip(views, [to_gpu(view, 0) for view in views], strict=True):
        np.testing.assert_array_equal(to_numpy(copy), view, strict=True)
        assert not view.size or to_numpy(copy).strides == view.strides
