"""Times the tile family's schedules against their estimates, to check and to fit `TensorCores`.

    python tiles.py --only 'plain|gelu' --most 8 --json out.json

Each problem is forced into one kernel, and the schedules with the least estimates are timed in turn, beside cuBLAS on
the bare product. A time is the median of 7 launches between CUDA events, each after L2 has been emptied.
"""

import argparse
import json
import math
import multiprocessing
import re
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import egfuse as eg
from egfuse.compiler.program import Program
from egfuse.compiler.stages import assemble
from egfuse.graph.functions.products import unrounded
from egfuse.runtime.executable import decode, encode
from egfuse.runtime.targets import target_named
from tests import tiles as cases
from tests.tiles import Fused, flipped, narrow, online, wide


def gelu(x, w, bias):
    h = wide(narrow(unrounded(x @ w.T) + wide(bias)))
    return (narrow(0.5 * h * (1 + eg.erf(h * math.sqrt(0.5)))),)


def gate(x, g, u):
    h = x @ g.T
    return (h * eg.sigmoid(h) * (x @ u.T),)


def plain(m, n, k):
    return lambda a, b: (a @ b.T,), [(m, k), (n, k)], ()


def attention(keep, *shape):
    def function(q, k, v):
        scores = wide(q @ flipped(k))
        return (online(eg.where(keep(cases.distance(scores)), scores, -math.inf) if keep else scores, v, 0.1),)

    return function, [shape] * 3, cases.ONLINE


def keys_gradients(q, k, v, g, shift, delta):
    scores = wide(q @ flipped(k)) * 0.125
    weights = eg.exp(eg.where(cases.distance(scores) >= 0, scores, -math.inf) - wide(shift))
    slopes = narrow(weights * (wide(g @ flipped(v)) - wide(delta)) * 0.125)
    return flipped(slopes) @ q, flipped(narrow(weights)) @ g


SHAPES = [(8192, 8192, 2048), (8192, 2048, 8192), (16384, 3072, 768), (16384, 768, 3072), (4096, 4096, 4096)]
PROBLEMS = {
    **{f"plain {m} x {n} x {k}": plain(m, n, k) for m, n, k in SHAPES},
    **{f"small {m} x {n} x {k}": plain(m, n, k) for m, n, k in [(512, 768, 768), (2048, 2304, 768), (64, 4096, 4096)]},
    "long sum": (lambda a, b: (a.T @ b,), [(32768, 768), (32768, 3072)], ("reduce_in_parts",)),
    "gelu": (gelu, [(32768, 768), (3072, 768), (3072,)], ()),
    "gate": (gate, [(8192, 2048), (8192, 2048), (8192, 2048)], ()),
    "residual": (lambda x, w, r: (x @ w.T + r,), [(16384, 3072), (768, 3072), (16384, 768)], ()),
    "column sums": (cases.gradient_and_bias, [(32768, 768), (768, 3072), (32768, 3072)], ("reduce_in_parts",)),
    "rotation": (cases.rotated, [(16384, 2048), (3072, 2048), (16384, 1, 128), (16384, 1, 128)], ()),
    "low rank": (cases.CASES["low rank"][0], [(8192, 4096), (4096, 4096), (8192, 16), (4096, 16)], ()),
    "prologue": (cases.CASES["prologue"][0], [(16384, 2048), (16384, 1), (2048,), (3072, 2048)], ()),
    "chain": (cases.CASES["chain"][0], [(1 << 21, 64), (128, 64), (128, 128), (16, 128)], ()),
    "least": (cases.CASES["least of each row"][0], [(1 << 19, 128), (2048, 128), (2048,)], ()),
    "attention 128": attention(None, 32, 4096, 128),
    "attention 64": attention(None, 768, 512, 64),
    "attention causal 128": attention(lambda d: d >= 0, 32, 4096, 128),
    "attention causal 64": attention(lambda d: d >= 0, 128, 2048, 64),
    "attention gradients": (keys_gradients, [(128, 2048, 64)] * 4 + [(128, 2048, 1)] * 2, ()),
}


@cache
def kernel_of(name, instruction="wgmma"):
    function, shapes, rules = PROBLEMS[name]
    fusion = eg.Fusion()
    for result in function(*(fusion.input(shape, "bfloat16") for shape in shapes)):
        fusion.output(result)
    return Fused(fusion, rules, target="sm_90", instruction=instruction)


def build(name, rank, instruction):
    kernel = kernel_of(name, instruction)
    candidates = kernel.candidates
    if rank >= len(candidates):
        return None
    plan, schedule = kernel.plan(candidates[rank]), candidates[rank].schedule
    row = {"problem": name, "estimate_us": plan.estimate_us, "fields": dict(schedule.fields())}
    return row | {"schedule": schedule.describe(kernel.group.body)}, encode(
        assemble(plan, target_named("sm_90"), "cuda")
    )


@dataclass
class Built:
    """In the place of a program's pipeline."""

    fusion: eg.Fusion
    options: object
    encoded: bytes

    def executable(self, _):
        return decode(self.encoded)


def times_us(calls):
    import torch

    other, found = torch.empty(1 << 28, dtype=torch.uint8, device="cuda"), [[] for _ in calls]
    for _ in range(8):
        for call, events in zip(calls, found, strict=True):
            other.zero_()
            events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            events[-1][0].record()
            call()
            events[-1][1].record()
            torch.cuda.synchronize()
    return [1000 * statistics.median(start.elapsed_time(end) for start, end in events[1:]) for events in found]


def measure(name, built):
    import torch

    from egfuse.compiler.options import parse_options

    fusion, shapes = kernel_of(name).pipeline.fusion, PROBLEMS[name][1]
    data = [(torch.randn(shape, device="cuda") * shape[-1] ** -0.25).bfloat16() for shape in shapes]
    programs = [Program(Built(fusion, parse_options({"without": ["library"]}), encoded)) for _, encoded in built]
    calls = [lambda program=program: program(*data) for program in programs]
    if is_bare := name.startswith(("plain", "small")):
        calls.append(lambda: data[0] @ data[1].T)
    firsts = [each[0].float() if isinstance(each := call(), tuple) else each.float() for call in calls]
    errors = [float((first - firsts[-1]).abs().max() / firsts[-1].abs().max()) for first in firsts]
    times = times_us(calls)
    print(f"{name}{f': cuBLAS {times[-1]:.1f} us' if is_bare else ''}")
    for (row, _), us, error in zip(built, times, errors, strict=False):
        print(f"  {us:7.1f} us, estimate {row['estimate_us']:6.0f}, difference {error:.3f}: {row['schedule']}")
        yield row | {"us": us, "difference": error, "cublas_us": times[-1] if is_bare else None}


def main():
    from turns import turn  # the processes that compile need no PyTorch

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression over the problems' names")
    parser.add_argument("--most", type=int, default=8, help="schedules of each problem")
    parser.add_argument("--instruction", default="wgmma", help="wgmma or mma.sync")
    parser.add_argument("--json", type=Path)
    options, rows = parser.parse_args(), []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        names = [name for name in PROBLEMS if re.search(options.only, name)]
        jobs = {n: [pool.submit(build, n, rank, options.instruction) for rank in range(options.most)] for n in names}
        for name, each in jobs.items():
            try:
                built = list(filter(None, (job.result() for job in each)))
                with turn:
                    rows += measure(name, built)
            except Exception as error:
                print(f"{name}: {type(error).__name__}: {str(error)[:300]}")
            if options.json:
                options.json.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
