"""Nodes of an ATen graph as a fusion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes

import egfuse as eg
from egfuse.graph.fusion import Fusion
from egfuse.graph.tensor import Tensor
from egfuse.ir.extents import names_in
from egfuse.ir.graph import Check
from egfuse.ir.index import Index, Symbol, atom_of
from egfuse.ir.terms import Term, coordinates
from egfuse.support.errors import Error
from egfuse.torch.nodes import device_of, example, examples, is_item, is_update, is_view, op_name
from egfuse.torch.ops import Result, dtype_of, row_for
from egfuse.torch.ops.scatter import origin
from egfuse.torch.ops.table import convert, viewed
from egfuse.torch.regions import Region, is_size, update_refusal
from egfuse.torch.sizes import Sizes

_PUT_BACK = (torch.ops.aten.select_scatter.default, torch.ops.aten.slice_scatter.default)  # take only its values
_NUMBERS = {torch.SymInt: eg.int64, torch.SymFloat: eg.float64, torch.SymBool: eg.bool}


@dataclass(frozen=True)
class Translation:
    """The fusion takes the region's inputs, then one unread bool vector for each of `size_carriers`, of that length.

    Such a vector passes the value of a symbol that is no whole axis of an input, or the device if no input is a tensor.
    """

    fusion: Fusion
    size_carriers: tuple[str | int, ...]  # the name of a symbol, or 1


def is_number(node: Node, device: torch.device) -> bool:
    """Whether a region on `device` takes this input by value."""
    return not examples(node) or device_of(node) != device


def structure(region: Region, sizes: Sizes) -> str:
    """Text that is equal for two regions only if their translations are."""
    numbers = {node: f"%{number}" for number, node in enumerate((*region.inputs, *region.nodes))}

    def layout(node: Node) -> object:
        tensors = [
            (t.dtype, t.device, sizes.convert_all(t.shape), sizes.convert_all(t.stride())) for t in examples(node)
        ]
        return tensors or type(example(node))

    def operand(node: Node) -> Any:
        return sizes.convert(example(node)) if is_size(node, sizes) else numbers[node]

    steps = [(op_name(node), map_arg((node.args, node.kwargs), operand), layout(node)) for node in region.nodes]
    inputs, outputs = [*map(layout, region.inputs)], [numbers[node] for node in region.outputs]
    # The default dtype is that in which an integer is compared with a float.
    return repr((region.device, torch.get_default_dtype(), inputs, steps, outputs))


def translate(region: Region, sizes: Sizes) -> Translation:
    builder = Builder(sizes)
    for node in region.inputs:
        builder.declare(node, is_number(node, region.device))
    builder.updated = {builder.values[node.all_input_nodes[0]].term for node in filter(is_update, region.nodes)}
    for node in region.nodes:
        builder.apply(node)
    for node in region.outputs:
        builder.output(node)
    whole_axes = {atom_of(extent) for tensor in builder.fusion.inputs for extent in tensor.shape}
    size_carriers: list[str | int] = [name for name in names_in(*builder.indices) if Symbol(name) not in whole_axes]
    if not size_carriers and all(is_number(node, region.device) for node in region.inputs):
        size_carriers = [1]
    for extent in size_carriers:
        builder.fusion.input((Symbol(extent).expr if isinstance(extent, str) else extent,), eg.bool, strides=(0,))
    return Translation(builder.fusion, tuple(size_carriers))


class SupportCheck:
    """Tells which nodes egfuse can compile, by translating each kind of node once, alone."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._verdicts: dict[str, str | None] = {}

    def refusal(self, node: Node) -> str | None:
        """Why `node`, which computes on tensors, must be left to PyTorch. None if it need not be."""
        if row_for(node.target) is None and not is_update(node):
            return "egfuse lacks this op"
        if is_update(node) and (reason := update_refusal(node)):
            return reason
        device, inputs = device_of(node), [n for n in node.all_input_nodes if not is_size(n, self._sizes)]
        for tensor in (tensor for each in (node, *inputs) for tensor in examples(each)):
            if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
                return "a tensor is sparse, nested or lazily negated"
            if device.type not in ("cpu", "cuda") or (tensor.device != device and (tensor.dim() or not tensor.is_cpu)):
                return f"a tensor is on {tensor.device}"
        if node.kwargs.get("pin_memory"):
            return "its result is pinned"
        is_new = not is_view(node) and not is_update(node)
        is_put_back = all(user.target in _PUT_BACK and user.args[0] is not node for user in node.users)
        if is_new and not is_put_back and any(self._sizes.convert(t.storage_offset()) != 0 for t in examples(node)):
            return "its result starts inside its storage"
        outputs = (node,) if is_new and isinstance(example(node), torch.Tensor) else ()
        region = Region(device, tuple(inputs), (node,), outputs)
        if (key := structure(region, self._sizes)) not in self._verdicts:
            try:
                translate(region, self._sizes)
                self._verdicts[key] = None
            except (Error, TypeError) as error:  # TypeError: an overload, or a symbol, that the row does not take
                self._verdicts[key] = str(error)
        return self._verdicts[key]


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
            self.values[node] = self.fusion.scalar(_NUMBERS[type(value)])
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
        if (translate_op := row_for(node.target)) is None:
            raise Error("egfuse lacks this op")
        in_place = bool(args) and isinstance(args[0], Tensor) and origin(args[0].term) in self.updated
        wanted = [Result(self._convert(tensor.shape), dtype_of(tensor.dtype), in_place) for tensor in examples(node)]
        checks = len(self.fusion.checks)
        with _disable_current_modes():
            result = translate_op(wanted[0], *args, **kwargs)
        for failed, check in list(self.fusion.checks.items())[checks:]:
            self.fusion.checks[failed] = replace(check, message=f"{op_name(node)}: {check.message.rpartition(': ')[2]}")
        if isinstance(result, Tensor):
            self.values[node] = _conformed(result, wanted[0])
        else:
            self.values[node] = [_conformed(*pair) for pair in zip(result, wanted, strict=True)]

    def output(self, node: Node) -> None:
        self.fusion.output(self.values[node], strides=self._convert(example(node).stride()))


def _conformed(tensor: Tensor, wanted: Result) -> Tensor:
    """`tensor`, with its symbolic extents spelled as PyTorch spells them."""
    differs = any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(tensor.shape, wanted.shape, strict=False)
    )
    if tensor.dtype is not wanted.dtype or tensor.ndim != len(wanted.shape) or differs:
        raise Error(f"egfuse would give {tensor}, and PyTorch gives {wanted.dtype}{list(wanted.shape)}")
    return viewed(tensor, wanted.shape, coordinates(tensor.ndim))
