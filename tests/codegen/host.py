"""Runs printed CUDA C++ on the CPU, one thread after another, with each piece of inline PTX replaced by C++.

That checks the printer's C++, and the packing of narrow elements that both GPU routes share, without a GPU.
"""

import ctypes
import re
import subprocess

import numpy as np

from egfuse.codegen import ir
from egfuse.codegen.cuda import print_cuda
from egfuse.ir.dtypes import bfloat16, convert, float8_e4m3fn, float8_e5m2, float16, float32

_NARROW = {"bf16": bfloat16, "f16": float16, "e4m3": float8_e4m3fn, "e5m2": float8_e5m2}
_PRELUDE = """
#include <math.h>
#include <string.h>
#include <algorithm>
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __align__(n)
#define __launch_bounds__(...)
#define __cvta_generic_to_shared(p) 0
template <class To, class From> To as(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
#define __int_as_float as<float, int>
#define __float_as_int as<int, float>
#define __longlong_as_double as<double, long long>
#define __double_as_longlong as<long long, double>
// PTX's max and min put -0.0 below 0.0, which libm's need not.
#define fmax(a, b) (a > b || (a == b && signbit(b)) ? a : b)
#define fmin(a, b) (a < b || (a == b && signbit(a)) ? a : b)
struct { int x; } threadIdx, blockIdx;
char arena[4096];
char* at(const void* address) { return (char*)address; }
char* at(unsigned address) { return arena + address; }
float *bf16, *f16, *e4m3, *e5m2;  // the value of each code
unsigned encode(float x, float* values, unsigned sign, unsigned largest, bool saturate) {
  if (x != x) return sign - 1;
  unsigned code = std::upper_bound(values, values + largest + 1, fabsf(x)) - values - 1;
  double low = values[code], high = code < largest ? values[code + 1] : 2 * low - values[code - 1];
  if (code < largest || !saturate) code += fabsf(x) > (low + high) / 2 || (fabsf(x) == (low + high) / 2 && code & 1);
  return code | (signbit(x) ? sign : 0);
}
#define to_bf16(x) encode(x, bf16, 0x8000, 0x7f7f, false)
#define to_f16(x) encode(x, f16, 0x8000, 0x7bff, false)
#define to_e4m3(x) encode(x, e4m3, 0x80, 0x7e, true)
#define to_e5m2(x) encode(x, e5m2, 0x80, 0x7b, true)
int permute(unsigned a, unsigned b, int selector) {
  unsigned result = 0;
  unsigned long long bytes = (unsigned long long)b << 32 | a;
  for (int n = 0; n < 4; ++n) result |= (bytes >> 8 * (selector >> 4 * n & 7) & 255) << 8 * n;
  return result;
}
"""
_HALF = {"low": "(a & 0xffff)", "high": "((unsigned)a >> 16)"}


def _emulate(helper):
    """The helper, with the body that the PTX manual gives its instruction."""
    signature, body = helper[1], helper[2]
    returns, parameters = signature.split("__forceinline__ ")[1], re.findall(r"(\w)[,)]", signature.split("(", 1)[1])
    if access := re.search(r"(ld|st)\.\w+(?:\.nc)?(?:\.L1::\w+)?(?:\.v(\d))?\.[bu](\d+)", body):
        width, size = int(access[2] or 1), int(access[3]) // 8
        guard = f"if ({parameters[-1]}) " if "@p" in body else ""
        if access[1] == "st":
            copies = "".join(f"memcpy(at(a) + {n * size}, &{parameters[n + 1]}, {size});" for n in range(width))
            return f"{signature} {{ {guard}{{ {copies} }} }}"
        before, after = ("", "") if width > 1 else (f"{returns.split(' load')[0]} r;", "return r;")
        return f"{signature} {{ {before} memset(&r, 0, sizeof r); {guard}memcpy(&r, at(a), {width * size}); {after} }}"
    if found := re.search(r"prmt\.b32 %0, %1, %2, (\w+)", body):
        value = f"permute(a, b, {found[1]})"
    elif found := re.search(r'(min|max)\.[su]\d+ %0, %1, %2;(?: prmt\.b32 %0, %0, %0, (\w+);)?"', body):
        value = f"std::{found[1]}(a, b)"
        value = f"permute({value}, {value}, {found[2]})" if found[2] else value
    elif found := re.search(r"(\w+)x2\.f32 \S+ %(\d), %(\d)", body):
        upper, lower = (f"to_{found[1]}({'ab'[int(found[n]) - 1]})" for n in (2, 3))
        value = f"{upper} << {8 * _NARROW[found[1]].itemsize} | {lower}"
    elif re.search(r"add\.rn\.f\d+ %0, %1, 0\.0;", body):
        value = "a + 0"
    elif re.search(r'"mov\.b\d+ %0, %1;"', body):
        value = f"as<{returns.split(' opaque')[0]}>(a)"
    elif found := re.search(r"cvt\.f32\.f16 %0, (\w+)", body):
        value = f"f16[{_HALF[found[1]]}]"
    elif found := re.search(r"cvt\.rn\.f16x2\.e4m3x2 %0, (\w+)", body):
        value = f"to_f16(e4m3[{_HALF[found[1]]} >> 8]) << 16 | to_f16(e4m3[{_HALF[found[1]]} & 255])"
    else:
        raise NotImplementedError(body)
    return f"{signature} {{ return {value}; }}"


def host_launcher(kernel, capability, folder):
    source = re.sub(r"(static __device__ .*) \{\n((?:  .*\n)+)\}", _emulate, print_cuda(kernel, capability))
    types = re.findall(r"^    (.*) \w+[,)]", source[source.index('extern "C"') :].split("{")[0], re.MULTILINE)
    arguments = ", ".join(f"*({type_}*)(slots + {n})" for n, type_ in enumerate(types))
    (folder / "kernel.cpp").write_text(f"""{_PRELUDE}{source}
extern "C" void launch(long long* slots, int blocks) {{
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < {kernel.threads}; ++threadIdx.x) {kernel.name}({arguments});
}}""")
    undefined = "signed-integer-overflow,shift-exponent,integer-divide-by-zero,float-cast-overflow"
    options = [
        "-shared",
        "-fPIC",
        "-w",
        "-ffp-contract=off",
        f"-fsanitize={undefined}",
        "-fsanitize-undefined-trap-on-error",
    ]
    subprocess.run(["g++", *options, "kernel.cpp", "-o", "kernel.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "kernel.so"))

    def launch(blocks, arguments):
        tables = {}
        for name, dtype in _NARROW.items():
            tables[name] = convert(
                np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype.numpy), float32
            )
            ctypes.c_void_p.in_dll(library, name).value = tables[name].ctypes.data
        pairs = zip(kernel.parameters, arguments, strict=True)
        slots = [np.uint64(a.ctypes.data) if isinstance(p, ir.Global) else a for p, a in pairs]
        library.launch(b"".join(slot.tobytes().ljust(8, b"\0") for slot in slots), blocks)

    return launch
