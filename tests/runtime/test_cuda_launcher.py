"""The CUDA launcher against a driver that records its calls, and a CuPy whose memory is the host's."""

import ctypes
import functools
import gc
import math
import os
import pickle
import struct
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
from cuda.bindings import driver as bindings

import egfuse as eg
from egfuse.extract.buffers import Buffer, Result, Tiled
from egfuse.ir.index import Symbol
from egfuse.runtime import driver
from egfuse.runtime.arguments import Operand, Placement, placement_of
from egfuse.runtime.arrays import cupy_library
from egfuse.runtime.calls import MISS, prepare
from egfuse.runtime.executable import Binary, Executable, Kernel, decode, encode
from egfuse.runtime.launchers import cuda, faults, modules

OK, API = bindings.CUresult.CUDA_SUCCESS, driver.api
H100 = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "CLUSTER_LAUNCH": 1,
    "L2_CACHE_SIZE": 50 << 20,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 228 << 10,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "RESERVED_SHARED_MEMORY_PER_BLOCK": 1 << 10,
}

GREEN, GREEN_STREAM = 200, 201


class Thread(threading.local):
    def __init__(self):
        self.contexts, self.stream, self.is_capturing = [], 0, False
        self.mode = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class Driver:
    """The primary context of device `n` is `100 + n`. Device 0 also has a green one, with a stream."""

    def __init__(self):
        self.thread, self.launches, self.loads, self.attributes, self.waits = Thread(), [], [], {}, 0
        self.launch_status, self.live, self.unloads, self.room = OK, weakref.WeakSet(), [], 1 << 30
        self.encoded, self.moves, self.native, self.version = [], 0, [], 13000

    def __getattr__(self, name):
        assert not name.startswith("cu") or name.endswith("_t"), f"{name} is not expected"
        return getattr(bindings, name)

    def context(self):
        return self.thread.contexts[-1] if self.thread.contexts else 0

    def cuCtxGetCurrent(self):
        return OK, self.context()

    def cuCtxGetDevice(self):
        return OK, self.context() % 100

    def cuCtxGetId(self, context):
        return OK, context or self.context()

    def cuStreamGetCtx(self, stream):
        return OK, GREEN if stream == GREEN_STREAM else self.context()

    def cuCtxGetDevResource(self, context, kind):
        return OK, SimpleNamespace(sm=SimpleNamespace(smCount=16 if context == GREEN else 132))

    def cuOccupancyMaxPotentialClusterSize(self, function, config):
        return OK, 2 if self.context() == GREEN else 16

    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.thread.contexts.pop()

    def cuCtxSynchronize(self):
        self.waits += 1
        return (OK,)

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, 100 + device

    def cuDeviceGetAttribute(self, which, device):
        return OK, H100[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuThreadExchangeStreamCaptureMode(self, mode):
        old, self.thread.mode = self.thread.mode, mode
        return OK, old

    def cuModuleLoadData(self, image):
        assert self.thread.mode.name.endswith("RELAXED")
        if image != driver._EMPTY_KERNEL:
            self.loads.append(image)
        return OK, (self.context(), image)

    def cuModuleGetFunction(self, module, name):
        return OK, Function((module[0], name.decode()))

    def cuModuleUnload(self, module):
        assert module[0] == self.context() and self.waits > len(self.unloads)
        self.unloads.append(module[1].decode())
        return (OK,)

    def cuStreamIsCapturing(self, stream):
        return OK, bindings.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE

    def cuStreamSynchronize(self, stream):
        return self.cuCtxSynchronize()

    def cuFuncSetAttribute(self, function, which, value):
        if function[1] != "empty":
            self.attributes[which.name.removeprefix("CU_FUNC_ATTRIBUTE_")] = value
        return (OK,)

    def cuMemHostAlloc(self, size, flags):
        assert self.thread.mode.name.endswith("RELAXED")
        self.pinned = np.full(size, 255, np.uint8)
        return OK, self.pinned.ctypes.data

    def cuMemHostGetDevicePointer(self, host, flags):
        return OK, host

    def cuTensorMapEncodeTiled(self, kind, rank, address, extents, strides, box, steps, *options):
        """Its maps hold their address, and then their number."""
        lists = [list(map(int, each)) for each in (extents, strides, box, steps)]
        self.encoded.append((rank, *lists, *(each.name.removeprefix("CU_TENSOR_MAP_") for each in (kind, *options))))
        made = bindings.CUtensorMap()
        ctypes.memmove(made.getPtr(), struct.pack("<2q", address, len(self.encoded)), 16)
        return OK, made

    def cuTensorMapReplaceAddress(self, made, address):
        assert made.getPtr() % 64 == 0
        self.moves += 1
        ctypes.memmove(made.getPtr(), struct.pack("<q", address), 8)
        return (OK,)

    def cuLaunchKernel(self, function, blocks, y, z, threads, ty, tz, shared, stream, table, extra):
        assert (y, z, ty, tz, extra) == (1, 1, 1, 1, 0) and function[0] == self.cuStreamGetCtx(stream)[1]
        slots = [ctypes.string_at(pointer, 8) for pointer in (ctypes.c_size_t * 6).from_address(table)]
        words = [int.from_bytes(slot, "little") for slot in slots]
        seen = {
            "name": function[1],
            "context": self.context(),
            "slots": slots,
            "words": words,
            "live": len(self.live),
            "in_graph": {array.data.ptr for array in self.live if array.is_in_graph},
        }
        self.launches.append(SimpleNamespace(shape=(blocks, threads, shared), stream=stream, **seen))
        return (self.launch_status,)

    def cuDriverGetVersion(self):
        return OK, self.version

    def address_of(self, name):
        """The driver's own types read what the machine code passes."""

        def launch(config, function, table, extra):
            config = bindings.CUlaunchConfig(config)
            grid = config.gridDimX, config.gridDimY, config.gridDimZ
            block = config.blockDimX, config.blockDimY, config.blockDimZ
            given = Function.all[function], *grid, *block, config.sharedMemBytes, int(config.hStream), table, extra
            (status,) = self.cuLaunchKernel(*given)
            first = ctypes.c_size_t.from_address(config.getPtr() + 40).value  # between `hStream` and `numAttrs`
            attributes = [bindings.CUlaunchAttribute(first) for _ in range(config.numAttrs)]
            self.launches[-1].early = [(a.id.name, a.value.programmaticStreamSerializationAllowed) for a in attributes]
            return status.value

        def move(made, address, *_):
            return self.cuTensorMapReplaceAddress(bindings.CUtensorMap(made), address)[0].value

        function = {"cuLaunchKernelEx": launch, "cuTensorMapReplaceAddress": move}[name]
        self.native.append(ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_size_t] * 4)(function))
        return ctypes.c_size_t.from_buffer(self.native[-1]).value


class Function(tuple):
    """A context and a name, with a number for a handle."""

    all: ClassVar = []

    def __int__(self):
        self.all.append(self)
        return len(self.all) - 1


class Lender:
    """An array that has only the DLPack protocol."""

    def __init__(self, array):
        self.__dlpack_device__, self._array = array.__dlpack_device__, array

    def __dlpack__(self, **keywords):
        return self._array.__dlpack__(**keywords)


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total):
        self.size, self.total = size, total

    def __str__(self):
        return f"{self.size} bytes of {self.total}"


@pytest.fixture
def gpu(monkeypatch):
    fake = Driver()

    class ndarray:
        def __init__(self, shape, dtype, device=None, strides=None):
            self.is_in_graph = device == "in a graph"
            device = None if self.is_in_graph else device
            if (size := math.prod(shape) * np.dtype(dtype).itemsize) > fake.room:
                raise OutOfMemoryError(size, fake.room)
            self.host = np.empty(shape, dtype)
            self.shape, self.dtype, self.strides = shape, self.host.dtype, self.host.strides
            self.itemsize = self.host.itemsize
            device = fake.context() % 100 if device is None else device
            self.data = SimpleNamespace(ptr=self.host.ctypes.data, device_id=device)
            fake.live.add(self)

    cupy = types.ModuleType("cupy")
    cupy.ndarray = fake.array = ndarray
    cupy.cuda = SimpleNamespace(
        get_current_stream=lambda: SimpleNamespace(
            ptr=fake.thread.stream, is_capturing=lambda: fake.thread.is_capturing
        ),
        malloc_async=lambda size: "in a graph",
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(driver, "api", lambda: fake)
    monkeypatch.setattr(driver, "address_of", fake.address_of)
    monkeypatch.setattr(cuda, "MODULES", modules.Modules())
    monkeypatch.setattr(cuda, "FAULTS", faults.Faults())

    def forget():
        driver._CONTEXTS.clear()
        sys.modules.pop("egfuse.runtime.arrays.cupy", None)
        for cached in (driver.attribute, driver.primary_context, driver.version):
            cached.cache_clear()

    forget()
    yield fake
    forget()


N = Symbol("n", 1, 1 << 20).expr
X = Buffer("x", "argument", eg.float32, (N,), (1,))
SCALE = Buffer("scale", "scalar", eg.float32, (), (), position=1)
Y = Buffer("y", "output", eg.float32, (N,), (1,))
FAULTS = Buffer("faults", "faults", eg.int32, (2,), (1,))


def kernel(name, *arguments, blocks=(N + 127) // 128, threads=128, cluster=1, resident=1, shared=0, dependent=False):
    binary = Binary(name, name.encode(), threads, cluster, resident, shared, dependent)
    return Kernel("", "", 1.0, 0, binary, blocks, arguments)


def call_for(x, *kernels, checks=()):
    operands = [Operand("x", x), Operand("scale", 1.0, scalar=True)]
    executable = Executable((X, SCALE, Y), kernels, (Result(Y, (N,), (1,)),), checks)
    return prepare(executable, {"n": x.shape[0]}, operands, placement_of(operands, wants_gpu=True), ())


def test_parameters_grid_and_stream(gpu):
    x = gpu.array((300,), np.float32, 0)
    call = call_for(x, kernel("k", X, SCALE, Y, 2 * N, shared=512))
    gpu.thread.stream = 77
    y = call((x, 2.5))
    (launch,) = gpu.launches
    assert (launch.shape, launch.stream, gpu.waits, gpu.attributes) == ((3, 128, 512), 77, 0, {})
    assert [launch.words[n] for n in (0, 2, 3)] == [x.data.ptr, y.data.ptr, 600]
    assert launch.slots[1][:4] == struct.pack("f", 2.5)


@pytest.mark.parametrize("current", [[], [100], [101]])
def test_runs_in_the_context_of_the_arrays_and_restores_the_callers(gpu, current):
    x = gpu.array((8,), np.float32, 1)
    gpu.thread.contexts[:] = current
    y = call_for(x, kernel("k", X, Y))((x, 1.0))
    assert (gpu.launches[0].context, y.data.device_id, gpu.thread.contexts) == (101, 1, current)
    assert gpu.thread.mode.name.endswith("GLOBAL")


def test_a_share_of_the_gpu_gets_a_plan_of_its_own_in_the_callers_context(gpu):
    x, fusion = gpu.array((2, 200_000), np.float32, 0), eg.Fusion()
    rows = fusion.input(x.shape, eg.float32)
    fusion.output(rows / eg.sum(rows, axis=1, keepdims=True))
    program, launched = eg.compile(fusion, emit="ptx"), []
    for context, stream in [(100, 0), (GREEN, 0), (100, GREEN_STREAM), (100, 77)] * 2:
        gpu.thread.contexts[:], gpu.thread.stream = [context], stream
        program(x)
        assert (gpu.launches[-1].context, gpu.launches[-1].stream, gpu.thread.contexts) == (context, stream, [context])
        launched.append(max(kernel.binary.cluster for kernel in program.kernels))
    whole, part = launched[:2]
    assert whole > 2 >= part and launched == [whole, part, part, whole] * 2 and len(program._executables) == 2


def test_other_arguments_launch_nothing(gpu):
    x, shifted = gpu.array((8,), np.float32, 0), gpu.array((8,), np.float32, 0)
    shifted.data.ptr += 4
    call = call_for(x, kernel("k", X, Y))
    others = [shifted, gpu.array((9,), np.float32, 0), gpu.array((8,), np.int32, 0), gpu.array((8,), np.float32, 1)]
    for arguments in [*((other, 1.0) for other in others), (x.host, 1.0), (x, "1"), (x,)]:
        assert call(arguments) is MISS
    assert not gpu.launches


def test_large_shared_memory_and_clusters_are_asked_for(gpu):
    call_for(gpu.array((8,), np.float32, 0), kernel("k", X, Y, threads=512, cluster=16, resident=3, shared=64 << 10))
    assert gpu.attributes == {
        "MAX_DYNAMIC_SHARED_SIZE_BYTES": 64 << 10,
        "PREFERRED_SHARED_MEMORY_CARVEOUT": 100,
        "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 1,
    }


def test_a_tensor_map_is_encoded_once_a_thread_and_then_only_moved(gpu):
    halves = Buffer("x", "argument", eg.bfloat16, (N,), (1,))
    view = Tiled(halves, N // 2, (N // 8, 4), (1, N // 8), (64, 16))
    kernels = (kernel("k", 7, view, Y, N, N, N),)
    executable = decode(encode(Executable((halves, Y), kernels, (Result(Y, (N,), (1,)),), ())))
    x, other = (gpu.array((256,), np.float16, 0) for _ in range(2))
    operands = [Operand("x", x)]
    call = prepare(executable, {"n": 256}, operands, placement_of(operands, wants_gpu=True), ())
    for each in x, x, other, other, x:
        y = call((each,))
        assert gpu.launches[-1].words[:4] == [7, each.data.ptr + 256, y.data.ptr, 256]
    options = ("DATA_TYPE_UINT16", "INTERLEAVE_NONE", "SWIZZLE_128B", "L2_PROMOTION_L2_128B", "FLOAT_OOB_FILL_NONE")
    assert (gpu.encoded, gpu.moves) == ([(2, [32, 4], [64], [64, 16], [1, 1], *options)], 2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call, (other,)).result()
    call((x,))
    assert [launch.words[1] - 256 for launch in gpu.launches[-2:]] == [other.data.ptr, x.data.ptr]
    assert (len(gpu.encoded), gpu.moves) == (2, 2)


def test_scratch_lives_from_first_use_to_last_and_empty_grids_are_skipped(gpu):
    a, b = (Buffer(name, "scratch", eg.float32, (N,), (1,)) for name in "ab")
    x = gpu.array((8,), np.float32, 0)
    kernels = kernel("k", X, a), kernel("k", a, b), kernel("none", X, Y, blocks=N // 16), kernel("last", b, Y)
    call_for(x, *kernels)((x, 1.0))
    assert [(launch.name, launch.live) for launch in gpu.launches] == [("k", 2), ("k", 3), ("last", 3)]
    assert gpu.loads.count(b"k") == 1


@pytest.mark.parametrize("is_capturing", [False, True])
def test_the_scratch_of_a_captured_call_is_not_from_cupys_pool(gpu, is_capturing):
    x, scratch = gpu.array((8,), np.float32, 0), Buffer("a", "scratch", eg.float32, (N,), (1,))
    call = call_for(x, kernel("k", X, scratch), kernel("k", scratch, Y))
    gpu.thread.stream, gpu.thread.is_capturing = 77, is_capturing
    y, last = call((x, 1.0)), gpu.launches[-1]
    assert last.in_graph == ({last.words[0]} if is_capturing else set()) and set(gpu.live) == {x, y}


def test_no_kernel_is_left_running_on_borrowed_memory_when_memory_runs_out(gpu):
    x, scratch = np.ones(8, np.float32), Buffer("a", "scratch", eg.uint8, (N,), (1,))
    operands = [Operand("x", Lender(x))]
    executable = Executable((X, Y), (kernel("k", X, scratch), kernel("k", scratch, Y)), (Result(Y, (N,), (1,)),), ())
    call = prepare(executable, {"n": 8}, operands, Placement(cupy_library(), 0, None, mixed=True), ())
    gpu.room = 8
    with pytest.raises(eg.Error, match="cannot allocate 32 bytes"):
        call((operands[0].value,))
    assert not gpu.launches


def chain(*names, **options):
    """Six arguments each, since the driver here reads as many."""
    links = [X, *(Buffer(name, "scratch", eg.float32, (N,), (1,)) for name in names[1:]), Y]
    return [kernel(name, *links[n : n + 2], SCALE, N, 7, X, **options) for n, name in enumerate(names)]


def test_a_run_has_one_arena_and_follows_the_stream_and_the_arguments(gpu):
    x, other = (gpu.array((300,), np.float32, 0) for _ in range(2))
    call = call_for(x, *chain(*"abcde", threads=96, shared=512))
    for each, stream, scale in (x, 0, 2.5), (other, 77, -1.0):
        gpu.thread.stream, gpu.launches = stream, []
        y = call((each, scale))
        assert [(k.name, k.shape, k.stream, k.early) for k in gpu.launches] == [
            (name, (3, 96, 512), stream, []) for name in "abcde"
        ]
        reads, writes = ([launch.words[n] for launch in gpu.launches] for n in (0, 1))
        assert reads == [each.data.ptr, *writes[:-1]] and writes[-1] == y.data.ptr
        assert [address - writes[0] for address in writes[:-1]] == [0, 1280, 0, 1280]
        assert {(k.slots[2][:4], *k.words[3:]) for k in gpu.launches} == {(struct.pack("f", scale), 300, 7, reads[0])}


@pytest.mark.parametrize("version", [12020, 13000])
def test_a_dependent_kernel_starts_early_only_after_another_of_its_run(gpu, version):
    x, gpu.version = gpu.array((8,), np.float32, 0), version
    kernels = chain(*"abcd", dependent=True)
    kernels[2] = kernel("long", *kernels[2].arguments)
    call_for(x, *kernels)((x, 1.0))
    early = [("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", 1)] if version == 13000 else []
    assert [launch.early for launch in gpu.launches] == [[], early, [], early]


def test_a_run_moves_its_tensor_maps_in_each_thread(gpu):
    x, other = (gpu.array((256,), np.float32, 0) for _ in range(2))
    kernels = chain(*"abcd")
    views = [Tiled(buffer, N // 2, (N // 8, 4), (1, N // 8), (64, 16)) for buffer in (X, kernels[2].arguments[0])]
    kernels[2] = kernel("c", *kernels[2].arguments[:4], *views)
    call = call_for(x, *kernels)
    with ThreadPoolExecutor(1) as pool:
        for each, where in (x, None), (other, None), (x, pool), (other, None):
            where.submit(call, (each, 1.0)).result() if where else call((each, 1.0))
            words = gpu.launches[-2].words
            assert words[4:] == [each.data.ptr + 512, words[0] + 512]
    assert len(gpu.encoded) == 4


def test_a_run_stops_at_a_failed_launch(gpu):
    x = gpu.array((8,), np.float32, 0)
    call, launch = call_for(x, *chain(*"abcd")), gpu.cuLaunchKernel
    failure = (bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
    gpu.cuLaunchKernel = lambda *given: (launch(*given), failure)[given[0][1] == "c"]
    with pytest.raises(eg.Error, match="of c failed with CUDA_ERROR_OUT_OF_MEMORY"):
        call((x, 1.0))
    assert [launch.name for launch in gpu.launches] == ["a", "b", "c"]


def test_a_failed_launch_raises_and_the_next_runs(gpu):
    x = gpu.array((8,), np.float32, 0)
    call = call_for(x, kernel("k", X, Y))
    gpu.launch_status = bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(eg.Error, match="of k failed with CUDA_ERROR_OUT_OF_MEMORY"):
        call((x, 1.0))
    gpu.launch_status = OK
    assert call((x, 1.0)).shape == (8,) and gpu.thread.contexts == []


def test_a_failed_check_raises_once_at_any_later_call_or_at_synchronize(gpu):
    x = gpu.array((8,), np.float32, 0)
    call_for(x, kernel("k", X, Y, FAULTS), checks=("unrelated",))
    checking, plain = call_for(x, kernel("k", X, Y, FAULTS), checks=("first", "second")), call_for(x, kernel("k", X, Y))
    for later in (lambda: checking((x, 1.0)), lambda: plain((x, 1.0)), eg.synchronize):
        checking((x, 1.0))
        ctypes.c_int32.from_address(gpu.launches[-1].words[2] + 4).value = 1
        with pytest.raises(IndexError, match=r"GPU: second$"):
            later()
        later()
    assert gpu.waits == 2


def test_a_failed_check_is_raised_in_the_thread_that_caused_it(gpu):
    x = gpu.array((8,), np.float32, 0)
    call = call_for(x, kernel("k", X, Y, FAULTS), checks=("first", "second"))

    def fail():
        call((x, 1.0))
        ctypes.c_int32.from_address(gpu.launches[-1].words[2]).value = 1

    def raises(later, *arguments):
        with pytest.raises(eg.Error, match=r"GPU: first$"):
            later(*arguments)
        later(*arguments)

    with ThreadPoolExecutor(1) as other:
        other.submit(fail).result()
        call((x, 1.0))
        other.submit(raises, call, (x, 1.0)).result()
        other.submit(fail).result()
        raises(eg.synchronize)
        other.submit(raises, eg.synchronize).result()
        other.submit(fail).result()
    raises(call, (x, 1.0))  # that thread has ended


@pytest.mark.parametrize("role", ["output", "scratch"])
def test_running_out_of_memory_is_an_error_of_both_libraries(gpu, role):
    x, scratch = gpu.array((1000,), np.float32, 0), Buffer("a", "scratch", eg.float64, (N,), (1,))
    call = call_for(x, kernel("k", X, Y), kernel("k", Y, scratch))
    gpu.room, size = (3999, "4,000") if role == "output" else (4000, "8,000")
    with pytest.raises(eg.Error, match=rf"{size} bytes on cuda:0 .* at test_cuda_launcher.py:\d+: .* of") as caught:
        call((x, 1.0))
    assert isinstance(caught.value, OutOfMemoryError) and pickle.loads(pickle.dumps(caught.value)).args
    del caught
    gc.collect()
    gpu.room = 8000
    assert len(gpu.live) == 1 and call((x, 1.0)).shape == (1000,) and gpu.thread.contexts == []


def test_no_argument_is_changed_by_a_call_that_runs_out_of_memory(gpu):
    operands = [Operand("x", x := gpu.array((8,), np.float32, 0))]
    executable = Executable((X, Y), (kernel("update", X), kernel("k", X, Y)), (Result(Y, (N,), (1,)),), ())
    call, gpu.room = prepare(executable, {"n": 8}, operands, placement_of(operands, True), (), updated=[0]), 0
    with pytest.raises(eg.Error, match="cannot allocate"):
        call((x,))
    assert not gpu.launches


def test_kernels_are_unloaded_unless_they_are_recent_in_use_or_may_be_in_a_graph(gpu, monkeypatch):
    monkeypatch.setattr(cuda, "MODULES", modules.Modules(recent=2))
    x = gpu.array((8,), np.float32, 0)
    in_use, gpu.thread.stream = call_for(x, kernel("in use", X, Y)), 77
    call_for(x, kernel("captured", X, Y))((x, 1.0))
    gpu.thread.stream = 0
    for name in "abcd":
        call_for(x, kernel(name, X, Y))((x, 1.0))
    gpu.thread.stream = 77
    call_for(x, kernel("d", X, Y))
    assert gpu.unloads == ["a"]
    gpu.thread.stream = 0
    call_for(x, kernel("a", X, Y))((x, 1.0))
    assert gpu.unloads == ["a", "b"] and gpu.loads[2:] == [b"a", b"b", b"c", b"d", b"a"] and in_use((x, 1.0))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_after_cuda_was_used_is_told_so(gpu, monkeypatch):
    monkeypatch.setattr(driver, "api", API)
    monkeypatch.setattr(driver, "_initialised", functools.cache(lambda: gpu))
    monkeypatch.setattr(cuda, "FAULTS", faults.FAULTS)
    x = gpu.array((8,), np.float32, 0)
    call = call_for(x, kernel("k", X, Y))
    if (child := os.fork()) == 0:
        try:
            for use in (lambda: call((x, 1.0)), lambda: call_for(x, kernel("new", X, Y)), eg.synchronize):
                with pytest.raises(eg.Error, match=r"forked.*spawn"):
                    use()
            os._exit(int(driver.has_gpu()))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and call((x, 1.0))


def test_threads_do_not_share_parameters(gpu):
    inputs = [gpu.array((8,), np.float32, 0) for _ in range(4)]
    together, record = threading.Barrier(4), gpu.cuLaunchKernel
    gpu.cuLaunchKernel = lambda *arguments: (together.wait(10), record(*arguments))[1]
    call = call_for(inputs[0], kernel("k", X, Y))
    threads = [threading.Thread(target=call, args=((x, 1.0),)) for x in inputs]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert sorted(launch.words[0] for launch in gpu.launches) == sorted(x.data.ptr for x in inputs)


@pytest.mark.parametrize(("emit", "mark"), [("cuda", b"\x7fELF"), ("ptx", b".target sm_90")])
def test_a_program_goes_where_its_arrays_are(gpu, emit, mark):
    f = eg.jit(lambda x, y: x + y, emit=emit)
    x = gpu.array((64,), np.float32, 0)
    assert isinstance(f(x, x), gpu.array) and mark in gpu.loads[0] and len(gpu.launches) == 1
    assert f(x.host, x.host).shape == (64,) and len(gpu.launches) == 1
    with pytest.raises(eg.Error, match=r"'x' is on cuda:0, but argument 'y' is on cpu"):
        f(x, x.host)
    with pytest.raises(eg.Error, match=r"target='cuda', but its arguments are on cpu"):
        eg.jit(lambda x: -x, target="cuda")(x.host)
    with pytest.raises(eg.Error, match=r"target='sim', but its arguments are on cuda:0"):
        eg.jit(lambda x: -x, target="sim")(x)
