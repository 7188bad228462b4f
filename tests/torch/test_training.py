"""What is done for the speed of a training step keeps its gradients."""

import pytest
import torch
import torch.nn.functional as F

from egfuse.compiler.pipeline import Pipeline
from egfuse.torch import dynamo
from egfuse.torch.nodes import example, is_library_call, op_name
from egfuse.torch.passes import common, products
from tests.torch.compiling import assert_like_eager, compiled, rnd


def loss_and_scores(x, weight):
    scores = (x @ weight).tanh()
    return scores.square().mean(), scores


def gradients(function, pick, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(pick(function(*leaves)), leaves)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unused_output_gets_no_tensor_of_zeros(dynamic, monkeypatch):
    made, wrap = [], dynamo.wrap

    def spy(module, *rest):
        made.append([node for node in module.graph.nodes if "zeros" in op_name(node)])
        return wrap(module, *rest)

    monkeypatch.setattr(dynamo, "wrap", spy)
    function, tensors = compiled(loss_and_scores, dynamic), (rnd(5, 7), rnd(7, 3))
    for pick in 2 * (lambda out: out[0], lambda out: out[1].sum(), lambda out: out[0] + out[1].sum()):
        assert_like_eager(gradients(function, pick, *tensors), gradients(loss_and_scores, pick, *tensors))
    assert made == [[]] * 4  # the forward graph, and a backward graph for each set of outputs


def test_a_graph_may_be_retained_after_one_that_was_not():
    def twice(out):
        out.backward(retain_graph=True)
        return out

    def function(x, weight):
        return (x @ weight).sin().sum()

    ours, tensors = compiled(function), (rnd(5, 7), rnd(7, 3))
    for pick in (lambda out: out, twice):
        assert_like_eager(gradients(ours, pick, *tensors), gradients(function, pick, *tensors))


def test_an_input_that_is_overwritten_is_not_saved():
    def function(x, weight):
        y = (x * 2).sin() @ weight
        x.add_(1)
        return y.sum()

    def of_a_copy(function):
        return gradients(lambda x, weight: function(x.clone(), weight), lambda loss: loss, rnd(4, 5), rnd(5, 3))

    assert_like_eager(of_a_copy(compiled(function)), of_a_copy(function))


def test_a_buffer_is_saved_as_it_was_before_its_update():
    def function(x, weight, buffer):
        loss = ((x @ weight) * (buffer[0] + 1)).sin().sum()
        buffer.mul_(2)
        return loss

    def with_a_buffer(function):
        return gradients(lambda x, weight: function(x, weight, rnd(1, 3)), lambda loss: loss, rnd(4, 5), rnd(5, 3))

    assert_like_eager(with_a_buffer(compiled(function)), with_a_buffer(function))


def test_workers_compile_both_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("EGFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dynamo, "_worker_count", lambda module: 1)
    monkeypatch.setattr(Pipeline, "compile", lambda *_: pytest.fail("a fusion was compiled in this process"))
    loss, tensors = (lambda out: out[0]), (rnd(6, 7), rnd(7, 11))

    def function(x, weight):
        """The inner `tanh` is saved and not returned, so the backward pass may overwrite it."""
        return loss_and_scores((x @ weight).tanh(), weight.T)

    assert_like_eager(gradients(compiled(function), loss, *tensors), gradients(function, loss, *tensors))


@pytest.fixture
def calls(monkeypatch):
    """The products and library calls that are compiled, on a CPU that is treated as if it had tensor cores."""
    found, wrap = [], dynamo.wrap

    def spy(module, steps, *rest):
        found.extend(filter(is_library_call, module.graph.nodes))
        return wrap(module, steps, *rest)

    monkeypatch.setattr(dynamo, "wrap", spy)
    monkeypatch.setattr(common, "TENSOR_CORES", ("cpu",))
    return found


def step(function, *tensors, narrow=True):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
        result = function(*leaves)
    return result, torch.autograd.grad(result, leaves, rnd(*result.shape, dtype=result.dtype, seed=9))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(F.linear, [(2, 8, 13), (11, 13), (11,)]), (lambda a, b: a.mT @ b, [(2, 16, 9), (2, 16, 5)])],
    ids=["linear", "batched"],
)
def test_products_get_aligned_rows(function, shapes, calls, monkeypatch):
    monkeypatch.setattr(products, "_PRODUCTS_A_BYTE", 0)
    tensors = [rnd(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_like_eager(step(compiled(function), *tensors), step(function, *tensors), 2e-2)
    matrices = [example(node) for call in calls for node in (call, *call.args[:3]) if isinstance(node, torch.fx.Node)]
    assert len(calls) == 3
    assert all(stride == 1 or stride % 8 == 0 for matrix in matrices for stride in matrix.stride())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_patches_are_one_product(layout, calls):
    def embed(x, weight, bias):
        return F.conv2d(x, weight, bias, stride=(2, 4))

    tensors = rnd(2, 3, 7, 9).contiguous(memory_format=layout), rnd(8, 3, 2, 4, seed=1), rnd(8, seed=2)
    got, want = step(compiled(embed), *tensors), step(embed, *tensors)
    assert_like_eager(got[0], want[0], 2e-2)
    torch.testing.assert_close(got[1], want[1], rtol=2e-2, atol=2e-2)
    assert sorted(map(op_name, calls)) == ["aten.addmm.default", "aten.mm.default", "aten.mm.default"]


def written_through_a_view(x):
    mask = torch.ones(6, 6, dtype=torch.bool)
    mask[:, 1:].logical_and_(x[0, 0, :, :5] > 0)
    return mask


LIBRARY = torch.library.Library("masks", "DEF")
LIBRARY.define("hide(Tensor(a!) mask) -> ()")
LIBRARY.impl("hide", lambda mask: (mask.tril_(2), None)[1], "CPU")
LIBRARY.impl("hide", lambda mask: None, "Meta")


def written_by(write):
    def mask(x):
        write(allowed := torch.ones(6, 6, dtype=torch.bool))
        return allowed

    return mask


@pytest.mark.parametrize(
    ("mask", "is_dropped"),
    [
        (lambda x: (torch.arange(6)[:, None] >= torch.arange(6)).expand(2, 1, 6, 6), True),
        (lambda x: torch.ones(1, 6, dtype=torch.bool), True),
        (lambda x: torch.ones(6, 6, dtype=torch.bool).tril(1), False),
        (lambda x: torch.randint(1, (6, 6)) == 0, False),
        (written_through_a_view, False),
        (written_by(lambda mask: torch._foreach_zero_([mask[0, 1:]])), False),
        (written_by(torch.ops.masks.hide), False),
    ],
    ids=["causal", "full", "other", "random", "written", "foreach", "custom"],
)
def test_a_known_mask_is_dropped(mask, is_dropped, calls):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, mask(x))

    x = rnd(2, 3, 6, 8)
    assert_like_eager(compiled(attend, fallback=True)(x), attend(x))
    assert [len(call.all_input_nodes) for call in calls] == [1 if is_dropped else 2]


@pytest.mark.parametrize("after", [lambda y: y.view(6, 6, 8), lambda y: y.transpose(1, 2).contiguous()])
def test_a_mask_that_kept_attention_off_its_fused_kernel(after, calls):
    """PyTorch's fused kernels take no mask of three axes here, and its formula gives other strides than they do."""

    def attend(x):
        heads = x.transpose(1, 2)
        return after(F.scaled_dot_product_attention(heads, heads, heads, torch.ones(3, 6, 6, dtype=torch.bool)))

    x = rnd(2, 6, 3, 8)
    assert_like_eager(compiled(attend)(x), attend(x))
    assert ["attention" in op_name(call) for call in calls] == [True]


def saved_by(function, *tensors):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        results = step(function, *tensors, narrow=False)
    return results, saved


def test_pooling_saves_short_indices_and_no_activation():
    def block(x, weight):
        return F.max_pool2d((x @ weight).relu(), 3, 2, 1)

    tensors = rnd(1, 2, 9, 4), rnd(4, 10, seed=1)
    results, saved = saved_by(compiled(block), *tensors)
    assert_like_eager(results, step(block, *tensors, narrow=False))
    assert [tensor.dtype for tensor in saved if not tensor.is_floating_point()] == [torch.int16]
    assert sum(tensor.numel() == 2 * 9 * 10 for tensor in saved) == 1


def test_a_norm_does_not_save_a_second_form_of_the_residual():
    def block(x, weight, scale):
        residual = x + x @ weight
        return residual + F.layer_norm(residual, [16], scale) @ weight

    tensors = rnd(12, 16), rnd(16, 16, seed=1) / 4, rnd(16, seed=2)
    results, saved = saved_by(compiled(block), *tensors)
    assert_like_eager(results, step(block, *tensors, narrow=False))
    x, weight, _ = tensors
    normalised = F.layer_norm(x + x @ weight, [16])
    assert not any(tensor.shape == x.shape and torch.allclose(tensor, normalised, atol=1e-4) for tensor in saved)


def test_convolutions_get_their_channels_last_and_the_user_does_not(calls):
    def block(x, weight):
        hidden = F.conv2d(x, weight, padding=1).relu()
        return F.conv2d(hidden, weight, padding=1) + hidden.flatten(2).mean(2)[:, :, None, None]

    tensors = rnd(2, 4, 5, 6), rnd(4, 4, 3, 3, seed=1) / 6
    assert_like_eager(step(compiled(block), *tensors), step(block, *tensors), 5e-2)
    assert len(calls) == 4
    assert all(example(operand).stride(1) == 1 for call in calls for operand in call.all_input_nodes)


def test_the_user_s_copy_of_an_image_is_not_taken_for_the_one_in_its_old_layout(calls):
    def block(x, weight):
        image = F.conv2d(x, weight)
        return image.clone() * 2, image.flatten(2) @ image.flatten(2).mT

    x, weight = rnd(2, 4, 5, 6).bfloat16().requires_grad_(), rnd(4, 4, 3, 3, seed=1).bfloat16() / 6
    assert_like_eager(compiled(block)(x, weight), block(x, weight), 5e-2)


def test_an_image_gets_its_old_layout_back_where_pytorch_copies_it(calls):
    def block(x, weight, keep):
        return F.conv2d(x[keep], weight).flatten(1) * 2

    tensors = rnd(3, 4, 5, 6).bfloat16(), rnd(4, 4, 3, 3, seed=1).bfloat16() / 6, torch.tensor([True, False, True])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_like_eager(compiled(block, fallback=True)(*tensors), block(*tensors), 5e-2)


def test_an_image_and_its_alias_share_their_memory(calls):
    def block(x, weight):
        image = F.conv2d(x, weight)
        return image, image.detach()

    image, alias = compiled(block)(rnd(2, 4, 5, 6).bfloat16(), rnd(4, 4, 3, 3, seed=1).bfloat16())
    assert image.is_contiguous() and image.data_ptr() == alias.data_ptr()


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, (2, 3), (3, 1), 1, count_include_pad=False),
        lambda x: F.adaptive_avg_pool2d(x, (2, 3)),
        lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1),
    ],
)
def test_average_pooling(pool):
    x = rnd(2, 3, 8, 6).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(step(compiled(pool), x, narrow=False), step(pool, x, narrow=False))
