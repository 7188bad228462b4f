"""Ops and casts, compiled for this CPU; and the GPU's formulas, by the NumPy meaning of its approximations."""

from functools import partial

import numpy as np
import pytest

from benchmarks.pointwise import Map, cpu_launcher
from egfuse.codegen.builder import Builder
from egfuse.codegen.llvm.cpu import print_cpu
from egfuse.codegen.math import compute
from egfuse.codegen.verify import verify
from egfuse.ir.dtypes import float32, int32
from egfuse.ir.ops import OPS, entry
from egfuse.runtime.compilers.llvm import Processor, host
from egfuse.simulator import Region, simulate
from tests.codegen.kernels import gpu_examples
from tests.codegen.tables import COMPUTED, cast_table, op_table, variants


def run_simulated(kernel, blocks, arguments):
    def argument(value, dtype):
        is_array = isinstance(value, np.ndarray)
        return Region(value.ctypes.data, dtype, (value.size,), (1,), True) if is_array else value.item()

    simulate(kernel, blocks, [argument(a, p.dtype) for a, p in zip(arguments, kernel.parameters, strict=True)])


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize(("dtype", "accuracy"), variants(), ids=str)
def test_ops_on_the_cpu(dtype, accuracy, width):
    table = op_table(dtype, accuracy, False, width)
    assert table.failures(table.map("cpu")(*table.arrays)) == []


@pytest.mark.parametrize("width", [1, 16])
def test_casts_on_the_cpu(width):
    table = cast_table(width)
    assert table.failures(table.map("cpu")(*table.arrays)) == []


def test_casts_on_a_processor_without_float16():
    table, oldest = cast_table(4), Processor(host().triple, "")
    kernel = table.map("cpu")
    source = print_cpu(kernel.kernel, converts_float16=False)
    assert "half" not in source
    kernel.launch = cpu_launcher(source, kernel.kernel.name, oldest)
    assert table.failures(kernel(*table.arrays)) == []


@pytest.mark.parametrize("accuracy", ["exact", "single", "narrow"])
def test_gpu_formulas_in_the_simulator(accuracy):
    table = op_table(float32, accuracy, True, 4)
    kernel = table.map("cuda")

    kernel.launch = partial(run_simulated, kernel.kernel)
    assert table.failures(kernel(*table.arrays)) == []


@pytest.mark.parametrize("example", gpu_examples(90), ids=lambda e: e.kernel.name)
def test_the_gpu_examples_in_the_simulator(example):
    verify(example.kernel)
    run_simulated(example.kernel, example.blocks, example.arguments)
    assert example.failures() == []


def test_a_printer_expands_an_op_that_was_emitted_as_it_is():
    x = np.linspace(-9, 9, 64, dtype=np.float32)
    kernel = Map(lambda b, v: [b.apply("sigmoid", v), b.apply("abs", b.convert(v, int32))], [float32], 64, 8, "cpu")
    sigmoid, whole = kernel(x)
    np.testing.assert_allclose(sigmoid, 1 / (1 + np.exp(-x.astype(np.float64))), rtol=5e-7)
    np.testing.assert_array_equal(whole, np.abs(np.trunc(x)))


def test_a_shared_divisor_costs_two_products_an_element():
    builder = Builder()
    compute(builder, "divide", [builder.value("x", float32, 8), builder.value("total", float32)], "single", True)
    assert [statement.op for statement in builder.statements if statement.result.width > 1] == ["multiply"] * 2


def test_every_row_reaches_every_target():
    for row in OPS.values():
        for dtype in (dtype for dtype in COMPUTED if dtype.number_kind in row.kinds):
            spelled = entry(row.cuda, dtype) and entry(row.llvm, dtype)
            assert spelled or entry(row.define, dtype) or row.library or (row.internal and row.ptx), (row.name, dtype)


def test_meanings_that_differ_from_numpy():
    bases, exponents = np.array([1, -1, -1, 2, 0, 3]), np.array([-3, -3, -2, -1, -1, 2])
    assert OPS["pow"].numpy(bases, exponents).tolist() == [1, -1, 1, 0, 0, 9]
    assert repr(OPS["pow"].numpy(np.array([-0.0, -np.inf]), np.broadcast_to(0.5, 2)).tolist()) == "[0.0, inf]"
    zeros = np.array([0.0, -0.0])
    assert np.signbit(OPS["maximum"].numpy(zeros, -zeros)).tolist() == [False, False]
    assert np.signbit(OPS["minimum"].numpy(zeros, -zeros)).tolist() == [True, True]
