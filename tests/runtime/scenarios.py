"""What the tests of threads, forks, interrupts, memory and the cache run in processes of their own."""

import ctypes
import faulthandler
import gc
import mmap
import os
import random
import resource
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import egfuse as eg
from egfuse.runtime import cache, forks
from egfuse.runtime.transfer import to_gpu, to_numpy
from tests.processes import resident_mb

X = np.random.default_rng(0).integers(-9, 9, (12, 40)).astype(np.float32)


def centred(xp, x, k):
    """Exact in any order, and another kernel for each `k`."""
    return x * k - xp.sum(x, axis=1, keepdims=True)


def compile_and_check(k, x=X, **options):
    f = eg.jit(lambda x: centred(eg, x, k), **options)
    assert np.array_equal(f(x), centred(np, x, k))
    return f


def at_once(work, threads=8):
    together = threading.Barrier(threads)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda number: (together.wait(), work(number))[1], range(threads)))


def eight_threads(rounds):
    """The process is new, so they also import the stages at once."""
    sys.setswitchinterval(1e-4)
    os.environ["EGFUSE_THREADS"] = "3"
    large = np.tile(X, (64, 32))
    shared = {target: eg.jit(lambda x, a: centred(eg, x, a), target=target) for target in ("cpu", "sim")}
    take = eg.jit(lambda x, index: eg.take(x, index, axis=0))

    def work(number):
        target = ("cpu", "sim")[number % 2]
        for round_ in range(rounds):
            x, a = X[: 12 - (number // 4 + round_) % 9] + number, float(number + round_)
            assert np.array_equal(shared[target](x, a), centred(np, x, a))
            compile_and_check(8 * round_ + number + 2, target=target)
            for _ in range(10):
                assert np.array_equal(shared["cpu"](large, a), centred(np, large, a))
                try:
                    assert np.array_equal(take(X, np.array([8 + number])), X[[8 + number]])
                except eg.Error:
                    assert 8 + number >= len(X)

    at_once(work)
    assert gc.isenabled()


def in_a_child(work):
    """The child ends as a program does, by taking its interpreter apart."""
    warnings.filterwarnings("ignore", ".*fork")
    if (child := os.fork()) == 0:
        signal.alarm(200)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


def forks_at_any_moment(count, targets):
    """The first fork meets the other thread's imports, and the rest its compilations and its calls."""
    os.environ["EGFUSE_THREADS"], forks.PATIENCE_S = "2", 200
    large, is_over, chance = np.tile(X, (64, 32)), threading.Event(), random.Random(0)
    is_between = threading.Lock()

    def compile_for(target, k):
        if target == "cpu":
            compile_and_check(k, large)(large)
        else:
            assert eg.jit(lambda x: centred(eg, x, k), target=target).compile(X).kernels

    def disturb():
        for k in range(2, 10**6):
            with is_between:  # which lets the child have the processor
                if is_over.is_set():
                    return
            compile_for(targets[k % len(targets)], k)

    def child():
        assert gc.isenabled()
        for target in targets:
            compile_for(target, -number - 2)

    os.register_at_fork(after_in_parent=is_between.acquire)
    (thread := threading.Thread(target=disturb)).start()
    for number in range(count):  # noqa: B007
        time.sleep(chance.uniform(0.05, 0.4))
        in_a_child(child)
        is_between.release()
    is_over.set()
    thread.join()


def a_fork_that_cannot_wait():
    from egfuse.runtime.compilers import llvm

    os.environ["EGFUSE_THREADS"], forks.PATIENCE_S = "2", 0.01
    large, has_begun, may_end = np.tile(X, (64, 32)), threading.Event(), threading.Event()
    earlier, machine = compile_and_check(2, large), llvm._machine
    llvm._machine = lambda *arguments: (has_begun.set(), may_end.wait(), machine(*arguments))[2]

    def child():
        assert gc.isenabled() and np.array_equal(earlier(large), centred(np, large, 2))
        try:
            compile_and_check(4)
        except eg.Error as error:
            print(error)

    (thread := threading.Thread(target=compile_and_check, args=(3,))).start()
    has_begun.wait()
    in_a_child(child)
    may_end.set()
    thread.join()


def chain(steps, salt=0):
    fusion = eg.Fusion()
    y = x = fusion.input((1024, 1024), eg.float32)
    for step in range(steps):
        y = eg.tanh(y * (1 + salt + step / steps)) + x
    fusion.output(y)
    return fusion


def interrupted(work, is_due):
    """The processor time that `work` takes to stop, after `is_due()`; None if it was done before."""
    sent, is_over = [], threading.Event()

    def watch():
        while not is_over.wait(0.001):
            if is_due():
                sent.append(time.process_time())
                os.kill(os.getpid(), signal.SIGINT)
                return

    signal.signal(signal.SIGINT, signal.default_int_handler)
    watcher = threading.Thread(target=watch)
    try:
        watcher.start()
        work()
        is_over.set()
        watcher.join()
        time.sleep(5 if sent else 0)  # one that a finalizer has dropped comes again
    except KeyboardInterrupt:
        return time.process_time() - sent[0]
    assert not sent, "the interrupt was lost"
    return None


def is_running(names):
    """Whether some thread is inside each of these functions."""
    stacks = (traceback.walk_stack(frame) for frame in sys._current_frames().values())
    return any(set(names) <= {frame.f_code.co_name for frame, _ in stack} for stack in stacks)


STAGES = {
    "importing egglog": ("cpu", "cuda", ["_import_egglog"]),
    "egglog": ("cpu", "cuda", ["saturate", "step"]),
    "planning": ("cpu", "cuda", ["cheapest"]),
    "lowering": ("cpu", "cuda", ["lower"]),
    "LLVM": ("cpu", "cuda", ["emit_object"]),
    "NVRTC": ("sm_90", "cuda", ["compile_cuda"]),
}


def interrupts_in_each_stage(steps):
    for salt, (stage, (target, emit, names)) in enumerate(STAGES.items()):
        for attempt in range(20):  # a stage of a few milliseconds may pass between two looks of the watcher
            fusion = chain(steps, salt + attempt * len(STAGES))
            seconds = interrupted(lambda: eg.compile(fusion, target=target, emit=emit), lambda: is_running(names))  # noqa: B023
            if seconds is not None:
                break
        assert seconds is not None, f"{stage} was never interrupted"
        print(f"{stage}: {seconds:.3f} s")
        assert seconds < 1 and gc.isenabled()
        compile_and_check(salt + 2)


def an_exit_while_a_compiler_is_still_at_work(target, name):
    """The interrupt comes while NVRTC would be parsing its first kernel, or LLVM is in the middle of its own."""
    begun = []

    def is_due():
        if not begun and is_running([name]):
            begun.append(time.process_time())
        return begun and time.process_time() > begun[0] + 0.06

    assert interrupted(lambda: eg.compile(chain(150), target=target), is_due) < 1
    sys.exit(130)


def interrupts_at_any_moment(count):
    chance, slowest, kept = random.Random(0), 0, []  # terms that die outside a compilation can swallow an interrupt
    for k in range(2, count + 2):
        due = time.process_time() + chance.uniform(0, 0.08)
        seconds = interrupted(lambda: kept.append(compile_and_check(k)), lambda: time.process_time() > due)  # noqa: B023
        slowest = max(slowest, seconds or 0)
        if k % 4 == 0:
            compile_and_check(k)
    print(f"the slowest of {count}: {slowest:.3f} s")
    assert slowest < 1 and gc.isenabled()


def growth_mb(step, count, settling):
    for number in range(settling):
        step(number)
    gc.collect()
    before = resident_mb()
    for number in range(settling, count):
        step(number)
    gc.collect()
    return resident_mb() - before


def many_calls(count):
    """Warm, nested, with `out=`, failing, and alternating between two layouts."""
    f, nested = eg.jit(lambda x, a: centred(eg, x, a)), eg.jit(lambda x, index: {"y": eg.take(x, index, axis=0)})
    out, indices = np.empty_like(X), np.array([[0], [99]])

    first = weakref.ref(x := X.copy())
    f(x, 1.0)
    del x
    gc.collect()
    assert first() is None, "the call that imported the stages keeps its argument"

    def step(number):
        f(X, float(number))
        f(X[::-1] if number % 8 == 0 else X, 1.0, out=out)
        try:
            nested(X, index=indices[number % 2])
        except eg.Error:
            assert number % 2

    print(growth_mb(step, count, 1000))


def many_compilations(count, kind):
    """Prints the growth over the last quarter, by which time every table is full."""
    fusion = eg.Fusion()
    fusion.output(fusion.input((3, 5), eg.float32) * 2)
    program, f = eg.compile(fusion), eg.jit(lambda x, k: x * int(k))
    memory = np.arange(8 * count + 64, dtype=np.float32)

    def step(number):
        if kind == "programs":
            assert np.array_equal(eg.jit(lambda x: x * (number + 2))(X), X * (number + 2))
        elif kind == "static values":
            assert np.array_equal(f(X, str(number + 2)), X * (number + 2))
        else:
            x = np.lib.stride_tricks.as_strided(memory, (3, 5), (4 * (number + 5), 4))
            assert np.array_equal(program(x), x * 2)
        if (number + 1) % (count // 8) == 0:
            print(f"{number + 1}: {resident_mb():.1f} MB")

    print(growth_mb(step, count, count * 3 // 4))


def a_load_into_a_scattered_address_space():
    """The first free pages are single ones, 4 GB apart."""
    from egfuse.runtime.compilers import llvm

    table = "@table = private constant [2 x i32] [i32 7, i32 8]\n"
    code = "define i32 @pick(i64 %i) { %p = getelementptr i32, ptr @table, i64 %i  %v = load i32, ptr %p  ret i32 %v }"
    image, libc = llvm.compile_cpu(table + code), ctypes.CDLL(None)
    loaded, libc.mmap.restype = [llvm.load_cpu(image, "pick")], ctypes.c_void_p

    def reserve(size):
        return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_long(0))

    start = reserve(40 << 30)
    for size in (1 << 24, 1 << 18, mmap.PAGESIZE):
        while reserve(size) > start:
            pass
    for hole in range(1, 10):
        libc.munmap(ctypes.c_void_p(start + (hole << 32)), mmap.PAGESIZE)
    loaded += [llvm.load_cpu(image, "pick") for _ in range(8)]
    print(*{ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)(each.address)(1) for each in loaded})


def fill_the_cache(number, count):
    for k in range(count):
        compile_and_check((number + k) % count + 2)


def use_only_the_cache(count):
    fill_the_cache(0, count)
    assert "egglog" not in sys.modules


def die_while_writing():
    """The system ends the process when the entry's file passes 1,000 bytes."""
    write = cache.write

    def fatal_write(*arguments):
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        write(*arguments)

    cache.write = fatal_write
    compile_and_check(2)


def with_no_room():
    """No file can grow past 100 bytes, as on a disk that fills up: neither an entry nor a temporary file."""
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    compile_and_check(2)


def with_no_right_to_write():
    """The folder has the entry for the first program. Root is bound by its mode once it has no capability."""
    header, no_capability = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, no_capability) == 0
    try:
        (cache.folder() / "proof").touch()
    except PermissionError:
        use_only_the_cache(1)
        compile_and_check(3)
        print("right")


def report_a_hang(seconds):
    """By a signal, since `dump_traceback_later` has a thread, for which it would wait in a forked child."""
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(seconds)


def a_fork_after_using_the_gpu():
    """The child ends as those of `multiprocessing` do, without the exit handlers of the driver."""
    report_a_hang(40)
    x, index = to_gpu(X, 0), to_gpu(np.array([3]), 0)
    take = eg.jit(lambda x, index: eg.take(x, index, axis=0))
    take(x, index)

    def child():
        report_a_hang(20)
        for use in (lambda: take(x, index), lambda: eg.jit(lambda x: -x)(x), eg.synchronize):
            try:
                use()
            except eg.Error as error:
                print(error, flush=True)
        compile_and_check(2)
        assert eg.jit(lambda x: -x, target="sm_90").compile(X).kernels
        os._exit(0)

    in_a_child(child)
    assert np.array_equal(to_numpy(take(x, index)), X[[3]])
