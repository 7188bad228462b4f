"""Products on the tensor cores give NumPy's result, and each broken one is named for what it is."""

from dataclasses import replace

import numpy as np
import pytest

from egfuse.codegen import ir
from egfuse.codegen.builder import constant
from egfuse.ir.dtypes import bfloat16, float16, float32
from egfuse.simulator import SimulationError
from tests.simulator.kernels import PANEL, Tiles, ampere_product, hopper_product, matrix, operand, region, view


def expected(a, b, dtype):
    return (a.astype(np.float32) @ b.astype(np.float32).T).astype(dtype)


@pytest.mark.parametrize("from_registers", [False, True])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_a_ragged_product_in_each_layout(transposed, from_registers):
    a, b = matrix(136, 152), matrix(200, 152)
    found = hopper_product(a, b, transposed=transposed, from_registers=from_registers)
    np.testing.assert_array_equal(found, expected(a, b, a.dtype))


@pytest.mark.parametrize("in_flight", [0, 1])
@pytest.mark.parametrize("turns", [False, True])
def test_consumers_that_take_turns_or_leave_a_product_in_flight(turns, in_flight):
    a, b = matrix(192, 192, float16), matrix(256, 192, float16)
    np.testing.assert_array_equal(hopper_product(a, b, turns=turns, in_flight=in_flight), expected(a, b, a.dtype))


@pytest.mark.parametrize("dtype", [bfloat16, float16])
def test_a_ragged_product_by_warps(dtype):
    a, b = matrix(50, 136, dtype), matrix(11, 136, dtype)
    np.testing.assert_array_equal(ampere_product(a, b), expected(a, b, np.float32))


BROKEN = [
    ("no wait for full", {}, "read before wait", r"thread 0 .* multiplies ring\[0\], before a wait .* full\[0\]"),
    ("no wait for full", {"from_registers": True}, "read before wait", r"thread 0 .* loads a fragment from ring\[0\]"),
    ("no last wait", {"in_flight": 1}, "read before wait", r"of block 0 reads sums_1 before a WaitProducts"),
    ("release in flight", {}, "early reuse", r"261 .* box to ring\[0\], which a product of warp 0 .* still read"),
    ("no wait for the store", {}, "early reuse", r"to staging\[\d+\], which a box store of thread \d+ .* still read"),
    ("no barrier after the wait", {}, "early reuse", r"to staging\[\d+\], which a box store of thread"),
    (None, {"from_registers": True, "in_flight": 1}, "early reuse", r"changes loadfragment_1 while a product may read"),
    ("no fence before the store", {}, "missing fence", r"stores a box from staging\[\d+\], which thread \d+ .* writes"),
    ("no fence after fragments", {"from_registers": True}, "missing fence", r"ring\[0\], which warp 0 .* reads"),
    ("no barrier before the store", {}, "race", r"stores a box from staging\[\d+\], .* with no barrier between them"),
    ("no wait for empty", {}, "phase", r"thread 261 of block 0 arrives at full\[0\], which may count for phase 0 or 1"),
    ("no turns", {"turns": True}, "phase", r"of block 0 waits for parity \d of full\[\d\], which may alias"),
    ("too few bytes", {}, "phase", r"loads a box on full\[0\], .* too few bytes are announced"),
    ("too few arrivals expected", {}, "phase", r"arrives at empty\[0\], beyond the 7 of its phase"),
    ("too many bytes", {}, "deadlock", r"thread 0 .* full\[0\], which has 1 of 1 arrivals and 32768 of 40960 bytes"),
    ("too many arrivals expected", {}, "deadlock", r"thread 261 .* phase 0 of empty\[0\], which has 8 of 9 arrivals"),
    ("no release", {}, "deadlock", r"thread 261 .* empty\[0\], .*; thread 0 .* full\[0\], .*; thread 128 .* full\[0\]"),
    ("no wait at the end", {}, "unfinished copy", r"stores a box from staging\[\d+\], and ends without waiting"),
]  # fmt: skip


@pytest.mark.parametrize(("fault", "options", "kind", "message"), BROKEN)
def test_a_broken_pipeline(fault, options, kind, message):
    with pytest.raises(SimulationError, match=message) as caught:
        hopper_product(matrix(128, 192), matrix(128, 192), fault, blocks=1, **options)
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("no barrier before the copies", "race", r"copies to tile\[\d+\], which warp \d of block 0 reads"),
        ("only a warp's barrier", "race", r"loads a fragment from tile\[\d+\], which thread \d+ of block 0 writes"),
        ("no wait for the copies", "unfinished copy", r"loads a fragment from tile\[0\], whose copy has not been"),
        ("no fill", "unwritten", r"loads a fragment from tile\[\d+\], which nothing wrote"),
    ],
)
def test_a_broken_product_by_warps(fault, kind, message):
    with pytest.raises(SimulationError, match=message) as caught:
        ampere_product(matrix(50, 136), matrix(11, 136), fault)
    assert caught.value.kind == kind


class Small(Tiles):
    """A kernel with a map of `tensor`, one panel, and two barriers that expect one arrival each."""

    def __init__(self, box=(64, 8), written=False, alignment=1024):
        super().__init__()
        self.map, self.tensor = ir.TensorMap("x", bfloat16, box, written), matrix(16, 72)
        self.tile, self.ready = ir.Shared("tile", bfloat16, 2 * PANEL, alignment), ir.PhaseBarriers("ready", 2, 1)
        self.view = view(self.tensor)

    def first(self):
        return self.when((self.thread < 1).operand)

    def load_box(self, start=0, place=(0, 0)):
        with self.first():
            self.emit(ir.Arrive(self.ready, operand(0), None, 128 * self.map.box[1]))
            self.emit(
                ir.LoadBox(self.at(self.tile, start), self.map, tuple(map(operand, place)), self.ready, operand(0))
            )

    def multiply(self, start=0, stride=None, width=4):
        sums, a = self.declare("sums", constant(0, float32, width)), constant(1, bfloat16, 8)
        b = ir.Panels(self.at(self.tile, start), stride)
        self.emit(ir.StartProducts((ir.GroupProduct(sums, a, b, True),)))
        return sums

    def run(self, threads=128):
        self.launch([self.map], [self.view], [self.tile], threads, barriers=(self.ready,))

    def fails(self, kind, message, threads=128):
        with pytest.raises(SimulationError, match=message) as caught:
            self.run(threads)
        assert caught.value.kind == kind


def loaded(**options):
    k = Small(**options)
    k.load_box()
    k.wait(k.ready, 0, 0)
    return k


def test_a_box_is_swizzled_and_has_zeros_outside_the_tensor():
    k, out, found = Small(), ir.Global("out", bfloat16, written=True), np.ones((8, 64), bfloat16.numpy)
    k.load_box(place=(16, -3))
    for _ in range(2):  # a wait may be repeated
        k.wait(k.ready, 0, 0)
    chunk = k.define(ir.Load, bfloat16, 8, k.at(k.tile, k.thread * 8))
    k.emit(ir.Store(k.at(out, k.thread * 8), chunk))
    k.launch([k.map, out], [k.view, region(found)], [k.tile], 64, barriers=(k.ready,))
    box = np.pad(k.tensor[:5, 16:], ((3, 0), (0, 8)))
    np.testing.assert_array_equal(found, [[box[r, c ^ 8 * r] for c in range(64)] for r in range(8)])


@pytest.mark.parametrize(
    ("options", "layout", "message"),
    [
        ({"box": (64, 8, 1)}, {}, "a box of 3 axes for a tensor of 2"),
        ({}, {"offset": 4}, "starts at an address that is not a multiple of 16"),
        ({}, {"strides": (1, 68)}, "positive multiples of 16 bytes"),
        ({}, {"strides": (1, 0)}, "positive multiples of 16 bytes"),
        ({}, {"extents": (0, 16)}, "not all from 1"),
        ({"written": True}, {"extents": (70, 16)}, "stored in whole chunks of 16 bytes"),
    ],
)
def test_a_tensor_map_that_the_hardware_cannot_have(options, layout, message):
    k = Small(**options)
    k.view = replace(k.view, **layout)
    k.fails("launch", message)


def test_a_box_in_a_wrong_place():
    for start, place, alignment, kind, message in [
        (64, (0, 0), 1024, "misaligned", r"tile\[64\], which need not be at a multiple of 1024"),
        (0, (0, 0), 128, "misaligned", r"tile\[0\], which need not be at a multiple of 1024"),
        (0, (4, 0), 1024, "misaligned", r"x at \(4, 0\), which is not a multiple of 16 bytes into a row"),
        (2 * PANEL, (0, 0), 1024, "out of bounds", r"loads a box to tile\[8192\]"),
    ]:
        k = Small(alignment=alignment)
        k.load_box(start, place)
        k.fails(kind, message)
    k = loaded(written=True)
    k.emit(ir.StoreBox(k.at(k.tile, 0), k.map, (operand(0), operand(-8)), (k.thread < 1).operand))
    k.fails("out of bounds", r"stores a box to x at \(0, -8\)")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("box load", r"thread 0 of block 0 reads plain\[0\], which a box writes"),
        ("load box", r"stores a box to x\[0\], which thread 0 of block 0 reads"),
        ("store box", r"stores a box to x\[0\], which thread 0 of block 0 writes"),
        ("box box", r"stores a box to x\[0\], which a box writes"),
    ],
)
def test_in_global_memory_a_box_races_even_with_its_own_thread(steps, message):
    """`AsyncFence` and `WaitBoxes` speak only of shared memory."""
    k, plain = Small(written=True), ir.Global("plain", bfloat16, written=True, in_place=True)
    k.emit(ir.Store(k.at(k.tile, k.thread * 4), constant(1, bfloat16, 4)))
    actions = {
        "box": lambda: k.emit(ir.StoreBox(k.at(k.tile, 0), k.map, (operand(0), operand(0)))),
        "load": lambda: k.define(ir.Load, bfloat16, 1, k.at(plain, 0)),
        "store": lambda: k.emit(ir.Store(k.at(plain, 0), constant(1, bfloat16))),
    }
    for step in steps.split():
        for statement in ir.WaitBoxes(), ir.AsyncFence(), ir.Barrier():
            k.emit(statement)
        with k.first():
            actions[step]()
    with pytest.raises(SimulationError, match=f"^race .*{message}"):
        k.launch([k.map, plain], [k.view, k.view.region], [k.tile], 128)


def test_a_map_may_not_reach_beyond_its_array():
    k = Small()
    k.view = replace(k.view, extents=(72, 17))
    k.load_box(place=(0, 16))
    k.fails("out of bounds", r"loads a box from x\[1152\]")


@pytest.mark.parametrize(
    ("start", "stride", "width", "message"),
    [(64, None, 4, "row is not a multiple of 8"), (56, None, 4, "column 56"), (0, 1040, 64, "1040 elements apart")],
)
def test_panels_that_no_descriptor_stands_for(start, stride, width, message):
    k = loaded()
    k.multiply(start, stride, width)
    k.fails("misaligned", message)


def test_a_warpgroup_multiplies_as_one():
    k = loaded()
    with k.when((k.warp < 3).operand):
        k.multiply()
    k.fails("divergence", "thread 0 of block 0 reaches StartProducts, and thread 96 of block 0 does not")
    k = loaded()
    k.multiply(k.warp * 16)
    k.fails("divergence", "thread 0 of block 0 and thread 32 of block 0 disagree on where a product reads tile")
    k = loaded()
    k.multiply()
    k.fails("divergence", "thread 128 of block 0 reaches StartProducts in no whole warpgroup", threads=160)
    k = loaded()
    with k.first():
        k.define(ir.LoadFragment, bfloat16, 8, k.at(k.tile, 0))
    k.fails("divergence", "thread 0 of block 0 reaches a fragment of tile, and thread 1 of block 0 does not")


def test_a_product_in_flight_keeps_its_sums_and_its_panels():
    k = loaded()
    k.emit(ir.Assign(k.multiply(), constant(0, float32, 4)))
    k.fails("early reuse", "assigns to sums_1 before a WaitProducts")
    k = loaded()
    k.multiply()
    k.emit(ir.Barrier())
    k.emit(ir.Store(k.at(k.tile, k.thread), constant(0, bfloat16)))
    k.fails("early reuse", r"writes tile\[\d+\], which a product of warp 0 of block 0 may still read")
    k = loaded()
    k.emit(ir.WaitProducts(0, (k.multiply(),)))
    k.emit(ir.Store(k.at(k.tile, k.thread), constant(0, bfloat16)))
    k.fails(
        "early reuse", "thread 72 .* a product of warp 0 of block 0 may still read"
    )  # a warp waits only for its own
    k = loaded()
    k.multiply()
    k.fails("unfinished product", "thread 0 of block 0 ends with no wait for sums_1")


@pytest.mark.parametrize("order", ["fence barrier", "barrier fence", "barrier"])
def test_a_product_needs_the_fence_of_each_thread_that_stored_its_operand(order):
    k = Small()
    k.emit(ir.Store(k.at(k.tile, k.thread * 4), constant(1, bfloat16, 4)))
    for word in order.split():
        k.emit(ir.AsyncFence() if word == "fence" else ir.Barrier())
    k.emit(ir.WaitProducts(0, (k.multiply(),)))
    if order == "fence barrier":
        k.run()
    else:
        k.fails("missing fence", r"multiplies tile\[0\], which thread 0 of block 0 writes with no AsyncFence")


def test_a_block_may_not_end_before_its_box_has_come():
    k = Small()
    k.load_box()
    k.fails("unfinished copy", r"thread 0 of block 0 loads a box to tile\[0\], and its block ends with no wait")


@pytest.mark.parametrize("converges", [True, False])
def test_two_warps_of_a_role_wait_for_each_other(converges):
    """If the lanes never meet, one of them may sleep through a phase."""
    k = Small()
    with k.roles(), k.role(2):
        for own, condition in enumerate([k.warp < 1, k.warp * -1 < 0]):
            with k.when(condition.operand), k.loop(3) as step:
                k.wait(k.ready, own, (step + own + 1) % 2)
                if converges:
                    k.emit(ir.WarpBarrier())
                k.arrive(k.ready, 1 - own)
    if converges:
        k.run(threads=64)
    else:
        k.fails("phase", r"thread 0 of block 0 waits for parity 1 of ready\[0\], which may alias", threads=64)


@pytest.mark.parametrize("waiter", [0, 1])
def test_a_phase_that_may_overtake_its_waiter_is_found_whichever_runs_first(waiter):
    k = Small()
    with k.roles():
        for role in range(2):
            with k.role(4), k.when((k.thread % 128 < 1).operand):
                for phase in range(1 if role == waiter else 2):
                    if role != waiter:
                        k.emit(ir.Arrive(k.ready, operand(0)))
                    k.wait(k.ready, 0, phase)
    k.fails(
        "phase", rf"thread {128 * waiter} of block 0 waits for parity 0 of ready\[0\], which may alias", threads=256
    )
