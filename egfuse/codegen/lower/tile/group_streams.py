"""A warpgroup's streams, whose operands the producer delivers through rings, with or without pipelining."""

from collections.abc import Sequence

from egfuse.codegen import ir
from egfuse.codegen.builder import constant
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.tile.column_values import ColumnValues
from egfuse.codegen.lower.tile.cores import DEPTH
from egfuse.codegen.lower.tile.fragments import Fragments
from egfuse.codegen.lower.tile.group_cores import GroupCores
from egfuse.codegen.lower.tile.places import FragmentSlot, Thread
from egfuse.codegen.lower.tile.rings import Ring, Turns
from egfuse.codegen.lower.tile.step_work import Joints, StepWork
from egfuse.codegen.lower.tile.steps import Steps, Uses
from egfuse.codegen.lower.tile.streams import Streams
from egfuse.codegen.lower.tile.writes import Writer
from egfuse.extract.schedule.tile.axes import Product
from egfuse.extract.schedule.tile.program import Delivery, Stream, TileProgram
from egfuse.ir.dtypes import float32
from egfuse.ir.index import Index


class GroupStreams(Streams):
    """`tile` is the number of this tile among those of the block."""

    _cores: GroupCores

    def __init__(
        self,
        context: Context,
        program: TileProgram,
        thread: Thread,
        cores: GroupCores,
        writer: Writer,
        rings: Sequence[Ring],
        uses: Uses,
        turns: Turns | None,
        tile: Index,
    ) -> None:
        super().__init__(context, program, cores, writer)
        self._thread, self._rings, self._uses, self._turns, self._tile = thread, rings, uses, turns, tile

    def _open(self, stream: Stream, first: Sequence[Index], step: Index) -> None:
        for delivery, ring, use in zip(stream.deliveries, self._rings, first, strict=False):
            self._cores.open(delivery, ring, use + step)

    def _work(self, values: Fragments, stream: Stream, steps: Steps, joints: Sequence[Sequence[Product]]) -> None:
        context, first = self._context, self._uses.take(stream, steps.count)
        given = context, self._cores, self._writer, values, stream, self._joint_sums(joints)
        is_pipelined = values.place.schedule.pipelined and stream.can_pipeline
        rings = list(zip(stream.deliveries, self._rings, first, strict=False))
        work = PipelinedWork(*given, rings) if is_pipelined else StepWork(*given)
        columns = ColumnValues(context, self._thread, values, stream, steps) if stream.column_values else None

        def run(step: Index, is_edge: bool, is_first: bool = False) -> None:
            inner = work.values_at(steps, step, is_edge)
            self._open(stream, first, step)
            inner.start_products(stream.scalars, stream.axis)
            if isinstance(work, PipelinedWork) and not is_first:
                work.start_before(step)
            if columns:
                columns.step(inner, step)
            work.step(inner)

        if is_pipelined:
            run(0, is_edge=steps.edges != 0, is_first=True)
        self._each_step(steps, int(is_pipelined), run)
        if isinstance(work, PipelinedWork):
            work.start_before(steps.count)
            self._cores.finish()
        work.publish()

    def _multiply(self, values: Fragments, stream: Stream, steps: Steps, joints: Sequence[Sequence[Product]]) -> None:
        """A step's products are waited for only after the next step's have been started."""
        if self._turns and stream is self._program.streams[0]:
            self._turns.take(self._tile)
        first = self._uses.take(stream, steps.count)
        cores, rings = self._cores, list(zip(self._rings[: len(stream.deliveries)], first, strict=False))
        with self._context.repeat("step", steps.count, steps.most) as step:
            self._open(stream, first, step)
            for joint in joints:
                self._start(values, joint)
            cores.abandon()
            self._builder.emit(ir.WaitProducts(len(joints), ()))
            for ring, use in rings if step != 0 else ():
                ring.release(use + step + (ring.stages - 1), cores.first_lane(step - 1))
        if self._turns and stream is self._program.streams[-1]:
            self._turns.pass_on(self._tile, cores.first_lane())
        sums = dict.fromkeys(value for joint in joints for value in self._sums_of(joint[0]).values())
        self._builder.emit(ir.WaitProducts(0, tuple(sums)))
        for ring, use in rings:
            ring.release(use + steps.count - 1, cores.first_lane())


class PipelinedWork(StepWork):
    """The products that sum over the stream lag one step, so the tensor cores have work while a warpgroup computes.

    step n:   start its own products; start those of step n - 1; wait for its own; compute; wait for the rest
    """

    _cores: GroupCores

    def __init__(
        self,
        context: Context,
        cores: GroupCores,
        writer: Writer,
        values: Fragments,
        stream: Stream,
        joints: Joints,
        rings: Sequence[tuple[Delivery, Ring, Index]],
    ) -> None:
        """Each ring comes with the stream's first use of it."""
        super().__init__(context, cores, writer, values, stream, joints)
        s, self._late = values.place.schedule, {product.combine for product in stream.products}
        self._rings = [(delivery, ring, use) for delivery, ring, use in rings if delivery.users & self._late]
        depths = range(0, s.width_of[stream.axis], DEPTH)
        self._operands = {
            product: [
                [context.builder.declare("operand", constant(0, product.b.dtype, 8)) for _ in depths]
                for _ in range(s.slabs)
            ]
            for product in joints
        }

    def start_before(self, step: Index) -> None:
        """Starts the stream's products of the step before this one."""
        for delivery, ring, use in self._rings:
            self._cores.reopen(delivery, ring, use + step + ring.stages - 1, self._late & delivery.users)
        for product, (joint, sums) in self._joints.items():
            self._cores.start(joint, sums, self._operands[product].__getitem__, 0, adds=True)

    def step(self, values: Fragments) -> None:
        operands = self._fold(values)
        operands |= {product: self._unrounded(values, product) for product in self._joints if product not in operands}
        self._writer.write(values, self._stream.writes)
        computed = (value for slots in operands.values() for value in slots.values())
        self._builder.emit(ir.Pin(tuple(x for x in computed if isinstance(x, ir.Value) and x.dtype is float32)))
        # ptxas lifts a wait for products to the top of its basic block, above the work that should hide it. The wait
        # for a delivery is a loop, so it ends that block.
        self._cores.leave([delivery for delivery, _, _ in self._rings])
        self._close()
        self._rescale()
        for product, slabs in self._operands.items():
            for slab, variables in enumerate(slabs):
                for pair in zip(variables, self._fragments(values, product, operands[product], slab), strict=True):
                    self._builder.emit(ir.Assign(*pair))

    def _unrounded(self, values: Fragments, product: Product) -> dict[FragmentSlot, ir.Operand]:
        """Rounding later keeps the registers of the last step's operand free until then."""
        scalar, slots = product.a.operands[0], values.slots(product.summed)
        values.compute([scalar], slots)
        return {slot: values.inside_axis(slot, values.of(scalar, slot), 0) for slot in slots}
