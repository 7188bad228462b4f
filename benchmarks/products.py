"""Times 60 products from real models: egfuse's plan against the library's product and then one kernel.

    python products.py --json out.json

There are 30 shapes, each bare and with an epilogue. The rival is cuBLAS through PyTorch, with the bias if there is one,
and then egfuse's memory-bound kernel for the rest. The two are timed in turn, as in `measure.py`.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tiles import Built, narrow, wide

import egfuse as eg
from egfuse.compiler.options import parse_options
from egfuse.compiler.pipeline import Pipeline
from egfuse.compiler.program import Program, usual_request
from egfuse.graph.files import from_json
from egfuse.graph.functions.products import unrounded
from egfuse.graph.specialization import bind, declared_layouts
from egfuse.runtime.executable import encode
from egfuse.runtime.targets import target_named

# A name; m, n and k; the layouts (N: as written, T: transposed; a linear layer is NT); and the epilogue.
SHAPES = [
    ("gpt2 qkv", 16384, 2304, 768, "NN", "bias"),
    ("gpt2 up", 16384, 3072, 768, "NN", "gelu"),
    ("gpt2 down", 16384, 768, 3072, "NN", "residual"),
    ("gpt2 head", 4096, 50257, 768, "NT", "scale"),
    ("bert short batch", 1024, 3072, 768, "NT", "gelu"),
    ("bert one text", 128, 768, 3072, "NT", "residual"),
    ("bert pooler", 64, 768, 768, "NT", "gelu"),
    ("bert head", 2048, 30522, 768, "NT", "bias"),
    ("bert weight gradient", 768, 3072, 32768, "TN", "scale"),
    ("bert input gradient", 32768, 768, 768, "NN", "residual"),
    ("vit qkv", 12608, 2304, 768, "NT", "bias"),
    ("vit one image", 197, 3072, 768, "NT", "gelu"),
    ("vit classes", 256, 1000, 768, "NT", "bias"),
    ("clip up", 8224, 4096, 1024, "NT", "gelu"),
    ("siglip up", 5832, 4304, 1152, "NT", "gelu"),
    ("swin up", 200704, 384, 96, "NT", "gelu"),
    ("whisper up", 1500, 5120, 1280, "NT", "gelu"),
    ("llama 1b keys", 8192, 512, 2048, "NT", "scale"),
    ("llama 8b out", 8192, 4096, 4096, "NT", "residual"),
    ("llama 8b down", 4096, 4096, 14336, "NT", "residual"),
    ("llama 8b prompt", 333, 14336, 4096, "NT", "gelu"),
    ("llama 8b weight gradient", 4096, 4096, 8192, "TN", "scale"),
    ("llama 8b batch of 32", 32, 4096, 4096, "NT", "residual"),
    ("llama 8b batch of 8", 8, 14336, 4096, "NT", "gelu"),
    ("llama 8b one token", 1, 4096, 14336, "NT", "residual"),
    ("qwen down", 2048, 3584, 18944, "NT", "residual"),
    ("mixtral router", 8192, 8, 4096, "NT", "scale"),
    ("deepseek expert", 517, 2048, 7168, "NT", "gelu"),
    ("lora down", 8192, 16, 4096, "NT", "scale"),
    ("dlrm top", 16384, 1024, 479, "NT", "gelu"),
]
EPILOGUES = {
    "none": lambda h, _: h,
    "bias": lambda h, _: h,
    "scale": lambda h, _: h * 0.3,
    "gelu": lambda h, _: narrow(0.5 * wide(h) * (1 + eg.erf(wide(h) * 0.5**0.5))),
    "residual": lambda h, residual: h + residual,
}
BIASED = ("bias", "gelu")


def shapes_of(m, n, k, layouts):
    return [(m, k) if layouts[0] == "N" else (k, m), (k, n) if layouts[1] == "N" else (n, k), (n,), (m, n)]


def oriented(operands, layouts):
    return [x.T if layout == "T" else x for x, layout in zip(operands, layouts, strict=False)]


def built(function, shapes):
    fusion = eg.Fusion()
    fusion.output(function(*(fusion.input(shape, eg.bfloat16) for shape in shapes)))
    pipeline = Pipeline(fusion, options := parse_options({}))
    request = usual_request(bind(fusion, declared_layouts(fusion))[0], target_named("sm_90"), options)
    return fusion.to_json(), encode(pipeline.compile(request))


def build(m, n, k, layouts, epilogue):
    def whole(a, b, bias, residual):
        a, b = oriented((a, b), layouts)
        return EPILOGUES[epilogue](narrow(unrounded(a @ b) + wide(bias)) if epilogue in BIASED else a @ b, residual)

    rest = None if epilogue in ("none", "bias") else built(EPILOGUES[epilogue], [(m, n)] * 2)
    return built(whole, shapes_of(m, n, k, layouts)), rest


def measure(m, n, k, layouts, epilogue, programs):
    import torch
    from measure import time_gpu

    ours, rest = (x and Program(Built(from_json(x[0]), parse_options({}), x[1])) for x in programs)
    data = [(torch.randn(shape, device="cuda") * k**-0.25).bfloat16() for shape in shapes_of(m, n, k, layouts)]

    def rival():
        h = torch.addmm(data[2], *oriented(data, layouts)) if epilogue in BIASED else torch.mm(*oriented(data, layouts))
        return rest(h, data[3]) if rest else h

    torch.testing.assert_close(ours(*data), rival(), rtol=0.03, atol=0.06)
    times = {"rival_us": time_gpu(rival, 7)[0], "us": time_gpu(lambda: ours(*data), 7)[0]}
    return times | {"estimate_us": ours.estimate_us, "plan": [kernel.schedule for kernel in ours.kernels]}


def main():
    from turns import turn  # the processes that compile need no PyTorch

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path)
    options, rows = parser.parse_args(), []
    cases = [(name, *sizes, each) for name, *sizes, epilogue in SHAPES for each in ("none", epilogue)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(build, *case[1:]) for case in cases]
        for (name, *case), job in zip(cases, jobs, strict=True):
            row = dict(zip(("name", "m", "n", "k", "layouts", "epilogue"), (name, *case), strict=True))
            try:
                programs = job.result()
                with turn:
                    rows.append(row := row | measure(*case, programs))
                print(f"{name}, {case[-1]}: {row['us']:.1f} us, {row['us'] / row['rival_us']:.2f} of the rival's")
            except Exception as error:
                print(f"{name}, {case[-1]}: {type(error).__name__}: {str(error)[:300]}")
            if options.json:
                options.json.write_text("".join(json.dumps(each) + "\n" for each in rows))
    ratios = [row["us"] / row["rival_us"] for row in rows]
    print(f"{sum(ratio <= 1.03 for ratio in ratios)} of {len(cases)} are within 3%; the worst takes {max(ratios):.2f}")


if __name__ == "__main__":
    main()
