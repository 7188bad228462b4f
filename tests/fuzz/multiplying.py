"""The steps that multiply, and those that models put around a product, in the manner of `computing`."""

import math

import egfuse as eg
from tests.fuzz import computing, moving
from tests.fuzz.draft import COMMON_DTYPES, MAX_RANK

# About the edges of fragments, panels and tiles.
_ALIGNED = [8, 16, 24, 32, 40, 56, 64, 64, 72, 96, 128, 128, 136, 192, 200, 256, 264, 384, 520, 1024, 2056]
_RAGGED = [1, 2, 3, 7, 12, 15, 17, 33, 63, 65, 100, 127, 129, 191, 257, 515, 1030]
_DTYPES = [eg.bfloat16] * 50 + [eg.float16] * 25 + COMMON_DTYPES
_MIXED_DTYPES = [eg.bfloat16] * 9 + [eg.float16] * 7 + [eg.float32] * 4 + [eg.float64]
_ACTIVATIONS = [eg.tanh, eg.square, eg.negative, lambda x: eg.maximum(x, 0), lambda x: x / (1 + eg.exp(-x))]


def extent(draft, limit):
    sizes = _ALIGNED + _RAGGED * 2 * draft.traits.ragged
    size = 0 if draft.chance(0.005) else draft.rng.choice([size for size in sizes if size <= limit] or [1])
    if not (draft.traits.symbolic and len(draft.sizes) < 3 and draft.chance(0.5)):
        return size
    draft.sizes[name := "mnk"[len(draft.sizes)]] = size
    return name


def operand(draft, shape, dtype):
    """A new matrix, or a batch of them, that may be stored transposed or be part of a wider one."""
    *batch, rows, columns = shape
    match draft.rng.choice(["rows"] * 5 + ["columns"] * 4 + ["part", "heads"]):
        case "columns":
            return draft.input([*batch, columns, rows], dtype).mT
        case "part" if isinstance(columns, int):
            before, after = draft.rng.choices([0, 8, 64, *[3] * draft.traits.ragged], k=2)
            return draft.input([*batch, rows, before + columns + after], dtype)[..., before : before + columns]
        case "heads" if batch:
            return eg.moveaxis(draft.input([*batch[:-1], rows, batch[-1], columns], dtype), -2, -3)
    return draft.input(shape, dtype)


def first_operand(draft):
    dtypes = _MIXED_DTYPES if draft.traits.mixed else _DTYPES
    draft.dtype = draft.rng.choice([eg.bfloat16, eg.float16] if draft.traits.cores else dtypes)
    batch = draft.rng.choices([1, 2, 2, 3, 5], k=draft.rng.choice([0, 0, 0, 0, 1, 1, 2]))
    room = draft.traits.elements // math.prod(batch)
    first = extent(draft, 2 * math.isqrt(room))
    pair = [first, extent(draft, room // max(1, draft.sizes.get(first, first)))]
    return operand(draft, [*batch, *draft.rng.sample(pair, 2)], draft.dtype)


def _weight(draft, x, columns=None):
    """A right operand for `x`, with some of its batch axes."""
    batch = [1 if draft.chance(0.15) else size for size in x.shape[:-2]][draft.rng.choice([0, 0, 1, MAX_RANK]) :]
    widest = max(draft.count(x.shape[:-1]), draft.count([*batch, x.shape[-1]]))
    columns = extent(draft, draft.traits.elements // widest) if columns is None else columns
    return operand(draft, [*batch, x.shape[-1], columns], x.dtype if draft.chance(0.93) else draft.rng.choice(_DTYPES))


def _narrowed(draft, x):
    return eg.astype(x, draft.dtype) if draft.chance(0.8) else x


def product(draft, x):
    """`x` on either side of a matrix product, whose other operand may have a prologue too."""
    if x.ndim < 2:
        return contraction(draft, x)
    x, is_right = _narrowed(draft, x), draft.chance(0.2)
    x = x.mT if is_right else x
    w = _weight(draft, x)
    if draft.chance(0.12):
        w = eg.astype(draft.rng.choice([computing.elementwise, scale, dequantize])(draft, w), w.dtype)
    return w.mT @ x.mT if is_right else eg.matmul(x, w)


def contraction(draft, x):
    """The products that are spelled otherwise, or that are not of two matrices."""
    if not x.ndim:
        return None
    rng, letters = draft.rng, "abcde"[: x.ndim]
    summed = rng.sample(range(x.ndim), rng.randint(1, min(2, x.ndim)))
    extents = [x.shape[axis] for axis in summed]
    limit = draft.traits.elements // max(draft.count(extents), draft.count(x.shape) // draft.count(extents))
    match rng.choice(["vector", "vecdot", "tensordot", "einsum", "einsum", "broadcast"]):
        case "vector":
            return x @ draft.input(x.shape[-1:], x.dtype)
        case "vecdot":
            return eg.vecdot(x, draft.input(x.shape[rng.randrange(x.ndim) :], x.dtype))
        case "tensordot":
            w = draft.input([*extents, extent(draft, limit)], x.dtype)
            return eg.tensordot(x, w, axes=(summed, list(range(len(summed)))))
        case "einsum":
            kept = [letter for axis, letter in enumerate(letters) if axis not in summed]
            shape = dict(zip(letters, x.shape, strict=True)) | {"z": extent(draft, min(limit, 72))}
            right = [*(letters[axis] for axis in summed), *(letter for letter in kept[:1] if draft.chance(0.3)), "z"]
            right, result = ("".join(rng.sample(each, len(each))) for each in (right, [*kept, "z"]))
            return eg.einsum(f"{letters},{right}->{result}", x, draft.input([shape[each] for each in right], x.dtype))
    if x.ndim == MAX_RANK or x.dtype is eg.bool:
        return None
    w = operand(draft, [x.shape[-1], extent(draft, 16 * draft.room(x))], x.dtype)
    if draft.chance(0.6):
        x, w = (eg.astype(each, x.dtype.computed) for each in (x, w))
    return eg.sum(x[..., None] * w, axis=-2)


def siblings(draft, x):
    """Two products of one operand, which meet in a gate or a sum, or are both results."""
    if x.ndim < 2 or x.dtype is eg.bool:
        return None
    x = _narrowed(draft, x)
    first = x @ (w := _weight(draft, x))
    match draft.rng.choice(["gate", "gate", "sum", "low rank", "apart"]):
        case "gate":
            return activate(draft, first) * (x @ operand(draft, w.shape, w.dtype))
        case "sum":
            other = operand(draft, [*x.shape[:-1], extent(draft, 136)], x.dtype)
            return first + other @ operand(draft, [other.shape[-1], w.shape[-1]], x.dtype)
        case "low rank":
            down = x @ operand(draft, [x.shape[-1], extent(draft, 32)], x.dtype)
            return first + down @ operand(draft, [down.shape[-1], w.shape[-1]], x.dtype)
    draft.pool.append(first)
    return x @ _weight(draft, x)


def with_itself(draft, x):
    """A product of two tensors that the graph has, as a gradient is."""
    if x.ndim < 2 or draft.count([*x.shape[:-2], x.shape[-1], x.shape[-1]]) > draft.traits.elements:
        return None
    y = draft.rng.choice([y for y in draft.pool if y.shape[:-1] == x.shape[:-1] and draft.room(y) >= draft.room(x)])
    draft.used.add(y.term)
    return _narrowed(draft, x).mT @ _narrowed(draft, y)


def _floats(x):
    return x if x.dtype.is_float else eg.astype(x, eg.float32)


def activate(draft, x):
    return draft.rng.choice(_ACTIVATIONS)(_floats(x))


def scale(draft, x):
    """A bias or a factor for each row or column, or a residual."""
    if x.ndim < 2:
        return None
    shape = draft.rng.choice([x.shape[-1:], x.shape[-1:], [*x.shape[:-1], 1], None])
    other = operand(draft, x.shape, x.dtype) if shape is None else draft.input(shape)
    return draft.rng.choice([eg.add, eg.add, eg.multiply])(_floats(x), other)


def dequantize(draft, x):
    return eg.astype(draft.input(x.shape, eg.int8), _floats(x).dtype) * draft.input(x.shape[-1:])


def pair_columns(draft, x):
    """Halves or neighbours meet, within the row or within each head: a gate, or a rotary embedding."""
    if not 2 <= x.ndim < MAX_RANK - 1 or not isinstance(width := x.shape[-1], int) or not width or width % 2:
        return None
    head = draft.rng.choice([head for head in (8, 16, 32, 64, 128, width) if width % head == 0])
    heads = eg.reshape(_floats(x), [*x.shape[:-1], width // head, head])
    is_halves = draft.chance(0.5)
    a, b = (heads[..., : head // 2], heads[..., head // 2 :]) if is_halves else (heads[..., ::2], heads[..., 1::2])
    if draft.chance(0.4):
        return eg.reshape(activate(draft, a) * b, [*x.shape[:-1], width // 2])
    cos, sin = (draft.input([x.shape[-2], 1, head // 2]) for _ in range(2))
    turned = [a * cos - b * sin, b * cos + a * sin]
    return eg.reshape(eg.concat(turned, axis=-1) if is_halves else eg.stack(turned, axis=-1), x.shape)


def side_sum(draft, x):
    """Sums of the rows or the columns, beside the tensor itself."""
    if x.ndim < 2 or 0 in draft.actual(x.shape):
        return None
    wide = eg.astype(x, eg.float32)
    axis = draft.rng.choice([-1, -2, tuple(range(x.ndim - 1))])
    draft.pool.append(draft.rng.choice([eg.sum, eg.sum, eg.max])(wide * wide if draft.chance(0.5) else wide, axis=axis))
    return activate(draft, x)


def rms_norm(draft, x):
    if not x.ndim:
        return None
    wide = eg.astype(x, eg.float32)
    normed = wide * eg.rsqrt(eg.mean(wide * wide, axis=-1, keepdims=True) + 1e-5)
    return eg.astype(normed * draft.input(x.shape[-1:]), _floats(x).dtype)


_PRODUCTS = {product: 12, siblings: 4, contraction: 3, with_itself: 1}
_AROUND = computing.WEIGHTS | moving.WEIGHTS | {activate: 8, scale: 14, pair_columns: 6, side_sum: 6, rms_norm: 4}


def steps(draft):
    """A prologue, and one or more products with an epilogue each."""

    def some(weights, counts):
        return draft.rng.choices(list(weights), list(weights.values()), k=draft.rng.choice(counts))

    chosen = some(_AROUND, [0, 0, 0, 0, 1, 1, 2])
    for _ in range(1 if draft.traits.short else draft.rng.choice([1, 1, 1, 1, 2, 2, 3])):
        chosen += some(_PRODUCTS, [1]) + some(_AROUND, [0, 1, 1, 2, 2, 3])
    return chosen
