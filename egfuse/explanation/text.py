"""An explanation as text."""

from collections.abc import Iterator
from textwrap import indent

from egfuse.explanation.report import Report, cost, kernel_name


def text(report: Report, source: bool) -> str:
    return "\n".join(_lines(report, source))


def _lines(report: Report, source: bool) -> Iterator[str]:
    yield f"{report.title}: {cost(report, 'us')}\n"
    yield from (f"input {node.name}: {node.type}" for node in report.nodes if node.role == "input")
    yield from report.notes
    for number, kernel in enumerate(report.kernels):
        yield f"\n{kernel.title}: {cost(kernel.planned, 'us')}"
        yield f"  reads {kernel.reads}; writes {kernel.writes}"
        yield from (f"    {n.definition}" for n in report.nodes if number in n.kernels)
        yield indent(kernel.planned.description, "  schedule: ")
        for schedule, estimate_us in kernel.planned.runners_up:
            yield f"  runner-up, {estimate_us:,.1f} us: {schedule}"
        if source:
            yield f"\n{indent(kernel.source.rstrip(), '    ')}"
    yield ""
    yield from (n.definition for n in report.nodes if n.role == "op" and not n.kernels)
    yield from (f"{n.role} {n.name} = {n.formula}" for n in report.nodes if n.role in ("output", "check"))
    yield from report.views
    if report.boundaries or report.other_forms:
        yield ""
    for first, second, reason in report.boundaries:
        yield f"{kernel_name(first)} and {kernel_name(second)} are not one: {reason}"
    for form, estimate_us in report.other_forms:
        yield f"another form, {estimate_us:,.1f} us: {form}"
    yield f"\nrules used:{' none' * (not report.rules)}"
    yield from (f"  {name} ({family}): {summary}" for name, family, summary in report.rules)
