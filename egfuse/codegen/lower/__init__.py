"""Lowers a plan's kernels to the kernel IR.

Each family of schedules has a folder, whose `program.py` emits the loops. The files here serve all families.
"""

from egfuse.codegen.lower.kernel import lower

__all__ = ["lower"]
