"""The planner takes a user's rule where it pays, and only there."""

import numpy as np
import pytest

import egfuse as eg


@eg.rule(numerics="fast", check=False)
def factor(x, a, b):
    return x @ a + x @ b, x @ (a + b)


@eg.rule(numerics="fast", check=False)
def expand(x, a, b):
    return x @ (a + b), x @ a + x @ b


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_rule_that_trades_products_gives_the_cheaper_side(target, dtype):
    arguments = np.zeros((8192, 512), dtype), *np.zeros((2, 512, 512), dtype)

    def estimate_us(function, *rules):
        return eg.jit(function, target=target, numerics="fast", rules=rules).compile(*arguments).estimate_us

    two, one = (lambda x, a, b: x @ a + x @ b), (lambda x, a, b: x @ (a + b))
    least = min(estimate_us(two), estimate_us(one))
    assert estimate_us(two, factor) <= 1.01 * least and estimate_us(one, expand) <= 1.01 * least
