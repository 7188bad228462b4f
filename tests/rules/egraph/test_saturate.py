import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import egfuse as eg
from egfuse.graph.specialization import bind, declared_layouts, specialize
from egfuse.ir.graph import Pin
from egfuse.ir.terms import Pointwise, Reduce, View, walk
from egfuse.rules.catalog import select_rules
from egfuse.rules.egraph.saturate import Saturation, saturate
from tests.fuzz.generate import generate
from tests.rules.graphs import assert_sound, first_terms, graph_of, proves, saturated


@pytest.mark.parametrize("numerics", ["strict", "default"])
@pytest.mark.parametrize("seed", range(40))
def test_every_node_equals_its_class(seed, numerics):
    case = generate(seed)
    specialization, sizes = bind(case.fusion, declared_layouts(case.fusion, **case.sizes))
    assert_sound(saturate(specialize(case.fusion, specialization), select_rules(numerics)), case.arguments, sizes)


def test_no_rules_give_the_graph_back():
    graph = graph_of(lambda x: eg.var(x.T, axis=0) + 1, (4, 5))
    assert first_terms(saturate(graph, ())) == walk(graph.roots)


def rows(egraph):
    return sum(len(eclass.nodes) for eclass in egraph.classes)


@pytest.mark.parametrize(
    ("step", "steps"),
    [
        (lambda x: eg.tanh(x / 3), 5000),
        (lambda x: x.T, 1000),
        (lambda x: x + eg.roll(x, 1, 0), 40),
        (lambda x: eg.reshape(x.T, (4, 6)), 60),
        (lambda x: eg.concat([x[1:], x[:1]]), 60),
    ],
)
def test_long_chains_stay_linear(step, steps):
    def chain(x):
        for _ in range(steps):
            x = step(x)
        return x

    egraph = saturated(chain, (4, 6))
    assert rows(egraph) < 1300 + 10 * len(walk(egraph.graph.roots))
    if steps < 100:
        assert_sound(egraph, [np.arange(24, dtype=np.float32).reshape(4, 6)], {})


@pytest.mark.parametrize("steps", [200, pytest.param(5000, marks=pytest.mark.slow)])
def test_steps_that_cancel_and_all_differ_are_matched_in_linear_time(steps, monkeypatch):
    def chain(x):
        for width in range(1, steps):
            x = eg.pad(x, (0, width))[:4]
        return x

    matches, apply = [], Saturation._apply
    monkeypatch.setattr(Saturation, "_apply", lambda *match: matches.append(apply(*match)))
    assert_sound(saturated(chain, (4,)), [np.arange(4, dtype=np.float32)], {})
    assert len(matches) < 80 * steps


def described(egraph, eclass, depth=3):
    """The nodes of a class, in order, and what is under them, with no number that depends on the rest of the graph."""
    if not depth or (found := egraph.classes[eclass]).nodes[0].head == Pointwise("erf"):
        return None
    return [(n.rule, n.head, [described(egraph, i, depth - 1) for i in n.operands]) for n in found.nodes]


def normalised(x):
    y = (x - eg.mean(x, axis=1, keepdims=True)) / eg.sqrt(eg.var(x, axis=1, keepdims=True) + 1e-5)
    return eg.sum(eg.exp(y - eg.max(y, axis=0)), axis=0) / 3 + x


def rolled(x):
    """It reaches the limit of rewrites in most of its classes."""
    for _ in range(12):
        x = eg.concat([x[1:], x[:1]])
    return x


@pytest.mark.parametrize(("layer", "count"), [(normalised, 100), (rolled, 30)])
def test_each_of_many_layers_is_rewritten_like_a_single_one(layer, count):
    def stack(x, count):
        return tuple(x := layer(eg.erf(x)) for _ in range(count))

    one, many = (saturated(lambda x, n=n: stack(x, n), (4, 6)) for n in (1, count))
    assert all(described(many, root) == described(one, one.roots[0]) for root in many.roots)
    assert dict(many.fired).keys() == dict(one.fired).keys()
    assert rows(many) > 0.8 * count * (rows(one) - 8)


@eg.rule(check=False)
def endless(x):
    return eg.sinh(x), eg.sinh(x + x) + eg.sinh(x * x)


def cancelling(x):
    for width in range(1, 200):
        x = eg.pad(x, ((0, width), (0, 0)))[:4]
    return x


@pytest.mark.filterwarnings("ignore:rule endless")
@pytest.mark.parametrize("elsewhere", [cancelling, eg.sinh])
def test_a_limit_stops_rules_only_where_it_is_reached(elsewhere):
    def folded(x):  # it takes a round for each step
        constant = eg.full(x.shape, 1.0)
        for _ in range(12):
            constant = eg.sin(constant)
        return normalised(eg.erf(x)) / constant * x

    alone = saturated(folded, (4, 6), rules=[endless])
    beside = saturated(lambda x, y: (elsewhere(y), folded(x)), (4, 6), (4, 6), rules=[endless])
    assert described(beside, beside.roots[1], 6) == described(alone, alone.roots[0], 6)
    assert rows(beside) < 2000


def pinned(function, rules):
    """The first result of `function`, scheduled as the second."""
    graph = graph_of(function, (4, 6))
    term, scheduled = graph.roots
    pin = Pin(term, scheduled, ((scheduled, "loops"),))
    return saturate(dataclasses.replace(graph, outputs=graph.outputs[:1], pins=(pin,)), rules)


def preferred(egraph):
    return [node for eclass in egraph.classes for node in eclass.nodes if node.preferred]


@pytest.mark.parametrize("rules", [(), select_rules("default")], ids=["no rules", "all rules"])
def test_pin_is_preferred(rules):
    egraph = pinned(lambda x: (eg.sum(eg.exp(x)), eg.sum(eg.sum(eg.reshape(eg.exp(x), (3, 8)), axis=0))), rules)
    assert [type(node.head) for node in preferred(egraph)] == [Reduce, View, Reduce]
    assert egraph.stages == ((egraph.roots[0], "loops"),)
    assert_sound(egraph, [np.ones((4, 6), np.float32)], {})


def test_preferred_nodes_form_no_cycle():
    egraph = pinned(lambda x: (eg.sum(eg.exp(x)), eg.sum(eg.sum(eg.exp(x).T.T, axis=0))), select_rules("default"))
    chosen = [next((n for n in eclass.nodes if n.preferred), eclass.nodes[0]) for eclass in egraph.classes]
    done = set()
    for _ in chosen:
        done |= {i for i, node in enumerate(chosen) if done.issuperset(node.operands)}
    assert len(done) == len(chosen)
    assert chosen[egraph.roots[0]].preferred


def example():
    return repr(saturated(lambda x: eg.var(eg.concat([x, -x]).T, axis=1) / eg.max(x), (4, 6)).classes)


def test_threads_agree():
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: example(), range(6))) == {example()}


def test_other_processes_agree_and_a_forked_one_does_not_hang():
    program = """if True:
        import os, signal, sys, threading
        from tests.rules.egraph.test_saturate import example
        assert "egglog" not in sys.modules
        (first := threading.Thread(target=example)).start()  # egglog treats the first thread to use it differently
        first.join()
        print(example(), flush=True)
        if os.fork() == 0:
            signal.alarm(60)
            print(example(), flush=True)
            os._exit(0)
        os.wait()
    """
    environment = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True, timeout=120)
    assert done.stdout.splitlines() == [example()] * 2


def test_exchanged_operands_are_one_class():
    assert proves(lambda x, y: (x * y + x, x + y * x), (4,), (4,))
    assert proves(lambda x, y: (eg.maximum(x / 1, y), eg.maximum(y, x)), (4,), (4,))
    assert not proves(lambda x, y: (x - y, y - x), (4,), (4,))
    assert not proves(lambda x, y: ((x + y) + y, x + (y + y)), (4,), (4,))


def test_a_commutative_op_matches_either_way_round_and_adds_no_mirror_image():
    @eg.rule(numerics="fast")
    def factor(a, b, c):
        return a * b + a * c, a * (b + c)

    def sides(x, y, z):
        return y * x + x * z, (z + y) * x

    assert proves(sides, (4,), (4,), (4,), rules=[factor], numerics="fast")
    egraph = saturated(sides, (4,), (4,), (4,), rules=[factor], numerics="fast")
    assert sum(len(eclass.nodes) for eclass in egraph.classes) == 8


def test_a_query_joins_the_search_when_a_rule_brings_its_ops():
    @eg.rule(check=False)
    def steps(x):
        yield eg.sinh(x), eg.cosh(eg.tan(x))
        yield eg.cosh(eg.tan(x)), eg.atan(x)

    for _ in range(2):  # the first time it is declared on the way, and the second time beforehand
        assert proves(lambda x: (eg.sinh(x), eg.atan(x)), (4,), rules=[steps])
