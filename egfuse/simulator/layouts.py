"""Where the elements of a matrix lie: among the lanes of a warp, and in the swizzled panels of shared memory.

Values have a row for each element and a column for each thread. Lane 5 holds columns 2 and 3 of rows 1 and 9:

>>> matrix = np.arange(16 * 8).reshape(1, 16, 8)
>>> [divmod(int(element), 8) for element in to_fragments(matrix)[:, 5]]
[(1, 2), (1, 3), (9, 2), (9, 3)]
"""

import numpy as np

from egfuse.simulator.batch import Array

PANEL_WIDTH = 64  # elements in a row


def swizzle(indices: Array) -> Array:
    """Moves the chunk `c`, of 8 elements, of each row `r` to the chunk `c ^ r % 8`."""
    moved: Array = indices ^ (indices >> 3 & 0b111000)
    return moved


def to_fragments(matrices: Array) -> Array:
    """One matrix of 16 rows for each warp, as its lanes hold it."""
    warps, _, columns = matrices.shape
    split = matrices.reshape(warps, 2, 8, columns // 8, 4, 2)
    return split.transpose(3, 1, 5, 0, 2, 4).reshape(columns // 2, warps * 32)


def from_fragments(value: Array) -> Array:
    width, warps = len(value), value.shape[1] // 32
    return value.reshape(width // 4, 2, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(warps, 16, 2 * width)


def warp_product(a: Array, b: Array, addend: Array) -> Array:
    """`mma.sync.m16n8k16`."""
    right = b.astype(np.float32).reshape(2, 2, -1, 8, 4).transpose(2, 0, 4, 1, 3).reshape(-1, 16, 8)
    sums: Array = to_fragments(from_fragments(a.astype(np.float32)) @ right) + addend
    return sums


def held_pairs(rows: Array) -> Array:
    """From the row that each lane names for `ldmatrix`, where its own pair of each of the four matrices starts."""
    starts: Array = rows.reshape(-1, 4, 8, 1) + np.arange(0, 8, 2)
    return starts.transpose(1, 0, 2, 3).reshape(4, -1)


def transpose_matrices(value: Array) -> Array:
    """Transposes each of the four 8 x 8 matrices of `ldmatrix`."""
    split = value.reshape(4, 2, -1, 4, 2, 4)  # matrix, column % 2, warp, row // 2, row % 2, column // 2
    return split.transpose(0, 4, 2, 5, 1, 3).reshape(8, -1)
