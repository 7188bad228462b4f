"""A fusion costs the same however it is spelled."""

import math
import random

import pytest

import egfuse as eg
from egfuse.compiler.options import parse_options
from egfuse.compiler.pipeline import Pipeline
from egfuse.compiler.program import Request
from egfuse.graph.specialization import bind, declared_layouts
from egfuse.runtime.targets import target_named

SHAPES = [
    (8192, 4096),
    (16, 1 << 21),
    (1 << 19, 64),
    (32, 1024, 1024),
    (64, 128, 4096),
    (256, 2048, 64),
    (4, 8, 1 << 20),
]
UNARY = [eg.exp, eg.tanh, eg.abs, eg.negative, eg.square]
COMMUTATIVE = [eg.add, eg.multiply, eg.maximum]


class Speller:
    """Writes an op plainly, or with the given chance in another way."""

    def __init__(self, seed, chance):
        self.rng, self.chance = random.Random(seed), chance

    def way(self, *ways):
        return self.rng.choice(ways) if self.rng.random() < self.chance else "plain"

    def permutation(self, rank):
        order = self.rng.sample(range(rank), rank)
        order = order if order != sorted(order) else order[::-1]
        return order, [order.index(axis) for axis in range(rank)]

    def pointwise(self, op, *operands):
        shape = tuple(map(max, zip(*(x.shape for x in operands), strict=True)))
        match self.way("commuted", "transposed", "reshaped"):
            case "commuted" if op in COMMUTATIVE:
                return op(*operands[::-1])
            case "transposed":
                order, back = self.permutation(len(shape))
                return eg.permute_dims(op(*(eg.permute_dims(x, order) for x in operands)), back)
            case "reshaped":
                other = self.rng.choice([(-1,), (shape[0], -1), (-1, shape[-1])])
                return eg.reshape(op(*(eg.reshape(eg.broadcast_to(x, shape), other) for x in operands)), shape)
        return op(*operands)

    def reduce(self, fold, x, axes):
        kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        match way := self.way("transposed", "reshaped", "regrouped"):
            case "transposed":
                order, back = self.permutation(x.ndim)
                return eg.permute_dims(fold(eg.permute_dims(x, order), [back[a] for a in axes], keepdims=True), back)
            case "regrouped" if len(axes) > 1:
                first = self.rng.choice(axes)
                return fold(fold(x, first, keepdims=True), [a for a in axes if a != first], keepdims=True)
            case "reshaped" | "regrouped":
                cut = self.rng.choice(axes)
                inner = math.gcd(x.shape[cut] // 2, self.rng.choice([2, 16, 256]))
                x = eg.reshape(x, (*x.shape[:cut], -1, inner, *x.shape[cut + 1 :]))
                axes = [axis + (axis > cut) for axis in axes]
                if way == "regrouped":
                    return eg.reshape(fold(fold(x, cut + 1, keepdims=True), axes), kept)
                return eg.reshape(fold(x, [*axes, cut + 1]), kept)
        return fold(x, axes, keepdims=True)


def random_fusion(seed, chance):
    """The same function of its inputs at every `chance`."""
    rng, spell, fusion = random.Random(seed), Speller(seed + 1000, chance), eg.Fusion()
    shape = rng.choice(SHAPES)
    values = [fusion.input(shape, eg.float32) for _ in range(rng.randint(1, 2))]

    def some_axes():
        return sorted(rng.sample(range(len(shape)), rng.choice([1, 1, 2])))

    axes = some_axes()
    for _ in range(rng.randint(2, 4)):
        x, axes = values[-1], axes if rng.random() < 0.8 else some_axes()
        match rng.choice(["unary", "binary", "binary", "centred", "softmax", "variance"]):
            case "unary":
                x = spell.pointwise(rng.choice(UNARY), x)
            case "binary":
                x = spell.pointwise(rng.choice(COMMUTATIVE), x, rng.choice(values))
            case "centred":
                x = spell.pointwise(eg.subtract, x, spell.reduce(rng.choice([eg.sum, eg.max, eg.min]), x, axes))
            case "softmax":
                x = spell.pointwise(eg.exp, spell.pointwise(eg.subtract, x, spell.reduce(eg.max, x, axes)))
                x = spell.pointwise(eg.divide, x, spell.reduce(eg.sum, x, axes))
            case "variance":
                count = math.prod(shape[axis] for axis in axes)
                x = spell.pointwise(eg.subtract, x, spell.reduce(eg.sum, x, axes) / count)
                variance = spell.reduce(eg.sum, spell.pointwise(eg.square, x), axes) / count
                x = spell.pointwise(eg.multiply, x, eg.rsqrt(variance + 1e-5))
        values.append(x)
    fusion.output(spell.reduce(rng.choice([eg.sum, eg.max]), x, some_axes()) if rng.random() < 0.5 else x)
    return fusion


def planner_of(fusion):
    request = Request(bind(fusion, declared_layouts(fusion))[0], target_named("sm_90"))
    return Pipeline(fusion, parse_options({})).planner(request)


def plan_of(fusion):
    return planner_of(fusion).cheapest().plan()


def estimates(seed):
    """Of a fusion, and of a spelling of it that differs."""
    plain = random_fusion(seed, 0)
    spellings = (random_fusion(seed, chance) for chance in (0.3, 0.6, 1))
    respelled = next(fusion for fusion in spellings if fusion.to_json() != plain.to_json())
    return plan_of(plain).estimate_us, plan_of(respelled).estimate_us


def is_alike(seed):
    plain, respelled = estimates(seed)
    assert plain > 30, "the launch must be a small part of the time"
    return respelled == pytest.approx(plain, rel=0.05)


@pytest.mark.parametrize("seed", [5, 7, 10, 17, 33, 36, 53, 68, 88])
def test_a_respelled_fusion_has_the_same_estimate(seed):
    assert is_alike(seed)


@pytest.mark.slow
def test_95_of_100_respelled_fusions_have_the_same_estimate():
    unlike = [seed for seed in range(100) if not is_alike(seed)]
    assert len(unlike) <= 5, unlike
