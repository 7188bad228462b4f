"""Draws the chosen graph as SVG, with each node in the colour of its kernel."""

from collections.abc import Sequence
from html import escape

from egfuse.explanation.layout import Box, layout
from egfuse.explanation.nodes import Node
from egfuse.explanation.report import kernel_name

_HEIGHT = 38  # pixels
_LABEL_CHARACTER, _TYPE_CHARACTER, _CHARACTERS = 7.9, 6.4, 34
_SMALLEST_SCALE = 0.7  # a graph that is wider still is scrolled


def drawing(nodes: Sequence[Node], colours: Sequence[str]) -> str:
    """`colours` has the CSS class of each kernel."""
    boxes: dict[Node, Box] = {}
    for node in nodes:
        boxes[node] = _box(node, [boxes[operand] for operand in node.operands], colours)
    drawn = layout(list(boxes.values()))
    fit = f"max-width: {drawn.width:.0f}px; min-width: {drawn.width * _SMALLEST_SCALE:.0f}px"
    return f'<svg viewBox="{drawn.view_box}" style="{fit}" role="img" aria-label="the graph">\n{drawn.shapes}\n</svg>'


def _short(text: str) -> str:
    return text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS - 1]}…"


def _box(node: Node, operands: Sequence[Box], colours: Sequence[str]) -> Box:
    label, caption = _short(node.label), _short(f"{node.name}: {node.type}" if node.role == "op" else node.type)
    width = 22 + max(len(label) * _LABEL_CHARACTER, len(caption) * _TYPE_CHARACTER)
    computed = f"\nin {', '.join(map(kernel_name, node.kernels))}" if node.kernels else ""
    formula = "" if node.role == "input" else f" = {node.formula}"
    classes = f"node {node.role} {colours[node.kernels[0]]}" if node.kernels else f"node {node.role}"
    classes += " recomputed" if len(node.kernels) > 1 else ""
    corner = 6 if node.role == "op" else _HEIGHT // 2
    shapes = (
        f"<title>{escape(f'{node.name}: {node.type}{formula}{computed}')}</title>"
        f'<rect x="{-width / 2:.0f}" width="{width:.0f}" height="{_HEIGHT}" rx="{corner}"/>'
        f'<text y="16">{escape(label)}</text><text y="30" class="type">{escape(caption)}</text>'
    )
    return Box(width, _HEIGHT, classes, shapes, operands)
