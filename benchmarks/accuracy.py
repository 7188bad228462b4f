"""Measures the largest error of each math function, in ulp, and prints Markdown tables.

python -m benchmarks.accuracy [cpu | cuda | ptx] [--samples N]
"""

import argparse

import numpy as np

from benchmarks.pointwise import Map
from egfuse.codegen.math import compute, cpu_float64
from egfuse.ir.dtypes import float32, float64
from egfuse.ir.ops import OPS

FUNCTIONS = """divide reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sigmoid tanh erf sin cos tan
asin acos atan atan2 sinh cosh asinh acosh atanh hypot pow""".split()  # noqa: SIM905
WIDTH = 4


def sample(random, size, dtype):
    """Half are any finite bit pattern. The others lie where most functions change: between 2**-12 and 2**8."""
    anywhere = np.frombuffer(random.bytes(dtype.itemsize * (size // 2)), dtype.numpy)
    nearby = random.choice([-1, 1], size // 2) * 2 ** random.uniform(-12, 8, size // 2)
    return np.concatenate([np.where(np.isfinite(anywhere), anywhere, 1), nearby.astype(dtype.numpy)])


def largest_error(got, exact):
    """An infinity counts as the number after the largest; a wrong or missing NaN, as infinitely wrong."""
    info, two = np.finfo(got.dtype), exact.dtype.type(2)
    got, exact = (np.clip(values.astype(exact.dtype), -(two**info.maxexp), two**info.maxexp) for values in (got, exact))
    ulp = two ** (np.clip(np.floor(np.log2(np.abs(exact))), info.minexp, info.maxexp - 1) - info.nmant)
    errors = np.where(np.isnan(got) & np.isnan(exact), 0, np.abs(got - exact) / ulp)
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max()


def measure(row, accuracies, route, operands, dtype):
    """float64 is compared with long double, which must be wider; but its `erf` with the C library's."""

    def emit(builder, *values):
        return [compute(builder, row.name, values, accuracy, route != "cpu") for accuracy in accuracies]

    results = Map(emit, [dtype] * row.arity, len(operands[0]), WIDTH, route)(*operands[: row.arity])
    wide = np.float64 if dtype is float32 else np.longdouble
    with np.errstate(all="ignore"):
        exact = row.numpy(*(operand.astype(wide) for operand in operands[: row.arity]))
        return [largest_error(result, exact) for result in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("route", nargs="?", default="cpu", choices=["cpu", "cuda", "ptx"])
    parser.add_argument("--samples", type=int, default=2**20, help="for each function; rounded up to a multiple of 128")
    options = parser.parse_args()
    random = np.random.default_rng(0)
    tables = [(float32, FUNCTIONS, ["exact", "single", "narrow"])]
    tables += [(float64, [*cpu_float64.FORMULAS, "sigmoid"], ["exact"])] * (options.route == "cpu")
    for dtype, names, accuracies in tables:
        operands = [sample(random, -(-options.samples // 128) * 128, dtype) for _ in range(2)]
        print(f"\n| {dtype} | {' | '.join(accuracies)} |\n| --- |{' ---: |' * len(accuracies)}")
        for name in names:
            errors = measure(OPS[name], accuracies, options.route, operands, dtype)
            print(f"| `{name}` | {' | '.join(f'{error:.1f}' for error in errors)} |")


if __name__ == "__main__":
    main()
