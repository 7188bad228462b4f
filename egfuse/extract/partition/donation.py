"""Lets a kernel write over a donated argument, where that lowers the peak of memory.

A loss's backward pass reads the saved logits `[8192, 128256]` for the last time in the kernel that writes their
gradient. That kernel is rewritten to update the gradient's buffer in place, and a `Takeover` before it fills the buffer
with the logits. It costs nothing if the call alone holds them, and is a copy otherwise.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from egfuse.extract.buffers import Buffer
from egfuse.extract.partition.horizontal import Bundle
from egfuse.extract.partition.order import bytes_of
from egfuse.extract.partition.updates import is_safe, with_buffers
from egfuse.extract.steps import PlannedCall, Takeover
from egfuse.ir.index import product, row_major, typical

LEAST_BYTES = 1 << 20  # by which the peak must fall


class _Chance(NamedTuple):
    takeover: Takeover
    member: int  # of the step's bundle


def with_takeovers(
    steps: Sequence[Bundle | PlannedCall], donated: Collection[Buffer], kept: Collection[Buffer]
) -> list[Bundle | PlannedCall | Takeover]:
    """The buffers that are `kept` outlive the program's call."""
    if not donated:
        return list(steps)
    users: dict[Buffer, list[int]] = {}  # a step is listed once for each of its bodies that has the buffer
    for number, step in enumerate(steps):
        for buffer in _buffers(step):
            users.setdefault(buffer, []).append(number)
    dying = {buffer for buffer in donated if buffer not in kept}
    chances = [_chances(step, n, users, dying) if isinstance(step, list) else [] for n, step in enumerate(steps)]
    held = _held_bytes(steps, users, donated, kept)
    saved = (sum(bytes_of(chance.takeover.source) for chance in found) for found in chances)
    least_peak = max((before - gain for before, gain in zip(held, saved, strict=True)), default=0)
    result: list[Bundle | PlannedCall | Takeover] = []
    for step, found, before in zip(steps, chances, held, strict=True):
        if isinstance(step, list) and before - least_peak >= LEAST_BYTES:
            step = list(step)
            for takeover, member in found:
                group, candidate = step[member]
                body = with_buffers(group.body, {takeover.source: takeover.target})
                step[member] = replace(group, body=body), candidate
                result.append(takeover)
        result.append(step)
    return result


def _buffers(step: Bundle | PlannedCall) -> list[Buffer]:
    if isinstance(step, PlannedCall):
        return [*step.buffers, *step.results]
    return [buffer for group, _ in step for buffer in group.body.buffers]


def _chances(step: Bundle, number: int, users: dict[Buffer, list[int]], dying: set[Buffer]) -> list[_Chance]:
    found = []
    for member, (group, candidate) in enumerate(step):
        body, written = group.body, [write.buffer for write in group.body.writes]
        if body.combines and candidate.schedule != group.candidates[0].schedule:  # `is_safe` judges that one
            continue
        own = [b for b in body.buffers if users[b].count(number) == 1 and bytes_of(b) >= LEAST_BYTES and _is_dense(b)]
        # Only these start with no contents: the flags of the index checks are clear, and must stay so.
        blank = (b for b in own if b.role in ("output", "scratch"))
        new = [b for b in blank if users[b][0] == number and written.count(b) == 1]
        for source in (b for b in own if users[b][-1] == number and b in dying and b not in written):
            if target := next((b for b in new if _fits(b, source) and is_safe(group, source, b)), None):
                new.remove(target)
                found.append(_Chance(Takeover(source, target), member))
    return found


def _is_dense(buffer: Buffer) -> bool:
    """Whether its elements fill a range of memory, in any order of the axes."""
    axes = [(stride, extent) for stride, extent in zip(buffer.strides, buffer.shape, strict=True) if extent != 1]
    axes.sort(key=lambda axis: -typical(axis[0]))
    return tuple(stride for stride, _ in axes) == row_major(tuple(extent for _, extent in axes))


def _fits(target: Buffer, source: Buffer) -> bool:
    is_alike = target.dtype is source.dtype and product(target.shape) == product(source.shape)
    return is_alike and source.alignment >= target.alignment


def _held_bytes(
    steps: Sequence[Bundle | PlannedCall],
    users: dict[Buffer, list[int]],
    donated: Collection[Buffer],
    kept: Collection[Buffer],
) -> list[int]:
    """During each step, without takeovers, and apart from the arguments that the caller keeps."""
    returned = {buffer for step in steps if isinstance(step, PlannedCall) for buffer in step.results}
    changes = [0] * (len(steps) + 1)
    for buffer, numbers in users.items():
        if buffer.role != "argument" or buffer in donated or buffer in returned:
            changes[0 if buffer in donated else numbers[0]] += bytes_of(buffer)
            changes[len(steps) if buffer in kept else numbers[-1] + 1] -= bytes_of(buffer)
    return list(accumulate(changes[:-1]))
