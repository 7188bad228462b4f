"""Runs a CPU kernel that has much scratch on a stack that is large enough, whatever thread calls it.

A kernel keeps its scratch on the stack, and a thread's may be as small as its owner chose. So such a kernel is entered
through a function with its own signature, which moves the stack pointer into a block of the heap for the call. Each
thread allocates its block at its first such call, and frees it when it ends.
"""

import ctypes
from functools import cache

from egfuse.runtime.compilers.llvm import Loaded, compile_cpu, load_cpu
from egfuse.support.errors import Error

_STACK_BYTES = 4 << 20  # the most scratch that a schedule may have, and as much again for spilled registers

# Without memory for a block, it stays on the thread's stack. An `alloca` outside the entry block makes LLVM find this
# function's own values by the frame pointer, which the move leaves alone.
_ENTRY = """
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, ptr)
declare ptr @malloc(i64)

define void @enter(ptr %slots, i32 %first, i32 %end) nounwind {{
entry:
  %known = call ptr @pthread_getspecific(i64 {key})
  %is.first = icmp eq ptr %known, null
  br i1 %is.first, label %allocate, label %run
allocate:
  %new = call ptr @malloc(i64 {size})
  call i32 @pthread_setspecific(i64 {key}, ptr %new)
  br label %run
run:
  %block = phi ptr [%known, %entry], [%new, %allocate]
  %dynamic = alloca i8
  store volatile i8 0, ptr %dynamic
  %own = call ptr @llvm.stacksave.p0()
  %top = getelementptr i8, ptr %block, i64 {size}
  %is.refused = icmp eq ptr %block, null
  %chosen = select i1 %is.refused, ptr %own, ptr %top
  call void @llvm.stackrestore.p0(ptr %chosen)
  call void inttoptr (i64 {kernel} to ptr)(ptr %slots, i32 %first, i32 %end)
  call void @llvm.stackrestore.p0(ptr %own)
  ret void
}}
"""


def on_large_stack(kernel: Loaded) -> Loaded:
    """Code that calls `kernel`, which the caller must keep loaded."""
    text = _ENTRY.format(key=_thread_key(), size=_STACK_BYTES, kernel=kernel.address)
    return load_cpu(compile_cpu(text, effort=0), "enter")


@cache
def _thread_key() -> int:
    libc, key = ctypes.CDLL(None), ctypes.c_ulong()
    if libc.pthread_key_create(ctypes.byref(key), libc.free):
        raise Error("the process has used up its thread-local keys, and a kernel's stack needs one")
    return key.value
