"""What each target is: its machine, and how kernel IR becomes its source and its binary."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Literal

from egfuse.codegen import ir
from egfuse.codegen.shared_memory import shared_bytes
from egfuse.extract.machines.cpu import host_cpu
from egfuse.extract.machines.description import Machine
from egfuse.extract.machines.gpus import GPUS, SIMULATED, gpu
from egfuse.runtime import driver
from egfuse.runtime.compilers.stale_addresses import StaleAddress
from egfuse.runtime.executable import Binary
from egfuse.runtime.parallel import interruptible, map_distinct
from egfuse.support.errors import Error

Emit = Literal["cuda", "ptx"]
_ARCHITECTURES = sorted(GPUS)  # a GPU that is in the machine may be a later one


@dataclass(frozen=True)
class Target:
    machine: Machine
    capability: int | None = None  # of a GPU
    simulated: bool = False
    processor: str = ""  # a CPU's model and features: its code must not be taken from the cache on another
    ordinal: int | None = field(default=None, repr=False, compare=False)  # of a GPU that is in this machine

    @property
    def device(self) -> str:
        """The model of the hardware. It is empty for a target that only compiles, and for the simulator."""
        if self.ordinal is not None:
            return driver.name(self.ordinal)
        if self.capability is not None:
            return ""
        from egfuse.runtime.compilers.llvm import host

        return host().name


def default_target_name() -> str:
    return "cuda" if driver.has_gpu() else "cpu"


def target_named(name: str, ordinal: int | None = None, stream: Callable[[], int] = driver.default_stream) -> Target:
    """For "cuda", `ordinal` says which GPU, if not the current one, and `stream` which share of it."""
    match name:
        case "cpu":
            return _host()
        case "sim":
            return Target(SIMULATED, 90, simulated=True)
        case "cuda":
            driver.api()  # raises in a forked child, where all that follows may be known already
            ordinal = driver.current_gpu() if ordinal is None else ordinal
            machine, capability = driver.machine(ordinal, stream), driver.capability(ordinal)
        case _:
            capability = int(name.removeprefix("sm_"))
            machine, ordinal = gpu(capability), None
    if capability < _ARCHITECTURES[0]:
        raise Error(f"egfuse needs a GPU of sm_{_ARCHITECTURES[0]} or later, and the target is sm_{capability}")
    if ordinal is None and capability not in _ARCHITECTURES:
        raise Error(f"there is no architecture {name}; there are {', '.join(f'sm_{n}' for n in _ARCHITECTURES)}")
    return Target(machine, capability, ordinal=ordinal)


@cache
@interruptible
def _host() -> Target:
    from egfuse.runtime.compilers.llvm import host

    return Target(host_cpu(), processor=repr(host()))


def nvrtc_path(target: Target, emit: Emit) -> str | None:
    """The NVRTC that this process uses, if the target needs one. It may be one that PyTorch has loaded."""
    if target.capability is None or target.simulated or emit != "cuda":
        return None
    try:
        from cuda import pathfinder

        path: str = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or ""
    except (ImportError, RuntimeError) as error:
        raise Error("compiling CUDA C++ needs NVRTC: install egfuse[cuda]") from error
    return path


def compiler_of(target: Target, emit: Emit) -> str:
    """Tells one build of NVRTC from another, wherever it is installed."""
    path = nvrtc_path(target, emit)
    return f"{os.path.basename(path)} of {os.path.getsize(path)} bytes" if path else ""


def build(kernels: Sequence[ir.Kernel], target: Target, emit: Emit) -> list[tuple[str, Binary]]:
    """The source and the binary of each kernel."""
    from egfuse.codegen.cuda import print_cuda
    from egfuse.codegen.llvm import print_llvm

    def printed(kernel: ir.Kernel) -> str:
        if target.capability is None:
            return print_llvm(kernel, "cpu")
        return print_cuda(kernel, target.capability) if emit == "cuda" else print_llvm(kernel, "ptx", target.capability)

    def compiled(text: str) -> tuple[str, bytes]:
        try:
            return _compile(text, target.capability, emit, target.simulated)
        except StaleAddress:
            hiding = printed(replace(kernels[texts.index(text)], hides_indices=True))
            return _compile(hiding, target.capability, emit, target.simulated)

    texts = list(map(printed, kernels))
    built = map_distinct(compiled, texts)
    return [
        (source, Binary(k.name, image, k.threads, k.cluster, k.resident, shared_bytes(k), k.dependent))
        for k, (source, image) in zip(kernels, built, strict=True)
    ]


@lru_cache(maxsize=256)
@interruptible
def _compile(text: str, capability: int | None, emit: Emit, simulated: bool) -> tuple[str, bytes]:
    """The source that users see, and the image. A compiler takes long to import, so none is before it is needed."""
    if capability is not None and emit == "cuda":
        if simulated:
            return text, b""
        from egfuse.runtime.compilers.nvrtc import compile_cuda

        return text, compile_cuda(text, capability)
    from egfuse.runtime.compilers.llvm import compile_cpu, compile_ptx

    if capability is None:
        return text, compile_cpu(text)
    ptx = compile_ptx(text, capability)
    return ptx, ptx.encode()
