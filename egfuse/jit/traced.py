"""What every value of a traced function shares: it answers to the protocols of NumPy, PyTorch and the array API.

The answers come from `jit/table/`, which is built on these values, and so is reached through their recorder.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from egfuse.graph.functions.calls import flattened
from egfuse.graph.tensor import Tensor
from egfuse.ir.index import Index
from egfuse.jit.dialects import Kind, refusal
from egfuse.support.errors import Error, user_line
from egfuse.support.frames import is_subscript, is_type_test, is_users


class NoValue(Error):
    """Python or a library needs the elements of a traced array."""


class _Size(int):
    """For PyTorch, `x.size` is a method. For egfuse it is the number of elements."""

    shape_of_array: tuple[Index, ...]

    def __call__(self, dim: int | None = None) -> Any:
        return self.shape_of_array if dim is None else self.shape_of_array[dim]


class Traced(Tensor):
    """Stands for an array, a NumPy scalar or a Python number, and passes `isinstance` for the class of that value."""

    __slots__ = ()
    _recorder: Any
    _kind: Kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this when the true class does not match. egfuse itself must not be misled."""
        is_told = is_type_test if self._kind.is_array else is_users
        return self._kind.type if is_told(sys._getframe(1)) else type(self)

    @property
    def size(self) -> Index:
        if not (self._kind.dialect.is_torch and isinstance(count := super().size, int)):
            return super().size
        size = _Size(count)
        size.shape_of_array = self.shape
        return size

    @property
    def T(self) -> Any:
        return self._operator("permute_dims", None, (self, tuple(reversed(range(self.ndim)))))

    def __hash__(self) -> int:
        return object.__hash__(self) if self._kind.is_array else self._has_no_value()

    def __copy__(self) -> Traced:
        return self if self._kind.dialect.copy_is_view else self.__deepcopy__({})

    def __deepcopy__(self, memo: object) -> Traced:
        raise NotImplementedError

    def __egfuse_function__(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._recorder.call(name, args, kwargs)

    def _operator(self, name: str, function: Callable[..., Any] | None, operands: Sequence[Any]) -> Any:
        if name != "getitem" and function is not None:
            operands = [self._operand(operand) for operand in operands]
        return self._recorder.call(name, operands, {}, function)

    def _operand(self, value: Any) -> Any:
        """NumPy's operators take a list for an array."""
        is_listed = isinstance(value, list | tuple | range) and self._kind.dialect.has_scalars and not self.weak
        return self._recorder.table.asarray(value) if is_listed else value

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    if not TYPE_CHECKING:  # or every misspelt attribute would pass

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or name in Tensor.__slots__:
                raise AttributeError(name)
            return self._recorder.table.attribute(self, name)

        @property
        def __len__(self) -> Callable[[], int]:
            frame = sys._getframe(1)
            if self._kind.dialect.is_torch and is_subscript(frame):  # or it takes `plain[x]` for `plain[tuple(x)]`
                raise refusal(TypeError)(f"the tensor {self} is no list of indices, at {user_line()}")
            return self._sequence_method(super().__len__, frame)

        @property
        def __iter__(self) -> Callable[[], Any]:
            return self._sequence_method(super().__iter__, sys._getframe(1))

    def _sequence_method(self, method: Callable[[], Any], caller: FrameType) -> Callable[[], Any]:
        """Code tells a number from an array by `hasattr(x, "__len__")`, or by the TypeError of `len` and `iter`."""
        if not self._kind.is_array and is_type_test(caller):
            raise AttributeError(method.__name__)

        def refuse() -> NoReturn:
            raise refusal(TypeError)(f"len and iterating need a first axis, in {self} at {user_line()}")

        return method if self.ndim else refuse

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return self._recorder.table.array_ufunc(ufunc, method, inputs, keywords)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if self._kind.dialect.xp is not np and is_users(sys._getframe(1)):  # NumPy would convert it, or call a method
            return super().__array_function__(function, types, args, kwargs)
        return self._recorder.table.array_function(function, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any = (), args: Any = (), kwargs: Any = None
    ) -> Any:
        given = flattened(list(flattened((*args, *(kwargs or {}).values()))))
        traced = next((x for x in given if isinstance(x, Traced) and x._recorder.dialect.is_torch), None)
        if traced is None:
            return super().__torch_function__(function)
        return traced._recorder.table.torch_function(function, args, kwargs or {})

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return self._recorder.table.namespace(self._kind.dialect, api_version)

    def _number(self) -> Any:
        """The value of an array of one element that depends on no argument."""
        return self._has_no_value()

    def __bool__(self) -> bool:  # type: ignore[override]
        return bool(self._number())

    def __int__(self) -> int:  # type: ignore[override]
        return int(self._number())

    def __float__(self) -> float:  # type: ignore[override]
        return float(self._number())

    def __round__(self, ndigits: int | None = None) -> Any:
        """Only a NumPy scalar rounds as an array does, and without `ndigits` it too gives a Python int."""
        is_scalar = not (self._kind.is_array or self.weak)
        return np.round(self, ndigits)[()] if is_scalar and ndigits is not None else round(self._number(), ndigits)

    def __complex__(self) -> complex:
        return complex(self._number())

    def __index__(self) -> int:  # type: ignore[override]
        """NumPy and PyTorch try this on any index or operand, and rightly go on if it fails."""
        missed = self._recorder.missed_value
        try:
            return range(self._number()).stop
        except NoValue:
            self._refuse_value(
                "A slice's bound, a size or a count cannot depend on data: use the whole axis with a mask, as in "
                "np.where(egfuse.arange(n) < length, x, 0), or pass a Python int. To index a plain array, write np.take"
            )
        finally:
            self._recorder.missed_value = missed

    def __format__(self, spec: str) -> str:
        return format(self._number(), spec) if spec else repr(self)

    def _has_no_value(self) -> NoReturn:
        self._refuse_value(
            "In place of `if`, `and`, `or`, `max`, `float` and `math.sqrt`, write np.where, &, |, np.maximum, .astype "
            "and np.sqrt. To assign it to an element of an array, make that with np.zeros_like(x, shape=...) or "
            "np.zeros(..., like=x)"
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse_value(
            "NumPy needs it to make a plain array. To assign it into an array, make that with "
            "np.zeros_like(x, shape=...) or np.zeros(..., like=x). To index with it, write np.take. In place of a list "
            "of arrays, write np.stack. To convert it, write np.asarray(..., like=x) or .astype"
        )

    def _refuse_value(self, advice: str) -> NoReturn:
        error = NoValue(f"the array {self} has no value while the function is traced, at {user_line()}. {advice}")
        self._recorder.missed_value = self._recorder.missed_value or error
        raise error
