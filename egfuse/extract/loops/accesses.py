"""How one read or write moves through memory as the parallel and the reduction loops run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from egfuse.extract.buffers import Buffer
from egfuse.extract.loops.body import PART, Pick, Scalar, Scattered, Write
from egfuse.extract.loops.space import multiple_of, size_of, strides_in
from egfuse.ir.index import Index, Loop, Variable, product, substitute, typical, variables
from egfuse.support.lazy import cached_on_first

TANGLED_STRIDE = 1 << 12  # elements: assumed for a loop that moves an access by no fixed amount
_VECTOR_BYTES, _SECTOR_BYTES = 16, 32


@dataclass(frozen=True)
class Along:
    """How an access moves along some loops, flattened."""

    stride: int  # elements, for a step of the innermost loop
    run: int  # elements that are contiguous
    width: int  # elements of the widest access that is contiguous and aligned at every step
    peeled_width: int  # the same, were the loops to start at an aligned element
    moves: bool
    gap: int = 0  # elements from the start of one contiguous run to that of the next


@dataclass(frozen=True, eq=False)
class Access:
    buffer: Buffer
    offset: Index
    loops: frozenset[Loop]
    scalar: Scalar | None  # None: it is a store
    reduction: Along
    parallel: Along
    footprint: int  # bytes
    is_streamed: bool  # each element is used about once, in a sweep
    is_partial: bool  # a store of partial results, or a read of seeds: each part makes it
    passes: int  # how many passes make this access
    itemsize: int
    is_aligned: bool  # its contiguous runs start at whole vectors; those of a store, at whole sectors
    addressing: int  # terms of its address and its guards that are worked out again at each step
    is_in_piece: bool = False  # it stands for a read in each piece of a switch, and is made in a branch

    @property
    def is_matrix(self) -> bool:
        """Whether it is like an operand of a product: each element is used by many rows, which use different ones."""
        return not self.is_streamed and self.reduction.moves and self.parallel.moves

    def aligning(self, loops: Sequence[Loop]) -> Index:
        """What is a multiple of a vector's length if the first vector along `loops` is aligned."""
        start = substitute(self.offset, dict.fromkeys(loops, 0))
        return -1 - start if strides_in(self.offset).get(loops[-1]) == -1 else start

    def along(self, columns: bool) -> Along:
        """How it moves in the direction of a schedule's vectors."""
        return self.parallel if columns else self.reduction


@cached_on_first
def _parts_of(what: Scalar | Write) -> tuple[Buffer, Index, tuple[Index, ...], dict[Loop, Index | None]]:
    """The buffer, the offset, the guards, and the stride of each loop that moves the access."""
    guards: tuple[Index, ...]
    if isinstance(what, Write):
        buffer, offset, guards = what.buffer, what.offset, ()
        picks = what.value.operands[1:] if isinstance(what.value.kind, Scattered) else ()
    else:
        buffer, offset, guards, picks = what.read.buffer, what.read.offset, what.read.guards, what.operands
    strides = {**strides_in(substitute(offset, {PART: 0})), **{loop: None for pick in picks for loop in pick.loops}}
    return buffer, offset, guards, strides


def _bytes_of(buffer: Buffer, reach: int) -> int:
    size = typical(product(n for n, stride in zip(buffer.shape, buffer.strides, strict=True) if stride != 0))
    return min(reach, size) * buffer.dtype.itemsize


@cached_on_first
def footprint(what: Scalar | Write) -> int:
    """The bytes that a read or a write touches."""
    buffer, offset, _, strides = _parts_of(what)
    reach = typical(size_of(loop for loop in what.loops if loop in strides))
    if any(isinstance(variable, Pick) for variable in variables(offset)):  # many picks meet the same few elements
        reach = min(reach, typical(product(v.extent for v in variables(offset) if isinstance(v, Loop | Pick))))
    return _bytes_of(buffer, reach)


def access_of(what: Scalar | Write, parallel: Sequence[Loop], reduction: Sequence[Loop], passes: int) -> Access:
    scalar, (buffer, offset, guards, strides) = None if isinstance(what, Write) else what, _parts_of(what)
    is_partial, offset = PART in variables(offset), substitute(offset, {PART: 0})
    reach = typical(size_of(loop for loop in what.loops if loop in strides))
    sides = [_along(side, strides, offset, guards, buffer) for side in (reduction, parallel)]
    points = typical(size_of(parallel)) * typical(size_of(reduction))
    swept = [strides[loop] for loop in reduction if loop in strides] if len(reduction) > 1 else []
    itemsize = buffer.dtype.itemsize
    is_whole = max(side.width for side in sides) * itemsize >= (_VECTOR_BYTES if scalar else _SECTOR_BYTES)
    return Access(
        buffer,
        offset,
        what.loops,
        scalar,
        reduction=sides[0],
        parallel=sides[1],
        footprint=footprint(what),
        is_streamed=not what.loops.isdisjoint(reduction) and 2 * reach > points,
        is_partial=is_partial,
        passes=passes,
        itemsize=itemsize,
        is_aligned=is_whole or max(side.run for side in sides) == 1,
        addressing=len(guards) + len(swept) + 2 * swept.count(None),
    )


def piece_access(
    read: Scalar, switch: Scalar, parallel: Sequence[Loop], reduction: Sequence[Loop], passes: int
) -> Access:
    """A read in one piece of a switch, as if the others' reads like it were parts of one tensor."""
    buffer, offset, guards, strides = _parts_of(read)
    key = switch.switch.key
    # A step that changes the key and not the offset leads to another tensor.
    strides = dict.fromkeys(strides_in(key)) | strides
    loops = read.loops.union(strides)
    sides = [_along(side, strides, offset, guards, buffer) for side in (reduction, parallel)]
    reach, own = typical(size_of(strides)), access_of(read, parallel, reduction, passes)
    return replace(
        own,
        loops=loops,
        reduction=sides[0],
        parallel=sides[1],
        footprint=min(reach * own.itemsize, own.footprint * len(switch.operands)),
        is_streamed=not loops.isdisjoint(reduction) and 2 * reach > typical(size_of((*parallel, *reduction))),
        is_in_piece=True,
    )


def _along(
    loops: Sequence[Loop], strides: dict[Loop, Index | None], offset: Index, guards: Sequence[Index], buffer: Buffer
) -> Along:
    if not loops:
        return Along(0, 1, 1, 1, moves=False)
    moves = any(strides.get(loop, 0) != 0 for loop in loops)
    stride = strides.get(loops[-1], 0)
    if stride == -1:  # the same elements, from the other end
        offset, strides = -1 - offset, {loop: step and -step for loop, step in strides.items()}
    dense: list[Loop] = []
    for loop in reversed(loops):
        if strides.get(loop) != size_of(dense):
            break
        dense.append(loop)
    if not dense:
        return Along(TANGLED_STRIDE if stride is None else abs(typical(stride)), 1, 1, 1, moves)
    zeros: dict[Variable, Index] = dict.fromkeys(dense, 0)
    # A guard changes between two elements: before the first that it lets through, or after the last.
    steps = [(guard, strides_in(guard).get(dense[0], 0)) for guard in guards]
    cuts = [multiple_of(substitute(guard + (step == -1), zeros)) for guard, step in steps if step != 0]
    whole = 0 if len(dense) == len(loops) else multiple_of(size_of(dense))
    peeled = math.gcd(1 << 10, whole, *cuts, 0 if buffer.alignment >= _VECTOR_BYTES else 1)
    width, gap = math.gcd(peeled, multiple_of(substitute(offset, zeros))), 0
    if len(dense) < len(loops):
        outer = strides.get(loops[-1 - len(dense)], 0)
        gap = TANGLED_STRIDE if outer is None else abs(typical(outer))
    return Along(1, typical(size_of(dense)), width, peeled, moves, gap)
