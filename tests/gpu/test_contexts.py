"""Calls in a context other than the primary one, and on a share of the GPU."""

import ctypes

import numpy as np
import pytest
import torch

import egfuse as eg
from egfuse.runtime import driver
from egfuse.runtime.transfer import to_gpu, to_numpy


def softmax_of_columns(x):
    e = eg.exp(x - eg.max(x, axis=0, keepdims=True))
    return e / eg.sum(e, axis=0, keepdims=True)


def green_context(multiprocessors):
    return torch.cuda.green_contexts.GreenContext.create(num_sms=multiprocessors, device_id=0)


def check_after_slow_work(softmax, x):
    for _ in range(3):
        fresh = torch.zeros_like(x)
        torch.cuda._sleep(10**8)
        torch.testing.assert_close(softmax(fresh.copy_(x)), x.softmax(0))


@pytest.mark.parametrize("front_end", ["torch.compile", "jit"])
def test_share_of_a_gpu(front_end):
    """With few multiprocessors, as under MIG or MPS, the largest clusters do not fit."""
    softmax = (
        eg.jit(softmax_of_columns) if front_end == "jit" else torch.compile(lambda x: x.softmax(0), backend="egfuse")
    )
    x = torch.randn(8192, 4096, device="cuda")
    for multiprocessors in (16, 8, 64):  # a new context may get the handle of one that was destroyed
        check_after_slow_work(softmax, x)
        context = green_context(multiprocessors)
        torch.cuda.synchronize()
        context.set_context()
        try:
            assert driver.machine(0).multiprocessors == multiprocessors
            check_after_slow_work(softmax, x)
        finally:
            context.pop_context()
        torch.cuda.synchronize()
        del context


def test_stream_of_a_green_context():
    softmax, x, context = eg.jit(softmax_of_columns), torch.randn(8192, 4096, device="cuda"), green_context(16)
    check_after_slow_work(softmax, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(context.Stream()):
        check_after_slow_work(softmax, x)
    torch.cuda.synchronize()


def test_contexts_that_the_caller_makes_and_destroys():
    take, table = eg.jit(lambda x, i: eg.take(x, i, axis=0) + 1), np.arange(8, dtype=np.float32)
    x, good, bad = (to_gpu(array, 0) for array in (table, np.array([3]), np.array([8])))
    out, handle = to_gpu(table[:1], 0), ctypes.c_void_p()
    for _ in range(2):
        assert ctypes.CDLL("libcuda.so.1").cuCtxCreate_v2(ctypes.byref(handle), 0, 0) == 0
        try:
            assert to_numpy(take(x, good, out=out)) == 4
            with pytest.raises(IndexError):
                take(x, bad, out=out)
                eg.synchronize()
        finally:
            driver.call("cuCtxDestroy", handle.value)
    assert to_numpy(take(x, good)) == 4
