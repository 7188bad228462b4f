"""The gradients of outputs that the loss does not use, such as a language model's logits.

Eager never runs the part of the backward pass that only such an output leads to. Running it on zeros is not the same:
for `(x * 2, x.sqrt() * y)` with the second unused, it gives NaN where `x` is 0, and zeros for `y` in place of None.
So autograd is told to pass None, and the backward graph is pruned, and compiled, for each set of unused outputs.
"""

import copy
from collections.abc import Callable, Sequence
from enum import IntEnum
from threading import Lock
from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd.descriptors import SubclassGetAttrAOTInput
from torch._subclasses.fake_tensor import get_plain_tensors
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from egfuse.ir.terms import postorder
from egfuse.support.errors import Error
from egfuse.torch.nodes import example, examples, family_of, is_view, op_name, writes_in_place
from egfuse.torch.sizes import Sizes

aten = torch.ops.aten
Boxed = Callable[[list[Any]], Any]


class Gradient(IntEnum):
    ABSENT = 0
    ZERO = 1  # autograd's zero tensor, as from `sgn`: it has no memory, and stays zero when multiplied by infinity
    GIVEN = 2


Pattern = tuple[Gradient, ...]  # one for each tangent
# AOTAutograd cannot make a tensor subclass of None. It is given these zeros, and a hook turns the result into None.
_STAND_INS = WeakIdKeyDictionary()


def _tangents(graph: Graph) -> list[Node]:
    """The arguments of a backward graph that are gradients. One of a tensor subclass comes as its inner tensors."""
    return [
        node
        for node in graph.find_nodes(op="placeholder")
        if node.name.removeprefix("tangents_").isdigit() and examples(node)
    ]


def likely_pattern(graph: Graph) -> Pattern:
    """A guess: where one output is a scalar, that is the loss, and the larger outputs are unused."""
    ranks = [example(node).dim() for node in _tangents(graph)]
    return tuple(Gradient.ABSENT if rank and 0 in ranks else Gradient.GIVEN for rank in ranks)


def pruning_refusal(backward: Graph) -> str | None:
    """Why the backward graph could not skip one of several outputs, if that were unused."""
    subclasses = [parts for _, parts in _subclass_tangents(backward)]
    plain = set(_tangents(backward)).difference(*subclasses)
    if len(plain) + len(subclasses) < 2:
        return None
    if torch._dynamo.config.compiled_autograd:
        return "it has several outputs, and compiled autograd cannot skip one that is unused"
    if _has_effects(backward):
        return "it has several outputs, and its backward pass writes to an argument or has another effect"
    if any(map(_has_unlike_parts, subclasses)):
        return "it has several outputs, and one is a tensor subclass whose inner tensors differ in shape or dtype"
    return None


def _has_effects(backward: Graph) -> bool:
    """Whether the pass writes in place, or calls a custom op that has an effect. ATen's ops only check or print.

    Eager skips the effects that belong to an unused output, and the graph does not say which those are.
    """
    ordered = [node.args[1] for node in backward.nodes if op_name(node) == "with_effects"]
    return any(map(writes_in_place, backward.nodes)) or any(not str(op).startswith("aten.") for op in ordered)


@torch.fx.node.has_side_effect
def _require_gradients(*tangents: Tensor | None) -> None:
    if any(tangent is None for tangent in tangents):
        raise Error(
            "compiled autograd cannot skip an output of a compiled graph that got no gradient: detach that output, or "
            "set torch._dynamo.config.compiled_autograd before the forward pass is compiled"
        )


def require_gradients(backward: Graph) -> None:
    """Compiled autograd runs the backward graph without pruning it, so there it must refuse an absent gradient."""
    with backward.inserting_before(next(node for node in backward.nodes if node.op != "placeholder")):
        backward.call_function(_require_gradients, tuple(_tangents(backward)))


def by_pattern(graph: Graph, compile_graph: Callable[[Graph], Boxed], gives_none: bool) -> Boxed:
    """Runs a backward graph, which is compiled for each pattern of gradients when that first comes."""
    placeholders = graph.find_nodes(op="placeholder")
    positions = [placeholders.index(node) for node in _tangents(graph)]
    programs: dict[Pattern, Boxed] = {}
    absent, zero, given = Gradient
    subclasses, compiling = _subclass_tangents(graph), Lock()

    def run(arguments: list[Any]) -> Any:
        for first, parts in subclasses:
            if arguments[first] is None:  # AOTAutograd passes one None for all the parts
                arguments[first : first + 1] = _absent_parts(parts)
        pattern = tuple(
            [absent if arguments[p] is None else zero if arguments[p]._is_zerotensor() else given for p in positions]
        )
        if pattern not in programs:
            with compiling:
                if pattern not in programs:
                    programs[pattern] = compile_graph(pruned(graph, pattern, gives_none))
        return programs[pattern](arguments)

    return run


def _subclass_tangents(graph: Graph) -> list[tuple[int, list[Node]]]:
    """For each gradient of a tensor subclass, the position of its first part among the arguments, and its parts."""
    found: dict[Any, tuple[int, list[Node]]] = {}
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        whole = part = node.meta.get("desc")
        while isinstance(whole, SubclassGetAttrAOTInput):
            whole = whole.base
        if whole is not part and node.name.startswith("tangents_"):
            found.setdefault(whole, (position, []))[1].append(node)
    return list(found.values())


def _has_unlike_parts(parts: Sequence[Node]) -> bool:
    """Some are then offsets or scales, as in a jagged tensor, which the other gradients may need."""
    return len({repr((tensor.dtype, tensor.shape)) for part in parts for tensor in examples(part)}) > 1


def _absent_parts(parts: Sequence[Node]) -> list[Any]:
    """None for each tensor. Any other part, such as a DTensor's mesh, is the object that was traced."""
    if _has_unlike_parts(parts):
        raise Error("an output of a tensor subclass got no gradient: detach it inside the compiled function")
    return [None if examples(part) else getattr(example(part), "real_obj", example(part)) for part in parts]


def _stand_in(zeros: Tensor) -> Tensor:
    _STAND_INS[zeros] = True
    return zeros


def _drop_stand_ins(results: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
    def is_absent(result: Tensor | None) -> bool:
        return result is None or any(inner in _STAND_INS for inner in get_plain_tensors(result, out=[]))

    return tuple(None if is_absent(result) else result for result in results)


def pruned(backward: Graph, pattern: Pattern, gives_none: bool) -> Graph:
    """A copy without the work that only absent or zero gradients lead to.

    A result of absent ones alone is None if `gives_none`, and else zeros that stand in for None.
    """
    graph = copy.deepcopy(backward)
    for check in graph.find_nodes(op="call_function", target=_require_gradients):
        graph.erase_node(check)
    least = Gradient.ZERO if _has_effects(graph) else Gradient.ABSENT  # `total += gradient` must keep the total
    states = {node: max(state, least) for node, state in zip(_tangents(graph), pattern, strict=True)}
    for node in graph.nodes:
        if node.op == "call_function" and examples(node) and any(each in states for each in node.all_input_nodes):
            states[node] = _state(node, states)
            if term := _only_term(node, states):
                node.replace_all_uses_with(term)
    output: Any = graph.output_node()

    def absent(result: Node) -> Node | None:
        if gives_none:
            return None
        return graph.call_function(_stand_in, (result,)) if examples(result) else result

    with graph.inserting_before(output):
        output.args = (tuple(absent(each) if states.get(each) is Gradient.ABSENT else each for each in output.args[0]),)
    skipped = {node: state for node, state in states.items() if state is not Gradient.GIVEN}
    for node in skipped:
        if isinstance(example(node), Tensor) and not all(user in skipped for user in node.users):
            _replace_by_zeros(node)
    for node in reversed(skipped):  # dead code elimination would keep the random ops among them
        if node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    graph.eliminate_dead_code()
    return graph


def _state(node: Node, states: dict[Node, Gradient]) -> Gradient:
    state = max(states[operand] for operand in node.all_input_nodes if operand in states)
    if node.meta.get("is_zero"):
        return min(state, Gradient.ZERO)
    has_effect = writes_in_place(node) or op_name(node) == "with_effects"
    if has_effect or (state is Gradient.ZERO and not _keeps_zero(node, states)):
        return Gradient.GIVEN
    return state


def _keeps_zero(node: Node, states: dict[Node, Gradient]) -> bool:
    if family_of(node) is aten.add:
        return all(operand in states for operand in node.args)
    is_numerator = family_of(node) is aten.div and node.args[0] in states
    return is_view(node) or is_numerator or family_of(node) in (aten.mul, aten.neg)


def _only_term(node: Node, states: dict[Node, Gradient]) -> Node | None:
    """For a sum of two gradients of which one is given, that one, if it has the sum's layout."""
    if node.target is not aten.add.Tensor or node.kwargs or not all(operand in states for operand in node.args):
        return None
    given = [operand for operand in node.args if isinstance(operand, Node) and states[operand] is Gradient.GIVEN]
    layouts = {repr((t.dtype, t.shape, t.stride(), t.storage_offset())) for t in map(example, (node, *given))}
    return given[0] if len(given) == len(layouts) == 1 else None


def _replace_by_zeros(node: Node) -> None:
    graph, like, sizes = node.graph, example(node), Sizes(node.graph)

    def extent_of(extent: Any) -> Any:
        """The wrapper reads a symbol from the arguments' sizes. One that depends on data is some node's value."""
        if sizes.convert(extent) is not None:
            return extent
        for each in graph.nodes:
            if each < place and isinstance(example(each), torch.SymInt) and str(example(each)) == str(extent):
                return each
        raise Error("an output whose size depends on data got no gradient: detach it inside the compiled function")

    place = next(each for each in graph.nodes if each.op != "placeholder") if node.op == "placeholder" else node
    with graph.inserting_before(place), like.fake_mode:
        zeros = graph.call_function(aten.zeros.default, (), {"dtype": like.dtype, "device": like.device})
        zeros.args = ([*map(extent_of, like.shape)],)
        zeros.meta["val"] = torch.empty_like(like)
    node.replace_all_uses_with(zeros)


def link_gradients(*results: Any) -> None:
    """Called at the end of the traced forward pass. It makes the backward graph's data flow match autograd's graph.

    Pruning follows the data. But some gradients are constants, as that of `x ** 0`, and a user's `backward` runs whole
    if any of its gradients is given. Each of those has a zero added, made from the gradients that it waits for.
    """
    if get_proxy_mode() is None:
        return
    last = [each.grad_fn for each in tree_leaves(results) if isinstance(each, Tensor) and each.grad_fn]
    for step in postorder(last, _next_steps):
        step.register_hook(_link_constants)
        if isinstance(step, BackwardCFunction) and len(step._input_metadata) > 1:
            step.register_prehook(lambda gradients: tuple(_linked(each, gradients) for each in gradients))


def _next_steps(step: Any) -> list[Any]:
    return [following for following, _ in step.next_functions if following is not None]


def _linked(gradient: Tensor | None, sources: Sequence[Tensor | None]) -> Tensor | None:
    for source in sources:
        if gradient is not None and source is not None and _node_of(source) and _node_of(gradient):
            gradient = gradient + source.new_zeros((), dtype=gradient.dtype, device=gradient.device)
    return gradient


def _link_constants(results: Sequence[Tensor | None], gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    sources: dict[Node, Any] = {node: each for each in gradients if (node := _node_of(each))}

    def link(result: Any) -> Any:
        if not sources or not (node := _node_of(result)):
            return result
        if result._is_zerotensor():
            zeros = next(iter(sources.values())).new_zeros(result.shape, dtype=result.dtype, device=result.device)
            _node_of(zeros).meta["is_zero"] = True  # type: ignore[union-attr]
            return zeros
        return result if _follows(node, sources) else _linked(result, gradients)

    return tuple(map(link, results))


def _follows(node: Node, sources: Any) -> bool:
    """Whether the node is computed from one of `sources`. Nothing older than they are is searched."""
    oldest = min(sources)
    return any(each in sources for each in postorder([node], lambda n: n.all_input_nodes if n > oldest else ()))


def _node_of(tensor: Any) -> Node | None:
    """The node of the graph being traced that gives a tensor of no subclass."""
    if type(tensor) is not torch._subclasses.functional_tensor.FunctionalTensor or not (mode := get_proxy_mode()):
        return None
    node: Node | None = get_proxy_slot(tensor.from_functional(), mode.tracer, None, lambda slot: slot.proxy.node)
    return node


def without_zeros(forward: Callable[..., Any], written: Sequence[int], gives_none: bool) -> Callable[..., Any]:
    """Has autograd pass None for a gradient that it lacks. `written` has the positions of the arguments that change."""
    sequence_number = torch._C._autograd._get_sequence_nr

    def run(*arguments: Any) -> Any:
        first = sequence_number()
        outputs = forward(*arguments)
        # The graph's step in autograd made an output, or the base of one, or a value copied into an argument.
        steps = [getattr(each, "grad_fn", None) for each in outputs]
        for position in written:
            steps.append(getattr(arguments[position], "grad_fn", None))
        for step in steps:
            if step is not None and step._sequence_nr() >= first:  # an older one made an argument
                if isinstance(step, BackwardCFunction):
                    step.set_materialize_grads(False)
                    if not gives_none:
                        step.register_hook(_drop_stand_ins)
                    break
                steps += _next_steps(step)
        return outputs

    return run
