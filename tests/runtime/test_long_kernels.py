"""Kernels with thousands of unrolled instructions do not keep LLVM or ptxas busy for minutes."""

import time

from egfuse.codegen import ir
from egfuse.codegen.lower import lower
from egfuse.runtime.compilers.llvm import compile_ptx
from tests.schedules import fusion_of
from tests.tiles import Fused, arrays


def test_llvm_takes_thousands_of_addresses_in_seconds():
    lines = ["define ptx_kernel void @long(i64 %start, i32 %row, i32 %stride) {"]
    for n in range(2000):
        lines += [
            f"%step{n} = mul i32 %stride, {n}",
            f"%index{n} = add i32 %row, %step{n}",
            f"%wide{n} = sext i32 %index{n} to i64",
            f"%bytes{n} = mul i64 %wide{n}, 2",
            f"%address{n} = add i64 %start, %bytes{n}",
            f'call void asm sideeffect "prefetch.global.L2 [$0];", "l"(i64 %address{n})',
        ]
    start = time.process_time()
    assert compile_ptx("\n".join([*lines, "ret void", "}"]), 90).count("prefetch") == 2000
    assert time.process_time() - start < 10


def test_no_warp_brings_a_large_unaligned_operand_alone():
    """One warp that held 128 x 256 of it whole would have 1,024 loads in each thread."""
    fusion = fusion_of(lambda a, b: (a @ b[:, 1:],), arrays([(2, 128), (128, 385)]))
    kernel = Fused(fusion, target="sm_90", instruction="mma.sync")
    whole = [c for c in kernel.candidates if not c.schedule.streamed]
    largest = max(whole, key=lambda c: c.schedule.feed_accesses(c.schedule.program(kernel.group.body)))
    statements = ir.walk(lower(kernel.plan(largest))[0].kernel.body)
    assert sum(isinstance(statement, ir.Load) for statement in statements) < 768
