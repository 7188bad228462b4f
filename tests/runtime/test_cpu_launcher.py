import ctypes
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import egfuse as eg
from egfuse.runtime.arrays.library import OpenMp
from egfuse.runtime.launchers.threads import ParallelRun
from egfuse.runtime.parallel import thread_count

X = np.random.default_rng(0).normal(size=(1031, 2048)).astype(np.float32)
KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)
FORK = ctypes.CFUNCTYPE(None, ctypes.CFUNCTYPE(None, ctypes.c_void_p), ctypes.c_void_p, ctypes.c_int, ctypes.c_int)


def row_sums():
    return eg.jit(lambda x: eg.sum(x * x, axis=1))


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    results = []
    for threads in ("1", "5"):
        monkeypatch.setenv("EGFUSE_THREADS", threads)
        results.append(row_sums()(X))
    assert len(os.listdir("/proc/self/task")) >= 5
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], (X * X).sum(1), rtol=1e-5)


def test_a_bad_number_of_threads(monkeypatch):
    monkeypatch.setenv("EGFUSE_THREADS", "0")
    with pytest.raises(eg.Error, match="EGFUSE_THREADS"):
        row_sums()(X)


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def recorder():
    """A kernel that notes its calls, and its address."""
    calls = []
    kernel = KERNEL(lambda _, first, end: calls.append((threading.get_ident(), range(first, end))))
    return calls, kernel, address_of(kernel)


@pytest.mark.parametrize(("blocks", "threads"), [(2, 2), (7, 3), (1000, 4), (2**31 - 1, 5)])
def test_each_block_runs_once(blocks, threads):
    calls, _kernel, address = recorder()
    run = ParallelRun(address, blocks, 1e3, threads, None)
    for _ in range(20):
        calls.clear()
        run(b"")
        pieces = sorted((piece.start, piece.stop) for _, piece in calls)
        assert [start for start, _ in pieces] + [blocks] == [0] + [stop for _, stop in pieces]
        assert len({thread for thread, _ in calls}) <= threads


def test_a_sleeping_helper_is_woken():
    meeting = threading.Barrier(2, timeout=20)
    kernel = KERNEL(lambda *_: meeting.wait())
    run = ParallelRun(address_of(kernel), 2, 1e3, 2, None)
    for pause in (0, 0.05):
        time.sleep(pause)
        run(b"")
    assert not meeting.broken


def test_an_openmp_that_stalls_is_left_alone_for_a_while():
    calls, _kernel, address = recorder()
    forks = []

    @FORK
    def fork(work, job, team, _):
        forks.append(team)
        work(job)
        time.sleep(0.01)

    run = ParallelRun(address, 8, 100, 2, OpenMp(address_of(fork), lambda: 3))
    for _ in range(10):
        run(b"")
    assert forks == [3, 3]
    assert sorted(block for _, piece in calls for block in piece) == sorted([*range(8)] * 10)


def test_a_slow_call_that_all_threads_worked_on_is_no_stall():
    meeting, forks = threading.Barrier(2, timeout=20), []
    kernel = KERNEL(lambda *_: (meeting.wait(), time.sleep(0.01)))

    @FORK
    def fork(work, job, team, _):
        forks.append(team)
        with ThreadPoolExecutor(team) as pool:
            list(pool.map(work, [job] * team))

    run = ParallelRun(address_of(kernel), 2, 100, 2, OpenMp(address_of(fork), lambda: 2))
    for _ in range(4):
        run(b"")
    assert len(forks) == 4


def test_tensors_use_pytorch_s_threads(monkeypatch):
    torch = pytest.importorskip("torch")
    from egfuse.runtime.arrays.torch import Torch

    monkeypatch.setenv("EGFUSE_THREADS", "2")
    assert (Torch().openmp() is not None) == torch.backends.openmp.is_available()
    np.testing.assert_array_equal(row_sums()(torch.from_numpy(X)), row_sums()(X))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity masks")
def test_the_count_follows_the_affinity_mask(monkeypatch):
    monkeypatch.delenv("EGFUSE_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert thread_count() == 1
    finally:
        os.sched_setaffinity(0, allowed)
    assert thread_count() == len(allowed)


def test_small_work_starts_no_thread_and_helpers_do_not_hold_up_the_exit():
    script = """
import os, time, numpy as np, egfuse as eg
def new_threads():
    time.sleep(0.3)  # for those that loaded a kernel to be gone
    return len(set(os.listdir("/proc/self/task")) - before)
double, small, large = eg.jit(lambda x: x + x), np.ones(10000, np.float32), np.ones(1 << 22, np.float32)
double.compile(small), double.compile(large)
before = set(os.listdir("/proc/self/task"))
double(small)
assert new_threads() == 0
double(large)
assert new_threads() == 2
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"EGFUSE_THREADS": "3"}, check=True, timeout=120)


@pytest.mark.parametrize("threads", ["1", "3"])
def test_the_most_scratch_fits_whatever_stack_a_thread_has(threads):
    """The limit is also the size of the pool's stacks."""
    script = """
import threading, numpy as np, egfuse as eg
from concurrent.futures import ThreadPoolExecutor
from egfuse.extract.machines.cpu import host_cpu
@eg.jit
def shares(x):
    weights = eg.exp(eg.sin(eg.tanh(x))) ** 1.3
    return weights / eg.sum(weights, axis=1, keepdims=True)
x = np.random.default_rng(0).random((16, host_cpu().shared_bytes_per_block // 4), np.float32)
assert "kept in scratch" in shares.compile(x).kernels[0].schedule
weights = np.exp(np.sin(np.tanh(x.astype(float)))) ** 1.3
results = [shares(x)]
threading.stack_size(128 << 10)
with ThreadPoolExecutor(2) as pool:
    results += pool.map(shares, [x, x])
for result in results:
    np.testing.assert_allclose(result, weights / weights.sum(1, keepdims=True), rtol=1e-5)
"""
    command = ["sh", "-c", 'ulimit -s 1024 && exec "$@"', "sh", sys.executable, "-c", script]
    subprocess.run(command, env=os.environ | {"EGFUSE_THREADS": threads}, check=True, timeout=120)
