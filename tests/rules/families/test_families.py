import numpy as np
import pytest

import egfuse as eg
from egfuse.ir.index import Symbol
from egfuse.ir.terms import Full, Gather, Input, Reduce, View
from egfuse.rules.catalog import all_rules
from egfuse.rules.check.checker import try_thoroughly
from tests.rules.graphs import assert_sound, heads, proves, saturated

F16, BF16, F32 = eg.float16, eg.bfloat16, eg.float32


# These have quick cases of their own, here or in the other files of this folder.
SLOW = ("scale_leaves_product", "products_associate", "online_product", "online_softmax", "reduction_of_concat")
SLOW += ("sum_of_one_hot", "scatter_in_copies")


@pytest.mark.parametrize(
    "rule", [pytest.param(r, id=r.name, marks=[pytest.mark.slow] if r.name in SLOW else []) for r in all_rules()]
)
def test_built_in_rule_is_sound(rule):
    _, elements = try_thoroughly(rule)
    assert elements > 0


def reshaped(x, *shapes):
    for shape in shapes:
        x = eg.reshape(x, shape)
    return x


EQUAL = [
    ("peel", lambda x: (eg.exp(eg.broadcast_to(x, (5, 4, 6))) * 2, eg.broadcast_to(eg.exp(x) * 2, (5, 4, 6)))),
    ("peel", lambda x: (eg.squeeze(eg.exp(x[:1]), 0), eg.exp(eg.squeeze(x[:1], 0)))),
    ("view", lambda x: (eg.flip(eg.flip(eg.exp(x), 1), 1), eg.exp(x))),
    ("view", lambda x: (eg.exp(x).T[1:][::2], eg.exp(x)[:, 1::2].T)),
    ("view", lambda x: (eg.concat([eg.exp(x), x], axis=1)[:, 6:], x)),
    ("view", lambda x: (eg.pad(eg.exp(x), 2)[2:-2, 2:-2], eg.exp(x))),
    ("view", lambda x: (eg.concat([x, -x]).T.T[1:3], x[1:3])),
    ("domain", lambda x: (reshaped(eg.exp(x), (3, 8), (2, 12)), reshaped(eg.exp(x), (24,), (2, 12)))),
    ("index", lambda x: (eg.roll(eg.exp(x), 6, 1), eg.exp(x))),
    ("arith", lambda x: (x / 8 * 1, x * 0.125)),
    ("arith", lambda x: (x**2, eg.square(x))),
    ("arith", lambda x: (x / eg.sqrt(eg.full(x.shape, 4.0)), x * 0.5)),
    ("reduce", lambda x: (eg.sum(x * 3, axis=0), eg.sum(x, axis=0) * 3)),
    ("rfactor", lambda x: (eg.max(x, axis=1)[1:], eg.max(x[1:], axis=1))),
]


@pytest.mark.parametrize(("family", "sides"), EQUAL)
def test_family_proves(family, sides):
    assert proves(sides, (4, 6))
    assert not proves(sides, (4, 6), without=[family, "peel"] if family == "index" else family)


@pytest.mark.parametrize(
    "sides",
    [
        lambda x: (x + 0, x),
        lambda x: (x.T, x),
        lambda x: (eg.astype(eg.astype(x, F16), F32), x),
        lambda x: (eg.astype(eg.astype(-eg.astype(x, F16), F32), F16), -eg.astype(x, F16)),
        lambda x: (eg.sum(x * x[:, :1], axis=1), eg.sum(x, axis=1) * x[:, 0]),
    ],
)
def test_default_rules_keep_apart(sides):
    assert not proves(sides, (4, 4))


def test_numerics_mode_selects_rules():
    sides = lambda x: (eg.exp(x / 3), eg.exp(x * (1 / 3)))  # noqa: E731
    assert [proves(sides, (4,), numerics=mode) for mode in ("strict", "default", "fast")] == [False, True, True]


def test_chain_of_views_is_one_view_of_the_argument():
    egraph = saturated(lambda x: eg.broadcast_to(reshaped(x.T[::2], (3, 2, 2))[None, :, 1], (7, 3, 2)), (4, 6))
    nodes = egraph.classes[egraph.roots[0]].nodes
    assert any(
        isinstance(n.head, View) and isinstance(egraph.classes[n.operands[0]].nodes[0].head, Input) for n in nodes
    )


def test_separate_broadcasts_meet():
    def twice(x, mean):
        return x * 1.1 - mean[:, :, None], x * 1.1 - eg.broadcast_to(eg.expand_dims(mean[0], (0, 2)), x.shape)

    assert proves(twice, (1, 8, 12), (1, 8))


def log_softmax(x):
    shifted = x - eg.max(x, axis=1, keepdims=True)
    return shifted - eg.log(eg.sum(eg.exp(shifted), axis=1, keepdims=True))


def test_gather_reaches_the_load():
    def loss(x, target):
        return -eg.take_along_axis(log_softmax(eg.astype(x, F32)), target[:, None], axis=1)[:, 0]

    egraph = saturated(loss, [(4, 9), BF16], [(4,), eg.int64])
    sources = [node.operands[0] for c in egraph.classes for node in c.nodes if isinstance(node.head, Gather)]
    assert any(isinstance(egraph.classes[source].nodes[0].head, Input) for source in sources)


@pytest.mark.parametrize("shape", [(8, 5), ("m", "n")])
def test_sum_of_one_hot_needs_no_loop(shape):
    def total(x, label, weight):
        return eg.sum(eg.where(eg.arange(x.shape[1]) == label[:, None], weight[:, None], 0), axis=1)

    sizes = {"m": 8, "n": 5} if "m" in shape else {}
    egraph = saturated(total, shape, [shape[:1], eg.int64], shape[:1], **sizes)
    assert "sum_of_one_hot" in [node.rule for node in egraph.classes[egraph.roots[0]].nodes]
    labels, weights = np.array([0, 4, 5, -1, 2, 2, 9, 1]), np.float32([2, 3, 4, 5, -0.0, np.inf, np.nan, np.nan])
    assert_sound(egraph, [np.zeros((8, 5), np.float32), labels, weights], sizes)


def by_hand(x):
    centred = x - eg.sum(x, axis=1, keepdims=True) / x.shape[1]
    return eg.sum(centred * centred, axis=1)


@pytest.mark.parametrize("shape", [(4, 9), ("m", "n")])
@pytest.mark.parametrize(
    ("monoid", "function"), [("exp_sum", log_softmax), ("moments", lambda x: eg.var(x, axis=1)), ("moments", by_hand)]
)
def test_one_pass_forms(monoid, function, shape):
    sizes = {"m": 4, "n": 9} if "m" in shape else {}
    egraph = saturated(function, shape, **sizes)
    assert Reduce(monoid, (1,), Symbol("parts", 1, None).expr) in heads(egraph, Reduce)
    assert Reduce(monoid, (1,)) not in heads(saturated(function, shape, numerics="strict", **sizes), Reduce)
    x = np.random.default_rng(0).normal(100, 1, (4, 9)).astype(np.float32)
    x[0], x[1, :5], x[2, 3] = -np.inf, -np.inf, np.inf
    assert_sound(egraph, [x], sizes)


def test_partial_results_are_left_alone():
    egraph = saturated(lambda x: eg.sum(x), (64,))
    assert heads(egraph, Reduce) == [
        Reduce("sum", (0,)),
        Reduce("sum", (0,)),
        Reduce("sum", (0,), Symbol("parts", 1, None).expr),
    ]


@pytest.mark.parametrize("numerics", ["default", "fast"])
def test_constants_that_round_apart_stay_apart(numerics):
    """41 * (1 / 41) is not 1 in float32, and `fast` makes both 0 and NaN of inf * 0."""

    def function(x):
        late = eg.sqrt(eg.full(x.shape, 41.0**2))
        return late / 41, x * 1, x - 0.99999994, eg.full(x.shape, np.inf) * 0, x + np.nan

    for eclass in saturated(function, (4,), numerics=numerics).classes:
        assert sum(isinstance(node.head, Full) for node in eclass.nodes) <= 1


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_a_quotient_before_a_jump_is_not_approximated(target):
    """41 * (1 / 41) is less than 1. The twins beside them, which meet no jump, may be."""

    def function(xp, x, picks):
        spread, ones = xp.broadcast_to(x, (2, 8)), x * 0 + 1
        exact = [
            xp.floor(spread / 41),
            xp.astype(xp.take(x, picks) / 41, xp.int32),
            xp.floor(x / xp.sqrt(ones * 41**2)),
            xp.mean(xp.concat([ones] * 5 + [ones[:1]])) == 1,
        ]
        return *exact, x / 41, xp.take(x / 41, picks), x * (1 / 41)

    arrays = np.arange(1, 9, dtype=np.float32) * 41, np.array([0, 1, 3])
    got = eg.jit(lambda x, picks: function(eg, x, picks), target=target)(*arrays)
    for actual, expected in zip(got[:4], function(np, *arrays), strict=False):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_keys_round_as_written_where_their_order_is_read(target):
    def order(a, b, c):
        return np.argsort(a * b + c - c, axis=1, kind="stable")

    arrays = *np.random.default_rng(0).standard_normal((2, 2, 64)).astype(np.float16), np.full((2, 64), 8, np.float16)
    np.testing.assert_array_equal(eg.jit(order, target=target)(*arrays), order(*arrays))


@pytest.mark.parametrize(
    "sides", [lambda x: (x + 1e8 + -1e8 + 1, x + 1), lambda x: (x * 1e-30 * 1e-30 * 1e30, x * 1e-30)]
)
def test_constants_lost_in_one_result_do_not_spoil_another(sides):
    x = np.arange(1, 9, dtype=np.float32)
    np.testing.assert_allclose(eg.jit(sides, numerics="fast")(x)[1], sides(x)[1], rtol=1e-6)
    assert proves(lambda x: (x * 3 * 5 + 1 + 2, x * 15 + 3), (4,), numerics="fast")
