"""What the assembler says that a CUDA kernel uses."""

import re
from typing import NamedTuple


class Resources(NamedTuple):
    registers: int  # for each thread
    spill_bytes: int


def resources(source, capability):
    from egfuse.runtime.compilers.nvrtc import compile_with_log  # it needs the `cuda` extra

    _, log = compile_with_log(source, capability, "--ptxas-options=--verbose")
    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    return Resources(*(max(map(int, re.findall(pattern, log))) for pattern in patterns))
