"""A trace from the disk cache gives what tracing gives, and is used only where nothing that it depends on differs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from egfuse.runtime.memo import Memo
from egfuse.torch import dynamo, programs
from tests.torch.compiling import assert_like_eager, compiled, rnd
from tests.torch.replays import Decoder, smoothed


@pytest.fixture
def traced(monkeypatch, tmp_path):
    """Compiles and calls a function, checks it against eager, and tells whether AOTAutograd traced it."""
    monkeypatch.setenv("EGFUSE_CACHE_DIR", str(tmp_path))
    calls, aot_autograd = [], dynamo.aot_autograd
    monkeypatch.setattr(dynamo, "aot_autograd", lambda **given: (calls.append(None), aot_autograd(**given))[1])

    def run(function, *arguments, twin=None, tolerance=1e-4, **options):
        calls.clear()
        monkeypatch.setattr(programs, "_KNOWN", Memo(100))
        theirs = copy.deepcopy(arguments)
        got = compiled(function, **options)(*arguments)
        assert_like_eager((got, arguments), ((twin or function)(*theirs), theirs), tolerance)
        return bool(calls)

    return run


@torch.no_grad()
def test_a_model_with_other_weights_is_not_traced_again(traced):
    for is_first in True, False:
        model = Decoder()
        twin, version = copy.deepcopy(model), model.cache._version
        assert traced(model, torch.tensor([[3]]), torch.tensor([5]), twin=twin) == is_first
        assert_like_eager(model.cache, twin.cache)
        assert model.cache._version > version


def test_constants_views_and_ops_of_pytorch_s_survive(traced):
    def function(x):
        y = torch.where(x > 0, torch.tensor([1.5, -0.0, 3, -torch.inf]), x).to(torch.float64)
        return smoothed(y).T[1:], y.clamp(max=torch.inf).contiguous(memory_format=torch.contiguous_format), y[2]

    assert [traced(function, rnd(3, 4, seed=n), fallback=True) for n in range(2)] == [True, False]


def test_whatever_the_trace_depends_on_makes_another(traced):
    def function(x, y, scale=2):
        x.mul_(scale)
        return F.scaled_dot_product_attention(x, y, y) + torch.arange(8) / 3

    def others():
        yield x.clone(), y
        yield x.mT.contiguous().mT, y
        yield x.clone(), y, 2.0
        yield x.clone(), y, 3
        yield (same := x.clone()), same[:]
        with sdpa_kernel(SDPBackend.MATH):
            yield x.clone(), y
        with torch.autocast("cpu"):
            yield x.clone(), y
        with torch.inference_mode():
            yield x.clone(), y

    x, y = rnd(1, 2, 4, 8), rnd(1, 2, 4, 8, seed=1)
    first, second = ([traced(function, *each, tolerance=0.03, fallback=True) for each in others()] for _ in range(2))
    assert all(first) and [n for n, is_traced in enumerate(second) if is_traced] == [4]  # AOTAutograd merges those two


def test_options_that_steer_the_trace_make_another(traced):
    heads = [rnd(1, 2, 4, 8, seed=n) for n in range(3)]
    for options in {}, {"without": ["library"]}, {"numerics": "strict"}:
        assert traced(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), *heads, **options)


def test_a_user_s_op_is_always_traced(traced):
    factor = [2]
    library = torch.library.Library("egfuse_traces", "FRAGMENT")
    library.define("scaled(Tensor x) -> Tensor")
    library.impl("scaled", lambda x: x * factor[0], "CompositeImplicitAutograd")
    opaque = torch._dynamo.allow_in_graph(lambda x: x * factor[0])
    for function in lambda x: torch.ops.egfuse_traces.scaled(x), lambda x: opaque(x):
        for factor[0] in 2, 3:
            assert traced(function, rnd(5))


@pytest.mark.parametrize("case", ["gradient", "view", "symbolic"])
def test_what_aotautograd_does_at_run_time_is_left_to_it(traced, case):
    def function(x):
        return x[1:] if case == "view" else None, x * 2

    for _ in range(2):
        assert traced(function, rnd(5).requires_grad_(case == "gradient"), dynamic=case == "symbolic")


def test_the_cache_settings_of_pytorch_are_followed(traced):
    def is_traced(**settings):
        with torch.compiler.config.patch(settings):
            return traced(lambda x: x * 2, rnd(5))

    assert is_traced() and not is_traced() and is_traced(force_disable_caches=True) and is_traced(cache_key_tag="new")
