"""Lists where a function's bytecode, with that of the functions inside it, takes values from outside.

>>> [(use.scope, use.name, use.steps) for use in summarize((lambda x: x * config.gains[0]).__code__).uses]
[('first', 'x', []), ('global', 'config', ['gains', (0,)])]
"""

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple

Scope = Literal["global", "cell", "first", "import", "unknown"]  # the first parameter is `self` in a method


class Use(NamedTuple):
    scope: Scope
    name: str
    line: int
    steps: list[str | tuple[Any]]  # the attributes, and the items at constant keys, that are taken of it in turn


@dataclass
class Summary:
    uses: list[Use] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)  # of any value at all
    operations: set[str] = field(default_factory=set)  # opcode names, and IN_PLACE and STORE_OUTSIDE


# Attributes that reach the interpreter's state, a file or PyTorch's generator. So may any special one but the safe.
_UNSAFE = {"gi_frame", "tb_frame", "tofile", "dump", "save", "uniform_", "normal_", "random_", "bernoulli_"}
_SAFE_SPECIAL = {"__name__", "__qualname__", "__class__", "__init__", "__call__", "__array_namespace__"}


@lru_cache(maxsize=1024)
def summarize(outermost: CodeType, with_errors: bool = True) -> Summary:
    summary = Summary()
    outer: dict[str, Scope] = dict.fromkeys(outermost.co_freevars, "cell")
    if outermost.co_argcount:
        outer[outermost.co_varnames[0]] = "first"
    codes = [(outermost, outer)]
    for code, scopes in codes:
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                codes.append((inner, {name: scopes[name] for name in inner.co_freevars if name in scopes}))
        # The first instruction only sets up the frame.
        instructions = list(dis.get_instructions(code)) if with_errors else _without_errors(code)
        steps: list[str | tuple[Any]] | None = None  # of the use whose value is on top of the stack
        for previous, instruction, following in zip(
            instructions, instructions[1:], [*instructions[2:], None], strict=False
        ):
            operation, value = instruction.opname, instruction.argval
            line = _line(instruction) or code.co_firstlineno
            if instruction.is_jump_target:  # as in `(a if flag else b).eps`
                steps = None
            is_known = steps is not None or (previous.opname == "LOAD_CONST" and not instruction.is_jump_target)
            if not (is_known and operation in ("IS_OP", "CONTAINS_OP")):  # those cannot compare two arguments
                summary.operations.add(
                    "IN_PLACE" if operation == "BINARY_OP" and "=" in instruction.argrepr else operation
                )
            if operation.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")):
                summary.attributes.add(value)
                if value in _UNSAFE or (value.endswith("__") and value not in _SAFE_SPECIAL):
                    summary.uses.append(Use("unknown", value, line, []))
            if steps is not None and operation in ("LOAD_ATTR", "LOAD_METHOD"):
                steps.append(value)
            elif steps is not None and operation == "LOAD_CONST" and _is_subscript(following):
                steps.append((value,))
            elif operation != "EXTENDED_ARG" and (previous.opname, operation) != ("LOAD_CONST", "BINARY_SUBSCR"):
                steps = None
                for name in value if "FAST" in operation and isinstance(value, tuple) else [value]:  # it may load two
                    if scope := _scope(operation, name, code, scopes):
                        summary.uses.append(Use(scope, name, line, steps := []))
                    if scope in ("global", "cell") and "LOAD_" not in operation:
                        summary.operations.add("STORE_OUTSIDE")
                    if not scope or "LOAD_" not in operation:
                        steps = None
    return summary


def _without_errors(code: CodeType) -> list[dis.Instruction]:
    """The instructions, less those that make the error of a `raise`, since a trace that fails is not kept."""
    kept: list[dis.Instruction] = []
    raising = 0  # the line of the `raise` that the instruction leads straight to
    for instruction in reversed(list(dis.get_instructions(code))):
        if "JUMP" in instruction.opname or _line(instruction) < raising:
            raising = 0
        if not raising or instruction.opname == "RESUME":
            kept.append(instruction)
        if instruction.opname == "RAISE_VARARGS":
            raising = _line(instruction)
        if instruction.is_jump_target:
            raising = 0
    return kept[::-1]


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _is_subscript(instruction: dis.Instruction | None) -> bool:
    return instruction is not None and instruction.opname == "BINARY_SUBSCR" and not instruction.is_jump_target


def _scope(operation: str, name: Any, code: CodeType, scopes: dict[str, Scope]) -> Scope | None:
    """Where the variable that an instruction reads or writes lives, if that is outside the function."""
    if operation.endswith("_GLOBAL"):
        return "global"
    if operation == "IMPORT_NAME":
        return "import"
    if operation == "LOAD_NAME":  # in the body of a class
        return "unknown"
    is_local = "LOAD_FAST" in operation and name not in (*code.co_cellvars, *code.co_freevars)
    return scopes.get(name) if is_local or operation.endswith("DEREF") else None
