"""Programs that a compiler gets wrong without an error unless it takes care, for any device."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import egfuse as eg
from tests.torch.compiling import assert_like_eager, compiled, rnd


def gradients(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    return result, torch.autograd.grad(result, leaves, rnd(*result.shape, dtype=result.dtype, seed=9).to(result.device))


@torch.library.custom_op("egfuse_test::noise_like", mutates_args=())
def noise_like(x: torch.Tensor) -> torch.Tensor:
    return torch.randn_like(x)


noise_like.register_fake(torch.empty_like)


def check_ops_that_only_look_alike_are_not_merged(device):
    def function(x, weight):
        noises = torch.randn_like(x) - torch.randn_like(x), x.clone().uniform_() - x.clone().uniform_()
        signs = (1 / (x * 0.0)).sign() - (1 / (x * -0.0)).sign()
        return torch.stack([*noises, noise_like(x) - noise_like(x), signs]) * weight

    x = torch.ones(2000, device=device)
    normal, uniform, custom, signs = compiled(function, fallback=True)(x, x.clone().requires_grad_())
    assert abs(normal.var() - 2) < 0.4 and abs(uniform.var() - 1 / 6) < 0.04 and abs(custom.var() - 2) < 0.4
    assert (signs == 2).all()


def check_the_backward_pass_sees_the_same_random_numbers(device):
    def noisy(x):
        return F.dropout(x, 0.5) * torch.randn_like(x)

    for function, budget in (noisy, 0.0), (lambda x: checkpoint(noisy, x, use_reentrant=False), 1.0):
        x = torch.ones(64, device=device, requires_grad=True)
        with torch._functorch.config.patch(activation_memory_budget=budget):
            (y := compiled(function)(x)).sum().backward()
        torch.testing.assert_close(x.grad, y)


def check_a_value_meets_its_maximum_in_the_backward_pass(device):
    mask = torch.tensor([0, -1e30, -3e25, -7e20, -9e17, 0], device=device)[:, None]

    def function(x, weight, bias):
        product = x * weight  # with two uses here and one in the backward pass, where it could be contracted
        return (product + bias).amax(1, keepdim=True) + product + ((x + mask) / 0.7).log_softmax(1)

    tensors = [tensor.to(device) for tensor in (rnd(6, 40), rnd(40, seed=1), rnd(40, seed=2))]
    assert_like_eager(gradients(compiled(function), *tensors), gradients(function, *tensors), 1e-3)


def check_a_value_meets_its_maximum_after_a_library_call(device):
    def function(x, ones):
        product = x * 1.3
        largest = (y := product + 0.7).amax(1, keepdim=True)
        later = (largest + product.sum(1, keepdim=True)) @ ones
        return ((y == largest) * (later * 0 + 1)) @ ones.T

    assert (compiled(function)(rnd(30, 40).to(device), torch.ones(1, 40, device=device)) == 1).all()


def check_a_write_to_a_saved_tensor_is_noticed(device):
    def function(x, weight):
        hidden = x.sin()
        return hidden, F.linear(x, weight).sum() + F.linear(hidden, weight).sum()

    forward, weight = compiled(function), rnd(3, 5).to(device).requires_grad_()
    for changed in range(2):
        x = rnd(2, 4, 5).to(device)
        hidden, loss = forward(x, weight)
        (x, hidden)[changed].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def check_arguments_may_overlap_unlike_when_they_were_traced(device):
    def function(written, read):
        written.add_(1)
        return read * 2

    for starts in (4, 2, 4), (2, 1, 2):
        forward = compiled(function, fallback=True)
        for start in starts:
            mine, eager = torch.zeros(2, 8, device=device)[0], torch.zeros(8, device=device)
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                got = forward(mine[:4], mine[start : start + 4])
            assert_like_eager((got, mine), (function(eager[:4], eager[start : start + 4]), eager))
            assert any("overlaps" in str(each.message) for each in warned) == (start != starts[0])
    (strict := compiled(function))(mine, eager)
    with pytest.raises(eg.Error, match=r"fallback=False.*overlaps"):
        strict(mine, mine[:])


def check_other_derivatives_are_right_or_refused(device):
    def function(x):
        return (x * x).exp().sum()

    forward, x = compiled(function, fallback=True), rnd(4).to(device).requires_grad_()
    for retain in True, False:
        with pytest.raises(eg.Error, match="create_graph=True"):
            torch.autograd.grad(forward(x), x, create_graph=True, retain_graph=retain)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="forward-mode"):
        dual = forward_ad.make_dual(x.detach(), torch.ones_like(x))
        torch.testing.assert_close(*(forward_ad.unpack_dual(each(dual)).tangent for each in (forward, function)))


def check_casts_that_overflow_and_narrow_steps(device):
    def function(x):
        return x.to(torch.uint8), x.to(torch.float8_e4m3fn).float(), x.bfloat16().nextafter(x[3])

    x = torch.tensor([-1.5, 256, 300, 200.1, 1000, -1e6], device=device)
    assert_like_eager(compiled(function)(x), function(x), 0)


def check_a_size_from_the_data_is_held_to_what_tracing_assumed(device):
    def by_item(marks, x):
        torch._check((count := marks.sum().item()) == x.shape[0])
        return x * count

    def by_shape(marks, x):
        torch._check((places := marks.nonzero()).shape[0] == x.shape[0])
        return places[1:, 0], x * 2

    x, marks = rnd(3).to(device), torch.tensor([[1, 0, 1, 1], [1, 0, 0, 1]], device=device)
    for function, dynamic in itertools.product((by_item, by_shape), (False, True)):
        with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
            forward = compiled(function, dynamic, fallback=True)
            torch.testing.assert_close(forward(marks[0], x), function(marks[0], x))
            with pytest.raises(RuntimeError, match=r"Runtime assertion failed|its uses need it to be"):
                forward(marks[1], x)


def check_eight_threads_compile_and_call(device):
    def function(x, weight):
        return (x @ weight).tanh()

    # Dynamo traces for one thread at a time. The backward graph, and each class of sizes, is left to the threads.
    forward = compiled(function, dynamic=True)
    forward(*(rnd(*shape).to(device).requires_grad_() for shape in [(5, 4), (4, 3)]))

    def work(thread):
        for seed in range(5):
            tensors = rnd(5 + 3 * thread, 4, seed=seed).to(device), rnd(4, 3, seed=thread).to(device)
            assert_like_eager(gradients(forward, *tensors), gradients(function, *tensors), 1e-3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
