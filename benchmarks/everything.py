"""Measures egfuse's GPU times in docs/performance.md, in about seven minutes on an H100 with 16 cores.

    python everything.py FOLDER [REGEX]

FOLDER gets what each benchmark prints, and its raw figures, which results/ has a copy of.
The benchmarks run side by side, and take turns on the GPU. That leaves the times of kernels alone, but lengthens
whatever waits for the host. For compile times, steps and tokens, run a few at a time, as with `model` for REGEX.
"""

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

AT_ONCE = 9
MODELS = "llama", "gpt2", "bert", "vit", "resnet"
COMMANDS = {
    "sweep": "measure.py egfuse-direct --suite sweep.py --json {}",
    "fusions": "measure.py egfuse-direct egfuse egfuse-ptx --json {}",
    "blocks": "blocks.py egfuse --json {}",
    "more": "measure.py egfuse-direct --suite more_workloads.py --json {}",
    "decode-1": "decode.py egfuse-graphs --warm --json {}",
    **{f"model-{name}": f"models.py egfuse --only {name} --json {{}}" for name in MODELS},
    "decode-1-plain": "decode.py egfuse --json {}",
    "decode-8": "decode.py egfuse-graphs --batch 8 --json {}",
    "decode-32": "decode.py egfuse-graphs --batch 32 --json {}",
    "serving": "serving.py egfuse",
    "more-blocks": "blocks.py egfuse --suite more_blocks.py --json {}",
    "others": "measure.py egfuse-direct --suite others.py --json {}",
    "block-families": "block_families.py",
    "changing": "changing.py",
    "own-rule": "own_rule.py",
    "products": "products.py --json {}",
    "families": "families.py",
    "more-families": "families.py more_workloads.py",
    "rewrites": "rewrites.py",
    "wgmma": "tiles.py --only plain --most 3 --json {}",
    "mma": "tiles.py --only plain --most 3 --instruction mma.sync --json {}",
}


def main(folder: str, only: str = "") -> int:
    (results := Path(folder).resolve()).mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()

    def run(name: str) -> int:
        words = [word.format(results / f"h100-{name}.json") for word in COMMANDS[name].split()]
        with open(results / f"{name}.txt", "w") as log:
            status = subprocess.call([sys.executable, *words], cwd=Path(__file__).parent, stdout=log, stderr=log)
        print(f"{name} ended after {time.perf_counter() - start:.0f} s, with the status {status}", flush=True)
        return status

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return int(any(list(pool.map(run, [name for name in COMMANDS if re.search(only, name)]))))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
