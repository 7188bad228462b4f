"""Products that are far larger than their operands, which the backward pass computes again in place of saving them.

In `softmax(q @ k.mT) @ v`, with bfloat16[2048, 64] for each operand, autograd would save 2048 x 2048 weights. Here it
saves `q`, `k`, `v`, the result, and each row's maximum and the logarithm of its sum. The sum along a row of the
weights times their gradient, `rowsum(P * (G @ V.mT))`, becomes `rowsum((P @ V) * G)`. Each weight's gradient then
follows from a few small values, so a kernel can compute it where it is used.
"""

from itertools import chain
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from egfuse.ir.terms import postorder
from egfuse.torch.extremes import compared_with_their_extremes, under_maxima
from egfuse.torch.nodes import base_of, example, examples, family_of, is_product, is_random, is_view
from egfuse.torch.passes.common import emit, is_fused, recomputed, uses_tensor_cores
from egfuse.torch.passes.products import only_users, widen
from egfuse.torch.passes.softmax_weights import mark_softmaxes
from egfuse.torch.sizes import typical, typical_bytes, typical_elements

aten = torch.ops.aten

# On an H100, tensor cores add up 350 products twice in the time that a 16-bit element is stored and loaded twice.
_LONGEST_SUM = 256
_FAR_LARGER, _FAR_SMALLER = 2, 16
_COPIES = (aten._to_copy, aten.clone, aten.masked_fill, aten.constant_pad_nd, aten.cat, aten.arange, aten.full)
_PLAIN_PRODUCTS = (aten.mm.default, aten.bmm.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.alias.default)


def recompute_thin_products(joint: Graph, forward_outputs: int) -> None:
    results = [each for each in tree_leaves(joint.output_node().args)[:forward_outputs] if isinstance(each, Node)]
    forward = set(postorder(results, lambda node: node.all_input_nodes))
    if not (unstored := _never_stored(joint, forward)):
        return
    # Unrounded in both passes, a score cannot fall on two sides of a tie, if two kernels add it up in two orders.
    for node in postorder(under_maxima(joint), lambda node: node.all_input_nodes if node in unstored else ()):
        if node in unstored and node.target in _PLAIN_PRODUCTS and only_users(node)[-1] in unstored:
            widen(node)
    cheap = unstored | _expansions(joint)
    masks = {node for node in cheap & forward if example(node).dtype is torch.bool}
    read = [node for node in unstored | masks if not forward.issuperset(node.users)]
    repeated = cheap.intersection(postorder(read, lambda node: node.all_input_nodes if node in cheap else ()))
    for node in repeated:
        recomputed(node)
    mark_softmaxes(repeated)
    # The maximum is saved, so what it was taken of must have the same bits in both passes.
    for node in under_maxima(joint) & repeated:
        node.meta["is_rounded"] = True
    products = [node for node in joint.nodes if node in forward and is_product(node)]
    _recompute_copies([each for each in products if not unstored.isdisjoint([each, *each.all_input_nodes])])
    for total in joint.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if total not in forward and (small := _small_side(total, products, repeated)):
            _take_out_the_weights(total)
            total.replace_all_uses_with(small)
    joint.eliminate_dead_code()


def _recompute_copies(products: list[Node]) -> None:
    """`bmm` has its operands copied where their heads are transposed or repeated. A kernel can read the originals.

    An original is saved in their place if it is no larger than all its copies, as one tensor of `q`, `k` and `v` is.
    """

    def is_copy(node: Node) -> bool:
        return is_view(node) or node.target is aten.clone.default

    by_source: dict[Node, dict[Node, list[Node]]] = {}
    for operand in (operand for product in products for operand in product.all_input_nodes):
        source, *copies = postorder([operand], lambda node: node.all_input_nodes[:1] if is_copy(node) else ())
        by_source.setdefault(source, {})[operand] = copies
    for source, operands in by_source.items():
        if typical_bytes(source) <= sum(map(typical_bytes, operands)):
            for node in chain(*operands.values()):
                recomputed(node)


def _is_elementwise(node: Node) -> bool:
    is_listed = is_view(node) or torch.Tag.pointwise in getattr(node.target, "tags", ()) or family_of(node) in _COPIES
    return is_listed and is_fused(node) and not is_random(node) and isinstance(example(node), torch.Tensor)


def _expansions(joint: Graph) -> set[Node]:
    """What follows from constants and far smaller values, as the masks `i >= j` and `document[i] == document[j]` do.

    Where a mask is computed, and not loaded, a kernel can tell which elements it hides.
    """
    found = set[Node]()
    for node in filter(_is_elementwise, joint.nodes):
        others = (base_of(each) for each in node.all_input_nodes if each not in found)
        if all(_FAR_SMALLER * typical_elements(each) <= typical_elements(node) for each in others):
            found.add(node)
    return found


def _never_stored(joint: Graph, forward: set[Node]) -> set[Node]:
    """The thin products, and what follows from them element by element, where the forward pass need not store it."""
    found = set[Node]()
    computed_once = compared_with_their_extremes(joint)

    def is_thin(node: Node) -> bool:
        operands = [each for each in node.args if isinstance(each, Node)]
        if not is_product(node) or not uses_tensor_cores(example(operands[-1])):
            return False
        is_short = typical(example(operands[-2]).shape[-1]) <= _LONGEST_SUM
        return is_short and typical_bytes(node) >= _FAR_LARGER * sum(map(typical_bytes, node.all_input_nodes))

    def costs_little(operand: Node, user: Node) -> bool:
        base = base_of(operand)
        if operand in found or base.op == "placeholder" or typical_elements(base) < typical_elements(user):
            return True
        return example(operand).dtype is torch.bool

    def is_stored(node: Node) -> bool:
        """A product that shrinks the value again can take it from registers. Any other call reads it from memory."""
        for alias in postorder([node], lambda each: [*filter(is_view, each.users)]):
            for user in alias.users:
                shrinks = is_product(user) and _FAR_LARGER * typical_elements(user) <= typical_elements(alias)
                if user.op == "output" or (user in forward and not is_fused(user) and not shrinks):
                    return True
        return False

    for node in joint.nodes:
        if node not in forward or node in computed_once:
            continue
        operands = [operand for operand in node.all_input_nodes if examples(operand)]
        follows = not found.isdisjoint(operands) and _is_elementwise(node)
        if (is_thin(node) or (follows and all(costs_little(each, node) for each in operands))) and not is_stored(node):
            found.add(node)
    return found


def _small_side(total: Node, products: list[Node], repeated: set[Node]) -> Node | None:
    """For `rowsum(P * (G @ V.mT))`, `rowsum((P @ V) * G)`, if `P @ V` is among the forward pass's `products`."""
    terms, axes = total.all_input_nodes[0], total.args[1]
    if terms.target is not aten.mul.Tensor or axes not in ([-1], [example(terms).dim() - 1]) or total.kwargs:
        return None
    factors = terms.all_input_nodes
    if len(factors) != 2 or any(not examples(each) or _shape(each) != _shape(terms) for each in factors):
        return None
    for weights, gradient in (map(_source, factors), map(_source, reversed(factors))):
        if gradient.target not in _PLAIN_PRODUCTS or weights not in repeated:
            continue
        for result in products:
            if result.target is not gradient.target or _source(result.all_input_nodes[0]) is not weights:
                continue
            # Where one weight is 1, the gradient and this sum must cancel, so neither is rounded to 16 bits.
            if _are_transposes(result.args[1], gradient.args[1]) and widen(gradient):
                wide = [emit(total, aten._to_copy.default, x, dtype=torch.float32) for x in (result, gradient.args[0])]
                rows = emit(total, aten.sum.dim_IntList, emit(total, aten.mul.Tensor, *wide), [-1])
                return emit(total, aten.view.default, rows, _extents(total, terms))
    return None


def _take_out_the_weights(total: Node) -> None:
    """With `total` the sum of `dP * P`, a softmax's gradient `dP * P - P * total` becomes `(dP - total) * P`."""
    terms = total.all_input_nodes[0]
    for difference in list(terms.users):
        if difference.target is aten.sub.Tensor and not difference.kwargs and len(difference.all_input_nodes) == 2:
            scaled = difference.all_input_nodes[1]
            for gradient, weights in terms.all_input_nodes, terms.all_input_nodes[::-1]:
                if scaled.target is aten.mul.Tensor and set(scaled.args) == {weights, total}:
                    centred = emit(difference, aten.sub.Tensor, gradient, total)
                    difference.target, difference.args = aten.mul.Tensor, (centred, weights)


def _shape(node: Node) -> str:
    return repr(example(node).shape)


def _extents(total: Node, like: Node) -> list[Any]:
    """The shape of `total`, which is a sum of `like`, with a node for each symbolic extent."""
    return [
        extent if isinstance(extent, int) else emit(total, aten.sym_size.int, like, axis)
        for axis, extent in enumerate(example(total).shape)
    ]


def _source(node: Node) -> Node:
    """What has the same rows in the same order, but for rounding to 16 bits or more."""
    while node.target in (*_RESHAPES, aten._to_copy.default, aten.clone.default):
        new, old = example(node), example(node.all_input_nodes[0])
        are_floats = all(each.is_floating_point() and each.itemsize > 1 for each in (new, old))
        if not are_floats or repr((new.shape[-1:], new.numel())) != repr((old.shape[-1:], old.numel())):
            break
        node = node.all_input_nodes[0]
    return node


def _are_transposes(a: Any, b: Any) -> bool:
    with example(a).fake_mode:
        layouts = {repr((each.shape, each.stride(), each.storage_offset())) for each in (example(a).mT, example(b))}
    return base_of(a) is base_of(b) and len(layouts) == 1
