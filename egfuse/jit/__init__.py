"""The front end for Python functions: `eg.jit`."""
