"""The activations, norms and losses of `torch.nn.functional`."""

import math
from typing import Any

from egfuse.ir.dtypes import any_dtype
from egfuse.jit.arrays import unwrapped
from egfuse.jit.table.entries import Function, cast, covers, create, f, fresh, recorder, require, row_major_copy
from egfuse.jit.table.pytorch.common import require_nonnegative, same_dtype, torch, widened
from egfuse.jit.table.pytorch.reductions import norm
from egfuse.support.errors import Error, user_line


def _softmax(is_log: bool) -> Function:
    def softmax(x: Any, dim: int, dtype: Any = None, *, _stacklevel: int = 3) -> Any:
        require(dim is not None and any_dtype(dtype or x.dtype).is_float, "softmax needs floats and a dim")
        wide = widened(x := cast(x, dtype))
        shifted = wide - f.max(wide, dim, keepdims=True)
        total = f.sum(f.exp(shifted), dim, keepdims=True)
        return row_major_copy(f.astype(shifted - f.log(total) if is_log else f.exp(shifted) / total, x.dtype))

    return softmax


def _gelu(x: Any, approximate: str = "none") -> Any:
    require(approximate in ("none", "tanh"), "approximate must be 'none' or 'tanh'")
    cubic = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return x * 0.5 * (1 + (f.erf(x * math.sqrt(0.5)) if approximate == "none" else f.tanh(cubic)))


def _elu(x: Any, alpha: Any = 1.0, *scales: Any) -> Any:
    if scales:  # only `elu_` takes them, so PyTorch's `elu` cannot stand in
        raise Error(f"elu_ cannot be traced with a scale, at {user_line()}")
    return f.where(x > 0, x, alpha * f.expm1(x))


def _in_floats(function: Function) -> Function:
    """`function` of a tensor of floats, computed in float32 or wider and rounded once."""

    def rounded(x: Any, *args: Any, **keywords: Any) -> Any:
        covers(any_dtype(x.dtype).is_float, "such a tensor")
        return f.astype(function(widened(x), *args, **keywords), x.dtype)

    return rounded


def _last_axes(x: Any, shape: Any) -> tuple[int, ...]:
    require(shape and x.shape[-len(shape) :] == tuple(shape), f"{x} does not end in {shape}")
    return tuple(range(-len(shape), 0))


def _layer_norm(x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    axes = _last_axes(x, normalized_shape)
    scaled = (x - f.mean(x, axes, keepdims=True)) * f.rsqrt(f.var(x, axes, keepdims=True) + eps)
    scaled = scaled if weight is None else scaled * weight
    return scaled if bias is None else scaled + bias


def _rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    covers(eps is not None, "the default eps")
    scaled = x * f.rsqrt(f.mean(x * x, _last_axes(x, normalized_shape), keepdims=True) + eps)
    return scaled if weight is None else scaled * weight


def _embedding(indices: Any, weight: Any, max_norm: Any = None, **for_gradients: Any) -> Any:
    covers(max_norm is None, "an embedding that changes its weights")
    require(weight.ndim == 2, "the weights of an embedding must be a matrix")
    return row_major_copy(f.take(weight, require_nonnegative(indices), 0))


def _loss(of_difference: Function) -> Function:
    def loss(x: Any, target: Any, reduction: str = "mean", **rare: Any) -> Any:
        covers(all(value is None for value in rare.values()) and reduction in ("mean", "sum", "none"), "this loss")
        covers(x.dtype == target.dtype and any_dtype(x.dtype).is_float, "these dtypes")
        each = of_difference(widened(x) - widened(target))
        return f.astype(each if reduction == "none" else getattr(f, reduction)(each), x.dtype)

    return loss


def _pad(x: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    covers(mode == "constant" and len(pad) % 2 == 0 and 0 < len(pad) <= 2 * x.ndim and min(pad) >= 0, "this padding")
    widths = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * (x.ndim - len(pad) // 2)]
    return fresh(f.pad(x, widths[::-1], constant_values=0 if value is None else value))


def _dropout(x: Any, p: float = 0.5, training: bool = True) -> Any:
    covers(not training, "dropout in training")
    return x


def _one_hot(x: Any, num_classes: int = -1) -> Any:
    require(x.dtype == torch().int64, "one_hot needs int64")
    if num_classes < 0:
        raise Error(f"the shape of one_hot depends on the data, at {user_line()}: give num_classes")
    recorder().check(unwrapped((x < 0) | (x >= num_classes)), "a class is negative, or not below num_classes")
    return row_major_copy(f.astype(x[..., None] == create("arange", num_classes), x.dtype))


NEW: dict[str, Function] = {
    "elu": _in_floats(_elu),
    "gelu": _in_floats(_gelu),
    "l1_loss": _loss(abs),
    "layer_norm": lambda *args, **keywords: row_major_copy(_in_floats(_layer_norm)(*args, **keywords)),
    "leaky_relu": _in_floats(lambda x, negative_slope=0.01: f.where(x > 0, x, x * negative_slope)),
    "linear": lambda x, weight, bias=None: same_dtype(f.matmul)(x, weight.T) + (0 if bias is None else bias),
    "log_softmax": _softmax(is_log=True),
    "mse_loss": _loss(f.square),
    "normalize": lambda x, p=2.0, dim=1, eps=1e-12: x / f.clip(norm(x, p, dim, True), eps),
    "one_hot": _one_hot,
    "pad": _pad,
    "relu": lambda x: f.maximum(x, 0),
    "rms_norm": lambda *args, **keywords: row_major_copy(_in_floats(_rms_norm)(*args, **keywords)),
    "silu": _in_floats(lambda x: x * f.sigmoid(x)),
    "softmax": _softmax(is_log=False),
    "softplus": _in_floats(
        lambda x, beta=1.0, threshold=20.0: f.where(x * beta > threshold, x, f.log1p(f.exp(x * beta)) / beta)
    ),
}
OTHERS: dict[str, Function] = {
    "dropout": _dropout,
    "embedding": _embedding,
}
