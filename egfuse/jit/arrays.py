"""The values of a traced function: tensors that share memory and change as the library's arrays do.

Their operators and functions go to the recorder of the trace, which is in `recorder.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from egfuse.graph import functions
from egfuse.graph.complex_numbers import Complex, is_complex
from egfuse.graph.functions.calls import Call, as_operand
from egfuse.graph.functions.promotion import require_stretches
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import PARTS, DType, bool_
from egfuse.ir.index import Expr, row_major
from egfuse.ir.terms import Shape, Term
from egfuse.jit import aliasing, indexing, layouts, promotion
from egfuse.jit.aliasing import Path, Storage
from egfuse.jit.constants import mapped
from egfuse.jit.dialects import Dialect, Kind, refusal
from egfuse.jit.indexing import Mask
from egfuse.jit.layouts import Strides
from egfuse.jit.traced import Traced
from egfuse.support.errors import Error, located, user_line


class TracedArray(Traced):
    """A traced value of a real dtype. If it has a `_mask`, it is the part of its term that the mask selects."""

    __slots__ = ("_is_read_only", "_kind", "_latest", "_mask", "_path", "_recorder", "_storage", "_strides")

    def __init__(self, recorder: Any, term: Term, kind: Kind, strides: Strides | None) -> None:
        self.fusion, self.weak, self.conditions = recorder.fusion, kind.is_python, ()
        self._recorder, self._kind, self._strides, self._is_read_only = recorder, kind, strides, False
        self._storage = Storage(term)
        self._path: Path = ()
        self._latest: tuple[Term | None, Term] = term, term  # the storage's term when it was last read, and this one's
        self._mask: Mask | None = None

    def _read(self) -> Term:
        if self._latest[0] is not self._storage.term:
            self._latest = self._storage.term, self._storage.read(self._path)
        return self._latest[1]

    @property
    def term(self) -> Term:  # type: ignore[override]
        if self._mask is not None:
            raise Error(
                f"the size of x[mask] depends on the data, at {user_line()}: it can only go through elementwise "
                "functions, be reduced, and be assigned under the same mask; use where"
            )
        return self._read()

    @property
    def dtype(self) -> Any:
        return self._kind.dialect.dtype(self._latest[1].dtype)

    @property
    def shape(self) -> Shape:
        return self.term.shape

    @shape.setter
    def shape(self, _: Shape) -> None:
        raise Error(f"the shape of {self} cannot be assigned to, at {user_line()}: write x = x.reshape(...)")

    def __repr__(self) -> str:
        return repr(Tensor(self._latest[1]))

    def __deepcopy__(self, memo: object) -> TracedArray:
        known = [(self._latest[1].shape, self._strides)]
        return self._copied(layouts.result_strides(self._latest[1].shape, known, is_elementwise=True))

    def _copied(self, strides: Strides | None) -> TracedArray:
        copy = TracedArray(self._recorder, self._read(), self._kind, strides)
        copy._mask = self._mask
        return copy

    def _number(self) -> Any:
        values = self._recorder.snapshots.value(self.term) if self.size == 1 else None
        return self._has_no_value() if values is None else values.item()

    def _in_place(self, name: str, function: Callable[..., Any], other: Any) -> Any:
        return self._recorder.in_place(self, name, function, other)

    def _replace(self, value: Any) -> None:
        """Writes `value`, an elementwise result, over all of this array."""
        self._require_writable()
        if isinstance(value, TracedArray) and value._mask != self._mask:
            _ = value.term, self.term  # one of them raises
        self._storage.write(self._path, self._fitted(unmasked(value), self._read(), may_drop_axes=False))

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._kind.is_array:
            raise refusal(TypeError)(f"a {self._kind.type.__name__} cannot be assigned to, at {user_line()}")
        if not _is_mutable(self._kind.dialect):
            raise refusal(TypeError)(f"a {self._kind.type.__name__} is immutable, at {user_line()}: use where")
        self._require_writable()
        value, source, place = self._recorder.adopt(self._operand(value)), self.term, self._recorder.locate(self, key)
        if (mask := place.mask) is not None:
            new = self._fitted(self._under(mask, value, place.view), place.view)
            merged = functions.where(Tensor(mask.term), Tensor(new), Tensor(place.view)).term
            return self._storage.write(aliasing.extended(self._path, source, place.view), merged)
        target = place.term()
        if isinstance(value, TracedArray) and value.term is target:
            return None  # the second half of `x[1:] += 1`
        new, values_differ = self._fitted(unwrapped(value), target), isinstance(value, Tensor) and value.ndim > 0
        if place.picks is not None and place.may_repeat and values_differ and self._kind.dialect.last_write_wins:
            target = place.term(aliasing.last_picks(place.picks, place.extent))
        return self._storage.write(aliasing.extended(self._path, source, target), new)

    def _under(self, mask: Mask, value: Any, target: Term) -> Any:
        """What is assigned under `mask`, with each of its elements where it goes in `target`."""
        if not isinstance(value, TracedArray) or value._mask == mask or indexing.is_uniform(value, mask):
            return unmasked(value)
        if value.ndim != mask.later + 1 or len(mask.term.shape) != len(target.shape) or not (value.size and self.size):
            indexing.require_uniform(value, mask)
        values, is_miscounted = indexing.spread(unwrapped(value), mask)
        self._recorder.check(is_miscounted, f"the mask does not select one element for each of {value}")
        return values

    def _fitted(self, value: Any, target: Term, may_drop_axes: bool = True) -> Term:
        """`value`, broadcast and cast to be like `target`."""
        with located(f"assigning to {Tensor(target)}"):
            if is_complex(value):
                raise Error("the imaginary part would be lost: assign the real part")
            if not isinstance(value := as_operand(value), Tensor):
                filled = functions.full(target.shape, value, dtype=target.dtype)
                self._recorder.fusion.assume(filled.conditions)
                return filled.term
            while may_drop_axes and value.ndim > len(target.shape) and value.shape[0] == 1:
                value = value[0]
            require_stretches(Call("broadcast_to", ()), value.shape, target.shape)
        return functions.broadcast_to(promotion.converted(value, target.dtype, self._kind.dialect), target.shape).term

    def _require_writable(self) -> None:
        if self._is_read_only:
            raise refusal(ValueError)(
                f"{self} is read-only, at {user_line()}, as are broadcasts, diagonals, sliding windows and arrays that "
                "were made outside the trace: write to a copy"
            )

    def _viewed(self, term: Term, strides: Strides | None, is_reshape: bool = False) -> TracedArray:
        result = TracedArray(self._recorder, term, self._kind, strides)
        result._storage, result._latest = self._storage, (self._storage.term, term)
        result._path = aliasing.extended(self._path, self.term, term, is_reshape)
        result._is_read_only = self._is_read_only
        return result

    def _windowed(self, term: Term) -> TracedArray:
        steps = aliasing.extended((), self.term, term)
        known = self._strides
        return self._viewed(term, aliasing.window_of(steps, known)[1] if steps and known is not None else known)

    def _reshaped(self, term: Term) -> TracedArray:
        old, new = self.shape, term.shape
        if self._strides is None and not layouts.merges_axes(old, new):
            return self._viewed(term, None, is_reshape=True)
        if self._strides is not None and (strides := layouts.reshape_strides(old, self._strides, new)) is not None:
            return self._viewed(term, strides, is_reshape=True)
        if self._strides is None:
            return self._perhaps_viewed(term)
        return TracedArray(self._recorder, term, self._kind, row_major(new))

    def _perhaps_viewed(self, term: Term) -> TracedArray:
        """A row-major array that the library makes as a view or as a copy, by a layout that is not known."""
        result = TracedArray(self._recorder, term, self._kind, row_major(term.shape))
        self._storage.join(result._storage)
        return result


class TracedComplex(Traced, Complex):
    """A traced value of a complex dtype. Its parts are traced arrays, so views and writes go to each in turn."""

    __slots__ = ("_kind", "_recorder", "_whole")
    parts: tuple[TracedArray, TracedArray]

    def __init__(self, real: TracedArray, imag: TracedArray, whole: TracedArray | None = None) -> None:
        Complex.__init__(self, real, imag)
        self._recorder, self._whole = real._recorder, whole  # the pairs in memory, if it is an argument
        number = complex if real.weak else _own_dtype(self).numpy.type
        self._kind = real._kind if real._kind.is_array else Kind(number)

    @property
    def dtype(self) -> Any:
        return self._kind.dialect.dtype(_own_dtype(self))

    @property
    def real(self) -> TracedArray:
        return self.parts[0]

    @real.setter
    def real(self, value: Any) -> None:
        self.parts[0][...] = value

    @property
    def imag(self) -> TracedArray:
        return self.parts[1]

    @imag.setter
    def imag(self, value: Any) -> None:
        self.parts[1][...] = value

    def __repr__(self) -> str:
        return repr(unmasked(self))

    def __deepcopy__(self, memo: object) -> TracedComplex:
        return TracedComplex(self.parts[0].__deepcopy__(memo), self.parts[1].__deepcopy__(memo))

    def _number(self) -> Any:
        return complex(*(part._number() for part in self.parts))

    def _in_place(self, name: str, function: Callable[..., Any], other: Any) -> Any:
        return self._recorder.in_place(self, name, function, other)

    def _parts_of(self, value: Any) -> zip[tuple[TracedArray, TracedArray]]:
        return zip(self.parts, self._recorder.call("astype", (value, self.dtype), {}).parts, strict=True)

    def _replace(self, value: Any) -> None:
        for part, new in self._parts_of(value):
            part._replace(new)

    def __setitem__(self, key: Any, value: Any) -> None:
        for part, new in self._parts_of(self._operand(value)):
            part[key] = new


def in_memory(x: Any) -> Any:
    """A complex array as pairs of reals: a view of the pairs that it lies in, if there are any, or else a copy."""
    if not isinstance(x, TracedComplex):
        return x
    if x._whole is not None:
        return x._whole
    real, imag = x.parts
    if real._storage is not imag._storage or not real.size or any(step.picks for step in real._path):
        return unwrapped(x).pairs()
    path = aliasing.paired(real._path, imag._path)
    strides = None if real._strides is None else (*real._strides, 1)
    pairs = TracedArray(x._recorder, real._storage.read(path), real._kind, strides)
    pairs._storage, pairs._path, pairs._is_read_only = real._storage, path, real._is_read_only
    return pairs


def each_part(x: Any, change: Callable[[TracedArray], TracedArray]) -> Any:
    """`change` of a real array, or of each part of a complex one."""
    return TracedComplex(change(x.parts[0]), change(x.parts[1])) if isinstance(x, TracedComplex) else change(x)


def real_part(x: Any) -> Any:
    """The part that has the layout, the mask and the memory of `x`."""
    return x.real if isinstance(x, Complex) else x


def _is_mutable(dialect: Dialect) -> bool:
    before = after = dialect.ones((1,), bool_)
    after &= before
    return after is before


def _own_dtype(x: Tensor) -> DType:
    if isinstance(x, Complex):
        return next(dtype for dtype, part in PARTS.items() if part is _own_dtype(x.real))
    return x._latest[1].dtype if isinstance(x, TracedArray) else x.term.dtype


def sample(value: Any, dialect: Dialect) -> Any:
    """A 1 that promotes as `value` does. Where libraries are mixed, it is of the first operand's library."""
    if isinstance(value, Complex):
        real = sample(value.real, dialect)
        return np.asarray(real * 1j) if isinstance(real, np.ndarray) else real * 1j  # with no axes it would be a scalar
    if isinstance(value, Tensor):
        term = value._latest[1] if isinstance(value, TracedArray) else value.term
        kind = value._kind if isinstance(value, TracedArray) else Kind(np.ndarray)
        return Kind(kind.type, dialect, kind.weak_type).sample(term.dtype, len(term.shape))
    return 1 if isinstance(value, Expr) else value if isinstance(value, int | float | complex | np.generic) else None


def unwrapped(value: Any) -> Any:
    """`value`, with immutable tensors for the arrays in it."""

    def change(x: Any) -> Any:
        if isinstance(x, TracedComplex):
            return Complex(*map(change, x.parts))
        return Tensor(x.term, x.fusion, x.weak) if isinstance(x, TracedArray) else x

    return mapped(value, change)


def unmasked(value: Any) -> Any:
    if isinstance(value, TracedComplex):
        return Complex(*map(unmasked, value.parts))
    return Tensor(value._read(), value.fusion, value.weak) if isinstance(value, TracedArray) else value


def unselected(x: TracedArray) -> TracedArray:
    """All the elements that `x` was selected from."""
    return selected(x._copied(None), None)


def selected(x: TracedArray, mask: Mask | None) -> TracedArray:
    x._mask = mask
    return x


def nonzero(mask: TracedArray) -> tuple[TracedArray, ...]:
    """The coordinates along each axis, of the elements that `mask` selects."""
    grids = [TracedArray(mask._recorder, grid.term, mask._kind, None) for grid in indexing.coordinate_grids(mask.shape)]
    return tuple(selected(grid, Mask(mask.term, 0)) for grid in grids)


def selection(x: Any) -> tuple[Any, Mask | None]:
    """All the elements that `x` was selected from, and the mask, if it was."""
    mask = real_part(x)._mask
    return x if mask is None else each_part(x, unselected), mask
