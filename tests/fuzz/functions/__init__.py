"""Fuzzes `eg.jit` against the plain function: `python -m tests.fuzz.functions --help`.

`generate` draws a Python function with aliases, views, in-place updates and mixed dtypes, in one of the `libraries`.
`check` runs it there, then with egfuse's functions on plain arrays, then jitted, and compares all that a caller sees.
"""
