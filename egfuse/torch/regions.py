"""Cuts an ATen graph into regions that egfuse compiles, between the calls that PyTorch runs.

The calls keep their order, and slot `k` is the gap before call `k`. Each fusible node gets a slot between those
of its operands and of its users, and the nodes of one slot are one region, so no region can depend on itself.

Views belong to no slot. One that a region reads is repeated inside it; one that a call reads, or that the graph
returns, is taken from its base, which is stored. So views keep their aliasing, and cost no kernel.

An argument's new value is written back by a region, as soon as nothing more needs the old one. What needs the new
value after that finds it in the argument, so a cache that is scattered into is never copied.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from egfuse.torch.extremes import compared_with_their_extremes, products_under_maxima
from egfuse.torch.nodes import (
    device_of,
    example,
    examples,
    is_costly,
    is_item,
    is_update,
    is_view,
    with_views,
    writes_in_place,
)
from egfuse.torch.sizes import Sizes

_MOST_RECOMPUTED = 24  # ops in a chain that a later region may repeat
_SIBLING_REACH = 4  # calls that work may move back over; its results are held for that long
_SMALL_READS = 1.1  # a recomputed value may read this many times its own bytes: room for a bias or a statistic


@dataclass(frozen=True)
class _Cheap:
    """A value that costs less to compute again than to store and load."""

    reads: frozenset[Node]  # the values that it is computed from, which are not cheap themselves
    depth: int


@dataclass(frozen=True)
class Region:
    device: torch.device
    inputs: tuple[Node, ...]
    nodes: tuple[Node, ...]  # in the graph's order
    outputs: tuple[Node, ...]  # never views
    in_arguments: tuple[tuple[Node, Node], ...] = ()  # other results, and the updated argument that holds each


def cut(graph: Graph, fusible: Collection[Node], sizes: Sizes) -> list[Region | Node]:
    """The regions and the calls, in the order to run them. Views and sizes are left for their users to take."""
    return _Cutter(graph, fusible, sizes).steps()


def is_size(node: Node, sizes: Sizes) -> bool:
    """Whether the node's value follows from the sizes of the graph's arguments."""
    return isinstance(value := example(node), torch.SymInt) and sizes.convert(value) is not None


def update_refusal(node: Node) -> str | None:
    """Why the write of an argument cannot be part of a region."""
    if any(user.op != "output" for user in node.users):
        return "its result is read"
    readers = [user for alias in with_views(node.all_input_nodes[0]) for user in alias.users]
    if any(examples(reader) and device_of(reader) != device_of(node) for reader in readers):
        return "another device reads the old value"
    return None


def _may_alias(call: Node) -> bool:
    """Whether a call's operands may be read after it: through its result, by a collective, or by the graph's caller."""
    schema = getattr(call.target, "_schema", None)
    return schema is None or "c10d" in schema.name or any(result.alias_info for result in schema.returns)


class _Cutter:
    def __init__(self, graph: Graph, fusible: Collection[Node], sizes: Sizes) -> None:
        self.fusible, self.sizes = fusible, sizes
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self.base: dict[Node, Node] = {}
        self.operands: dict[Node, list[Node]] = {}  # seen through views
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self.calls: list[Node] = []  # the last is the graph's output
        self.work: list[Node] = []
        self.slot: dict[Node, int] = {}
        self.writes_before: dict[Node, int] = {}
        self.writes: list[int] = []  # the slots of the calls that write in place
        for node in graph.nodes:
            self.writes_before[node] = len(self.writes)
            if is_size(node, sizes):
                continue
            self.operands[node] = [self.base[operand] for operand in self._inputs(node)]
            self.base[node] = self.operands[node][0] if node in fusible and is_view(node) else node
            if self.base[node] is not node or node.op in ("placeholder", "get_attr"):
                continue
            for operand in self.operands[node]:
                self.users[operand].append(node)
            if node in fusible:
                self.work.append(node)
            else:
                self.slot[node] = len(self.calls)
                if writes_in_place(node):
                    self.writes.append(len(self.calls))
                self.calls.append(node)
        self._place()
        self._join_siblings()
        self.updates = {self.operands[node][0]: node for node in self.work if is_update(node)}  # by argument
        self._delay_updates()
        self.cheap = self._find_cheap(compared_with_their_extremes(graph) | products_under_maxima(graph))

    def _inputs(self, node: Node) -> list[Node]:
        return [operand for operand in node.all_input_nodes if not is_size(operand, self.sizes)]

    def _shrinks(self, node: Node) -> bool:
        return any(self.sizes.elements(operand) > self.sizes.elements(node) for operand in self._inputs(node))

    def _earliest(self, node: Node, among: Collection[Node]) -> int:
        """The first slot after those operands of `node` that are `among` these, and after the last write in place."""
        ready = [self.slot[o] + (o not in self.fusible) for o in self.operands[node] if o in self.slot and o in among]
        return max([0, *ready, *(slot + 1 for slot in self.writes[: self.writes_before[node]][-1:])])

    def _latest(self, node: Node, users: Iterable[Node]) -> int:
        """The last slot before `users`, and before the next write in place, which may change what `node` reads."""
        return min([*(self.slot[user] for user in users), *self.writes[self.writes_before[node] :][:1]])

    def _place(self) -> None:
        output = self.calls[-1]
        # What a call needs is computed just before it: so nothing is held for long, and producers meet their users.
        for node in reversed(self.work):
            if users := [u for u in self.users[node] if u in self.slot and u is not output and not writes_in_place(u)]:
                self.slot[node] = self._latest(node, users)
        # The rest only leads to results (a weight's gradient, say), and joins the first region that has its operands.
        rest = [node for node in self.work if node not in self.slot]
        occupied = sorted(
            {self.slot[node] for node in self.work if node in self.slot} | {self.slot[output], *self.writes}
        )
        for node in rest:
            self.slot[node] = occupied[bisect_left(occupied, self._earliest(node, self.operands[node]))]
        for node in reversed(rest):
            if self.users[node] and output not in self.users[node] and not (is_item(node) or self._shrinks(node)):
                self.slot[node] = self._latest(node, self.users[node])
        for node in filter(is_item, self.work):
            self.slot[node] = self.slot[self.operands[node][0]]

    def _groups(self) -> list[dict[Node, None]]:
        """The sets of nodes that are connected within one slot, in the order of the slots."""
        groups: list[dict[Node, None]] = []
        seen: set[Node] = set()
        for first in sorted(self.work, key=self.slot.__getitem__):
            if first not in seen:
                groups.append({})
                pending = [first]
                while pending:
                    if (node := pending.pop()) not in seen:
                        seen.add(node)
                        groups[-1][node] = None
                        near = (*self.operands[node], *self.users[node])
                        pending += [n for n in near if n in self.fusible and self.slot[n] == self.slot[first]]
        return groups

    def _join_siblings(self) -> None:
        """Moves work a little earlier, to a region that reads the same operands, if they outweigh its results."""
        for group in self._groups():
            slot = self.slot[next(iter(group))]
            reads = dict.fromkeys(operand for node in group for operand in self.operands[node] if operand not in group)
            results = sum(
                self.sizes.bytes(node) for node in group if any(user not in group for user in self.users[node])
            )
            shared: Counter[int] = Counter()
            for operand in reads:
                for other in {self.slot[user] for user in self.users[operand] if user in self.fusible}:
                    shared[other] += self.sizes.bytes(operand)
            earliest = max(slot - _SIBLING_REACH, *(self._earliest(node, reads) for node in group))
            best = max(range(earliest, slot), key=shared.__getitem__, default=None)
            if best is not None and shared[best] >= max(1, results):
                self.slot.update(dict.fromkeys(group, best))

    def _delay_updates(self) -> None:
        """Moves each write of an argument after the last read of its old value. Reads in the same region come first."""
        pending = list(self.updates.items())
        for argument, update in pending:
            for reader in self.users[argument]:
                is_call = reader not in self.fusible
                after = len(self.calls) if is_call and _may_alias(reader) else self.slot[reader] + is_call
                if (slot := min(after, self._latest(update, self.calls[-1:]))) > self.slot[update]:
                    self.slot[update] = slot
                    # The new value may be another argument's old one.
                    pending += [
                        (read, self.updates[read]) for read in self.operands[update][1:] if read in self.updates
                    ]

    def _layout(self, node: Node) -> tuple[object, ...]:
        tensor = example(node)
        return tensor.dtype, tensor.device, *map(self.sizes.convert_all, (tensor.shape, tensor.stride()))

    def _holder(self, node: Node) -> Node | None:
        """The argument that `node` is written into by its own region, if that can stand for it from then on."""
        for update in filter(is_update, node.users):
            if update not in self.fusible or self.slot[update] != self.slot[node]:
                continue
            argument = self.operands[update][0]
            calls = [user for user in self.users[node] if user not in self.fusible]
            if self._layout(node) == self._layout(argument) and not any(map(_may_alias, calls)):
                return argument
        return None

    def _find_cheap(self, computed_once: Collection[Node]) -> dict[Node, _Cheap]:
        cheap: dict[Node, _Cheap] = {}
        for node in self.work:
            if node in computed_once or is_costly(node) or not self.updates.keys().isdisjoint(self.operands[node]):
                continue
            if isinstance(example(node), torch.Tensor) and not is_item(node) and not self._shrinks(node):
                below = [cheap.get(operand, _Cheap(frozenset([operand]), 0)) for operand in self.operands[node]]
                reads = frozenset[Node]().union(*(each.reads for each in below))
                depth = 1 + max((each.depth for each in below), default=0)
                reads_little = sum(map(self.sizes.bytes, reads)) <= _SMALL_READS * self.sizes.bytes(node)
                if (reads_little or example(node).dim() == 0) and depth <= _MOST_RECOMPUTED:
                    cheap[node] = _Cheap(reads, depth)
        return cheap

    def steps(self) -> list[Region | Node]:
        stored: dict[tuple[int, bool], dict[Node, None]] = defaultdict(dict)

        def store(nodes: Iterable[Node]) -> None:
            for node in nodes:
                if node in self.fusible:
                    stored[self.slot[node], device_of(node).type == "cpu"][node] = None

        for call in self.calls:
            store(self.operands[call])
        store(self.updates.values())
        steps: list[Region | Node] = []
        for slot, call in reversed(list(enumerate(self.calls))):
            steps.append(call)
            # Numbers on the host may feed a device's region, so they are computed first.
            for on_host in (False, True):
                by_device = defaultdict(list)
                for node in sorted(stored[slot, on_host], key=self.position.__getitem__):
                    by_device[device_of(node)].append(node)
                for outputs in by_device.values():
                    steps.append(region := self._grow(outputs, slot, stored))
                    store(self.base[node] for node in region.inputs)
        return steps[::-1]

    def _grow(self, outputs: list[Node], slot: int, stored: dict[tuple[int, bool], dict[Node, None]]) -> Region:
        device = device_of(outputs[0])

        def belongs(node: Node, user: Node) -> bool:
            if node not in self.fusible:
                return False
            if is_view(node):  # an element of a vector on the host is taken there, and passed by value
                return device_of(node) == device or example(self.base[node]).dim() == 0
            if (self.slot[node], device_of(node)) == (slot, device):
                return True
            if node not in self.cheap or self.writes_before[node] != bisect_left(self.writes, slot):
                return False
            if not (reads := self.cheap[node].reads) or device_of(node) != device:
                return all(tensor.dim() == 0 for leaf in reads for tensor in examples(leaf))
            is_stored = node in stored[self.slot[node], device.type == "cpu"]
            return not is_stored and self.sizes.elements(user) <= self.sizes.elements(node)

        inside = dict.fromkeys(outputs)
        pending = [(node, node) for node in outputs]  # a node, and its nearest user that is no view
        while pending:
            node, user = pending.pop()
            for operand in self._inputs(node):
                if operand not in inside and belongs(operand, user):
                    inside[operand] = None
                    pending.append((operand, user if is_view(operand) else operand))
        nodes = sorted(inside, key=self.position.__getitem__)
        inputs = dict.fromkeys(operand for node in nodes for operand in self._inputs(node) if operand not in inside)
        held = {node: argument for node in outputs if (argument := self._holder(node))}
        held |= {node: self.operands[node][0] for node in filter(is_update, outputs)}
        returned = tuple(node for node in outputs if node not in held)
        return Region(device, tuple(inputs), tuple(nodes), returned, tuple(held.items()))
