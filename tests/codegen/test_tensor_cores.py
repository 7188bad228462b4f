"""The statements for tensor cores, by both routes: what the assembler makes of them, and their bit fields."""

import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from egfuse.codegen import ir
from egfuse.codegen.cuda import print_cuda
from egfuse.codegen.llvm import print_llvm
from egfuse.codegen.lower import lower
from egfuse.codegen.registers import starting_registers
from egfuse.codegen.shared_memory import offsets, shared_bytes
from egfuse.codegen.verify import verify
from egfuse.ir.dtypes import bfloat16, float16, float32
from egfuse.ir.rounding import finfo
from egfuse.runtime.compilers import architecture
from egfuse.runtime.compilers.llvm import compile_ptx
from egfuse.runtime.compilers.nvrtc import compile_with_log
from egfuse.runtime.targets import target_named
from tests.codegen.products import by_warpgroups, by_warps, is_right, with_roundings
from tests.tiles import fused


def assembler_log(kernel, route, capability, folder):
    verify(kernel)
    if route == "cuda":
        return compile_with_log(print_cuda(kernel, capability), capability, "--ptxas-options=--verbose")[1]
    if shutil.which("ptxas") is None:
        pytest.skip("needs ptxas")
    text = compile_ptx(print_llvm(kernel, "ptx", capability), capability)
    (folder / "kernel.ptx").write_text(text)
    command = ["ptxas", "--verbose", f"-arch={architecture(text, capability)}", "kernel.ptx"]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr


def is_clean(log):
    """The assembler's notes C75xx say that it has serialized the products, or ignored a role's registers."""
    return "C75" not in log and " 0 bytes stack frame, 0 bytes spill stores" in log


@pytest.mark.parametrize("route", ["cuda", "ptx"])
@pytest.mark.parametrize(
    ("dtype", "width", "a", "b"), [(bfloat16, 256, "k", "k"), (float16, 256, "t", "t"), (bfloat16, 192, "r", "t")]
)
def test_products_of_warpgroups_stay_asynchronous_and_in_registers(route, dtype, width, a, b, tmp_path):
    kernel = by_warpgroups(dtype, 200, 520, 392, width, a, b).kernel
    log = assembler_log(kernel, route, 90, tmp_path)
    assert is_clean(log) and f"Used {starting_registers(kernel)} registers" in log and "sm_90a" in log


@pytest.mark.parametrize("route", ["cuda", "ptx"])
def test_pipelined_attention_stays_asynchronous_and_starts_with_the_registers_that_its_roles_trade(route, tmp_path):
    """With fewer, `setmaxnreg` would wait for ever."""
    attention, _ = fused("online", target="sm_90")
    chosen = next(c for c in attention.candidates if c.schedule.pipelined and c.schedule.groups == 2)
    kernel = lower(attention.plan(chosen))[0].kernel
    log = assembler_log(replace(kernel, hides_indices=True), route, 90, tmp_path)
    assert is_clean(log) and f"Used {starting_registers(kernel)} registers" in log


@pytest.mark.parametrize("route", ["cuda", "ptx"])
@pytest.mark.parametrize(("dtype", "capability"), [(bfloat16, 80), (float16, 80), (bfloat16, 90)])
def test_products_of_warps_need_no_special_target(route, dtype, capability, tmp_path):
    log = assembler_log(by_warps(dtype, 100, 136, with_roundings).kernel, route, capability, tmp_path)
    assert is_clean(log) and f"for 'sm_{capability}'" in log


def test_descriptors_have_the_fields_of_the_ptx_manual():
    """From bit 0 the address, from bit 16 the distance between panels, and from bit 32 that between groups of 8 rows,
    all in units of 16 bytes. From bit 62, a 1 for the 128-byte swizzle."""
    source = print_cuda(by_warpgroups(float16, 200, 520, 392, 256, "k", "t").kernel, 90)
    added = [int(n) for n in re.findall(r"= .*descriptor_\w+ \+ \D*(\d+)", source)]
    along_rows, down_panels = [32 * j // 16 for j in (1, 2, 3)], [8192 // 16 << 16 | 2048 * j // 16 for j in range(4)]
    assert sorted(added) == along_rows + down_panels and source.count("= descriptor_of(") == 2
    assert set(re.findall(r"mov\.b64 [ab], \{%\d+, (\w+)\}", source)) == {hex((1 << 62 | 1024 // 16 << 32) >> 32)}
    assert "a, b, 1, 1, 1, 0, 1;" in re.sub(r'"\s+"', "", source)  # it adds, negates neither, and transposes only b


def test_only_the_role_that_loads_has_a_watchdog():
    body = print_cuda(by_warpgroups(bfloat16, 200, 520, 392).kernel, 90).partition('extern "C"')[2]
    consumers, producer = body.split("} else {")
    assert set(re.findall(r"wait_phase\w*", consumers)) == {"wait_phase"} and "take_232_registers()" in consumers
    assert set(re.findall(r"wait_phase\w*", producer)) == {"wait_phase_or_trap"} and "keep_40_registers()" in producer


def test_a_tensor_map_is_used_where_it_lies_among_the_parameters():
    text = compile_ptx(print_llvm(by_warpgroups(bfloat16, 200, 520, 392).kernel, "ptx", 90), 90)
    assert len(re.findall(r"\.param \.align 64 \.b8 \w+\[128\]", text)) == text.count("cvta.param") == 3
    assert ".local" not in text and ".shared .align 1024" in text and ".minnctapersm 1" in text


def test_arrays_are_aligned_with_few_gaps():
    small, first, second = ir.Shared("small", float32, 3), *(ir.Shared(n, float16, 520, 1024) for n in "ab")
    assert offsets([small, first, second]) == {first: 0, second: 2048, small: 3088}
    kernel = ir.Kernel("k", (), (small, first, second), (), 32)
    assert (
        shared_bytes(replace(kernel, barriers=(ir.PhaseBarriers("full", 3, 1),))) == shared_bytes(kernel) + 32 == 3136
    )


def test_the_kernels_are_right_in_the_simulator():
    assert is_right(by_warpgroups(bfloat16, 72, 136, 392, 128, "r", "t"), target_named("sim"))
    assert is_right(by_warpgroups(bfloat16, 72, 72, 136, 128), target_named("sim"))
    assert is_right(by_warps(float16, 100, 136, with_roundings), target_named("sim"), epilogue=with_roundings)


@pytest.mark.parametrize(
    ("dtype", "capability", "is_paired"), [(bfloat16, 90, True), (bfloat16, 80, False), (float16, 80, True)]
)
def test_an_epilogue_of_rounded_ops_works_on_pairs(dtype, capability, is_paired):
    body = print_cuda(by_warps(dtype, 100, 136, with_roundings).kernel, capability).partition('extern "C"')[2]
    ops = re.findall(rf"(\w+)_{dtype}_pairs\(", body)
    assert ops == (["add", "multiply", "subtract"] * 8 if is_paired else [])
    assert ("as_float32" not in body) == is_paired


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
@pytest.mark.parametrize("op", [np.add, np.multiply])
def test_rounding_to_float32_first_changes_no_sum_or_product(dtype, op):
    """Of every value with 100 others, subnormals and overflows among them."""
    a = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    b, format_ = np.random.default_rng(0).choice(a, (100, 1)), finfo(dtype)
    with np.errstate(all="ignore"):
        ideal = op(a.astype(np.float64), b.astype(np.float64))
        step = np.ldexp(1.0, np.maximum(np.frexp(ideal)[1] - 1, format_.minexp) - format_.nmant)
        once = (np.rint(ideal / step) * step).astype(dtype.numpy).astype(np.float32)
        twice = op(a.astype(np.float32), b.astype(np.float32)).astype(dtype.numpy).astype(np.float32)
    np.testing.assert_array_equal(once, twice)
