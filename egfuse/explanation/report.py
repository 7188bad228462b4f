"""The facts of an explanation, gathered once for both of its forms."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from egfuse.explanation.nodes import Node, nodes_of
from egfuse.extract.buffers import Buffer
from egfuse.extract.plan import Plan, PlannedKernel
from egfuse.graph.specialization import SizeClass, Specialization
from egfuse.ir.terms import Term
from egfuse.rules.language.rule import Rule
from egfuse.support.errors import visible


@dataclass(frozen=True)
class KernelReport:
    title: str
    planned: PlannedKernel
    reads: str
    writes: str
    source: str


@dataclass(frozen=True)
class Report:
    title: str
    estimate_us: float
    traffic_bytes: int
    nodes: Sequence[Node]
    kernels: Sequence[KernelReport]
    notes: Sequence[str]
    views: Sequence[str]
    boundaries: Sequence[tuple[int, int, str]]
    rules: Sequence[tuple[str, str, str]]  # the name, the family, and what it says
    other_forms: Sequence[tuple[str, float]]


def report(
    plan: Plan,
    roots: Sequence[Term],
    others: Sequence[Plan],
    sources: Sequence[str],
    rules: Sequence[Rule],
    specialization: Specialization,
    tuned: str,
) -> Report:
    """`roots` are the terms chosen for those of the graph, and `others` the plans of other choices."""
    kernels = [
        KernelReport(kernel_name(number), kernel, _names(_reads(kernel)), _names(_writes(kernel)), source)
        for number, (kernel, source) in enumerate(zip(plan.kernels, sources, strict=True))
    ]
    views = [
        f"output {visible(output.name)} is a view of {visible(result.buffer.name)}, and costs no kernel"
        for output, result in zip(plan.graph.outputs, plan.results, strict=True)
        if result.buffer.role == "argument"
    ]
    return Report(
        f"{_count(plan)} for {plan.machine.name}{', tuned' * bool(tuned)}",
        plan.estimate_us,
        sum(kernel.traffic_bytes for kernel in plan.kernels),
        nodes_of(plan, roots),
        kernels,
        [_size(name, size_class) for name, size_class in specialization.classes] + ([visible(tuned)] if tuned else []),
        views,
        sorted(_boundaries(plan)),
        [(visible(r.name), visible(r.family), _summary(r)) for r in rules if r.name in plan.rules],
        sorted({(_difference(other, plan), other.estimate_us): None for other in others}, key=lambda form: form[1]),
    )


def kernel_name(number: int) -> str:
    return f"kernel {number + 1}"


def cost(of: Report | PlannedKernel, unit: str) -> str:
    return f"about {of.estimate_us:,.1f} {unit}, {of.traffic_bytes:,} bytes of memory traffic"


def _count(plan: Plan) -> str:
    return f"{len(plan.kernels)} kernel{'s' * (len(plan.kernels) != 1)}"


def _size(name: str, sizes: SizeClass) -> str:
    low, high = sizes.multiple * sizes.low, sizes.multiple * sizes.high
    if low == high:
        return f"this plan is for {name} = {low:,}"
    scaled = f" in steps of {sizes.multiple}, which it writes as {sizes.extent(name)}" * (sizes.multiple > 1)
    return f"this plan is for {name} from {low:,} to {high:,}{scaled}"


def _writes(kernel: PlannedKernel) -> list[Buffer]:
    return list(dict.fromkeys(write.buffer for body, _ in kernel.bodies for write in body.writes))


def _reads(kernel: PlannedKernel) -> list[Buffer]:
    written = _writes(kernel)
    return list(dict.fromkeys(x for body, _ in kernel.bodies for x in body.buffers if x not in written))


def _names(buffers: Iterable[Buffer]) -> str:
    names = (f"{x.name} {x.dtype}{list(x.shape)}" if x.role == "scratch" else visible(x.name) for x in buffers)
    return ", ".join(names) or "nothing"


def _boundaries(plan: Plan) -> Iterator[tuple[int, int, str]]:
    """The planner's refusals; then each other kernel and its producers, and each kernel and the next."""
    yield from plan.boundaries
    writers = {buffer: number for number, kernel in enumerate(plan.kernels) for buffer in _writes(kernel)}
    passed: dict[tuple[int, int], list[Buffer]] = {pair: [] for pair in pairwise(range(len(plan.kernels)))}
    for number, kernel in enumerate(plan.kernels):
        for buffer in _reads(kernel):
            if buffer in writers:
                passed.setdefault((writers[buffer], number), []).append(buffer)
    for first, second, _ in plan.boundaries:
        passed.pop((first, second), None)
    for pair, buffers in passed.items():
        if buffers:
            yield *pair, f"the second reads {_names(buffers)} from the first, and the search did not try them as one"
        else:
            yield *pair, "neither reads the other's results, and the search did not try them as one"


def _summary(rule: Rule) -> str:
    return visible(" ".join(rule.doc.partition("\n\n")[0].split()) or str(rule.equations[0]))


def _difference(other: Plan, plan: Plan) -> str:
    added, dropped = ([name for name in a.rules if name not in b.rules] for a, b in ((other, plan), (plan, other)))
    changes = [f"{word} {', '.join(names)}" for word, names in (("with", added), ("without", dropped)) if names]
    return visible(f"{_count(other)}, {'; '.join(changes) or 'with the same rules used elsewhere'}")
