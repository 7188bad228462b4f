"""Times blocks with matrix products on egfuse and its peers, against the floor of bytes and of arithmetic.

    python blocks.py egfuse inductor inductor-tuned expert --only 'attention' --jobs 4 --json out.json
    python blocks.py --show results/h100-blocks.json out.json

Times are taken as in `measure.py`. The floor is the larger of the bytes at the rate of a copy, and the operations of
the products as written (less what a mask hides) at the rate of a large cuBLAS product. A block that can be done in
fewer operations can score under 1. `expert` is the special library that an expert would call in place of the plain
code. A result is compared with the block in float32: its error may be 1.5 times eager's as a norm, and 4 times at the
worst element. With `--jobs`, processes take turns on the GPU, and egfuse's compile side by side.
`inductor-tuned` takes 6 minutes for the suite: its figures are recorded.
On a CPU the blocks are small and of odd sizes, and only the check means much.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import torch
from engines import as_tuple
from measure import REPEATS, floor_model, in_fresh_process, show, time_gpu, time_wall
from torch.utils.flop_counter import FlopCounterMode
from turns import turn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def timer(call: Callable[[], object], repeats: int = REPEATS) -> tuple[float, int | None]:
    return time_gpu(call, repeats) if DEVICE == "cuda" else (time_wall(call, 3), None)


def build(engine: str, block, **settings: object) -> Callable:
    torch._dynamo.reset()
    if engine == "eager":
        return block.fn
    if engine == "expert":
        return block.expert()
    if engine == "egfuse":
        import egfuse.torch

        options = {"backend": egfuse.torch.backend, "options": {"fallback": False, **settings}}
    else:
        options = {"inductor": {}, "inductor-tuned": {"mode": "max-autotune-no-cudagraphs"}}[engine]
    return torch.compile(block.fn, dynamic=False, fullgraph=True, **options)


def arguments(block) -> list[torch.Tensor]:
    """The block's arguments; for training, the gradient of its first result comes last."""
    with torch.device(DEVICE):
        args = block.make(lambda n: n if DEVICE == "cuda" else min(n, round(n**0.55) | 1))
        if not block.train:
            return args
        first = as_tuple(block.fn(*[a.to("meta") for a in args]))[0]
        return [*args, torch.randn(first.shape).to(first.dtype)]


def bind(fn: Callable, block, args: list[torch.Tensor]) -> Callable[[], tuple]:
    if not block.train:
        return lambda: as_tuple(fn(*args))
    inputs = [a.detach().requires_grad_(a.is_floating_point()) for a in args[:-1]]

    def step() -> tuple:
        first = as_tuple(fn(*inputs))[0]
        return first.detach(), *torch.autograd.grad(first, [a for a in inputs if a.requires_grad], args[-1])

    return step


def reference(block, args: list[torch.Tensor]) -> tuple:
    return bind(block.fn, block, [a.float() if a.is_floating_point() else a for a in args])()


def check(got: tuple, eager: tuple, exact: tuple) -> None:
    for i, (g, e, x) in enumerate(zip(got, eager, exact, strict=True)):
        assert (g.shape, g.dtype) == (e.shape, e.dtype), f"output {i} is {g.dtype} {tuple(g.shape)}"
        for order, allowed in ((2, 1.5), (torch.inf, 4)):
            ours, theirs, size = (torch.linalg.vector_norm(t, order) for t in (g - x, e - x, x))
            assert ours <= allowed * theirs + 1e-3 * size, f"output {i}: {ours / theirs:.1f} times eager's error"


def measure(engine: str, block, options: argparse.Namespace, floor: Callable) -> dict:
    with turn:
        args = arguments(block)
    fn = build(engine, block, target=options.target)
    row = {"compile_s": turn.first_call_s(bind(fn, block, args), share=engine == "egfuse")}
    with turn:
        args = arguments(block)
        call = bind(fn, block, args)
        with FlopCounterMode(display=False) as counter:
            eager = bind(block.fn, block, args)()
        check(call(), eager, reference(block, args))
        row["floor_us"] = floor(sum(t.nbytes for t in (*args, *eager)), counter.get_total_flops() * block.needed)
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            call()
            row["peak_mib"] = (torch.cuda.max_memory_allocated() - held) / 2**20
        row["us"], row["launches"] = timer(call)
        del args, call, eager
    return row


def floors() -> Callable[[int, float], float]:
    by_bytes, side = floor_model(DEVICE, timer), 8192 if DEVICE == "cuda" else 1024
    a, b = torch.randn(2, side, side, device=DEVICE, dtype=torch.bfloat16 if DEVICE == "cuda" else torch.float32)
    rate = 2 * side**3 / timer(lambda: a @ b.T)[0]
    print(f"product {rate / 1e6:.2f} TFLOP/s", file=sys.stderr)
    return lambda nbytes, flops: max(by_bytes(nbytes), by_bytes(0) + flops / rate)


def child(engine: str, blocks: list, options: argparse.Namespace) -> None:
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{os.cpu_count()} CPU cores"
    with turn:
        floor = floors()
    for block in blocks:
        try:
            row = measure(engine, block, options, floor)
        except Exception as error:
            row = {"error": f"{type(error).__name__}: {error}"[:300]}
        print(json.dumps({"workload": block.fn.__name__, "engine": engine, "machine": machine, **row}), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "engines", nargs="*", default=["egfuse"], help="egfuse, eager, inductor, inductor-tuned, expert"
    )
    parser.add_argument("--only", default="", help="a regular expression over block names")
    parser.add_argument("--suite", type=Path, default=Path(__file__).with_name("block_suite.py"))
    parser.add_argument("--target", help="egfuse's option, such as sim")
    parser.add_argument("--jobs", type=int, default=1, help="processes at once")
    parser.add_argument("--json", type=Path, help="save the results here")
    parser.add_argument("--show", type=Path, nargs="+", help="print saved results and stop")
    for hidden in ("--child", "--names"):
        parser.add_argument(hidden, help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.path.append(str(options.suite.parent))  # Dynamo imports the module of a function that it inlines
    blocks = [b for b in import_module(options.suite.stem).BLOCKS if re.search(options.only, b.fn.__name__)]
    if options.child:
        child(options.child, [b for b in blocks if b.fn.__name__ in options.names.split(",")], options)
        os._exit(0)
    rows = [json.loads(text) for path in options.show or () for text in path.read_text().splitlines()]

    def run(engine: str, names: list[str]) -> None:
        """Starts again after the block at which a process died."""
        while names:
            for row in in_fresh_process("--child", engine, "--names", ",".join(names), patience_s=180):
                rows.append(row)
                names.remove(row["workload"])
                if options.json:
                    options.json.write_text("".join(json.dumps(r) + "\n" for r in rows))
            if names:
                rows.append({"workload": names.pop(0), "engine": engine, "error": "the process died or hung"})

    with ThreadPoolExecutor(options.jobs) as pool:
        runs = []
        for engine in () if options.show else options.engines:
            names = [b.fn.__name__ for b in blocks if engine != "expert" or b.expert]
            shares = options.jobs if len(options.engines) == 1 else 1
            runs += [pool.submit(run, engine, names[i::shares]) for i in range(shares)]
        for finished in runs:
            finished.result()
    order = [b.fn.__name__ for b in blocks]
    show(sorted((r for r in rows if r["workload"] in order), key=lambda r: order.index(r["workload"])))
    return int(not rows or any("error" in r for r in rows))


if __name__ == "__main__":
    sys.exit(main())
