import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph

from egfuse.torch.passes.common import emit
from egfuse.torch.regions import Region, cut
from egfuse.torch.sizes import Sizes
from tests.torch.compiling import assert_like_eager, compiled
from tests.torch.hazards import CHECKS

aten = torch.ops.aten


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_agrees_with_eager_or_raises(check):
    check("cpu")


def test_a_program_is_not_shared_between_default_dtypes():
    x = torch.tensor([2**24 + 1, 3])
    try:
        for dtype in torch.float64, torch.float32:
            torch.set_default_dtype(dtype)
            assert_like_eager(compiled(lambda x: x > 2**24 + 0.5)(x), x > 2**24 + 0.5)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_gpu_takes_one_element_of_a_vector_on_the_host():
    graph = Graph()
    x, vector, output = graph.placeholder("x"), graph.placeholder("vector"), graph.output(())
    with FakeTensorMode():
        x.meta["val"], vector.meta["val"] = torch.empty(5, device="cuda"), torch.empty(3)
    doubled = emit(output, aten.mul.Tensor, vector, 2)
    element = emit(output, aten.select.int, doubled, 0, 1)
    output.args = ((result := emit(output, aten.mul.Tensor, x, element),),)
    host, gpu = (step for step in cut(graph, {doubled, element, result}, Sizes(graph)) if isinstance(step, Region))
    assert (host.outputs, gpu.inputs) == ((doubled,), (x, element))
