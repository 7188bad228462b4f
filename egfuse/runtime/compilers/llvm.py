"""LLVM IR to PTX or to the CPU's object code, and object code into this process, by llvmlite."""

import itertools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from llvmlite import binding

from egfuse.runtime.compilers import architecture, stale_addresses
from egfuse.runtime.parallel import interruptible, stop_if_abandoned
from egfuse.support.errors import Error

_PTX_TRIPLE = "nvptx64-nvidia-cuda"
# The architectures that PTX is written for, each with the first PTX ISA that has all we use. CUDA 13.0 takes up to 9.0.
# Any other GPU gets the last one before it, which its driver can assemble: LLVM aborts on a pair that it does not know.
_PTX_VERSIONS = {80: 81, 86: 81, 87: 81, 89: 81, 90: 81, 100: 87, 103: 88, 110: 90, 120: 88, 121: 88}

# LLVM 22's straight-line strength reduction compares each integer sum and product with all earlier ones: 1,800 take
# 4 s, and 3,000 take 14 s. Only effort 0 leaves that pass out.
_MOST_OPTIMISED_OPS = 3000

_LOADS_A_JIT = 128  # then a new JIT is made, since each keeps 9 KB a load until all its code is unloaded

_lock = threading.RLock()  # target machines and the JIT are shared; llvmlite runs one call at a time in any case
_library_numbers = itertools.count()
# Unloading takes llvmlite's lock, so it is put off until the next load: a finalizer may run at any moment.
_unused: list[tuple[Any, Any]] = []  # a tracker, and its JIT


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str = ""


@dataclass(frozen=True)
class Loaded:
    """The code at `address` is freed some time after this object dies."""

    address: int
    tracker: Any


@cache
@interruptible
def host() -> Processor:
    return Processor(
        binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    )


@interruptible
def compile_cpu(llvm_ir: str, processor: Processor | None = None, effort: int = 2) -> bytes:
    with _module(llvm_ir, processor or host(), effort) as (module, machine, _):
        return bytes(machine.emit_object(module))


@interruptible
def load_cpu(object_code: bytes, name: str, *more: str) -> Loaded:
    """The tracker gives the addresses of `more` functions, by name."""
    library = binding.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for symbol in (name, *more):
        library.export_symbol(symbol)
    with _lock:
        while _unused:
            tracker, jit = _unused.pop()
            tracker.close()
        number = next(_library_numbers)
        jit = _jit(number // _LOADS_A_JIT)
        tracker = library.link(jit, f"egfuse{number}")
    loaded = Loaded(tracker[name], tracker)
    weakref.finalize(loaded, _unused.append, (tracker, jit))
    return loaded


@interruptible
def compile_ptx(llvm_ir: str, capability: int) -> str:
    """The driver's assembler does the optimising, so only the back end runs here. Effort 0 leaves copies in loops, so
    it is only for kernels that would take too long."""
    effort = 1 if llvm_ir.count("= add ") + llvm_ir.count("= mul ") <= _MOST_OPTIMISED_OPS else 0
    known = max(each for each in _PTX_VERSIONS if each <= capability)
    processor = Processor(_PTX_TRIPLE, architecture(llvm_ir, known), f"+ptx{_PTX_VERSIONS[known]}")
    with _module(llvm_ir, processor, effort) as (module, machine, context):
        if "@__nv_" in llvm_ir:
            _link_libdevice(module, machine, context)
        return stale_addresses.checked(str(machine.emit_assembly(module)))


@contextmanager
def _module(llvm_ir: str, processor: Processor, effort: int) -> Iterator[tuple[Any, Any, Any]]:
    """A context of its own frees the module's types and constants with it."""
    with _lock, binding.create_context() as context:
        stop_if_abandoned()
        machine = _machine(processor, effort)
        target = f'target triple = "{processor.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        with binding.parse_assembly(target + llvm_ir, context) as module:
            module.verify()  # the back ends abort the process on bad input
            yield module, machine, context


@cache
def _machine(processor: Processor, effort: int) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, effort, reloc="pic", codemodel="small")


@lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # The other linker maps code and constants apart, and aborts the process if they land over 2 GB from each other.
    return binding.create_lljit_compiler(use_jit_link=True)


@cache
def _libdevice() -> bytes:
    try:
        from cuda import pathfinder
    except ImportError as error:
        raise Error('this kernel needs libdevice with emit="ptx": install egfuse[cuda]') from error
    try:
        return Path(pathfinder.find_bitcode_lib("device")).read_bytes()
    except pathfinder.BitcodeLibNotFoundError as error:
        raise Error(
            f'this kernel needs libdevice with emit="ptx": install egfuse[cuda], or set CUDA_HOME ({error})'
        ) from error


def _link_libdevice(module: Any, machine: Any, context: Any) -> None:
    own = {function.name for function in module.functions if not function.is_declaration}
    library = binding.parse_bitcode(_libdevice(), context)
    library.triple, library.data_layout = module.triple, module.data_layout
    module.link_in(library)
    for function in module.functions:
        if not function.is_declaration and function.name not in own:
            function.linkage = "internal"
    # Dropping the unused functions first saves optimising them all.
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(1))
    with builder, binding.create_new_module_pass_manager() as passes:
        passes.add_global_dead_code_eliminate_pass()
        passes.run(module, builder)
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(1))
    with builder, builder.getModulePassManager() as passes:
        passes.run(module, builder)
