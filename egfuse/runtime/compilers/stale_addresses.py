"""Finds the PTX that ptxas 13.0 to 13.2 can assemble wrongly: a shared address that is read, and then changed.

    cvt.u32.u64 %r1, %rd1;      // the start of shared memory, or anything computed from it
    ...                         // another basic block
    add.s32 %r2, %r1, 8192;
    loop: ld.shared [%r2 + ...]; add.s32 %r1, %r1, 32768; bra loop;

ptxas takes `%r2` for `%r1 + 8192` inside the loop too, where `%r1` has changed. A change in a branch has the same
effect. It is right about a read that the change can reach, as in the loop's own body. LLVM makes such registers when it
turns a loop's counter, or any variable that grows by a constant, into a pointer.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from egfuse.support.errors import Error

_Node = TypeVar("_Node", bound=Hashable)

# Inline PTX in braces is skipped: it keeps its labels to itself, and computes no address.
_STATEMENT = re.compile(
    r"^\s*(?:([$\w]+):|(@!?%\w+\s+)?(\w+)[\w.:]*([^;\n]*);)|\.branchtargets([^;]*);", flags=re.MULTILINE
)
# Each function has registers of its own, under the same names. A kernel may call some of libdevice's.
_FUNCTION = re.compile(r"^(?:\.\w+\s+)?\.(?:entry|func)\b", flags=re.MULTILINE)
_NAME = re.compile(r"[%$\w]+")
_REGISTER = re.compile(r"%rd?\d+")
_NO_FALLTHROUGH = {"bra", "brx", "ret", "exit", "trap"}


class StaleAddress(Error):
    """The kernel must be compiled with `hides_indices`."""


class _Statement(NamedTuple):
    label: str
    result: str  # the integer register that it computes from `operands`, if any
    operands: list[str]
    falls_through: bool


def checked(ptx: str) -> str:
    if any("shared_memory" in text and _has_stale_address(_statements(text)) for text in _FUNCTION.split(ptx)):
        raise StaleAddress("NVIDIA's assembler may give this kernel a wrong address in shared memory")
    return ptx


def _statements(ptx: str) -> list[_Statement]:
    statements = []
    for label, predicate, op, text, targets in _STATEMENT.findall(ptx):
        names = _NAME.findall(text + targets)
        computes = bool(names) and _REGISTER.fullmatch(names[0]) and "[" not in text and op != "brx"
        result = names.pop(0) if computes else ""
        statements.append(_Statement(label, result, names, bool(predicate) or op not in _NO_FALLTHROUGH))
    return statements


def _has_stale_address(statements: list[_Statement]) -> bool:
    """Whether arithmetic reads a shared address on the way to a write of its register that cannot reach the read, and
    what it computes is used after that write."""
    labels = {statement.label: number for number, statement in enumerate(statements) if statement.label}
    successors, predecessors = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    writes, reads = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    derived = defaultdict[str, list[str]](list)
    for number, statement in enumerate(statements):
        successors[number] = [labels[name] for name in statement.operands if name in labels]
        if statement.falls_through:
            successors[number].append(number + 1)
        for successor in successors[number]:
            predecessors[successor].append(number)
        if statement.result:
            writes[statement.result].add(number)
            for name in statement.operands:
                reads[name].add(number)
                derived[name].append(statement.result)
    for register in _reached([name for name in derived if name.startswith("shared_memory")], derived):
        own = writes[register]
        for write in own if len(own) > 1 else ():
            before, after = _reached(predecessors[write], predecessors, own), _reached([write + 1], successors, own)
            if early := [statements[read].result for read in reads[register] & (before - after)]:
                computed, later = _reached(early, derived, [register]), _reached([write + 1], successors)
                if any(not computed.isdisjoint(each.operands) for n, each in enumerate(statements) if n in later):
                    return True
    return False


def _reached(starts: Iterable[_Node], edges: Mapping[_Node, list[_Node]], stops: Collection[_Node] = ()) -> set[_Node]:
    """The nodes on all paths from `starts`, up to but without `stops`."""
    reached, waiting = set[_Node](), list(starts)
    while waiting:
        if (node := waiting.pop()) not in reached and node not in stops:
            reached.add(node)
            waiting += edges.get(node, ())
    return reached
