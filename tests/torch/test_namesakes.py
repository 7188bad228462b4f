"""A row of the op table translates ATen's op of the same name unasked, so the two must mean the same."""

import math

import pytest
import torch

import egfuse as eg
import egfuse.torch
from egfuse.ir.ops import PUBLIC_OPS

VALUES = {
    "float": torch.tensor([0.0, -0.0, 0.5, -0.25, 1, -1, 2.5, -7.5, 30, math.inf, -math.inf, math.nan]),
    "int": torch.tensor([1, -1, 2, 3, -6, 12, 100], dtype=torch.int32),
}
# `torch.equal` compares whole tensors.
SHARED = [op for op in PUBLIC_OPS if op.arity < 3 and op.name != "equal" and hasattr(torch.ops.aten, op.name)]


@pytest.mark.parametrize("op", SHARED, ids=lambda op: op.name)
def test_means_what_aten_means(op):
    function = getattr(torch.ops.aten, op.name)
    for kind in VALUES.keys() & op.kinds:
        operands = [VALUES[kind], VALUES[kind][:, None]][: op.arity]
        got = eg.reference(egfuse.torch.capture(function, *operands), *(x.numpy() for x in operands))
        torch.testing.assert_close(torch.from_numpy(got), function(*operands), equal_nan=True)
