"""Graphs, faults, threads, allocators and the cache, on a real GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import egfuse as eg

ROUTES = pytest.mark.parametrize("emit", ["cuda", "ptx"])

affine = eg.jit(lambda x, a: x * a + 1)
total = eg.jit(lambda x: eg.sum(x))  # on large inputs, two kernels with scratch between them


def softmax(x):
    e = eg.exp(x - eg.max(x, axis=1, keepdims=True))
    return e / eg.sum(e, axis=1, keepdims=True)


def integers(*shape):
    """Floats whose sums are exact in any order."""
    return torch.randint(-2, 3, shape, device="cuda").float()


@ROUTES
@pytest.mark.parametrize("width", [197, 50257, 262144])
def test_rows_that_need_much_shared_memory_or_a_cluster(emit, width):
    x = torch.randn(300, width, device="cuda")
    torch.testing.assert_close(eg.jit(softmax, emit=emit)(x), x.softmax(1), rtol=1e-4, atol=0)


@ROUTES
def test_scalars_sizes_alignment_and_views(emit):
    fusion = eg.Fusion()
    x = fusion.input(("m", 64), eg.bfloat16)
    flag, a, n, b = (fusion.scalar(dtype) for dtype in (eg.bool, eg.bfloat16, eg.int8, eg.float64))
    fusion.output(eg.where(flag, x * a + n, b))
    fusion.output(x[:, 1:].T)
    program, memory = eg.compile(fusion, emit=emit), integers(10000).bfloat16()
    for start, rows in [(0, 100), (1, 100), (8, 101), (0, 0)]:
        x = memory[start : start + rows * 64].view(rows, 64)
        y, view = program(x, True, 1.5, -3, 0.25)
        assert torch.equal(y, x * 1.5 - 3) and torch.equal(view, x[:, 1:].T)
        assert (program(x, False, 1.5, -3, 0.25)[0] == 0.25).all()
        assert not rows or view.data_ptr() == x.data_ptr() + 2


@pytest.mark.parametrize("warm", [True, False])
def test_graph_capture(warm):
    f = eg.jit(lambda x, index: eg.sum(x) + eg.take(x, index, axis=0) * (1 + warm))
    x, index, graph = integers(1 << 22), torch.arange(5, device="cuda"), torch.cuda.CUDAGraph()
    if warm:
        f(x, index)
    with torch.cuda.graph(graph):
        result = f(x, index)
    for _ in range(2):
        x.copy_(integers(1 << 22))
        graph.replay()
        assert torch.equal(result, x.sum() + x[:5] * (1 + warm))


@ROUTES
def test_a_bad_index_raises_later_and_the_gpu_stays_usable(emit):
    take, x = eg.jit(lambda x, index: eg.take(x, index, axis=0), emit=emit), integers(100)
    good, bad = torch.tensor([[3, -1], [3, 1 << 40]], device="cuda")
    for later in (eg.synchronize, lambda: take(x, good)):
        take(x, bad)
        torch.cuda.synchronize()
        with pytest.raises(eg.Error, match=r"take.*test_runtime\.py"):
            later()
        assert torch.equal(take(x, good), x[good])
        eg.synchronize()


def test_new_threads_on_their_own_streams():
    f, inputs = eg.jit(lambda x: eg.sum(x * 3)), [integers(1 << 20) for _ in range(8)]
    torch.cuda.synchronize()

    def work(x):
        first = f(x)  # before anything has given this thread a context
        with torch.cuda.stream(torch.cuda.Stream()):
            results = torch.stack([f(x) for _ in range(200)]).tolist()
        return {first.item(), *results}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, inputs)) == [{3 * x.sum().item()} for x in inputs]


def test_memory_is_flat_and_out_is_written():
    x = integers(1 << 22)
    total(x)
    before = torch.cuda.memory_allocated()
    for _ in range(100):
        total(x)
    assert torch.cuda.memory_allocated() <= before
    expected, out = x * 2 + 1, torch.empty_like(x)
    assert torch.equal(affine(x, 2.0, out=out), expected) and torch.equal(affine(x, 2.0, out=x), expected)


def test_a_fusion_with_no_array_argument():
    assert torch.equal(eg.jit(lambda: eg.arange(5), target="cuda")(), torch.arange(5, device="cuda"))


SCRIPT = """
import sys, torch, egfuse as eg
for emit in ("cuda", "ptx"):
    assert eg.jit(lambda x: eg.sum(x * 5), emit=emit)(torch.ones(1000, device="cuda")).item() == 5000
print(*(name in sys.modules for name in ("egglog", "llvmlite")))
"""


def test_a_hit_imports_no_compiler():
    for emit in ("cuda", "ptx"):
        eg.jit(lambda x: eg.sum(x * 5), emit=emit)(torch.ones(1000, device="cuda"))
    root = Path(eg.__file__).parents[1]
    finished = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, capture_output=True, text=True)
    assert finished.stdout == "False False\n", finished.stderr
