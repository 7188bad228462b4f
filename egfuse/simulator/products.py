"""The asynchronous products of warpgroups (`wgmma`).

A product is computed when it starts. Its sums are then withheld from the threads' values until they are waited for,
and the clocks keep its panels from being overwritten until then.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from egfuse.codegen import ir
from egfuse.codegen.ir import PANEL_ALIGNMENT
from egfuse.simulator.batch import Access, Array
from egfuse.simulator.clocks import Clocks, Engine
from egfuse.simulator.layouts import PANEL_WIDTH, from_fragments, swizzle, to_fragments
from egfuse.simulator.shared_memory import SharedMemory
from egfuse.simulator.values import Values


@dataclass(frozen=True)
class _Group:
    engine: Engine
    sums: set[ir.Value]
    registers: dict[ir.Operand, Array]  # the operands that are not in shared memory, as they were at the start


class Products:
    """The products of the threads that share `values`."""

    def __init__(self, values: Values, shared: SharedMemory, clocks: Clocks) -> None:
        self.values, self.shared, self.clocks, self.batch = values, shared, clocks, shared.batch
        self.pending: defaultdict[int, list[_Group]] = defaultdict(list)  # by the first thread of the warpgroup

    def start(self, products: tuple[ir.GroupProduct, ...], threads: Array) -> None:
        values, clocks = self.values, self.clocks
        for group in self.batch.groups(threads, 128, "StartProducts"):
            agents = [clocks.engine(f"a product of {self.batch.describe_warp(first)}") for first in group[::32]]
            engine = Engine(np.array(agents), clocks.converge(group), clocks.known[group].min(axis=0))
            columns = slice(group[0] - values.first, group[-1] + 1 - values.first)
            totals: dict[ir.Value, Array] = {}
            for product in products:
                sums = product.sums
                if isinstance(product.a, ir.Panels):
                    a = self._matrix(product.a, 64, group, engine)
                else:
                    a = from_fragments(values.pick(product.a, group).astype(np.float32)).reshape(64, 16)
                total = a @ self._matrix(product.b, 2 * sums.width, group, engine).T
                held = values.withhold(sums)
                if product.adds:
                    total += totals[sums] if sums in totals else from_fragments(held[:, columns]).reshape(64, -1)
                totals[sums] = total
            for sums, total in totals.items():
                values.withheld[sums][:, columns] = to_fragments(total.reshape(4, 16, -1))
            registers = {p.a: values.get(p.a) for p in products if not isinstance(p.a, ir.Panels)}
            self.pending[int(group[0])].append(_Group(engine, set(totals), registers))

    def wait(self, pending: int, sums: tuple[ir.Value, ...], threads: Array) -> None:
        for group in self.batch.groups(threads, 128, "WaitProducts"):
            self.clocks.converge(group)
            groups, thread = self.pending[int(group[0])], self.batch.describe(group[0])
            while len(groups) > pending:
                done = groups.pop(0)
                self.clocks.known[group, done.engine.agents.repeat(32)] = done.engine.time
                for operand, held in done.registers.items():
                    if isinstance(operand, ir.Value) and self.values.get(operand) is not held:
                        self.batch.fail("early reuse", f"{thread} changes {operand.name} while a product may read it")
        in_flight = {value for groups in self.pending.values() for group in groups for value in group.sums}
        for value in sums:
            if value not in in_flight:
                self.values.release(value)

    def finish(self) -> None:
        for thread, groups in self.pending.items():
            if groups:
                names = ", ".join(sorted(value.name for value in groups[0].sums))
                self.batch.fail("unfinished product", f"{self.batch.describe(thread)} ends with no wait for {names}")

    def _matrix(self, panels: ir.Panels, extent: int, group: Array, engine: Engine) -> Array:
        """An operand in float32, with `extent` rows and the 16 steps of the summed axis as its columns."""
        memory, stride = panels.address.memory, panels.stride
        indices = self.values.pick(panels.address.index, group)[0]
        if (differs := indices != indices[0]).any():
            first, other = self.batch.describe(group[0]), self.batch.describe(group[differs.argmax()])
            self.batch.fail("divergence", f"{first} and {other} disagree on where a product reads {memory.name}")
        start = int(indices[0]) + panels.address.offset
        if (reason := _misalignment(memory, start, stride, extent)) is not None:
            self.batch.fail(
                "misaligned", f"{self.batch.describe(group[0])} multiplies {memory.name}[{start}], {reason}"
            )
        if stride is None:
            chunks = np.add.outer(np.arange(extent) * PANEL_WIDTH, (0, 8))
        else:
            panel, column = np.divmod(np.arange(0, extent, 8), PANEL_WIDTH)
            chunks = np.add.outer(np.arange(16) * PANEL_WIDTH, panel * stride + column)
        starts = swizzle(start + chunks.ravel())
        access = Access(self.batch, "multiplies", memory, np.full(len(starts), group[0]), starts, 8)
        bits = self.shared.read(access, partial(self.clocks.read, engine=engine))
        elements = bits.view(memory.dtype.numpy).astype(np.float32).T
        return elements.reshape(extent, 16) if stride is None else elements.reshape(16, extent).T


def _misalignment(memory: ir.Memory, start: int, stride: int | None, extent: int) -> str | None:
    """Why no matrix descriptor stands for this operand."""
    if not isinstance(memory, ir.Shared) or memory.alignment % PANEL_ALIGNMENT:
        return f"whose array need not start at a multiple of {PANEL_ALIGNMENT} bytes"
    row, column = divmod(start, PANEL_WIDTH)
    if row % 8:
        return "whose row is not a multiple of 8"
    if column % 16 or (stride is not None and column and column + extent > PANEL_WIDTH):
        return f"from the column {column} of its panel"
    if stride is not None and extent > PANEL_WIDTH and (stride < 0 or stride * 2 % PANEL_ALIGNMENT):
        return f"whose panels are {stride} elements apart, which is not a multiple of {PANEL_ALIGNMENT} bytes"
    return None
