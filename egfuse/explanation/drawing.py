"""Draws a graph in rows, from its inputs down to its outputs, as SVG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import accumulate, pairwise
from statistics import fmean

from egfuse.explanation.nodes import Node
from egfuse.explanation.report import kernel_name

_HEIGHT, _ROW, _GAP, _MARGIN = 38, 62, 14, 12  # pixels
_LABEL_CHARACTER, _TYPE_CHARACTER, _CHARACTERS = 7.9, 6.4, 34
_SMALLEST_SCALE = 0.7  # a graph that is wider still is scrolled
_SWEEPS = 6
_MOST_BENDS = 20_000  # their number can be quadratic; beyond this, long edges pass behind nodes


@dataclass(eq=False)
class _Place:
    """A node, or a bend that holds a row open for an edge that passes it."""

    row: int
    width: float = 0
    x: float = 0  # of its middle
    above: list["_Place"] = field(default_factory=list)
    below: list["_Place"] = field(default_factory=list)

    @property
    def y(self) -> int:
        return _MARGIN + self.row * _ROW


def drawing(nodes: Sequence[Node], colours: Sequence[str]) -> str:
    """`colours` has the CSS class of each kernel."""
    places = {node: _Place(row, _width(node)) for node, row in _rows(nodes).items()}
    everything = [*places.values(), *_connect(places)]
    rows: list[list[_Place]] = [[] for _ in range(max((place.row + 1 for place in everything), default=0))]
    for place in everything:
        rows[place.row].append(place)
    for sweep in range(_SWEEPS + 1):
        for row in reversed(rows) if sweep % 2 else rows:
            _arrange(row, [(place.below if sweep % 2 else place.above) or [place] for place in row])
    left = min((place.x - place.width / 2 for place in everything), default=0) - _MARGIN
    width = max((place.x + place.width / 2 for place in everything), default=0) + _MARGIN - left
    height = 2 * _MARGIN + max(len(rows) - 1, 0) * _ROW + _HEIGHT
    shapes = [edge for place in everything for edge in _edges(place)]
    shapes += [_box(node, place, colours) for node, place in places.items()]
    fit = f"max-width: {width:.0f}px; min-width: {width * _SMALLEST_SCALE:.0f}px"
    size = f'viewBox="{left:.0f} 0 {width:.0f} {height}" style="{fit}"'
    return "\n".join([f'<svg {size} role="img" aria-label="the graph">', *shapes, "</svg>"])


def _rows(nodes: Sequence[Node]) -> dict[Node, int]:
    """Each node is below its operands, and then as near to its first user as it can be."""
    rows: dict[Node, int] = {}
    for node in nodes:
        rows[node] = max((rows[operand] + 1 for operand in node.operands), default=0)
    latest: dict[Node, int] = {}
    for node in reversed(nodes):
        rows[node] = latest.get(node, rows[node])
        for operand in node.operands:
            latest[operand] = min(rows[node] - 1, latest.get(operand, rows[node]))
    return rows


def _connect(places: dict[Node, _Place]) -> list[_Place]:
    """Links each node to its operands, and gives the bends. The edges from one node share theirs."""
    chains, bends = {node: [place] for node, place in places.items()}, list[_Place]()

    def link(upper: _Place, lower: _Place) -> None:
        upper.below.append(lower)
        lower.above.append(upper)

    for node, place in places.items():
        for chain in (chains[operand] for operand in dict.fromkeys(node.operands)):
            while chain[-1].row < place.row - 1 and len(bends) < _MOST_BENDS:
                bends.append(_Place(chain[-1].row + 1))
                link(chain[-1], bends[-1])
                chain.append(bends[-1])
            link(chain[min(place.row - 1 - chain[0].row, len(chain) - 1)], place)
    return bends


def _arrange(row: list[_Place], neighbours: Sequence[Sequence[_Place]]) -> None:
    """Puts each place as near to the middle of its neighbours as the others in the row let it be."""
    wanted = {place: fmean(other.x for other in others) for place, others in zip(row, neighbours, strict=True)}
    row.sort(key=wanted.__getitem__)
    offsets = [0, *accumulate((a.width + b.width) / 2 + _GAP for a, b in pairwise(row))]
    runs: list[tuple[float, int]] = []  # of places that touch: the sum of the shifts that they want, and their number
    for place, offset in zip(row, offsets, strict=False):
        total, count = wanted[place] - offset, 1
        while runs and runs[-1][0] / runs[-1][1] > total / count:
            total, count = total + runs[-1][0], count + runs.pop()[1]
        runs.append((total, count))
    shifts = (total / count for total, count in runs for _ in range(count))
    for place, offset, shift in zip(row, offsets, shifts, strict=False):
        place.x = offset + shift


def _short(text: str) -> str:
    return text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS - 1]}…"


def _caption(node: Node) -> str:
    return f"{node.name}: {node.type}" if node.role == "op" else node.type


def _width(node: Node) -> float:
    return 22 + max(len(_short(node.label)) * _LABEL_CHARACTER, len(_short(_caption(node))) * _TYPE_CHARACTER)


def _edges(upper: _Place) -> Iterator[str]:
    for lower in upper.below:
        start, middle = upper.y + _HEIGHT, (upper.y + _HEIGHT + lower.y) / 2
        curve = f"M{upper.x:.0f} {start} C{upper.x:.0f} {middle} {lower.x:.0f} {middle} {lower.x:.0f} {lower.y}"
        yield f'<path d="{curve}{"" if lower.width else f" v{_HEIGHT}"}"/>'


def _box(node: Node, place: _Place, colours: Sequence[str]) -> str:
    computed = f"\nin {', '.join(map(kernel_name, node.kernels))}" if node.kernels else ""
    formula = "" if node.role == "input" else f" = {node.formula}"
    classes = f"node {node.role} {colours[node.kernels[0]]}" if node.kernels else f"node {node.role}"
    classes += " recomputed" if len(node.kernels) > 1 else ""
    corner = 6 if node.role == "op" else _HEIGHT // 2
    return (
        f'<g class="{classes}" transform="translate({place.x:.0f} {place.y})">'
        f"<title>{escape(f'{node.name}: {node.type}{formula}{computed}')}</title>"
        f'<rect x="{-place.width / 2:.0f}" width="{place.width:.0f}" height="{_HEIGHT}" rx="{corner}"/>'
        f'<text y="16">{escape(_short(node.label))}</text>'
        f'<text y="30" class="type">{escape(_short(_caption(node)))}</text></g>'
    )
