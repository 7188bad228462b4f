"""Runs each statement for thousands of threads at once.

A value is an array with a row for each element and a column for each thread, or one column if all threads agree.
Inactive threads compute too, but touch no memory and no variable.
"""

from collections.abc import Mapping, Sequence
from typing import assert_never

import numpy as np

from egfuse.codegen import ir
from egfuse.ir.dtypes import DType, Number, bool_, convert
from egfuse.ir.ops import OPS
from egfuse.simulator.batch import Access, Array, Batch
from egfuse.simulator.faults import SimulationError
from egfuse.simulator.regions import GlobalMemory, Region
from egfuse.simulator.shared_memory import SharedMemory

# Enough threads to hide the cost of a NumPy call; few enough that the values and race records of a batch stay small.
_BATCH_THREADS = 1 << 13
_BATCH_SHARED_ELEMENTS = 1 << 20


def simulate(kernel: ir.Kernel, blocks: int, arguments: Sequence[Region | Number]) -> None:
    """Runs one launch of a verified kernel. Raises `SimulationError` at the first fault."""
    if blocks < 0 or blocks % kernel.cluster:
        raise SimulationError("launch", kernel.name, f"{blocks} blocks do not make clusters of {kernel.cluster}")
    scalars, memories = _bind(kernel, arguments)
    shared_elements = sum(memory.size for memory in kernel.shared)
    fitting = min(_BATCH_THREADS // kernel.threads, _BATCH_SHARED_ELEMENTS // max(shared_elements, 1))
    step = max(fitting // kernel.cluster, 1) * kernel.cluster
    with np.errstate(all="ignore"):
        for first in range(0, blocks, step):
            interpreter = _Interpreter(Batch(kernel, first, min(step, blocks - first)), scalars, memories)
            interpreter.run(kernel.body, interpreter.all_active)
            interpreter.shared.finish()


def _bind(
    kernel: ir.Kernel, arguments: Sequence[Region | Number]
) -> tuple[dict[ir.Operand, Array], dict[ir.Memory, GlobalMemory]]:
    if len(arguments) != len(kernel.parameters):
        raise SimulationError("launch", kernel.name, f"{len(arguments)} arguments for {len(kernel.parameters)}")
    scalars: dict[ir.Operand, Array] = {}
    regions: dict[ir.Global, Region] = {}
    for parameter, argument in zip(kernel.parameters, arguments, strict=True):
        if isinstance(parameter, ir.Value) and not isinstance(argument, Region):
            scalars[parameter] = _uniform(parameter.dtype.to_bits(argument), parameter.dtype, 1)
        elif isinstance(parameter, ir.Global) and isinstance(argument, Region) and argument.dtype is parameter.dtype:
            regions[parameter] = argument
        else:
            wanted = f"{'a number' if isinstance(parameter, ir.Value) else 'a region'} of {parameter.dtype}"
            raise SimulationError("launch", kernel.name, f"{parameter.name} must be {wanted}")

    written = {region: parameter.name for parameter, region in regions.items() if parameter.written}
    for region, name in written.items():
        region.last_writer = kernel.name, name
        for parameter, other in regions.items():
            if region.members is not None and other.members is not None:
                continue  # each may lie in the gaps of the other
            if other is not region and max(region.first_byte, other.first_byte) < min(region.end_byte, other.end_byte):
                raise SimulationError("launch", kernel.name, f"{name} is written, and overlaps {parameter.name}")
    memories = {region: GlobalMemory(region, region in written) for region in regions.values()}
    return scalars, {parameter: memories[region] for parameter, region in regions.items()}


def _uniform(bits: int, dtype: DType, width: int) -> Array:
    return _from_bits(np.full((width, 1), bits, f"u{dtype.itemsize}"), dtype)


def _from_bits(bits: Array, dtype: DType) -> Array:
    return bits.astype(bool) if dtype is bool_ else bits.view(dtype.numpy)


def _to_bits(value: Array) -> Array:
    return value.view(f"u{value.itemsize}")


class _Interpreter:
    def __init__(
        self, batch: Batch, scalars: Mapping[ir.Operand, Array], memories: Mapping[ir.Memory, GlobalMemory]
    ) -> None:
        self.batch, self.globals = batch, memories
        self.values = dict(scalars)  # no array in it is ever changed, so they may share memory
        self.shared = SharedMemory(batch)
        self.all_active = np.ones(batch.size, bool)

    def get(self, operand: ir.Operand) -> Array:
        value = self.values.get(operand)
        if value is None:
            assert isinstance(operand, ir.Constant), f"{operand} is not defined"
            value = self.values[operand] = _uniform(operand.bits, operand.dtype, operand.width)
        return value

    def pick(self, operand: ir.Operand, threads: Array) -> Array:
        """The operand's columns for `threads`, which are in order."""
        value = self.get(operand)
        if value.shape[1] == len(threads):
            return value
        return value.repeat(len(threads), axis=1) if value.shape[1] == 1 else value.take(threads, axis=1)

    def narrow(self, active: Array, condition: Array) -> Array | None:
        """The active threads in which `condition` holds: `active` itself if that is all, and None if it is none."""
        if condition.all():
            return active
        narrowed = active & condition
        return narrowed if narrowed.any() else None

    def run(self, body: tuple[ir.Statement, ...], active: Array) -> None:
        values, batch = self.values, self.batch
        for statement in body:
            match statement:
                case ir.Let(result, op, operands):
                    value = np.asarray(OPS[op].numpy(*map(self.get, operands)), result.dtype.numpy)
                    values[result] = value if len(value) == result.width else value.repeat(result.width, axis=0)
                case ir.Pack(result, picks):
                    rows = [self.get(operand)[element] for operand, element in picks]
                    packed = values[result] = np.empty((len(rows), max(map(len, rows))), result.dtype.numpy)
                    for element, row in enumerate(rows):
                        packed[element] = row
                case ir.Convert(result, operand, bitwise):
                    value = self.get(operand)
                    values[result] = (
                        _from_bits(_to_bits(value), result.dtype) if bitwise else convert(value, result.dtype)
                    )
                case ir.Load() | ir.Store() | ir.Put() | ir.Report() | ir.Copy() | ir.Send():
                    self.access_memory(statement, active)
                case ir.Declare(result, initial):
                    values[result] = self.get(initial)
                case ir.Assign(target, operand):
                    value = self.get(operand)
                    values[target] = value if active is self.all_active else np.where(active, value, values[target])
                case ir.Shuffle(result, operand, distance):
                    if active is not self.all_active:
                        batch.require_together(active, 32, f"the shuffle {result.name}")
                    values[result] = self.pick(operand, batch.everyone).take(batch.everyone ^ distance, axis=1)
                case ir.If(condition, inner):
                    if (taken := self.narrow(active, self.get(condition)[0])) is not None:
                        self.run(inner, taken)
                case ir.For(counter, count, inner):
                    counts, step = self.get(count)[0], 0
                    while (looping := self.narrow(active, step < counts)) is not None:
                        values[counter] = np.full((1, 1), step, counter.dtype.numpy)
                        self.run(inner, looping)
                        step += 1
                case ir.Position(result, of):
                    position = batch.thread if of == "thread" else batch.block + batch.first_block
                    values[result] = position.astype(np.int32)[None]
                case ir.Barrier():
                    self.shared.barrier(active)
                case ir.CommitCopies():
                    self.shared.commit_copies(active)
                case ir.WaitCopies(pending):
                    self.shared.wait_copies(active, pending)
                case ir.OpenMailboxes(mailboxes):
                    self.shared.open_mailboxes(active, mailboxes)
                case ir.JoinCluster():
                    self.shared.join_cluster(active)
                case ir.Receive(mailbox):
                    self.shared.receive(active, mailbox)
                case ir.Comment() | ir.Prefetch():
                    pass
                case _:
                    assert_never(statement)

    def access_memory(
        self, statement: ir.Load | ir.Store | ir.Put | ir.Report | ir.Copy | ir.Send, active: Array
    ) -> None:
        unmasked = active if statement.mask is None else self.narrow(active, self.get(statement.mask)[0])
        if unmasked is None:
            if isinstance(statement, ir.Load):
                self.values[statement.result] = _uniform(0, statement.result.dtype, statement.result.width)
            return
        threads = self.batch.everyone if unmasked is self.all_active else np.flatnonzero(unmasked)

        def access(verb: str, address: ir.Address, width: int) -> Access:
            starts = self.pick(address.index, threads)[0].astype(np.int64) + address.offset
            return Access(self.batch, verb, address.memory, threads, starts, width)

        match statement:
            case ir.Load(result, address):
                bits = self.globals.get(address.memory, self.shared).read(access("reads", address, result.width))
                if len(threads) < self.batch.size:
                    bits, loaded = np.zeros((result.width, self.batch.size), bits.dtype), bits
                    bits[:, threads] = loaded
                self.values[result] = _from_bits(bits, result.dtype)
            case ir.Store(address, value):
                bits = _to_bits(self.pick(value, threads))
                self.globals.get(address.memory, self.shared).write(access("writes", address, value.width), bits)
            case ir.Put(address, value, _, True):
                self.globals[address.memory].add(access("adds to", address, value.width), self.pick(value, threads))
            case ir.Put(address, value):
                bits = _to_bits(self.pick(value, threads))
                self.globals[address.memory].write(access("puts to", address, value.width), bits, is_put=True)
            case ir.Report(address):
                self.globals[address.memory].write(access("reports to", address, 1), np.ones(1), is_put=True)
            case ir.Copy(target, source, width):
                bits = self.globals[source.memory].read(access("copies from", source, width))
                self.shared.start_copy(access("copies to", target, width), bits)
            case ir.Send(address, rank, value):
                bits = _to_bits(self.pick(value, threads))
                self.shared.send(access("sends to", address, 1), self.pick(rank, threads)[0], bits)
