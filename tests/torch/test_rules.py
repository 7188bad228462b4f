import torch

import egfuse as eg
from tests.torch.compiling import assert_like_eager, compiled, rnd


def test_a_users_rule_reaches_the_kernel():
    @eg.rule(check=False)
    def no_tangent(x):  # it is false, so that the result shows whether it was used
        return eg.tan(x), -x

    x = rnd(8)
    assert_like_eager(compiled(lambda x: torch.tan(x), rules=[no_tangent])(x), -x)
    assert_like_eager(compiled(lambda x: torch.tan(x))(x), torch.tan(x))
