"""Matrix products in the forms that run fastest. The copies that this takes join the kernels beside them."""

import math

import torch
from torch.fx import Graph, Node

from egfuse.torch.nodes import example, family_of, is_view
from egfuse.torch.passes.common import emit, recomputed, uses_tensor_cores
from egfuse.torch.sizes import typical, typical_bytes

aten = torch.ops.aten

_ALIGNED = 8  # elements: a row that starts off a 16-byte boundary takes kernels that are several times slower
_LINE = 64  # elements in a cache line, to which long rows are padded
# What an unaligned product loses, in the bytes that could be moved meanwhile; and a launch, in the same unit.
_PRODUCTS_A_BYTE, _LAUNCH_BYTES = 64, 10e6


def pad_products(graph: Graph) -> None:
    """Pads with zeros each extent that is the length of a matrix's rows and is not aligned, where that pays."""
    padded: dict[tuple[Node, int, int], Node] = {}  # the backward pass shares these with the forward pass

    def pad(call: Node, matrix: Node, rows: int, columns: int) -> Node:
        if not rows and not columns:
            return matrix
        if flipped := _is_column_major(matrix):
            matrix, rows, columns = _transposed(call, matrix), columns, rows
        while (inner := _under_transpose(matrix)) and (innermost := _under_transpose(inner)):
            matrix = innermost
        if (key := (matrix, rows, columns)) not in padded:
            padded[key] = emit(call, aten.constant_pad_nd.default, matrix, [0, columns, 0, rows])
        return _transposed(call, padded[key]) if flipped else padded[key]

    for call in list(graph.nodes):
        if call.target not in (aten.mm.default, aten.addmm.default, aten.bmm.default):
            continue
        *bias, a, b = call.args
        if not uses_tensor_cores(example(call)) or any(example(each).dim() != 1 for each in bias):
            continue
        (m, k), n = example(a).shape[-2:], example(b).shape[-1]
        more_m = _padding(m) * _is_column_major(a)
        more_k = _padding(k) * (not _is_column_major(a) or _is_column_major(b))
        more_n = _padding(n)
        copied = [each for each, more in ((a, more_m or more_k), (b, more_k or more_n), (call, more_n)) if more]
        traffic = sum(2 * typical_bytes(each) + _LAUNCH_BYTES for each in copied)
        products = math.prod(map(typical, (*example(call).shape, k)))
        if not copied or products < _PRODUCTS_A_BYTE * traffic:
            continue
        if bias and more_n and typical(example(bias[0]).shape[0]) > 1:
            bias = [emit(call, aten.constant_pad_nd.default, bias[0], [0, more_n])]
        operands = pad(call, a, more_m, more_k), pad(call, b, more_k, more_n)
        result = emit(call, call.target, *bias, *operands, **call.kwargs)
        for axis, extent, more in ((-2, m, more_m), (-1, n, more_n)):
            result = emit(call, aten.slice.Tensor, result, axis, 0, extent) if more else result
        if not example(result).is_contiguous():
            result = recomputed(emit(call, aten.clone.default, result, memory_format=torch.contiguous_format))
        call.replace_all_uses_with(result)
        graph.erase_node(call)
    for (matrix, rows, _), wide in padded.items():
        if not rows:
            _share_column_sums(matrix, wide)


def _share_column_sums(matrix: Node, wide: Node) -> None:
    """A bias's gradient sums the padded matrix, so that one loop gives both."""
    for total in list(matrix.users):
        is_column_sum = total.target is aten.sum.dim_IntList and example(matrix).dim() == 2 and total.args[1] == [0]
        if is_column_sum and total > wide:
            sums = emit(total, total.target, wide, *total.args[1:], **total.kwargs)
            total.replace_all_uses_with(emit(total, aten.slice.Tensor, sums, -1, 0, example(matrix).shape[1]))
            total.graph.erase_node(total)


def _padding(extent: int | torch.SymInt) -> int:
    if not isinstance(extent, int) or extent == 1 or extent % _ALIGNED == 0:
        return 0
    return -extent % (_LINE if extent > _LINE * _LINE else _ALIGNED)


def _is_column_major(matrix: Node) -> bool:
    down, across = (isinstance(stride, int) and stride == 1 for stride in example(matrix).stride()[-2:])
    return down and not across


def _under_transpose(matrix: Node) -> Node | None:
    swaps = matrix.target is aten.permute.default and matrix.args[1] in ([1, 0], [0, 2, 1])
    return matrix.all_input_nodes[0] if swaps or matrix.target is aten.t.default else None


def _transposed(call: Node, matrix: Node) -> Node:
    order = [1, 0] if example(matrix).dim() == 2 else [0, 2, 1]
    return _under_transpose(matrix) or emit(call, aten.permute.default, matrix, order)


def widen(call: Node) -> bool:
    """Has `mm` or `bmm` give float32, if its result is only converted to that. Returns whether it did."""
    *views, cast = only_users(call)
    if cast.target is not aten._to_copy.default or not uses_tensor_cores(example(call)):
        return False
    narrow, wide = example(views[-1]), example(cast)
    is_plain = wide.dtype is torch.float32 and wide.device == narrow.device
    if not is_plain or repr((narrow.stride(), narrow.storage_offset())) != repr((wide.stride(), 0)):
        return False
    call.target, call.args = family_of(call).dtype, (*call.args, torch.float32)  # type: ignore[attr-defined]
    with wide.fake_mode:
        whole = torch.empty_like(example(call), dtype=torch.float32)
        for node in views:
            old = example(node)
            node.meta["val"] = whole.as_strided(old.shape, old.stride(), old.storage_offset())
    cast.replace_all_uses_with(views[-1])
    call.graph.erase_node(cast)
    return True


def only_users(call: Node) -> list[Node]:
    """The call, and then each only user, up to the first that is no view."""
    chain = [call]
    while len(chain[-1].users) == 1 and (chain[-1] is call or is_view(chain[-1])):
        chain += chain[-1].users
    return chain
