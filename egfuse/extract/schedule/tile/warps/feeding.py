"""How a block's threads bring a value to shared memory: in pieces of a row, which they copy or compute.

w[n, k], aligned               pieces of 8 elements, copied asynchronously (`cp.async`)
w[n, k] with rows of 70        pieces of 2, copied
w[n, k] with rows of 77        pieces of 2, each two loads and a store
bfloat16(q[n, k]) * s[n]       pieces of 8, each a load of `q`, the arithmetic, and a store
"""

import math
from dataclasses import dataclass

from egfuse.extract.loops.body import Apply, Convert, Fixed, Read, Scalar, Test, cone
from egfuse.extract.loops.op_costs import instructions
from egfuse.extract.loops.space import multiple_of, size_of, strides_in
from egfuse.extract.schedule.tile.matrices import ALIGNED
from egfuse.extract.schedule.tile.program import Staged
from egfuse.ir.index import Index, Loop, typical, variables
from egfuse.support.lazy import cached_on_first

# Instructions, as counted in compiled loops: of a copy, load or store with its address and mask; of a guard of a read;
# and to convert an element, which includes taking it from a word or packing it into one.
_ACCESS, _GUARD, _CONVERSION = 3, 2, 1.5


@dataclass(frozen=True)
class Feeding:
    """All counts are of one piece."""

    value: Scalar  # the staged one, or a read that equals it
    width: int
    is_copied: bool
    instructions: float
    accesses: float  # to memory, other than copies of 16 bytes
    registers: float  # that hold what has been loaded, or the indices of a gather
    loads_in_a_row: int  # each of which waits for the last


@cached_on_first
def feeding_of(staged: Staged) -> Feeding:
    value, inner = _without_zeros(staged.scalar), staged.inner
    is_read = isinstance(value.kind, Read)
    run = _run(value, inner.loops[-1]) if is_read else ALIGNED
    width, is_copied = max(2, run), is_read and run > 1
    count, accesses, registers, waits = 0.0, float(not is_copied), 0.0, dict[Scalar, int]()
    for scalar in cone([value]):
        along = [loop for loop in inner.loops if loop in scalar.loops]
        elements = max(1, width * typical(size_of(along)) // max(1, typical(inner.extent)))
        # A thread's pieces lie below each other, and what is the same along a row is mostly the same at each step.
        share = (1 if scalar.loops & staged.outer.set else 1 / 4) * bool(along or scalar is value)
        waits[scalar] = max((waits[x] for x in scalar.operands), default=0)
        if not isinstance(scalar.kind, Read):
            count += share * elements * max(instructions(scalar), _CONVERSION * isinstance(scalar.kind, Convert))
            continue
        each = min(elements, _run(scalar, along[-1])) if along else 1
        accesses += share * elements / each
        count += share * _GUARD * len(scalar.kind.guards)
        if not (is_copied and scalar is value):
            registers += (share or 1) * elements / each * math.ceil(each * scalar.dtype.itemsize / 4)
            waits[scalar] += bool(along)
    count += _ACCESS * accesses
    return Feeding(value, width, is_copied, count, accesses - (is_copied and run == ALIGNED), registers, waits[value])


def _without_zeros(scalar: Scalar) -> Scalar:
    """The read under a padding with zeros, if its guards make it 0 there anyway."""
    inner, inside = scalar, set[Index]()
    while (
        isinstance(inner.kind, Apply) and inner.kind.op == "where" and isinstance(test := inner.operands[0].kind, Test)
    ):
        _, first, second = inner.operands
        if Fixed(0) not in (first.kind, second.kind):
            break
        inner, condition = (first, test.condition) if second.kind == Fixed(0) else (second, -1 - test.condition)
        inside.add(condition)
    return inner if isinstance(inner.kind, Read) and inside <= set(inner.kind.guards) else scalar


def _run(scalar: Scalar, loop: Loop) -> int:
    """How many elements of a read, up to 8, are one aligned access along `loop`: side by side, and guarded alike."""
    read = scalar.read
    if strides_in(read.offset).get(loop) != 1 or any(loop in pick.loops for pick in scalar.operands):
        return 1
    starts: list[Index] = [loop.extent, read.offset - loop.expr]
    for guard in (guard for guard in read.guards if loop in variables(guard)):
        match strides_in(guard)[loop]:
            case 1:
                starts.append(guard - loop.expr)
            case -1:
                starts.append(guard + loop.expr + 1)
            case _:
                return 1
    aligned = max(1, min(16, read.buffer.alignment) // scalar.dtype.itemsize)
    return math.gcd(ALIGNED, aligned, *map(multiple_of, starts))
