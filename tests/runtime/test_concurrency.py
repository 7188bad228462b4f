"""Threads, forks, interrupts and memory over time. `pytest -m slow -s` prints the figures of the full sizes."""

import ctypes
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import egfuse as eg
from egfuse.jit import jitted
from egfuse.runtime import parallel
from egfuse.runtime.arrays import library_of
from egfuse.runtime.compilers import llvm
from egfuse.runtime.interpreter_state import compiling
from egfuse.support.lazy import cached_property
from tests.processes import finish, run, start
from tests.runtime import scenarios


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EGFUSE_CACHE_DIR", str(tmp_path))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("rounds", [1, slow(20)])
def test_eight_threads_compile_and_call_at_once(rounds):
    run(scenarios.eight_threads, rounds)


def test_a_cached_property_holds_no_lock_against_other_threads():
    together = threading.Barrier(2, timeout=60)

    class Meeting:
        @cached_property
        def place(self):
            return together.wait()

    assert sorted(scenarios.at_once(lambda _: Meeting().place, 2)) == [0, 1]


@pytest.mark.parametrize(("count", "targets"), [(2, ["cpu"]), slow(20, ["cpu", "sm_90"])])
def test_a_child_forked_during_another_threads_work_compiles_and_calls(count, targets):
    run(scenarios.forks_at_any_moment, count, targets)


def test_a_child_forked_before_that_work_could_end_repeats_calls_and_is_refused_more():
    assert "forked while another thread was compiling" in run(scenarios.a_fork_that_cannot_wait)


@pytest.mark.parametrize("steps", [30, slow(3000)])
def test_ctrl_c_stops_each_stage_within_a_second(steps):
    print(run(scenarios.interrupts_in_each_stage, steps))


@pytest.mark.parametrize(("target", "name"), [("sm_90", "compile_cuda"), slow("cpu", "emit_object")])
def test_a_process_may_end_as_it_likes_after_ctrl_c(target, name):
    finish(start(scenarios.an_exit_while_a_compiler_is_still_at_work, target, name), status=130)


@pytest.mark.slow
def test_ctrl_c_at_any_moment_leaves_the_compiler_right():
    print(run(scenarios.interrupts_at_any_moment, 300))


def test_an_interrupt_does_not_wait_for_native_calls_and_none_follows_them(monkeypatch):
    monkeypatch.setenv("EGFUSE_THREADS", "2")
    begun, may_end = [], threading.Event()

    @parallel.interruptible
    def native(item):
        begun.append(threading.current_thread())
        may_end.wait(60)

    def work():
        parallel.map_distinct(lambda item: (native(item), native(item)), range(5))

    assert scenarios.interrupted(work, lambda: len(begun) == 2) is not None
    assert all(thread.is_alive() for thread in begun)
    may_end.set()
    for thread in list(begun):
        thread.join()
    assert len(begun) == 2


def test_an_interrupt_in_a_finalizer_is_not_lost():
    class Dying:
        def __del__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), compiling():
        Dying()
        for _ in range(6000):
            time.sleep(0.01)


def test_of_several_errors_the_first_items_is_raised(monkeypatch):
    monkeypatch.setenv("EGFUSE_THREADS", "2")

    def fail(item):
        time.sleep(0.02 * (item == 0))
        raise ValueError(item)

    with pytest.raises(ValueError, match="0"):
        parallel.map_distinct(fail, [0, 1])


@pytest.mark.parametrize("count", [6000, slow(100_000)])
def test_memory_is_flat_over_calls(count):
    print(grown := float(run(scenarios.many_calls, count)), "MB")
    assert grown < 0.3


def test_a_jit_dies_with_the_last_of_its_kernels():
    image = llvm.compile_cpu("define i32 @seven() { ret i32 7 }")
    kept, jits = llvm.load_cpu(image, "seven"), weakref.WeakSet()
    for _ in range(4 * llvm._LOADS_A_JIT):
        llvm.load_cpu(image, "seven")
        jits.update(jit for _, jit in llvm._unused)
    assert len(jits) <= 3 and ctypes.CFUNCTYPE(ctypes.c_int32)(kept.address)() == 7


def test_code_and_its_constants_are_loaded_near_each_other():
    assert run(scenarios.a_load_into_a_scattered_address_space) == "8\n"


def test_a_function_forgets_its_oldest_programs(monkeypatch):
    monkeypatch.setattr(jitted, "_MOST_PROGRAMS", 2)
    f = eg.jit(lambda x, text: x * len(text))
    programs = [weakref.ref(f.compile(scenarios.X, text).fusion) for text in "abcd"]
    gc.collect()
    assert [program() is not None for program in programs] == [False, False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["programs", "static values", "specializations"])
def test_memory_is_bounded_over_compilations(kind):
    print(printed := run(scenarios.many_compilations, 2000, kind))
    assert float(printed.split()[-1]) < 5


def two_threads_meet_pytorch():
    import torch

    barrier = threading.Barrier(2)

    def find(kind):
        barrier.wait()
        return library_of(kind)

    first, second = ThreadPoolExecutor(2).map(find, [torch.Tensor, torch.nn.Parameter])
    assert first is second


def test_threads_that_meet_an_array_library_at_once_get_the_same_one():
    """Or a call on a GPU refuses a tensor beside a parameter, as being of another library."""
    child = start(two_threads_meet_pytorch)
    _, errors = child.communicate(timeout=120)
    assert child.returncode == 0, errors
