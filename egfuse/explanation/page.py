"""An explanation as one HTML page. All text goes through `escape`, and the page's policy forbids scripts and loads."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files

from egfuse.explanation.drawing import drawing
from egfuse.explanation.report import KernelReport, Report, kernel_cost, kernel_name, plan_cost

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_COLOURS = 8


def page(report: Report) -> str:
    return "\n".join(_parts(report)).encode("ascii", "xmlcharrefreplace").decode()


def _parts(report: Report) -> Iterator[str]:
    yield '<!doctype html><html lang="en"><head><meta charset="utf-8">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>egfuse: {escape(report.title)}</title>"
    yield f"<style>{files(__package__).joinpath('page.css').read_text('utf-8')}</style></head><body>"
    yield f"<header><h1>{escape(report.title)}</h1><p>{plan_cost(report.plan, 'µs')}</p></header>"
    yield '<main><section id="graph"><h2>Graph</h2><p class="legend">'
    firsts = list(dict.fromkeys(kernel.first for kernel in report.kernels))
    colours = [f"k{firsts.index(kernel.first) % _COLOURS}" for kernel in report.kernels]  # CSS classes
    yield from (_chip(number, colours) for number in firsts)
    if any(len(node.kernels) > 1 for node in report.nodes):
        yield '<span class="chip recomputed">in several kernels</span>'
    yield f'</p><div class="drawing">{drawing(report.nodes, colours)}</div>'
    yield from (f'<p class="note">{escape(note)}</p>' for note in (*report.notes, *report.views))
    yield '</section><div><section id="kernels"><h2>Kernels</h2>'
    for first in firsts:
        yield from _kernel(
            {n: kernel for n, kernel in enumerate(report.kernels) if kernel.first == first}, colours[first]
        )
    yield "</section>" if report.kernels else '<p class="note">None is needed.</p></section>'
    boundaries = [(f"{_chip(a, colours)} {_chip(b, colours)}", escape(reason)) for a, b, reason in report.boundaries]
    variants = [(f"<b>{plan_cost(plan, 'µs')}</b>\n{escape(change)}",) for plan, change in report.other_variants]
    rules = [
        (f"<b>{escape(name)}</b>{''.join(f'<code>{escape(equation)}</code>' for equation in equations)}",)
        for name, equations in report.rules
    ]
    for name, heading, rows in (
        ("boundaries", "Why kernels are not one", boundaries),
        ("variants", "Other variants of the graph", variants),
        ("rules", "Rules that shaped the graph", rules),
        ("outcomes", "Your rules", [(escape(outcome),) for outcome in report.outcomes]),
    ):
        if rows:
            yield f'<section id="{name}"><h2>{heading}</h2>{_table(rows)}</section>'
    yield "</div></main></body></html>\n"


def _kernel(equal: Mapping[int, KernelReport], colour: str) -> Iterator[str]:
    """One card for kernels with the same source and schedule."""
    (number, kernel), *repeats = equal.items()
    planned = kernel.planned
    yield f'<article class="{colour}"><h3>{kernel_name(number)}'
    yield f"<span>{kernel_cost(planned, 'µs')}</span></h3>"
    facts = (("reads", kernel.reads), ("writes", kernel.writes), ("schedule", planned.description))
    yield _table((name, escape(fact)) for name, fact in facts)
    terms = [node.definition for node in kernel.nodes]
    if rows := [(kernel_name(n), escape(f"reads {other.reads}; writes {other.writes}")) for n, other in repeats]:
        yield f"<details><summary>Later kernels with this code: {len(rows)}</summary>{_table(rows)}</details>"
    if runners_up := [(f"{estimate_us:,.1f} µs", escape(schedule)) for schedule, estimate_us in planned.runners_up]:
        yield f'<details class="runners-up"><summary>Runners-up</summary>{_table(runners_up)}</details>'
    for name, text in (("Terms", "\n".join(terms)), ("Source", kernel.source)):
        yield f'<details class="{name.lower()}"><summary>{name}</summary><pre>{escape(text)}</pre></details>'
    yield "</article>"


def _table(rows: Iterable[Sequence[str]]) -> str:
    """Its cells are HTML already."""
    cells = ("".join(f"<td>{cell}</td>" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _chip(kernel: int, colours: Sequence[str]) -> str:
    return f'<span class="chip {colours[kernel]}">{kernel_name(kernel)}</span>'
