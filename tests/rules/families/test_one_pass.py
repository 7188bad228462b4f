"""Sums of exponentials about an extreme, and variances, take one pass however they are spelled."""

import copy

import numpy as np
import pytest

import egfuse as eg
from egfuse.compiler.options import parse_options
from egfuse.compiler.pipeline import Pipeline
from egfuse.compiler.program import Request
from egfuse.graph.specialization import bind, declared_layouts
from egfuse.rules.families import reduce
from egfuse.runtime.targets import target_named
from tests.rules.graphs import proves


def largest(x):
    return eg.max(x, axis=1, keepdims=True)


def least(x):
    return eg.min(x, axis=1, keepdims=True)


def mean(x):
    return eg.mean(x, axis=1, keepdims=True)


def total(x):
    return eg.sum(x, axis=1)


# Of x, and of a scale with one value for each row.
SUMS = {
    "temperature": lambda x, s: total(eg.exp((x - largest(x)) / 0.7)),
    "base two": lambda x, s: total(eg.exp2(1.442695 * (x - largest(x)))),
    "negated maximum": lambda x, s: total(eg.exp(-largest(x) + x)),
    "scaled first": lambda x, s: total(eg.exp(x * 0.3 - 0.3 * largest(x))),
    "divided first": lambda x, s: total(eg.exp(x / 0.7 - largest(x) / 0.7)),
    "weighted": lambda x, s: total(x * eg.exp(x - largest(x))) / total(eg.exp(x - largest(x))),
    "several": lambda x, s: total(eg.exp((x - largest(x)) * 3) * eg.tanh(x)) + total(eg.exp2(x - largest(x))),
    "argument": lambda x, s: total(eg.exp((x - largest(x)) * s)),
    "divisor": lambda x, s: total(x * eg.exp2((x - largest(x)) / s)),
    "minimum": lambda x, s: total(eg.exp(least(x) - x)),
    "minimum, negated": lambda x, s: total(eg.exp(-(x - least(x)) / s)),
    "minimum, negative scale": lambda x, s: total(eg.exp(-2 * (x - least(x)))),
    "minimum, negated scale": lambda x, s: total(eg.exp(-s * (x - least(x)))),
}
VARIANCES = {
    "mean first": lambda x, s: eg.mean((mean(x) - x) ** 2, axis=1),
    "mean as a product": lambda x, s: total((x - eg.sum(x, axis=1, keepdims=True) * (1 / x.shape[1])) ** 2),
    "negated mean": lambda x, s: total((x + -mean(x)) * (-mean(x) + x)),
}


def fusion_of(function, rows, length):
    fusion = eg.Fusion()
    fusion.output(function(fusion.input((rows, length), eg.float32), fusion.input((rows, 1), eg.float32)))
    return fusion


@pytest.mark.parametrize("name", SUMS | VARIANCES)
def test_every_spelling_reads_long_rows_once(name):
    fusion = fusion_of((SUMS | VARIANCES)[name], 16, 3 << 22)
    request = Request(bind(fusion, declared_layouts(fusion))[0], target_named("sm_90"))
    plan = Pipeline(fusion, parse_options({})).plan(request)
    assert sum(kernel.traffic_bytes for kernel in plan.kernels) < 1.1 * 4 * 16 * (3 << 22)


def hard_rows(length):
    x = np.random.default_rng(0).standard_normal((16, length), np.float32) * 3
    lowest, half = np.finfo(np.float32).min, length // 2
    x[0], x[1], x[2, :half], x[3, half:], x[4, 7], x[5, 7] = -np.inf, -1e30, -np.inf, -np.inf, np.inf, np.nan
    x[6, :half], x[7, :half], x[8, half:], x[9] = -1e30, lowest, lowest, x[9] + 1e6
    x[10], x[11] = np.sort(x[10]), x[11] * 1e-36
    scales = np.full((16, 1), 1.5, np.float32)
    scales[10, 0], scales[12:, 0] = 1e-40, (0, -0.5, np.inf, np.nan)
    return x, scales


@pytest.mark.parametrize(
    ("name", "target"),
    [*((name, "cpu") for name in SUMS), *((name, "sim") for name in ("temperature", "weighted", "divisor"))],
)
def test_one_pass_gives_what_two_do(name, target):
    forced = copy.copy(reduce.online_softmax)
    forced.name, forced.preferred = "always_online", True
    x, scales = hard_rows(1001)
    x = -x if "minimum" in name else x
    fusion = fusion_of(SUMS[name], *x.shape)
    program = eg.compile(fusion, target=target, rules=[forced], without=["online_softmax"])
    assert "exp_sum" in program.kernels[0].name
    rows = np.arange(16) != 9 if "first" in name else slice(None)  # there the code as written loses its digits
    np.testing.assert_allclose(program(x, scales)[rows], eg.reference(fusion, x, scales)[rows], rtol=1e-5)
    eg.validate(program, x, scales)


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize("returned", [0, 1])
def test_a_masked_row_and_its_maximum_are_divided_alike(target, returned):
    """A quotient that is returned is exact. At -1e30, an ulp between it and the other would be an exponent of 1e23."""

    def function(x):
        quotients = x / 0.7, largest(x) / 0.7
        return eg.exp(quotients[0] - quotients[1]), quotients[returned]

    x = np.repeat(np.arange(1, 9, dtype=np.float32)[:, None] * -1e30, 64, 1)
    np.testing.assert_array_equal(eg.jit(function, target=target)(x)[0], 1)


@pytest.mark.parametrize(
    "sides",
    [
        lambda x, y: (x * x, x**2),
        lambda x, y: (x * -1, -x),
        lambda x, y: (-0.0 - x, x / -1),
        lambda x, y: (-y + x, x - y),
        lambda x, y: (x - -y, y + x),
        lambda x, y: (x + -y[:, :1], x - y[:, :1]),
        lambda x, y: (3 * -x, x * -3),
        lambda x, y: (1 * x, x),
    ],
)
def test_spellings_that_are_equal_bit_for_bit(sides):
    assert proves(sides, (4, 6), (4, 6), numerics="strict")


@pytest.mark.parametrize("sides", [lambda x, y: (0 - x, -x), lambda x, y: (-(x - y), y - x)])
def test_spellings_that_differ_in_the_sign_of_zero(sides):
    assert not proves(sides, (4, 6), (4, 6))
