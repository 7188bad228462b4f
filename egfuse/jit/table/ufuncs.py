"""NumPy's ufuncs, with their keywords and their methods."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from egfuse.graph.complex_numbers import NoFormula, is_complex
from egfuse.graph.functions.scattering import scattered
from egfuse.graph.registry import own_name
from egfuse.graph.tensor import Tensor
from egfuse.ir.terms import Gather
from egfuse.jit import aliasing
from egfuse.jit.arrays import TracedArray, TracedComplex, unwrapped
from egfuse.jit.table.entries import (
    Function,
    asarray,
    asked,
    cast,
    covers,
    f,
    fresh,
    into,
    operand,
    recorder,
    require,
    require_traced,
)
from egfuse.jit.table.library_calls import library_call
from egfuse.jit.traced import Traced

# Those that are not egfuse's own functions. Their operands have the dtypes of the ufunc's loop.
COMPOSED: dict[str, Function] = {
    "conjugate": lambda x: TracedComplex(f.positive(x.real), -x.imag) if is_complex(x) else f.positive(x),
    "deg2rad": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "divmod": lambda a, b: (a // b, a % b),
    "fabs": abs,
    "float_power": pow,
    "fmax": lambda a, b: f.where(a != a, b, f.where(b != b, a, f.maximum(a, b))),
    "fmin": lambda a, b: f.where(a != a, b, f.where(b != b, a, f.minimum(a, b))),
    "heaviside": lambda x, at_zero: f.where(x == 0, at_zero, f.maximum(f.sign(x), 0)),
    "lcm": lambda a, b: abs(a) // f.gcd(a, b) * abs(b),
    "matvec": lambda a, b: f.matmul(a, b[..., None])[..., 0],
    "modf": lambda x: (f.copysign(f.where(f.isinf(x), 0, x - f.trunc(x)), x), f.trunc(x)),
    "rad2deg": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "vecmat": lambda a, b: f.matmul(np.conjugate(a)[..., None, :], b)[..., 0, :],
}
_OF_SCIPY = {"expit": "sigmoid", "gammaln": "lgamma"}
_REDUCING: dict[str, Function] = {
    "add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min,
    "logical_and": np.all, "logical_or": np.any,
}  # fmt: skip
_SCATTERING: dict[np.ufunc, str] = {
    np.add: "add",
    np.subtract: "add",
    np.multiply: "multiply",
    np.maximum: "maximum",
    np.minimum: "minimum",
}
_RUNNING = {
    "add": f.cumulative_sum,
    "multiply": f.cumulative_prod,
    "maximum": f.cumulative_max,
    "minimum": f.cumulative_min,
    "logaddexp": f.cumulative_logsumexp,
}


def array_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if method == "__call__":
        return _call(ufunc, inputs, **keywords)
    covers(recorder().dialect.xp is np, f"{ufunc.__name__}.{method} of an array of another library")
    if method == "at":
        return _at(ufunc, *inputs)
    if method == "outer":
        a, b = map(asarray, inputs)
        return _call(ufunc, (a[(..., *[None] * b.ndim)], b), **keywords)
    (out,) = keywords.pop("out", (None,))
    try:
        covers(method != "reduceat", method)
        result = (_reduce if method == "reduce" else _accumulate)(ufunc, asarray(inputs[0]), **keywords)
    except NoFormula:
        result = library_call(f"{ufunc.__name__}.{method}", getattr(ufunc, method), inputs, keywords)
    return result if out is None else into(out, result)


def _call(ufunc: np.ufunc, inputs: Sequence[Any], out: Any = None, where: Any = True, **keywords: Any) -> Any:
    # An operator with a NumPy scalar on its left comes here too, with an array of no axes for the scalar.
    operands = [x[()] if isinstance(x, np.ndarray) and not x.ndim else operand(x) for x in inputs]
    keywords = {key: value for key, value in keywords.items() if (key, value) not in _DEFAULTS}
    name, outs = _OF_SCIPY.get(ufunc.__name__) or own_name(ufunc.__name__), out or (None,) * ufunc.nout
    for each in outs:
        if each is not None:
            require_traced(each)
    try:
        covers(keywords.keys() <= {"dtype", "casting", *["axis"] * (name == "vecdot")}, "this keyword")
        covers(name or ufunc.__name__ in COMPOSED, ufunc.__name__)
        if name is None or out or keywords.keys() - {"axis"}:
            operands = _in_loop(ufunc, operands, outs, keywords.get("dtype"), keywords.get("casting", "same_kind"))
        if name is None:
            results = fresh(COMPOSED[ufunc.__name__](*operands))
        else:
            results = recorder().call(name, operands, {"axis": keywords["axis"]} if "axis" in keywords else {}, ufunc)
    except NoFormula:
        results = library_call(ufunc.__name__, ufunc, operands, keywords)
    listed = list(results) if ufunc.nout > 1 else [results]
    for position, target in enumerate(outs):
        if target is not None:
            result = cast(listed[position], target.dtype)
            target._replace(result if where is True else f.where(_condition(where), result, target))
            listed[position] = target
        elif where is not True:  # NumPy leaves the other elements as they happen to be
            listed[position] = f.where(_condition(where), listed[position], listed[position])
    return tuple(listed) if ufunc.nout > 1 else listed[0]


_DEFAULTS = [("dtype", None), ("casting", "same_kind"), ("order", "K"), ("subok", True)]


def _condition(where: Any) -> Any:
    return f.astype(asarray(where), np.bool_)


def _in_loop(ufunc: np.ufunc, operands: Sequence[Any], outs: Sequence[Any], dtype: Any, casting: Any) -> list[Any]:
    """The operands, cast as NumPy casts them for the loop that it picks."""

    def described(x: Any) -> Any:
        kind = x._kind.type if isinstance(x, Traced) and x.weak else type(x)
        return np.dtype(bool) if kind is bool else kind if kind in (int, float, complex) else np.dtype(x.dtype)

    covers(not recorder().dialect.is_torch, f"{ufunc.__name__} of a tensor of PyTorch")
    given = (*map(described, operands), *(out if out is None else out.dtype for out in outs))
    signature = (None,) * ufunc.nin + (dtype and np.dtype(dtype),) * ufunc.nout
    loop = asked(ufunc.resolve_dtypes, given, signature=signature, casting=casting)
    if loop[-1] == np.bool_ and dtype is None:  # a comparison is exact, even with a number that does not fit
        return list(operands)
    return [
        _scalar(x, each) if not isinstance(x, Tensor) else f.astype(x, each)
        for x, each in zip(operands, loop, strict=False)
    ]


def _scalar(number: Any, dtype: Any) -> Any:
    return asarray(asked(np.array, number, dtype))[()]


def _reduce(ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None, **keywords: Any) -> Any:
    covers(ufunc.__name__ in _REDUCING and a.ndim, "this reduction")
    keywords |= {} if dtype is None else {"dtype": dtype}
    covers(dtype is None or ufunc.__name__ in ("add", "multiply"), "a dtype")
    covers("initial" not in keywords or "logical" not in ufunc.__name__, "an initial value")
    return _REDUCING[ufunc.__name__](a, axis=axis, **keywords)


def _accumulate(ufunc: np.ufunc, a: Any, axis: int = 0, dtype: Any = None) -> Any:
    covers(ufunc.__name__ in _RUNNING, "this scan")
    require(a.ndim, "an array with no axes cannot be accumulated")
    wanted = asked(ufunc.accumulate, np.ones(1, a.dtype), dtype=dtype).dtype
    covers(wanted != np.bool_, "a scan of bools")
    return fresh(cast(_RUNNING[ufunc.__name__](cast(a, wanted), axis), wanted))


def _at(ufunc: np.ufunc, a: Any, key: Any, *others: Any) -> None:
    require_traced(a)
    values = [asarray(other) for other in others]
    is_scatter = ufunc in _SCATTERING and isinstance(a, TracedArray) and a.dtype != np.bool_
    is_scatter = is_scatter and (ufunc in (np.add, np.subtract) or values[0].dtype == a.dtype)
    if not is_scatter or not np.can_cast(np.result_type(a.dtype, values[0].dtype), a.dtype, "same_kind"):
        return a._replace(library_call(f"{ufunc.__name__}.at", _at_in_a_copy, (ufunc, a, key, *others), {}))  # type: ignore[no-any-return]
    if (place := recorder().locate(a, key)).picks is None:  # no element comes twice
        a[key] = ufunc(a[key], values[0])
        return None
    a._require_writable()
    target = place.term()
    head = target.head
    assert isinstance(head, Gather)
    added = a._fitted(unwrapped(cast(values[0], a.dtype)), target, may_drop_axes=False)
    added = f.negative(Tensor(added)).term if ufunc is np.subtract else added
    new = scattered(place.view, target.operands[1], added, head.map, head.extent, _SCATTERING[ufunc])
    return a._storage.write(aliasing.extended(a._path, a.term, place.view), new)  # type: ignore[no-any-return]


def _at_in_a_copy(ufunc: np.ufunc, a: Any, *args: Any) -> Any:
    ufunc.at(copy := a.copy(), *args)
    return copy
