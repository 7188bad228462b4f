"""The values, functions and classes of Python and its libraries that are known to hold, read and change no state."""

import sys
from types import BuiltinFunctionType, FunctionType, NoneType

import numpy as np

from egfuse.ir.dtypes import DType

# Their attributes are taken to be constant. Each is still judged for itself.
MODULES = {"math", "cmath", "operator", "itertools", "functools", "numbers", "numpy", "ml_dtypes", "torch", "egfuse"}

_VALUES = (
    NoneType,
    type(...),
    type(NotImplemented),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    object,
    DType,
)
_WHOLE_MODULES = {"math", "cmath", "_operator", "itertools", "numbers", "collections.abc", "ml_dtypes"}
_OWN = ("egfuse.graph.", "egfuse.ir.", "egfuse.support.errors")
_BY_NAME = {
    "builtins": """abs all any bool bytes callable chr complex dict divmod enumerate filter float format frozenset
        getattr hasattr int isinstance issubclass iter len list map max min next object ord pow range repr reversed
        round set slice sorted str sum super tuple type zip""",
    "collections": "OrderedDict defaultdict",
    "cupy": "ndarray",
    "functools": "partial reduce",
    "jax": "Array",
    "numpy": """arange array asarray broadcast_shapes dtype eye finfo full iinfo isscalar issubdtype ndarray ones
        promote_types zeros""",
    "operator": "itemgetter",
    "torch": "Size Tensor dtype finfo iinfo is_floating_point is_tensor promote_types",
    "typing": "Any cast",
}


def is_stateless(value: object) -> bool:
    kind = type(value)
    if kind in _VALUES or issubclass(kind, np.dtype | np.number | np.bool_ | np.character | np.finfo | np.iinfo):
        return True
    if kind.__module__ in ("torch", "ml_dtypes") and kind.__name__ not in ("Tensor", "Generator"):
        return kind.__module__ == "ml_dtypes" or kind.__name__ in ("dtype", "device", "Size", "finfo", "iinfo")
    if kind.__name__ == "_ScalarMeta":  # of `jax.numpy.float32` and the like
        return True
    if isinstance(value, np.ufunc):  # one from `frompyfunc`, which runs any code, has a loop for objects alone
        return any("O" not in loop for loop in value.types)
    if kind is type(np.sum):  # NumPy's functions of arrays
        return not value.__name__.startswith("save")  # type: ignore[attr-defined]
    name = getattr(value, "__name__", "") if issubclass(kind, type | FunctionType | BuiltinFunctionType) else ""
    if not name:
        return False
    if (
        isinstance(value, type)
        and issubclass(value, np.generic | BaseException)
        and value.__module__ in ("builtins", "numpy")
    ):
        return True
    module = str(value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__)
    if module in _WHOLE_MODULES or (module.startswith(_OWN) and not module.startswith("egfuse.graph.files")):
        return True
    return any(
        name in names.split() and getattr(sys.modules.get(home), name, None) is value
        for home, names in _BY_NAME.items()
    )
