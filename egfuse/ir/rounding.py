"""How far one rounding, and one sum, may move a float. `validate` and the rule checker both build on these.

`validate` carries the errors through a graph as intervals, since it must never blame a right kernel. The checker adds
them to each sum and evaluates again, since it must refuse a rule that loses digits, and an interval cannot see that
the error of a mean cancels in a variance.

>>> from egfuse.ir.dtypes import float32
>>> float(ulp(1.0, float32)) == 2**-23
True
>>> sum_ulps(1000)
7.0
"""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from egfuse.ir.dtypes import DType


@cache
def limits(dtype: DType) -> Any:
    """NumPy's `finfo`, for the narrow floats too."""
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def ulp(size: Any, dtype: DType) -> Any:
    """A unit in the last place of a number of this size, rounded up to a share of it."""
    return np.maximum(size * float(limits(dtype).eps), float(limits(dtype).smallest_subnormal))


def sum_ulps(count: int) -> float:
    """The worst error of adding `count` numbers as a tree, in ulp of the sum of their magnitudes."""
    return 2 + count.bit_length() / 2
