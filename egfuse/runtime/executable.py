"""One compiled specialization of a fusion, as plain data: all that a launcher needs, and all that the cache stores."""

import base64
import json
from dataclasses import dataclass, field
from typing import Any

from egfuse.codegen import ir
from egfuse.extract.buffers import Buffer, Result
from egfuse.ir.dtypes import DTYPES
from egfuse.ir.index import Atom, Expr, Index, Minimum, Quotient, Remainder, Symbol, polynomial


@dataclass(frozen=True)
class Binary:
    """What a launcher loads."""

    name: str
    image: bytes = field(repr=False)  # a cubin, PTX text or CPU object code; empty for the simulator
    threads: int
    cluster: int
    resident: int
    shared_bytes: int


@dataclass(frozen=True)
class Kernel:
    """One launch of a program. The estimate and the traffic are for typical sizes."""

    source: str = field(repr=False)
    schedule: str
    estimate_us: float
    traffic_bytes: int
    binary: Binary = field(repr=False)
    blocks: Index = field(repr=False)
    arguments: tuple[Buffer | Index, ...] = field(repr=False)
    simulated: ir.Kernel | None = field(default=None, repr=False)  # for the simulator alone, and never stored

    @property
    def name(self) -> str:
        return self.binary.name


@dataclass(frozen=True)
class Executable:
    buffers: tuple[Buffer, ...]
    kernels: tuple[Kernel, ...]
    results: tuple[Result, ...]
    checks: tuple[str, ...]  # the message for each fault word


def encode(executable: Executable) -> bytes:
    numbers = {buffer: number for number, buffer in enumerate(executable.buffers)}

    def plain(value: object) -> object:
        match value:
            case Buffer():
                return {"buffer": numbers[value]}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case tuple():
                return [plain(item) for item in value]
            case Symbol():
                return {"Symbol": [value.name, value.low, value.high, value.typical]}
            case Atom():
                return {type(value).__name__: plain(value.operands)}
            case Binary() | Kernel() | Result():
                return {type(value).__name__: plain(tuple(vars(value).values()))}
            case Expr():
                return {"Expr": plain(value.ordered)}
        return value

    buffers = [
        plain((b.name, b.role, b.dtype.name, b.shape, b.strides, b.alignment, b.position)) for b in executable.buffers
    ]
    return json.dumps([buffers, *map(plain, (executable.kernels, executable.results, executable.checks))]).encode()


_CLASSES = {cls.__name__: cls for cls in (Binary, Kernel, Result, Symbol, Quotient, Remainder, Minimum)}


def decode(data: bytes) -> Executable:
    buffers: list[Buffer] = []

    def restored(value: object) -> Any:
        match value:
            case list():
                return tuple(map(restored, value))
            case {"buffer": int(number)}:
                return buffers[number]
            case {"bytes": str(text)}:
                return base64.b64decode(text)
            case {"Expr": terms}:
                return polynomial(dict(restored(terms)))
            case dict():
                ((name, fields),) = value.items()
                return _CLASSES[name](*restored(fields))
        return value

    stored, *rest = json.loads(data)
    buffers += [Buffer(name, role, DTYPES[dtype], *layout) for name, role, dtype, *layout in restored(stored)]
    return Executable(tuple(buffers), *restored(rest))
