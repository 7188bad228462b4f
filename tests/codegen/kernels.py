"""Small kernels that use each kind of statement, with their arguments and what they must write."""

from dataclasses import dataclass

import numpy as np

from egfuse.codegen import ir
from egfuse.codegen.builder import Builder, constant
from egfuse.ir.dtypes import DTYPES, bfloat16, bool_, convert, float16, float32, float64, int32, int64


@dataclass
class Example:
    kernel: ir.Kernel
    blocks: int
    arguments: list
    expected: dict  # by the position of the argument

    def failures(self):
        """After a launch."""
        return [
            f"{self.kernel.name}: {self.kernel.parameters[n].name} is {self.arguments[n]}, not {array}"
            for n, array in self.expected.items()
            if self.arguments[n].tobytes() != array.tobytes()
        ]


class Writer(Builder):
    def __init__(self):
        super().__init__()
        self.parameters, self.arguments, self.expected, self.shared = [], [], {}, []
        self.thread, self.block_number = self.value("thread", int32), self.value("block", int32)
        self.emit(ir.Position(self.thread, "thread"))
        self.emit(ir.Position(self.block_number, "block"))

    def parameter(self, parameter, argument):
        self.parameters.append(parameter)
        self.arguments.append(argument)
        return parameter

    def input(self, array):
        return self.parameter(ir.Global(self.name("in"), DTYPES[array.dtype.name]), array.flatten())

    def scalar(self, number):
        return self.parameter(self.value("scalar", DTYPES[number.dtype.name]), number)

    def output(self, hint, expected):
        self.expected[len(self.arguments)] = expected
        memory = ir.Global(self.name(f"{hint}_{expected.dtype}"), DTYPES[expected.dtype.name], written=True)
        return self.parameter(memory, np.zeros(expected.size, expected.dtype))

    def array(self, dtype, size):
        self.shared.append(ir.Shared(self.name("tile"), dtype, size))
        return self.shared[-1]

    def load(self, memory, index, width=1, mask=None, offset=0):
        result = self.value("loaded", memory.dtype, width)
        self.emit(ir.Load(result, ir.Address(memory, index, offset), mask))
        return result

    def store(self, memory, row, value, mask=None):
        self.emit(ir.Store(ir.Address(memory, self.apply("multiply", row, value.width)), value, mask))

    def row(self, threads):
        return self.apply("add", self.apply("multiply", self.block_number, threads), self.thread)

    def finish(self, name, threads, blocks, **options):
        body = (ir.Comment("a comment that ends in a backslash \\"), *self.statements)
        kernel = ir.Kernel(name, tuple(self.parameters), tuple(self.shared), body, threads, header=(name,), **options)
        return Example(kernel, blocks, self.arguments, self.expected)


def _random(dtype, *shape):
    numbers = np.random.default_rng(len(shape)).normal(size=shape) * (20 if dtype.itemsize < 8 else 1e12)
    return numbers > 0 if dtype is bool_ else convert(numbers, dtype)


def moves(threads, size):
    """Masks, offsets, scalars, constants, `Pack` and `where` for every dtype, with accesses of `size` bytes."""
    w, rows = Writer(), 64
    row = w.row(threads)
    odd, is_odd = w.apply("equal", w.apply("bitwise_and", row, 1), 1), np.arange(rows)[:, None] % 2 == 1
    for dtype in DTYPES.values():
        width = max(1, size // dtype.itemsize)
        data, scalar = _random(dtype, rows, width), convert(np.array(-3), dtype)[()]
        source, zero, start = w.input(data), np.zeros_like(data), w.apply("multiply", row, width)
        value, given = w.load(source, start, width), w.scalar(scalar)
        before = w.load(source, w.convert(w.apply("subtract", start, 3 * width), int64), width, odd, 2 * width)
        w.store(w.output("masked_load", np.where(is_odd, np.roll(data, 1, 0), zero)), row, before)
        w.store(w.output("masked_store", np.where(is_odd, data, zero)), row, value, odd)
        w.store(w.output("chosen", np.where(is_odd, data, scalar)), row, w.apply("where", odd, value, given))
        ones = np.where(is_odd, np.ones_like(data), data)
        w.store(w.output("or_one", ones), row, w.apply("where", odd, 1, value))
        w.store(w.output("constant", np.ones_like(data)), row, constant(1, dtype, width))
        mixed = data[:, ::-1].copy()
        mixed[:, 0] = scalar
        picks = [(given, 0), *((value, element) for element in reversed(range(width - 1)))]
        w.store(w.output("mixed", mixed), row, w.pack(picks))
        if width % 2 == 0:
            half = w.pack([(value, element) for element in range(width // 2, width)])
            w.store(w.output("half", data[:, width // 2 :]), row, half)
        if dtype in (bfloat16, float16):  # each repeat is unpacked in another way
            for _ in range(3):
                last = w.element(w.convert(w.read(value), float32), width - 1)
                w.store(w.output("unpacked", data[:, -1].astype(np.float32)), row, last)
    w.emit(ir.Report(ir.Address(w.output("report", np.array([0, 1], np.int32)), constant(1, int32)), odd))
    return w.finish(f"moves_{size}", threads, rows // threads)


def loops(threads):
    """Thread n sums the even ones of the first n % 5 rows, three times over, and swaps two variables at each row."""
    w, rows = Writer(), 64
    data = np.arange(20, dtype=np.float32).reshape(5, 4)
    source, row, counts = w.input(data), w.row(threads), np.arange(rows) % 5
    total = w.declare("total", constant(0, float32, 4))
    first, second = (w.declare("swapped", constant(value, bfloat16, 2)) for value in (1, 2))
    outer, inner = w.value("outer", int64), w.value("inner", int32)
    count = w.apply("unsigned_remainder", row, 5)
    with (
        w.block(lambda body: ir.For(outer, constant(3, int64), body)),
        w.block(lambda body: ir.For(inner, count, body)),
    ):
        even = w.apply("equal", w.apply("bitwise_and", inner, 1), 0)
        with w.block(lambda body: ir.If(even, body)):
            w.emit(ir.Assign(total, w.apply("add", w.read(total), w.load(source, w.apply("multiply", inner, 4), 4))))
        old = w.read(first)
        w.emit(ir.Assign(first, w.read(second)))
        w.emit(ir.Assign(second, old))
    w.store(w.output("total", np.stack([3 * data[:n:2].sum(0) for n in counts])), row, w.read(total))
    w.store(w.output("swapped", convert(np.repeat(1 + counts % 2, 2), bfloat16)), row, w.read(first))
    tile, slot = w.array(float64, 2 * threads), w.apply("multiply", w.thread, 2)
    w.emit(ir.Store(ir.Address(tile, slot, 1), w.convert(row, float64)))
    w.store(w.output("through_shared", np.arange(rows, dtype=np.float64)), row, w.load(tile, slot, offset=1))
    return w.finish("loops", threads, rows // threads)


def exchanges():
    """Shuffles of every dtype that is computed in, and asynchronous copies of every size, read by another warp."""
    w, threads = Writer(), 64
    for dtype in (dtype for dtype in DTYPES.values() if not dtype.is_narrow):
        for width in (1, 2):
            data = _random(dtype, threads, width)
            value, result = (
                w.load(w.input(data), w.apply("multiply", w.thread, width), width),
                w.value("s", dtype, width),
            )
            w.emit(ir.Shuffle(result, value, 4 * width))
            w.store(w.output("shuffled", data[np.arange(threads) ^ 4 * width]), w.thread, result)
    low = w.apply("less", w.thread, 40)
    for width in (2, 4, 8):
        data, tile = _random(bfloat16, threads, width), w.array(bfloat16, threads * width)
        start = w.apply("multiply", w.thread, width)
        w.emit(ir.Copy(ir.Address(tile, start), ir.Address(w.input(data), start), width, None if width == 4 else low))
        for statement in (ir.CommitCopies(), ir.CommitCopies(), ir.WaitCopies(1), ir.Barrier()):
            w.emit(statement)
        expected = np.zeros_like(data)
        expected[:40] = data[39::-1]
        mirrored = w.apply("multiply", w.apply("subtract", 39, w.thread), width)
        w.store(w.output("copied", expected), w.thread, w.load(tile, mirrored, width, low))
    return w.finish("exchanges", threads, 1, resident=2)


def mailboxes():
    """Each block of a cluster sends one value of each dtype to every block of it."""
    w, cluster, blocks = Writer(), 4, 8
    boxes = [w.array(dtype, cluster) for dtype in (float32, int32, int64, float64)]
    rank, sender = w.apply("unsigned_remainder", w.block_number, cluster), w.apply("less", w.thread, cluster)
    w.emit(ir.OpenMailboxes(tuple(boxes)))
    w.emit(ir.JoinCluster())
    block, slot = np.meshgrid(np.arange(blocks), np.arange(cluster), indexing="ij")
    for box in boxes:
        value = w.convert(w.apply("add", w.apply("multiply", w.block_number, 100), w.thread), box.dtype)
        with w.when(sender):
            w.emit(ir.Send(ir.Address(box, rank), w.thread, value))
        w.emit(ir.Receive(box))
        expected = convert(100 * (block - block % cluster + slot) + block % cluster, box.dtype)
        w.store(w.output("received", expected), w.row(cluster), w.load(box, w.thread, 1, sender), sender)
    return w.finish("mailboxes", 64, blocks, cluster=cluster)


def independent_threads(threads, sizes=(1, 2, 4, 8, 16)):
    return [loops(threads), *(moves(threads, size) for size in sizes)]


def gpu_examples(capability):
    return [*independent_threads(32), exchanges(), *([mailboxes()] if capability >= 90 else [])]
