"""Times the covariance of docs/rules.md with and without its rule: on the GPU if there is one, else on the CPU."""

from functools import partial

import torch
from measure import time_gpu, time_wall
from turns import turn

import egfuse as eg

ELEMENTS = 1 << 24


def covariance(x, y):
    return eg.mean((x - eg.mean(x)) * (y - eg.mean(y)))


@eg.rule(numerics="fast")
def one_pass_covariance(x, y):
    return covariance(x, y), eg.mean(x * y) - eg.mean(x) * eg.mean(y)


def main() -> None:
    print(eg.check_rule(one_pass_covariance))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x = torch.randn(ELEMENTS, device=device)
    y = x + torch.randn(ELEMENTS, device=device)
    expected = torch.cov(torch.stack([x, y]).double(), correction=0)[0, 1].float()
    fusion = eg.Fusion()
    fusion.output(covariance(fusion.input((ELEMENTS,), eg.float32), fusion.input((ELEMENTS,), eg.float32)))
    print(f"{ELEMENTS:,} float32 elements in each array, on {torch.cuda.get_device_name() if x.is_cuda else 'the CPU'}")
    for label, rules in ("without the rule", []), ("with the rule", [one_pass_covariance]):
        program = eg.compile(fusion, target=device, numerics="fast", rules=rules)
        torch.testing.assert_close(program(x, y), expected, rtol=1e-4, atol=0)
        call = partial(program, x, y)
        us = time_gpu(call)[0] if x.is_cuda else time_wall(call)
        estimate = sum(kernel.estimate_us for kernel in program.kernels)
        print(f"{label:>16}: {us:9,.1f} us, {len(program.kernels)} kernels, estimated at {estimate:,.1f} us")


if __name__ == "__main__":
    with turn:
        main()
