"""Divides the chosen terms into kernels, and gives the values between them their buffers.

In order: `roots.py` finds where a kernel may end, `boundaries.py` searches for groups of roots, `kernels.py` gives each
group its body and schedule, `updates.py` writes back changed arguments, and `horizontal.py` joins independent groups.
"""
