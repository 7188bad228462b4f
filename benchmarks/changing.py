"""A layer norm whose row count changes: how many specializations it compiles, and their times beside static kernels."""

import random
from functools import partial

import torch
from measure import time_gpu
from turns import turn

import egfuse as eg

WIDTH = 4096


def layer_norm(x, w, b):
    wide = eg.astype(x, eg.float32)
    normed = (wide - eg.mean(wide, axis=1, keepdims=True)) * eg.rsqrt(eg.var(wide, axis=1, keepdims=True) + 1e-5)
    return eg.astype(normed * eg.astype(w, eg.float32) + eg.astype(b, eg.float32), x.dtype)


def main():
    x, w, b = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((200_000, WIDTH), WIDTH, WIDTH))
    changing, rng, specializations = eg.jit(layer_norm), random.Random(0), set()
    counts = set()
    while len(counts) < 1000:
        counts.add(int(len(x) ** rng.random()))
    for rows in sorted(counts, key=lambda _: rng.random()):
        specializations.add(changing.compile(x[:rows], w, b).kernels)
    print(f"{len(counts)} row counts from {min(counts)} to {max(counts)}: {len(specializations)} specializations")
    for rows in (4097, 12_345, 65_536, 65_537, 199_999):
        args = (x[:rows], w, b)
        symbolic, static = (time_gpu(partial(f.compile(*args), *args))[0] for f in (changing, eg.jit(layer_norm)))
        print(f"{rows} rows: {symbolic:.1f} us, {symbolic / static:.3f} of the static kernel's time")


if __name__ == "__main__":
    with turn:
        main()
