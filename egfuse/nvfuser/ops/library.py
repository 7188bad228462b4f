"""Matrix products, which PyTorch computes between two fusions."""

import torch

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.nvfuser.builder import Builder
from egfuse.nvfuser.ops.table import op
from egfuse.support.errors import Error


def _require_product(b: Builder, left: Tensor, right: Tensor, shared: int) -> None:
    """The last axis of `left` meets the axis `shared` of `right`."""
    if not left.ndim or not right.ndim or left.dtype is not right.dtype:
        raise Error("the operands must have axes, and one dtype")
    b.require_equal(left.shape[-1], right.shape[shared], f"the inner extents of {left} and {right} differ")


@op("matmul")
def _matmul(b: Builder, arg1: Tensor, arg2: Tensor) -> Tensor:
    _require_product(b, arg1, arg2, -min(2, arg2.ndim))
    batch = eg.zeros(arg1.shape[:-2]) + eg.zeros(arg2.shape[:-2])
    b.fusion.assume(batch.conditions)
    shape = (*batch.shape, *arg1.shape[-2:-1], *arg2.shape[1:][-1:])
    return b.library("matmul", torch.matmul, [arg1, arg2], shape)


@op("linear")
def _linear(b: Builder, arg1: Tensor, arg2: Tensor, bias: Tensor | None = None) -> Tensor:
    _require_product(b, arg1, arg2, -1)
    if arg2.ndim > 2 or (bias is not None and bias.dtype is not arg1.dtype):
        raise Error("the weight must have at most two axes, and the bias the same dtype")
    shape = (*arg1.shape[:-1], *arg2.shape[:-1])
    if bias is not None:
        b.fusion.assume(eg.broadcast_to(bias, shape).conditions)
    return b.library("linear", torch.nn.functional.linear, [x for x in (arg1, arg2, bias) if x is not None], shape)
