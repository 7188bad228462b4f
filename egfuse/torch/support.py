"""Which nodes of an ATen graph egfuse compiles, and why it leaves each of the others to PyTorch."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from egfuse.ir.terms import postorder
from egfuse.support.errors import Error
from egfuse.torch.nodes import (
    device_of,
    example,
    examples,
    family_of,
    is_complex,
    is_dense,
    is_item,
    is_library_call,
    is_product,
    is_tensor_work,
    is_update,
    is_view,
)
from egfuse.torch.sizes import Sizes, is_size, typical
from egfuse.torch.splitter import Piece
from egfuse.torch.translation import row_of, structure, translate

aten = torch.ops.aten

_PUT_BACK = (aten.select_scatter.default, aten.slice_scatter.default)  # they ignore their source's storage offset
_SHORT_ROW = 1 << 12  # elements that one kernel sorts
_FEW = 64  # top-k takes about one pass over a row that is at least this many times k
_MAXIMUM = 2  # a mode of `embedding_bag`


def classify(graph: Graph, sizes: Sizes, seeding: set[Node], may_fall_back: bool) -> tuple[set[Node], dict[Node, str]]:
    """The nodes that egfuse takes, and those that it should and cannot, with the reason. `seeding` draws the seeds."""
    support, for_pytorch = _SupportCheck(sizes), seeding | _shared_views(graph)
    fusible: set[Node] = set()
    refused: dict[Node, str] = {}
    for node in graph.nodes:
        if (is_item(node) and node.args[0] in fusible) or (is_product(node) and support.refusal(node) is None):
            fusible.add(node)
        elif is_tensor_work(node) and not is_library_call(node) and node not in for_pytorch:
            if (reason := (_why_slower(node) if may_fall_back else None) or support.refusal(node)) is None:
                fusible.add(node)
            else:
                refused[node] = reason
    return fusible, refused


def _shared_views(graph: Graph) -> set[Node]:
    """A kernel would compute `view_as_real(z)` or `z.conj()`. If `z` is returned too, they must share its memory."""

    def viewed(node: Node) -> list[Node]:
        return node.all_input_nodes[:1] if getattr(node.target, "is_view", False) else []

    by_base: dict[Node, list[list[Node]]] = defaultdict(list)
    for result in graph.output_node().all_input_nodes:
        base, *views = postorder([result], viewed)
        by_base[base].append(views)
    shared = (views for chains in by_base.values() if len(chains) > 1 for views in chains)
    return {view for views in shared for view in views if not is_view(view)}


def _why_slower(node: Node) -> str | None:
    """Why PyTorch has a better algorithm for an op that egfuse can compile, if it has."""
    family, args = family_of(node), node.args
    if family in (aten._embedding_bag, aten._embedding_bag_forward_only):
        mode = args[4] if len(args) > 4 else node.kwargs.get("mode", 0)
        return None if mode == _MAXIMUM else "it adds each bag in registers, and in one order"
    if family not in (aten.sort, aten.topk, aten.kthvalue, aten.median, aten.nanmedian):
        return None
    given = [*map(typical, example(node.all_input_nodes[0]).shape)] or [1]
    if node.target in (aten.median.default, aten.nanmedian.default):
        length = math.prod(given)
    else:
        place = 2 if family in (aten.topk, aten.kthvalue) else 1
        dim: Any = args[place] if len(args) > place else node.kwargs.get("dim", -1)
        length = given[dim]
    is_few = family is aten.topk and _FEW * math.prod(map(typical, examples(node)[0].shape)) <= math.prod(given)
    return None if length <= _SHORT_ROW or is_few else "a long row would take a pass for each doubling of its length"


class _SupportCheck:
    """Tells which nodes egfuse can compile, by translating each kind of node once, alone."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._verdicts: dict[Hashable, str | None] = {}

    def refusal(self, node: Node) -> str | None:
        """Why `node`, which computes on tensors, must be left to PyTorch. None if it need not be."""
        if row_of(node) is None and (not is_update(node) or is_complex(node)):
            return "egfuse lacks this op"
        if is_update(node) and any(user.op != "output" for user in node.users):
            return "its result is read"
        device, inputs = device_of(node), [n for n in node.all_input_nodes if not is_size(n, self._sizes)]
        for tensor in (tensor for each in (node, *inputs) for tensor in examples(each)):
            if not is_dense(tensor) or tensor.is_neg():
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
        piece = Piece(device, tuple(inputs), (node,), outputs)
        if (key := structure(piece, self._sizes)) not in self._verdicts:
            try:
                translate(piece, self._sizes)
                self._verdicts[key] = None
            except (Error, TypeError) as error:  # TypeError: an overload, or a symbol, that the row does not take
                self._verdicts[key] = str(error)
        return self._verdicts[key]
