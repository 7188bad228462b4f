"""The CUDA C++ printer: NVRTC takes its source, and that source means the right thing."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from egfuse.codegen import ir
from egfuse.codegen.cuda import print_cuda
from egfuse.codegen.math import compute
from egfuse.codegen.shared_memory import shared_bytes
from egfuse.ir.dtypes import bfloat16, bool_, float16, float32, int32
from egfuse.runtime.compilers.nvrtc import compile_cuda
from egfuse.support.errors import Error
from tests.codegen.host import host_launcher
from tests.codegen.kernels import Writer, exchanges, independent_threads, loops, mailboxes, moves
from tests.codegen.resources import resources
from tests.codegen.tables import COMPUTED, cast_table, op_table, variants

needs_compiler = pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")


def compiles(kernel, capability):
    return compile_cuda(print_cuda(kernel, capability), capability).startswith(b"\x7fELF")


@pytest.mark.parametrize(("dtype", "accuracy"), variants(), ids=str)
def test_ops_compile(dtype, accuracy):
    assert compiles(op_table(dtype, accuracy, True, 1).map("cuda").kernel, 90)


@pytest.mark.parametrize(("capability", "size"), [(80, 1), (90, 16)])
def test_statements_and_casts_compile(capability, size):
    examples = [loops(32), moves(32, size), exchanges(), *([mailboxes()] if capability >= 90 else [])]
    for kernel in [*(example.kernel for example in examples), cast_table(2).map("cuda").kernel]:
        assert compiles(kernel, capability)


@needs_compiler
@pytest.mark.parametrize("example", independent_threads(32, (1, 2, 16)), ids=lambda e: e.kernel.name)
def test_statements_on_the_host(example, tmp_path):
    host_launcher(example.kernel, 90, tmp_path)(example.blocks, example.arguments)
    assert example.failures() == []


def failures_on_the_host(table, capability, folder):
    kernel = table.map("cuda")
    kernel.launch = host_launcher(kernel.kernel, capability, folder)
    return table.failures(kernel(*table.arrays))


@needs_compiler
@pytest.mark.parametrize(("capability", "width"), [(80, 4), (90, 1), (90, 8)])
def test_casts_on_the_host(capability, width, tmp_path):
    assert failures_on_the_host(cast_table(width), capability, tmp_path) == []


@needs_compiler
@pytest.mark.parametrize("dtype", [dtype for dtype in COMPUTED if dtype is not float32], ids=str)
def test_ops_on_the_host(dtype, tmp_path):
    assert failures_on_the_host(op_table(dtype, "exact", True, 2), 90, tmp_path) == []


def three_passes(dtype):
    """Holds 64 narrow elements a thread, and makes three passes over them, each of which needs the one before."""
    w = Writer()
    source, target = w.input(np.zeros(1, dtype.numpy)), w.output("out", np.zeros(1, dtype.numpy))
    start, shift = w.apply("multiply", w.row(256), 8), w.scalar(np.float32(0))
    held = [w.load(source, start, 8, offset=2048 * n) for n in range(8)]

    def weights():
        for words in held:
            yield compute(w, "exp", [w.apply("subtract", w.convert(w.read(words), float32), shift)], "narrow", True)

    for _ in range(2):
        total = shift
        for weight in weights():
            for element in range(8):
                total = w.apply("add", total, w.element(weight, element))
        shift = w.value("total", float32)
        w.emit(ir.Shuffle(shift, total, 1))
    for n, weight in enumerate(weights()):
        w.emit(ir.Store(ir.Address(target, start, 2048 * n), w.convert(weight, dtype)))
    return replace(w.finish("three_passes", 256, 1, resident=4).kernel, must_fit=True)


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
def test_a_held_tile_stays_packed(dtype):
    used = resources(print_cuda(three_passes(dtype), 90), 90)
    assert used.registers <= 64 and used.spill_bytes == 0


def test_resources_report_spills():
    assert resources(print_cuda(replace(three_passes(bfloat16), resident=8), 90), 90).spill_bytes > 0


def test_source_begins_with_the_header_and_has_only_the_helpers_it_uses():
    source = print_cuda(loops(32).kernel)
    assert source.startswith("// loops\n") and "#include" not in source and "shfl" not in source


def test_shared_bytes_count_padding_and_barriers():
    arrays = (ir.Shared("a", bfloat16, 3), ir.Shared("b", int32, 5))
    assert shared_bytes(ir.Kernel("k", (), arrays, (), 32)) == 16 + 32
    assert shared_bytes(ir.Kernel("k", (), arrays, (ir.OpenMailboxes(arrays[1:]),), 32)) == 16 + 32 + 16


def test_an_unknown_gpu_is_named():
    with pytest.raises(Error, match="sm_999"):
        compile_cuda(print_cuda(loops(32).kernel), 999)


def test_a_masked_load_cannot_be_merged_with_its_unmasked_neighbour():
    """ptxas merges two loads that have the same cache hints, and then ignores the mask."""
    memory, mask, index = ir.Global("x", float32), ir.Value("mask", bool_), ir.Value("index", int32)
    loads = [(2, None), (3, mask), (4, mask)]
    body = [ir.Load(ir.Value(f"x_{at}", float32), ir.Address(memory, index, at), inside) for at, inside in loads]
    source = print_cuda(ir.Kernel("loads", (memory, mask, index), (), tuple(body), 32))
    assert ["apart" in line for line in source.splitlines() if " x_" in line] == [False, True, False]
    assert "evict_unchanged" in source and compile_cuda(source, 80)
