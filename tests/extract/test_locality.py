"""Extraction is local: its work grows with the graph, and equal layers are planned, lowered and compiled once."""

import numpy as np
import pytest

import egfuse as eg
from egfuse.extract.partition import groups, horizontal
from egfuse.tune.builds import planner_of
from tests.tune.subjects import subject_of


def layers(new, n):
    x = new(256, 96)
    for _ in range(n):
        x = (x - eg.mean(x, axis=1, keepdims=True)) * eg.rsqrt(eg.var(x, axis=1, keepdims=True) + 1e-5) * new(96)
        x = x + eg.tanh(x - eg.mean(x, axis=0))
    yield x


def recurrence(new, n):
    x, state = new(64, 400, 256), 0
    for step in range(n):
        yield (state := eg.tanh(state * 0.9 + x[:, step]))


def sibling_reductions(new, n):
    x = new(4096, 1024)
    yield from (eg.max(x * (k + 1.5), axis=k % 2) for k in range(n))


def fusion_of(*graphs):
    fusion = eg.Fusion()
    for graph, n in graphs:
        for output in graph(lambda *shape: fusion.input(shape, eg.float32), n):
            fusion.output(output)
    return fusion


def scalars_inlined(graph, n, monkeypatch, target="sm_90"):
    """While it searches. A count, unlike a time, is the same on every machine."""
    counts, inline = [], groups.inline

    def counting(*arguments):
        counts.append(len((body := inline(*arguments)).scalars))
        return body

    with monkeypatch.context() as patch:
        patch.setattr(groups, "inline", counting)
        planner_of.__wrapped__(subject_of(fusion_of((graph, n)), target))[0].cheapest()
    return sum(counts)


def test_more_equal_layers_take_no_more_search(monkeypatch):
    assert scalars_inlined(layers, 60, monkeypatch) <= 1.25 * scalars_inlined(layers, 15, monkeypatch)


@pytest.mark.parametrize("graph", [recurrence, sibling_reductions])
def test_the_search_builds_a_few_bodies_for_each_op(graph, monkeypatch):
    """To merge the steps one by one would inline each some twenty times."""
    steps, scalars_of_a_step = 120, 4
    assert scalars_inlined(graph, steps, monkeypatch) <= 12 * steps * scalars_of_a_step


def test_kernels_that_differ_in_a_constant_are_not_shared():
    fusion, x = eg.Fusion(), np.random.default_rng(0).random((4096, 512), np.float32)
    value = fusion.input(x.shape, eg.float32)
    for step in range(5):
        value = (value - eg.max(value, axis=step % 2, keepdims=True)) * (step + 2.0)
    fusion.output(value)
    np.testing.assert_allclose(eg.compile(fusion, target="cpu")(x), eg.reference(fusion, x), atol=1e-3)


def test_kernels_that_are_nearly_equal_are_not_shared(monkeypatch):
    monkeypatch.setattr(horizontal, "MOST_BODIES", 1)
    fusion, arrays = eg.Fusion(), np.random.default_rng(0).random((16, 48, 48), np.float32)
    for function in (
        lambda x, y: x - y,
        lambda x, y: y - x,  # the one that may share a kernel with another
        lambda x, y: x - y.T,
        lambda x, y: x - x.T,
        lambda x, y: x * 2 + y * 3,
        lambda x, y: x * 3 + y * 2,
        lambda x, y: eg.copysign(x, 0.0 * y),
        lambda x, y: eg.copysign(x, -0.0 * y),
    ):
        fusion.output(function(fusion.input((48, 48), eg.float32), fusion.input((48, 48), eg.float32)))
    program = eg.compile(fusion, target="sim")
    assert (len(program.kernels), len({kernel.source for kernel in program.kernels})) == (8, 7)
    np.testing.assert_allclose(program(*arrays), eg.reference(fusion, *arrays), rtol=1e-6)


def test_a_kernel_that_reads_many_values_is_not_built_again_for_each(monkeypatch):
    def stacked(new, n):
        yield eg.stack(list(recurrence(new, n)), axis=1)

    steps, scalars_of_a_step = 60, 7
    assert scalars_inlined(stacked, steps, monkeypatch, "cpu") <= 12 * steps * scalars_of_a_step


def test_equal_layers_share_their_kernels_and_are_right():
    fusion = fusion_of((layers, 14))
    program = eg.compile(fusion, target="cpu")
    assert len(program.kernels) >= 28 and len({kernel.source for kernel in program.kernels}) <= 9
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((256, 96), np.float32), *(1 + rng.random((14, 96), np.float32))]
    np.testing.assert_allclose(program(*arrays), eg.reference(fusion, *arrays), rtol=1e-3, atol=1e-3)


def long_softmax(new, _):
    weights = eg.exp((x := new(4, 1 << 24)) - eg.max(x, axis=1, keepdims=True))
    yield weights / eg.sum(weights, axis=1, keepdims=True)


def chain(new, n):
    x = new(1000)
    for _ in range(n):
        x = eg.abs(x) - 1
    yield x


def test_the_size_of_the_rest_of_the_graph_takes_no_rewrite_from_a_reduction():
    def rewrites(*graphs):
        return planner_of(subject_of(fusion_of(*graphs), "sm_90"))[0].cheapest().choice.taken

    alone = rewrites((long_softmax, 1))
    assert {rewrite.rule for rewrite in alone} == {"online_softmax", "reduce_in_parts"}
    assert rewrites((chain, 1500), (long_softmax, 1)) == alone
