"""What `mode="reduce-overhead"` promises. Each scenario takes a device: a GPU, or the CPU with imitated graphs."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import egfuse as eg
import egfuse.torch
from egfuse.torch.replay import device as graph_device
from egfuse.torch.replay import policy

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def replayed(function, dynamic=False, **options):
    torch._dynamo.reset()
    options["mode"] = "reduce-overhead"
    return torch.compile(function, backend=egfuse.torch.backend, fullgraph=True, dynamic=dynamic, options=options)


@contextmanager
def graphs(captured, replays):
    """Expects that many graphs to be captured, and that many replays. Each is a number or a range."""
    before, seen, replay = egfuse.torch.report().cuda_graphs, [], graph_device.Recording.replay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph_device.Recording, "replay", lambda self: (seen.append(None), replay(self))[1])
        yield
    counts = egfuse.torch.report().cuda_graphs - before, len(seen)
    for count, wanted in zip(counts, (captured, replays), strict=True):
        assert count in (wanted if isinstance(wanted, range) else [wanted]), f"graphs and replays: {counts}"


def close(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def smoothed(x):
    """PyTorch runs it."""
    return F.avg_pool3d(x[None, None], (1, 1, 3), 1, (0, 0, 1))[0, 0]


def chain(x, w):
    """It has kernels, products and a call."""
    h = (x @ w).softmax(-1)
    return (smoothed(h) @ w).tanh(), h.sum(0)


def weight(device):
    return nn.Parameter(torch.randn(32, 32, device=device) / 6, requires_grad=False)


@scenario
def results_that_are_kept_stay_as_they_are(device):
    run, w, inputs = replayed(chain), weight(device), [torch.randn(8, 32, device=device) for _ in range(6)]
    with graphs(captured=1, replays=5):
        results = [run(x, w) for x in inputs]
    close(results, [chain(x, w) for x in inputs])
    assert len({tensor.data_ptr() for result in results for tensor in result}) == 12


@scenario
def an_argument_is_read_in_place_until_it_moves(device):
    run, w, x = replayed(chain), weight(device), torch.randn(8, 32, device=device)
    with graphs(captured=1, replays=3):
        for _ in range(4):
            close(run(x.normal_(), w.mul_(0.9)), chain(x, w))
    others = [torch.randn(8 * 32 + 1, device=device)[n % 2 :][:256].view(8, 32) for n in range(4)]
    with graphs(captured=1, replays=4):
        close([run(other, w) for other in others], [chain(other, w) for other in others])


@scenario
def other_weights_get_another_graph(device):
    run, weights, x = replayed(chain), [weight(device) for _ in range(3)], torch.randn(8, 32, device=device)
    with graphs(captured=3, replays=6):
        for w in weights * 3:
            close(run(x, w), chain(x, w))
    weights[0].data = old = weights[0].data * 2
    close(run(x, weights[0]), chain(x, old))


@scenario
def the_graphs_of_freed_weights_give_way(device):
    run, x = replayed(chain), torch.randn(8, 32, device=device)
    weights = [weight(device) for _ in range(5)]
    run(x, weights.pop())  # Dynamo may keep the first
    gc.collect()  # the graphs of other tests
    with graphs(captured=4, replays=4):
        while weights:
            w = weights.pop()
            close([run(x, w), run(x, w)], [chain(x, w)] * 2)
    assert len(policy._WITH_GRAPHS) == 1


@scenario
def threads_and_inference_mode_share_nothing(device):
    run, w = replayed(chain), weight(device)

    def work(mode):
        with mode():
            for x in torch.randn(4, 8, 32, device=device):
                close(run(x.clone(), w), chain(x, w))

    with graphs(captured=range(3, 7), replays=9), ThreadPoolExecutor(1) as other:
        work(torch.inference_mode)
        work(torch.no_grad)
        other.submit(work, torch.no_grad).result()


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.qkv, self.head = nn.Embedding(50, 64), nn.Linear(64, 192), nn.Linear(64, 50)
        self.register_buffer("cache", torch.zeros(2, 1, 2, 16, 32))

    def forward(self, token, position):
        q, *kv = self.qkv(F.rms_norm(self.table(token), [64])).view(1, 1, 3, 2, 32).permute(2, 0, 3, 1, 4)
        self.cache[:, :, :, position] = torch.stack(kv)
        mask = (torch.arange(16, device=token.device) <= position)[None]
        logits = self.head(F.scaled_dot_product_attention(q, *self.cache, mask).reshape(1, 1, 64))
        return (logits.argmax(-1) + position) % 50, position + 1, logits


@scenario
@torch.no_grad()
def a_cache_is_written_in_place_and_a_bad_index_is_reported(device):
    torch.manual_seed(0)
    model = Decoder().to(device)
    twin, run, address = copy.deepcopy(model), replayed(model), model.cache.data_ptr()
    ours = theirs = torch.tensor([[3]], device=device), torch.tensor([0], device=device)
    with graphs(captured=range(1, 4), replays=9):
        for _ in range(10):
            version = model.cache._version
            close(ours := run(*ours[:2]), theirs := twin(*theirs[:2]))
            assert model.cache._version > version
    with graphs(captured=0, replays=1), pytest.raises(IndexError, match="embedding"):
        run(ours[0] + 50, ours[1])
        ours[0].cpu()  # waits for the GPU
        run(*ours[:2])
    close(model.cache, twin.cache)
    close(run(*ours[:2]), twin(*theirs[:2]))
    assert model.cache.data_ptr() == address
    eg.synchronize()


def network(device):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Tanh()) for _ in range(4)]
    return nn.Sequential(*layers).to(device)


@scenario
def training_follows_eager(device):
    model, twin = network(device), network(device)
    run, batches = replayed(model), list(torch.randn(40, 8, 32, device=device))

    def step(module, forward, inputs, zero=True):
        """All forward passes come before the first backward pass."""
        if zero:
            module.zero_grad()
        results = [forward(x) for x in inputs]
        loss = sum(result.square().sum() * (n + 1) for n, result in enumerate(results))
        loss.backward(retain_graph=not zero)
        if not zero:
            forward(inputs[0] + 1)  # what is retained must outlive this
            loss.backward()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter -= 1e-3 * parameter.grad
        return results, [parameter.grad for parameter in module.parameters()]

    def both(count, **how):
        inputs = [batches.pop() for _ in range(count)]
        close(step(model, run, inputs, **how), step(twin, twin, inputs, **how), 1e-3)

    with graphs(captured=range(2, 5), replays=8):
        for _ in range(5):
            both(1)
    with graphs(captured=range(2, 6), replays=18):
        for _ in range(3):
            both(3)
    for _ in range(2):
        both(1, zero=False)
    both(12)  # more than a kind has graphs
    with graphs(captured=range(2), replays=range(2)), torch.autograd.graph.save_on_cpu():
        both(1)


@scenario
def random_draws_differ_and_follow_the_seed(device):
    def noisy(x, w):
        return smoothed(F.dropout(x @ w, 0.5)) @ w + torch.rand_like(x)

    run, w, x = replayed(noisy), weight(device), torch.randn(8, 32, device=device)
    with graphs(captured=1, replays=7):
        rounds = [(torch.manual_seed(1), [run(x, w) for _ in range(4)])[1] for _ in range(2)]
    assert len({tuple(each.flatten().tolist()) for each in rounds[0]}) == 4
    close(rounds[0][1:], rounds[1][1:], 0)
    close(rounds[0][0], rounds[1][0])  # a plain call and a replay, as when a checkpoint is computed again


@scenario
def sizes_get_their_own_graphs_within_the_memory(device):
    run, w = replayed(chain, dynamic=True), weight(device)
    inputs = {rows: torch.randn(rows, 32, device=device) for rows in (5, 6, 7, 9)}

    def call(*sizes):
        for rows in sizes:
            close(run(inputs[rows], w), chain(inputs[rows], w))

    gc.collect()  # the graphs of other tests
    with graphs(captured=2, replays=4):
        call(5, 6, 5, 6, 5, 6)
    sizes = [graph.bytes for kind in policy._WITH_GRAPHS for graph in kind.graphs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "MEMORY_SHARE", (sum(sizes) + min(sizes) / 2) / graph_device.total_bytes(w.device))
        patch.setattr(policy, "STALE_CALLS", 6)
        with graphs(captured=0, replays=2):
            call(7, 7, 5, 6)
        with graphs(captured=1, replays=10):  # 6 has gone stale by the end, and gives way
            call(*[5] * 8, 7, 7)
    assert sum(len(kind.graphs) for kind in policy._WITH_GRAPHS) <= 2


@scenario
def what_cannot_be_captured_runs_between_graphs(device):
    def solved(x, w, scale):
        h, total = chain(x, w)
        inverse = torch.linalg.inv(
            h.T @ h + torch.eye(32, device=x.device)
        )  # it waits for the GPU, to check its result
        return chain(h * scale + total, inverse)

    run, w = replayed(solved), weight(device)
    with graphs(captured=range(2, 6), replays=8):
        for x in torch.randn(5, 8, 32, device=device):
            close(run(x.clone(), w, 2.0), solved(x, w, 2.0), 1e-3)


@scenario
def a_number_that_changes_is_never_stale(device):
    def scaled(x, w, scale):
        return chain(x * scale, w)

    run, w, x = replayed(scaled, dynamic=True), weight(device), torch.randn(8, 32, device=device)
    for scale in 2.0, 2.0, 2.0, 3.0, 2.0, 3.0, 3.0, 0.5, torch.tensor(4.0), torch.tensor(4.0), torch.tensor(5.0):
        close(run(x, w, scale), scaled(x, w, scale))


@scenario
def results_keep_their_strides_and_share_memory_as_in_eager(device):
    def parts(x, w):
        h, total = chain(x, w)
        return h.T, *h.split(3), x[1:], total.expand(2, 32)

    run, w, x = replayed(parts), weight(device), torch.randn(8, 32, device=device)
    with graphs(captured=1, replays=2):
        for _ in range(3):
            got, want = run(x, w), parts(x, w)
            for results in got, want:
                results[0].mul_(2)
            close(got, want)
            assert [t.stride() for t in got] == [t.stride() for t in want] and got[4].data_ptr() == x[1:].data_ptr()
