"""PTX that NVIDIA's assembler gets wrong never reaches it."""

from dataclasses import replace

import pytest

import egfuse as eg
from egfuse.codegen.cuda import print_cuda
from egfuse.codegen.llvm import print_llvm
from egfuse.codegen.lower import lower
from egfuse.runtime.compilers.llvm import compile_ptx
from egfuse.runtime.compilers.nvrtc import compile_cuda
from egfuse.runtime.compilers.stale_addresses import StaleAddress, checked
from tests.operands import by_warps
from tests.tiles import Fused, fused

START = "mov.u64 %rd1, shared_memory; cvt.u32.u64 %r1, %rd1;"
READ, USE, ADVANCE = "add.s32 %r2, %r1, 8192;", "ld.shared.u32 %r4, [%r2];", "add.s32 %r1, %r1, 32768;"


def loop(body):
    return f"$L__BB0_1: {body} @%p1 bra $L__BB0_1;"


def ptx(text):
    return ".extern .shared .b8 shared_memory[];\n" + text.replace("; ", ";\n").replace(": ", ":\n")


STALE_LOOP = f"{READ} {loop(f'{USE} {ADVANCE}')}"
STALE = {
    "loop": f"{START} {STALE_LOOP}",
    "aligned array": f"{START.replace('memory', 'memory_in_128s')} {STALE_LOOP}",
    "shifted": f"{START.replace('%r1', '%r9')} shr.u32 %r1, %r9, 4; {STALE_LOOP}",
    "masked": f"{START.replace('%r1', '%r9')} and.b32 %r1, %r9, 262143; {STALE_LOOP}",
    "64 bits": f"{START} add.s64 %rd2, %rd1, 8192; {loop('ld.shared.u32 %r4, [%rd2]; add.s64 %rd1, %rd1, 64;')}",
    "toggled": f"{START} {READ} {loop(f'{USE} xor.b32 %r1, %r1, 32768;')}",
    "inner loop": f"$outer: {START} {STALE_LOOP} @%p2 bra $outer;",
    "loop printed first": f"bra.uni $start; {loop(f'{USE} {ADVANCE}')} ret; $start: {START} {READ} bra.uni $L__BB0_1;",
    "branch": f"{START} {READ} @!%p1 bra $join; {ADVANCE} $join: {USE}",
    "after a function": f".func f() \nret; .visible .entry k() \n{START} {STALE_LOOP}",
    "jump table": f"{START} {READ} $table: .branchtargets\n$a,\n$b; brx.idx %r7, $table; $a: ret; $b: {ADVANCE} {USE}",
}
SOUND = {
    "a copy counts": f"{START} {READ} mov.u32 %r3, %r1; {loop(f'{USE} add.s32 %r3, %r3, 32768;')}",
    "no address": f"{START.replace('shared_memory', '%rd0')} {STALE_LOOP}",
    "read in the loop": f"{START} {loop(f'{READ} {ADVANCE} {USE}')}",
    "read after the loop": f"{START} {loop(ADVANCE)} {READ} {USE}",
    "another function's register": f".visible .entry k() \n{START} {READ} ret; \n.func f() \n{STALE_LOOP}",
    "read on another path": f"{START} @%p1 bra $other; {READ} {USE} ret; $other: {loop(ADVANCE)}",
}


@pytest.mark.parametrize("name", STALE)
def test_a_shared_address_that_is_read_and_then_changed_is_refused(name):
    with pytest.raises(StaleAddress):
        checked(ptx(STALE[name]))


@pytest.mark.parametrize("name", SOUND)
def test_other_registers_may_change(name):
    assert checked(text := ptx(SOUND[name])) == text


def test_such_a_kernel_is_compiled_again_with_its_indices_hidden():
    kernel, _ = by_warps("sum of products", target="sm_90")
    wanted = "140 rows in tiles of 64; 200 held whole; 136 in steps of 64; 136 columns in tiles of 144; 4 x 1 warps"
    wanted += "; a ring of 3 stages"
    candidate = next(c for c in kernel.candidates if wanted in c.schedule.describe(kernel.group.body))
    assert "hidden_int32" in kernel.program(candidate).kernels[0].source


def test_indices_can_be_hidden_inside_roles_by_both_routes():
    kernel, _ = fused("sum of products", target="sm_90")
    candidate = next(c for c in kernel.candidates if c.schedule.streamed)
    lowered = lower(kernel.plan(candidate))[0].kernel
    with pytest.raises(StaleAddress):
        compile_ptx(print_llvm(lowered, "ptx", 90), 90)
    hiding = replace(lowered, hides_indices=True)
    assert "hidden_int32" in (source := print_cuda(hiding, 90))
    assert compile_cuda(source, 90) and "wgmma" in compile_ptx(print_llvm(hiding, "ptx", 90), 90)


def test_a_place_in_a_ring_that_grows_by_a_constant_makes_no_pointer():
    """With one step in a tile, the count of a ring's uses is an induction variable, though it is no loop's counter."""
    fusion = eg.Fusion()
    fusion.output(fusion.input((128, 384), "bfloat16") @ fusion.input(("m", 384), "bfloat16").T)
    kernel = Fused(fusion, ("reduce_in_parts",), target="sm_90", sizes={"m": 64}, emit="ptx")
    candidate = next(c for c in kernel.candidates if c.schedule.parts == 6)
    with pytest.raises(StaleAddress):
        compile_ptx(print_llvm(lower(kernel.plan(candidate))[0].kernel, "ptx", 90), 90)
    assert "wgmma" in kernel.program(candidate).kernels[0].source
