"""Random fusions with arguments for them, each a pure function of its seed."""

import math
import random
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

import egfuse as eg
from egfuse.graph.dtypes import DTYPES, convert
from egfuse.graph.extents import values_of
from egfuse.graph.index import row_major
from egfuse.graph.ops import OPS

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 8, 12, 13, 16, 16, 31, 32, 64, 64, 67, 128, 200, 256, 1030]
MAX_ELEMENTS = 12_000
MAX_RANK = 5
COMMON_DTYPES = [eg.float32] * 9 + [eg.bfloat16] * 3 + [eg.float16, eg.float64, eg.int32, eg.int64, *DTYPES.values()]
COMMON_OPS = ["add", "subtract", "multiply", "divide", "maximum", "exp", "square", "tanh", "greater", "negative"]
ALL_OPS = [op.name for op in OPS.values() if not op.internal and op.name != "where"]


class Known(IntEnum):
    """How closely every legal compilation must match the reference."""

    ROUGHLY = 0
    VALUE = 1  # but for the sign of a zero or a NaN
    BITS = 2


@dataclass(frozen=True)
class Case:
    fusion: eg.Fusion
    arguments: list
    sizes: dict


def generate(seed, hand_schedules=True, updates=False):
    """No op with a jump in it sees an inexact value, so integers and bools must come out exactly."""
    return _Generator(seed).case(hand_schedules, updates)


def random_steps(rng, loops, count):
    """Takes random steps, on `loops` and on the stages that rfactor adds. Illegal ones are refused, and skipped."""
    stages = [loops]
    for _ in range(count):
        stage = rng.choice(stages)
        if not (rank := len(stage.extents)):
            continue
        order = rng.sample(range(rank), rank)
        try:
            match rng.choice(["split", "split", "merge", "reorder", "rfactor", "rfactor"]):
                case "split":
                    stage.split(order[0], rng.choice([1, 2, 3, 4, 5, 8]), inner=rng.random() < 0.6)
                case "merge":
                    stage.merge(order[0], order[-1])
                case "reorder":
                    stage.reorder(order)
                case "rfactor":
                    stages.append(stage.rfactor(order[: rng.randint(1, 2)]))
        except eg.Error:
            pass
    return stages


class _Generator:
    def __init__(self, seed):
        self.rng, self.numpy = random.Random(seed), np.random.default_rng(seed)
        self.fusion, self.arguments, self.sizes = eg.Fusion(), [], {}
        self.known = {}  # of each term that a step gave
        self.pool, self.used = [], set()
        self.dtype = self.rng.choice(COMMON_DTYPES)
        self.symbolic, self.special, self.strided = self.chance(0.35), self.chance(0.12), self.chance(0.5)

    def chance(self, probability):
        return self.rng.random() < probability

    def case(self, hand_schedules, updates):
        self.pool.append(self.input(self.shape()))
        steps = {
            self.elementwise: 12, self.choose: 2, self.cast: 2, self.reduce: 5, self.normalise: 3, self.permute: 2,
            self.reshape: 3, self.slice: 2, self.stretch: 2, self.join: 3, self.gather: 2, self.create: 1,
            self.scatter: 2, self.scan: 1, self.draw: 0.5,
        }  # fmt: skip
        for step in self.rng.choices(list(steps), list(steps.values()), k=self.rng.choice([1, 2, 3, 5, 7, 10, 14])):
            x = self.pool[-1] if self.chance(0.6) else self.rng.choice(self.pool)
            if (result := step(x)) is not None:
                self.used.add(x.term)
                self.pool.append(self.note(*result))
        ends = [x for x in self.pool[:-1] if x.term not in self.used or self.chance(0.1)]
        for x in [self.pool[-1], *ends[-3:]]:
            self.fusion.output(x, strides=self.output_strides(x) if self.chance(0.2) else None)
        if updates and self.chance(0.4):
            self.update()
        if hand_schedules and self.chance(0.15):
            self.schedule(self.rng.choice(self.pool))
        return Case(self.fusion, self.arguments, self.sizes)

    def update(self):
        for target, array in zip(self.fusion.inputs, self.arguments, strict=True):
            alike = [x for x in self.pool if x.shape == target.shape and x.dtype is target.dtype]
            if alike and isinstance(array, np.ndarray) and 0 not in array.strides and self.chance(0.7):
                self.fusion.output(self.rng.choice([*alike, alike[-1]]), into=target)

    def schedule(self, x):
        try:
            loops = self.fusion.schedule(x)
        except eg.Error:
            return  # a view or an input
        random_steps(self.rng, loops, self.rng.randint(1, 5 if self.count(x.shape) < 2000 else 2))

    def note(self, x, known):
        self.known[x.term] = known if x.dtype.is_float else Known.BITS
        return x

    def least(self, *tensors):
        return min(self.known[x.term] for x in tensors if isinstance(x, eg.Tensor))

    def actual(self, shape):
        return values_of(shape, self.sizes)

    def count(self, shape):
        return math.prod(max(1, size) for size in self.actual(shape))

    def room(self, x):
        """How many times larger than `x` a tensor may be."""
        return max(1, MAX_ELEMENTS // self.count(x.shape))

    def size(self, limit):
        return 0 if self.chance(0.015) else self.rng.choice([size for size in SIZES if size <= limit])

    def shape(self):
        shape, room = [], MAX_ELEMENTS
        for _ in range(self.rng.choice([0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4])):
            if shape and self.chance(0.2) and (size := self.sizes.get(shape[0], shape[0])) <= room:
                shape.append(shape[0])
            elif self.symbolic and self.chance(0.6):
                shape.append("mnkp"[len(self.sizes)])
                self.sizes[shape[-1]] = size = self.size(room)
            else:
                shape.append(size := self.size(room))
            room //= max(1, size)
        self.rng.shuffle(shape)
        return shape

    def input(self, shape, dtype=None, values=None):
        dtype = dtype or (self.dtype if self.chance(0.75) else self.rng.choice(COMMON_DTYPES))
        x = self.fusion.input(shape, dtype)
        self.arguments.append(self.array(self.actual(x.shape), dtype, values or self.values))
        return self.note(x, Known.BITS)

    def values(self, count, dtype):
        if not dtype.is_float:
            low, high = (
                (dtype.lowest, dtype.highest) if self.special or dtype is eg.bool else (max(dtype.lowest, -9), 9)
            )
            return self.numpy.integers(low, high, count, endpoint=True)
        values = self.numpy.standard_normal(count) * self.rng.choice([1, 1, 1, 4])
        values = self.rng.choice([values, values, abs(values) + 0.25, np.round(values * 2) / 2])
        specials = self.numpy.choice([np.nan, np.inf, -np.inf, -np.inf, 0.0, -0.0], count)
        return np.where(self.numpy.random(count) < 0.04 * self.special, specials, values)

    def array(self, shape, dtype, values):
        """A view of a one-dimensional `.base`, whose strides may be permuted, gapped, zero or negative."""
        odd = self.strided and self.chance(0.7)
        order = self.rng.sample(range(len(shape)), len(shape)) if odd and self.chance(0.5) else range(len(shape))[::-1]
        strides, reach = [0] * len(shape), 1
        for axis in order:
            if not (odd and self.chance(0.1)):
                strides[axis] = reach * self.rng.choice([1, 1, 1, 1, -1, 2] if odd else [1])
                reach = abs(strides[axis]) * max(1, shape[axis]) + self.rng.choice([0, 0, 0, 1, 8] if odd else [0])
        offset = self.rng.choice([0, 0, 1, 3, 16] if odd else [0])
        base = np.array(convert(values(offset + reach, dtype), dtype))
        offset += sum(-stride * max(0, size - 1) for stride, size in zip(strides, shape, strict=True) if stride < 0)
        return np.ndarray(shape, dtype.numpy, base, offset * dtype.itemsize, [s * dtype.itemsize for s in strides])

    def output_strides(self, x):
        order = self.rng.sample(range(x.ndim), x.ndim)
        strides = row_major(tuple(x.shape[axis] + self.rng.choice([0, 0, 0, 1]) for axis in order))
        return [strides[order.index(axis)] for axis in range(x.ndim)]

    def partner(self, x, known=Known.ROUGHLY):
        """Something that broadcasts to the shape of `x`."""

        def fits(y):
            pairs = zip(y.shape[::-1], x.shape[::-1], strict=False)
            return y.ndim <= x.ndim and all(a in (1, b) for a, b in pairs) and self.least(y) >= known

        candidates = [y for y in self.pool if y.term is not x.term and fits(y)]
        if candidates and self.chance(0.55):
            self.used.add((y := self.rng.choice(candidates)).term)
            return y
        if self.chance(0.12):
            return self.note(x.mT, self.least(x)) if x.ndim > 1 and x.shape[-1] == x.shape[-2] else x
        if self.chance(0.3):
            return self.rng.choice([0, 1, 2, 3, 0.5, -1.5, 0.1] if x.dtype.is_float else [0, 1, 2, 3, 7])
        if self.chance(0.12):
            self.arguments.append(self.rng.choice([0.75, -2.0, 3.25] if x.dtype.is_float else [0, 2, 5]))
            dtype = self.rng.choice([eg.float32, eg.float64] if x.dtype.is_float else [eg.int32, eg.int64])
            return self.note(self.fusion.scalar(dtype), Known.BITS)
        if x.ndim and x.dtype in (eg.float32, eg.int64) and self.chance(0.1):
            return self.rng.choice(x.shape)
        start = self.rng.choice([0, 0, self.rng.randint(0, x.ndim)])
        return self.input([1 if self.chance(0.2) else extent for extent in x.shape[start:]])

    # Each step below takes a tensor, and gives a new one with how well it is known, or None if it does not apply.

    def elementwise(self, x):
        op = OPS[self.rng.choice(COMMON_OPS if self.chance(0.6) else ALL_OPS)]
        needed = Known.BITS if op.sees_sign else Known.ROUGHLY if op.smooth else Known.VALUE
        if self.least(x) < needed:
            op, needed = OPS[self.rng.choice(["add", "multiply", "subtract"])], Known.ROUGHLY
        operands = [x, *(self.partner(x, needed) for _ in range(op.arity - 1))]
        self.rng.shuffle(operands)
        try:
            result = getattr(eg, op.name)(*operands)
        except eg.Error:  # the op does not take these dtypes
            if self.least(*operands) < Known.VALUE:
                return None
            logical = self.rng.choice([eg.logical_and, eg.logical_or, eg.logical_xor])
            result = logical(*operands) if op.arity == 2 else eg.logical_not(x)
        is_exact = not op.ulps and not op.predicate
        return result, min(self.least(*operands), Known.VALUE if is_exact else Known.ROUGHLY)

    def choose(self, x):
        y = self.partner(x)
        if self.chance(0.3):
            return eg.clip(eg.positive(x), y, 2), min(self.least(x, y), Known.VALUE)
        mask = x > 0 if self.least(x) >= Known.VALUE and self.chance(0.5) else self.input(x.shape[-2:], eg.bool)
        return eg.where(mask, x, y), min(self.least(x, y), Known.VALUE)

    def cast(self, x):
        dtypes = [dtype for dtype in COMMON_DTYPES if dtype.is_float or self.least(x) >= Known.VALUE]
        dtype = self.rng.choice(dtypes)
        return eg.astype(x, dtype), self.least(x) if dtype is x.dtype else min(self.least(x), Known.VALUE)

    def axes(self, x):
        if not x.ndim or self.chance(0.15):
            return None
        return self.rng.sample(range(-x.ndim, 0), self.rng.choice([1, 1, self.rng.randint(1, x.ndim)]))

    def reduce(self, x, keepdims=None):
        names = ["sum"] * 5 + ["mean", "mean", "var", "std"]
        if 0 not in self.actual(x.shape):
            names += ["max", "max", "min"] + ["argmax", "argmin"] * (self.least(x) >= Known.VALUE)
        name = self.rng.choice(names + ["any", "all"] * (self.least(x) >= Known.VALUE))
        axes, options = self.axes(x), {"keepdims": self.chance(0.5) if keepdims is None else keepdims}
        count = self.count(x.shape if axes is None else [x.shape[axis] for axis in axes])
        # Little can be said of a long product of floats, or of what follows from a variance that is about 0.
        if name == "sum" and self.chance(0.2) and (count <= 32 or not x.dtype.is_float):
            name = "prod"
        elif name in ("var", "std") and count == 1 and self.chance(0.8):
            name = "mean"
        if name in ("var", "std"):
            options["correction"] = self.rng.choice([0, 1])
        result = getattr(eg, name)(x, axis=axes and (axes[0] if name.startswith("arg") else axes), **options)
        if result.term is x.term:
            return None
        return result, min(self.least(x), Known.VALUE if name in ("max", "min") else Known.ROUGHLY)

    def normalise(self, x):
        """A reduction whose result meets its operand again."""
        if x.dtype is eg.bool or 0 in self.actual(x.shape):
            return None
        if self.chance(0.3):
            axes = self.axes(x)
            weights = eg.exp(x - eg.max(x, axis=axes, keepdims=True))
            total = eg.sum(weights, axis=axes, keepdims=True)
            return self.rng.choice([weights / total, eg.log(total)]), Known.ROUGHLY
        reduced = self.reduce(x, keepdims=True)
        if reduced is None:
            return None
        self.pool.append(self.note(*reduced))
        self.used.add(reduced[0].term)
        return self.rng.choice([eg.subtract, eg.multiply, eg.add, eg.divide])(x, reduced[0]), Known.ROUGHLY

    def permute(self, x):
        if not x.ndim:
            return None
        order = self.rng.sample(range(x.ndim), x.ndim)
        choices = [
            eg.permute_dims(x, order),
            eg.permute_dims(x, order),
            eg.moveaxis(x, order[0], -1),
            eg.flip(x, axis=self.axes(x)),
            eg.roll(x, self.rng.randint(-5, 5), axis=self.axes(x)),
        ]
        return self.rng.choice(choices), self.least(x)

    def reshape(self, x):
        start = self.rng.randint(0, max(0, x.ndim - 1))
        stop = self.rng.randint(start + 1, max(1, x.ndim))
        size = math.prod(self.actual(x.shape[start:stop]))
        whole = math.prod(x.shape[start:stop])
        factor = self.rng.choice([f for f in range(1, 65) if size % f == 0])
        middle = self.rng.choice([[whole], [factor, whole // factor], [whole // factor, factor]])
        shape = [*x.shape[:start], *middle, *x.shape[stop:]]
        return (eg.reshape(x, shape), self.least(x)) if len(shape) <= MAX_RANK else None

    def slice(self, x):
        def entry(size):
            if size and self.chance(0.15):
                return self.rng.randrange(-size, size)
            if self.chance(0.4):
                return slice(None)
            start, stop = (
                self.rng.choice(ends) for ends in ([None, 1, size // 3], [None, -1, size // 2 + 1, size + 2])
            )
            step = self.rng.choice([1, 1, 1, 2, 3, -1, -2])
            return slice(start, stop, step) if step > 0 else slice(stop, start, step)

        return x[tuple(map(entry, self.actual(x.shape)))], self.least(x)

    def stretch(self, x):
        units = [axis for axis, size in enumerate(self.actual(x.shape)) if size == 1]
        if units and self.chance(0.5):
            return eg.squeeze(x, self.rng.choice(units)), self.least(x)
        if x.ndim >= MAX_RANK:
            return None
        axis = self.rng.randint(0, x.ndim)
        shape = [*x.shape[:axis], 1 if self.chance(0.3) else self.size(self.room(x)), *x.shape[axis:]]
        return eg.broadcast_to(eg.expand_dims(x, axis=axis), shape), self.least(x)

    def join(self, x):
        if not x.ndim or self.room(x) < 3:
            return None
        axis = self.rng.randrange(x.ndim)
        if self.chance(0.4):
            widths = [[0, 0] for _ in x.shape]
            for position in {axis, self.rng.randrange(x.ndim)}:
                size = self.actual(x.shape)[position]
                widths[position] = [self.rng.choice([0, 1, 2, 4, *[-1] * (size > 1)]) for _ in range(2)]
            return eg.pad(x, widths, constant_values=self.rng.choice([0, 1])), self.least(x)
        alike = [y for y in self.pool if y.shape == x.shape]
        if x.ndim < MAX_RANK and self.chance(0.25):
            parts, join = [x, self.rng.choice(alike)], eg.stack
        else:
            other = [*x.shape[:axis], self.size(max(1, self.actual(x.shape)[axis])), *x.shape[axis + 1 :]]
            parts = [
                x,
                *(
                    self.input(other) if self.chance(0.4) else self.rng.choice(alike)
                    for _ in range(self.rng.randint(1, 2))
                ),
            ]
            join = eg.concat
        self.rng.shuffle(parts)
        return join(parts, axis=axis), min(self.least(*parts), Known.VALUE)

    def gather(self, x):
        if not x.ndim or not (size := self.actual(x.shape)[axis := self.rng.randrange(x.ndim)]):
            return None

        def indices(shape):
            def values(count, dtype):
                return self.numpy.integers(max(-size, dtype.lowest), min(size, dtype.highest), count)

            return self.input(shape, self.rng.choice([eg.int64, eg.int64, eg.int32, eg.int8, eg.uint8]), values)

        count = self.size(self.room(x) * size)
        if self.chance(0.4):
            shape = self.rng.choice([[count], [count], [], [count // 2, 2][: MAX_RANK + 1 - x.ndim]])
            return eg.take(x, indices(shape), axis=axis), self.least(x)
        if self.least(x) >= Known.VALUE and self.chance(0.2):
            picks = eg.argmax(x, axis=axis, keepdims=True)
        else:
            shape = [1 if self.chance(0.2) else extent for extent in x.shape]
            shape[axis] = self.rng.choice([1, count])
            picks = indices(shape)
        return eg.take_along_axis(x, picks, axis=axis), self.least(x)

    def scatter(self, x):
        """Values that are stored never meet, since which of them would win is left open."""
        if not x.ndim or not (size := self.actual(x.shape)[axis := self.rng.randrange(x.ndim)]):
            return None
        add = x.dtype is not eg.bool and self.chance(0.5)
        count = self.size(self.room(x) * size if add else size)
        shape = [1 if self.chance(0.5) else extent for extent in x.shape]
        shape[axis] = count
        indices = self.input(shape, self.rng.choice([eg.int64, eg.int32]))
        actual = self.actual(indices.shape)
        picks = self.numpy.integers(0, size, actual)
        if not add:
            picks = (
                self.numpy.random([*actual[:axis], size, *actual[axis + 1 :]]).argsort(axis).take(range(count), axis)
            )
        self.arguments[-1] = (
            np.append(picks - size * (self.numpy.random(actual) < 0.2), 0)
            .astype(indices.dtype.numpy)[:-1]
            .reshape(actual)
        )
        values = eg.take_along_axis(x, eg.flip(indices), axis=axis) if self.chance(0.2) else indices
        if values is indices:
            spread = eg.broadcast_to(indices, [*x.shape[:axis], count, *x.shape[axis + 1 :]])
            values = self.partner(self.note(spread, Known.BITS), Known.VALUE)
            values = values if isinstance(values, eg.Tensor) else 1
        known = Known.ROUGHLY if add else min(self.least(x), Known.VALUE)
        return (eg.scatter_add if add else eg.scatter)(x, indices, values, axis=axis), known

    def scan(self, x):
        return (eg.cumulative_sum(x, axis=self.rng.randrange(x.ndim)), Known.ROUGHLY) if x.ndim else None

    def draw(self, x):
        counter = eg.reshape(eg.arange(x.size), x.shape)
        kept = eg.uniform(self.input([], eg.int64), counter, dtype=self.rng.choice([eg.float32, eg.bfloat16])) > 0.3
        return eg.where(kept, x, 0), min(self.least(x), Known.VALUE)

    def create(self, x):
        if x.ndim and self.chance(0.6):
            ramp = eg.arange(x.shape[-1])
            if x.ndim > 1 and self.chance(0.5):
                return eg.where(ramp <= eg.arange(x.shape[-2])[:, None], x, 0), min(self.least(x), Known.VALUE)
            return x + ramp, Known.ROUGHLY
        made = [
            eg.full(x.shape, 2),
            eg.zeros(x.shape),
            eg.ones(x.shape),
            eg.full_like(x, 1),
            eg.zeros_like(x),
            eg.ones_like(x),
        ]
        return self.rng.choice(made), Known.VALUE
