"""Unused outputs, where a gradient is of a tensor subclass or compiled autograd runs the backward pass."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.two_tensor import TwoTensor

import egfuse as eg
import egfuse.torch
from tests.torch.compiling import compiled


def values():
    return torch.tensor([0.0, 1.0, 4.0])


def heads(x, y, plain):
    return x * 2, x.sqrt() * y, plain.sqrt()


@pytest.fixture(params=["TwoTensor", "DTensor"])
def subclass(request):
    if request.param == "TwoTensor":
        yield lambda x: TwoTensor(x, x * 4)
        return
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda x: DTensor.from_local(x, mesh, [Shard(0)])
    dist.destroy_process_group()


@pytest.mark.parametrize("dynamic", [False, True])
def test_unused_outputs_beside_a_tensor_subclass(subclass, dynamic):
    def gradients(forward, used):
        leaves = [each.requires_grad_() for each in (subclass(values()), subclass(values() + 1), values())]
        result = forward(*leaves)[used]
        result.backward(torch.ones_like(result))
        return [repr(leaf.grad) for leaf in leaves]

    forward = compiled(heads, dynamic)
    for used in range(3):
        assert gradients(forward, used) == gradients(heads, used)


def test_compiled_autograd_gives_eager_s_gradients_and_the_report_says_how():
    def step(x, y, plain):
        heads(x, y, plain)[0].sum().backward()

    def with_a_break(x, y, plain):
        results = heads(x, y, plain)
        torch._dynamo.graph_break()
        results[0].sum().backward()

    for function, left in (step, 0), (with_a_break, 1):
        torch._dynamo.reset()
        x, y, plain = (values().requires_grad_() for _ in range(3))
        before = sum(egfuse.torch.report().uncompiled.values())
        with torch._dynamo.config.patch(compiled_autograd=True), warnings.catch_warnings(action="ignore"):
            torch.compile(function, backend="egfuse")(x, y, plain)
        assert (x.grad.tolist(), y.grad, plain.grad) == ([2] * 3, None, None)
        assert sum(egfuse.torch.report().uncompiled.values()) - before == left
    assert "whole graphs: it has several outputs" in str(egfuse.torch.report())


def test_compiled_autograd_that_is_turned_on_late_refuses_an_unused_output():
    loss = compiled(heads)(*(values().requires_grad_() for _ in range(3)))[0].sum()
    with torch._dynamo.config.patch(compiled_autograd=True), pytest.raises(eg.Error, match="got no gradient"):
        torch.compile(lambda: loss.backward(), backend="egfuse")()


def test_a_jagged_tensor_is_compiled_unless_its_gradient_may_be_absent_beside_another():
    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged, requires_grad=True)
    y = values().requires_grad_()
    with pytest.warns(UserWarning, match="inner tensors differ"):
        compiled(lambda x, y: (x.sin(), y * 2), fallback=True)(x, y)[1].sum().backward()
    assert (x.grad, y.grad.tolist()) == (None, [2] * 3)
    compiled(lambda x: x * 3)(x).values().sum().backward()
    assert x.grad.values().tolist() == [[3] * 3] * 3


def test_a_graph_of_a_subclass_may_be_retained_after_one_that_was_not():
    forward, x = compiled(lambda x: (x @ x).sin()), TwoTensor(torch.eye(3), torch.eye(3)).requires_grad_()
    first, second = (torch.autograd.grad(forward(x).sum(), x, retain_graph=retain)[0] for retain in (False, True))
    torch.testing.assert_close(first.a, second.a)


class Tracked(torch.autograd.Function):
    """Keeps a running size of its gradient, as scaling for float8 does."""

    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(scale)
        return x * 2

    @staticmethod
    def backward(context, gradient):
        context.saved_tensors[0].add_(gradient.abs().max())
        return gradient * 2, None


def test_the_backward_pass_of_an_unused_output_changes_no_buffer():
    x, scale = values().requires_grad_(), torch.ones(())
    with pytest.warns(UserWarning, match="its backward pass writes"):
        used, _ = compiled(lambda x, scale: (x.sin(), Tracked.apply(x, scale)), fallback=True)(x, scale)
    used.sum().backward()
    assert scale == 1


def test_a_buffer_is_kept_if_the_only_output_gets_no_gradient():
    class Blocked(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x * 1), staticmethod(lambda _, gradient: None)

    forward, x, scale = compiled(lambda x, scale: Tracked.apply(x, scale)), values().requires_grad_(), torch.ones(())
    Blocked.apply(forward(x, scale)).sum().backward()
    assert scale == 1
    forward(x, scale).sum().backward()
    assert scale == 2
