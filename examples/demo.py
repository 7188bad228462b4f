"""`egfuse run` on five examples: at full size on a GPU, and at a smaller one on the CPU."""

import os
import sys
from pathlib import Path

import egfuse as eg
from egfuse.cli import main

SIZES = {  # on a GPU, and on the CPU
    "gather_between_reductions.py": ("m=32,n=1024", "m=32,n=1024"),
    "squeeze.py": ("m=2048,n=12288", "m=128,n=12288"),
    "transformer_segment.py": ("m=2048,n=12288", "m=64,n=12288"),
    "rfactor.py": ("m=4099,n=4099", "m=1027,n=1027"),
    "layer_norm_backward.py": ("m=8192,n=2048", "m=512,n=2048"),
}


def has_gpu():
    try:
        eg.compile(eg.Fusion(), target="cuda")
    except eg.Error:
        return False
    return True


if __name__ == "__main__":
    failed = 0
    for name, (on_gpu, on_cpu) in SIZES.items():
        path = os.path.relpath(Path(__file__).with_name(name))
        failed |= main(["run", path, "--size", on_gpu if has_gpu() else on_cpu])
        print()
    sys.exit(failed)
