"""A random fusion while it is being built: its tensors so far, and new shapes, inputs and operands for them."""

import math
from dataclasses import dataclass

import egfuse as eg
from egfuse.ir.dtypes import DTYPES
from egfuse.ir.extents import values_of
from tests.fuzz.callees import CALLEES

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 8, 12, 13, 16, 16, 31, 32, 64, 64, 67, 128, 200, 256, 1030]
LARGE_SIZES = [2, 3, 8, 33, 64, 127, 256, 384, 768, 1021, 1024, 2048, 4096, 8191, 32768, 50257, 70001]
COMMON_DTYPES = [eg.float32] * 9 + [eg.bfloat16] * 3 + [eg.float16, eg.float64, eg.int32, eg.int64, *DTYPES.values()]
SMALL = 12_000  # elements
MAX_RANK = 5

_FLOATS = [0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, -1.5, 0.1, -0.0]
_INTEGERS = [0, 1, 2, 3, 7, -1]


@dataclass(frozen=True)
class Traits:
    """What a case is about. Each is off in most cases, so that none hides the faults that another would show."""

    elements: int = SMALL  # the most in one tensor
    values: str = "plain"  # "special" adds NaN, infinities, zeros and integer limits; "extreme" the ends of floats too
    symbolic: bool = False
    strided: bool = False
    updates: bool = False
    aliased: bool = False
    bad_index: bool = False
    hand_schedule: bool = False
    bindings: bool = False
    products: bool = False
    ragged: bool = False  # the extents of products need not be multiples of 8
    mixed: bool = False  # attention, scans, sorts and scatters stand around the products
    cores: bool = False  # its products are for the tensor cores
    calls: bool = False
    short: bool = False  # it has few steps


@dataclass(frozen=True)
class Picks:
    """Says that an input holds indices into an axis of `extent`."""

    extent: object
    distinct_along: int | None = None


class Draft:
    def __init__(self, rng, traits):
        self.rng, self.traits = rng, traits
        self.fusion, self.sizes = eg.Fusion(), {}
        self.picks = {}  # by the argument's position
        self.pool, self.used = [], set()
        self.dtype = rng.choice(COMMON_DTYPES)

    def chance(self, probability):
        return self.rng.random() < probability

    def actual(self, shape):
        return values_of(shape, self.sizes)

    def count(self, shape):
        return math.prod(max(1, size) for size in self.actual(shape))

    def room(self, x):
        """How many times larger than `x` a tensor may be."""
        return max(1, self.traits.elements // self.count(x.shape))

    def size(self, limit):
        return 0 if self.chance(0.015) else self.rng.choice([size for size in SIZES if size <= limit])

    def first_shape(self):
        shape = []
        for size in self._large_sizes() if self.traits.elements > SMALL else self._small_sizes():
            if shape and size == self.sizes.get(shape[0], shape[0]) and self.chance(0.8):
                shape.append(shape[0])
            elif self.traits.symbolic and self.chance(0.6):
                shape.append("mnkp"[len(self.sizes)])
                self.sizes[shape[-1]] = size
            else:
                shape.append(size)
        self.rng.shuffle(shape)
        return shape

    def _small_sizes(self):
        sizes, room = [], self.traits.elements
        for _ in range(self.rng.choice([0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4])):
            is_square = sizes and sizes[0] <= room and self.chance(0.2)
            sizes.append(sizes[0] if is_square else self.size(room))
            room //= max(1, sizes[-1])
        return sizes

    def _large_sizes(self):
        """The last takes up most of the room that is left."""
        sizes, room = [], self.traits.elements
        for _ in range(self.rng.choice([0, 1, 1, 1, 1, 2])):
            sizes.append(self.rng.choice([size for size in LARGE_SIZES if size <= max(2, room // 2)]))
            room = max(1, room // sizes[-1])
        last, multiple = self.rng.randint(room // 4 + 1, room), self.rng.choice([1, 8, 128])
        return [*sizes, last // multiple * multiple or last]

    def input(self, shape, dtype=None):
        return self.fusion.input(shape, dtype or (self.dtype if self.chance(0.75) else self.rng.choice(COMMON_DTYPES)))

    def indices(self, shape, picks):
        self.picks[len(self.fusion.arguments)] = picks
        return self.input(shape, self.rng.choice([eg.int64, eg.int64, eg.int32, eg.int32, eg.int16, eg.int8, eg.uint8]))

    def pass_to_call(self, x):
        self.fusion.output(x, name=self.rng.choice(list(CALLEES)))

    def axes(self, x):
        if not x.ndim or self.chance(0.15):
            return None
        return self.rng.sample(range(-x.ndim, 0), self.rng.choice([1, 1, self.rng.randint(1, x.ndim)]))

    def number(self, dtype):
        if dtype.is_float:
            return self.rng.choice(_FLOATS + [math.inf, -math.inf, math.nan] * (self.traits.values != "plain"))
        limits = [dtype.lowest, dtype.highest] * (self.traits.values != "plain")
        return self.rng.choice([number for number in _INTEGERS if dtype.lowest <= number] + limits)

    def partner(self, x):
        """Something that broadcasts to the shape of `x`."""

        def fits(y):
            return y.ndim <= x.ndim and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1], strict=False))

        candidates = [y for y in self.pool if y.term is not x.term and fits(y)]
        if candidates and self.chance(0.55):
            self.used.add((y := self.rng.choice(candidates)).term)
            return y
        if self.chance(0.12):
            return x.mT if x.ndim > 1 and x.shape[-1] == x.shape[-2] else x
        if self.chance(0.3):
            return self.number(x.dtype)
        if self.chance(0.12):
            dtypes = [eg.float32, eg.float64] if x.dtype.is_float else [eg.int32, eg.int64]
            return self.fusion.scalar(self.rng.choice([*dtypes, x.dtype]))
        if x.ndim and x.dtype in (eg.float32, eg.int64) and self.chance(0.1):
            return self.rng.choice(x.shape)
        start = self.rng.choice([0, 0, self.rng.randint(0, x.ndim)])
        return self.input([1 if self.chance(0.2) else extent for extent in x.shape[start:]])
