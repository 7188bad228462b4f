"""Branches, loops and other ops that leave nothing to PyTorch's kernels."""

import pytest
import torch
from torch._higher_order_ops import while_loop

import egfuse.torch
from egfuse.torch import index_checks
from tests.torch.compiling import assert_like_eager, compiled, ints, left_to_pytorch, rnd


def choose(x, w):
    def inner(x):
        return torch.cond(x.max() > 2, lambda x: x.sin() * 2, lambda x: x.cos() + 1, (x,))

    return torch.cond(x.sum() > 0, lambda x: inner(x @ w), lambda x: (x.exp() + x).tanh(), (x,)) * 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_nested_branches_and_their_gradients(dynamic):
    run, before, w = compiled(choose, dynamic), egfuse.torch.report().compiled, rnd(6, 6).abs().requires_grad_()
    for x in rnd(5, 6).abs(), rnd(5, 6).abs() / 100, -rnd(7 if dynamic else 5, 6).abs():
        x.requires_grad_()
        got, want = run(x, w), (torch.where((x @ w).max() > 2, (x @ w).sin() * 2, (x @ w).cos() + 1))
        want = 3 * torch.where(x.sum() > 0, want, (x.exp() + x).tanh())
        assert_like_eager(*([y, torch.autograd.grad(y.sum(), (x, w))] for y in (got, want)))
    assert egfuse.torch.report().compiled > before + 20


def test_a_loop():
    def halve(x):
        return while_loop(lambda n, x: x.abs().max() > 1, lambda n, x: (n + 1, x / 2), (torch.tensor(0), x))

    run = compiled(halve)
    for scale, count in (0.5, 0), (20.0, 5):
        x = torch.tensor([scale, -0.25])
        assert_like_eager(run(x), (torch.tensor(count), x / 2**count))


def test_a_body_that_could_pass_a_bad_index_to_a_write_runs_in_pytorch(monkeypatch):
    def update(state, index):
        state += torch.cond(state.sum() > 0, lambda: state[index], lambda: state * 2)

    monkeypatch.setattr(index_checks, "REPORT_LATER", ("cpu",))
    state, index = rnd(5).abs(), ints(0, 5, 5)
    want = state + state[index]
    with left_to_pytorch() as left, torch.no_grad():
        compiled(update, fallback=True)(state, index)
    assert left == {"cond": 1}
    assert_like_eager(state, want)


def test_a_view_of_another_dtype_keeps_bits_and_memory():
    def bits(x):
        return ((x * 2).view(torch.int32) & 0x7F800000).view(torch.float32) + 1, x.view(torch.int16)

    got, want = compiled(bits)(x := rnd(3, 4)), bits(x)
    assert_like_eager(got, want, 0)
    assert got[1].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("dynamic", [False, True])
def test_linspace(dynamic):
    def ranges(x):
        lengths = (0, 1, 2, 9, x.shape[0])
        return [torch.linspace(-0.3, 7, n, dtype=dtype) for n in lengths for dtype in (torch.float32, torch.float64)]

    got, want = compiled(ranges, dynamic)(x := rnd(100)), ranges(x)
    assert_like_eager(got, want, 1e-6)
    assert all(a[0] == b[0] and a[-1] == b[-1] for a, b in zip(got[2:], want[2:], strict=True))


def test_a_nested_region_is_compiled():
    @torch.compiler.nested_compile_region
    def layer(x, w):
        return (x @ w).sin()

    def gradient(function):
        w = rnd(3, 3, seed=1).requires_grad_()
        return torch.autograd.grad(function(rnd(2, 3), w).sum(), w)

    def model(x, w):
        return layer(layer(x, w), w)

    assert_like_eager(gradient(compiled(model)), gradient(model))


def test_a_size_is_not_read_from_the_stride_of_an_axis_of_one_element():
    @torch.library.custom_op("egfuse_test::oddly_strided", mutates_args=())
    def oddly_strided(x: torch.Tensor) -> torch.Tensor:
        return x.clone().as_strided(x.shape, (2, 1))

    oddly_strided.register_fake(torch.empty_like)

    def function(x):
        branches = (lambda y: torch.fft.rfft(y[:, 1:]).abs()), lambda y: torch.fft.rfft(y[:, :-1]).abs()
        return torch.cond(x.sum() > 0, *branches, (oddly_strided(x),))

    assert_like_eager(compiled(function, dynamic=True, fallback=True)(rnd(1, 7)), function(rnd(1, 7)))
