"""The copy engine: boxes of a tensor, to and from the panels of shared memory.

A box moves at once. The clocks then keep every thread away from it until a wait shows that it has moved.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from egfuse.codegen import ir
from egfuse.codegen.ir import PANEL_ALIGNMENT
from egfuse.simulator.batch import Access, Array
from egfuse.simulator.clocks import Engine
from egfuse.simulator.layouts import PANEL_WIDTH, swizzle
from egfuse.simulator.phases import Phases
from egfuse.simulator.regions import GlobalMemory, Region
from egfuse.simulator.shared_memory import SharedMemory


@dataclass(frozen=True)
class View:
    """The argument of a tensor map: elements of a region, with the contiguous axis first."""

    region: Region
    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]


def refusal(tensor_map: ir.TensorMap, view: View) -> str | None:
    """Why the driver would not encode this map, or the IR does not allow it."""
    box, itemsize = tensor_map.box, tensor_map.dtype.itemsize
    if not len(box) == len(view.extents) == len(view.strides):
        return f"has a box of {len(box)} axes for a tensor of {len(view.extents)}"
    if (view.region.address + view.offset * itemsize) % 16:
        return "starts at an address that is not a multiple of 16 bytes"
    if not all(1 <= extent <= 1 << 32 for extent in view.extents):
        return f"has the extents {view.extents}, which are not all from 1 to 2**32"
    if view.strides[0] != 1 or any(s * itemsize % 16 or not 0 < s * itemsize < 1 << 40 for s in view.strides[1:]):
        return f"has the strides {view.strides}, which are not 1 and then positive multiples of 16 bytes"
    if tensor_map.written and view.extents[0] * itemsize % 16:
        return f"is written and has rows of {view.extents[0]}, but a box is stored in whole chunks of 16 bytes"
    return None


class CopyEngine:
    """Each method acts for one thread. `start` is the index of the box's panel in shared memory."""

    def __init__(
        self, shared: SharedMemory, phases: Phases, maps: Mapping[ir.TensorMap, tuple[View, GlobalMemory]]
    ) -> None:
        self.batch, self.clocks, self.shared, self.phases, self.maps = shared.batch, phases.clocks, shared, phases, maps
        self.stores: defaultdict[int, list[tuple[Engine, Access]]] = defaultdict(list)  # those pending, by thread

    def load(self, statement: ir.LoadBox, thread: int, start: int, coordinates: list[int], index: int) -> None:
        panel = self._panel("loads a box to", statement.target.memory, statement.map, thread, start)
        tensor, inside = self._tensor("loads a box from", statement.map, thread, coordinates)
        bits = np.zeros(inside.shape, np.uint16)
        if inside.any():
            bits[inside] = self.maps[statement.map][1].read(tensor)[0]
        target = f"{panel.memory.name}[{start}]"
        engine = self.phases.load_box(statement.barriers, thread, index, bits.nbytes, target)
        self.shared.write(panel, bits.reshape(-1, 8).T, partial(self.clocks.write, engine=engine))

    def store(self, statement: ir.StoreBox, thread: int, start: int, coordinates: list[int]) -> None:
        panel = self._panel("stores a box from", statement.source.memory, statement.map, thread, start)
        tensor, inside = self._tensor("stores a box to", statement.map, thread, coordinates)
        if min(coordinates) < 0:
            place = f"{statement.map.name} at {tuple(coordinates)}"
            self.batch.fail("out of bounds", f"{self.batch.describe(thread)} stores a box to {place}, before its start")
        agent = self.clocks.engine(f"a box store of {self.batch.describe(thread)}")
        engine = Engine(np.array([agent]), self.clocks.tick(), self.clocks.known[thread])
        bits = self.shared.read(panel, partial(self.clocks.read, engine=engine))
        if inside.any():
            self.maps[statement.map][1].write(tensor, bits.T.reshape(inside.shape)[inside][None])
        self.stores[thread].append((engine, panel))

    def wait(self, threads: Array, pending: int) -> None:
        for thread in self.stores.keys() & threads.tolist():
            while len(self.stores[thread]) > pending:
                engine, _ = self.stores[thread].pop(0)
                self.clocks.known[thread, engine.agents] = engine.time

    def finish(self) -> None:
        for stores in self.stores.values():
            for _, panel in stores:
                panel.fail("unfinished copy", 0, 0, "and ends without waiting for it")

    def _panel(self, verb: str, memory: ir.Memory, tensor_map: ir.TensorMap, thread: int, start: int) -> Access:
        """The box in shared memory, row after row, in chunks of 8 elements."""
        chunks = swizzle(start + np.arange(0, PANEL_WIDTH * tensor_map.box[1], 8))
        if not isinstance(memory, ir.Shared) or memory.alignment % PANEL_ALIGNMENT or start * 2 % PANEL_ALIGNMENT:
            place = f"{memory.name}[{start}], which need not be at a multiple of {PANEL_ALIGNMENT} bytes"
            self.batch.fail("misaligned", f"{self.batch.describe(thread)} {verb} {place}")
        return Access(self.batch, verb, memory, np.full(len(chunks), thread), chunks, 8)

    def _tensor(self, verb: str, tensor_map: ir.TensorMap, thread: int, coordinates: list[int]) -> tuple[Access, Array]:
        """The elements of the box that are inside the tensor, and which those are."""
        view, _ = self.maps[tensor_map]
        if coordinates[0] % 8:
            place = f"{tensor_map.name} at {tuple(coordinates)}, which is not a multiple of 16 bytes into a row"
            self.batch.fail("misaligned", f"{self.batch.describe(thread)} {verb} {place}")
        indices, inside = np.array(view.offset), np.array(True)
        for first, count, extent, stride in zip(coordinates, tensor_map.box, view.extents, view.strides, strict=True):
            positions = first + np.arange(count)
            indices = np.add.outer(positions * stride, indices)
            inside = np.logical_and.outer((positions >= 0) & (positions < extent), inside)
        starts, memory = indices[inside], ir.Global(tensor_map.name, tensor_map.dtype, tensor_map.written)
        return Access(self.batch, verb, memory, np.full(len(starts), thread), starts, 1, is_box=True), inside
