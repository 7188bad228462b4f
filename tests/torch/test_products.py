"""Matrix products as terms, and what the backward pass saves of them."""

import pytest
import torch
import torch.nn.functional as F

import egfuse as eg
from egfuse.torch import capture
from egfuse.torch.passes import common
from tests.torch.compiling import assert_like_eager, compiled, ints, rnd

NAN = torch.full((5,), torch.nan)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_each_product_is_translated(dtype):
    def function(a, b, c):
        return (
            a[0] @ b[0],
            a @ b,
            a[0] @ b[0, :, 1],
            a[0, 0] @ a[1, 1],
            torch.vdot(a[0, 0], a[1, 1]),
            torch.addmm(c[0], a[1], b[1], beta=2, alpha=3),
            torch.baddbmm(c, a, b),
            torch.addbmm(c, a, b, alpha=2),
            torch.addmv(c[:, 0], a[0], b[1, :, 2], beta=-1),
            a[0, :, :0] @ b[0, :0] + 1,
        )

    tensors = [ints(-3, 4, *shape, seed=seed).to(dtype) for seed, shape in enumerate([(2, 3, 4), (2, 4, 5), (3, 5)])]
    assert_like_eager(eg.compile(capture(function, *tensors))(*tensors), function(*tensors), 0)


def test_an_addend_is_not_read_if_its_factor_is_0():
    forward = compiled(lambda c, a, b, beta: torch.addmm(c, a, b, beta=beta), dynamic=True)
    for beta in 0, 2:
        assert_like_eager(forward(NAN, rnd(3, 4), rnd(4, 5), beta), torch.addmm(NAN, rnd(3, 4), rnd(4, 5), beta=beta))


def test_a_bias_is_added_before_the_sum_is_rounded():
    x, weight, bias = (torch.tensor(each, dtype=torch.bfloat16) for each in ([[256, 1]] * 2, [[1, 1]] * 2, [-256] * 2))
    assert compiled(F.linear)(x, weight, bias).tolist() == [[1, 1]] * 2


def attention(q, k, v):
    position = torch.arange(q.shape[-2], device=q.device)
    scores = ((q @ k.mT).float() / 3).masked_fill(position[:, None] < position, -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v


def narrow_attention(q, k, v):
    return (9 * torch.tanh(q @ k.mT / 9) + k[..., :1].mT).softmax(-1) @ v


@pytest.fixture
def tensor_cores(monkeypatch):
    monkeypatch.setattr(common, "TENSOR_CORES", ("cpu",))


def step(function, *tensors):
    """The gradients of the first result, and what was saved for them."""
    leaves, saved = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        result = function(*leaves)
    result = result[0] if isinstance(result, tuple) else result
    gradient = rnd(*result.shape, dtype=torch.bfloat16, seed=9).to(result)
    return torch.autograd.grad(result, [each for each in leaves if each.requires_grad], gradient), saved


def assert_as_accurate_as_eager(gradients, function, *tensors):
    exact = step(function, *(each.float() if each.is_floating_point() else each for each in tensors))[0]
    for mine, eager, wanted in zip(gradients, step(function, *tensors)[0], exact, strict=True):
        assert (mine - wanted).norm() <= 1.5 * (eager - wanted).norm() + 1e-5


@pytest.mark.parametrize(("function", "dynamic"), [(attention, False), (attention, True), (narrow_attention, False)])
def test_attention_saves_neither_scores_nor_weights(function, dynamic, tensor_cores):
    heads = [rnd(2, 3, 48, 8, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    gradients, saved = step(compiled(function, dynamic), *heads)
    assert_as_accurate_as_eager(gradients, function, *heads)
    assert max(each.numel() for each in saved) == heads[0].numel()
    assert sum(each.numel() == heads[0].numel() for each in saved) == 4  # the operands and the result


def test_attention_saves_a_packed_tensor_and_not_copies_of_its_parts(tensor_cores):
    def function(qkv):
        return attention(*(each.unflatten(-1, (3, 8)).transpose(1, 2) for each in qkv.split(24, -1)))

    qkv = rnd(2, 48, 72, dtype=torch.bfloat16)
    gradients, saved = step(compiled(function), qkv)
    assert_as_accurate_as_eager(gradients, function, qkv)
    assert sorted(each.numel() for each in saved)[-2:] == [qkv.numel() // 3, qkv.numel()]  # the result, and `qkv`


def test_scores_that_are_computed_again_meet_their_saved_maximum(tensor_cores):
    """Unrounded, `s * 1e9 / 3` is up to 256 more than its maximum. One weight in each row is 1."""

    def function(q, k, v):
        return ((q @ k.mT).float() * (1e9 / 3)).softmax(-1).to(v.dtype) @ v

    q, v = (ints(1, 4, 1, 48, 8, seed=seed).bfloat16() for seed in range(2))
    k = torch.zeros_like(q).index_fill(1, torch.tensor([7]), 1)
    gradients, saved = step(compiled(function), q, k, v)
    assert max(each.numel() for each in saved) == q.numel()
    torch.testing.assert_close(gradients[2], step(function, q, k, v)[0][2])
    assert all(each.isfinite().all() for each in gradients)


def written_out(q, k, v):
    """The whole softmax is in 16 bits."""
    powers = ((scores := q @ k.mT / 4) - scores.amax(-1, keepdim=True).detach()).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


def scaled_by_a_power_of_two(q, k, v):
    position = torch.arange(q.shape[-2])
    scores = ((q @ k.mT).float() * 0.25).masked_fill(position[:, None] < position, -torch.inf)
    return torch.where(position[:, None] > position + 20, -torch.inf, scores).softmax(-1).to(v.dtype) @ v


def masked_by_a_number(q, k, v):
    """The first row is hidden whole, and so has equal weights."""
    position = torch.arange(q.shape[-2])
    return ((q @ k.mT).float() * 0.25).masked_fill(position[:, None] <= position, -3e38).softmax(-1).to(v.dtype) @ v


@pytest.mark.parametrize(
    "function",
    [scaled_by_a_power_of_two, *(pytest.param(f, marks=pytest.mark.slow) for f in (written_out, masked_by_a_number))],
)
def test_weights_follow_from_two_saved_numbers_of_each_row(function, tensor_cores):
    heads = [rnd(2, 48, 8, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    gradients, saved = step(compiled(function), *heads)
    assert_as_accurate_as_eager(gradients, function, *heads)
    assert sum(each.shape == (2, 48, 1) for each in saved) == 2 and max(map(torch.numel, saved)) == heads[0].numel()


@pytest.mark.parametrize("normalize", [torch.softmax, pytest.param(torch.log_softmax, marks=pytest.mark.slow)])
def test_a_score_above_its_saved_maximum_does_not_overflow(normalize, tensor_cores):
    """Another kernel may add a score up to a little more. Here the saved maximum is lowered to the same effect."""

    def lowered(x):
        return x * (1 - 2**-22) if x.shape[-1] == 1 and x.min() > 1e9 else x

    q, k, v = (ints(1, 4, 1, 48, 8, seed=seed).bfloat16().requires_grad_() for seed in range(3))
    with torch.autograd.graph.saved_tensors_hooks(lowered, lambda x: x):
        result = compiled(lambda q, k, v: normalize((q @ k.mT).float() * 3e9, -1).to(v.dtype) @ v)(q, k, v)
    assert all(each.isfinite().all() for each in torch.autograd.grad(result.sum(), (q, k, v)))


def test_attention_beside_an_output_that_gets_no_gradient(tensor_cores):
    def function(q, k, v):
        return attention(q, k, v), attention(q * torch.inf, v, k)

    heads = [rnd(2, 48, 8, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    assert_as_accurate_as_eager(step(compiled(function), *heads)[0], function, *heads)


def test_a_product_that_is_compared_with_its_minimum_is_not_computed_again(tensor_cores):
    def function(x, centroids):
        return (x @ centroids.T).amin(1)

    tensors = rnd(48, 8, dtype=torch.bfloat16), rnd(40, 8, dtype=torch.bfloat16, seed=1)
    gradients, saved = step(compiled(function), *tensors)
    assert_like_eager(gradients, step(function, *tensors)[0], 2e-2)
    assert any(each.shape == (48, 40) for each in saved)


@pytest.mark.parametrize(("width", "copies"), [(8, 0), (264, 1)])
def test_logits_are_saved_at_most_once(width, copies, tensor_cores):
    def loss(hidden, weight, labels):
        return F.cross_entropy((hidden @ weight.T).float(), labels)

    tensors = rnd(48, width, dtype=torch.bfloat16), rnd(56, width, dtype=torch.bfloat16, seed=1) / 4, ints(0, 56, 48)
    gradients, saved = step(compiled(loss), *tensors)
    assert_as_accurate_as_eager(gradients, loss, *tensors)
    assert [each.dtype for each in saved if each.numel() == 48 * 56] == [torch.bfloat16] * copies


def test_integers_below_their_maximum_are_not_taken_for_a_softmax(tensor_cores):
    def function(q, k, v):
        scores = (q @ k.mT).float()
        signs = (scores > 0).to(torch.uint8)
        return (scores.softmax(-1) * (signs - signs.amax(-1, keepdim=True))).to(v.dtype) @ v

    heads = [rnd(2, 48, 8, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    assert_as_accurate_as_eager(step(compiled(function), *heads)[0], function, *heads)
