"""The value that users compute with while they build a fusion."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from numbers import Number
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from egfuse.graph.dtypes import DType, bool_
from egfuse.graph.errors import Error, user_line
from egfuse.graph.extents import Constraint
from egfuse.graph.index import Expr, Index, product
from egfuse.graph.signature import Check
from egfuse.graph.spellings import NoAttributeError, advice, own_name
from egfuse.graph.terms import Shape, Term
from egfuse.graph.type_tests import is_type_test, is_users

if TYPE_CHECKING:
    from egfuse.graph.fusion import Fusion


def _call(name: str, *arguments: Any) -> Tensor:
    from egfuse.graph import functions  # they are built on Tensor

    result: Tensor = getattr(functions, name)(*arguments)
    return result


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda self: _call(name, self)


def _binary(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if not _is_numeric(other):
            return NotImplemented
        if name == "add" and _is_truth_value(self) and _is_truth_value(other):
            raise Error(
                f"+ of two bool scalars is 'or' in NumPy and a count in Python, at {user_line()}: use | or astype"
            )
        return _call(name, other, self) if reflected else _call(name, self, other)

    return method


def _is_numeric(value: object) -> bool:
    """Some of these go on to be refused: left to Python, `tensor == [1, 2]` would quietly be False."""
    kinds = (Tensor, Number, Expr, np.generic, list, tuple, range)
    return isinstance(value, kinds) or hasattr(type(value), "__dlpack__")


def _is_truth_value(operand: Any) -> bool:
    return operand.weak and operand.dtype is bool_ if isinstance(operand, Tensor) else isinstance(operand, bool)


def _both(name: str) -> tuple[Callable[[Tensor, Any], Tensor], Callable[[Tensor, Any], Tensor]]:
    return _binary(name), _binary(name, reflected=True)


class Tensor:
    """A shape and a dtype, and how to compute the elements from the inputs of a fusion.

    One made from no input has no `fusion` yet, and carries its `conditions` until it meets one. A `weak` tensor
    promotes as a Python number does.
    """

    __slots__ = ("conditions", "fusion", "term", "weak")

    def __init__(
        self,
        term: Term,
        fusion: Fusion | None = None,
        weak: bool = False,
        conditions: tuple[Constraint | Check, ...] = (),
    ) -> None:
        self.term, self.fusion, self.weak, self.conditions = term, fusion, weak, conditions

    @property
    def shape(self) -> Shape:
        return self.term.shape

    @property
    def dtype(self) -> DType:
        return self.term.dtype

    @property
    def ndim(self) -> int:
        return len(self.term.shape)

    @property
    def size(self) -> Index:
        return product(self.term.shape)

    @property
    def T(self) -> Tensor:
        if self.ndim != 2:
            raise Error(f".T needs two axes, and got {self}, at {user_line()}: use .mT or permute_dims")
        return self.mT

    @property
    def mT(self) -> Tensor:
        return _call("matrix_transpose", self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this when the true class does not match. egfuse itself must not be misled."""
        kind = None if self.weak or self.fusion is None else self.fusion._array_class
        return kind if kind is not None and is_type_test(sys._getframe(1)) else type(self)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __getitem__(self, key: Any) -> Tensor:
        return _call("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise Error(
            f"the tensor {self} cannot be assigned to, at {user_line()}: build a new one with scatter, where or concat"
        )

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise Error(
                f"len and iterating need a first axis of constant extent, in {self} at {user_line()}: use .shape"
            )
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    if not TYPE_CHECKING:  # or every misspelt attribute would pass

        def __getattr__(self, name: str) -> NoReturn:
            """Methods are refused, since NumPy's and PyTorch's of one name differ: see `var` and `max`."""
            if name.startswith("_") or name in Tensor.__slots__:
                raise AttributeError(name)
            raise NoAttributeError(f"the tensor {self} has no .{name}, {advice(name)}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Tensor:
        """`np.exp(x)` is `exp(x)`. An operator with a NumPy scalar on its left also comes here."""
        operands = [value[()] if isinstance(value, np.ndarray) and not value.ndim else value for value in inputs]
        if (name := own_name(ufunc.__name__)) is None or method != "__call__" or keywords:
            called = ufunc.__name__ + f".{method}" * (method != "__call__") + " with keywords" * bool(keywords)
            wanted = ufunc.__name__ if method == "__call__" else called
            raise Error(f"NumPy's {called} cannot take the tensor {self}, {advice(wanted)}")
        return _call(name, *operands)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shape, np.ndim, np.size) and len(args) == 1 and not kwargs:
            return getattr(self, function.__name__)
        raise Error(f"NumPy's {function.__name__} cannot take the tensor {self}, {advice(function.__name__)}")

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        raise Error(
            f"PyTorch's {function.__name__} cannot take a tensor of egfuse, {advice(function.__name__)}, with every "
            'array an argument; or use torch.compile(backend="egfuse")'
        )

    def _has_no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(
            f"the tensor {self} has no value while its fusion is being built, at {user_line()}: "
            "Python's `if`, `and`, `or` and conversions cannot use it; use where, logical_and, logical_or or astype"
        )

    __bool__ = __int__ = __float__ = __index__ = __round__ = __array__ = _has_no_value

    def __hash__(self) -> int:
        """A scalar stands for a number: hashed by identity, it would quietly be in no set of numbers."""
        if self.weak:
            self._has_no_value()
        return object.__hash__(self)

    def __matmul__(self, other: Any) -> NoReturn:
        raise Error(f"{self} @ {other!r}, at {user_line()}: egfuse has no matrix product; multiply outside the fusion")

    __rmatmul__ = __matmul__
    __add__, __radd__ = _both("add")
    __sub__, __rsub__ = _both("subtract")
    __mul__, __rmul__ = _both("multiply")
    __truediv__, __rtruediv__ = _both("divide")
    __floordiv__, __rfloordiv__ = _both("floor_divide")
    __mod__, __rmod__ = _both("remainder")
    __pow__, __rpow__ = _both("pow")
    __and__, __rand__ = _both("bitwise_and")
    __or__, __ror__ = _both("bitwise_or")
    __xor__, __rxor__ = _both("bitwise_xor")
    __lshift__, __rlshift__ = _both("bitwise_left_shift")
    __rshift__, __rrshift__ = _both("bitwise_right_shift")
    __lt__, __gt__ = _binary("less"), _binary("greater")
    __le__, __ge__ = _binary("less_equal"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")


def _in_place(name: str) -> Callable[[StandIn, Any], Any]:
    def method(self: StandIn, other: Any) -> Any:
        if hasattr(self._kind, f"__i{name}__"):
            told = "an operator such as += leaves the caller's array as it was: use eg.assign, or write x = x + y"
            warnings.warn(told, stacklevel=2)
        return NotImplemented  # Python goes on to the plain operator

    return method


class StandIn(Tensor):
    """An input that a traced function gets in place of a number or an array. It seems to be of that one's class."""

    __slots__ = ("_kind",)

    def __init__(self, input_: Tensor, kind: type) -> None:
        super().__init__(input_.term, input_.fusion, input_.weak)
        self._kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        is_told = is_users if self.weak else is_type_test
        return self._kind if is_told(sys._getframe(1)) else StandIn

    __iadd__, __isub__, __imul__, __ipow__, __imod__ = map(_in_place, ["add", "sub", "mul", "pow", "mod"])
    __itruediv__, __ifloordiv__, __ilshift__, __irshift__ = map(_in_place, ["truediv", "floordiv", "lshift", "rshift"])
    __iand__, __ior__, __ixor__ = map(_in_place, ["and", "or", "xor"])
