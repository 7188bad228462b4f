"""Builds kernels directly in the kernel IR, and runs them, so that printers and formulas can be measured alone."""

import ctypes
from collections import Counter

import numpy as np

from egfuse.codegen import ir
from egfuse.codegen.builder import Builder
from egfuse.codegen.cuda import print_cuda
from egfuse.codegen.llvm import print_llvm
from egfuse.codegen.shared_memory import shared_bytes
from egfuse.ir.dtypes import DTYPES
from egfuse.runtime.compilers import llvm

THREADS = 32


class Map:
    """A kernel that applies `function(builder, *operands) -> results` to arrays of `size` elements.

    `size` is a multiple of `THREADS * width`. A route is "cpu", "cuda" (C++ through NVRTC) or "ptx".
    """

    def __init__(self, function, dtypes, size, width, route):
        builder, threads = Builder(), 1 if route == "cpu" else THREADS
        thread, block = builder.value("thread", DTYPES["int32"]), builder.value("block", DTYPES["int32"])
        builder.emit(ir.Position(thread, "thread"))
        builder.emit(ir.Position(block, "block"))
        index = builder.apply(
            "multiply", builder.apply("add", builder.apply("multiply", block, threads), thread), width
        )

        def pieces(dtype):
            step = width if route == "cpu" else min(width, 16 // dtype.itemsize)
            return [range(start, start + step) for start in range(0, width, step)]

        inputs, operands = [ir.Global(builder.name("in"), dtype) for dtype in dtypes], []
        for memory in inputs:
            picks = []
            for piece in pieces(memory.dtype):
                loaded = builder.value("loaded", memory.dtype, len(piece))
                builder.emit(ir.Load(loaded, ir.Address(memory, index, piece.start)))
                picks += [(loaded, element) for element in range(len(piece))]
            operands.append(builder.pack(picks))
        outputs, self.rows, self.places = {}, Counter(), []  # the results of one dtype are the rows of one array
        for result in function(builder, *operands):
            dtype, result = result.dtype, builder.widen(result, width)
            memory = outputs.setdefault(dtype, ir.Global(builder.name("out"), dtype, written=True))
            for piece in pieces(dtype):
                address = ir.Address(memory, index, self.rows[dtype] * size + piece.start)
                builder.emit(ir.Store(address, builder.pack([(result, element) for element in piece])))
            self.places.append((dtype, self.rows[dtype]))
            self.rows[dtype] += 1
        self.kernel = ir.Kernel("map", (*inputs, *outputs.values()), (), tuple(builder.statements), threads)
        self.size, self.blocks, self.route = size, size // (threads * width), route
        self.launch = None  # as `launcher` returns; made at the first call unless one is put here

    def __call__(self, *arrays):
        self.launch = self.launch or launcher(self.kernel, self.route)
        outputs = {dtype: np.zeros((rows, self.size), dtype.numpy) for dtype, rows in self.rows.items()}
        self.launch(self.blocks, [*map(np.ascontiguousarray, arrays), *outputs.values()])
        return [outputs[dtype][row] for dtype, row in self.places]


def launcher(kernel, route):
    """A function of the number of blocks and the arguments: NumPy arrays, changed in place, and NumPy scalars."""
    return cpu_launcher(print_llvm(kernel, "cpu"), kernel.name) if route == "cpu" else _gpu_launcher(kernel, route)


def _slots(arguments, address):
    """Eight bytes for each argument."""
    pieces = [np.uint64(address(n)) if isinstance(a, np.ndarray) else a for n, a in enumerate(arguments)]
    return np.frombuffer(b"".join(piece.tobytes().ljust(8, b"\0") for piece in pieces), np.uint64)


def cpu_launcher(source, name, processor=None):
    loaded = llvm.load_cpu(llvm.compile_cpu(source, processor), name)

    def launch(blocks, arguments):
        slots = _slots(arguments, lambda position: arguments[position].ctypes.data)
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)(loaded.address)
        function(slots.ctypes.data, 0, blocks)

    return launch


def gpu_image(kernel, route, capability):
    from egfuse.runtime.compilers.nvrtc import compile_cuda

    if route == "cuda":
        return compile_cuda(print_cuda(kernel, capability), capability)
    return llvm.compile_ptx(print_llvm(kernel, "ptx", capability), capability).encode() + b"\0"


def _gpu_launcher(kernel, route):
    import torch
    from cuda.bindings import driver

    def check(returned):
        if returned[0] != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{kernel.name} by {route}: {returned[0]!r}")
        return returned[-1]

    torch.zeros(1, device="cuda")  # makes a context current
    major, minor = torch.cuda.get_device_capability()
    image = np.frombuffer(gpu_image(kernel, route, 10 * major + minor), np.uint8)
    module = check(driver.cuModuleLoadData(image.ctypes.data))
    function = check(driver.cuModuleGetFunction(module, kernel.name.encode()))

    def launch(blocks, arguments):
        host = {n: torch.from_numpy(a.view(np.uint8)) for n, a in enumerate(arguments) if isinstance(a, np.ndarray)}
        device = {position: tensor.cuda() for position, tensor in host.items()}
        slots = _slots(arguments, lambda position: device[position].data_ptr())
        pointers = slots.ctypes.data + 8 * np.arange(len(arguments), dtype=np.int64)
        shape = (blocks, 1, 1, kernel.threads, 1, 1)
        check(driver.cuLaunchKernel(function, *shape, shared_bytes(kernel), 0, pointers.ctypes.data, 0))
        torch.cuda.synchronize()
        for position, tensor in device.items():
            if kernel.parameters[position].written:
                host[position].copy_(tensor)

    return launch
