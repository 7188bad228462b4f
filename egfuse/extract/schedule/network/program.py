"""A body with sorts, as sweeps along its rows.

The loops that its sorts depend on are the rows. Each sort, combine and write sweeps some of the other loops: its
columns. In `top = top_k(softmax(x), 8); top / sum(top)`, with `x` of 4096 x 128, the maximum, the first sum and the
sort sweep 128 columns, and the second sum and the write sweep 8.
"""

from dataclasses import dataclass

from egfuse.extract.loops import body as kinds
from egfuse.extract.loops.body import Body, Scalar, Write
from egfuse.extract.loops.space import size_of, strides_in
from egfuse.ir.dtypes import DType, float32, int32, int64
from egfuse.ir.index import Index, Loop, interval, typical
from egfuse.support.lazy import cached_on_first

Columns = tuple[Loop, ...]

SPARE_BITS = 13  # of a float32 that was a narrow float

_FOLDS = kinds.Combine | kinds.Sorting
_LOWERED = (
    kinds.Fixed | kinds.Parameter | kinds.Position | kinds.Test | kinds.Read | kinds.Apply | kinds.Convert | kinds.Field
    | kinds.Ranked | _FOLDS
)  # fmt: skip


@dataclass(frozen=True)
class Program:
    rows: tuple[Loop, ...]  # outermost first, as are columns
    folds: dict[Scalar, Columns]  # the sorts and the combines, in an order in which they can run
    writes: dict[Columns, list[Write]]

    @property
    def sorts(self) -> list[Scalar]:
        return [fold for fold in self.folds if isinstance(fold.kind, kinds.Sorting)]

    @property
    def columns(self) -> list[Columns]:
        return list(dict.fromkeys([*self.folds.values(), *self.writes]))


@cached_on_first
def program_of(body: Body) -> Program | None:
    """None unless the body sorts, and all that it folds has one result for each row."""
    sorts = [scalar for scalar in body.scalars if isinstance(scalar.kind, kinds.Sorting)]
    if not sorts or not all(isinstance(scalar.kind, _LOWERED) for scalar in body.scalars):
        return None
    rows = frozenset[Loop]().union(*(sort.loops for sort in sorts))
    # Loops are in the memory order of the first access that they move.
    offsets = [
        *(s.kind.offset for s in body.scalars if isinstance(s.kind, kinds.Read)),
        *(w.offset for w in body.writes),
    ]
    strides = {loop: s for offset in reversed(offsets) for loop, s in strides_in(offset).items() if s is not None}

    def ordered(loops: frozenset[Loop]) -> tuple[Loop, ...]:
        return tuple(sorted(sorted(loops), key=lambda loop: -abs(typical(strides.get(loop, 1 << 62)))))

    folds, writes = {}, dict[Columns, list[Write]]()
    for scalar in body.scalars:
        if isinstance(fold := scalar.kind, _FOLDS):
            if scalar.loops - rows or fold.over & rows or (isinstance(fold, kinds.Combine) and fold.partial):
                return None
            folds[scalar] = ordered(fold.over)
    for write in body.writes:
        writes.setdefault(ordered(write.loops - rows), []).append(write)
    return Program(ordered(rows), folds, writes)


def padded(extent: Index) -> int:
    """The least power of 2 that `extent` cannot exceed."""
    return 1 << max(0, int(interval(extent)[1]) - 1).bit_length()


def padded_length(columns: Columns) -> int:
    return padded(size_of(columns))


def key_dtypes(sort: Scalar) -> tuple[DType, ...]:
    """The words of the key that stands for an element: a value and a position of 32 bits share one."""
    if has_room_for_position(sort):
        return (int32,)
    sizes = [operand.dtype.itemsize for operand in sort.operands]
    return (int64,) if sizes == [4, 4] else tuple(int32 if size == 4 else int64 for size in sizes)


def has_room_for_position(sort: Scalar) -> bool:
    """Whether it sorts narrow floats, whose float32 bits end in enough zeros to hold their positions and one bit."""
    if len(sort.operands) == 1 or not all(isinstance(operand.kind, kinds.Convert) for operand in sort.operands):
        return False
    value, position = (operand.operands[0] for operand in sort.operands)
    is_small = isinstance(position.kind, kinds.Position) and interval(position.kind.value)[1] < 1 << SPARE_BITS - 1
    return is_small and value.dtype.is_narrow and sort.dtype is float32
