"""The op `random_bits`: 32 random bits from a seed and a counter, in some 16 instructions for each counter.

The seed is mixed in 64 bits by SplitMix64's finaliser, once for a whole kernel. The counter's low half then goes
through the three rounds of the hash known as triple32, with one half of that key added before the first round, and
the other half and the counter's high half before the second. For one seed, 2**32 consecutive counters from 0 give
each value once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from egfuse.ir.dtypes import DType, int32, int64


def _mixed(seed: Any, counter: Any, astype: Callable[[Any, DType], Any]) -> Any:
    """On NumPy arrays and on expressions alike. Both have only signed integers here, so shifts are masked."""

    def folded(x: Any, shift: int, width: int = 32) -> Any:
        return x ^ ((x >> shift) & ((1 << width - shift) - 1))

    key, count = astype(seed, int64) + (0x9E3779B97F4A7C15 - 2**64), astype(counter, int64)
    key = folded(key, 30, 64) * (0xBF58476D1CE4E5B9 - 2**64)
    key = folded(folded(key, 27, 64) * (0x94D049BB133111EB - 2**64), 31, 64)
    x = folded(astype(count, int32) + astype(key, int32), 17) * (0xED5AD4BB - 2**32)
    x = x + astype(key >> 32, int32) + astype(count >> 32, int32) * (0x9E3779B9 - 2**32)
    x = folded(x, 11) * (0xAC4C1B51 - 2**32)
    return folded(folded(x, 15) * 0x31848BAB, 14)


def of_arrays(seed: Any, counter: Any) -> Any:
    with np.errstate(over="ignore"):
        return _mixed(seed, counter, lambda x, dtype: x.astype(dtype.numpy)).astype(seed.dtype)


def of_expressions(seed: Any, counter: Any) -> Any:
    return _mixed(seed, counter, lambda x, dtype: x.astype(dtype)).astype(seed.dtype)
