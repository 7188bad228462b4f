"""Marks values for the backward pass to compute again, where they follow cheaply from what is stored anyway.

PyTorch's minimum cut does not know which values our fusions store. So it would save a norm's normalised input beside
the input itself, and read an activation where the value before it is being read too.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch._functorch.partitioners import must_recompute
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from egfuse.torch.nodes import example, is_random, is_view, writes_in_place
from egfuse.torch.passes.common import is_fused, recomputed
from egfuse.torch.sizes import typical_bytes, typical_elements

aten = torch.ops.aten

_MOST_RECOMPUTED = 24  # ops for one value
_SMALL = 8  # a value of this many times fewer elements, such as a statistic or a weight, costs nothing to save


def recompute_from_stored(joint: Graph, forward_outputs: int) -> None:
    _Recomputer(joint, forward_outputs).run()


def _is_pointwise(node: Node) -> bool:
    is_listed = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is aten._to_copy.default
    is_kept = node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE
    return is_listed and not is_kept and not is_random(node) and is_fused(node)


class _Recipe(NamedTuple):
    ops: set[Node]
    stored: set[Node]  # the values that they read


class _Recomputer:
    def __init__(self, graph: Graph, forward_outputs: int) -> None:
        self.graph, self.nodes = graph, list(graph.nodes)
        self.base: dict[Node, Node] = {}
        for node in self.nodes:
            self.base[node] = self.base[node.all_input_nodes[0]] if is_view(node) else node
        self.operands = {
            node: [self.base[n] for n in node.all_input_nodes if isinstance(example(n), torch.Tensor | tuple | list)]
            for node in self.nodes
        }
        results = [each for each in tree_leaves(self.nodes[-1].args)[:forward_outputs] if isinstance(each, Node)]
        self.forward = {self.base[node] for node in results}
        self.stored = {*self.forward, *(node for node in self.nodes if not is_fused(node))}  # by the forward pass
        self.changed = {base for node in self.nodes if writes_in_place(node) for base in self.operands[node][:1]}
        work = [(position, node) for position, node in enumerate(self.nodes) if self.base[node] is node]
        for _, node in reversed(work):
            self.forward.update(self.operands[node] if node in self.forward else ())
        # A node's slot is the position of the first call of its pass that needs it. A slot will be one fusion.
        self.slot: dict[Node, int] = {}
        needed_in: dict[Node, set[int]] = defaultdict(set)
        for position, node in reversed(work):
            self.slot[node] = min(needed_in[node], default=len(self.nodes)) if is_fused(node) else position
            if len(needed_in[node]) > 1:
                self.stored.add(node)
            for operand in self.operands[node]:
                if (operand in self.forward) == (node in self.forward):
                    needed_in[operand].add(self.slot[node])
                    self.stored.update(() if is_fused(node) else [operand])
        self.stored -= {node for node in self.nodes if must_recompute(node)}

    def _sources(self, value: Node) -> _Recipe | None:
        """How `value` follows from stored values and small ones, if it does."""
        ops, sources, pending = set[Node](), set[Node](), [value]
        while pending:
            if (node := pending.pop()) in self.changed:
                return None
            if node in ops or _SMALL * typical_elements(node) <= typical_elements(value):
                continue
            if node in self.stored and node is not value:
                sources.add(node)
            elif _is_pointwise(node) and len(ops) < _MOST_RECOMPUTED:
                ops.add(node)
                pending += self.operands[node]
            else:
                return None
        return _Recipe(ops, sources) if sources else None

    def run(self) -> None:
        uses = [
            (user, operand, self.base[operand])
            for user in self.slot
            if user not in self.forward and is_fused(user)
            for operand in user.all_input_nodes
            if self.base[operand] in self.forward
        ]
        ways = {value: self._sources(value) for _, _, value in uses}
        read: dict[int, set[Node]] = defaultdict(set)  # by each fusion of the backward pass, in any case
        for user, _, value in uses:
            way = ways[value]
            read[self.slot[user]] |= way.stored if way and value not in self.stored else {value}
        copies: dict[Node, dict[Node, Node]] = defaultdict(dict)
        for user, operand, value in reversed(uses):
            if way := ways[value]:
                ops, sources = way
                if value in self.stored:
                    pays = sources <= read[self.slot[user]]
                else:
                    pays = sum(map(typical_bytes, sources)) <= typical_bytes(value)
                if pays:
                    user.replace_input_with(operand, self._copy(operand, ops, user, copies[value]))

    def _copy(self, node: Node, ops: set[Node], user: Node, copies: dict[Node, Node]) -> Node:
        """It recurses no deeper than `ops` and their views."""
        if self.base[node] not in ops:
            return node
        if node not in copies:
            operands = {each: self._copy(each, ops, user, copies) for each in node.all_input_nodes}
            with self.graph.inserting_before(user):
                copies[node] = recomputed(self.graph.node_copy(node, operands.__getitem__))
        return copies[node]
