"""Kernels built by hand: the right ones are compared with NumPy, and each wrong one must be named for what it is."""

import numpy as np
import pytest

from egfuse.codegen import ir
from egfuse.codegen.builder import Builder, constant
from egfuse.codegen.verify import verify
from egfuse.ir.dtypes import bfloat16, bool_, float32, int32, int64
from egfuse.simulator import Region, SimulationError, simulate
from egfuse.support.errors import Error
from tests.simulator.kernels import region


def aligned(values, dtype=np.float32):
    values = np.asarray(values, dtype)
    space = np.empty(values.nbytes + 16, np.uint8)
    array = space[-space.ctypes.data % 16 :][: values.nbytes].view(dtype)
    array[:] = values
    return array


class Sketch(Builder):
    """A kernel that reads `x`, writes `y`, and has a shared `tile`."""

    def __init__(self, threads=64, tile=64, dtype=float32, cluster=1):
        super().__init__()
        self.threads, self.cluster, self.dtype = threads, cluster, dtype
        self.x, self.y = ir.Global("x", dtype), ir.Global("y", dtype, written=True)
        self.tile = ir.Shared("tile", dtype, tile)
        self.thread, self.block_number = self.value("thread", int32), self.value("block", int32)
        self.emit(ir.Position(self.thread, "thread"))
        self.emit(ir.Position(self.block_number, "block"))
        self.place = self.apply("add", self.apply("multiply", self.block_number, threads), self.thread)
        self.one = constant(1, dtype)

    def at(self, memory, index, offset=0):
        return ir.Address(memory, constant(index, int32) if isinstance(index, int) else index, offset)

    def load(self, memory, index, offset=0, width=1, mask=None):
        result = self.value("loaded", memory.dtype, width)
        self.emit(ir.Load(result, self.at(memory, index, offset), mask))
        return result

    def store(self, memory, index, value, mask=None):
        self.emit(ir.Store(self.at(memory, index), value, mask))

    def only(self, thread):
        return self.apply("equal", self.thread, thread)

    def loop(self, counter, count):
        return self.block(lambda body: ir.For(counter, count, body))

    def kernel(self, *scalars):
        parameters = self.x, self.y, *scalars
        return ir.Kernel("sketch", parameters, (self.tile,), tuple(self.statements), self.threads, self.cluster)

    def run(self, x=None, blocks=1, size=None, checked=True):
        x = aligned(np.arange(blocks * self.threads), self.dtype.numpy) if x is None else x
        y = aligned(np.zeros(x.size if size is None else size), self.dtype.numpy)
        if checked:
            verify(self.kernel())
        simulate(self.kernel(), blocks, [region(x), region(y, initialized=False)])
        return y

    def fails(self, kind, message, **launch):
        with pytest.raises(SimulationError, match=message) as caught:
            self.run(**launch)
        assert (caught.value.kind, caught.value.kernel) == (kind, "sketch")
        assert isinstance(caught.value, Error)


def test_vectors_and_scalar_arguments_over_many_batches():
    k, size = Sketch(threads=256), 100_000
    count, scale = ir.Value("count", int32), ir.Value("scale", float32)
    start = k.apply("multiply", k.place, 4)
    inside = k.apply("less", start, count)
    scaled = k.apply("multiply", k.load(k.x, start, width=4, mask=inside), scale)
    k.store(k.y, start, k.pack([(scaled, element) for element in (3, 2, 1, 0)]), inside)
    x, y = aligned(np.arange(size)), aligned(np.zeros(size))
    output = region(y, initialized=False)
    simulate(k.kernel(count, scale), -(-size // 1024), [region(x), output, size, 0.5])
    output.require_written()
    np.testing.assert_array_equal(y, (x * 0.5).reshape(-1, 4)[:, ::-1].ravel())


def test_each_thread_loops_its_own_count():
    k = Sketch()
    total, step = k.declare("total", constant(0, float32)), k.value("step", int32)
    with k.loop(step, k.thread), k.when(k.apply("equal", k.apply("bitwise_and", step, 1), 1)):
        k.emit(ir.Assign(total, k.apply("add", k.read(total), k.load(k.x, step))))
    k.store(k.y, k.thread, k.read(total))
    np.testing.assert_array_equal(k.run(), [sum(range(1, thread, 2)) for thread in range(64)])


def test_a_masked_load_gives_zero_and_touches_nothing():
    k = Sketch()
    k.store(k.y, k.thread, k.load(k.x, k.thread, offset=60, mask=k.apply("less", k.thread, 4)))
    np.testing.assert_array_equal(k.run(), [60, 61, 62, 63] + [0] * 60)


def test_any_byte_but_zero_is_true():
    k = Sketch(dtype=bool_)
    k.store(k.y, k.thread, k.apply("bitwise_and", k.load(k.x, k.thread), True))
    np.testing.assert_array_equal(k.run(np.arange(64, dtype=np.uint8).view(bool)).view(np.uint8), [0] + [1] * 63)


def test_narrow_floats_convert_by_value_and_by_bits():
    k = Sketch(dtype=bfloat16)
    bits = k.convert(k.convert(k.load(k.x, k.thread), float32), int32, bitwise=True)
    doubled = k.convert(k.apply("add", bits, 1 << 23), float32, bitwise=True)
    k.store(k.y, k.thread, k.apply("where", k.only(0), k.one, k.convert(doubled, bfloat16)))
    np.testing.assert_array_equal(k.run().astype(np.float32), [1, *range(2, 128, 2)])


def block_sum(barrier):
    k = Sketch(threads=128, tile=4)
    total = k.load(k.x, k.place)
    for distance in 16, 8, 4, 2, 1:
        total = k.apply("add", total, k.shuffle(total, distance))
    leader = k.apply("equal", k.apply("bitwise_and", k.thread, 31), 0)
    k.store(k.tile, k.apply("bitwise_right_shift", k.thread, 5), total, leader)
    if barrier:
        k.emit(ir.Barrier())
    parts = k.load(k.tile, 0, width=4)
    halves = [k.apply("add", k.element(parts, element), k.element(parts, element + 1)) for element in (0, 2)]
    k.store(k.y, k.block_number, k.apply("add", *halves), k.only(0))
    return k


def test_block_sum():
    expected = np.arange(100 * 128).reshape(100, 128).sum(axis=1)
    np.testing.assert_array_equal(block_sum(barrier=True).run(blocks=100, size=100), expected)
    block_sum(barrier=False).fails("race", r"thread 1 of block 0 reads tile\[0\], which thread 0 of block 0 writes")


def test_a_shuffle_orders_nothing():
    k = Sketch()
    k.store(k.tile, k.thread, k.one)
    k.load(k.tile, k.shuffle(k.thread, 1))
    k.fails("race", r"thread 0 of block 0 reads tile\[1\], which thread 1 of block 0 writes")


def test_threads_store_one_shared_element_at_once():
    k = Sketch()
    k.store(k.tile, 3, k.one, k.apply("less", k.thread, 2))
    k.fails("race", r"writes tile\[3\], which thread [01] of block 0 writes")


# Short histories of one element: (thread, "r" or "w"), or None for a barrier. Threads 0 and 1 at once are "both".
@pytest.mark.parametrize(
    ("history", "races"),
    [
        ([(0, "w"), (0, "r"), (0, "w")], False),
        ([(0, "w"), (1, "w")], True),
        ([(0, "w"), None, (1, "w")], False),
        ([(0, "r"), (1, "w")], True),
        ([(0, "r"), (1, "r"), (1, "w")], True),
        ([(0, "r"), (1, "r"), (1, "r"), (1, "w")], True),
        ([(0, "r"), (1, "r"), (0, "r"), (0, "w")], True),
        ([("both", "r"), (0, "w")], True),
        ([("both", "r"), (1, "w")], True),
        ([("both", "r"), None, (1, "r"), (1, "w")], False),
    ],
)
def test_a_race_is_found_in_any_order(history, races):
    k = Sketch()
    k.store(k.tile, k.thread, k.one)
    for event in None, *history:
        if event is None:
            k.emit(ir.Barrier())
            continue
        mask = k.apply("less", k.thread, 2) if event[0] == "both" else k.only(event[0])
        k.load(k.tile, 7, mask=mask) if event[1] == "r" else k.store(k.tile, 7, k.one, mask)
    if races:
        k.fails("race", r"writes tile\[7\]")
    else:
        assert not k.run().any()


def test_the_barrier_of_one_block_does_not_order_another():
    k = Sketch()
    k.store(k.tile, k.thread, k.one)
    with k.when(k.apply("equal", k.block_number, 0)):
        k.emit(ir.Barrier())
    k.load(k.tile, k.apply("subtract", 63, k.thread))
    k.fails("race", "thread 0 of block 1 reads", blocks=2)


def test_distant_blocks_write_one_global_element():
    k = Sketch()
    k.store(k.y, k.apply("remainder", k.place, 64 * 299), k.one)
    k.fails("race", r"thread 0 of block 299 writes y\[0\], which thread 0 of block 0 writes", blocks=300)


@pytest.mark.parametrize("read_first", [False, True])
def test_a_barrier_does_not_order_global_memory(read_first):
    k = Sketch()
    steps = [lambda: k.store(k.y, k.thread, k.one), lambda: k.load(k.x, k.apply("bitwise_xor", k.thread, 1))]
    for step in reversed(steps) if read_first else steps:
        step()
        k.emit(ir.Barrier())
    array = aligned(np.zeros(64))
    both = region(array)
    with pytest.raises(SimulationError, match=r"race .* in the same launch"):
        simulate(k.kernel(), 1, [both, both])
    with pytest.raises(SimulationError, match="y is written, and overlaps x"):
        simulate(k.kernel(), 1, [region(array[1:]), both])


@pytest.mark.parametrize("other", [np.s_[4:8:8], np.s_[8:12:8], np.s_[1::2], np.s_[2::3], np.s_[1:8], np.s_[1:9]])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_two_regions_overlap_only_where_they_share_a_byte(other, dtype):
    array = aligned(np.zeros(64))
    a, b = array[::8], array.view(dtype)[other]
    assert region(a).overlaps(region(b)) == region(b).overlaps(region(a)) == np.shares_memory(a, b)


def test_all_threads_may_report_at_once():
    k = Sketch(dtype=int32)
    k.emit(ir.Report(k.at(k.y, 1), k.apply("greater", k.thread, 5)))
    k.emit(ir.Report(k.at(k.y, 2), k.apply("greater", k.thread, 99)))
    np.testing.assert_array_equal(k.run(blocks=3, size=3), [0, 1, 0])


@pytest.mark.parametrize("is_put_first", [True, False])
def test_a_put_races_with_any_access_but_a_put(is_put_first):
    k = Sketch()
    steps = [lambda: k.emit(ir.Put(k.at(k.y, 3), k.one, None, None)), lambda: k.store(k.y, k.thread, k.one)]
    for step in steps if is_put_first else steps[::-1]:
        step()
    k.fails("race", r"y\[3\], which thread \d+ of block 0 (puts to|writes)")


def test_shared_memory_starts_with_nothing_in_each_block():
    k = Sketch()
    k.store(k.tile, k.thread, k.one, k.apply("not_equal", k.place, 70))
    k.load(k.tile, k.thread)
    k.fails("unwritten", r"thread 6 of block 1 reads tile\[6\]", blocks=2)


def test_a_region_remembers_what_earlier_launches_wrote():
    k = Sketch()
    k.store(k.y, k.thread, k.load(k.x, k.thread), k.apply("not_equal", k.thread, 9))
    x, scratch, y = aligned(np.arange(64)), aligned(np.zeros(64)), aligned(np.zeros(64))
    between = region(scratch.reshape(8, 8).T, initialized=False)
    simulate(k.kernel(), 1, [region(x), between])
    with pytest.raises(
        SimulationError, match=r"sketch: nothing wrote 1 of the 64 elements of y, the first at \(1, 1\)"
    ):
        between.require_written()
    with pytest.raises(SimulationError, match=r"unwritten .* thread 9 of block 0 reads x\[9\]"):
        simulate(k.kernel(), 1, [between, region(y)])


@pytest.mark.parametrize(("memory", "offset", "element"), [("x", 1, 64), ("x", -1, -1), ("tile", 1, 64)])
def test_out_of_bounds(memory, offset, element):
    k = Sketch()
    k.load(getattr(k, memory), k.thread, offset)
    k.fails("out of bounds", rf"reads {memory}\[{element}\], outside \[0, 64\)")


def test_the_last_element_is_out_of_bounds():
    k = Sketch()
    k.load(k.x, 4, width=4)
    k.fails("out of bounds", r"x\[7\]", x=aligned(np.zeros(7)))


def test_an_empty_region_has_no_element():
    k = Sketch()
    k.load(k.x, 0)
    k.fails("out of bounds", r"x\[0\]", x=np.zeros((3, 0), np.float32))
    Region(0, float32, (3, 0), (0, 1), initialized=False).require_written()


def test_negative_strides_broadcasts_and_gaps():
    x = np.broadcast_to(np.arange(128, dtype=np.float32)[::-2], (3, 64))
    k = Sketch()
    k.store(k.y, k.thread, k.load(k.x, k.apply("multiply", k.thread, -2)))
    np.testing.assert_array_equal(k.run(x, size=64), x[0])
    k.load(k.x, -1)
    k.fails("out of bounds", r"reads x\[-1\], in a gap", x=x)


def test_a_write_to_a_gap_changes_nothing():
    k = Sketch()
    k.store(k.y, k.thread, k.one)
    x, y = aligned([0]), np.zeros((16, 5), np.float32)
    with pytest.raises(SimulationError, match=r"writes y\[4\], in a gap"):
        simulate(k.kernel(), 1, [region(x), region(y[:, :4], initialized=False)])
    assert not y.any()


def test_alignment_is_that_of_the_real_address():
    k = Sketch()
    k.store(k.y, 0, k.load(k.x, 3, width=4), k.only(0))
    x = aligned(np.arange(16))
    np.testing.assert_array_equal(k.run(x[1:], size=4), [4, 5, 6, 7])
    k.fails("misaligned", r"x\[3\], whose address is not a multiple of 16", x=x)


@pytest.mark.parametrize("dtype", [int32, int64])
def test_an_index_that_overflows(dtype):
    k = Sketch()
    index = k.apply("add", k.convert(k.thread, dtype), 2**31 - 1)
    k.store(k.y, k.thread, k.load(k.x, index, offset=1 - 2**31))
    if dtype is int32:
        k.fails("out of bounds", "thread 1 of block 0")
    else:
        np.testing.assert_array_equal(k.run(), np.arange(64))


def test_a_barrier_in_a_loop_that_some_threads_leave():
    k = Sketch()
    with k.loop(k.value("step", int32), k.apply("bitwise_right_shift", k.thread, 5)):
        k.emit(ir.Barrier())
    k.fails("divergence", "thread 32 of block 0 reaches a barrier, and thread 0 of block 0 does not")


def test_a_shuffle_needs_its_whole_warp_and_no_more():
    k = Sketch()
    with k.when(k.apply("less", k.thread, 32)):
        k.store(k.y, k.thread, k.shuffle(k.load(k.x, k.thread), 5))
    np.testing.assert_array_equal(k.run(size=32), np.arange(32) ^ 5)
    with k.when(k.apply("less", k.thread, 48)):
        k.shuffle(k.thread, 1)
    k.fails("divergence", "thread 48 of block 0 does not")


def copying(steps):
    """Each thread copies its elements of the first and second half of `x`, and reads its own or its neighbour's."""
    k = Sketch(tile=128)
    neighbour = k.apply("bitwise_xor", k.thread, 1)
    actions = {
        "copy": lambda: k.emit(ir.Copy(k.at(k.tile, k.thread), k.at(k.x, k.thread), 1)),
        "copy_next": lambda: k.emit(ir.Copy(k.at(k.tile, k.thread, 64), k.at(k.x, k.thread, 64), 1)),
        "commit": lambda: k.emit(ir.CommitCopies()),
        "wait": lambda: k.emit(ir.WaitCopies()),
        "wait_1": lambda: k.emit(ir.WaitCopies(1)),
        "barrier": lambda: k.emit(ir.Barrier()),
        "own": lambda: k.store(k.y, k.thread, k.load(k.tile, k.thread)),
        "other": lambda: k.store(k.y, neighbour, k.load(k.tile, neighbour)),
        "next": lambda: k.load(k.tile, k.thread, 64),
        "store": lambda: k.store(k.tile, k.thread, k.one),
    }
    for step in steps.split():
        actions[step]()
    return k


@pytest.mark.parametrize(
    "steps",
    [
        "copy commit wait own",
        "copy commit wait barrier other",
        "copy commit commit wait_1 own",
        "copy commit copy_next commit wait_1 own wait next",
        "copy commit wait own copy commit wait",
        "copy commit wait barrier other barrier copy commit wait",
    ],
)
def test_copies_that_are_waited_for(steps):
    np.testing.assert_array_equal(copying(steps).run(aligned(np.arange(128)), size=64), np.arange(64))


@pytest.mark.parametrize(
    ("steps", "kind", "message"),
    [
        ("copy commit own", "unfinished copy", "reads tile"),
        ("copy wait own", "unfinished copy", "reads tile"),
        ("copy commit barrier other", "unfinished copy", "reads tile"),
        ("copy commit store", "unfinished copy", "writes tile"),
        ("copy copy", "unfinished copy", "copies to tile"),
        ("copy commit copy_next commit wait_1 next", "unfinished copy", r"reads tile\[64\]"),
        ("copy commit copy_next commit wait_1 own", "unfinished copy", r"tile\[64\], and ends without waiting"),
        ("copy commit wait other", "race", "reads tile"),
        ("copy commit barrier wait other", "race", "reads tile"),
        ("copy commit wait barrier other copy", "race", "copies to tile.* reads with no barrier"),
    ],
)
def test_copies_that_are_not(steps, kind, message):
    copying(steps).fails(kind, message, x=aligned(np.arange(128)))


def test_a_wait_is_for_the_thread_that_runs_it():
    k = copying("copy commit")
    with k.when(k.apply("less", k.thread, 40)):
        k.emit(ir.WaitCopies())
    k.load(k.tile, k.thread)
    k.fails("unfinished copy", "thread 40 of block 0 reads")


def mailing(steps):
    """Each block of a cluster of four sends its element of `x` to all four, and stores what it got."""
    k = Sketch(threads=32, tile=4, cluster=4)
    rank, value = k.apply("bitwise_and", k.block_number, 3), k.load(k.x, k.block_number)

    def send(senders, target=k.thread):
        with k.when(k.apply("less", k.thread, senders)):
            k.emit(ir.Send(k.at(k.tile, rank), target, value))

    def join_in_three_blocks():
        with k.when(k.apply("less", rank, 3)):
            k.emit(ir.JoinCluster())

    actions = {
        "open": lambda: k.emit(ir.OpenMailboxes((k.tile,))),
        "join": lambda: k.emit(ir.JoinCluster()),
        "join_3": join_in_three_blocks,
        "send": lambda: send(4),
        "send_3": lambda: send(3),
        "send_5": lambda: send(5),
        "send_same": lambda: send(2, rank),
        "receive": lambda: k.emit(ir.Receive(k.tile)),
        "read": lambda: k.store(k.y, k.apply("multiply", k.block_number, 4), k.load(k.tile, 0, width=4), k.only(9)),
    }
    for step in steps.split():
        actions[step]()
    return k


def test_a_cluster_exchanges_values():
    y = mailing("open join send receive read").run(aligned(np.arange(600)), blocks=600, size=2400)
    np.testing.assert_array_equal(y, np.arange(600).reshape(-1, 4).repeat(4, axis=0).ravel())


@pytest.mark.parametrize(
    ("steps", "kind", "message"),
    [
        ("open join send read", "mailbox", "before its own Receive"),
        ("open join send", "mailbox", "never received tile"),
        ("open join send_3 receive", "deadlock", r"thread 0 of block 3 waits for tile\[0\]"),
        ("open join receive send", "deadlock", "nothing has sent"),
        ("open join send send receive", "mailbox", "twice"),
        ("open join send_same", "mailbox", "twice"),
        ("open join send_5", "out of bounds", "thread 4 of block 0 .* rank"),
        ("open send join receive", "mailbox", "before JoinCluster"),
        ("join", "mailbox", "before OpenMailboxes"),
        ("open open", "mailbox", "twice"),
        ("open join join", "mailbox", "twice"),
        ("open", "mailbox", "ends between"),
        ("open join_3", "divergence", "JoinCluster, and thread 0 of block 3 does not"),
    ],
)
def test_mail_that_goes_wrong(steps, kind, message):
    mailing(steps).fails(kind, message, blocks=4, checked=False)


def test_a_launch_that_does_not_fit_its_kernel():
    mailing("").fails("launch", "6 blocks do not make clusters of 4", blocks=6)
    Sketch().fails("launch", "x must be a region of float32", x=np.zeros(4))
