"""All the stages, from a fusion to a program. They are imported on a cache miss alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from egfuse.compiler.options import Options, parse_options
from egfuse.compiler.program import Program, Request, symbols_of
from egfuse.compiler.tuning.entries import Entry, Key, fusion_digest, layout_digest
from egfuse.explanation import Explanation
from egfuse.extract.decisions import LocalDecisions
from egfuse.extract.machines.description import Machine
from egfuse.extract.random_choices import RandomChoices
from egfuse.graph.fusion import Fusion
from egfuse.graph.specialization import specialize
from egfuse.ir.checked_updates import with_guarded_updates, with_outputs_as_updates
from egfuse.ir.graph import Graph
from egfuse.ir.index import row_major
from egfuse.runtime import cache
from egfuse.runtime.executable import Executable, Kernel
from egfuse.runtime.interpreter_state import compiling
from egfuse.runtime.targets import Emit, Target, build, compiler_of, target_named
from egfuse.support.errors import Error

if TYPE_CHECKING:
    from egfuse.extract.graph_variant import GraphVariant
    from egfuse.extract.plan import Plan
    from egfuse.extract.planner import Planner
    from egfuse.rules.egraph import EGraph


class _StoredVerdicts:
    """The rules that have passed their check, each as an empty entry of the disk cache."""

    def __contains__(self, fingerprint: str) -> bool:
        return cache.read(cache.key("checked", fingerprint)) is not None

    def add(self, fingerprint: str) -> None:
        cache.write(cache.key("checked", fingerprint), Executable((), (), (), ()))


@dataclass(frozen=True)
class Pipeline:
    fusion: Fusion
    options: Options
    choices: RandomChoices | None = None

    def graph(self, request: Request) -> Graph:
        graph = specialize(self.fusion, request.specialization)
        if request.updates_out:
            graph = with_outputs_as_updates(graph)
        if request.row_major:
            graph = replace(graph, outputs=tuple(replace(o, strides=row_major(o.term.shape)) for o in graph.outputs))
        return with_guarded_updates(graph)

    def egraph(self, request: Request) -> EGraph:
        from egfuse.rules.egraph.saturate import saturate

        return saturate(self.graph(request), self.options.rules, _StoredVerdicts())

    def planner(self, request: Request) -> Planner:
        from egfuse.codegen.families import FAMILIES
        from egfuse.extract.planner import Planner

        machine = self._machine(request.target)
        return Planner(self.egraph(request), machine, FAMILIES, self.options.numerics, self.choices)

    def plan(self, request: Request) -> Plan:
        return self._choose(self.planner(request), request)[0].plan()

    @compiling()
    def executable(self, request: Request) -> Executable:
        """`compile`, through the disk cache."""
        if request.target.simulated or self.choices is not None:
            return self.compile(request)
        if (executable := cache.read(key := self.cache_key(request))) is None:
            executable, is_as_asked = self._compiled(request)
            if is_as_asked:  # or else the next process would not be warned of a stale entry
                cache.write(key, executable)
        return executable

    @compiling()
    def compile(self, request: Request) -> Executable:
        return self._compiled(request)[0]

    def cache_key(self, request: Request) -> str:
        options, entry = self.options, self._entry(request)
        tuned = repr((entry.plan if entry else self._local_decisions(request), self._machine(request.target)))
        rules = [rule.fingerprint for rule in options.rules]
        if any(rule.is_opaque for rule in options.rules):  # only what such a rule does here tells it from another
            egraph = self.egraph(request)
            rules = [repr((egraph.classes, egraph.roots, egraph.stages))]
        compiler = f"{options.emit} {compiler_of(request.target, options.emit)}"
        return cache.key(self.fusion.to_json(), repr(request), compiler, options.numerics, tuned, *rules)

    def tuning_key(self, request: Request) -> Key:
        target, options = request.target, self.options
        digests = fusion_digest(self.fusion), layout_digest(request.specialization)
        emit = options.emit if target.machine.is_gpu else "llvm"
        return Key(*digests, target.machine.name, target.device, options.numerics, emit)

    @compiling()
    def explanation(self, request: Request, executable: Executable) -> Explanation:
        """Plans again, which gives the same plan, and also costs the variants that a quick search passes over."""
        from egfuse.explanation.report import report

        chosen, entry = self._choose(planner := self.planner(request), request)
        others = [variant for variant in planner.explore() if variant.choice is not chosen.choice]
        sources = [kernel.source for kernel in executable.kernels]
        tuned = entry.describe() if entry else ""
        return Explanation(report(chosen, others, sources, self.options.rules, request.specialization, tuned))

    def _compiled(self, request: Request) -> tuple[Executable, bool]:
        variant, followed = self._choose(self.planner(request), request)
        return assemble(variant.plan(), request.target, self.options.emit), followed is self._entry(request)

    def _machine(self, target: Target) -> Machine:
        tuning = self.options.tuning
        return tuning.calibrated(target.machine, target.device) if tuning.machines else target.machine

    def _entry(self, request: Request) -> Entry | None:
        may_be_tuned = self.options.tuning.entries and not request.updates_out  # the tuner never sees that graph
        return self.options.tuning.find(self.tuning_key(request)) if may_be_tuned else None

    def _local_decisions(self, request: Request) -> LocalDecisions | None:
        tuning = self.options.tuning
        return tuning.local_decisions(self.tuning_key(request)) if tuning.entries else None

    def _choose(self, planner: Planner, request: Request) -> tuple[GraphVariant, Entry | None]:
        """The variant that the fusion's own tuning entry names, with that entry. Or else the cost model's."""
        from egfuse.extract.loops.body import Refusal

        if (entry := self._entry(request)) is None:
            return planner.cheapest(self._local_decisions(request)), None
        try:
            return planner.exactly(entry.plan), entry
        except Refusal as refusal:
            self.options.tuning.skip(entry, str(refusal))
            return planner.cheapest(), None


def assemble(plan: Plan, target: Target, emit: Emit) -> Executable:
    from egfuse.codegen.lower import lower
    from egfuse.codegen.verify import verify

    launches = lower(plan)
    distinct = list({id(launch.kernel): launch.kernel for launch in launches}.values())
    for kernel in distinct:
        verify(kernel)
    compiled = dict(zip(map(id, distinct), build(distinct, target, emit), strict=True))
    built = [compiled[id(launch.kernel)] for launch in launches]
    kernels = tuple(
        Kernel(
            source, planned.description, planned.estimate_us, planned.traffic_bytes, binary,
            launch.blocks, launch.arguments, launch.kernel if target.simulated else None,
        )
        for planned, launch, (source, binary) in zip(plan.kernels, launches, built, strict=True)
    )  # fmt: skip
    return Executable(plan.buffers, kernels, plan.results, tuple(check.message for check in plan.graph.checks))


def compile(fusion: Fusion, /, **options: Any) -> Program:
    """A program that computes `fusion`. The options are `target`, `emit`, `numerics`, `rules`, `without`, `tuning`."""
    return compile_at_random(fusion, None, **options)


def compile_at_random(fusion: Fusion, choices: RandomChoices | None, /, **options: Any) -> Program:
    """`compile`, with `choices` in place of the cost model's choices. It is for tests."""
    if not isinstance(fusion, Fusion):
        raise Error(f"compile takes a Fusion, and got a {type(fusion).__name__}; for a function, use jit")
    pipeline = Pipeline(fusion.copy(), parse_options(options), choices)
    program = Program(pipeline)
    if pipeline.options.target is not None:
        target_named(pipeline.options.target)  # raises if this machine lacks it
        if not symbols_of(fusion):
            program.kernels  # noqa: B018 - nothing waits for a call, so compile now
    return program
