"""The least time that any schedule could take, and how the times of a machine's units add up."""

from collections.abc import Sequence

from egfuse.extract.buffers import Buffer
from egfuse.extract.loops.accesses import footprint
from egfuse.extract.loops.body import Body, Combine, Read, Scalar
from egfuse.extract.loops.op_costs import instructions, unpacking
from egfuse.extract.loops.space import size_of
from egfuse.extract.machines.description import Machine
from egfuse.ir.index import typical
from egfuse.ir.terms import Contract, postorder
from egfuse.support.lazy import cached_on_first

IDEAL_OVERHEAD = 1.3  # instructions that the best schedules issue, for each that the arithmetic needs


def floor_us(body: Body, machine: Machine) -> float:
    """The time to move each tensor of a body once, and compute each value once."""
    moved, cores = moved_bytes(body), machine.tensor_cores
    products = _on_cores(body) if cores else {}
    free = unpacking(body.scalars) if products else set()
    work = on_cores = 0.0
    roots = (write.value for write in body.writes)
    computed = postorder(roots, lambda s: products.get(s, s.operands)) if products else body.unconditional
    for scalar in computed:
        points = typical(size_of(scalar.loops | scalar.kind.over if isinstance(scalar.kind, Combine) else scalar.loops))
        on_cores += points if scalar in products else 0
        work += 0 if scalar in products or scalar in free else points * instructions(scalar)
    products_us = on_cores / (cores.multiply_adds_per_us * machine.multiprocessors) if cores else 0
    return machine.launch_us + max(ideal_us(moved, work, machine), products_us)


def _on_cores(body: Body) -> dict[Scalar, Sequence[Scalar]]:
    """The products that tensor cores can do, even of one row, each with its operands."""
    has_product = any(isinstance(term.head, Contract) for term in body.terms)
    sides = ((s, s.factors or s.narrow_factors) for s in (body.scalars if has_product else body.products))
    return {scalar: [*filter(None, operands)] for scalar, operands in sides if operands}


@cached_on_first
def moved_bytes(body: Body) -> int:
    """Of each buffer, the most that one access touches."""
    footprints: dict[Buffer, int] = {}
    accesses = [(s.kind.buffer, footprint(s)) for s in body.scalars if isinstance(s.kind, Read)]
    accesses += [(write.buffer, footprint(write)) for write in body.writes if write.buffer.role != "faults"]
    for buffer, size in accesses:
        footprints[buffer] = max(footprints.get(buffer, 0), size)
    return sum(footprints.values())


def ideal_us(moved: float, work: float, m: Machine) -> float:
    """With every multiprocessor busy, and nothing spent on indices, combines or waiting."""
    rate = m.multiprocessors * m.instructions_per_cycle * m.cycles_per_us * m.simd_width
    issued = work * m.instructions_per_op + moved * m.instructions_per_byte
    return overlapped(moved / m.memory_bytes_per_us, issued / rate * IDEAL_OVERHEAD, machine=m)


def overlapped(*limits: float, machine: Machine) -> float:
    return float(sum(limit**machine.overlap for limit in limits) ** (1 / machine.overlap))


def code_drag(instructions: float, m: Machine) -> float:
    """How many times longer each instruction takes, in straight-line code of so many."""
    return float((1 + instructions / m.code_instructions) ** m.code_exponent)


def multiply_adds(body: Body) -> int:
    """Of the products that tensor cores can do."""
    return sum(typical(size_of(product.loops | product.combine.over)) for product in body.products)


def least_without_cores_us(body: Body, m: Machine) -> float:
    """An instruction for each multiply-add."""
    return multiply_adds(body) / (m.multiprocessors * m.instructions_per_cycle * m.cycles_per_us * m.simd_width)
