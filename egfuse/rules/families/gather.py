"""A gather is an indirect view, and moves through pointwise ops to the load."""

from egfuse.graph import functions as eg
from egfuse.graph.tensor import Tensor
from egfuse.rules.definition import Rewrite, Rewrites, rule
from egfuse.rules.language.attributes import Extent, Map
from egfuse.rules.language.maps import (
    compose_picked,
    compose_picking,
    ignores_pick,
    is_broadcast,
    is_smaller,
    is_squeeze,
)
from egfuse.rules.language.primitives import gather, view
from egfuse.rules.language.variables import Binary, Constant, Unary


@rule
def gather_through_pointwise(
    unary: Unary, binary: Binary, x: Tensor, y: Tensor, z: Tensor, picks: Tensor, m: Map, n: Extent
) -> Rewrites:
    """Apply the op to the few elements picked, so that its whole result need never be stored."""
    for op, operands in (unary, [x]), (binary, [x, y]), (eg.where, [x, y, z]):
        picked = [gather(operand, picks, m, n) for operand in operands]
        yield gather(op(*operands), picks, m, n), op(*picked), is_smaller(m.shape, x.shape), n > 0


@rule
def gather_of_view(x: Tensor, inner: Map, picks: Tensor, m: Map, n: Extent) -> Rewrite:
    both = compose_picked(inner, m, n)
    return gather(view(x, inner), picks, m, n), gather(x, picks, both, n), ~ignores_pick(both)


@rule
def view_of_gather(x: Tensor, picks: Tensor, m: Map, n: Extent, outer: Map) -> Rewrite:
    """Not for a view that would repeat the indirect loads, or that only adds or drops unit axes."""
    moved = gather(x, view(picks, outer), compose_picking(m, outer, n), n)
    idle = is_smaller(m.shape, outer.shape) | is_broadcast(outer, m.shape) | is_squeeze(outer, m.shape)
    return view(gather(x, picks, m, n), outer), moved, ~idle


@rule
def gather_of_constant(c: Constant, picks: Tensor, m: Map, n: Extent) -> Rewrite:
    return gather(c, picks, m, n), c, n > 0


@rule
def gather_of_invariant(x: Tensor, inner: Map, picks: Tensor, m: Map, n: Extent) -> Rewrites:
    """Along a broadcast axis every pick finds the same element."""
    both = compose_picked(inner, m, n)
    yield gather(x, picks, m, n), view(x, m), ignores_pick(m), n > 0
    yield gather(view(x, inner), picks, m, n), view(x, both), ignores_pick(both), n > 0
