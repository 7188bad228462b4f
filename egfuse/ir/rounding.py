"""How far one rounding, and one sum, may move a float. `validate` and the rule checker both build on these.

They propagate these errors differently, because they must err in opposite directions. `validate` must never blame a
right kernel, so it needs an upper bound, and uses interval arithmetic. The checker must refuse a rule that loses
digits, such as `var(x) -> var(3 * x) / 9`, so it needs the error that really occurs: it perturbs each sum and evaluates
again. An interval would pass that rule, since it cannot see that the error of a mean cancels in a variance.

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
def finfo(dtype: DType) -> Any:
    """NumPy's `finfo`, for the narrow floats too."""
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def epsilon(dtype: DType) -> float:
    """The relative spacing of the floats in which `dtype` is computed."""
    return float(finfo(dtype.computed).eps)


def ulp(size: Any, dtype: DType) -> Any:
    """A unit in the last place of a number of this size, rounded up to a share of it."""
    return np.maximum(size * float(finfo(dtype).eps), float(finfo(dtype).smallest_subnormal))


def sum_ulps(count: int) -> float:
    """The worst error of adding `count` numbers as a tree, in ulp of the sum of their magnitudes."""
    return 2 + count.bit_length() / 2
