"""Turns an executable into a Python function for arguments of one exact signature, which does as little as it can.

For one array, one kernel and one result the function is:

    def body(state, faults, arguments):
        try:
            (a0,) = arguments
            if type(a0) is not c0 or c1(a0) != c2: return MISS
            p0 = c3(a0)
            if p0 & 15 != c4 or not p0: return MISS
        except Exception: return MISS
        try: b1 = c5()
        except Exception as error: raise c6(error) from None
        q1 = c7(b1)
        c8(state, p0, q1)
        return b1

The first `try` is the guard (`guards.py`). Each buffer is allocated just before the step that first writes it, and let
go of after the last that uses it. Several kernels in a row may be one step (`runs.py`).
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from egfuse.extract.buffers import Buffer, Result
from egfuse.extract.steps import PlannedCall, Product, Takeover
from egfuse.ir.dtypes import uint8
from egfuse.ir.extents import value_of, values_of
from egfuse.ir.index import Index
from egfuse.runtime import driver, scalars
from egfuse.runtime.arguments import ALIGNMENT, Operand, Placement
from egfuse.runtime.arrays import DLPACK, NUMPY
from egfuse.runtime.arrays.library import Description, NativeLibrary, allocation_failure
from egfuse.runtime.executable import Executable, Kernel, LibraryKernel, Step, buffers_of
from egfuse.runtime.guards import guard_arguments, guard_updates
from egfuse.runtime.launchers import MISS, Call, Launch, Launcher
from egfuse.runtime.launchers.cpu import CpuLauncher
from egfuse.runtime.launchers.cuda import CudaLauncher
from egfuse.runtime.library_steps import Conformer, multiplier
from egfuse.runtime.runs import Run, with_runs
from egfuse.runtime.source import Source
from egfuse.support.errors import Error

__all__ = ["MAX_BLOCKS", "MISS", "describe", "miss", "prepare"]

MAX_BLOCKS = 2**31 - 1


def miss(arguments: tuple[Any, ...]) -> Any:
    return MISS


def describe(buffer: Buffer, sizes: Mapping[str, int], gpu: int | None = None) -> Description:
    return Description(buffer.dtype, values_of(buffer.shape, sizes), values_of(buffer.strides, sizes), gpu)


def prepare(
    executable: Executable,
    sizes: Mapping[str, int],
    operands: Sequence[Operand],
    placement: Placement,
    outputs: Sequence[Operand],
    updated: Collection[int] = (),
    functions: Sequence[Callable[..., Any]] = (),
    boxed: bool = False,
) -> Call:
    """The call for arguments like `operands`. If there are `outputs` to write to, it takes those after them.

    `functions` are those of the fusion's calls. A `boxed` call takes a list, which it empties, and gives a tuple.
    """
    return _Writer(executable, sizes, [*operands, *outputs], placement, outputs).call(updated, iter(functions), boxed)


@dataclass
class _Writer(Source):
    """Writes the function's lines. `operands` are the call's arguments, and then its `outputs`."""

    executable: Executable
    sizes: Mapping[str, int]
    operands: Sequence[Operand]
    placement: Placement
    outputs: Sequence[Operand]

    def __post_init__(self) -> None:
        super().__init__()
        self.inputs = len(self.operands) - len(self.outputs)
        self.borrows = DLPACK in (self.placement.library, *(operand.library for operand in self.operands))
        self.planned = [s for s in self.executable.steps if not isinstance(s, Kernel) or self.blocks(s) > 0]
        self.returned = {buffer for step in self.planned if isinstance(step, PlannedCall) for buffer in step.results}
        self.as_arrays = {
            buffer for step in self.planned if not isinstance(step, Kernel) for buffer in buffers_of(step)
        }
        given = (b for b in self.executable.buffers if b.role in ("argument", "scalar") and b not in self.returned)
        self.given = {buffer: number for number, buffer in enumerate(given)}  # its place among `operands`
        self.arrays = {buffer: f"a{n}" for buffer, n in self.given.items()}  # the variable that holds each array
        self.values: dict[Buffer, str] = {}  # the variable that holds each buffer's kernel parameter

    def call(self, updated: Collection[int], functions: Iterator[Callable[..., Any]], boxed: bool) -> Call:
        self.check_outputs()
        launcher = self.launcher()
        kept = {result.buffer for result in self.executable.results}.union(() if boxed else self.given)
        steps = with_runs(self.planned, lambda k: launcher.may_join(k, self.blocks(k)), self.describe, kept, self.given)
        guard_arguments(self, self.operands, self.placement.library)
        if updated:
            guard_updates(self, self.operands, updated)
        # A scalar may not fit, and memory may run out. Both must be found before any array is changed, except in a
        # whole model, which could not hold all its values at once. Borrowed memory must not be given back by an
        # exception while a kernel runs.
        allocates_first = self.borrows or (bool(updated) and not boxed and not self.returned)
        for buffer in (buffer for step in steps if not isinstance(step, PlannedCall) for buffer in buffers_of(step)):
            if allocates_first or buffer.role == "scalar":
                self.value(buffer)
        if boxed:
            self.add("arguments.clear()")
        dying = self.last_uses(steps, kept)
        self.release(dying.get(-1, ()))
        for number, step in enumerate(steps):
            match step:
                case Kernel():
                    self.launch(launcher.launch(step.at(self.sizes), self.blocks(step)), step.passed)
                case Run(kernels):
                    fixed = replace(step, kernels=tuple(kernel.at(self.sizes) for kernel in kernels))
                    self.launch(launcher.run(fixed, list(map(self.blocks, kernels))), step.passed)
                case LibraryKernel():
                    self.multiply(step.product)
                case PlannedCall():
                    self.call_out(step, next(functions))
                case Takeover():
                    self.take_over(step)
                    continue
            self.release(dying.get(number, ()))
        if self.borrows:
            self.add(f"{self.constant(launcher.wait)}()")
        given = [f"a{n}" for n in range(self.inputs, len(self.operands))]
        results = given or [self.result(result) for result in self.executable.results]
        self.add(f"return ({', '.join(results)}{',' if boxed and results else ''})")
        return launcher.wrap(self.function())

    def launch(self, launch: Launch, passed: Sequence[Buffer | Index]) -> None:
        values = [self.value(argument) for argument in passed]
        self.add(f"{self.constant(launch)}({', '.join(['state', *values])})")

    def blocks(self, kernel: Kernel) -> int:
        if (blocks := value_of(kernel.blocks, self.sizes)) > MAX_BLOCKS:
            raise Error(f"the arguments are too large: a kernel would need more than {MAX_BLOCKS} blocks")
        return blocks

    def last_uses(self, steps: Sequence[Step | Run], kept: Collection[Buffer]) -> dict[int, list[Buffer]]:
        """The buffers to let go of after each step, and at -1 those that no step uses."""
        if self.borrows:  # memory can be freed while its kernels are queued only if our stream orders the allocator
            return {}
        last = dict.fromkeys(self.given, -1)
        last |= {buffer: number for number, step in enumerate(steps) for buffer in buffers_of(step)}
        dying: dict[int, list[Buffer]] = {}
        for buffer, number in last.items():
            if buffer not in kept and buffer.role != "faults":
                dying.setdefault(number, []).append(buffer)
        return dying

    def release(self, buffers: Sequence[Buffer]) -> None:
        if names := [self.arrays[buffer] for buffer in buffers]:
            names += [
                f"k{name}" for name, b in zip(names, buffers, strict=True) if b in self.returned and b in self.values
            ]
            self.add(f"del {', '.join(names)}")

    def multiply(self, product: Product) -> None:
        multiply = multiplier(product, self.sizes, self.native(), self.placement.gpu, self.placement.like)
        *operands, out = (self.view(matrix.view) for matrix in (*product.operands, product.result))
        self.add(f"{self.constant(multiply)}({', '.join(operands)}, out={out})")

    def call_out(self, call: PlannedCall, function: Callable[..., Any]) -> None:
        operands = [self.handed(x) if isinstance(x, Result) else self.value(x) for x in call.operands]
        self.arrays |= {buffer: f"r{buffer.position}" for buffer in call.results}
        targets = ", ".join(self.arrays[buffer] for buffer in call.results)
        assignment = f"{targets} = " if call.bare else f"[{targets}] = " if targets else ""
        self.add(f"{assignment}{self.constant(function)}({', '.join(operands)})")

    def take_over(self, step: Takeover) -> None:
        """The source is let go of first, so that whoever still holds its memory is someone else."""
        array, value, library = f"t{step.source.position}", f"u{step.source.position}", self.native()
        self.add(f"{array} = {self.constant(library.alias)}({self.arrays[step.source]})")
        self.release([step.source])
        self.add(f"{array} = {self.constant(library.taker(self.describe(step.target)))}({array})")
        self.add(f"{value} = {self.constant(library.address)}({array})")
        self.arrays[step.target], self.values[step.target] = array, value

    def native(self) -> NativeLibrary:
        assert isinstance(self.placement.library, NativeLibrary) and not self.placement.mixed
        return self.placement.library

    def check_outputs(self) -> None:
        """With `out=`, a result is an output buffer, or else an argument after the fusion's own."""
        updated = [b for b in self.executable.buffers if b.role == "argument" and b.position >= self.inputs]
        for output, buffer in zip(self.outputs, updated or [r.buffer for r in self.executable.results], strict=False):
            found, dtype, shape = output.describe(), buffer.dtype, values_of(buffer.shape, self.sizes)
            if (found.dtype, found.shape) != (dtype, shape):
                raise Error(f"{output.name} must be {dtype}{list(shape)}, and is {found.dtype}{list(found.shape)}")

    def launcher(self) -> Launcher:
        library, gpu = self.placement.library, self.placement.gpu
        if gpu is not None:
            stream = self.placement.stream
            return CudaLauncher(self.executable, gpu, partial(_borrowing, gpu, stream) if self.borrows else stream)
        if any(kernel.simulated for kernel in self.executable.kernels):
            from egfuse.runtime.launchers.sim import SimLauncher

            return SimLauncher(self.executable, {buffer: self.describe(buffer) for buffer in self.executable.buffers})
        return CpuLauncher(self.executable, library)

    def value(self, argument: Buffer | Index) -> str:
        """What a kernel is passed for `argument`. A buffer is allocated when it is first asked for."""
        if not isinstance(argument, Buffer):
            return self.constant(value_of(argument, self.sizes))
        if argument in self.values:
            return self.values[argument]
        array, value = f"b{len(self.values)}", f"q{len(self.values)}"
        match argument.role:
            case "faults":
                value = "faults"
            case "scalar":
                self.add(f"{value} = {self.constant(scalars.packer(argument.dtype))}({self.arrays[argument]})")
            case "argument" if argument in self.returned:
                library, array = self.native(), self.arrays[argument]
                conform = self.constant(Conformer(argument.name, self.describe(argument), argument.alignment, library))
                self.add(f"k{array} = {conform}({array})")
                self.add(f"{value} = {self.constant(library.address)}(k{array})")
            case "argument":
                value = f"p{self.given[argument]}"
            case "output" if self.outputs:
                position = self.inputs + argument.position
                array, value = f"a{position}", f"p{position}"
            case _:
                self.allocate(argument, array, value)
        self.arrays.setdefault(argument, array)
        self.values[argument] = value
        return value

    def allocate(self, buffer: Buffer, array: str, value: str) -> None:
        """Scratch that only kernels use is plain bytes, since the library may lack its dtype or its strides."""
        library, wanted, lead = self.placement.library, self.describe(buffer), 0
        if buffer.role == "scratch" and (buffer not in self.as_arrays or wanted.lead_bytes):
            lead = -(-wanted.lead_bytes // ALIGNMENT) * ALIGNMENT  # before element (0, ..., 0), for negative strides
            library = NUMPY if wanted.gpu is None else library
            wanted = Description(uint8, (lead + wanted.bytes,), (1,), wanted.gpu)
        allocator = library.scratch_allocator if buffer.role == "scratch" else library.allocator
        allocate = self.constant(allocator(wanted, self.placement.like))
        failure = self.constant(partial(allocation_failure, self.describe(buffer)))
        self.add(f"try: {array} = {allocate}()", f"except Exception as error: raise {failure}(error) from None")
        self.add(f"{value} = {self.constant(library.address)}({array})")
        if lead:
            self.add(f"{value} += {self.constant(lead)}")

    def view(self, result: Result) -> str:
        """An expression for an array with the layout of `result`, which may be the buffer's own array."""
        self.value(buffer := result.buffer)
        array = f"k{self.arrays[buffer]}" if buffer in self.returned else self.arrays[buffer]
        whole, wanted = self.describe(buffer), self.layout(result)
        if not (offset := value_of(result.offset, self.sizes)):
            if wanted.is_laid_out_as(whole):
                return array
            transposed = replace(whole, shape=whole.shape[::-1], strides=whole.strides[::-1])
            if len(whole.shape) == 2 and wanted.is_laid_out_as(transposed):
                return f"{array}.T"
        return f"{self.constant(self.native().viewer(wanted, offset))}({array})"

    def handed(self, result: Result) -> str:
        """An expression for an operand of a call. An argument or another call's result is passed on unchecked."""
        is_whole = result == Result(result.buffer, result.buffer.shape, result.buffer.strides)
        return self.arrays[result.buffer] if is_whole and result.buffer in self.arrays else self.view(result)

    def result(self, result: Result) -> str:
        if result.buffer in self.returned:
            return self.handed(result)
        self.value(result.buffer)
        array = self.arrays[result.buffer]
        if result.buffer.role == "output":
            return f"{array}.owner" if self.placement.library is DLPACK else array
        library, wanted = self.native(), self.layout(result)
        if not wanted.span:
            return f"{self.constant(library.allocator(wanted, self.placement.like))}()"
        return f"{self.constant(library.viewer(wanted, value_of(result.offset, self.sizes)))}({array})"

    def layout(self, result: Result) -> Description:
        return self.describe(replace(result.buffer, shape=result.shape, strides=result.strides))

    def describe(self, buffer: Buffer) -> Description:
        return describe(buffer, self.sizes, self.placement.gpu)


def _borrowing(gpu: int, stream: Callable[[], int]) -> int:
    """The stream for a call on borrowed arrays, once they and the memory of `stream`'s allocator are ready for it."""
    if (own := stream()) != driver.STREAM:
        driver.call("cuStreamSynchronize", own)
    if driver.current_context() != (primary := driver.primary_context(gpu)):
        with driver.in_context(primary):  # a producer may have ordered its work before this context's stream
            driver.call("cuStreamSynchronize", driver.STREAM)
    return driver.STREAM
