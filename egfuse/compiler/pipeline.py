"""The compiler's stages in order, and the disk cache around them.

    Fusion --graph_for--> Graph --saturated--> EGraph --Planner--> Plan --assemble--> Executable

A `Program` asks its `Pipeline` for one executable for each `Request`: a class of sizes and layouts, on a target.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from egfuse.compiler.options import Options, parse_options
from egfuse.compiler.program import Program, Request, symbols_of
from egfuse.compiler.stages import assemble, graph_for, inquiry, planner_for, saturated
from egfuse.compiler.tuning.advice import Advice
from egfuse.compiler.tuning.entries import Key, fusion_digest, layout_digest
from egfuse.explanation import Explanation
from egfuse.extract.random_choices import RandomChoices
from egfuse.graph.fusion import Fusion
from egfuse.runtime import cache
from egfuse.runtime.executable import Executable
from egfuse.runtime.interpreter_state import compiling
from egfuse.runtime.targets import compiler_of, target_named
from egfuse.support.errors import Error

if TYPE_CHECKING:
    from egfuse.extract.graph_variant import GraphVariant
    from egfuse.extract.plan import Plan
    from egfuse.extract.planner import Planner
    from egfuse.extract.terms.choice import Choice
    from egfuse.rules.egraph import EGraph


@dataclass(frozen=True)
class Pipeline:
    fusion: Fusion
    options: Options
    choices: RandomChoices | None = None
    processes: int = 1  # that may plan side by side; more only in a worker, since they are forks

    def egraph(self, request: Request) -> EGraph:
        graph = graph_for(self.fusion, request)
        return saturated(graph, self.options.rules)

    def planner(self, request: Request) -> Planner:
        machine = self.options.tuning.calibrated(request.target)
        egraph, numerics = self.egraph(request), self.options.numerics
        return planner_for(egraph, machine, numerics, self.choices, request.blas, self.processes)

    def variant(self, request: Request, advice: Advice | None = None) -> GraphVariant:
        return (advice or self._advice(request)).choose(self.planner(request))

    def plan(self, request: Request, advice: Advice | None = None) -> Plan:
        return self.variant(request, advice).plan()

    @compiling()
    def compile(self, request: Request, advice: Advice | None = None) -> Executable:
        return assemble(self.plan(request, advice), request.target, self.options.emit)

    @compiling()
    def executable(self, request: Request) -> Executable:
        """`compile`, through the disk cache."""
        if request.target.simulated or self.choices is not None:
            return self.compile(request)
        advice = self._advice(request)
        if (executable := cache.read(key := self.cache_key(request, advice))) is None:
            executable = self.compile(request, advice)
            if not advice.is_stale:  # a cache hit would hide the warning about a stale entry
                cache.write(key, executable)
        return executable

    def cache_key(self, request: Request, advice: Advice | None = None) -> str:
        options, advice = self.options, advice or self._advice(request)
        tuned = repr((advice.fingerprint, options.tuning.calibrated(request.target)))
        rules = [rule.fingerprint for rule in options.rules]
        if any(rule.is_opaque for rule in options.rules):  # such a rule has no fingerprint, so the e-graph stands in
            egraph = self.egraph(request)
            rules = [repr((egraph.classes, egraph.roots, egraph.stages))]
        compiler = f"{options.emit} {compiler_of(request.target, options.emit)}"
        return cache.key(repr((self.fusion.portable(), request)), compiler, options.numerics, tuned, *rules)

    def tuning_key(self, request: Request) -> Key:
        target, options = request.target, self.options
        digests = fusion_digest(self.fusion), layout_digest(request.specialization)
        emit = options.emit if target.machine.is_gpu else "llvm"
        return Key(*digests, target.machine.name, target.device, options.numerics, emit)

    @compiling()
    def explanation(self, request: Request, executable: Executable) -> Explanation:
        """Plans again, which gives the same plan, and also costs the variants that a quick search passes over."""
        from egfuse.explanation.report import report

        advice, planner = self._advice(request), self.planner(request)
        chosen = advice.choose(planner)
        others = [variant for variant in planner.explore() if variant.choice is not chosen.choice]
        sources = [kernel.source for kernel in executable.launches]
        tuned = advice.entry.describe() if advice.entry and not advice.is_stale else ""
        rules = {rule: [e for e in rule.equations if e in planner.egraph.applied] for rule in self.options.rules}
        outcomes = list(self._outcomes(planner.egraph, chosen.choice))
        return Explanation(report(chosen, others, sources, rules, outcomes, request.specialization, tuned))

    def _outcomes(self, egraph: EGraph, choice: Choice) -> Iterator[str]:
        """What came of each of the user's rules. One may be needed for the chosen terms, and have made none."""
        if not (rules := [rule for rule in self.options.offered if not rule.built_in]):
            return
        whole, roots = inquiry(egraph.graph, self.options), [choice.terms[root] for root in egraph.roots]
        for rule in rules:
            if not whole.has_fired(rule):
                yield f"{rule.name}: not fired: {whole.obstacle(rule)}"
            elif rule.name in choice.rules or not inquiry(egraph.graph, self.options, without=rule).holds(roots):
                yield f"{rule.name}: fired and chosen"
            else:
                yield f"{rule.name}: fired and not chosen"

    def _advice(self, request: Request) -> Advice:
        if not (tuning := self.options.tuning).entries:
            return Advice(tuning)
        key = self.tuning_key(request)
        entry = None if request.updates_out else tuning.find(key)  # the tuner never sees that graph
        return Advice(tuning, key, entry)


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
