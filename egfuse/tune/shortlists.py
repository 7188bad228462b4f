"""A short search while a program is compiled: each distinct kernel's best few schedules are timed, each by itself.

Kernel boundaries stay as the cost model drew them, so forty equal layers take as long as one, and only one kernel's
memory is needed at a time. The winners are kept in the disk cache, and reach the planner as a tuning entry.
"""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from egfuse.compiler.pipeline import Pipeline
from egfuse.compiler.program import Request
from egfuse.compiler.stages import assemble
from egfuse.compiler.tuning.entries import Entry, Tuning
from egfuse.compiler.workers import Job
from egfuse.extract.buffers import Buffer
from egfuse.extract.decisions import Decisions, Fields, KernelDecision
from egfuse.extract.graph_variant import GraphVariant
from egfuse.extract.partition.groups import BuiltGroup
from egfuse.extract.plan import PlannedKernel
from egfuse.graph.specialization import bind, declared_layouts
from egfuse.ir.dtypes import bool_
from egfuse.runtime import cache
from egfuse.runtime.calls import describe
from egfuse.runtime.devices import ALIGNMENT, Device
from egfuse.runtime.executable import Executable, buffers_of, decode, encode
from egfuse.runtime.interpreter_state import compiling
from egfuse.runtime.scalars import packer
from egfuse.runtime.targets import Target
from egfuse.support.processes import Failure, Process
from egfuse.tune import trials
from egfuse.tune.builds import WORTH_TIMING
from egfuse.tune.raw_calls import Place, Run, rounded_up

BEST_FEW = 5  # schedules of a kernel, the cost model's choice among them; each other family's best comes besides
_SECONDS = 120  # for one kernel's schedules, after which the timing process has hung
_FLOAT_BYTE = 0x3C  # repeated, it is an ordinary number in every float type


def measured(job: Job, process: Process) -> Tuning:
    """The job's tuning, and the schedules that beat the cost model's. `process` times them, unless that was done."""
    pipeline, request = job.stages()
    tuning, key = pipeline.options.tuning, pipeline.tuning_key(request)
    if not request.target.device or key in tuning.entries:
        return tuning
    name = cache.key("measured", pipeline.cache_key(request), request.target.device)
    if (stored := cache.read_bytes(name)) is not None:
        winners = {kernel: _fields(fields) for kernel, fields in json.loads(stored).items()}
    else:
        sizes = bind(job.fusion, declared_layouts(job.fusion, **job.sizes))[1]
        try:
            winners = _search(pipeline, request, sizes, process)
        except Failure as failure:
            process.stop()  # a GPU's context stays broken after a fault
            warnings.warn(f"egfuse keeps the cost model's plan, since timing others failed: {failure}", stacklevel=2)
            return tuning
        cache.write_bytes(name, json.dumps(winners).encode())
    if not winners:
        return tuning
    # It is the entry of no fusion, so it decides only these kernels. Its gain is the least, so the user's entries win.
    plan = Decisions((), "", tuple(KernelDecision((), (), fields, kernel) for kernel, fields in winners.items()))
    entry = Entry(key._replace(fusion="measured"), "", "", plan, 0, 1 + 1e-9, 1, len(winners), "finished", "")
    return replace(tuning, entries={**tuning.entries, entry.key: entry})


def _fields(stored: Sequence[Sequence[object]]) -> Fields:
    return tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in stored)  # type: ignore[misc]


@compiling()
def _search(pipeline: Pipeline, request: Request, sizes: Mapping[str, int], process: Process) -> dict[str, Fields]:
    default = pipeline.variant(request)
    shortlists = {key: found for key, (group, _, _) in _alone(default).items() if len(found := _shortlist(group)) > 1}
    built: dict[str, dict[Fields, bytes]] = {key: {} for key in shortlists}  # the default comes first
    for rank in range(max(map(len, shortlists.values()), default=0)):
        wanted = {key: found[rank] for key, found in shortlists.items() if rank < len(found)}
        variant = default.tuned(wanted) if rank else default
        kernels = {key: found[1:] for key, found in _alone(variant).items() if key in wanted}
        plan = replace(variant.plan(), kernels=tuple(kernel for _, kernel in kernels.values()))
        for (key, (fields, _)), kernel in zip(kernels.items(), plan.kernels, strict=True):
            whole = assemble(replace(plan, kernels=(kernel,), calls=()), request.target, pipeline.options.emit)
            buffers = tuple(dict.fromkeys(buffers_of(whole.steps[0])))
            built[key].setdefault(fields, encode(Executable(buffers, whole.steps, (), whole.checks)))
    winners = {}
    for key, plans in built.items():
        if len(plans) > 1 and (best := process.call(_SECONDS, fastest, request.target, [*plans.values()], dict(sizes))):
            winners[key] = list(plans)[best]
    return winners


def _alone(variant: GraphVariant) -> dict[str, tuple[BuiltGroup, Fields, PlannedKernel]]:
    """For each key, a group that has a kernel to itself, its schedule, and that kernel."""
    pairs = zip(variant.bundles(), variant.plan().kernels, strict=True)
    single = ((*members[0], kernel) for members, kernel in pairs if len(members) == 1)
    return {group.key: (group, candidate.schedule.fields(), kernel) for group, candidate, kernel in single}


def _shortlist(group: BuiltGroup) -> list[Fields]:
    """All leave as many partial results as the first, or the kernel that reads those would change too."""
    own = group.candidates[0]
    ranked = [each for each in group.allowed if each.estimate.us <= WORTH_TIMING * own.estimate.us]
    ranked = [each for each in ranked if group.parts(each) == group.parts(own)]
    best_of_families = {each.family: each for each in reversed(ranked)}
    return list(dict.fromkeys(each.schedule.fields() for each in (own, *ranked[:BEST_FEW], *best_of_families.values())))


def fastest(target: Target, plans: Sequence[bytes], sizes: Mapping[str, int]) -> int:
    """In the timing process: the position of the one that surely beats the first, or else 0."""
    (device, stopwatch), executables = trials.tools(target), list(map(decode, plans))
    device.trim()
    places: dict[Place, object] = {}
    blocks, runs = [], [Run(device, executable, sizes, device.allocate) for executable in executables]
    for run, executable in zip(runs, executables, strict=True):
        for buffer in executable.buffers:
            low, high = describe(buffer, sizes).byte_range
            if buffer.role == "scratch":
                _fill(device, buffer, run.scratch.address + run.offsets[buffer] + low, high - low)
            elif buffer.role == "scalar":
                places["scalar", buffer.position] = packer(buffer.dtype)(buffer.dtype.is_float)
            elif buffer.role != "faults" and (buffer.role, buffer.position) not in places:
                lead = rounded_up(-low, ALIGNMENT) + buffer.alignment % 16
                blocks.append(block := device.allocate(lead + high))
                _fill(device, buffer, block.address, block.size)
                places[buffer.role, buffer.position] = block.address + lead

    def timer(chosen: Sequence[Run], repeats: int) -> trials.Times:
        return stopwatch.times(
            [partial(run, places) for run in chosen], repeats, kernels=max(r.host_work for r in runs)
        )

    timer(runs, 1)  # loads them
    won = trials.contest(timer, runs[0], runs[0], trials.screen(timer, runs))
    return runs.index(won[0]) if won else 0


def _fill(device: Device, buffer: Buffer, address: int, size: int) -> None:
    """Any integer may be an index, and any bool a mask that lets work be skipped."""
    if size:
        device.fill(address, _FLOAT_BYTE if buffer.dtype.is_float else int(buffer.dtype is bool_), size)
