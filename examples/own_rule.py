"""A rewrite rule of one's own: checked at its first match, then used wherever the cost model finds that it pays."""

import numpy as np

import egfuse as eg


@eg.rule(numerics="fast")  # the two sides overflow at different places
def exp_product(a, b):
    return eg.exp(a) * eg.exp(b), eg.exp(a + b)


@eg.jit(numerics="fast", rules=[exp_product])
def likelihood(x, y):
    return eg.exp(-x * x) * eg.exp(-y * y)


def example_arguments(n=1 << 16):
    return tuple(np.random.default_rng(0).standard_normal((2, n), np.float32))


if __name__ == "__main__":
    print(eg.check_rule(exp_product))
    x, y = example_arguments()
    np.testing.assert_allclose(likelihood(x, y), np.exp(-x * x - y * y), rtol=1e-4)
    print(explanation := likelihood.compile(x, y).explain())
    assert "exp_product" in str(explanation)
