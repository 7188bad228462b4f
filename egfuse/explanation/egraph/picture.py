"""Draws an e-graph as SVG: a box for each class, with a line for each node and the rule that made it."""

from html import escape

from egfuse.explanation.egraph.forms import Forms
from egfuse.explanation.layout import Box, layout
from egfuse.ir.terms import Full, postorder
from egfuse.support.errors import visible

_LINE, _CHARACTER, _PADDING = 17, 7.3, 10  # pixels
_CHARACTERS = 80
_STYLE = (
    "svg { background: #fff } path { fill: none; stroke: #8b949e } rect { fill: #eef4fc; stroke: #2f7fd8 } "
    'text { font: 12px "DejaVu Sans Mono", Menlo, monospace; fill: #1c2128; white-space: pre } '
    ".class { font-weight: bold } .rule { fill: #a35200 }"
)


def picture(forms: Forms) -> str:
    """An edge that would close a cycle is left out: the node's text names the class. A lone constant has no box."""
    egraph, graph = forms.egraph, forms.egraph.graph
    names: dict[int, str] = {}
    for output, root in zip(graph.outputs, egraph.roots, strict=False):
        names[root] = f"{names.get(root, '')} = {visible(output.name)}"
    drawn = {
        number: None
        for number, (first, *others) in enumerate(eclass.nodes for eclass in egraph.classes)
        if others or number in names or not isinstance(first.head, Full)
    }
    reads = {n: [o for node in egraph.classes[n].nodes for o in node.operands if o in drawn] for n in drawn}
    entered = set[int]()

    def unentered(number: int) -> list[int]:
        entered.add(number)
        return [operand for operand in reads[number] if operand not in entered]

    boxes: dict[int, Box] = {}
    for number in postorder(drawn, unentered):
        eclass = egraph.classes[number]
        lines = [("class", f"#{number}{names.get(number, '')}: {eclass.type}", "")]
        lines += [
            ("node", forms.shallow(node), f"  {visible(node.rule)}" if node.rule else "") for node in eclass.nodes
        ]
        lines = [(kind, text[:_CHARACTERS] + "…" * (len(text) > _CHARACTERS), rule) for kind, text, rule in lines]
        width = 2 * _PADDING + _CHARACTER * max(len(text + rule) for _, text, rule in lines)
        height = _PADDING + _LINE * len(lines)
        shapes = [f"<title>{escape(forms.quoted(number))}</title>"]
        shapes.append(f'<rect x="{-width / 2:.0f}" width="{width:.0f}" height="{height}" rx="6"/>')
        shapes += [
            f'<text class="{kind}" x="{_PADDING - width / 2:.0f}" y="{_LINE * line}">{escape(text)}'
            f'<tspan class="rule">{escape(rule)}</tspan></text>'
            for line, (kind, text, rule) in enumerate(lines, 1)
        ]
        boxes[number] = Box(width, height, "eclass", "".join(shapes), [boxes[n] for n in reads[number] if n in boxes])
    drawing = layout(list(boxes.values()))
    size = f'width="{drawing.width:.0f}" height="{drawing.height}" viewBox="{drawing.view_box}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{_STYLE}</style>\n{drawing.shapes}\n</svg>\n'
