"""Lays out boxes in rows, each below its operands, and joins them with curves, as SVG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple

_BETWEEN_ROWS, _GAP, _MARGIN = 24, 14, 12  # pixels
_SWEEPS = 6
_MOST_BENDS = 20_000  # their number can be quadratic; beyond this, long edges pass behind boxes


@dataclass(frozen=True, eq=False)
class Box:
    width: float
    height: int
    classes: str  # for CSS
    shapes: str  # SVG, whose origin is the middle of the top edge
    operands: Sequence["Box"]


class Drawing(NamedTuple):
    width: float
    height: int
    view_box: str
    shapes: str


@dataclass(eq=False)
class _Place:
    """A box, or a bend that holds a row open for an edge that passes it."""

    row: int
    width: float = 0
    height: int = 0
    x: float = 0  # of its middle
    above: list["_Place"] = field(default_factory=list)
    below: list["_Place"] = field(default_factory=list)


def layout(boxes: Sequence[Box]) -> Drawing:
    """Each box comes after its operands."""
    places = {box: _Place(row, box.width, box.height) for box, row in _rows(boxes).items()}
    everything = [*places.values(), *_connect(places)]
    rows: list[list[_Place]] = [[] for _ in range(max((place.row + 1 for place in everything), default=0))]
    for place in everything:
        rows[place.row].append(place)
    for sweep in range(_SWEEPS + 1):
        for row in reversed(rows) if sweep % 2 else rows:
            _arrange(row, [(place.below if sweep % 2 else place.above) or [place] for place in row])
    left = min((place.x - place.width / 2 for place in everything), default=0) - _MARGIN
    width = max((place.x + place.width / 2 for place in everything), default=0) + _MARGIN - left
    heights = [max((place.height for place in row), default=0) + _BETWEEN_ROWS for row in rows]
    tops = list(accumulate(heights, initial=_MARGIN))
    height = max(tops[-1] - _BETWEEN_ROWS, 0) + _MARGIN
    shapes = [edge for place in everything for edge in _edges(place, tops)]
    shapes += [
        f'<g class="{box.classes}" transform="translate({place.x:.0f} {tops[place.row]})">{box.shapes}</g>'
        for box, place in places.items()
    ]
    return Drawing(width, height, f"{left:.0f} 0 {width:.0f} {height}", "\n".join(shapes))


def _rows(boxes: Sequence[Box]) -> dict[Box, int]:
    """Each box is below its operands, and then as near to its first user as it can be."""
    rows: dict[Box, int] = {}
    for box in boxes:
        rows[box] = max((rows[operand] + 1 for operand in box.operands), default=0)
    latest: dict[Box, int] = {}
    for box in reversed(boxes):
        rows[box] = latest.get(box, rows[box])
        for operand in box.operands:
            latest[operand] = min(rows[box] - 1, latest.get(operand, rows[box]))
    return rows


def _connect(places: dict[Box, _Place]) -> list[_Place]:
    """Links each box to its operands, and gives the bends. The edges from one box share theirs."""
    chains, bends = {box: [place] for box, place in places.items()}, list[_Place]()

    def link(upper: _Place, lower: _Place) -> None:
        upper.below.append(lower)
        lower.above.append(upper)

    for box, place in places.items():
        for chain in (chains[operand] for operand in dict.fromkeys(box.operands)):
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


def _edges(upper: _Place, tops: Sequence[int]) -> Iterator[str]:
    """Each goes straight down to the end of its row, and then curves."""
    for lower in upper.below:
        start, end = tops[upper.row + 1] - _BETWEEN_ROWS, tops[lower.row]
        curve = f"C{upper.x:.0f} {(start + end) / 2} {lower.x:.0f} {(start + end) / 2} {lower.x:.0f} {end}"
        yield f'<path d="M{upper.x:.0f} {tops[upper.row] + upper.height} V{start} {curve}"/>'
