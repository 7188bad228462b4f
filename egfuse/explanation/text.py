"""An explanation as text."""

from collections.abc import Iterator
from textwrap import indent

from egfuse.explanation.report import Report, kernel_cost, kernel_name, plan_cost


def text(report: Report, source: bool) -> str:
    return "\n".join(_lines(report, source))


def _lines(report: Report, source: bool) -> Iterator[str]:
    yield f"{report.title}: {plan_cost(report.plan, 'us')}\n"
    yield from report.inputs
    yield from report.notes
    for number, kernel in enumerate(report.kernels):
        if kernel.first != number:
            span = f", for {kernel.nodes[0].name} to {kernel.nodes[-1].name}" if kernel.nodes else ""
            gap = "\n" if report.kernels[number - 1].first == number - 1 else ""
            yield f"{gap}{kernel_name(number)}: the code of {kernel_name(kernel.first)}{span}"
            continue
        yield f"\n{kernel_name(number)}: {kernel_cost(kernel.planned, 'us')}"
        yield f"  reads {kernel.reads}; writes {kernel.writes}"
        yield from (f"    {node.definition}" for node in kernel.nodes)
        yield indent(kernel.planned.description, "  schedule: ")
        for schedule, estimate_us in kernel.planned.runners_up:
            yield f"  runner-up, {estimate_us:,.1f} us: {schedule}"
        if source:
            yield f"\n{indent(kernel.source.rstrip(), '    ')}"
    yield ""
    yield from (n.definition for n in report.nodes if n.role == "op" and not n.kernels)
    yield from (f"{n.role} {n.name} = {n.formula}" for n in report.nodes if n.role in ("output", "check"))
    yield from report.views
    if report.boundaries or report.other_variants:
        yield ""
    for first, second, reason in report.boundaries:
        yield f"{kernel_name(first)} and {kernel_name(second)} are not one: {reason}"
    for plan, difference in report.other_variants:
        yield f"another variant of the graph: {plan_cost(plan, 'us')}\n  {difference}"
    yield "\nrules used:" if report.rules else "\nrules used: none"
    for name, equations in report.rules:
        yield f"  {name}"
        yield from (indent(equation, "    ") for equation in equations)
    if report.outcomes:
        yield "\nyour rules:"
        yield from (f"  {outcome}" for outcome in report.outcomes)
