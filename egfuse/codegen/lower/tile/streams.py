"""Runs a tile's streams on a warp: at each step the work inside it, then the products that sum over the stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from egfuse.codegen.builder import constant
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.tile.cores import Cores, Sums
from egfuse.codegen.lower.tile.fragments import Fragments
from egfuse.codegen.lower.tile.places import fresh
from egfuse.codegen.lower.tile.step_work import Joints
from egfuse.codegen.lower.tile.steps import Steps
from egfuse.codegen.lower.tile.writes import Writer
from egfuse.extract.loops.body import Scalar
from egfuse.extract.schedule.tile.axes import Product
from egfuse.extract.schedule.tile.program import Stream, TileProgram
from egfuse.ir.dtypes import float32
from egfuse.ir.index import Index, maximum


class Streams(ABC):
    """A subclass says how the operands of a step arrive."""

    def __init__(self, context: Context, program: TileProgram, cores: Cores, writer: Writer) -> None:
        self._context, self._builder, self._program = context, context.builder, program
        self._cores, self._writer = cores, writer
        self._sums: dict[Scalar, Sums] = {}

    def run(self, values: Fragments) -> None:
        program, cores = self._program, self._cores
        for stream in program.streams:
            s = values.place.schedule
            joints = s.joints(program, stream)
            for joint in joints:
                self._declare(values, joint)
            for scalar in (scalar for scalar in stream.scalars if not scalar.loops & stream.axis.set):
                values.compute([scalar], values.slots(program.nest.axis_of[scalar]))
            cores.finish()
            if not stream.only_multiplies:
                cores.receive(program.for_tile)
            steps = Steps(self._context, stream, values.place)
            if stream.only_multiplies:
                self._multiply(values, stream, steps, joints)
            else:
                self._work(values, stream, steps, joints)

    @abstractmethod
    def _multiply(self, values: Fragments, stream: Stream, steps: Steps, joints: Sequence[Sequence[Product]]) -> None:
        """Runs a stream that has nothing but products."""

    @abstractmethod
    def _work(self, values: Fragments, stream: Stream, steps: Steps, joints: Sequence[Sequence[Product]]) -> None:
        """Runs a stream that computes in registers."""

    def _each_step(self, steps: Steps, first: int, run: Callable[[Index, bool], None]) -> None:
        """From the `first` on. Only the steps on an edge test a mask. The others run a second copy of the code."""
        edges = fresh(self._context, maximum(steps.edges, first), steps.most + 1)
        for start, end, is_edge in (first, edges, True), (edges, steps.count, False):
            if end != start and (is_edge or steps.edges != steps.count):
                with self._context.repeat("step", end - start, steps.most) as step:
                    run(fresh(self._context, start + step, steps.most), is_edge)

    def _declare(self, values: Fragments, joint: Sequence[Product]) -> None:
        s = values.place.schedule
        width = s.width_of[joint[0].columns]
        if (owner := self._program.accumulator_of[joint[0].combine]) not in self._sums:
            zeros = constant(0, float32, len(joint) * width // 2)
            self._sums[owner] = {slab: self._builder.declare("sums", zeros) for slab in range(s.slabs)}
        for number, product in enumerate(joint):
            values.hold_sums(self._program.accumulator_of[product.combine], self._sums[owner], number * width)

    def _start(self, values: Fragments, joint: Sequence[Product]) -> None:
        sums = self._sums_of(joint[0])
        self._cores.start(joint, sums, lambda slab: values.first_operand(joint[0], slab), 0, adds=True)

    def _joint_sums(self, joints: Sequence[Sequence[Product]]) -> Joints:
        return {joint[0]: (joint, self._sums_of(joint[0])) for joint in joints}

    def _sums_of(self, product: Product) -> Sums:
        return self._sums[self._program.accumulator_of[product.combine]]
