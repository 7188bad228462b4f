"""A whole graph is one program, in which PyTorch runs what egfuse does not translate."""

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

import egfuse as eg
from egfuse.compiler.dumps import read_calls
from tests.torch.compiling import assert_like_eager, compiled, peaks, rnd
from tests.torch.effects import programs_run
from tests.torch.test_splitter import storages


def in_one_program(function, *tensors, dynamic=False):
    with programs_run() as programs:
        got = compiled(function, dynamic, fallback=True)(*tensors)
    assert_like_eager(got, function(*tensors))
    assert len(programs) == 1
    return got


@pytest.mark.parametrize("dynamic", [False, True])
def test_calls_between_kernels(dynamic):
    def function(x, weight):
        q, k, v = (F.conv1d(x.tanh(), weight) * 2).mT[:, None].split(4, -1)
        ranked, places = (F.scaled_dot_product_attention(q, k, v) + v).sort(-1)
        return ranked @ k.mT, places[..., 1:], x.shape[-1] * 2

    in_one_program(function, rnd(2, 3, 9), rnd(12, 3, 2, seed=1), dynamic=dynamic)


def test_values_that_no_kernel_could_read():
    def function(x, angles):
        turned = torch.view_as_complex(x * 2) * torch.polar(torch.ones_like(angles), angles.sin())
        return torch.view_as_real(turned).sum(-1), turned

    in_one_program(function, rnd(5, 3, 2), rnd(5, 3, seed=1))


@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_numbers_and_sizes_that_depend_on_data():
    def function(x):
        positive = x[x > 0]
        return x.bfloat16() * x.amax().item(), x + positive.shape[0], positive * 2

    in_one_program(function, rnd(9))


def test_a_copy_of_a_call_s_result_or_operand_has_memory_of_its_own():
    def function(x):
        found, same = peaks(x, 0)[0], x.clone()
        return (
            found,
            found.clone(),
            found[1:],
            same.view(torch.int32),
            same,
            x.clone().view(torch.int32),
            x.view(torch.int32),
        )

    x = rnd(4, 4)
    assert storages([*in_one_program(function, x), x]) == storages([*function(x), x])


def test_an_argument_is_not_written_while_an_alias_of_it_is_read():
    def function(x):
        x.copy_(x.view(torch.int32).flip(0).float())

    mine, eager = rnd(5000), rnd(5000)
    compiled(function, fallback=True)(mine)
    function(eager)
    assert torch.equal(mine, eager)


def test_an_error_of_pytorch_s_is_raised_as_it_is():
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        compiled(lambda x: torch.linalg.inv(x * 2) + 1, fallback=True)(torch.zeros(3, 3))


def test_the_backward_pass_lets_go_of_each_activation():
    activations, alive = [], []

    @torch.library.custom_op("egfuse_test::count", mutates_args=())
    def count(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(not storage.expired() for storage in activations))
        return gradient * x.cos()

    @torch.library.custom_op("egfuse_test::note", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        activations.append(StorageWeakRef(x.untyped_storage()))
        return x.sin()

    count.register_fake(lambda gradient, x: torch.empty_like(x))
    note.register_fake(torch.empty_like)
    note.register_autograd(
        lambda context, gradient: count(gradient, *context.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )

    def function(x, weight):
        for _ in range(4):
            x = note(x @ weight)
        return x.sum()

    compiled(function, fallback=True)(rnd(8, 8).requires_grad_(), rnd(8, 8, seed=1)).backward()
    assert alive == [4, 3, 2, 1]


def test_a_bad_index_names_its_own_line():
    def function(table, ids):
        rows = F.embedding(ids, table)
        return peaks(rows, 0)[0] * 2

    with pytest.raises(IndexError, match=rf"embedding.*test_calls.py:{function.__code__.co_firstlineno + 1}$"):
        compiled(function, fallback=True)(rnd(4, 3), torch.tensor([0, 4]))


def test_a_dump_has_the_kernels_work_and_the_sizes_that_ran(tmp_path, monkeypatch):
    monkeypatch.setenv("EGFUSE_DUMP", str(tmp_path))
    compiled(lambda x: peaks(x.atan(), 0)[0] * 3, dynamic=True, fallback=True)(x := rnd(7, 5))
    (path,) = tmp_path.glob("*.json")
    (layouts,) = read_calls(fusion := eg.load(path), path)
    assert [layout.shape for layout in layouts] == [(7, 5), (), (7, 5)]  # the second is the pair that `peaks` gives
    assert_like_eager(eg.compile(fusion)(x, False, -x)[0], x.atan())


def test_a_mixture_of_experts_with_sizes_from_the_data():
    def mixture(x, router, experts):
        weights, chosen = (x @ router).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            tokens, ranks = torch.where(chosen == number)
            total.index_add_(0, tokens, F.silu(x[tokens] @ expert) * weights[tokens, ranks, None])
        return total

    forward = compiled(mixture, fallback=True)
    for seed in range(4):  # so few tokens that an expert may get one, or none
        leaves = [each.requires_grad_() for each in (rnd(2, 4, seed=seed), rnd(4, 3), rnd(3, 4, 4))]
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            results = forward(*leaves), mixture(*leaves)
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), leaves)) for y in results))
