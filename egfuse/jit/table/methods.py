"""The attributes and methods of a traced array. Those of PyTorch's tensors are in `pytorch/`."""

from functools import partial
from typing import Any

import numpy as np

from egfuse.graph.registry import NoAttributeError
from egfuse.jit.table import pytorch
from egfuse.jit.table.creation import require_device
from egfuse.jit.table.entries import ENTRIES, Function, covers, require, row_major_copy
from egfuse.jit.table.library_calls import library_call
from egfuse.jit.table.namespaces import as_in_library
from egfuse.jit.table.picking import Flat
from egfuse.support.errors import user_line

# Each is NumPy's function of that name.
NAMESAKES = """
    all any argmax argmin argpartition argsort choose clip compress cumprod cumsum diagonal dot max mean min nonzero
    prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var
""".split()  # noqa: SIM905


def _spread(arguments: tuple[Any, ...]) -> Any:
    """`x.reshape(2, 3)` is `x.reshape((2, 3))`."""
    return arguments[0] if len(arguments) == 1 and not isinstance(arguments[0], int) else arguments


def _astype(
    x: Any, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Any:
    require(np.can_cast(x.dtype, dtype, casting), f"{x.dtype} cannot be cast to {dtype} by the rule {casting!r}")
    covers(copy or order in "KC", f"astype to the order {order} without a copy")
    result = np.astype(x, dtype, copy=copy)
    return result if order == "K" else np.array(result, copy=None if order == "C" else True, order=order, like=x)


def _view(x: Any, dtype: Any = None) -> Any:
    if dtype is None or x.dtype == dtype:
        return x[...]
    covers("c" not in (x.dtype.kind, np.dtype(dtype).kind), f"a view of {x} as {dtype}")
    bits = library_call("view", _reinterpreted, (x, np.dtype(dtype)), {})
    bits._is_read_only = True  # it is a copy, so a write would not reach `x`
    x._storage.join(bits._storage)
    return bits


def _reinterpreted(array: Any, dtype: Any) -> Any:
    return array.copy().view(dtype)


def _to_device(x: Any, device: Any, /, *, stream: Any = None) -> Any:
    require_device(device)
    return x


METHODS: dict[str, Function] = {
    "astype": _astype,
    "conj": lambda x: x if x.dtype.kind != "c" else np.conjugate(x),
    "conjugate": lambda x: x if x.dtype.kind != "c" else np.conjugate(x),
    "copy": lambda x, order="C": np.copy(x, order) if x._kind.is_array else x,
    "fill": lambda x, value: x.__setitem__(..., value),
    "flatten": lambda x, order="C": row_major_copy(np.ravel(x, order)),
    "item": lambda x: x._number(),
    "partition": lambda x, *args, **keywords: x._replace(np.partition(x, *args, **keywords)),
    "reshape": lambda x, *shape, **keywords: np.reshape(x, _spread(shape), **keywords),
    "sort": lambda x, *args, **keywords: x._replace(np.sort(x, *args, **keywords)),
    "to_device": _to_device,
    "tolist": lambda x: x._has_no_value(),
    "transpose": lambda x, *axes: np.transpose(x, _spread(axes) if axes else None),
    "view": _view,
}


def attribute(x: Any, name: str) -> Any:
    dialect = x._kind.dialect
    match name:
        case "real":
            return x
        case "imag" if not dialect.is_torch:
            return ENTRIES["imag"](x)
        case "flat" if dialect.has_scalars and not x.weak:
            return Flat(x)
        case "device":
            x._recorder.names_device = True
            return x._recorder.device or "cpu"
        case "itemsize" | "nbytes":
            return x.dtype.itemsize * (x.size if name == "nbytes" else 1)
    if dialect.is_torch:
        return pytorch.attribute(x, name)
    if not x.weak and (name in METHODS or name in NAMESAKES):
        return partial(as_in_library(METHODS.get(name) or getattr(np, name), dialect), x)
    raise NoAttributeError(f"the attribute .{name} of the array {x} cannot be traced, at {user_line()}")
