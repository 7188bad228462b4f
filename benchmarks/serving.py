"""Times `generate` of `transformers`, with a static cache, on a Llama of random weights.

    python benchmarks/serving.py egfuse
    python benchmarks/serving.py inductor

The model has 1.2 billion parameters on a GPU, and is tiny on a CPU. `generate` compiles its decoding step with
`mode="reduce-overhead"`. The time of a token is wall time, with the host's work and a share of the prompt's.
"""

import argparse
from typing import NamedTuple

import torch
import transformers
from measure import time_wall
from turns import turn

import egfuse.torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS, WIDTH, VOCABULARY, TOKENS = (16, 2048, 128256, 128) if DEVICE == "cuda" else (2, 128, 251, 16)
PROMPT = 32


class Times(NamedTuple):
    first_call_s: float
    token_us: float


def llama() -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def measure(backend: str) -> Times:
    torch.manual_seed(0)
    torch._dynamo.reset()
    with turn:
        model, prompt = llama(), torch.randint(3, VOCABULARY, (1, PROMPT), device=DEVICE)
    config = transformers.CompileConfig(backend=egfuse.torch.backend if backend == "egfuse" else backend)
    config._compile_all_devices = True
    settings = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}

    def generate() -> None:
        model.generate(prompt, **settings, cache_implementation="static", compile_config=config).cpu()

    first_call_s = turn.first_call_s(generate, share=backend == "egfuse")
    with turn:
        generate()  # its cache may be a new one, which needs new graphs
        return Times(first_call_s, time_wall(generate, 3) / TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=["egfuse", "inductor"])
    backend = parser.parse_args().backend
    times = measure(backend)
    print(f"{backend}: first call {times.first_call_s:.1f} s, then {times.token_us:.0f} us a token")
    if backend == "egfuse":
        print(egfuse.torch.report())


if __name__ == "__main__":
    main()
