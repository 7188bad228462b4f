"""The common methods of PyTorch's tensors, and its functions of the same names. PyTorch itself is never imported.

This module finds what runs for a name, and the others hold the compositions. A name that ends in an underscore writes
the result of the method without it into the tensor.
"""

from functools import partial
from typing import Any

import numpy as np

from egfuse.graph.complex_numbers import NoFormula
from egfuse.graph.registry import NoAttributeError
from egfuse.graph.tensor import OPERATORS
from egfuse.jit.constants import mapped
from egfuse.jit.table.entries import Function, covers, into, recorder, require
from egfuse.jit.table.library_calls import library_call
from egfuse.jit.table.pytorch import arithmetic, functional, layout, reductions
from egfuse.jit.table.pytorch.common import overwrite, torch
from egfuse.support.errors import Error, user_line

# PyTorch's name for each of egfuse's elementwise functions that means the same.
_ELEMENTWISE = {
    name: name
    for name in """abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor floor_divide fmod gcd
    hypot isfinite isinf isnan lgamma log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor
    maximum minimum nextafter pow reciprocal remainder rsqrt sigmoid signbit sin sinh sqrt square tan tanh
    trunc""".split()  # noqa: SIM905
} | {
    "bitwise_not": "bitwise_invert", "eq": "equal", "ge": "greater_equal", "gt": "greater", "le": "less_equal",
    "lt": "less", "mul": "multiply", "multiply": "multiply", "ne": "not_equal", "neg": "negative",
    "true_divide": "divide",
}  # fmt: skip
_DTYPES = {"bfloat16": "bfloat16", "bool": "bool", "byte": "uint8", "double": "float64", "float": "float32",
           "half": "float16", "int": "int32", "long": "int64", "short": "int16"}  # fmt: skip
_NUMPY_INTS = {np.dtype(code).type for code in np.typecodes["AllInteger"]}  # PyTorch takes them for ints
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
# PyTorch runs these itself. They change nothing, and their results' shapes follow from those of their arguments.
CALLED = """
    adaptive_avg_pool2d addmm angle avg_pool1d avg_pool2d baddbmm binary_cross_entropy_with_logits bucketize cdist
    conv1d conv2d conv3d corrcoef cosine_similarity cov cross cross_entropy cummax cummin det diag diag_embed group_norm
    index_add interpolate inverse isclose kron kthvalue logcumsumexp max_pool1d max_pool2d median nanmean nll_loss
    quantile scaled_dot_product_attention scatter scatter_add scatter_reduce searchsorted sinc std_mean take_along_dim
    trapezoid var_mean xlogy
    linalg_cross linalg_eigvalsh linalg_matrix_exp linalg_slogdet linalg_svdvals fft_fftshift fft_ifftshift
    fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_irfft fft_irfft2 fft_irfftn
    fft_rfft fft_rfft2 fft_rfftn linalg_cholesky linalg_det linalg_eigh linalg_inv linalg_pinv linalg_qr linalg_solve
    linalg_svd
""".split()  # noqa: SIM905
# They give new tensors, so each has a form that works in place, and PyTorch can stand in for it.
NEW = arithmetic.NEW | functional.NEW | layout.NEW | reductions.NEW
# They give views, or the tensor itself, or no tensor.
OTHERS = arithmetic.OTHERS | functional.OTHERS | layout.OTHERS
NAMES = {*_ELEMENTWISE, *_DTYPES, *NEW, *OTHERS, *CALLED}


def name_of(function: Any) -> str | None:
    """The name under which a function of PyTorch is in the table."""
    name, top = getattr(function, "__name__", ""), torch()
    homes = (top, top.Tensor, top.nn.functional, top._C._fft, top._C._linalg)
    if function is top.embedding or function is top.nn.functional.unfold:  # unlike their namesakes in the table
        return None
    return name if _is_listed(name) and any(getattr(home, name, None) is function for home in homes) else None


def _is_listed(name: str) -> bool:
    return name in NAMES or (name.endswith("_") and name[:-1] in (*_ELEMENTWISE, *NEW, *CALLED))


def _run(name: str, function: Function | None, /, *args: Any, **kwargs: Any) -> Any:
    """`function` is PyTorch's own, if the user called that and not a method."""
    if name not in NAMES:
        result = _run(name[:-1], None, *args, **kwargs)
        require(torch().can_cast(result.dtype, args[0].dtype), f"{result.dtype} cannot be cast to {args[0].dtype}")
        return overwrite(args[0], result)
    if kwargs.pop("inplace", False):  # `torch.nn.functional` hands it over as a keyword
        result = _run(name, function, *args, **kwargs)
        return result if result is args[0] else into(args[0], result)
    if (out := kwargs.pop("out", None)) is not None:
        return into(out, _run(name, function, *args, **kwargs))
    renamed = {_SYNONYMS.get(key, key): value for key, value in kwargs.items()}
    given, keywords = recorder().adopt(mapped((args, renamed), lambda x: int(x) if type(x) in _NUMPY_INTS else x))
    homes = (torch().Tensor, torch(), torch().nn.functional)
    own = function or next(getattr(home, name) for home in homes if hasattr(home, name))
    composition = arithmetic.where_method if own is torch().Tensor.where else NEW.get(name) or OTHERS.get(name)
    try:
        if name in _ELEMENTWISE:
            covers(not keywords, "a keyword")
            return recorder().call(_ELEMENTWISE[name], given, {}, own)
        if name in _DTYPES:
            return layout.to(*given, getattr(torch(), _DTYPES[name]), **keywords)
        if composition is None:
            raise NoFormula(name)
        try:
            return recorder().handed_over(composition(*given, **keywords))
        except TypeError as error:
            if isinstance(error, Error):
                raise
            raise NoFormula(f"PyTorch's {name} cannot be traced in this form, at {user_line()}: {error}") from None
    except NoFormula:
        if name in OTHERS or name in _DTYPES:
            raise
    return library_call(name, own, args, kwargs)


def attribute(x: Any, name: str) -> Any:
    if name == "is_cuda":
        return x.device.type == "cuda"
    if not _is_listed(name) or not hasattr(torch().Tensor, name):
        raise NoAttributeError(f"the attribute .{name} of the tensor {x} cannot be traced, at {user_line()}")
    return partial(_run, name, None, x)


_OPERATORS = {function.__name__.rstrip("_"): name for name, function in OPERATORS.items()}


def torch_function(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operator with a plain tensor on its left also comes here."""
    name = getattr(function, "__name__", "")
    name = "__pow__" if function is torch().Tensor.__pow__ else name  # its own name is "pow"
    if name == "__getitem__":
        return recorder().call("getitem", args, {})
    if name.startswith("__") and (bare := name.strip("_")) in _OPERATORS:
        return recorder().call(_OPERATORS[bare], args, {}, OPERATORS[_OPERATORS[bare]])
    if name.endswith("_") and not hasattr(args[0], "_recorder"):
        raise Error(
            f"a traced value is written into a plain tensor, at {user_line()}: write `a = a + x` for `a += x`, or "
            "make the tensor with torch.zeros_like(x) or x.new_zeros(...)"
        )
    if name_of(function) is None:
        raise Error(f'PyTorch\'s {name} cannot be traced, at {user_line()}: use torch.compile(backend="egfuse")')
    return _run(name, function if name in NAMES else None, *args, **kwargs)
