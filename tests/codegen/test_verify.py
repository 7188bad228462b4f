from dataclasses import replace

import pytest

from egfuse.codegen import ir
from egfuse.codegen.builder import constant
from egfuse.codegen.verify import InvalidKernel, verify
from egfuse.ir.dtypes import bfloat16, bool_, float32, int16, int32, int64

X, Y = ir.Global("x", float32), ir.Global("y", float32, written=True)
FAULTS = ir.Global("faults", int32, written=True)
TILE, MAIL, HALVES = ir.Shared("tile", float32, 64), ir.Shared("mail", float32, 2), ir.Shared("halves", bfloat16, 8)
INDEX, FLAG = ir.Value("index", int32), ir.Value("flag", bool_)
REAL, NARROW = ir.Value("real", float32), ir.Value("narrow", bfloat16)
A, B, WIDE, STEP = ir.Value("a", float32), ir.Value("b", float32), ir.Value("wide", float32, 4), ir.Value("step", int32)
ONE, ONES = constant(1, float32), constant(1, float32, 4)
OPEN, JOIN = ir.OpenMailboxes((MAIL,)), ir.JoinCluster()


def at(memory, index=INDEX):
    return ir.Address(memory, index)


def kernel(*body, **changes):
    parameters = X, Y, FAULTS, INDEX, FLAG, REAL, NARROW
    return replace(ir.Kernel("example", parameters, (TILE, MAIL, HALVES), body, threads=64, cluster=2), **changes)


def on_cpu(*body):
    return kernel(*body, threads=1, cluster=1)


def result(dtype=float32, width=1, name="result"):
    return ir.Value(name, dtype, width)


SEND = ir.Send(at(MAIL), INDEX, REAL)
GPU_ONLY = [
    ir.Barrier(),
    ir.WarpBarrier(),
    ir.AsyncFence(),
    ir.WaitProducts(0, ()),
    ir.Position(result(int32, name="warp"), "warp"),
    ir.Shuffle(result(), REAL, 16),
    ir.Copy(at(TILE), at(X), 4, FLAG),
    ir.CommitCopies(),
    ir.WaitCopies(1),
    OPEN,
    JOIN,
    SEND,
    ir.Receive(MAIL),
]


def test_a_kernel_with_every_statement_passes():
    assert verify(kernel(
        ir.Comment("all of them"),
        ir.Position(result(int32, name="thread"), "thread"),
        ir.Load(WIDE, at(X, constant(0, int64)), FLAG),
        ir.Declare(A, ONE),
        ir.For(STEP, INDEX, (ir.Pack(B, ((WIDE, 3),)), ir.If(FLAG, (ir.Assign(A, B),)))),
        ir.Let(result(width=4, name="sum"), "add", (WIDE, A)),
        ir.Let(result(bool_, 4, "below"), "less", (WIDE, ONES)),
        ir.Let(result(bfloat16, name="chosen"), "where", (FLAG, NARROW, NARROW)),
        ir.Declare(result(bfloat16, name="prefetched"), NARROW),
        ir.Convert(result(int16, name="bits"), NARROW, bitwise=True),
        ir.Store(at(Y), WIDE),
        ir.Report(at(FAULTS), FLAG),
        *GPU_ONLY,
    )) is None  # fmt: skip


def test_only_the_cpu_accesses_any_width():
    load = ir.Load(result(width=3), at(X))
    verify(on_cpu(load))
    with pytest.raises(InvalidKernel, match="not 12"):
        verify(kernel(load))


@pytest.mark.parametrize("statement", GPU_ONLY, ids=lambda statement: type(statement).__name__)
def test_the_cpu_has_no_gpu_statement(statement):
    with pytest.raises(InvalidKernel, match="a CPU kernel has no"):
        verify(on_cpu(statement))


PANEL, FULL = ir.Shared("panel", bfloat16, 4096, 1024), ir.PhaseBarriers("full", 2, 1)
MAP, SUMS = ir.TensorMap("map", bfloat16, (64, 8)), result(width=4, name="sums")
PRODUCT = ir.GroupProduct(SUMS, ir.Panels(at(PANEL)), ir.Panels(at(PANEL), 1024), True)
LOAD_BOX = ir.LoadBox(at(PANEL), MAP, (INDEX, INDEX), FULL, INDEX)


def tiled(*body, **changes):
    parts = {"parameters": (MAP, INDEX, FLAG), "shared": (PANEL, HALVES), "barriers": (FULL,), "threads": 384}
    return kernel(ir.Declare(SUMS, ONES), *body, **parts | changes)


def roles(*shares, body=()):
    return ir.Roles(tuple(ir.Role(warps, registers, body) for warps, registers in shares))


BROKEN = [
    ("power of 2", tiled(shared=(replace(PANEL, alignment=48),))),
    ("not a panel", tiled(parameters=(replace(MAP, box=(32, 8)),))),
    ("not a panel", tiled(parameters=(replace(MAP, box=(64, 264)),))),
    ("cannot be made", tiled(barriers=(replace(FULL, arrivals=1 << 20),))),
    ("not barriers of this kernel", tiled(LOAD_BOX, barriers=())),
    ("a coordinate for each axis", tiled(replace(LOAD_BOX, coordinates=(INDEX,)))),
    ("aligned to 1024", tiled(replace(LOAD_BOX, target=at(HALVES)))),
    ("map is read-only", tiled(ir.StoreBox(at(PANEL), MAP, (INDEX, INDEX)))),
    ("a parity", tiled(ir.WaitPhase(FULL, INDEX, FLAG))),
    ("a left operand", tiled(ir.StartProducts((replace(PRODUCT, a=ONES),)))),
    ("bytes apart", tiled(ir.StartProducts((replace(PRODUCT, b=ir.Panels(at(PANEL), 64)),)))),
    ("a declared value", tiled(ir.Pack(WIDE, ((ONE, 0),) * 4), ir.StartProducts((replace(PRODUCT, sums=WIDE),)))),
    ("needs 30 registers", tiled(ir.StartProducts((PRODUCT,)), threads=1024, resident=3)),
    ("last statement", tiled(roles((12, None)), ir.WarpBarrier())),
    ("all the block's warps", tiled(roles((8, None)))),
    ("whole warpgroups", tiled(roles((1, None), (11, None)))),
    ("in eights", tiled(roles((8, 100), (4, 40)))),
    ("more registers than they give up", tiled(roles((8, 240), (4, 40)))),
    ("more registers than they give up", tiled(roles((8, 240), (4, 32)))),
    ("more registers than they give up", tiled(roles((8, 232), (4, None)))),
    ("24 to 256 registers", tiled(roles((8, 232), (4, 16)))),
    ("holds no barrier", tiled(roles((12, None), body=(ir.If(FLAG, (ir.Barrier(),)),)))),
    ("multiple of 32", kernel(threads=48)),
    ("1024 at most", kernel(threads=2048)),
    ("1 on the CPU", kernel(threads=1)),
    ("resident", kernel(resident=0)),
    ("printable", kernel(header=("two\nlines",))),
    ("printable", kernel(ir.Comment("é"))),
    ("not a scalar", kernel(parameters=(WIDE,))),
    ("identifier", kernel(name="a b")),
    ("identifier", kernel(ir.Declare(result(name="é"), ONE))),
    ("reserved", kernel(ir.Declare(result(name="float"), ONE))),
    ("reserved", kernel(ir.Declare(result(name="a__b"), ONE))),
    ("tile is defined twice", kernel(ir.Declare(result(name="tile"), ONE))),
    ("a is defined twice", kernel(ir.If(FLAG, (ir.Declare(A, ONE),)), ir.Declare(A, ONE))),
    ("a is used where", kernel(ir.Let(A, "negative", (A,)))),
    ("a is used where", kernel(ir.If(FLAG, (ir.Declare(A, ONE),)), ir.Store(at(Y), A))),
    ("step is used where", kernel(ir.For(STEP, INDEX, ()), ir.Load(A, at(X, STEP)))),
    ("real is used where", kernel(ir.Store(at(Y), result(name="real")))),
    ("not a constant", kernel(ir.Declare(STEP, ir.Constant(-1, int32)))),
    ("not a constant", kernel(ir.If(ir.Constant(2, bool_), ()))),
    ("no op", kernel(ir.Let(A, "frobnicate", (ONE,)))),
    ("takes 2", kernel(ir.Let(A, "add", (ONE,)))),
    ("must be int32", kernel(ir.Let(A, "add", (ONE, INDEX)))),
    ("must be bool", kernel(ir.Let(A, "where", (ONE, ONE, ONE)))),
    ("result's width", kernel(ir.Let(A, "add", (ONE, ONES)))),
    ("does not take int32", kernel(ir.Let(STEP, "sqrt", (INDEX,)))),
    ("narrow float", kernel(ir.Let(result(bfloat16), "negative", (NARROW,)))),
    ("does not give", kernel(ir.Let(A, "less", (ONE, ONE)))),
    ("keeps the width", kernel(ir.Convert(WIDE, INDEX))),
    ("keeps the size", kernel(ir.Convert(A, NARROW, bitwise=True))),
    ("each of its elements", kernel(ir.Pack(WIDE, ((ONE, 0),)))),
    ("no element 4", kernel(ir.Pack(A, ((ONES, 4),)))),
    ("no element 0 of float32", kernel(ir.Pack(A, ((INDEX, 0),)))),
    ("an initial value", kernel(ir.Declare(WIDE, ONE))),
    ("only a declared", kernel(ir.Assign(REAL, ONE))),
    ("an assigned value", kernel(ir.Declare(A, ONE), ir.Assign(A, INDEX))),
    ("a position", kernel(ir.Position(result(int64), "block"))),
    ("a condition", kernel(ir.If(INDEX, ()))),
    ("a counter", kernel(ir.For(A, ONE, ()))),
    ("a count must", kernel(ir.For(STEP, constant(3, int64), ()))),
    ("not a memory", kernel(ir.Load(A, at(ir.Global("x", float32))))),
    ("holds float32", kernel(ir.Store(at(Y), INDEX))),
    ("not 32", kernel(ir.Load(result(width=8), at(X)))),
    ("an index", kernel(ir.Load(A, at(X, constant(0, int16))))),
    ("a mask", kernel(ir.Load(WIDE, at(X), constant(True, bool_, 4)))),
    ("read-only", kernel(ir.Store(at(X), ONE))),
    ("may not be read", kernel(ir.Load(A, at(Y)))),
    ("may not be read", kernel(ir.Copy(at(TILE), at(Y), 1))),
    ("not int32", kernel(ir.Report(at(Y), FLAG))),
    ("from global to shared", kernel(ir.Copy(at(Y), at(TILE), 1))),
    ("a copy moves", kernel(ir.Copy(at(TILE), at(X), 3))),
    ("holds bfloat16", kernel(ir.Copy(at(HALVES), at(X), 1))),
    ("pending", kernel(ir.WaitCopies(-1))),
    ("distance", kernel(ir.Shuffle(A, ONE, 32))),
    ("opened once", kernel(OPEN, OPEN)),
    ("opened once", kernel(ir.For(STEP, INDEX, (OPEN,)))),
    ("a cluster of several blocks", kernel(OPEN, cluster=1)),
    ("4 or 8 bytes", kernel(ir.OpenMailboxes((HALVES,)))),
    ("OpenMailboxes comes before", kernel(JOIN)),
    ("joined once", kernel(OPEN, JOIN, JOIN)),
    ("JoinCluster comes before", kernel(OPEN, SEND)),
    ("JoinCluster comes before", kernel(OPEN, ir.If(FLAG, (JOIN,)), ir.Receive(MAIL))),
    ("not an open mailbox", kernel(OPEN, JOIN, ir.Receive(TILE))),
    ("a rank", kernel(OPEN, JOIN, replace(SEND, rank=FLAG))),
    ("a value sent", kernel(OPEN, JOIN, replace(SEND, value=ONES))),
    ("only Send may write", kernel(ir.Store(at(MAIL), ONE), OPEN, JOIN)),
]


@pytest.mark.parametrize(("rule", "broken"), BROKEN, ids=[rule for rule, _ in BROKEN])
def test_a_broken_rule_is_named(rule, broken):
    with pytest.raises(InvalidKernel, match=f"^kernel {broken.name}: .*{rule}"):
        verify(broken)
