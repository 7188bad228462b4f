"""Tensor-core kernels built by hand from the PTX manual's layouts. Each `fault` breaks one on purpose."""

from contextlib import contextmanager

import numpy as np

from egfuse.codegen import ir
from egfuse.codegen.builder import Builder, constant
from egfuse.codegen.verify import verify
from egfuse.ir.dtypes import DTYPES, bfloat16, bool_, float32, int32
from egfuse.simulator import Region, View, simulate

PANEL = 64 * 64


def region(array, initialized=True):
    strides = [stride // array.itemsize for stride in array.strides]
    return Region(array.ctypes.data, DTYPES[array.dtype.name], array.shape, strides, initialized)


def view(array, initialized=True):
    whole = region(array, initialized)
    return View(whole, 0, whole.shape[::-1], whole.strides[::-1])


def matrix(rows, columns, dtype=bfloat16):
    """Small integers, whose products have exact sums."""
    return np.random.default_rng([rows, columns]).integers(-2, 3, (rows, columns)).astype(dtype.numpy)


class Int:
    """An int32 of a kernel, with Python's operators."""

    def __init__(self, builder, operand):
        self.builder, self.operand = builder, operand


def operand(value):
    return value.operand if isinstance(value, Int) else constant(value, int32)


def _operator(op):
    return lambda a, b: Int(a.builder, a.builder.apply(op, a.operand, operand(b)))


for _name, _op in [
    ("add", "add"), ("radd", "add"), ("sub", "subtract"), ("mul", "multiply"), ("rmul", "multiply"),
    ("floordiv", "floor_divide"), ("mod", "remainder"), ("xor", "bitwise_xor"), ("lt", "less"),
]:  # fmt: skip
    setattr(Int, f"__{_name}__", _operator(_op))


class Tiles(Builder):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.thread, self.warp, self.number = (
            self.define(ir.Position, int32, 1, of) for of in ("thread", "warp", "block")
        )
        self.thread, self.warp, self.number = (Int(self, value) for value in (self.thread, self.warp, self.number))
        self.lane = self.thread % 32
        self.elected = self.define(ir.Elect, bool_, 1)

    def define(self, statement, dtype, width, *operands):
        result = self.value(statement.__name__, dtype, width)
        self.emit(statement(result, *operands))
        return result

    def unless(self, fault, statement):
        if self.fault != fault:
            self.emit(statement)

    def at(self, memory, index):
        return ir.Address(memory, operand(index))

    def swizzled(self, memory, start, row, column):
        return self.at(memory, start + row * 64 + (column ^ row % 8 * 8))

    def part(self, value, start, count):
        return self.pack([(value, start + element) for element in range(count)])

    @contextmanager
    def loop(self, count):
        counter, bound = self.value("step", int32), operand(count)
        with self.block(lambda body: ir.For(counter, bound, body)):
            yield Int(self, counter)

    def role(self, warps, registers=None):
        return self.block(lambda body: ir.Role(warps, registers, body))

    def roles(self):
        return self.block(ir.Roles)

    def wait(self, barriers, index, parity):
        self.emit(ir.WaitPhase(barriers, operand(index), operand(parity)))

    def arrive(self, barriers, index):
        self.emit(ir.Arrive(barriers, operand(index), self.elected))

    def launch(self, parameters, arguments, shared, threads, blocks=1, barriers=()):
        kernel = ir.Kernel(
            "tiles", tuple(parameters), tuple(shared), tuple(self.statements), threads, barriers=barriers
        )
        simulate(kernel, blocks, arguments)
        verify(kernel)  # afterwards, so that the simulator must find a fault by itself


def hopper_product(
    a, b, fault=None, *, transposed=(False, False), from_registers=False, turns=False, in_flight=0, blocks=2
):
    """`a @ b.T` by a producer and two consumers, which share a tile of 128 x 128 or take turns with tiles of 64 x 128.

    A `transposed` operand has its summed axis first in memory.
    """
    (m, depth), n, dtype = a.shape, len(b), DTYPES[a.dtype.name]
    stages, slabs, steps = 2, 1 if turns else 2, -(-depth // 64)
    wide, stage_size = -(-n // 128), (slabs + 2) * PANEL
    tiles = -(-m // (64 * slabs)) * wide
    maps = [ir.TensorMap(name, dtype, (64, 64)) for name in "ab"] + [ir.TensorMap("out", dtype, (64, 16), True)]
    ring = ir.Shared("ring", dtype, stages * stage_size, 1024)
    staging = ir.Shared("staging", dtype, 8 * 16 * 64, 1024)
    readers = 4 * slabs + {"too many arrivals expected": 1, "too few arrivals expected": -1}.get(fault, 0)
    full, empty = ir.PhaseBarriers("full", stages, 1), ir.PhaseBarriers("empty", stages, readers)
    turn = ir.PhaseBarriers("turn", 2, 4)

    k = Tiles(fault)
    rounds = (tiles + blocks - 1 + k.number * -1) // blocks

    def corner(round):
        tile = k.number + round * blocks
        return tile // wide * (64 * slabs), tile % wide * 128

    def produce():
        with k.when((k.warp < 9).operand), k.when(k.elected), k.loop(rounds) as round, k.loop(steps) as step:
            (row, column), count = corner(round), round * steps + step
            stage = count % stages
            if fault != "no wait for empty":
                k.wait(empty, stage, count // stages % 2 ^ 1)
            size = 2 * stage_size + {"too many bytes": 2 * PANEL, "too few bytes": -2 * PANEL}.get(fault, 0)
            k.emit(ir.Arrive(full, stage.operand, None, size))
            boxes = [(0, row + 64 * slab) for slab in range(slabs)] + [(1, column), (1, column + 64)]
            for box, (which, first) in enumerate(boxes):
                place = ((step * 64).operand, first.operand)[:: -1 if transposed[which] else 1]
                k.emit(
                    ir.LoadBox(k.at(ring, stage * stage_size + box * PANEL), maps[which], place, full, stage.operand)
                )

    def panels(which, start, slice):
        if transposed[which]:
            return ir.Panels(k.at(ring, start + slice * 16 * 64), PANEL)
        return ir.Panels(k.at(ring, start + slice * 16))

    def fragment(start, slice):
        if transposed[0]:
            row, column = k.lane % 8 + k.lane // 16 * 8 + slice * 16, k.warp % 4 * 16 + k.lane // 8 % 2 * 8
        else:
            row, column = k.warp % 4 * 16 + k.lane % 16, k.lane // 16 * 8 + slice * 16
        return k.define(ir.LoadFragment, dtype, 8, k.swizzled(ring, start, row, column), transposed[0])

    def multiply(sums, round, slab):
        with k.loop(steps) as step:
            count = round * steps + step
            stage = count % stages
            if fault != "no wait for full":
                k.wait(full, stage, count // stages % 2)
            start, products = stage * stage_size, []
            for slice in range(4):
                left = (
                    fragment(start + slab * PANEL, slice) if from_registers else panels(0, start + slab * PANEL, slice)
                )
                products.append(ir.GroupProduct(sums, left, panels(1, start + slabs * PANEL, slice), True))
            if from_registers:
                k.unless("no fence after fragments", ir.AsyncFence())
            k.emit(ir.StartProducts(tuple(products)))
            if fault == "release in flight":
                k.arrive(empty, stage)
            k.emit(ir.WaitProducts(in_flight, () if in_flight else (sums,)))
            if in_flight:
                with k.when(k.apply("less", operand(0), step.operand)):
                    k.arrive(empty, (count - 1) % stages)
            elif fault not in ("release in flight", "no release"):
                k.arrive(empty, stage)

    def store(sums, row, column):
        values, start = k.convert(k.read(sums), dtype), k.warp * (16 * 64)
        for half in range(2):
            k.unless("no wait for the store", ir.WaitBoxes())
            k.unless("no barrier after the wait", ir.WarpBarrier())
            for piece in range(4):
                address = k.swizzled(staging, start, k.lane % 16, k.lane // 16 * 8 + piece * 16)
                k.emit(ir.StoreFragment(address, k.part(values, 32 * half + 8 * piece, 8)))
            k.unless("no fence before the store", ir.AsyncFence())
            k.unless("no barrier before the store", ir.WarpBarrier())
            place = (column + 64 * half).operand, (row + k.warp % 4 * 16).operand
            k.emit(ir.StoreBox(k.at(staging, start), maps[2], place, k.elected))

    def consume():
        group = k.warp // 4
        slab = 0 if turns else group
        with k.loop((rounds + 1 - group) // 2 if turns else rounds) as own:
            round = own * 2 + group if turns else own
            sums = k.declare("sums", constant(0, float32, 64))
            if turns and fault != "no turns":
                k.wait(turn, group, (own + group + 1) % 2)
            multiply(sums, round, slab)
            if turns and fault != "no turns":
                k.arrive(turn, group ^ 1)
            if in_flight:
                k.unless("no last wait", ir.WaitProducts(0, (sums,)))
                k.arrive(empty, (round * steps + steps - 1) % stages)
            row, column = corner(round)
            store(sums, row + slab * 64, column)
        k.unless("no wait at the end", ir.WaitBoxes())

    with k.roles():
        with k.role(8, 232):
            consume()
        with k.role(4, 40):
            produce()

    out = np.zeros((m, n), dtype.numpy)
    inputs = [np.ascontiguousarray(x.T if flipped else x) for x, flipped in zip((a, b), transposed, strict=True)]
    views = [*map(view, inputs), view(out, initialized=False)]
    k.launch(maps, views, (ring, staging), 384, blocks, (full, empty, turn))
    views[2].region.require_written()
    return out


def ampere_product(a, b, fault=None):
    """`a @ b.T` in float32, for up to 64 rows of `a` and 16 of `b`, by four warps that copy and multiply."""
    dtype, depth = DTYPES[a.dtype.name], a.shape[1]
    memories = ir.Global("a", dtype), ir.Global("b", dtype), ir.Global("out", float32, written=True)
    tile = ir.Shared("tile", dtype, 80 * 64)
    k = Tiles(fault)
    sums = [k.declare("sums", constant(0, float32, 4)) for _ in range(2)]
    with k.loop(-(-depth // 64)) as step:
        k.unless("no barrier before the copies", ir.Barrier())
        for first in range(0, 80, 16):
            which, row, column = first // 64, k.thread // 8 + first % 64, k.thread % 8 * 8
            inside = k.apply("bitwise_and", (row < len((a, b)[which])).operand, (step * 64 + column < depth).operand)
            source = k.at(memories[which], row * depth + step * 64 + column)
            k.emit(ir.Copy(k.swizzled(tile, which * PANEL, row, column), source, 8, inside, fills=fault != "no fill"))
        k.emit(ir.CommitCopies())
        k.unless("no wait for the copies", ir.WaitCopies())
        k.emit(ir.WarpBarrier() if fault == "only a warp's barrier" else ir.Barrier())
        for slice in range(0, 64, 16):
            address = k.swizzled(tile, 0, k.warp * 16 + k.lane % 16, k.lane // 16 * 8 + slice)
            left = k.define(ir.LoadFragment, dtype, 8, address)
            address = k.swizzled(tile, PANEL, k.lane % 8 + k.lane // 16 * 8, k.lane // 8 % 2 * 8 + slice)
            right = k.define(ir.LoadFragment, dtype, 8, address)
            for half, total in enumerate(sums):
                product = k.define(ir.WarpProduct, float32, 4, left, k.part(right, 4 * half, 4), k.read(total))
                k.emit(ir.Assign(total, product))
    for half, total in enumerate(sums):
        for i in range(4):
            row, column = k.warp * 16 + k.lane // 4 + i // 2 * 8, k.lane % 4 * 2 + (8 * half + i % 2)
            k.emit(ir.Store(k.at(memories[2], row * 16 + column), k.element(k.read(total), i)))
    out = np.zeros((64, 16), np.float32)
    k.launch(memories, [region(a), region(b), region(out)], (tile,), 128)
    return out[: len(a), : len(b)]
