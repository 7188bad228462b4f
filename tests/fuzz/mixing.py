"""Cases in which products, attention, scans, sorts, scatters and concats follow each other closely."""

import egfuse as eg
from egfuse.graph.complex_numbers import Complex
from tests.fuzz import attending, computing, moving, multiplying
from tests.fuzz.draft import Picks


def linear(draft, x):
    """A product whose result is about as large as its operand, so that a softmax of it still has tight bounds."""
    result = draft.rng.choice([multiplying.product] * 3 + [multiplying.siblings])(draft, x)
    return result * draft.count(x.shape[-1:]) ** -0.5 if result is not None and draft.chance(0.7) else result


def pieces(draft, x):
    """A concat that is long enough for a switch, of parts of `x` that each get other work."""
    axes = [axis for axis, extent in enumerate(x.shape) if isinstance(extent, int) and extent >= 8]
    if not axes:
        return moving.join(draft, x)
    axis, parts = draft.rng.choice(axes), []
    step = 8 if x.shape[axis] >= 64 and draft.chance(0.6) else 1
    borders = sorted(draft.rng.sample(range(step, x.shape[axis], step), draft.rng.randint(5, 7)))
    for start, stop in zip([0, *borders], [*borders, x.shape[axis]], strict=True):
        part = x[(*[slice(None)] * axis, slice(start, stop))]
        work = draft.rng.choice([None, None, multiplying.activate, computing.elementwise, _fresh])
        parts.append(part if work is None else eg.astype(work(draft, part), x.dtype))
    draft.rng.shuffle(parts)
    return eg.concat(parts, axis=axis)


def _fresh(draft, x):
    return draft.input(x.shape, x.dtype)


def segments(draft, x):
    """The rows or the columns of `x` are combined into those of a new argument."""
    if not x.ndim or x.dtype is eg.bool:
        return None
    axis, count = draft.rng.randrange(x.ndim), draft.rng.choice([3, 16, 64])
    if count * draft.count(x.shape) > draft.traits.elements * draft.count([x.shape[axis]]):
        count = 3
    base = draft.input([*x.shape[:axis], count, *x.shape[axis + 1 :]], x.dtype)
    shape = [extent if n == axis or draft.chance(0.2) else 1 for n, extent in enumerate(x.shape)]
    reduction = draft.rng.choice(["sum", "sum", "mean", "max", "min", "prod"])
    picks = draft.indices(shape, Picks(count))
    return eg.scatter_reduce(base, picks, x, reduction, axis, include_self=draft.chance(0.7))


def route(draft, x):
    """The best of each row by a key that is exact, so that what follows from their positions has bounds."""
    if not x.ndim or not isinstance(size := x.shape[-1], int) or not size:
        return None
    keys = draft.input([1 if draft.chance(0.3) else extent for extent in x.shape[:-1]] + [size])
    picks = eg.argsort(keys) if draft.chance(0.4) else eg.argtop_k(keys, min(size, draft.rng.choice([2, 8, 16])))
    return eg.take_along_axis(x, picks, axis=-1)


def turn(draft, x):
    """Neighbours in a row are the parts of complex numbers."""
    if not 1 <= x.ndim <= 4 or not isinstance(width := x.shape[-1], int) or not width or width % 2:
        return None
    z = Complex.of_pairs(eg.reshape(eg.astype(x, eg.float32), [*x.shape[:-1], width // 2, 2]))
    w = Complex.of_pairs(draft.input([width // 2, 2], eg.float32))
    z = draft.rng.choice([lambda: z * w, lambda: z * z + w, lambda: eg.cumulative_sum(z * w, axis=-1)])()
    return eg.reshape(z.pairs(), x.shape)


def call(draft, x):
    draft.pass_to_call(x)


_FEATURES = {
    linear: 5,
    attending.attention: 6,
    computing.scan: 4,
    computing.order: 3,
    route: 1,
    segments: 2,
    moving.scatter: 1,
    pieces: 3,
    computing.normalise: 2,
    multiplying.rms_norm: 1,
    turn: 0.7,
}
_BETWEEN = {
    multiplying.activate: 3,
    multiplying.scale: 4,
    multiplying.pair_columns: 1,
    multiplying.side_sum: 1,
    computing.elementwise: 2,
    computing.cast: 1,
    computing.create: 0.5,
    moving.permute: 3,
    moving.reshape: 1,
    moving.cut: 1,
    moving.pad: 1,
    moving.gather: 1,
}


def steps(draft):
    chosen = []
    count = 2 if draft.traits.short else draft.rng.choice([2, 2, 3, 3, 4])
    for feature in draft.rng.choices(list(_FEATURES), list(_FEATURES.values()), k=count):
        chosen += [feature, *[call] * (draft.traits.calls and draft.chance(0.4))]
        chosen += draft.rng.choices(list(_BETWEEN), list(_BETWEEN.values()), k=draft.rng.choice([0, 0, 1]))
    return chosen
