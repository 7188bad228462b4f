"""Runs the stages of a definition, for calls whose inputs have one exact signature."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from egfuse.compiler.pipeline import compile
from egfuse.compiler.program import Program
from egfuse.graph.fusion import Fusion
from egfuse.graph.sizes import measure
from egfuse.ir.extents import values_of
from egfuse.nvfuser.builder import LibraryCall
from egfuse.nvfuser.ops.creation import OFFSET_STEP
from egfuse.nvfuser.schedules import left_open
from egfuse.nvfuser.stages import Whole, cut
from egfuse.runtime.calls import MISS, miss
from egfuse.runtime.launchers import Call
from egfuse.support.errors import Error

Watcher = Callable[[Program, Mapping[str, Any], Sequence[Any]], object]  # sees a program, its options and arguments
WATCHERS: list[Watcher] = []  # of each call with new arguments


class Compiled:
    """The programs for one signature of the inputs."""

    def __init__(self, whole: Whole, options: Mapping[str, Any]) -> None:
        self.whole, self.stages, self.options = whole, cut(whole), options
        self._programs: dict[int, Program] = {}

    def require_fits(self, sizes: Mapping[str, int]) -> None:
        measure(self.whole.fusion, [values_of(argument.term.shape, sizes) for argument in self.whole.fusion.arguments])

    def program(self, number: int, arguments: Sequence[Any]) -> Program:
        if number not in self._programs:
            fusion = self.stages[number].work
            assert isinstance(fusion, Fusion)
            self._programs[number] = _compile(fusion, arguments, self.options)
        return self._programs[number]

    def programs(self) -> list[Program]:
        return list(self._programs.values())


def _compile(fusion: Fusion, arguments: Sequence[Any], options: Mapping[str, Any]) -> Program:
    """nvFuser binds loops in any order. Where egfuse has no kernel for that, it warns and drops the bindings."""
    unbound = fusion.copy()
    unbound.schedules = {
        term: tuple(step for step in steps if not step.action.startswith("bind"))
        for term, steps in fusion.schedules.items()
    }
    if unbound.schedules != fusion.schedules:
        try:
            return compile(fusion, **options)._for_arguments(arguments)
        except Error as error:
            left_open("how the loops of a hand schedule run", error)
    return compile(unbound, **options)


def _seed(device: torch.device, draws: int) -> int:
    """From PyTorch's generator. On a GPU it is what a script would give as `rng_seed` and `rng_offset`."""
    if device.type != "cuda":
        return int(torch.empty((), dtype=torch.int64, device=device).random_())
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4 * draws)
    return (generator.initial_seed() + offset // 4 * OFFSET_STEP + 2**63) % 2**64 - 2**63


class Run:
    def __init__(self, compiled: Compiled, sizes: Mapping[str, int], device: torch.device, numbers: list[int]) -> None:
        """`numbers` are the positions of the tensors that are passed by value."""
        whole = compiled.whole
        self.compiled, self._device, self.numbers = compiled, device, numbers
        dummy = torch.empty((), dtype=torch.bool, device=device)
        self._dummies = [dummy.expand(values_of(shape, sizes)) for shape in whole.dummies]
        self._seed_at = next((n for n, argument in enumerate(whole.fusion.arguments) if argument.name == "seed"), None)
        self._results = [(r.value, values_of(r.expanded, sizes)) for r in whole.results]
        last_use = {value: number for number, stage in enumerate(compiled.stages) for value in stage.reads}
        last_use |= {value: -1 for value, _ in self._results}
        self._dead = [[v for v in dict.fromkeys(s.reads) if last_use[v] == n] for n, s in enumerate(compiled.stages)]
        self.warm: list[Call] = [miss] * len(compiled.stages)
        is_plain = self._results == [(value, ()) for value in compiled.stages[-1].writes]
        self.is_direct = is_plain and not (whole.calls or whole.dummies or whole.draws)  # a program does it all

    def __call__(self, inputs: Sequence[Any], watcher: Watcher | None = None) -> list[torch.Tensor]:
        values = dict(enumerate([*inputs, *self._dummies]))
        if self._seed_at is not None:
            values[self._seed_at] = _seed(self._device, self.compiled.whole.draws)
        for number, stage in enumerate(self.compiled.stages):
            arguments = tuple([values[value] for value in stage.reads])
            if isinstance(stage.work, LibraryCall):
                results = _call_library(stage.work, arguments)
            elif watcher is not None or (results := self.warm[number](arguments)) is MISS:
                program = self.compiled.program(number, arguments)
                for watch in [*WATCHERS, *filter(None, [watcher])]:
                    watch(program, self.compiled.options, arguments)
                self.warm[number], results = program._call_anew(arguments)
            values.update(zip(stage.writes, (results,) if len(stage.writes) == 1 else results, strict=True))
            for value in self._dead[number]:
                del values[value]
        return [values[value].expand(shape) if shape else values[value] for value, shape in self._results]


def _call_library(call: LibraryCall, arguments: Sequence[torch.Tensor]) -> Any:
    kind = "cpu" if arguments[0].is_cpu else "cuda"
    try:
        # The definition has chosen the dtypes.
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            return call.function(*arguments)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Error(f"{call.name} of {[list(x.shape) for x in arguments]}: {error}") from None
