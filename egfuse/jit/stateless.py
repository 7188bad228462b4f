"""The values, functions and classes of Python and its libraries that are known to hold, read and change no state."""

import enum
import sys
from collections.abc import Collection
from types import BuiltinFunctionType, EllipsisType, FunctionType, NoneType
from typing import Any

import numpy as np

from egfuse.ir.dtypes import DType
from egfuse.jit.table import pytorch

# Their attributes are taken to be constant. Each is still judged for itself.
MODULES = {"math", "cmath", "operator", "itertools", "functools", "numbers", "numpy", "ml_dtypes", "torch", "egfuse"}
MODULES |= {"numpy.fft", "numpy.lib", "numpy.lib.stride_tricks", "numpy.linalg"}
MODULES |= {"torch.fft", "torch.linalg", "torch.nn", "torch.nn.functional"}

_VALUES = (NoneType, EllipsisType, bool, int, float, complex, str, bytes, range, object, DType)
_WHOLE_MODULES = {"math", "cmath", "_operator", "itertools", "numbers", "collections.abc", "ml_dtypes"}
_OWN = ("egfuse.graph.", "egfuse.ir.", "egfuse.support.errors")
_BY_NAME = {
    "builtins": """abs all any bool bytes callable chr complex dict divmod enumerate filter float format frozenset
        getattr hasattr int isinstance issubclass iter len list map max min next object ord pow range repr reversed
        round set slice sorted str sum tuple type zip""",
    "collections": "OrderedDict defaultdict",
    "cupy": "ndarray",
    "functools": "partial reduce",
    "jax": "Array",
    "numpy": """arange array asanyarray asarray ascontiguousarray asfortranarray bartlett blackman broadcast_shapes
        diag_indices dtype empty errstate eye finfo full hamming hanning identity iinfo indices isdtype isscalar
        issubdtype kaiser ndarray ndindex ones promote_types tri tril_indices triu_indices zeros""",
    "numpy.fft": "fftfreq rfftfreq",
    "operator": "itemgetter",
    "torch": """Size Tensor arange device dtype empty eye finfo full iinfo is_floating_point is_tensor linspace ones
        promote_types tensor zeros""",
    "typing": "Any cast",
}


def is_stateless(value: Any) -> bool:
    kind = type(value)
    if kind in _VALUES or issubclass(kind, np.dtype | np.number | np.bool_ | np.character | np.finfo | np.iinfo):
        return True
    if kind is slice:
        return all(map(is_stateless, (value.start, value.stop, value.step)))
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device", "Size", "finfo", "iinfo"):
        return True
    if kind.__module__ == "ml_dtypes" or kind.__name__ == "_ScalarMeta":  # that of `jax.numpy.float32` and the like
        return True
    if any(value is each for each in (np.c_, np.mgrid, np.ogrid, np.r_, np.s_)):
        return True
    if kind is np.ufunc:  # one from `frompyfunc`, which runs any code, has a loop for objects alone
        return any("O" not in loop for loop in value.types)
    if kind is type(np.sum):  # NumPy's functions of arrays
        return not value.__name__.startswith("save")
    if issubclass(kind, enum.Enum):
        return is_stateless(kind)
    if issubclass(kind, enum.EnumType):
        is_bare = all(name.endswith("_") for member in value for name in vars(member))
        return is_bare and _adds_nothing(value, value.__members__) and all(is_stateless(m.value) for m in value)
    if not issubclass(kind, type | FunctionType | BuiltinFunctionType):
        return False
    module = str(value.__globals__.get("__name__") if kind is FunctionType else value.__module__)
    if kind is type and module in ("builtins", "numpy") and issubclass(value, np.generic | BaseException):
        return True
    if kind is type and is_named_tuple(value):
        return all(map(is_stateless, value._field_defaults.values()))
    if module in _WHOLE_MODULES or (module.startswith(_OWN) and not module.startswith("egfuse.graph.files")):
        return True
    if module.startswith("torch") and pytorch.name_of(value) is not None:
        return True
    homes = [home for home, names in _BY_NAME.items() if value.__name__ in names.split()]
    return any(getattr(sys.modules.get(home), value.__name__, None) is value for home in homes)


def is_named_tuple(kind: Any) -> bool:
    is_bare = issubclass(kind, tuple) and hasattr(kind, "_field_defaults") and not kind.__dictoffset__
    return is_bare and _adds_nothing(kind, kind._fields)


def _adds_nothing(kind: type, parts: Collection[str]) -> bool:
    """Whether an enum or a named tuple has its `parts`, and no method or attribute that the user wrote."""

    def is_standard(name: str, member: Any) -> bool:
        if type(function := getattr(member, "__func__", member)) is FunctionType:
            return str(function.__globals__.get("__name__")).partition("_")[0] in ("enum", "collections", "namedtuple")
        return name in parts or name[0] == name[-1] == "_" or name in ("_fields", "_field_defaults")

    written = [base for base in kind.__mro__ if base.__module__ not in ("builtins", "enum", "typing")]
    return all(is_standard(name, member) for base in written for name, member in vars(base).items())
