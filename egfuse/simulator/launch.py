"""One launch: checks its arguments against the kernel, and runs its blocks in batches."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from egfuse.codegen import ir
from egfuse.ir.dtypes import Number
from egfuse.simulator import boxes
from egfuse.simulator.batch import Array, Batch
from egfuse.simulator.boxes import View
from egfuse.simulator.faults import SimulationError
from egfuse.simulator.interpreter import run_batches
from egfuse.simulator.regions import GlobalMemory, Region
from egfuse.simulator.values import uniform

Argument: TypeAlias = Region | View | Number

# Enough threads to hide the cost of a NumPy call; few enough that the values and race records of a batch stay small.
_BATCH_THREADS = 1 << 13
_BATCH_SHARED_ELEMENTS = 1 << 20

# Statements that order, or are ordered by, less than a whole block. Counting its barriers does not do for them.
_NEED_CLOCKS = (
    ir.WarpBarrier, ir.LoadFragment, ir.StoreFragment, ir.Arrive, ir.WaitPhase, ir.LoadBox, ir.StoreBox, ir.WaitBoxes,
    ir.AsyncFence, ir.StartProducts, ir.WaitProducts, ir.Roles,
)  # fmt: skip


def simulate(kernel: ir.Kernel, blocks: int, arguments: Sequence[Argument]) -> None:
    """Runs one launch of a verified kernel. Raises `SimulationError` at the first fault."""
    if blocks < 0 or blocks % kernel.cluster:
        raise SimulationError("launch", kernel.name, f"{blocks} blocks do not make clusters of {kernel.cluster}")
    scalars, regions, views = _bind(kernel, arguments)
    for tensor_map, view in views.items() if blocks else ():
        if (reason := boxes.refusal(tensor_map, view)) is not None:
            raise SimulationError("launch", kernel.name, f"{tensor_map.name} {reason}")
    memories = _memories(kernel, regions)
    globals_: dict[ir.Memory, GlobalMemory] = {p: memory for p, memory in memories.items() if isinstance(p, ir.Global)}
    maps = {parameter: (view, memories[parameter]) for parameter, view in views.items()}

    has_clocks = any(isinstance(statement, _NEED_CLOCKS) for statement in ir.walk(kernel.body))
    shared_elements = sum(memory.size for memory in kernel.shared)
    fitting = min(_BATCH_THREADS // kernel.threads, _BATCH_SHARED_ELEMENTS // max(shared_elements, 1))
    step = kernel.cluster if has_clocks else max(fitting // kernel.cluster, 1) * kernel.cluster
    batches = (Batch(kernel, first, min(step, blocks - first)) for first in range(0, blocks, step))
    with np.errstate(all="ignore"):
        run_batches(batches, scalars, globals_, maps, has_clocks)


def _bind(
    kernel: ir.Kernel, arguments: Sequence[Argument]
) -> tuple[dict[ir.Operand, Array], dict[ir.Global | ir.TensorMap, Region], dict[ir.TensorMap, View]]:
    if len(arguments) != len(kernel.parameters):
        raise SimulationError("launch", kernel.name, f"{len(arguments)} arguments for {len(kernel.parameters)}")
    scalars: dict[ir.Operand, Array] = {}
    regions: dict[ir.Global | ir.TensorMap, Region] = {}
    views: dict[ir.TensorMap, View] = {}
    for parameter, argument in zip(kernel.parameters, arguments, strict=True):
        if isinstance(parameter, ir.Value) and not isinstance(argument, Region | View):
            scalars[parameter] = uniform(parameter.dtype.to_bits(argument), parameter.dtype, 1)
        elif isinstance(parameter, ir.Global) and isinstance(argument, Region) and argument.dtype is parameter.dtype:
            regions[parameter] = argument
        elif (
            isinstance(parameter, ir.TensorMap)
            and isinstance(argument, View)
            and argument.region.dtype is parameter.dtype
        ):
            regions[parameter], views[parameter] = argument.region, argument
        else:
            wanted = {ir.Value: "a number", ir.Global: "a region", ir.TensorMap: "a view"}[type(parameter)]
            raise SimulationError("launch", kernel.name, f"{parameter.name} must be {wanted} of {parameter.dtype}")
    return scalars, regions, views


def _memories(
    kernel: ir.Kernel, regions: dict[ir.Global | ir.TensorMap, Region]
) -> dict[ir.Global | ir.TensorMap, GlobalMemory]:
    written = {region: parameter.name for parameter, region in regions.items() if parameter.written}
    for region, name in written.items():
        region.last_writer = kernel.name, name
        for parameter, other in regions.items():
            if other is not region and region.overlaps(other):
                raise SimulationError("launch", kernel.name, f"{name} is written, and overlaps {parameter.name}")
    memories = {region: GlobalMemory(region, region in written) for region in regions.values()}
    return {parameter: memories[region] for parameter, region in regions.items()}
