"""Divides a block into the parts that run at their own pace, and runs them in turn until all end or none can go on."""

from collections.abc import Iterator, Sequence

from egfuse.codegen import ir
from egfuse.simulator.batch import Batch, Wait


def parts(batch: Batch, roles: Sequence[ir.Role]) -> Iterator[tuple[ir.Role, int, int]]:
    """The role, first thread and size of each part: a warpgroup, or a warp where they may differ."""
    first = 0
    for role in list(roles) * batch.blocks:
        end, size = first + role.warps * 32, 32 if _warps_wait_apart(role) else 128
        for start in range(first, end, size):
            yield role, start, min(size, end - start)
        first = end


def multiplies(role: ir.Role) -> bool:
    return any(isinstance(statement, ir.StartProducts) for statement in ir.walk(role.body))


def _warps_wait_apart(role: ir.Role) -> bool:
    branches = (statement for statement in ir.walk(role.body) if isinstance(statement, ir.If))
    return not multiplies(role) and any(isinstance(s, ir.WaitPhase) for b in branches for s in ir.walk(b.body))


def interleave(batch: Batch, programs: Sequence[Iterator[Wait]]) -> None:
    """Runs each program until it has to wait, and then the next."""
    waits: dict[Iterator[Wait], Wait] = dict.fromkeys(programs, lambda: None)
    while waits:
        reasons = []
        for program in list(waits):
            if (reason := waits[program]()) is not None:
                reasons.append(reason)
            elif (wait := next((wait for wait in program if wait() is not None), None)) is not None:
                waits[program] = wait
            else:
                del waits[program]
                reasons.clear()
                break
        if waits and len(reasons) == len(waits):
            batch.fail("deadlock", "; ".join(reasons))
