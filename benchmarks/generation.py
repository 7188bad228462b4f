"""Generates text with a pretrained model on the CPU, and counts what is compiled as the sequence grows.

    python benchmarks/generation.py [--model distilbert/distilgpt2] [--tokens 120] [--no-cache]

It fails unless the greedy tokens are eager's.
"""

import argparse
import sys
import time
from collections import Counter
from unittest import mock

import torch
import transformers

import egfuse.torch
from egfuse.compiler.pipeline import Pipeline


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=120)
    parser.add_argument("--no-cache", action="store_true", help="keep no keys and values: every tensor grows")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(options.model)(
        "The kernel is fast because", return_tensors="pt"
    )
    length, specializations, executable = prompt.input_ids.shape[1] - 1, Counter(), Pipeline.executable

    def generate():
        counts = {"max_new_tokens": options.tokens, "min_new_tokens": options.tokens}
        return model.generate(**prompt, **counts, do_sample=False, use_cache=not options.no_cache)

    def counted(pipeline, request):
        specializations[length] += 1
        return executable(pipeline, request)

    def grow(*_):
        nonlocal length
        length += 1

    want = generate()
    model.forward = torch.compile(model.forward, backend=egfuse.torch.backend)
    model.register_forward_pre_hook(grow)
    start = time.perf_counter()
    with mock.patch.object(Pipeline, "executable", counted):
        got = generate()
    print(f"{time.perf_counter() - start:.1f} s; specializations compiled at each length: {dict(specializations)}")
    print(egfuse.torch.report())
    print("the tokens are eager's" if torch.equal(got, want) else "the tokens DIFFER from eager's")
    return int(not torch.equal(got, want))


if __name__ == "__main__":
    sys.exit(main())
