"""Complex tensors are pairs of reals, so kernels fuse through them."""

import pytest
import torch

import egfuse.torch  # noqa: F401


def rnd(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def agrees(function, *arguments, dynamic=False, fallback=False):
    torch._dynamo.reset()
    compiled = torch.compile(
        function, backend="egfuse", fullgraph=True, dynamic=dynamic, options={"fallback": fallback}
    )
    found, expected = compiled(*arguments), function(*arguments)
    torch.testing.assert_close(found, expected, check_stride=True, rtol=1e-4, atol=1e-4)
    if needing := [x for x in arguments if x.requires_grad]:
        gradients = [torch.autograd.grad(each, needing, rnd(*each.shape)) for each in (found, expected)]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_rotary_embedding_and_its_gradient(dynamic):
    def rotate(x, turns):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns[: x.shape[1]]).flatten(-2)

    agrees(rotate, rnd(3, 7, 16).requires_grad_(), rnd(9, 8, dtype=torch.complex64), dynamic=dynamic)


def test_formulas_views_and_results():
    def function(z, x):
        w = torch.where(x > 0, (z * 1j + x).exp() / (z - 2), torch.polar(x.abs(), x) ** 2)
        mixed = torch.cat([w.T, z.conj().T * 0.5]).to(torch.complex128)
        return w, w[1:], mixed.sum(0), mixed.sqrt().log().angle(), w.abs() + w.imag, torch.complex(x, -x) == z

    agrees(function, rnd(4, 5, dtype=torch.complex64), rnd(4, 5))


def test_gradients_through_complex_numbers():
    """Autograd conjugates the number itself, so the op's operand is no tensor."""

    def function(x):
        z = torch.complex(x, x * x + 1)
        return torch.view_as_real(z * (1 + 2j) + z / (2 - 1j) + 1j / z + x * 2j + x / 1j)

    agrees(function, rnd(5).requires_grad_())


def test_between_calls_of_the_library():
    def function(x, z):
        spectrum = torch.fft.rfft(x * 2) * z.conj()
        z.mul_(1)
        return torch.fft.irfft(spectrum), spectrum.conj(), (spectrum @ spectrum.mH) * 2

    agrees(function, rnd(3, 8), rnd(5, dtype=torch.complex64), fallback=True)


def test_a_result_and_its_parts_share_their_memory():
    def function(x):
        z, pairs = torch.complex(x, x * 2), x * 3
        return z, z.imag, z.conj(), pairs, torch.view_as_complex(pairs)

    torch._dynamo.reset()
    forward = torch.compile(function, backend="egfuse", fullgraph=True, options={"fallback": False})
    found, expected = forward(rnd(3, 2)), function(rnd(3, 2))
    for results in found, expected:
        results[0].mul_(2), results[3].add_(1)
    torch.testing.assert_close(found, expected)
