"""Rings of buffers in shared memory between the producer and the warps that multiply, and the turns of ping-pong.

Both sides count a ring's uses from 0 and never reset the count, so the producer runs ahead into the next tile while the
others finish this one. Use `n` has the stage `n % stages`, and is the phase `n // stages` of that stage's barriers.
"""

from egfuse.codegen import ir
from egfuse.codegen.lower.context import Context
from egfuse.ir.dtypes import DType, int32
from egfuse.ir.index import Index


def phase_barriers(context: Context, hint: str, size: int, arrivals: int) -> ir.PhaseBarriers:
    context.barriers.append(ir.PhaseBarriers(context.builder.name(hint), size, arrivals))
    return context.barriers[-1]


class Ring:
    def __init__(self, context: Context, hint: str, dtype: DType, size: int, stages: int, warps: int) -> None:
        """Each stage has `size` elements, and is read by so many `warps`."""
        self._context, self._size, self.stages = context, size, stages
        self.memory = context.allocate(hint, dtype, size * stages, ir.PANEL_ALIGNMENT)
        self.full = phase_barriers(context, f"{hint} full", stages, 1)
        self._empty = phase_barriers(context, f"{hint} empty", stages, warps)

    def start(self, use: Index) -> Index:
        return use % self.stages * self._size

    def stage(self, use: Index) -> ir.Operand:
        return self._context.indices.value(use % self.stages, int32)

    def acquire(self, use: Index, elements: int) -> None:
        """The producer waits until the stage is free, and announces what it will copy there."""
        self._wait_until_free(use)
        self._context.builder.emit(ir.Arrive(self.full, self.stage(use), None, 2 * elements))

    def drain(self, use: Index) -> None:
        """The producer waits for the last uses to end. Only its waits time out, so it must outlive the others."""
        with self._context.repeat("stage", self.stages) as ahead:
            self._wait_until_free(use + ahead)

    def wait(self, use: Index) -> None:
        self._context.builder.emit(ir.WaitPhase(self.full, self.stage(use), self._parity(use // self.stages)))

    def release(self, use: Index, mask: ir.Operand | None) -> None:
        self._context.builder.emit(ir.Arrive(self._empty, self.stage(use), mask))

    def _wait_until_free(self, use: Index) -> None:
        self._context.builder.emit(ir.WaitPhase(self._empty, self.stage(use), self._parity(use // self.stages + 1)))

    def _parity(self, phase: Index) -> ir.Operand:
        return self._context.indices.value(phase % 2, int32)


class Turns:
    """Gives the tensor cores to two warpgroups in turn.

    This is needed for correctness too. A parity cannot tell phase `n` of a stage from phase `n - 2`, so a warpgroup
    must not wait for its deliveries until the other has received all of its own.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._barriers = context, phase_barriers(context, "turn", 2, 4)

    def take(self, tile: Index) -> None:
        """Of the block's tiles, the even ones are the first warpgroup's."""
        value = self._context.indices.value
        wait = ir.WaitPhase(self._barriers, value(tile % 2, int32), value((tile + 3) // 2 % 2, int32))
        self._context.builder.emit(wait)

    def pass_on(self, tile: Index, mask: ir.Operand | None) -> None:
        self._context.builder.emit(ir.Arrive(self._barriers, self._context.indices.value((tile + 1) % 2, int32), mask))
