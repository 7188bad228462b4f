"""The functions and methods of NumPy and PyTorch, on traced arrays.

Each is a short composition of egfuse's functions and of the others. One that has no composition, or none for its
keywords or dtypes, is run by its own library, between kernels. To add one, write an `@entry` in the file of its topic,
and give it a case in tests/jit/table_cases.py.
"""

from egfuse.jit.table import creation, elementwise, linear, ordering, picking, reductions, shapes  # noqa: F401
from egfuse.jit.table.dispatch import array_function
from egfuse.jit.table.entries import asarray
from egfuse.jit.table.methods import attribute
from egfuse.jit.table.namespaces import CONVERSIONS, CONVERTING, namespace
from egfuse.jit.table.pytorch import torch_function
from egfuse.jit.table.ufuncs import array_ufunc

__all__ = [
    "CONVERSIONS",
    "CONVERTING",
    "array_function",
    "array_ufunc",
    "asarray",
    "attribute",
    "namespace",
    "torch_function",
]
