"""The least time that any schedule could take, and how the times of a machine's units add up."""

from egfuse.extract.loops.nest import Nest
from egfuse.extract.loops.space import size_of
from egfuse.extract.machines.description import Machine
from egfuse.ir.index import typical

IDEAL_OVERHEAD = 1.3  # instructions that the best schedules issue, for each that the arithmetic needs


def floor_us(nest: Nest, machine: Machine) -> float:
    """The time to move each tensor of a body once, and compute each value once."""
    footprints: dict[object, int] = {}
    for access in nest.accesses:
        footprints[access.buffer] = max(footprints.get(access.buffer, 0), access.footprint)
    work = sum(once * typical(size_of(loops)) for loops, (once, _) in nest.work.items())
    return machine.launch_us + ideal_us(sum(footprints.values()), work, machine)


def ideal_us(moved_bytes: float, instructions: float, m: Machine) -> float:
    """With every multiprocessor busy, and nothing spent on indices, combines or waiting."""
    rate = m.multiprocessors * m.instructions_per_cycle * m.cycles_per_us * m.simd_width
    instructions = instructions * m.instructions_per_op + moved_bytes * m.instructions_per_byte
    return overlapped(moved_bytes / m.memory_bytes_per_us, instructions / rate * IDEAL_OVERHEAD, machine=m)


def overlapped(*limits: float, machine: Machine) -> float:
    return float(sum(limit**machine.overlap for limit in limits) ** (1 / machine.overlap))


def code_drag(instructions: float, m: Machine) -> float:
    """How many times longer each instruction takes, in straight-line code of so many."""
    return float((1 + instructions / m.code_instructions) ** m.code_exponent)
