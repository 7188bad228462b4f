"""Matrix products on the tensor cores, written by hand in the kernel IR: one by warpgroups, and one by warps."""

from contextlib import contextmanager

import numpy as np

from egfuse.codegen import ir
from egfuse.codegen.builder import Builder, constant
from egfuse.codegen.verify import verify
from egfuse.extract.buffers import Buffer, Result, Tiled
from egfuse.ir.dtypes import bool_, float32, int32
from egfuse.runtime.arguments import Operand, placement_of
from egfuse.runtime.calls import prepare
from egfuse.runtime.executable import Executable, Kernel
from egfuse.runtime.targets import build

ZERO = constant(0, int32)
STAGES = 4


class Writer(Builder):
    def __init__(self):
        super().__init__()
        self.thread, self.warp, self.number = (self.position(of) for of in ("thread", "warp", "block"))
        self.lane = self.apply("bitwise_and", self.thread, 31)

    def position(self, of):
        self.emit(ir.Position(result := self.value(of, int32), of))
        return result

    def sum(self, *terms):
        """Of pairs of a value and its factor."""
        return self.fold("add", [x if factor == 1 else self.apply("multiply", x, factor) for x, factor in terms])

    def bits(self, x, low, count):
        return self.apply("bitwise_and", self.apply("shift_right", x, low), (1 << count) - 1)

    def swizzled(self, row, chunk):
        return self.sum((row, 64), (self.apply("bitwise_xor", chunk, self.bits(row, 0, 3)), 8))

    def elected(self):
        self.emit(ir.Elect(result := self.value("elected", bool_)))
        return result

    def fragment(self, memory, index, offset=0, transposed=False):
        result = self.value("fragment", memory.dtype, 8)
        self.emit(ir.LoadFragment(result, ir.Address(memory, index, offset), transposed))
        return result

    def part(self, vector, start, width):
        return self.pack([(vector, start + element) for element in range(width)])

    @contextmanager
    def loop(self, hint, count):
        counter = self.value(hint, int32)
        with self.block(lambda body: ir.For(counter, constant(count, int32), body)):
            yield counter

    @contextmanager
    def role(self, roles, warps, registers):
        with self.block(lambda body: ir.Role(warps, registers, body)):
            yield
        roles.append(self.statements.pop())


def matrix(name, role, dtype, rows, columns, position=0):
    return Buffer(name, role, dtype, (rows, columns), (columns, 1), position=position)


def by_warpgroups(dtype, m, n, k, width=256, a_layout="k", b_layout="k"):
    """`a @ b` in tiles of 128 x `width`, for any sizes whose rows are multiples of 16 bytes.

    An operand is stored with its summed axis contiguous ("k") or transposed ("t"). With "r", `a` is stored as with "k",
    and goes through registers.
    """
    w, steps, roles, stage_size = Writer(), -(-k // 64), [], 64 * (128 + width)
    a_map, b_map = (ir.TensorMap(f"{name}_map", dtype, (64, 64)) for name in "ab")
    out_map = ir.TensorMap("out_map", dtype, (64, 16), written=True)
    stages, staging = ir.Shared("stages", dtype, STAGES * stage_size, 1024), ir.Shared("staging", dtype, 8192, 1024)
    full, empty = ir.PhaseBarriers("full", STAGES, 1), ir.PhaseBarriers("empty", STAGES, 8)
    wide = -(-n // width)
    top = w.sum((w.apply("floor_divide", w.number, wide), 128))
    left = w.sum((w.apply("remainder", w.number, wide), width))

    def multiply(sums, step, adds):
        slot = w.bits(step, 0, 2)
        w.emit(ir.WaitPhase(full, slot, w.bits(step, 2, 1)))
        stage = w.sum((slot, stage_size))
        own = w.sum((stage, 1), (w.bits(w.warp, 2, 1), 4096))

        def operand(layout, index, offset, j):
            if layout == "r":
                row = w.sum((w.bits(w.warp, 0, 2), 16), (w.bits(w.lane, 0, 4), 1))
                return w.fragment(
                    stages, w.apply("add", own, w.swizzled(row, w.apply("add", w.bits(w.lane, 4, 1), 2 * j)))
                )
            if layout == "k":
                return ir.Panels(ir.Address(stages, index, offset + 16 * j))
            return ir.Panels(ir.Address(stages, index, offset + 1024 * j), 4096)

        pairs = [(operand(a_layout, own, 0, j), operand(b_layout, stage, 8192, j)) for j in range(4)]
        products = (ir.GroupProduct(sums, *pair, adds or j > 0) for j, pair in enumerate(pairs))
        w.emit(ir.StartProducts(tuple(products)))
        w.emit(ir.WaitProducts(0, (sums,)))
        if a_layout == "r":
            w.emit(ir.AsyncFence())
            w.emit(ir.WarpBarrier())
        w.emit(ir.Arrive(empty, slot, w.apply("equal", w.lane, 0)))

    with w.role(roles, 8, 232):
        sums = w.declare("sums", constant(np.nan if b_layout == "k" else 0, float32, width // 2))
        if b_layout == "k":  # both ways to start the sums
            multiply(sums, ZERO, False)
            with w.loop("step", steps - 1) as step:
                multiply(sums, w.apply("add", step, 1), True)
        else:
            with w.loop("step", steps) as step:
                multiply(sums, step, True)
        pairs, buffer = w.convert(w.read(sums), dtype), w.sum((w.warp, 1024))
        for column in range(0, width, 64):
            w.emit(ir.WaitBoxes(0))
            w.emit(ir.WarpBarrier())
            for j in range(4):
                place = w.swizzled(w.bits(w.lane, 0, 4), w.apply("add", w.bits(w.lane, 4, 1), 2 * j))
                address = ir.Address(staging, w.apply("add", buffer, place))
                w.emit(ir.StoreFragment(address, w.part(pairs, column // 2 + 8 * j, 8)))
            w.emit(ir.AsyncFence())
            w.emit(ir.WarpBarrier())
            corner = w.apply("add", left, column), w.sum((top, 1), (w.warp, 16))
            w.emit(ir.StoreBox(ir.Address(staging, buffer), out_map, corner, w.elected()))
        w.emit(ir.WaitBoxes(0))

    with w.role(roles, 4, 40), w.when(w.apply("equal", w.warp, 8)), w.when(w.elected()):

        def acquire(step):
            w.emit(ir.WaitPhase(empty, w.bits(step, 0, 2), w.apply("bitwise_xor", w.bits(step, 2, 1), 1)))
            return w.bits(step, 0, 2)

        with w.loop("step", steps) as step:
            slot = acquire(step)
            w.emit(ir.Arrive(full, slot, expected_bytes=2 * stage_size))
            for map_, layout, first, count, at in (a_map, a_layout, top, 128, 0), (b_map, b_layout, left, width, 8192):
                for row in range(0, count, 64):
                    corner = (w.sum((step, 64)), w.apply("add", first, row))[:: -1 if layout == "t" else 1]
                    target = ir.Address(stages, w.sum((slot, stage_size)), at + 64 * row)
                    w.emit(ir.LoadBox(target, map_, corner, full, slot))
        with w.loop("last", STAGES) as last:
            acquire(w.apply("add", last, steps))

    body = (*w.statements, ir.Roles(tuple(roles)))
    kernel = ir.Kernel("by_warpgroups", (a_map, b_map, out_map), (staging, stages), body, 384, barriers=(full, empty))
    a = matrix("a", "argument", dtype, *((k, m) if a_layout == "t" else (m, k)))
    b = matrix("b", "argument", dtype, *((k, n) if b_layout == "t" else (n, k)), position=1)
    buffers = zip((a, b, matrix("out", "output", dtype, m, n)), kernel.parameters, strict=True)
    views = tuple(Tiled(x, 0, x.shape[::-1], x.strides[::-1], map_.box) for x, map_ in buffers)
    return ir.Launch(kernel, -(-m // 128) * wide, views)


def with_roundings(x, apply):
    """An epilogue in which each op is rounded to 16 bits."""
    return apply("subtract", apply("multiply", apply("add", x, x), x), x)


def by_warps(dtype, m, k, epilogue=lambda x, apply: x):
    """`a @ b` for a row-major `a` of m x k and `b` of k x 64, where k is a multiple of 8. A block has 64 rows."""
    w = Writer()
    a, b, out = ir.Global("a", dtype), ir.Global("b", dtype), ir.Global("out", dtype, written=True)
    a_tile, b_tile = ir.Shared("a_tile", dtype, 4096, 128), ir.Shared("b_tile", dtype, 4096, 128)
    sums = [w.declare("sums", constant(0, float32, 4)) for _ in range(8)]
    with w.loop("step", -(-k // 64)) as step:
        chunk = w.bits(w.thread, 0, 3)
        for first in range(0, 64, 16):
            row = w.apply("add", w.bits(w.thread, 3, 4), first)
            a_row, a_column = w.sum((w.number, 64), (row, 1)), w.sum((step, 64), (chunk, 8))
            inside = w.apply("bitwise_and", w.apply("less", a_row, m), w.apply("less", a_column, k))
            source = ir.Address(a, w.sum((a_row, k), (a_column, 1)))
            w.emit(ir.Prefetch(source, inside))
            w.emit(ir.Copy(ir.Address(a_tile, w.swizzled(row, chunk)), source, 8, inside, fills=True))
            b_row = w.sum((step, 64), (row, 1))
            source = ir.Address(b, w.sum((b_row, 64), (chunk, 8)))
            w.emit(
                ir.Copy(ir.Address(b_tile, w.swizzled(row, chunk)), source, 8, w.apply("less", b_row, k), fills=True)
            )
        for statement in ir.CommitCopies(), ir.WaitCopies(), ir.Barrier():
            w.emit(statement)
        row, half = w.bits(w.lane, 0, 4), w.bits(w.lane, 4, 1)
        for j in range(4):
            left = w.fragment(a_tile, w.swizzled(w.sum((w.warp, 16), (row, 1)), w.apply("add", half, 2 * j)))
            for pair in range(4):
                right = w.fragment(b_tile, w.swizzled(row, w.apply("add", half, 2 * pair)), 1024 * j, transposed=True)
                for side, variable in enumerate(sums[2 * pair : 2 * pair + 2]):
                    product = w.value("product", float32, 4)
                    w.emit(ir.WarpProduct(product, left, w.part(right, 4 * side, 4), w.read(variable)))
                    w.emit(ir.Assign(variable, product))
        w.emit(ir.Barrier())

    def rounded(op, *operands):
        return w.convert(w.apply(op, *(w.convert(x, float32) for x in operands)), dtype)

    for number, variable in enumerate(sums):
        result = epilogue(w.convert(w.read(variable), dtype), rounded)
        for lower in range(2):
            row = w.apply("add", w.sum((w.number, 64), (w.warp, 16), (w.bits(w.lane, 2, 3), 1)), 8 * lower)
            address = ir.Address(out, w.sum((row, 64), (w.bits(w.lane, 0, 2), 2)), 8 * number)
            w.emit(ir.Store(address, w.part(result, 2 * lower, 2), w.apply("less", row, m)))
    kernel = ir.Kernel("by_warps", (a, b, out), (a_tile, b_tile), tuple(w.statements), 128)
    buffers = matrix("a", "argument", dtype, m, k), matrix("b", "argument", dtype, k, 64, 1)
    return ir.Launch(kernel, -(-m // 64), (*buffers, matrix("out", "output", dtype, m, 64)))


def is_right(launch, target, emit="cuda", upload=lambda array: array, download=np.asarray, epilogue=lambda x, apply: x):
    """Runs it on two sets of small integers, whose sums are exact."""
    verify(launch.kernel)
    ((source, binary),) = build([launch.kernel], target, emit)
    kernel = Kernel(
        source, "", 1.0, 0, binary, launch.blocks, launch.arguments, launch.kernel if target.simulated else None
    )
    a, b, out = kernel.passed
    executable = Executable((a, b, out), (kernel,), (Result(out, out.shape, out.strides),), ())
    random = np.random.default_rng(0)
    sets = [[random.integers(-3, 4, x.shape).astype(x.dtype.numpy) for x in (a, b)] for _ in range(2)]
    uploaded = [tuple(map(upload, arrays)) for arrays in sets]
    operands = [Operand(x.name, array) for x, array in zip((a, b), uploaded[0], strict=True)]
    call = prepare(executable, {}, operands, placement_of(operands, wants_gpu=not target.simulated), ())

    def expected(left, right):
        left, right = (
            left.T if len(left) != out.shape[0] else left,
            right.T if right.shape[1] != out.shape[1] else right,
        )
        product = (left.astype(np.float32) @ right.astype(np.float32)).astype(out.dtype.numpy)
        with np.errstate(over="ignore"):
            return epilogue(product, lambda op, *operands: getattr(np, op)(*operands))

    return all(
        np.array_equal(download(call(given)), expected(*arrays)) for arrays, given in zip(sets, uploaded, strict=True)
    )
