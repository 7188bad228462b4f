"""The LLVM printer and its compilers, for the CPU and for PTX."""

import gc
import re
import shutil
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import egfuse as eg
from benchmarks.pointwise import Map, launcher
from egfuse.codegen.builder import constant
from egfuse.codegen.llvm import print_llvm
from egfuse.codegen.llvm.cpu import print_cpu
from egfuse.codegen.math import compute
from egfuse.ir.dtypes import DTYPES, bool_, float32, float64
from egfuse.runtime.compilers.llvm import Processor, _module, compile_cpu, compile_ptx, load_cpu
from egfuse.runtime.launchers import threads
from tests.codegen.kernels import gpu_examples, independent_threads, mailboxes
from tests.codegen.tables import cast_table, op_table, variants

VECTOR_FUNCTIONS = ["exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sigmoid", "sin", "cos", "rsqrt"]
DOUBLE_FUNCTIONS = ["exp", "log", "tanh", "erf", "sigmoid"]  # sin and cos call the library beyond 2**40
PROCESSORS = [
    Processor("x86_64-unknown-linux-gnu", "haswell"),
    Processor("x86_64-unknown-linux-gnu", "skylake-avx512"),
    Processor("aarch64-unknown-linux-gnu", "neoverse-n1"),
    Processor("arm64-apple-darwin", "apple-m1"),
]


def vector_functions(route):
    def emit(builder, x):
        yield from (compute(builder, name, [x], "exact", route != "cpu") for name in VECTOR_FUNCTIONS)
        wide = builder.convert(x, float64)
        yield from (compute(builder, name, [wide], "exact", False) for name in DOUBLE_FUNCTIONS * (route == "cpu"))
        yield from (builder.convert(builder.convert(x, dtype), float32) for dtype in DTYPES.values())

    return Map(emit, [float32], 1024, 16 if route == "cpu" else 2, route).kernel


@pytest.mark.parametrize("example", independent_threads(1, (1, 4, 24, 64)), ids=lambda e: e.kernel.name)
def test_statements_on_the_cpu(example):
    launcher(example.kernel, "cpu")(example.blocks, example.arguments)
    assert example.failures() == []


@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda p: p.name)
def test_vector_functions_and_casts_call_no_library(processor):
    object_code = compile_cpu(print_cpu(vector_functions("cpu"), converts_float16=True), processor)
    assert b"map\0" in object_code
    assert (
        re.findall(rb"\0_*(?:exp|log|tanh|erf|sin|cos|fma|rint|sqrt|extend|trunc|gnu|fix|float)\w*\0", object_code)
        == []
    )


@pytest.mark.parametrize(
    ("processor", "register"), list(zip(PROCESSORS, ["%ymm", "%zmm", ".4s", ".4s"], strict=True)), ids=str
)
def test_whole_kernels_use_the_widest_registers(processor, register):
    fusion = eg.Fusion()
    x = fusion.input((301, 1001), eg.float32)
    weights = eg.exp(x - eg.max(x, axis=1, keepdims=True))
    fusion.output(eg.astype(weights / eg.sum(weights, axis=1, keepdims=True), eg.bfloat16))
    for kernel in eg.compile(fusion, target="cpu").kernels:
        with _module(kernel.source, processor, 2) as (module, machine, _):
            multiplies = [line for line in machine.emit_assembly(module).splitlines() if re.search("fmadd|fmla", line)]
        assert sum(register in line for line in multiplies) > len(multiplies) / 2


@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda p: p.name)
def test_the_threads_compile_for_other_processors(processor):
    assert b"serve\0" in compile_cpu(Path(threads.__file__).with_suffix(".ll").read_text(), processor, effort=0)


def test_a_quotient_of_known_zeros_is_not_taken_for_zero():
    def emit(builder, x):
        inside = builder.pack([(constant(is_inside, bool_), 0) for is_inside in (True, False)])
        padded = [builder.pack([(x, k), (constant(0, float32), 0)]) for k in (0, 1)]
        rows = [builder.apply("where", inside, builder.apply("divide", row, 0), 0) for row in padded]
        return [builder.pack([(row, k) for k in (0, 1) for row in rows])]

    (result,) = Map(emit, [float32], 32, 4, "cpu")(np.ones(32, np.float32))
    np.testing.assert_array_equal(result, [np.inf, np.inf, 0, 0] * 8)


def test_threads_compile_at_once():
    def add(amount):
        return Map(lambda b, x: [b.apply("add", x, amount)], [float32], 32, 8, "cpu")(np.zeros(32, np.float32))[0][-1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add, range(24))) == list(range(24))


def test_code_is_unloaded_at_the_next_load_after_its_handle_dies():
    kernel = Map(lambda b, x: [x], [float32], 32, 8, "cpu").kernel
    code = compile_cpu(print_llvm(kernel, "cpu"))
    tracker = weakref.ref(load_cpu(code, kernel.name).tracker)
    gc.collect()
    load_cpu(code, kernel.name)
    gc.collect()
    assert tracker() is None


def ptx(kernel, capability):
    return compile_ptx(print_llvm(kernel, "ptx", capability), capability)


def test_ptx_is_not_contracted():
    text = ptx(Map(lambda b, x: [b.apply("add", b.apply("multiply", x, x), x)], [float32], 32, 1, "ptx").kernel, 90)
    assert "mul.rn.f32" in text and "add.rn.f32" in text and "fma" not in text


def test_ptx_has_the_launch_attributes():
    text = ptx(mailboxes().kernel, 90)
    assert ".maxntid 64" in text and ".minnctapersm" not in text and ".reqnctapercluster 4, 1, 1" in text


def test_common_functions_need_no_libdevice():
    assert "__nv_" not in print_llvm(vector_functions("ptx"), "ptx")


def assemble(kernel, capability, folder):
    text = ptx(kernel, capability)
    assert ".extern .func" not in text
    if shutil.which("ptxas") is None:
        pytest.skip("needs ptxas")
    (folder / "kernel.ptx").write_text(text)
    subprocess.run(["ptxas", "-O0", f"-arch=sm_{capability}", "kernel.ptx"], cwd=folder, check=True)


@pytest.mark.parametrize(("dtype", "accuracy"), variants(), ids=str)
def test_ops_assemble(dtype, accuracy, tmp_path):
    assemble(op_table(dtype, accuracy, True, 1).map("ptx").kernel, 80, tmp_path)


@pytest.mark.parametrize("capability", [80, 90])
def test_statements_and_casts_assemble(capability, tmp_path):
    for kernel in [*(example.kernel for example in gpu_examples(capability)), cast_table(4).map("ptx").kernel]:
        assemble(kernel, capability, tmp_path)


@pytest.mark.parametrize("capability", [86, 89, 100, 103, 110, 120, 121])
def test_ptx_for_other_gpus_is_no_newer_than_cuda_13_0(capability, tmp_path):
    kernel = gpu_examples(capability)[-1].kernel
    assert float(re.search(r"\.version (\S+)", ptx(kernel, capability))[1]) <= 9.0
    assemble(kernel, capability, tmp_path)
