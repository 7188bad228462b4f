"""Makes AOTAutograd's trace of Dynamo's graph agree with eager, where PyTorch's tracing does not.

While AOTAutograd traces, each call of the graph goes through `_Corrector.call`. That gives the results eager's strides
and aliases, or raises `Untraceable`, and the graph then runs uncompiled.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config
from torch._functorch._aot_autograd.schemas import OutputType
from torch._ops import HigherOrderOperator
from torch._subclasses.functional_tensor import FunctionalTensor, disable_functional_mode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from egfuse.torch.nodes import edited, is_dense, is_plain, storage_id, traced, with_subgraphs
from egfuse.torch.probes import eager_layouts, layout_of
from egfuse.torch.sizes import hint
from egfuse.torch.tangents import link_gradients

# The modules whose functions have no effect but on their operands, so that a probe may call them.
_PROBED_MODULES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "_operator"),
    *("torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft", "torch._ops.aten"),
}
# Ops in place, lists of ops, and the library calls whose tracing asks the library which kernel it would choose.
_UNPROBED = re.compile(r".*[^_]_|_foreach_.*|conv.*[12]d|.*attention.*")
_WINDOWS = ("unfold", "as_strided")  # views that may leave out elements of their base, or repeat them


class Untraceable(Exception):
    """The graph must run uncompiled. The message says why."""


@contextmanager
def corrected(root: GraphModule) -> Iterator[None]:
    """Edits the graph and its subgraphs, and restores them at the end."""
    corrector, nodes = _Corrector(), [node for module in with_subgraphs(root) for node in module.graph.nodes]
    calls = [*filter(_is_tensor_call, nodes)]
    functions = {node: corrector.around(node.target) for node in calls}
    functions |= {node: _inlined for node in nodes if node.target is torch.ops.higher_order.invoke_subgraph}
    # A gradient would be copied into the strides of its output, and windows may overlap.
    has_windows = any(_name(node.target) in _WINDOWS for node in calls)
    settings = {"guess_tangent_strides_as_outputs": False} if has_windows else {}
    with edited(root, functions, _add_checks(root, calls)), config.patch(settings), _keeping_writes(root):
        yield
    TensorifyState.clear()  # or floats that became constants here would stay so after a graph break


def _add_checks(root: GraphModule, calls: Sequence[Node]) -> list[Node]:
    output = root.graph.output_node()
    with root.graph.inserting_before(output):
        added = [root.graph.call_function(_end_of_graph, (output.args, root.graph.find_nodes(op="placeholder")))]
    for node in calls:
        if node.target == "item" and _is_assumed(traced(node)):
            with node.graph.inserting_after(node):
                added.append(node.graph.call_function(_check_item, (node.args[0], node)))
    return added


@contextmanager
def _keeping_writes(root: GraphModule) -> Iterator[None]:
    """Dynamo gives a 0-d float64 argument on the CPU a symbol, as it does a Python float.

    For a symbol that no op uses, AOTAutograd has Dynamo trace again, and Dynamo then drops a last write to the
    argument. So such a symbol is marked as already dealt with, for this trace only.
    """
    symbols = set()
    for argument in root.graph.find_nodes(op="placeholder"):
        aliases = [node for node in root.graph.nodes if traced(node) is traced(argument)] if _symbol(argument) else []
        if len(aliases) > 1:
            if any(user.target == "item" for node in aliases for user in node.users):
                raise Untraceable("it changes a float64 argument of no axes, and takes its value with item()")
            symbols.add(_symbol(argument))
    TensorifyState.force_specializations |= symbols
    try:
        yield
    finally:
        TensorifyState.force_specializations -= symbols


def _symbol(argument: Node) -> str:
    number = getattr(traced(argument), "item_memo", None)
    return str(number.node._expr) if isinstance(number, torch.SymFloat) else ""


def check_changed_arguments(arguments: Sequence[Any], metadata: Any) -> None:
    """Raises for the writes to arguments that AOTAutograd, which has described them in `metadata`, would get wrong."""
    changes, copied = [each.mutates_data for each in metadata.input_info], metadata.mutated_inp_runtime_indices
    returned = {each.base_idx for each in metadata.output_info if each.output_type is OutputType.is_input}
    if copied and any(changes[position] and position not in copied for position in returned):
        # AOTAutograd would return that argument in the place of another result.
        raise Untraceable("it returns an argument that it changes, and changes another that needs a gradient")
    if any(changes) and len(changes) < len(arguments):  # overlapping arguments were merged into their base
        if metadata.num_outputs_aliased or copied:
            raise Untraceable("it changes one of two arguments that overlap, and returns a view or needs a gradient")
    elif len(changes) == len(arguments):
        # With symbolic sizes, AOTAutograd would take such a view as if the argument had a storage offset of 0.
        viewed = {each.base_idx for each in metadata.output_info if each.output_type is OutputType.alias_of_input}
        is_dynamic = any(isinstance(argument, torch.SymInt) for argument in arguments)
        if is_dynamic and any(changes[position] and hint(arguments[position].storage_offset()) for position in viewed):
            raise Untraceable("it has symbolic sizes, changes an argument that is a slice, and returns a view of it")
        for argument in (arguments[position] for position in copied if changes[position]):
            if is_plain(argument) and argument.requires_grad and not _is_like_its_copy(argument):
                raise Untraceable("it changes an argument that needs a gradient, and is a slice or a view of a leaf")


def _is_like_its_copy(argument: Tensor) -> bool:
    """AOTAutograd traces a clone of such an argument, and afterwards calls `copy_` on the argument."""
    is_whole = layout_of(argument).span <= hint(argument.numel()) and hint(argument.storage_offset()) == 0
    return is_whole and (argument._base is None or not argument._base.is_leaf)


def _is_tensor_call(node: Node) -> bool:
    if node.op not in ("call_function", "call_method") or isinstance(node.target, HigherOrderOperator):
        return False
    return any(isinstance(operand.meta.get("val", traced(operand)), Tensor) for operand in node.all_input_nodes)


def _is_assumed(number: Any) -> bool:
    """Whether tracing has found that an integer from the data must equal some symbolic size."""
    is_replaced = isinstance(number, torch.SymInt) and number.node.expr != number.node._expr
    return is_replaced and bool(number.node.expr.free_symbols)


def _check_item(x: Tensor, assumed: Any) -> None:
    """Asserts that `x.item()` is the size that tracing `assumed` it to be.

    Dynamo's own assertion cannot fail, since AOTAutograd replaces the integer with that size there too. This one runs
    on the CPU, because a failed assertion on a GPU makes its context unusable.
    """
    torch._assert_async((x == assumed).cpu(), "an integer from the data is not the size that its uses need it to be")


def _inlined(region: GraphModule, identifier: str, *operands: Any) -> Any:
    """A `nested_compile_region` would stay one op, for PyTorch to run. Equal layers share their kernels without it."""
    return Interpreter(region).run(*operands)


def _name(target: Any) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", "").partition(".")[0]


@cache
def _method(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: getattr(self, name)(*args, **kwargs)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether it stands for a strided tensor of no subclass, with no pending negation and no `torch.func` transform."""
    return type(tensor) is FunctionalTensor and is_dense(tensor) and not tensor.is_conj() and not tensor.is_neg()


def _write_count(tensor: Any) -> Any:
    return torch._functionalize_mutation_counter(tensor.elem)


def _repeats_elements(tensor: Tensor) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return any(
        statically_known_true(stride == 0) and not statically_known_true(extent <= 1) for extent, stride in pairs
    )


def _keep_strides(tensor: Any) -> None:
    """Tracing makes a write a new value, with the strides of the op that is not in place: `tril_` becomes `tril`."""
    new = tensor.from_functional()
    steps = zip(tensor.shape, tensor.stride(), new.stride(), strict=True)
    if any(statically_known_true(extent > 1) and not statically_known_true(a == b) for extent, a, b in steps):
        shape, strides = tensor.shape, tensor.stride()
        with disable_functional_mode():
            kept = torch.ops.aten.copy(new.new_empty_strided(shape, strides), new)
        tensor.replace_(kept)
        tensor.commit_update()
        tensor.sync()


class _Corrector:
    def __init__(self) -> None:
        # Views whose new values tracing would not put back into their base as eager does, and the views of those.
        self._unwritable = WeakIdKeyDictionary()

    def around(self, target: Any) -> Callable[..., Any]:
        def corrected_call(*args: Any, **kwargs: Any) -> Any:
            return self.call(target, args, kwargs)

        return corrected_call

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_method, operands = isinstance(target, str), _tensors((args, kwargs))
        function = _method(target) if is_method else target
        name = _name(target)
        if not operands or not all(map(_is_ordinary, operands)):
            return function(*args, **kwargs)
        is_foreach_write = name.startswith("_foreach_") and name.endswith("_")
        if is_foreach_write and _shares_written_memory(args):
            for position in range(len(args[0])):  # eager goes through the lists in order; tracing reads them all first
                self.call(target, tuple(_element(argument, position) for argument in args), kwargs)
            return args[0]
        unwritable = [each for each in operands if each in self._unwritable or _repeats_elements(each)]
        before = [*map(_write_count, operands)]
        result = function(*args, **kwargs)
        if is_foreach_write:  # tracing forgets this, so the gradient of an older view would miss the write
            torch.autograd.graph.increment_version([each for each in args[0] if each.grad_fn is not None])
        written = {storage_id(each) for each, old in zip(operands, before, strict=True) if _write_count(each) != old}
        if not written.isdisjoint(map(storage_id, unwritable)):
            raise Untraceable(f"{name} writes through a view from unfold, expand or as_strided")
        for each in operands:
            if storage_id(each) in written:
                _keep_strides(each if each._base is None else each._base)
        if not (results := _tensors(result)) or not all(map(_is_ordinary, results)):
            return result
        if name == "interpolate":
            _check_scales(operands[0], results[0], kwargs.get("scale_factor", args[2] if len(args) > 2 else None))
        inherited = {*map(storage_id, operands if name in _WINDOWS else unwritable)}
        self._unwritable.update({each: True for each in results if storage_id(each) in inherited})
        is_probed = is_method or getattr(target, "__module__", None) in _PROBED_MODULES
        if written or not is_probed or _UNPROBED.fullmatch(name):
            return result
        return _as_in_eager(function, args, kwargs, result)


def _shares_written_memory(args: Sequence[Any]) -> bool:
    """Whether a step of an in-place `_foreach_` op writes to memory that another step uses."""
    if len(args[0]) < 2:
        return False
    writers = {storage_id(tensor): position for position, tensor in enumerate(args[0])}
    uses = [(step, each) for step in range(len(args[0])) for arg in args for each in _tensors(_element(arg, step))]
    return any(writers.get(storage_id(tensor), step) != step for step, tensor in uses)


def _element(argument: Any, position: int) -> Any:
    """The part of a `_foreach_` op's argument that is for one step."""
    is_listed = isinstance(argument, list | tuple) or (isinstance(argument, Tensor) and argument.dim() == 1)
    return argument[position : position + 1] if is_listed else argument


def _end_of_graph(results: Any, arguments: Any) -> None:
    changed = {storage_id(each) for each in _tensors(arguments) if _is_ordinary(each) and _write_count(each)}
    parts = [each for each in _tensors(results) if _is_ordinary(each) and _is_one_of_several_views(each)]
    if not changed.isdisjoint(map(storage_id, parts)):
        raise Untraceable("it changes an argument, and returns a part of it from split, chunk or unbind")
    link_gradients(results, arguments)


def _is_one_of_several_views(tensor: Tensor) -> bool:
    """As from `split`. AOTAutograd does not see that such a result is a view, if it needs a gradient."""
    several = torch._C._autograd.CreationMeta.MULTI_OUTPUT_NODE
    return tensor.requires_grad and tensor._is_view() and torch._C._autograd._get_creation_meta(tensor) == several


def _check_scales(x: Tensor, result: Tensor, factors: Any) -> None:
    """Some of eager's kernels ignore the scale of an axis whose size is kept or doubled. Tracing never does."""
    factors = factors if isinstance(factors, list | tuple) else [factors] * (x.dim() - 2)
    for before, after, factor in zip(x.shape[2:], result.shape[2:], factors, strict=True):
        if factor is not None and any(ratio < factor < ratio + 1 and after == ratio * before for ratio in (1, 2)):
            raise Untraceable(f"interpolate scales an axis of {before} elements to {after} by a factor of {factor}")


def _as_in_eager(function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> Any:
    operands, results = _tensors((args, kwargs)), _tensors(result)
    memories = {*map(storage_id, operands)}
    if any(storage_id(each) in memories for each in results) or not (
        found := eager_layouts(function, args, kwargs, results)
    ):
        return result
    layouts = iter(found)

    def correct(tensor: Tensor) -> Tensor:
        eager = next(layouts)
        if eager.operand is not None:
            same = operands[eager.operand]
            sizes = zip(same.shape, tensor.shape, strict=True)
            is_same = all(statically_known_true(a == b) for a, b in sizes)
            return same if is_same and (same.dtype, same.device) == (tensor.dtype, tensor.device) else tensor
        if layout_of(tensor).long_axes == eager.long_axes or 0 in (*eager.strides, *eager.shape):
            return tensor
        return torch.empty_permuted(tensor.shape, eager.order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    return tree_map_only(Tensor, correct, result)
