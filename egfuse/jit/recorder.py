"""Adds the calls of a traced function to its fusion, with the dtypes and the layouts that the library would give.

Each call unwraps its traced arrays to the immutable tensors of a hand-built fusion, and wraps the result as a view or a
new array.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from egfuse.graph import complex_numbers, functions
from egfuse.graph.complex_numbers import Complex, is_complex
from egfuse.graph.functions.calls import flattened
from egfuse.graph.fusion import Fusion
from egfuse.graph.tensor import OPERATORS, Tensor
from egfuse.ir.graph import Check
from egfuse.ir.index import Expr
from egfuse.ir.terms import View
from egfuse.jit import indexing, layouts, promotion
from egfuse.jit.aliasing import Storage
from egfuse.jit.arguments import is_array
from egfuse.jit.arrays import (
    TracedArray,
    TracedComplex,
    each_part,
    real_part,
    sample,
    selected,
    unmasked,
    unselected,
    unwrapped,
)
from egfuse.jit.constants import is_constant, mapped, replay
from egfuse.jit.dialects import NUMPY, Dialect, Kind, as_pairs, is_complex_array, refusal
from egfuse.jit.indexing import Place
from egfuse.jit.snapshots import Snapshots
from egfuse.jit.traced import Traced
from egfuse.runtime.transfer import to_numpy
from egfuse.support.errors import Error, user_line

VIEWS = {"broadcast_to", "expand_dims", "squeeze", "permute_dims", "matrix_transpose", "moveaxis", "flip", "reshape"}
ELEMENTWISE = {*promotion.PROMOTING, "positive", "logical_and", "logical_or", "logical_xor", "logical_not"}
MOST_STEPS = 30_000  # operations in one trace; a loop over elements gets there in a few seconds
_LIKE = {"astype", "full_like", "zeros_like", "ones_like"}
_TAKE_INDICES = {"take", "take_along_axis", "scatter", "scatter_add", "scatter_reduce", "searchsorted"}


class TooLong(Error):
    """A trace has reached its limit, and any other way to trace the function would too."""


@dataclass(eq=False)
class Recorder:
    """Adds the calls of a traced function to its fusion."""

    fusion: Fusion
    dialect: Dialect  # of the first array; it is that of the arrays made from numbers
    table: Any = None  # `jit.table`, which has the libraries' own functions
    device: Any = None  # of the first array
    has_only_floats: bool = True  # every call so far was on arrays of floats, so no default dtype has mattered
    names_device: bool = False  # so the trace may be for just this one
    snapshots: Snapshots = field(default_factory=Snapshots)
    steps: int = 0
    missed_value: Error | None = None  # the first error for a value that Python needed, even if it was caught
    origins: dict[Storage, Any] = field(default_factory=dict)  # the plain array that each snapshot was taken of
    followed: set[Storage] = field(default_factory=set)  # those of which the function holds a traced view

    def argument(self, declared: Tensor, kind: Kind, is_complex: bool = False) -> Any:
        """What the function gets for `declared`, the fusion's newest input."""
        array = TracedArray(self, declared.term, kind, self.fusion.arguments[-1].strides)
        array._storage.position = len(self.fusion.arguments) - 1
        return self.of_pairs(array) if is_complex else array

    @staticmethod
    def of_pairs(pairs: TracedArray) -> TracedComplex:
        real, imag = (pairs._windowed(unwrapped(pairs)[..., n].term) for n in range(2))
        return TracedComplex(real, imag, pairs)

    def adopt(self, value: Any) -> Any:
        """`value`, with a traced array for each tensor and array in it that was made outside the trace."""
        return mapped(value, self._adopted)

    def _adopted(self, item: Any) -> Any:
        if is_constant(item):
            return replay(item, self.call)
        if isinstance(item, Traced) and (storage := real_part(item)._storage) in self.followed:
            storage.term = self.snapshots.term(self.fusion, as_pairs(self.origins[storage]))
        if isinstance(item, Tensor) or not is_array(item):
            return item
        array = TracedArray(self, self.snapshots.term(self.fusion, as_pairs(item)), Kind.of(item), None)
        array._is_read_only, self.has_only_floats = True, False
        self.origins[array._storage] = item
        return self.of_pairs(array) if is_complex_array(item) else array

    def handed_over(self, results: Any) -> Any:
        """`results`, on their way to the function. A view of a plain array among them sees later writes to that."""
        storages = (real_part(x)._storage for x in flattened([results]) if isinstance(x, Traced))
        self.followed.update(storage for storage in storages if storage in self.origins)
        return results

    def check(self, failed: Tensor, message: str) -> None:
        """Makes each call raise if any element of `failed` is true."""
        self.fusion.assume([Check(failed.term, f"{message}, at {user_line()}")])

    def _count_step(self) -> None:
        self.steps += 1
        if self.steps > MOST_STEPS:
            raise TooLong(
                f"the function takes more than {MOST_STEPS:,} operations, at {user_line()}. A loop is unrolled: "
                "work on whole arrays, or jit the body of the loop and call that"
            )

    def call(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], function: Callable[..., Any] | None = None
    ) -> Any:
        """egfuse's function `name`, or the operator or the ufunc `function` that does its job."""
        if name == "getitem":
            return each_part(self.adopt(args[0]), lambda part: self._getitem(part, args[1]))
        self._count_step()
        args, kwargs = self.adopt((tuple(args), kwargs))
        if name in VIEWS and isinstance(args[0], TracedComplex):
            return each_part(args[0], lambda part: self.call(name, (part, *args[1:]), kwargs))
        if name == "clip" and 0 < len(args) <= 3 and kwargs.keys() <= {*("min", "max")[len(args) - 1 :]}:
            args, kwargs = (*args, *map(kwargs.get, ("min", "max")[len(args) - 1 :])), {}
        if name not in promotion.CREATING and name not in ELEMENTWISE:
            count = 1 + (name in _TAKE_INDICES)
            args = (*mapped(args[:count], self._lifted), *args[count:])
        everything = [real_part(x) for x in flattened((*args, *kwargs.values()))]
        arrays = [x for x in everything if isinstance(x, TracedArray) and x._kind.is_array]
        has_scalar = any(not x.weak if isinstance(x, TracedArray) else isinstance(x, np.generic) for x in everything)
        dialect = arrays[0]._kind.dialect if arrays else self.dialect
        data = [x for x in everything[name == "where" :] if isinstance(x, TracedArray) and x._kind.is_array]
        are_floats = bool(data) and all(x._latest[1].dtype.is_float for x in data)
        self.has_only_floats &= are_floats and name not in promotion.CREATING
        if name in ELEMENTWISE and not kwargs:
            dialect = NUMPY if not arrays and (has_scalar or function) else dialect
            return self._elementwise(name, args, arrays, dialect, function, only_numbers=not has_scalar)
        if name == "astype" and arrays and arrays[0]._mask is not None:
            whole = self.call(name, (each_part(args[0], unselected), *args[1:]), kwargs)
            return each_part(whole, lambda part: selected(part, arrays[0]._mask))
        numbers = args[1:] or [kwargs.get("fill_value")] if name == "full" else everything
        deciding = [x for x in args if isinstance(x, Tensor)] if name in promotion.PRODUCTS else flattened(args[:1])
        samples = [sample(x, dialect) for x in (numbers if name in promotion.CREATING else deciding)]
        result = promotion.other(name, unwrapped(args), unwrapped(kwargs), samples, dialect)
        if name in VIEWS and arrays and arrays[0] is args[0] and (name != "flip" or dialect.flip_is_view):
            viewed = args[0]._reshaped(result.term) if name == "reshape" else args[0]._windowed(result.term)
            viewed._is_read_only |= name == "broadcast_to" and dialect.broadcast_is_read_only
            return viewed
        if name == "einsum" and len(args) == 2 and arrays and _is_view(real_part(result), arrays[0]):
            return each_part(args[1], lambda part: part._windowed(functions.einsum(args[0], unwrapped(part)).term))
        keeps_kind = name in VIEWS or name == "astype"
        is_array = name == "broadcast_to" or (bool(arrays) if keeps_kind else name in (*promotion.CREATING, *_LIKE))
        new = self.new(result, self.kind(result, dialect, is_array), arrays, name in _LIKE or name == "flip")
        return each_part(new, lambda part: part._copied(None)) if name == "einsum" and new.ndim > 1 else new

    def in_place(self, x: TracedArray | TracedComplex, name: str, function: Callable[..., Any], other: Any) -> Any:
        """`x`, changed by the operator `function`. Or NotImplemented, and then Python rebinds the name."""
        other, dialect = self.adopt(x._operand(other)), x._kind.dialect
        if not x._kind.is_array or not isinstance(other, Traced | int | float | complex | np.generic | Expr):
            return NotImplemented
        real_part(x)._require_writable()
        try:
            with np.errstate(all="ignore"):
                samples = [sample(each, dialect) for each in (x, other)]
                samples = [each.reshape(1, 1) for each in samples] if name == "matmul" else samples
                if function(*samples) is not samples[0]:
                    return NotImplemented
        except NotImplementedError:  # PyTorch has no kernel for this dtype
            pass
        except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise refusal(type(error))(f"{name} in place of {x} and {other!r}, at {user_line()}: {error}") from None
        x._replace(self.call(name, (x, other), {}, OPERATORS[name]))
        return x

    def _elementwise(
        self,
        name: str,
        args: Sequence[Any],
        arrays: Sequence[TracedArray],
        dialect: Dialect,
        function: Callable[..., Any] | None,
        only_numbers: bool,
    ) -> Any:
        if isinstance(function, np.ufunc) and dialect.xp is not np:
            function = OPERATORS.get(name)  # `np.float32(2) * x` comes as a ufunc
        masks = [array._mask for array in arrays if array._mask is not None]
        for array in arrays if masks else ():
            if array._mask != masks[0]:
                indexing.require_uniform(array, masks[0])
        operands, samples, answer = [unmasked(x) for x in args], [sample(x, dialect) for x in args], None
        if name == "positive" and function and promotion.ask(function, *samples) is samples[0]:
            return args[0]
        if any(map(is_complex, operands)):
            result = complex_numbers.call(name, operands, {}, promotion.common_complex(samples[name == "where" :]))
        elif name in promotion.PROMOTING and (function or not only_numbers):
            result, answer = promotion.elementwise(name, operands, samples, dialect, function)
        else:
            result = getattr(functions, name)(*operands)
        if only_numbers and not isinstance(function, np.ufunc):
            kind = Kind.of_number(real_part(result).dtype)
        else:
            kind = self.kind(result, dialect, is_array=name == "where")
            if function is not None and getattr(answer, "weak_type", False):
                kind = replace(kind, weak_type=True)
        new = self.new(result, kind, arrays, is_elementwise=True)
        return each_part(new, lambda part: selected(part, masks[0])) if masks else new

    def _getitem(self, x: TracedArray, key: Any) -> Any:
        if (place := self.locate(x, key)).mask is not None:
            return selected(TracedArray(self, place.view, x._kind, None), place.mask)
        term, keys, dialect = place.term(), key if isinstance(key, tuple) else (key,), x._kind.dialect
        picks = [entry for entry in keys if _is_index_array(entry)]
        if dialect.has_scalars and not term.shape and not any(entry is ... for entry in keys):
            return TracedArray(self, term, Kind(term.dtype.numpy.type), ())
        if x._kind.is_array and not any(getattr(entry, "ndim", 1) or dialect.xp is np for entry in picks):
            return x._windowed(term)
        kind = replace(self.kind(Tensor(term), dialect, is_array=True), weak_type=x._kind.weak_type)
        result = self.new(Tensor(term), kind, [x, *(entry for entry in picks if isinstance(entry, TracedArray))], False)
        is_plain = len(picks) == 1 and picks[0] is keys[0] and isinstance(picks[0], TracedArray)
        if picks and not is_plain and sum(n != 1 for n in term.shape) > 1:
            result._strides = None  # NumPy lays the indexed axes out first
        return result

    def locate(self, x: TracedArray, key: Any) -> Place:
        self._count_step()
        if x._kind.dialect.is_torch and isinstance(key, list) and not all(isinstance(entry, int) for entry in key):
            raise Error(f"PyTorch may take this list for a tuple of indices, at {user_line()}: write a tuple")
        keys = [self._index(entry) for entry in _with_masks(key if isinstance(key, tuple) else (key,))]
        if x._kind.dialect.is_torch and any(getattr(entry, "dtype", None) == np.uint8 for entry in keys):
            raise Error(f"PyTorch takes an index of uint8 for a mask, at {user_line()}: cast it to bool or int64")
        return indexing.locate(unwrapped(x), keys, x._kind.dialect, lambda values: unwrapped(self.adopt(values)))

    def _index(self, entry: Any) -> Any:
        if isinstance(entry, list | tuple | range):
            if any(isinstance(item, Tensor) for item in flattened(entry)):
                return unwrapped(self.table.asarray(entry))
            return values if (values := np.asarray(entry)).size else values.astype(np.int64)
        return to_numpy(entry) if is_array(entry) else unwrapped(self.adopt(entry))

    def _lifted(self, value: Any) -> Any:
        """A NumPy scalar, where a tensor is needed."""
        if not isinstance(value, np.generic):
            return value
        filled = promotion.other("full", ((), value), {"dtype": value.dtype}, (), NUMPY)
        return self.new(filled, Kind.of(value.real), (), is_elementwise=False)

    @staticmethod
    def kind(result: Tensor, dialect: Dialect, is_array: bool) -> Kind:
        """That of `result`, or of its parts."""
        is_scalar = dialect.has_scalars and not result.shape and not is_array
        return Kind(real_part(result).dtype.numpy.type) if is_scalar else Kind(dialect.array_type, dialect)

    def new(self, result: Tensor, kind: Kind, operands: Sequence[TracedArray], is_elementwise: bool) -> Any:
        """An array with memory of its own, laid out as the library lays out a result of these `operands`."""
        if isinstance(result, Complex):
            return TracedComplex(*(self.new(part, kind, operands, is_elementwise) for part in result.parts))
        if result.fusion not in (self.fusion, None):
            raise Error(f"the tensor {result} belongs to another fusion, at {user_line()}")
        self.fusion.assume(result.conditions)
        known = [(x._latest[1].shape, x._strides) for x in operands]
        return TracedArray(self, result.term, kind, layouts.result_strides(result.shape, known, is_elementwise))


def _with_masks(keys: Sequence[Any]) -> Iterator[Any]:
    """`keys`, with the mask itself in place of the indices that `np.nonzero` gives for it."""
    position = 0
    while position < len(keys):
        key, width = keys[position], 1
        if isinstance(key, TracedArray) and (mask := key._mask) is not None and not mask.later:
            wanted = [(grid.term, mask) for grid in indexing.coordinate_grids(mask.term.shape)]
            given = keys[position : position + len(wanted)]
            if [(each._read(), each._mask) for each in given if isinstance(each, TracedArray)] == wanted:
                key, width = Tensor(mask.term, key.fusion), len(wanted)
        yield key
        position += width


def _is_index_array(entry: Any) -> bool:
    if isinstance(entry, Tensor):
        return not isinstance(entry, Traced) or entry._kind.is_array
    return is_array(entry) or isinstance(entry, list | tuple | range)


def _is_view(result: Tensor, x: TracedArray) -> bool:
    term = real_part(result).term
    return term is x.term or (isinstance(term.head, View) and term.operands[0] is x.term and bool(term.shape))
