"""The properties of a case on a target. `check` raises if one is broken."""

import re
from contextlib import nullcontext
from dataclasses import dataclass, replace

import egfuse as eg
from egfuse.compiler.options import parse_options
from egfuse.compiler.pipeline import Pipeline
from egfuse.compiler.program import Program
from egfuse.extract.random_choices import RandomChoices
from egfuse.graph.calls import without_calls
from egfuse.graph.files import from_json
from egfuse.graph.fusion import is_scalar
from egfuse.graph.sizes import measure
from egfuse.ir.extents import values_of
from egfuse.ir.terms import Scatter, walk
from egfuse.runtime.transfer import to_numpy
from tests.fuzz.callees import WithCalls
from tests.fuzz.devices import OnGpu, OnHost
from tests.fuzz.oracle import Failure, Oracle, written
from tests.fuzz.schedules import among_few_schedules, on_tensor_cores, taking_over_small_buffers, with_wide_indices

ROUTES = ("cuda", "ptx")


def check(case, target, routes=ROUTES):
    """A target such as "sm_90" only compiles. The CPU and the simulator run the same code by either route.

    Gives the plans that were made.
    """
    try:
        with (
            on_tensor_cores() if case.settings.tensor_cores else nullcontext(),
            among_few_schedules(case.settings.choice_seed) if case.settings.few_schedules else nullcontext(),
            with_wide_indices() if case.settings.wide_indices else nullcontext(),
            taking_over_small_buffers(),
        ):
            return _check(case, target, routes[:1] if target in ("cpu", "sim") else routes)
    except eg.Error as error:
        unbound = _without_bindings(case.fusion)
        if unbound.schedules == case.fusion.schedules or not re.match(r"the hand schedule \[.*\]: .*: \w", str(error)):
            raise
        return check(replace(case, fusion=unbound), target, routes)  # bindings may be refused, with advice


def _without_bindings(fusion):
    other = fusion.copy()
    for term, steps in fusion.schedules.items():
        other.schedules[term] = tuple(step for step in steps if not step.action.startswith("bind"))
    return other


def _check(case, target, routes):
    plans, (fusion, seen) = {}, _as_compiled(case, target)
    programs = {route: _program(fusion, case.settings, target, route, plans) for route in routes}
    if target.startswith("sm_"):
        assert all(kernel.source for each in programs.values() for kernel in each.specialize(**case.sizes).kernels)
        return list(plans.values())
    runs = []  # they stay alive, or an output that is never written could find the right values in its memory
    for number, call in enumerate(case.calls):
        try:
            sizes = measure(case.fusion, call.shapes)
        except eg.Error as refusal:
            for program in programs.values():
                if str(Run(program, call, target, seen).error) != str(refusal):
                    raise Failure("not refused", f"call {number} should raise: {refusal}") from None
            continue
        oracle = None
        for route, program in programs.items():
            try:
                runs.append(run := Run(program, call, target, seen))
                if run.error is not None and len(seen) < len(fusion.calls):
                    raise run.error
                oracle = oracle or Oracle(without_calls(fusion), run.arguments, sizes, case.settings.numerics)
                run.judge(oracle, sizes)
                if number == 0 and run.error is None and target != "sim":
                    again = _program(fusion, case.settings, target, route, plans) if case.settings.reloaded else program
                    runs.append(Run(again, call, target, seen))
                    run.require_same_bits(runs[-1])
            except Exception as error:
                error.add_note(f"in call {number}" + f", with emit={route!r}" * (len(routes) > 1))
                raise
    return list(plans.values())


def _as_compiled(case, target):
    """The fusion with its calls and donations, and what its callees get. Both need the arrays of a library."""
    fusion, seen = case.fusion, {}
    if case.settings.reloaded and (fusion := from_json(fusion.to_json())).to_json() != case.fusion.to_json():
        raise Failure("not saved", "the fusion is another after it is saved and loaded")
    if target != "cuda":
        fusion, seen = (calling := WithCalls(fusion)).fusion, calling.seen
        unchanged = [n for n in fusion.given if n not in fusion.updates and not is_scalar(fusion.arguments[n])]
        fusion.donated = unchanged if case.settings.donated else []
    return fusion, seen


def _program(fusion, settings, target, route, plans):
    """Unlike `eg.compile`, it spends no time on the declared layouts, which a call may never have."""
    options = parse_options(
        {"target": target, "emit": route, "numerics": settings.numerics, "without": settings.without}
    )
    is_random = settings.random_terms or settings.random_schedules
    choices = (
        RandomChoices(settings.choice_seed, settings.random_terms, settings.random_schedules) if is_random else None
    )
    return Program(_Remembering(fusion, options, choices, plans=plans, is_cached=settings.reloaded))


@dataclass(frozen=True, kw_only=True)
class _Remembering(Pipeline):
    plans: dict  # by request; both routes have the same
    is_cached: bool  # on disk

    def plan(self, request, advice=None):
        if request not in self.plans:
            self.plans[request] = super().plan(request, advice)
        return self.plans[request]

    def executable(self, request):
        return super().executable(request) if self.is_cached else self.compile(request)


class Run:
    """One call of a program, on a copy of the arguments."""

    def __init__(self, program, call, target, seen):
        """The program's callees put what they get into `seen`."""
        seen.clear()
        self._fusion, self._call, self.error = program.fusion, call, None
        self._placed = (OnGpu if target == "cuda" else OnHost)(call)
        try:
            given = self._placed.arguments
            self._returned = program.boxed(list(given)) if self._fusion.donated else program(*given)
            eg.synchronize()
        except eg.Error as error:
            self.error = error
        passed = [seen[number] for number in sorted(seen)]
        self.arguments = [*call.arrays(), *passed]  # of the kernels
        if self.error is not None:
            return
        outputs = self._returned if isinstance(self._returned, tuple) else (self._returned,)
        after = call.arrays(self._placed.memories())
        self._results = [*passed, *map(to_numpy, outputs), *(after[position] for position in self._fusion.updates)]

    def judge(self, oracle, sizes):
        is_bad_index = any(check.message in str(self.error) for check in self._fusion.checks.values())
        if self.error is not None and (oracle.raises.surely_not or not is_bad_index):
            raise self.error
        self._require_untouched()
        if self.error is None:
            if oracle.raises.surely:
                raise Failure("not raised", "an index is out of range")
            oracle.judge(self._results)
            self._require_strides(sizes)

    def _require_untouched(self):
        """All memory but the elements of the changed arguments, their gaps included; after an error, those too."""
        after, expected = self._placed.memories(), [memory.copy() for memory in self._call.memories]
        for position in self._fusion.updates if self.error is None else ():
            place = self._call.arguments[position]
            place.view(expected)[...] = place.view(after)
        for number, (one, other) in enumerate(zip(after, expected, strict=True)):
            if one.tobytes() != other.tobytes():
                raise Failure("stray write", f"memory {number} has changed outside of the changed arguments")

    def _require_strides(self, sizes):
        for output, array in [*zip(self._fusion.results, self._results, strict=False)][len(self._fusion.calls) :]:
            if output.strides is not None and array.size:
                wanted, found = values_of(output.strides, sizes), [stride // array.itemsize for stride in array.strides]
                if any(size > 1 and a != b for size, a, b in zip(array.shape, wanted, found, strict=True)):
                    raise Failure("wrong strides", f"{output.name} has the strides {found}, and should have {wanted}")

    def require_same_bits(self, other):
        """What comes from a scatter may differ between runs."""
        for number, (name, term) in enumerate(written(self._fusion)):
            if any(isinstance(each.head, Scatter) for each in walk([term])):
                continue
            if other.error is not None:
                raise other.error
            if self._results[number].tobytes() != other._results[number].tobytes():
                raise Failure("different between runs", f"{name} has other bits at a second call")
