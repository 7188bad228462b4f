"""Reductions and pointwise work are the same on either side of a view that only rearranges."""

import numpy as np
import pytest

import egfuse as eg
from egfuse.compiler.pipeline import compile_at_random
from egfuse.extract.random_choices import RandomChoices
from egfuse.ir.terms import Reduce
from tests.extract.test_respelling import plan_of, planner_of
from tests.rules.graphs import assert_sound, heads, proves, saturated


def split(x):
    return eg.reshape(x, (12, 4, 6))


def gated(x):
    return (grown := eg.exp(x)) / (1 + grown)


EQUAL = {
    "sum of a transpose": lambda x, y: (eg.sum(x.T, axis=0), eg.sum(x, axis=1)),
    "sum of a reshape": lambda x, y: (eg.sum(eg.reshape(x, (-1,))), eg.sum(x)),
    "sum of a split axis": lambda x, y: (eg.sum(split(x), axis=(1, 2)), eg.sum(x, axis=1)),
    "kept axes split": lambda x, y: (eg.min(split(x), axis=0), eg.reshape(eg.min(x, axis=0), (4, 6))),
    "maximum of a flip": lambda x, y: (eg.max(eg.flip(x, axis=1), axis=1), eg.max(x, axis=1)),
    "product of a roll": lambda x, y: (eg.prod(eg.roll(x, 5, 1), axis=1), eg.prod(x, axis=1)),
    "position in a transpose": lambda x, y: (eg.argmax(x.T, axis=0), eg.argmax(x, axis=1)),
    "position in a reshape": lambda x, y: (eg.argmin(split(x)), eg.argmin(x)),
    "maximum of maxima": lambda x, y: (eg.max(eg.max(x, axis=0, keepdims=True)), eg.max(eg.max(x, axis=1))),
    "sum of sums": lambda x, y: (eg.sum(eg.sum(x, axis=0)), eg.sum(eg.sum(x, axis=1))),
    "maximum of a concat": lambda x, y: (
        eg.max(eg.concat([x, y], axis=1), axis=1),
        eg.maximum(eg.max(x, axis=1), eg.max(y, axis=1)),
    ),
    "slice of a sum": lambda x, y: (eg.sum(x, axis=1)[2:9:2], eg.sum(x[2:9:2], axis=1)),
    "element of a mean": lambda x, y: (eg.mean(x, axis=0)[3], eg.mean(x[:, 3])),
    "slice of positions": lambda x, y: (eg.argmax(x, axis=0)[5:], eg.argmax(x[:, 5:], axis=0)),
    "work inside a reshape": lambda x, y: (eg.reshape(eg.exp(eg.reshape(x, (-1,))), x.shape), eg.exp(x)),
    "work beside a reshape": lambda x, y: (
        split(eg.where(x > 0, x * y, y)),
        eg.where(split(x) > 0, split(x) * split(y), split(y)),
    ),
    "shared work inside a reshape": lambda x, y: (eg.reshape(gated(split(x)), x.shape), gated(x)),
    "sum of work on a transpose": lambda x, y: (eg.sum(gated(x.T), axis=0), eg.sum(gated(x), axis=1)),
    "work inside a transpose": lambda x, y: ((eg.exp(x.T) - y.T).T, eg.exp(x) - y),
}
ROUNDED_BETWEEN = {"maximum of maxima", "sum of sums", "maximum of a concat"}  # in a 16-bit type
UNEQUAL = {
    "other axis": lambda x, y: (eg.sum(x[:, :12], axis=0), eg.sum(x[:, :12], axis=1)),
    "other grouping": lambda x, y: (eg.sum(eg.reshape(x, (24, 12)), axis=0), eg.sum(x, axis=1)),
    "some of the elements": lambda x, y: (eg.sum(x[:, 1:], axis=1), eg.sum(x, axis=1)),
    "repeated elements": lambda x, y: (eg.sum(eg.broadcast_to(x, (2, 12, 24))), eg.sum(x)),
    "kept axis flipped": lambda x, y: (eg.max(eg.flip(x), axis=1), eg.max(x, axis=1)),
    "other monoid inside": lambda x, y: (eg.sum(eg.max(x, axis=0)), eg.sum(x)),
    "position in a flip": lambda x, y: (eg.argmax(eg.flip(x, axis=1), axis=1), eg.argmax(x, axis=1)),
    "position in a roll": lambda x, y: (eg.argmax(eg.roll(x, 5, 1), axis=1), eg.argmax(x, axis=1)),
    "flat position in a transpose": lambda x, y: (eg.argmax(x.T), eg.argmax(x)),
    "position in a concat": lambda x, y: (eg.argmin(eg.concat([x, y], axis=1)), eg.argmin(eg.concat([x, y]))),
}


def with_ties():
    return list(np.random.default_rng(0).integers(1, 4, (2, 12, 24)).astype(np.float32))


@pytest.mark.parametrize("name", [*EQUAL, *UNEQUAL])
def test_equivalence(name):
    egraph = saturated((EQUAL | UNEQUAL)[name], (12, 24), (12, 24))
    assert (egraph.roots[0] == egraph.roots[1]) == (name in EQUAL)
    assert_sound(egraph, with_ties(), {})


@pytest.mark.parametrize("name", [name for name in EQUAL if name not in ROUNDED_BETWEEN])
def test_equivalence_in_a_16_bit_type(name):
    assert proves(EQUAL[name], [(12, 24), eg.bfloat16], [(12, 24), eg.bfloat16])


@pytest.mark.parametrize("name", ["sum of a transpose", "sum of a reshape", "maximum of a flip", "sum of sums"])
def test_equivalence_at_symbolic_extents(name):
    assert proves(EQUAL[name], ("m", "n"), ("m", "n"), m=12, n=24)


def test_strict_numerics_keep_the_grouping_of_a_sum():
    egraph = saturated(lambda x: eg.sum(eg.sum(x, axis=0)), (12, 24), numerics="strict")
    assert Reduce("sum", (0, 1)) not in heads(egraph, Reduce)
    assert proves(lambda x: (eg.max(x), eg.max(eg.max(x, axis=1))), (12, 24), numerics="strict")


@pytest.mark.parametrize("seed", range(4))
def test_any_choice_of_terms_finds_the_first_extreme(seed):
    def function(xp, x, y):
        wide = xp.concat([x, y, x[:, :5]], axis=1)
        return xp.argmax(wide, axis=1), xp.argmin(wide), xp.argmax(x.T, axis=0)[3:], xp.sum(xp.sum(wide, axis=0))

    fusion, arrays = eg.Fusion(), with_ties()
    arrays[1][2, 7] = arrays[0][2, 9] = arrays[1][5, 1] = np.nan
    for result in function(eg, *(fusion.input(array.shape, eg.float32) for array in arrays)):
        fusion.output(result)
    program = compile_at_random(fusion, RandomChoices(seed), target="cpu")
    for actual, expected in zip(program(*arrays), function(np, *arrays), strict=True):
        np.testing.assert_array_equal(actual, expected)


def fusion_of(function, shape):
    fusion = eg.Fusion()
    for result in function(fusion.input(shape, eg.float32)):
        fusion.output(result)
    return fusion


def test_a_respelling_is_not_among_the_rewrites_to_try():
    plain, respelled = (
        {rewrite.rule for rewrite in planner_of(fusion_of(function, (16, 1 << 20))).cheapest().choice.alternatives}
        for function in (lambda x: [eg.sum(x, axis=1)], lambda x: [eg.sum(eg.flip(x.T, axis=0), axis=0)])
    )
    assert respelled == plain


@pytest.mark.parametrize(
    ("function", "share"),
    [
        (lambda x: [eg.sum(eg.exp(x - eg.max(x.T, axis=0)[:, None]).T, axis=0)], 1),
        (lambda x: [rows := eg.sum(x, axis=1), eg.sum(rows)], 1),
        (lambda x: [eg.sum(eg.sum(eg.exp(x - eg.max(x, axis=1, keepdims=True)), axis=1))], 1),
        (lambda x: [eg.mean(x, axis=1)[:4]], 0.25),
    ],
)
def test_long_rows_are_read_once_at_most(function, share):
    kernels = plan_of(fusion_of(function, (16, 1 << 23))).kernels
    assert sum(kernel.traffic_bytes for kernel in kernels) < 1.1 * share * 4 * (16 << 23)


def test_moving_a_view_keeps_what_must_be_exact():
    def function(xp, x, y):
        flat = xp.reshape(x, (-1,))
        return (
            xp.floor(xp.reshape(flat / 41, x.shape)),
            xp.floor((x.T / 41).T),
            (y.T * x.T).T - x * y,
            x / 41,
            flat / 41,
        )

    arrays = np.arange(1, 25, dtype=np.float32).reshape(4, 6) * 41, np.linspace(0.1, 3, 24, dtype="f").reshape(4, 6)
    got = eg.jit(lambda x, y: function(eg, x, y))(*arrays)
    for actual, expected in zip(got[:3], function(np, *arrays), strict=False):
        np.testing.assert_array_equal(actual, expected)
