"""What an export holds, as data for the printers: the parameters, and for each class of sizes its launches."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from egfuse.codegen import ir
from egfuse.codegen.lower import lower
from egfuse.codegen.shared_memory import shared_bytes
from egfuse.codegen.verify import verify
from egfuse.compiler.options import parse_options
from egfuse.compiler.pipeline import Pipeline
from egfuse.compiler.program import Request, symbols_of
from egfuse.export.conditions import Domain, Range, undecided
from egfuse.extract.buffers import Buffer, Tiled
from egfuse.extract.machines.description import Machine
from egfuse.extract.plan import Plan
from egfuse.graph.fusion import Fusion, is_scalar
from egfuse.graph.specialization import Specialization, bind, declared_layouts
from egfuse.ir.dtypes import DType, int32
from egfuse.ir.extents import Condition, value_of
from egfuse.ir.index import Index, ceil_divide, maximum, minimum, row_major, terms_of, total
from egfuse.ir.limits import MAX_INTEGER
from egfuse.runtime.calls import MAX_BLOCKS
from egfuse.runtime.kernel_attributes import function_attributes
from egfuse.runtime.targets import target_named
from egfuse.support.errors import Error

_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class Parameter:
    """An input or an output, or the fault words. Its shape and strides are over the fusion's symbols."""

    name: str  # a safe identifier
    role: Literal["input", "updated", "scalar", "output", "view", "faults"]
    dtype: DType
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]  # empty for a view, whose strides each specialization gives


@dataclass(frozen=True)
class Scratch:
    offset: Index  # in bytes


@dataclass(frozen=True)
class Mapped:
    """The argument of a tensor map. The contiguous axis comes first, and has no stride."""

    source: Parameter | Scratch
    offset_bytes: Index
    extents: tuple[Index, ...]
    stride_bytes: tuple[Index, ...]
    box: tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    kernel: ir.Kernel
    blocks: Index
    arguments: tuple[Parameter | Scratch | Mapped | Index, ...]
    attributes: dict[str, int]  # each is a `CU_FUNC_ATTRIBUTE_`


@dataclass(frozen=True)
class View:
    source: Parameter
    offset: Index  # in elements
    strides: tuple[Index, ...]


@dataclass(frozen=True)
class Exported:
    """One specialization. Its expressions over the fusion's symbols fit 64 bits while those are in `ranges`."""

    ranges: dict[str, Range]
    conditions: list[Condition]
    reaches: dict[Parameter, tuple[Index, Index]]  # the first byte and the end of each array that has elements
    scratch_bytes: Index
    launches: list[Launch]
    views: dict[Parameter, View]


@dataclass(frozen=True)
class Package:
    name: str
    capability: int
    symbols: dict[str, str]  # the identifier of each
    parameters: list[Parameter]
    checks: list[str]  # the message for each fault word
    specializations: list[Exported]

    @property
    def launches(self) -> list[Launch]:
        return [launch for specialization in self.specializations for launch in specialization.launches]

    @property
    def architecture(self) -> str:
        """With an `a` if its kernels run on no later GPU."""
        statements = (statement for launch in self.launches for statement in ir.walk(launch.kernel.body))
        return f"sm_{self.capability}" + ("a" if any(map(_is_hopper_only, statements)) else "")


def _is_hopper_only(statement: ir.Statement) -> bool:
    trades_registers = isinstance(statement, ir.Roles) and any(role.registers for role in statement.roles)
    return trades_registers or isinstance(statement, ir.StartProducts)


def package(
    fusion: Fusion, name: str, sizes: Sequence[Mapping[str, int]], copy_views: bool, options: Mapping[str, Any]
) -> Package:
    parsed = parse_options(options)
    target = target_named(parsed.target or "cpu")
    if target.capability is None or target.simulated:
        raise Error("export writes kernels for a GPU: name one, as in --target sm_90")
    wanted: dict[Specialization, Mapping[str, int]] = {}
    for each in sizes:
        wanted.setdefault(bind(fusion, declared_layouts(fusion, **each))[0], each)

    fusion.require_no_calls("export")

    def plans_of(fusion: Fusion) -> list[Plan]:
        return [Pipeline(fusion, parsed).plan(Request(specialization, target)) for specialization in wanted]

    plans = plans_of(_with_buffers(fusion, [copy_views] * len(fusion.results)))
    views = [[plan.results[n].buffer.role == "argument" for plan in plans] for n in range(len(fusion.results))]
    if any(any(is_view) and not all(is_view) for is_view in views):  # all specializations have the same parameters
        plans = plans_of(_with_buffers(fusion, [not all(is_view) for is_view in views]))
    taken = {"faults", "scratch"}
    symbols = {symbol: identifier(symbol, taken) for symbol in symbols_of(fusion)}
    parameters = list(_parameters(fusion, plans[0], taken))
    name, specializations = identifier(name, set()), list[Exported]()
    for plan, (specialization, each) in zip(plans, wanted.items(), strict=True):
        first = 1 + sum(len(other.launches) for other in specializations)
        specializations.append(_exported(plan, Domain(fusion, specialization, each), parameters, name, first))
        _require_fit(specializations[-1], each)
    checks = [check.message for check in plans[0].graph.checks]
    return Package(name, target.capability, symbols, parameters, checks, specializations)


def identifier(text: str, taken: set[str]) -> str:
    """Lower-case words of `text`, which may be anything. The result is added to `taken`."""
    stem = "_".join(re.findall("[a-z0-9]+", text.lower()))[:48].lstrip("0123456789_").rstrip("_") or "unnamed"
    name = next(name for n in range(len(taken) + 1) if (name := f"{stem}_{n + 1}" if n else stem) not in taken)
    taken.add(name)
    return name


def _with_buffers(fusion: Fusion, chosen: Sequence[bool]) -> Fusion:
    """An output that has strides is never a view."""
    other = fusion.copy()
    other.results = [
        replace(result, strides=row_major(result.term.shape)) if is_chosen and result.strides is None else result
        for result, is_chosen in zip(fusion.results, chosen, strict=True)
    ]
    return other


def _parameters(fusion: Fusion, plan: Plan, taken: set[str]) -> Iterator[Parameter]:
    for position, argument in enumerate(fusion.arguments):
        term, role = argument.term, "updated" if position in fusion.updates else "input"
        kind: Any = "scalar" if is_scalar(argument) else role
        yield Parameter(identifier(argument.name, taken), kind, term.dtype, term.shape, argument.strides)
    for output, result in zip(fusion.results, plan.results, strict=True):
        name, term = identifier(output.name, taken), output.term
        if result.buffer.role == "argument":
            yield Parameter(name, "view", term.dtype, term.shape, ())
        else:
            yield Parameter(name, "output", term.dtype, term.shape, output.strides or row_major(term.shape))
    if plan.graph.checks:
        yield Parameter("faults", "faults", int32, (len(plan.graph.checks),), (1,))


def _exported(plan: Plan, domain: Domain, parameters: Sequence[Parameter], name: str, first: int) -> Exported:
    outputs = parameters[len(plan.graph.arguments) :]
    places: dict[Buffer, Scratch] = {}
    scratch_bytes: Index = 0

    def passed(argument: Buffer | Index | Tiled) -> Parameter | Scratch | Mapped | Index:
        if not isinstance(argument, Tiled):
            return place(argument) if isinstance(argument, Buffer) else domain.planned(argument)
        size, extents = argument.buffer.dtype.itemsize, tuple(map(domain.planned, argument.extents))
        offset, *strides = (domain.planned(size * count) for count in (argument.offset, *argument.strides[1:]))
        return Mapped(place(argument.buffer), offset, extents, tuple(strides), argument.box)

    def place(argument: Buffer) -> Parameter | Scratch:
        nonlocal scratch_bytes
        match argument.role:
            case "argument" | "scalar":
                return parameters[argument.position]
            case "output":
                return outputs[argument.position]
            case "faults":
                return parameters[-1]
            case "scratch":
                if argument not in places:
                    start, end = map(domain.planned, _reach(argument.dtype, argument.shape, argument.strides))
                    places[argument] = Scratch(scratch_bytes + _rounded(-start))
                    scratch_bytes = places[argument].offset + _rounded(end)
                return places[argument]

    launches = []
    for number, launch in enumerate(lower(plan), first):
        # What the user's compiler makes of a loop cannot be checked here.
        verify(kernel := replace(launch.kernel, name=f"{name}_kernel{number}", hides_indices=True))
        arguments = tuple(map(passed, launch.arguments))
        launches.append(Launch(kernel, domain.planned(launch.blocks), arguments, _attributes(kernel, plan.machine)))
    reaches = {
        p: _reach(p.dtype, shape, [domain.declared(stride) for stride in p.strides])
        for p in parameters
        if p.role not in ("scalar", "view") and 0 not in (shape := [domain.declared(extent) for extent in p.shape])
    }
    views = {
        output: View(parameters[r.buffer.position], domain.planned(r.offset), tuple(map(domain.planned, r.strides)))
        for output, r in zip(outputs, plan.results, strict=False)
        if output.role == "view"
    }
    conditions = [*domain.conditions(), *undecided([(MAX_BLOCKS - launch.blocks,) for launch in launches])]
    return Exported(domain.ranges, conditions, reaches, scratch_bytes, launches, views)


def _reach(dtype: DType, shape: Sequence[Index], strides: Sequence[Index]) -> tuple[Index, Index]:
    axes = list(zip(shape, strides, strict=True))
    low, high = (total((extent - 1) * pick(0, stride) for extent, stride in axes) for pick in (minimum, maximum))
    return low * dtype.itemsize, (high + 1) * dtype.itemsize


def _rounded(size: Index) -> Index:
    return ceil_divide(size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT


def _attributes(kernel: ir.Kernel, machine: Machine) -> dict[str, int]:
    device = {
        "MAX_THREADS_PER_MULTIPROCESSOR": machine.threads_per_multiprocessor,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": machine.shared_bytes_reserved,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": machine.shared_bytes_per_multiprocessor,
    }
    size = shared_bytes(kernel)
    return function_attributes(kernel.threads, kernel.cluster, kernel.resident, size, device.__getitem__)


def _require_fit(specialization: Exported, sizes: Mapping[str, int]) -> None:
    where = "".join(f" {name}={size}" for name, size in sizes.items())
    if not all(any(value_of(slack, sizes) >= 0 for slack in condition) for condition in specialization.conditions):
        raise Error(
            f"the launcher would refuse the very sizes{where} that it is exported for: an array that is written "
            "overlaps itself, a kernel needs too many blocks, or an index cannot be proved to be in range"
        )
    indices = [specialization.scratch_bytes, *(launch.blocks for launch in specialization.launches)]
    indices += [index for group in (*specialization.conditions, *specialization.reaches.values()) for index in group]
    if any(_magnitude(index) > MAX_INTEGER for index in indices):
        raise Error(f"sizes near{where or ' these'} could overflow the launcher's 64 bits: make some extents constant")


def _magnitude(index: Index) -> float:
    """A bound on every partial result on the way to `index`."""
    terms = terms_of(index).items()
    own = sum(abs(scale) * math.prod(max(1, *map(abs, atom.interval)) for atom in atoms) for atoms, scale in terms)
    return max([own, *(_magnitude(operand) for atoms, _ in terms for atom in atoms for operand in atom.operands)])
