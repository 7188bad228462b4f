"""The limits of a fusion, and of the files that hold one or its tuning. docs/files.md lists them.

A release may raise one, and never lower it: files within them must always open.
"""

MAX_FILE_BYTES = 32 << 20
MAX_ENTRIES = 200_000  # of a list in a file, such as the nodes
MAX_RANK = 64
MAX_INTEGER = 2**62  # of the elements of a tensor, and of each extent, stride and index
MAX_LENGTH = 10_000  # of an expression: its names, numbers and operators, when it is multiplied out
MAX_DEPTH = 50  # of `//`, `%` and `min` in one another
MAX_STEPS = 64  # of a hand schedule
MAX_FACTOR = 2**31  # of a split
