"""The weights of a softmax, where the backward pass computes them again from two saved numbers of each row.

    exp(x - max) / sum   ->   exp2(-abs(x - max) * log2(e) + offset),   with offset = -log2(sum)

That is three instructions on a GPU, where the sign and the magnitude are free. `-abs` changes nothing unless `x` has
come out above its saved maximum, as it may if two kernels add up its product in two orders. With scores of 1e10 that
difference alone would overflow. The offset stays apart from the maximum, in which a mask of -1e30 would swallow it.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from egfuse.torch.nodes import example, family_of
from egfuse.torch.ops.pointwise import SOFTMAX_WEIGHTS
from egfuse.torch.passes.common import emit

aten = torch.ops.aten
_LEAST_SCALE = 2.0**-16  # a smaller one could make subnormal numbers of scores that count


def mark_softmaxes(repeated: Iterable[Node]) -> None:
    """Before the cut, which keeps the marks on its copies of the nodes."""
    for node in repeated:
        node.meta["subtracts_its_maximum"] = _subtracts_its_maximum(node)
        node.meta["divides_by_its_sum"] = _divides_by_its_sum(node)


def rewrite_softmaxes(forward: Graph, backward: Graph, results: int) -> None:
    """After the cut. The forward graph returns so many `results`, and then what it saves."""
    saved = _Saved(forward, results)
    for quotient in _marked(backward, "divides_by_its_sum"):
        _take_in_sum(quotient, saved)
    if rewritten := backward.find_nodes(op="call_function", target=SOFTMAX_WEIGHTS):
        backward.eliminate_dead_code()
        for weights in rewritten:
            _take_in_scale(weights, saved)
        backward.eliminate_dead_code()
    for shifted in _marked(backward, "subtracts_its_maximum"):
        users, after = list(shifted.users), shifted.next
        bounded = emit(after, aten.neg.default, emit(after, aten.abs.default, shifted))
        for user in users:
            user.replace_input_with(shifted, bounded)


class _Saved:
    """What the forward graph saves. Each value has the name of the backward graph's input that receives it."""

    def __init__(self, forward: Graph, results: int) -> None:
        self._output = forward.output_node()
        returned: Any = self._output.args[0]
        self._returned: list[Node] = list(returned)
        self._positions = {node.name: n for n, node in enumerate(self._returned) if n >= results}

    def has_one_use(self, value: Node) -> bool:
        return value.op == "placeholder" and value.name in self._positions and len(value.users) == 1

    def apply(self, value: Node, op: Any, *args: Any) -> None:
        """Saves the result of `op` in the place of `value`."""
        returned, position = self._returned, self._positions[value.name]
        returned[position] = emit(self._output, op, returned[position], *args)
        self._output.args, value.meta["val"] = (tuple(returned),), example(returned[position])


def _marked(graph: Graph, mark: str) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function" and node.meta.get(mark)]


def _take_in_sum(quotient: Node, saved: _Saved) -> None:
    powers, total = quotient.all_input_nodes
    if powers.target is not aten.exp.default or (shifted := powers.all_input_nodes[0]).target is not aten.sub.Tensor:
        return
    # In 16 bits, the rounding of the logarithm could change the weights by 2%.
    if not saved.has_one_use(total) or not example(total).dtype is example(shifted).dtype is torch.float32:
        return
    saved.apply(total, aten.log2.default)
    saved.apply(total, aten.neg.default)
    quotient.target, quotient.args = SOFTMAX_WEIGHTS, (*shifted.args, total, 1.0)


def _take_in_scale(weights: Node, saved: _Saved) -> None:
    """`x * c - max` becomes `(x - max / c) * c`, with `c` merged into `log2(e)`. That is exact for a power of two."""
    scaled, maximum, offset = weights.all_input_nodes
    masks: list[Node] = []
    while visible := _under_mask(scaled):
        masks.append(scaled)
        scaled = visible
    if scaled.target is not aten.mul.Tensor:
        return
    x, scale = scaled.all_input_nodes[0], scaled.args[1]
    are_wide = example(x).dtype is example(scaled).dtype is example(maximum).dtype is torch.float32
    if not (are_wide and isinstance(scale, float) and math.frexp(scale)[0] == 0.5 and _LEAST_SCALE <= scale <= 1):
        return
    for mask in reversed(masks):
        x, scaled = emit(weights, mask.target, *(x if each is scaled else each for each in mask.args)), mask
    if saved.has_one_use(maximum):
        saved.apply(maximum, aten.mul.Tensor, 1 / scale)
    else:
        maximum = emit(weights, aten.mul.Tensor, maximum, 1 / scale)
    weights.args = x, maximum, offset, scale


def _under_mask(node: Node) -> Node | None:
    """The `x` of `where(test, x, -inf)`, in any of its spellings."""
    arguments: Any = node.args
    if node.target is aten.masked_fill.Scalar:
        return node.all_input_nodes[0] if arguments[2] == -math.inf else None
    for x, fill in (arguments[1:], arguments[:0:-1]) if node.target is aten.where.self else ():
        if family_of(fill) in (aten.scalar_tensor, aten.full) and fill.args[-1] == -math.inf:
            return x  # type: ignore[no-any-return]
    return None


def _subtracts_its_maximum(node: Node) -> bool:
    if node.target is not aten.sub.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    if not example(node).is_floating_point():  # a difference of integers may wrap around, and be positive
        return False
    x, top = map(_attached, node.all_input_nodes)
    return family_of(top) is aten.amax and _attached(top.all_input_nodes[0]) is x and top.args[2:] == (True,)


def _attached(node: Node) -> Node:
    while family_of(node) in (aten.detach, aten.alias):
        node = node.all_input_nodes[0]
    return node


def _divides_by_its_sum(node: Node) -> bool:
    """As in `e / e.sum(-1)` with `e = exp(x - x.amax(-1))`. That sum is at least 1, so its logarithm is finite."""
    if node.target is not aten.div.Tensor or len(node.all_input_nodes) != 2:
        return False
    powers, total = node.all_input_nodes
    if powers.target is not aten.exp.default or family_of(total) is not aten.sum or total.args[0] is not powers:
        return False
    shifted = powers.all_input_nodes[0]
    return _subtracts_its_maximum(shifted) and _attached(shifted.all_input_nodes[1]).args[1:] == total.args[1:]
