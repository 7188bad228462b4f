"""Nodes of an ATen graph as a fusion."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

import egfuse as eg
from egfuse.graph.calls import OPAQUE, Array, Opaque, Operand, call, opaque_input, opaque_output
from egfuse.graph.complex_numbers import Complex
from egfuse.graph.fusion import Fusion
from egfuse.graph.tensor import Tensor
from egfuse.ir.dtypes import any_dtype
from egfuse.ir.extents import names_in
from egfuse.ir.graph import Check
from egfuse.ir.index import Index, Symbol, atom_of
from egfuse.ir.terms import Term, coordinates, postorder
from egfuse.runtime.arguments import ALIGNMENT
from egfuse.support.errors import Error
from egfuse.torch.calls import function_for, on_device
from egfuse.torch.nodes import (
    base_of,
    device_of,
    example,
    examples,
    is_complex,
    is_dense,
    is_item,
    is_rounded,
    is_update,
    is_view,
    may_alias,
    op_name,
)
from egfuse.torch.ops import Result, dtype_of, row_for
from egfuse.torch.ops.complex_numbers import complex_row_for
from egfuse.torch.ops.scatter import origin
from egfuse.torch.ops.table import Row, convert, viewed
from egfuse.torch.sizes import Sizes, is_size
from egfuse.torch.splitter import Piece

_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_TOLD_BY_TEXT = Node | bool | int | float | str | None | torch.SymInt | torch.dtype | torch.device


@dataclass(frozen=True)
class Translation:
    """The fusion takes the piece's inputs, those that it passes on, and an unread bool vector for each size carrier.

    Such a vector's length is the value of a symbol that is no whole axis of an input. If no input is a tensor, one
    passes the device.
    """

    fusion: Fusion
    size_carriers: tuple[str | int, ...]  # the name of a symbol, or 1


def is_number(node: Node, device: torch.device) -> bool:
    """Whether a kernel on `device` takes this input by value."""
    return not examples(node) or device_of(node) != device


def structure(piece: Piece, sizes: Sizes) -> Hashable:
    """A key that is equal for two pieces only if their translations are."""
    given = {*piece.inputs, *piece.passed}.difference(piece.nodes)
    nodes = postorder(piece.nodes, lambda node: () if node in given or is_size(node, sizes) else node.all_input_nodes)
    numbers = {node: f"%{number}" for number, node in enumerate(n for n in nodes if not is_size(n, sizes))}

    def layout(node: Node) -> object:
        tensors = [
            (t.dtype, t.device, sizes.convert_all(t.shape), sizes.convert_all(t.stride())) if is_dense(t) else t.layout
            for t in examples(node)
        ]
        return tensors or type(example(node))

    def operand(node: Node) -> Any:
        return numbers.get(node) or sizes.convert(example(node))

    def step(node: Node) -> object:
        how = op_name(node), map_arg((node.args, node.kwargs), operand), node in piece.calls, is_rounded(node)
        return how, layout(node)

    steps = [layout(node) if node in given else step(node) for node in numbers]
    ends = [[numbers[node] for node in end] for end in (piece.inputs, piece.passed, piece.outputs)]
    constants = [each for node in piece.calls for each in tree_leaves((node.target, node.args, node.kwargs))]
    objects = tuple(id(each) for each in constants if not isinstance(each, _TOLD_BY_TEXT))  # the program keeps them
    # The default dtype is that in which an integer is compared with a float.
    return repr((piece.device, torch.get_default_dtype(), steps, ends, _donated(piece))), objects


def _donated(piece: Piece) -> list[int]:
    """The positions of the saved values that only the backward pass can see, and that only this piece uses."""
    marked = [(position, node) for position, node in enumerate(piece.inputs) if node.meta.get("donated")]
    own = set(piece.nodes) if marked else set()
    return [position for position, node in marked if all(user in own or is_view(user) for user in node.users)]


def row_of(node: Node) -> Row | None:
    return (complex_row_for if any(map(is_complex, (node, *node.all_input_nodes))) else row_for)(node.target)


def translate(piece: Piece, sizes: Sizes) -> Translation:
    builder = _PieceBuilder(piece, sizes)
    for node in piece.nodes:
        if node in piece.calls:
            builder.call(node)
        else:
            builder.apply(node)
    for node in piece.outputs:
        builder.output(node)
    real = [node for node in piece.inputs if not is_complex(node)]  # the program cannot look into the others
    whole_axes = {atom_of(extent) for node in real for extent in builder.values[node].shape}
    size_carriers: list[str | int] = [name for name in names_in(*builder.indices) if Symbol(name) not in whole_axes]
    if not size_carriers and all(is_number(node, piece.device) for node in real):
        size_carriers = [1]
    for extent in size_carriers:
        builder.fusion.input((Symbol(extent).expr if isinstance(extent, str) else extent,), eg.bool, strides=(0,))
    return Translation(builder.fusion, tuple(size_carriers))


class Builder:
    """A fusion that is built node by node."""

    def __init__(self, sizes: Sizes) -> None:
        self.fusion, self.sizes = Fusion(), sizes
        self.values: dict[Node, Any] = {}
        self.updated: set[Term] = set()  # the inputs that will be written into
        self.indices: list[Index] = []  # every size and stride used

    def _convert(self, values: Sequence[int | torch.SymInt]) -> tuple[Index, ...]:
        if (indices := self.sizes.convert_all(values)) is None:
            raise Error("a size depends on the values of a tensor")
        self.indices += indices
        return indices

    def declare(self, node: Node, by_value: bool = False) -> None:
        value = example(node)
        if not isinstance(value, torch.Tensor):
            if type(value) not in _NUMBERS:
                raise Error(f"an operand is a {type(value).__name__}")
            self.values[node] = self.fusion.scalar(dtype_of(_NUMBERS[type(value)]))
        elif by_value:  # a 0-d tensor on the host, which promotes as a tensor does
            self.values[node] = Tensor(self.fusion.scalar(dtype_of(value.dtype)).term, self.fusion)
        else:
            strides = value.stride() if all(isinstance(stride, int) for stride in value.stride()) else None
            self.values[node] = self.fusion.input(self._convert(value.shape), dtype_of(value.dtype), strides=strides)

    def _value(self, node: Node) -> Any:
        return self._convert([example(node)])[0] if is_size(node, self.sizes) else self.values[node]

    def apply(self, node: Node) -> None:
        args: Any
        kwargs: Any
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        if is_item(node):
            self.values[node] = args[0][args[1]]
            return
        if is_update(node):
            target, new = args[:2]
            if "unless" in kwargs:
                self.fusion.assume([Check(kwargs["unless"].term, "an index was out of range before this write")])
            self.values[node] = eg.broadcast_to(convert(new, target.dtype), target.shape)
            self.fusion.output(_conformed(self.values[node], Result(target.shape, target.dtype)), into=target)
            return
        if (translate_op := row_of(node)) is None:
            raise Error("egfuse lacks this op")
        in_place = bool(args) and type(args[0]) is Tensor and origin(args[0].term) in self.updated
        wanted = [
            Result(self._convert(tensor.shape), _any_dtype_of(tensor.dtype), in_place) for tensor in examples(node)
        ]
        checks = len(self.fusion.checks)
        with _disable_current_modes():
            first = replace(wanted[0], others=tuple(x.shape for x in wanted[1:]))
            result = translate_op(first, *args, **kwargs)
        for failed, check in list(self.fusion.checks.items())[checks:]:
            self.fusion.checks[failed] = replace(check, message=f"{op_name(node)}: {check.message.rpartition(': ')[2]}")
        if isinstance(result, Tensor):
            self.values[node] = _conformed(_rounded(result) if is_rounded(node) else result, wanted[0])
        else:
            self.values[node] = [_conformed(*pair) for pair in zip(result, wanted, strict=True)]

    def output(self, node: Node) -> None:
        self.fusion.output(self.values[node], strides=self._convert(example(node).stride()))


class _PieceBuilder(Builder):
    """Besides the `values` that kernels read, it keeps what calls are given for each node."""

    def __init__(self, piece: Piece, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.piece = piece
        given: dict[Node, Opaque] = {}
        for node in piece.inputs:
            if is_complex(node) and not is_number(node, piece.device):
                given[node] = opaque_input(self.fusion)
            else:
                self.declare(node, is_number(node, piece.device))
        self.fusion.donated = _donated(piece)
        self.objects: dict[Node, Opaque | Operand] = {node: opaque_input(self.fusion) for node in piece.passed}
        for node, tensor in given.items():
            self._read(node, tensor)
        fused = [node for node in piece.nodes if node not in piece.calls]
        self.updated = {self.values[node.all_input_nodes[0]].term for node in filter(is_update, fused)}
        self.read = {operand for node in fused for operand in node.all_input_nodes}
        self.aliased = {base for node, bases in piece.calls.items() if may_alias(node) for base in bases}

    def _value(self, node: Node) -> Any:
        if node not in self.values and not is_size(node, self.sizes):  # an element of a vector that a call gave
            self._read(node, self._call(node, [base_of(node, self.piece.calls)], OPAQUE))
        return super()._value(node)

    def call(self, node: Node) -> None:
        """A result that kernels read may be copied, to mend its layout. One that shares memory must also stay as is."""
        is_read = node in self.read and not is_size(node, self.sizes)
        is_special = is_read and (is_complex(node) or is_number(node, self.piece.device))
        if is_read and not (is_special or may_alias(node) or node in self.aliased):
            self.values[node] = self._call(node, self.piece.calls[node], self._array(node))
            self.objects[node] = Operand(self.values[node])
        else:
            self.objects[node] = self._call(node, self.piece.calls[node], OPAQUE)
            if is_read:
                self._read(node, self.objects[node])

    def _call(self, node: Node, bases: Sequence[Node], result: Any) -> Any:
        function = function_for(node, bases, self.sizes)
        self.indices += (symbols := [Symbol(name).expr for name in function.symbols])
        operands = [*map(self._object, bases), *symbols]
        return call(self.fusion, function.run, operands, result, name=op_name(node), aliases=may_alias(node))

    def _read(self, node: Node, result: Opaque | Operand) -> None:
        if is_complex(node):
            shape, strides = self._pair_layout(node)
            wanted = Array(shape, dtype_of(example(node).dtype.to_real()), strides, example(node).itemsize)
            self.values[node] = Complex.of_pairs(
                call(self.fusion, _as_pairs, [result], wanted, name="read", aliases=True)
            )
            return
        if not is_number(node, self.piece.device):
            self.values[node] = call(self.fusion, _same, [result], self._array(node), name="read", aliases=True)
            return
        is_tensor = isinstance(value := example(node), torch.Tensor)
        dtype = value.dtype if is_tensor else _NUMBERS[type(value)]
        function = partial(on_device, dtype, self.piece.device)
        number: Any = call(self.fusion, function, [result], Array((), dtype_of(dtype), ()), name="number")
        self.values[node] = Tensor(number.term, self.fusion, weak=not is_tensor)

    def _array(self, node: Node) -> Array:
        tensor = example(node)
        is_aligned = isinstance(offset := tensor.storage_offset(), int) and offset * tensor.itemsize % ALIGNMENT == 0
        shape, strides = self._convert(tensor.shape), self._convert(tensor.stride())
        return Array(shape, dtype_of(tensor.dtype), strides, ALIGNMENT if is_aligned else tensor.itemsize)

    def _pair_layout(self, node: Node) -> tuple[Sequence[Index], Sequence[Index]]:
        """The shape and the strides of a complex tensor's reals."""
        tensor = example(node)
        return (*self._convert(tensor.shape), 2), (*(2 * stride for stride in self._convert(tensor.stride())), 1)

    def _object(self, node: Node) -> Opaque | Operand:
        if is_complex(node) and node not in self.objects:
            pairs = Operand(self.values[node].pairs(), self._pair_layout(node)[1], own=True)
            self.objects[node] = call(self.fusion, torch.view_as_complex, [pairs], OPAQUE, name="stored", aliases=True)
        if node in self.objects:
            return self.objects[node]
        if node.op == "placeholder":  # which the program updates, so it must see who reads it
            return Operand(self.values[node])
        strides = self._convert(example(node).stride())
        if node not in self.aliased:
            return Operand(self.values[node], strides)
        own = Operand(self.values[node], strides, own=True)  # its term may be that of a copy of it, too
        self.objects[node] = call(self.fusion, _same, [own], OPAQUE, name="stored", aliases=True)
        return self.objects[node]

    def output(self, node: Node) -> None:
        match self._object(node) if is_complex(node) else self.objects.get(node):
            case None:
                super().output(node)
            case Operand(tensor=tensor):
                self.fusion.output(tensor)
            case opaque:
                opaque_output(self.fusion, opaque)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj())


def _any_dtype_of(dtype: torch.dtype) -> Any:
    return any_dtype(dtype) if dtype.is_complex else dtype_of(dtype)


def _rounded(tensor: Tensor) -> Tensor:
    return Complex(*map(_rounded, tensor.parts)) if isinstance(tensor, Complex) else eg.rounding_barrier(tensor)


def _conformed(tensor: Tensor, wanted: Result) -> Tensor:
    """`tensor`, with its symbolic extents spelled as PyTorch spells them."""
    if isinstance(tensor, Complex) and tensor.dtype is wanted.dtype:
        return Complex(*(_conformed(part, replace(wanted, dtype=tensor.real.dtype)) for part in tensor.parts))
    differs = any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(tensor.shape, wanted.shape, strict=False)
    )
    if tensor.dtype is not wanted.dtype or tensor.ndim != len(wanted.shape) or differs:
        raise Error(f"egfuse would give {tensor}, and PyTorch gives {wanted.dtype}{list(wanted.shape)}")
    return viewed(tensor, wanted.shape, coordinates(tensor.ndim))
