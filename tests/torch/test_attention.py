"""`scaled_dot_product_attention` and `flex_attention` as terms, and the choice between them and PyTorch's kernels."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

from egfuse.compiler.options import parse_options
from egfuse.torch.attention import blocks, choice
from egfuse.torch.attention.calls import attention_as_terms
from egfuse.torch.attention.sdpa import SDPA as SDPA_TARGET
from egfuse.torch.passes import common
from tests.torch.attention import FLEX, SDPA, assert_near_exact, band, converted, heads, sdpa
from tests.torch.compiling import assert_like_eager, compiled, rnd

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
TERMS = {"without": ["library"]}


def cases(table, *quick):
    slow = pytest.mark.slow
    return [pytest.param(*case, id=name, marks=() if name in quick else slow) for name, case in table.items()]


@pytest.fixture
def tensor_cores(monkeypatch):
    monkeypatch.setattr(common, "TENSOR_CORES", ("cpu",))


@pytest.fixture
def flex_gradients(monkeypatch):
    """PyTorch refuses them on the CPU, though eager can compute them."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


@pytest.mark.parametrize(("function", "tensors"), cases(SDPA, "bias with a gradient", "shared keys"))
def test_sdpa(function, tensors):
    assert_near_exact(compiled(function, **TERMS), function, tensors)


@pytest.mark.parametrize(("function", "tensors"), cases(SDPA, "boolean mask"))
def test_sdpa_on_tensor_cores(function, tensors, tensor_cores):
    assert_near_exact(compiled(function, **TERMS, target="sim"), function, converted(tensors, torch.bfloat16))


@pytest.mark.parametrize(("make", "tensors"), cases(FLEX, "lists that disagree"))
def test_flex(make, tensors, flex_gradients):
    assert_near_exact(compiled(function := make(*tensors)), function, tensors)


@pytest.mark.parametrize(("make", "tensors"), cases(FLEX))
def test_flex_on_tensor_cores(make, tensors, flex_gradients, tensor_cores):
    assert_near_exact(compiled(function := make(*tensors), target="sim"), function, converted(tensors, torch.bfloat16))


@pytest.mark.parametrize(
    ("function", "tensors"), cases({name: SDPA[name] for name in ("boolean mask", "padding")}, "padding")
)
def test_a_row_that_sees_no_key_gives_0_in_the_library_too(function, tensors, tensor_cores, monkeypatch):
    calls = []

    def like_cudnn(q, k, v, mask):
        """Its mask is finite, and its gradient is NaN for a row of -inf."""
        calls.append(mask)
        scores = q.float() @ k.float().mT / 32**0.5 + (mask if mask.is_floating_point() else ~mask * -65504.0)
        return (scores.softmax(-1).nan_to_num() @ v.float()).to(q.dtype)

    monkeypatch.setattr("egfuse.torch.attention.sdpa.SDPA", like_cudnn)
    mine, tensors = compiled(function), converted(tensors, torch.bfloat16)
    assert_near_exact(mine, function, tensors)
    assert calls
    calls.clear()
    torch.testing.assert_close(mine(*tensors), function(*tensors), rtol=0.02, atol=0.02)
    assert calls


def test_the_library_s_result_under_a_mask_has_eager_s_strides(tensor_cores):
    def attend(q, k, v, mask):
        with torch.autocast("cpu"):
            return sdpa(*(x.transpose(1, 2) for x in (q, k, v)), attn_mask=mask, scale=0.1)

    tensors = *(x.transpose(1, 2).contiguous().requires_grad_() for x in heads()), band()
    assert_like_eager(compiled(attend)(*tensors), attend(*tensors), 0.02)


def test_dropout_drops_the_same_weights_in_both_passes():
    """With the identity for values, the result is the weights."""
    q, k, _ = heads(keys=32)
    v, gradient = torch.eye(32).repeat(2, 2, 1, 1).requires_grad_(), rnd(2, 2, 40, 32, seed=5)
    dropped = compiled(lambda *x: sdpa(*x, dropout_p=0.25), **TERMS)(q.requires_grad_(), k, v)
    wanted = (sdpa(q, k, v.detach()) * (dropped != 0) / 0.75) @ v
    assert 0.2 < (dropped == 0).float().mean() < 0.3
    mine, exact = ([each, *torch.autograd.grad(each, (q, v), gradient)] for each in (dropped, wanted))
    torch.testing.assert_close(mine, exact)


def test_autocast_rounds_the_bias():
    def attend(q, k, v, bias):
        with torch.autocast("cpu"):
            return sdpa(q, k, v, bias)

    bias = 1000 + rnd(20, 24)
    bias[3] = torch.finfo(torch.float32).min
    tensors = *heads(20, 24), bias
    assert_like_eager(compiled(attend, **TERMS)(*tensors), attend(*tensors), 0.02)


def test_symbolic_lengths_under_autocast():
    def attend(q, k, v):
        with torch.autocast("cpu"):
            return sdpa(q.transpose(1, 2), k, v, is_causal=True)

    mine = compiled(attend, dynamic=True, **TERMS)
    for q, k, v in heads(20, 24), heads(23, 21):
        q = q.transpose(1, 2).contiguous()
        assert_like_eager(mine(q, k, v), attend(q, k, v), 0.02)


def test_only_the_arguments_the_result_and_numbers_of_each_row_are_saved(tensor_cores):
    q, k, v = (rnd(2, 256, 2, 32, dtype=torch.bfloat16).transpose(1, 2).requires_grad_() for _ in range(3))
    mask, saved = band(256, 256), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = compiled(sdpa, **TERMS)(q, k, v, mask)
    assert {x.data_ptr() for x in saved if x.shape[-1] > 1} == {x.data_ptr() for x in (q, k, v, mask, result)}


def takes_terms(function, *tensors):
    """For each call of attention, on an H100."""
    found = []

    class Chosen(BaseException):
        pass

    def backend(gm, _):
        calls = gm.graph.find_nodes(op="call_function", target=SDPA_TARGET)
        with attention_as_terms(gm, parse_options({"target": "sm_90"})):
            found.extend(call.target is not SDPA_TARGET for call in calls)
        assert all(call.target is SDPA_TARGET for call in calls)
        raise Chosen

    torch._dynamo.reset()
    with pytest.raises(Chosen):
        torch.compile(function, backend=backend, dynamic=False)(*tensors)
    return found


def hollow(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def decode(q, k, v):
    """The library needs a copy of the cache for each of four query heads."""
    return sdpa(q, *(x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k, v)))


def test_terms_win_where_they_spare_a_copy_and_equal_layers_are_tried_once(tensor_cores, monkeypatch):
    trials, trial = [], choice._trial
    monkeypatch.setattr(choice, "_trial", lambda *args: trials.append(args) or trial(*args))
    tensors = hollow(8, 32, 1, 128), hollow(8, 8, 4096, 128), hollow(8, 8, 4096, 128)
    assert takes_terms(lambda q, k, v: decode(decode(q, k, v), v, k), *tensors) == [True, True]
    monkeypatch.setattr(choice, "_KNOWN", choice.Memo(8))
    assert takes_terms(decode, *tensors) == [True] and len(trials) == 1
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert takes_terms(decode, *tensors) == [False]


def test_the_library_keeps_what_the_terms_do_not_clearly_win(tensor_cores):
    cache = hollow(8, 8, 4096, 128)
    assert takes_terms(sdpa, hollow(8, 8, 4, 128), cache, cache.detach()) == [False]
    assert takes_terms(lambda x: sdpa(x, x, x, dropout_p=0.1), cache) == [False]
    assert takes_terms(lambda x: sdpa(x, x, x), hollow(1, 8, 512, 64, dtype=torch.float32)) == [False]


def test_short_inference_is_spared_the_library_s_call_and_training_is_not(tensor_cores):
    def shared(q, k, v):
        return sdpa(q, k, v, enable_gqa=True)

    query, keys, values = hollow(1, 32, 1, 64), hollow(1, 8, 1024, 64), hollow(1, 8, 1024, 64)
    assert takes_terms(shared, query, keys, values) == [True]
    assert takes_terms(shared, query.requires_grad_(), keys, values) == [False]


def test_terms_that_would_store_the_scores_lose_to_any_kernel(tensor_cores, monkeypatch):
    monkeypatch.setattr(choice.Problem, "library_us", lambda *_: 1e9)
    assert takes_terms(lambda x: sdpa(x, x, x), hollow(1, 2, 4096, 1024)) == [False]
    assert takes_terms(lambda x: sdpa(x, x, x), hollow(1, 2, 4096, 64)) == [True]


@pytest.mark.slow
def test_flex_with_symbolic_sizes_and_a_captured_number():
    def attend(q, k, v, bias, offset):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[h, j] + (i - j).clamp(max=offset) / 9)

    mine = compiled(attend, dynamic=True)
    for arguments in (*heads(20, 24), rnd(2, 24), 3), (*heads(23, 21), rnd(2, 21), 5):
        assert_like_eager(mine(*arguments), attend(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_long_flex_on_the_cpu_goes_by_blocks(dtype, monkeypatch):
    """Ragged lengths, shared keys, rows that see nothing, and a gap between the first keys and a window."""
    bias, steps, loop = rnd(4, 700), [], blocks._Loop.__call__

    def sees(b, h, i, j):
        return ((j < 3) | ((j > i + 380) & (j < i + 450 + 100 * b))) & (i % 50 > 0)

    def attend(q, k, v, mask):
        return flex.flex_attention(
            q, k, v, lambda s, b, h, i, j: s + bias[h, j], mask, enable_gqa=True, return_lse=True
        )

    monkeypatch.setattr(blocks._Loop, "__call__", lambda *args: steps.append(args) or loop(*args))
    tensors = *converted(heads(300, 700, query_heads=4), dtype), flex.create_block_mask(sees, 2, None, 300, 700, "cpu")
    assert_like_eager(compiled(attend)(*tensors), attend(*tensors), 1e-5 if dtype is torch.float32 else 0.02)
    assert len(steps) == 1
