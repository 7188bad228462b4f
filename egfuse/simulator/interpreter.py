"""Runs each statement for many threads at once: a batch of blocks, or under `Roles` a warpgroup.

Inactive threads compute too, but touch no memory and no variable. A program is a generator, which yields where it may
have to wait for other threads.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import assert_never

import numpy as np

from egfuse.codegen import ir
from egfuse.ir.dtypes import convert
from egfuse.ir.ops import OPS
from egfuse.simulator import layouts, roles
from egfuse.simulator.batch import Access, Array, Batch, Wait
from egfuse.simulator.boxes import CopyEngine, View
from egfuse.simulator.clocks import Clocks
from egfuse.simulator.phases import Phases
from egfuse.simulator.products import Products
from egfuse.simulator.races import Epochs
from egfuse.simulator.regions import GlobalMemory
from egfuse.simulator.shared_memory import SharedMemory
from egfuse.simulator.values import Values, from_bits, to_bits, uniform
from egfuse.support.lazy import cached_property

_ELECTED_LANE = 5  # not 0, so that a kernel fails here if it takes the two for the same


@dataclass
class _Hardware:
    """What all threads of a batch share. Clocks, and the units that keep them, are made for kernels that need them."""

    batch: Batch
    globals: Mapping[ir.Memory, GlobalMemory]
    maps: Mapping[ir.TensorMap, tuple[View, GlobalMemory]]
    has_clocks: bool

    @cached_property
    def shared(self) -> SharedMemory:
        return SharedMemory(self.batch, self.clocks if self.has_clocks else Epochs(self.batch))

    @cached_property
    def clocks(self) -> Clocks:
        return Clocks(self.batch)

    @cached_property
    def phases(self) -> Phases:
        return Phases(self.clocks)

    @cached_property
    def copy_engine(self) -> CopyEngine:
        return CopyEngine(self.shared, self.phases, self.maps)


def run_batches(
    batches: Iterable[Batch],
    scalars: Mapping[ir.Operand, Array],
    memories: Mapping[ir.Memory, GlobalMemory],
    maps: Mapping[ir.TensorMap, tuple[View, GlobalMemory]],
    has_clocks: bool,
) -> None:
    # Each batch is freed only once the next is made. Otherwise malloc returns all its pages, and faults them in again.
    for batch in batches:
        hardware = _Hardware(batch, memories, maps, has_clocks)
        interpreter = _Interpreter(hardware, Values(batch, 0, batch.size, scalars))
        roles.interleave(batch, [interpreter.program(batch.kernel.body)])
        hardware.shared.finish()
        if has_clocks:
            hardware.copy_engine.finish()
            hardware.phases.finish()


class _Interpreter:
    """`active` has a flag for each thread of `values`, and `threads` are numbers in the batch."""

    def __init__(self, hardware: _Hardware, values: Values) -> None:
        self.hardware, self.values = hardware, values
        self.batch, self.globals, self.shared = hardware.batch, hardware.globals, hardware.shared
        self.all_active = np.ones(values.size, bool)
        self.everyone = self.batch.everyone[values.first : values.first + values.size]

    @cached_property
    def products(self) -> Products:
        return Products(self.values, self.shared, self.hardware.clocks)

    def narrow(self, active: Array, condition: Array) -> Array | None:
        """The active threads in which `condition` holds: `active` itself if that is all, and None if it is none."""
        if condition.all():
            return active
        narrowed = active & condition
        return narrowed if narrowed.any() else None

    def threads(self, active: Array, mask: ir.Operand | None = None) -> Array:
        unmasked = active if mask is None else self.narrow(active, self.values.get(mask)[0])
        if unmasked is None:
            return self.everyone[:0]
        return self.everyone if unmasked is self.all_active else self.everyone[unmasked]

    def in_batch(self, active: Array) -> Array:
        """A flag for each thread of the batch."""
        if len(active) == self.batch.size:
            return active
        flags = np.zeros(self.batch.size, bool)
        flags[self.everyone] = active
        return flags

    def warps(self, active: Array, what: str) -> Array:
        """The active threads, at a statement that the lanes of a warp run together."""
        threads = self.threads(active)
        if active is not self.all_active:
            self.batch.groups(threads, 32, what)
        if self.hardware.has_clocks:
            self.hardware.clocks.converge(threads)
        return threads

    def starts(self, address: ir.Address, threads: Array) -> Array:
        starts: Array = self.values.pick(address.index, threads)[0].astype(np.int64) + address.offset
        return starts

    def access(self, verb: str, address: ir.Address, threads: Array, width: int) -> Access:
        return Access(self.batch, verb, address.memory, threads, self.starts(address, threads), width)

    def program(self, body: tuple[ir.Statement, ...]) -> Iterator[Wait]:
        yield from self.run(body, self.all_active)
        if self.hardware.has_clocks:
            self.products.finish()

    def run(self, body: tuple[ir.Statement, ...], active: Array) -> Iterator[Wait]:
        values, arrays, get, batch = self.values, self.values.arrays, self.values.get, self.batch
        for statement in body:
            match statement:
                case ir.Let(result, op, operands):
                    value = np.asarray(OPS[op].numpy(*map(get, operands)), result.dtype.numpy)
                    arrays[result] = value if len(value) == result.width else value.repeat(result.width, axis=0)
                case ir.Pack(result, picks):
                    rows = [get(operand)[element] for operand, element in picks]
                    packed = arrays[result] = np.empty((len(rows), max(map(len, rows))), result.dtype.numpy)
                    for element, row in enumerate(rows):
                        packed[element] = row
                case ir.Convert(result, operand, bitwise):
                    value = get(operand)
                    arrays[result] = (
                        from_bits(to_bits(value), result.dtype) if bitwise else convert(value, result.dtype)
                    )
                case ir.Load() | ir.Store() | ir.Put() | ir.Report() | ir.Prefetch():
                    self.access_memory(statement, self.threads(active, statement.mask))
                case ir.Declare(result, initial):
                    values.require_settled(result, "early reuse", "declares")
                    arrays[result] = get(initial)
                case ir.Assign(target, operand):
                    values.require_settled(target, "early reuse", "assigns to")
                    value = get(operand)
                    arrays[target] = value if active is self.all_active else np.where(active, value, arrays[target])
                case ir.Shuffle(result, operand, distance):
                    self.warps(active, f"the shuffle {result.name}")
                    others = batch.everyone[: values.size] ^ distance
                    arrays[result] = values.pick(operand, self.everyone).take(others, axis=1)
                case ir.If(condition, inner):
                    if (taken := self.narrow(active, get(condition)[0])) is not None:
                        yield from self.run(inner, taken)
                case ir.For(counter, count, inner):
                    counts, step = get(count)[0], 0
                    while (looping := self.narrow(active, step < counts)) is not None:
                        arrays[counter] = np.full((1, 1), step, counter.dtype.numpy)
                        yield from self.run(inner, looping)
                        step += 1
                case ir.Position(result, of):
                    position = batch.block + batch.first_block if of == "block" else batch.thread
                    if of == "warp":
                        self.warps(active, f"the warp's number {result.name}")
                        position = position // 32
                    arrays[result] = position[self.everyone].astype(np.int32)[None]
                case ir.Barrier():
                    self.shared.barrier(self.in_batch(active))
                case ir.Copy():
                    self.copy(statement, active)
                case ir.CommitCopies():
                    self.shared.commit_copies(self.in_batch(active))
                case ir.WaitCopies(pending):
                    self.shared.wait_copies(self.in_batch(active), pending)
                case ir.OpenMailboxes(mailboxes):
                    self.shared.open_mailboxes(self.in_batch(active), mailboxes)
                case ir.JoinCluster():
                    self.shared.join_cluster(self.in_batch(active))
                case ir.Send(address, rank, operand):
                    threads = self.threads(active)
                    ranks, bits = values.pick(rank, threads)[0], to_bits(values.pick(operand, threads))
                    self.shared.send(self.access("sends to", address, threads, 1), ranks, bits)
                case ir.Receive(mailbox):
                    yield from self.shared.receive(self.in_batch(active), mailbox)
                case ir.WarpProduct(result, a, b, addend):
                    self.warps(active, f"the product {result.name}")
                    arrays[result] = layouts.warp_product(*(values.pick(x, self.everyone) for x in (a, b, addend)))
                case ir.LoadFragment() | ir.StoreFragment():
                    self.move_fragment(statement, self.warps(active, f"a fragment of {statement.address.memory.name}"))
                case ir.WarpBarrier():
                    self.hardware.clocks.join(self.warps(active, "a warp's barrier").reshape(-1, 32))
                case ir.Elect(result):
                    self.warps(active, f"the election {result.name}")
                    arrays[result] = (self.everyone % 32 == _ELECTED_LANE)[None]
                case ir.Arrive(barriers, index, mask, expected_bytes):
                    if len(threads := self.threads(active, mask)):
                        self.hardware.phases.arrive(barriers, threads, values.pick(index, threads)[0], expected_bytes)
                case ir.WaitPhase(barriers, index, parity):
                    threads = self.threads(active)
                    indices, parities = values.pick(index, threads)[0], values.pick(parity, threads)[0]
                    yield from self.hardware.phases.wait(barriers, threads, indices, parities)
                case ir.LoadBox() | ir.StoreBox():
                    self.move_boxes(statement, active)
                case ir.WaitBoxes(pending):
                    self.hardware.copy_engine.wait(self.threads(active), pending)
                case ir.AsyncFence():
                    self.hardware.clocks.fence(self.threads(active))
                case ir.StartProducts(products):
                    self.products.start(products, self.threads(active))
                case ir.WaitProducts(pending, sums):
                    self.products.wait(pending, sums, self.threads(active))
                case ir.Roles():
                    self.divide(statement)
                case ir.Comment() | ir.Pin():
                    pass
                case _:
                    assert_never(statement)

    def divide(self, statement: ir.Roles) -> None:
        """Producers run first, so that a read that lacks its wait meets the box, and is reported as such."""
        parts = sorted(roles.parts(self.batch, statement.roles), key=lambda part: roles.multiplies(part[0]))
        programs = [
            _Interpreter(self.hardware, self.values.part(first, size)).program(role.body) for role, first, size in parts
        ]
        roles.interleave(self.batch, programs)

    def access_memory(self, statement: ir.Load | ir.Store | ir.Put | ir.Report | ir.Prefetch, threads: Array) -> None:
        values = self.values
        if not len(threads):
            if isinstance(statement, ir.Load):
                values.arrays[statement.result] = uniform(0, statement.result.dtype, statement.result.width)
            return

        def access(verb: str, width: int) -> Access:
            return self.access(verb, statement.address, threads, width)

        match statement:
            case ir.Load(result, address):
                bits = self.globals.get(address.memory, self.shared).read(access("reads", result.width))
                values.arrays[result] = from_bits(values.spread(bits, threads), result.dtype)
            case ir.Store(address, value):
                bits = to_bits(values.pick(value, threads))
                self.globals.get(address.memory, self.shared).write(access("writes", value.width), bits)
            case ir.Put(address, value, _, str(op)):
                how = access("adds to" if op == "add" else "combines with", value.width)
                self.globals[address.memory].combine(how, op, values.pick(value, threads))
            case ir.Put(address, value):
                bits = to_bits(values.pick(value, threads))
                self.globals[address.memory].write(access("puts to", value.width), bits, is_put=True)
            case ir.Report(address):
                self.globals[address.memory].write(access("reports to", 1), np.ones(1), is_put=True)
            case ir.Prefetch(address) if self.batch.kernel.threads > 1:
                self.globals[address.memory].prefetch(access("prefetches", 1))

    def copy(self, statement: ir.Copy, active: Array) -> None:
        source, width = statement.source, statement.width
        if len(threads := self.threads(active, statement.mask)):
            bits = self.globals[source.memory].read(self.access("copies from", source, threads, width))
        else:
            bits = np.zeros((width, 0), f"u{source.memory.dtype.itemsize}")
        if statement.fills:
            bits, threads = self.values.spread(bits, threads)[:, active], self.threads(active)
        if len(threads):
            self.shared.start_copy(self.access("copies to", statement.target, threads, width), bits)

    def move_fragment(self, statement: ir.LoadFragment | ir.StoreFragment, threads: Array) -> None:
        """Each lane accesses the four pairs of elements that it holds."""
        verb = "loads a fragment from" if isinstance(statement, ir.LoadFragment) else "stores a fragment to"
        rows = self.access(verb, statement.address, threads, 8)
        rows.locate(0, 0, self.shared.storage[rows.memory].size)
        pairs = replace(rows, threads=np.tile(threads, 4), starts=layouts.held_pairs(rows.starts).ravel(), width=2)
        if isinstance(statement, ir.LoadFragment):
            bits = self.shared.read(pairs, partial(self.hardware.clocks.read, by_warps=True))
            bits = bits.reshape(2, 4, -1).swapaxes(0, 1).reshape(8, -1)
            bits = layouts.transpose_matrices(bits) if statement.transposed else bits
            self.values.arrays[statement.result] = from_bits(self.values.spread(bits, threads), statement.result.dtype)
        else:
            bits = to_bits(self.values.pick(statement.value, threads))
            self.shared.write(pairs, bits.reshape(4, 2, -1).swapaxes(0, 1).reshape(2, -1))

    def move_boxes(self, statement: ir.LoadBox | ir.StoreBox, active: Array) -> None:
        engine, pick = self.hardware.copy_engine, self.values.pick
        mask = statement.mask if isinstance(statement, ir.StoreBox) else None
        for thread in self.threads(active, mask)[:, None]:
            coordinates = [pick(coordinate, thread).item() for coordinate in statement.coordinates]
            if isinstance(statement, ir.StoreBox):
                engine.store(statement, thread.item(), self.starts(statement.source, thread).item(), coordinates)
            else:
                start, index = self.starts(statement.target, thread).item(), pick(statement.index, thread).item()
                engine.load(statement, thread.item(), start, coordinates, index)
