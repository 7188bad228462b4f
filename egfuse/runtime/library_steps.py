"""What a prepared call needs for the steps that work on arrays, and not on addresses: calls and library products."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from egfuse.extract.steps import Matrix, Product
from egfuse.ir.extents import values_of
from egfuse.runtime.arguments import Operand
from egfuse.runtime.arrays.library import Array, Description, Ints, NativeLibrary, device_name, row_major
from egfuse.support.errors import Error


class Conformer:
    """Gives a call's result as kernels were planned to find it: the array itself, or else a copy."""

    def __init__(self, name: str, wanted: Description, alignment: int, library: NativeLibrary) -> None:
        self._name, self._wanted, self._alignment, self._library = name, wanted, alignment, library
        self._signature, self._address = library.signature, library.address
        self._passed: tuple[type | None, Hashable] = None, None  # of the last array that needed no copy

    def __call__(self, array: Array) -> Array:
        kind, signature = self._passed
        if type(array) is kind and self._signature(array) == signature and not self._address(array) % self._alignment:
            return array
        operand, wanted = Operand(self._name, array), self._wanted
        found = operand.describe()
        if operand.library is not self._library or replace(found, strides=wanted.strides) != wanted:
            raise Error(
                f"{self._name} must be a {self._library.name} array of {_text(wanted)}, "
                f"and is a {type(array).__name__} of {_text(found)}"
            )
        if found.is_laid_out_as(wanted) and not operand.address % self._alignment:
            if operand.value is array:
                self._passed = type(array), operand.signature
            return operand.value
        # Along an axis that was declared as broadcast, the copy holds one element.
        once = tuple(slice(None if stride else 1) for stride in wanted.strides)
        copy = self._library.allocator(wanted, operand.value)()
        copy[(*once, ...)] = operand.value[(*once, ...)]
        return copy


def _text(found: Description) -> str:
    return f"{found.dtype}{list(found.shape)} on {device_name(found.gpu)}"


def multiplier(
    product: Product, sizes: Mapping[str, int], library: NativeLibrary, gpu: int | None, like: Array
) -> Callable[..., Any]:
    """A function of the views of the product's operands, and of its result's view as `out=`."""

    def dense(matrix: Matrix) -> Description:
        shape = values_of(matrix.shape, sizes)
        return Description(matrix.view.buffer.dtype, shape, row_major(shape), gpu)

    result = dense(product.result)
    multiply = library.multiplier(dense(product.left), result.dtype, product.bias is not None)
    if not product.result.is_direct:
        multiply = partial(_through_temporary, multiply, library.allocator(result, like))
    shapes = [None if matrix.is_direct else dense(matrix).shape for matrix in product.operands]
    return partial(_reshaping, multiply, shapes) if any(shapes) else multiply


def _through_temporary(
    multiply: Callable[..., Any], allocate: Callable[[], Array], *operands: Array, out: Array
) -> None:
    """For an `out` with more axes than the product has."""
    multiply(*operands, out=(temporary := allocate()))
    out[...] = temporary.reshape(out.shape)


def _reshaping(multiply: Callable[..., Any], shapes: Sequence[Ints | None], *operands: Array, out: Array) -> None:
    """For operands with more axes than their matrices have, which `reshape` copies."""
    multiply(*[x if shape is None else x.reshape(shape) for x, shape in zip(operands, shapes, strict=True)], out=out)
