"""Every op, cast and kind of statement on a GPU, through CUDA C++ and through LLVM's PTX."""

import pytest

from benchmarks.pointwise import launcher
from tests.codegen.kernels import gpu_examples
from tests.codegen.tables import cast_table, op_table, variants

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.parametrize("route", ["cuda", "ptx"])


def check(failures):
    assert not failures, "\n".join(failure[:300] for failure in failures)


@pytest.mark.parametrize(("dtype", "accuracy"), variants(), ids=str)
def test_ops(route, dtype, accuracy):
    table = op_table(dtype, accuracy, True, 2)
    check(table.failures(table.map(route)(*table.arrays)))


@pytest.mark.parametrize("width", [1, 8])
def test_casts(route, width):
    table = cast_table(width)
    check(table.failures(table.map(route)(*table.arrays)))


def test_statements(route):
    major, minor = torch.cuda.get_device_capability()
    failures = []
    for example in gpu_examples(10 * major + minor):
        launcher(example.kernel, route)(example.blocks, example.arguments)
        failures += example.failures()
    check(failures)
