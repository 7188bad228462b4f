"""The modes of `torch.compile`, with real CUDA graphs."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F

import egfuse.torch
from egfuse.torch.replay import policy
from tests.torch import replays
from tests.torch.replays import chain, close, graphs, replayed, weight


@pytest.fixture(autouse=True)
def every_program_is_captured(monkeypatch):
    """However few kernels the planner makes of it."""
    monkeypatch.setattr(policy, "FEWEST_STEPS", 1)


@pytest.mark.parametrize("scenario", replays.SCENARIOS, ids=lambda each: each.__name__)
def test_replays(scenario):
    scenario("cuda")


@pytest.mark.parametrize("without", [[], ["library"]])
def test_tensor_maps_and_library_products_follow_the_arguments(without):
    def layers(x, w):
        for _ in range(5):
            x = (x @ w).tanh()
        return x

    w = torch.nn.Parameter((torch.randn(256, 256, device="cuda") / 16).bfloat16(), requires_grad=False)
    run, inputs = replayed(layers, without=without), [torch.randn_like(w) for _ in range(4)]
    with graphs(captured=1, replays=3):
        close([run(x, w) for x in inputs], [layers(x, w) for x in inputs], 0.05)


def test_a_graph_outlives_another_with_its_workspace():
    x, kept, dropped = torch.randn(8, 32, device="cuda"), weight("cuda"), weight("cuda")
    run = replayed(chain)
    with graphs(captured=2, replays=3):
        for w in dropped, dropped, kept, kept:
            run(x, w)
        sorted(policy._WITH_GRAPHS, key=lambda kind: kind.last_used)[-2].graphs.clear()
        gc.collect()
        torch.cuda.empty_cache()
        filler = torch.ones(64 << 20, dtype=torch.uint8, device="cuda")
        close(run(x, kept), chain(x, kept))
    assert filler.all()


def test_a_dead_graphs_memory_is_not_released_under_a_queued_replay():
    """Expandable segments are unmapped without a wait for the whole GPU."""
    run, w, x = replayed(chain), weight("cuda"), torch.randn(8, 32, device="cuda")
    want = chain(x, w)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        run(x, w), run(x, w)
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    gc.collect()
    torch.cuda.empty_cache()  # so that nothing else is freed below, which would wait
    torch.cuda._sleep(500_000_000)
    with graphs(captured=0, replays=1):
        got = run(x, w)
    max(policy._WITH_GRAPHS, key=lambda kind: kind.last_used).graphs.clear()
    torch.cuda.empty_cache()
    assert torch.cuda.current_stream().query()
    close(got, want)


def test_on_another_stream_and_inside_the_callers_own_graph():
    run, w, x, side = replayed(chain), weight("cuda"), torch.randn(8, 32, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with graphs(captured=1, replays=2), torch.cuda.stream(side):
        for _ in range(3):
            close(run(x.normal_(), w), chain(x, w))
    with graphs(captured=0, replays=0), torch.cuda.graph(own := torch.cuda.CUDAGraph(), stream=side):
        results = run(x, w)
    x.normal_()
    own.replay()
    close(results, chain(x, w))


@pytest.mark.filterwarnings("error:egfuse keeps")
def test_max_autotune():
    def layer(x, w):
        return F.rms_norm(x @ w, [512])

    torch._dynamo.reset()
    x, w = (torch.randn(512, 512, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    run = torch.compile(layer, backend=egfuse.torch.backend, mode="max-autotune")
    close([run(x, w) for _ in range(3)], [layer(x, w)] * 3, 0.05)


class Attention(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.patches, self.qkv, self.dropout = torch.nn.Conv1d(64, 64, 3, padding=1), torch.nn.Linear(64, 192), dropout

    def forward(self, x):
        q, k, v = self.qkv(F.gelu(self.patches(x)).mT).view(2, 16, 3, 2, 32).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout).tanh().square().mean()


@pytest.mark.parametrize(("dtype", "dropout"), [(torch.float32, 0), (torch.bfloat16, 0), (torch.float32, 1e-9)])
def test_convolution_and_attention_train(dtype, dropout):
    model = Attention(dropout).to("cuda", dtype)
    twin, run = copy.deepcopy(model), replayed(model)
    with graphs(captured=range(1, 12), replays=range(3, 20)):
        for x in torch.randn(4, 2, 64, 16, device="cuda", dtype=dtype):
            for module, forward in (model, run), (twin, twin):
                module.zero_grad()
                forward(x).backward()
            close(*([p.grad for p in module.parameters()] for module in (model, twin)), 0.01)


def test_transformers_generates_from_a_graph():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=500, num_hidden_layers=2, **sizes))
    model, prompt = model.cuda().eval(), torch.randint(3, 500, (1, 5), device="cuda")
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "cache_implementation": "static"}
    want = model.generate(prompt, **settings, disable_compile=True)
    torch._dynamo.reset()
    with graphs(captured=range(1, 8), replays=range(9, 100)):
        got = model.generate(
            prompt, **settings, compile_config=transformers.CompileConfig(backend=egfuse.torch.backend)
        )
    assert torch.equal(got, want)
