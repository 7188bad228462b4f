"""The threads that share the blocks of a CPU kernel. What they run is in `threads.ll`."""

import os
from ctypes import CFUNCTYPE, c_char_p, c_int32, c_int64, c_void_p
from functools import cache
from pathlib import Path
from threading import Lock
from time import perf_counter
from typing import Any

from egfuse.runtime.arrays.library import OpenMp

_PIECE_US = 10.0  # the least work that is worth taking at once
_MOST_PIECES = 64  # for each thread
_STALL_US = 2000.0  # less than a time slice
_POOL_CALLS = 64  # calls that use the pool in place of OpenMP, once that has stalled twice in a row

_LOADED: list[object] = []  # never unloaded, since helper threads may still be running it at exit


@cache
def _native() -> dict[str, Any]:
    """A call of one of these functions releases the GIL."""
    from egfuse.runtime.compilers.llvm import compile_cpu, load_cpu

    types = {
        "share": CFUNCTYPE(c_int64, c_void_p, c_char_p, c_int64, c_int64, c_int64, c_void_p, c_void_p, c_int32),
        "new_pool": CFUNCTYPE(c_void_p),
        "add_helper": CFUNCTYPE(None, c_void_p),
    }
    code = load_cpu(compile_cpu(Path(__file__).with_suffix(".ll").read_text(), effort=0), *types)
    _LOADED.append(code)
    return {name: type_(code.tracker[name]) for name, type_ in types.items()}


class _Pool:
    def __init__(self) -> None:
        self.is_forked = False
        self._address, self._size, self._lock = 0, 0, Lock()

    def after_fork(self) -> None:
        """The child has none of its parent's threads, and GNU OpenMP would wait for them."""
        self.is_forked = True
        self._address, self._size, self._lock = 0, 0, Lock()

    def with_helpers(self, count: int) -> int:
        """The address of the pool, after starting helper threads until it has `count`."""
        if self._size < count:
            with self._lock:
                self._address = self._address or _native()["new_pool"]()
                if not self._address:
                    raise MemoryError
                while self._size < count:
                    _native()["add_helper"](self._address)
                    self._size += 1
        return self._address


_POOL = _Pool()
os.register_at_fork(after_in_child=_POOL.after_fork)


class ParallelRun:
    """Runs the code at `kernel`, which is `work_us` of work for one core, on up to `threads` threads."""

    def __init__(self, kernel: int, blocks: int, work_us: float, threads: int, openmp: OpenMp | None) -> None:
        self._share, self._kernel, self._blocks, self._threads = _native()["share"], kernel, blocks, threads
        self._pieces = max(1, min(_MOST_PIECES, -(-blocks // threads), int(work_us / threads / _PIECE_US)))
        self._openmp, self._stall_s = openmp, (_STALL_US + 2 * work_us) / 1e6
        self._has_stalled, self._pool_calls_left = False, 0

    def __call__(self, slots: bytes) -> None:
        if self._openmp is None or _POOL.is_forked or self._pool_calls_left > 0:
            self._pool_calls_left -= 1
            pool = _POOL.with_helpers(self._threads - 1)
            self._share(self._kernel, slots, self._blocks, self._threads, self._pieces, pool, None, 0)
            return
        team, start = self._openmp.size(), perf_counter()  # OpenMP would end the threads that a smaller team leaves out
        threads = min(team, self._threads)
        late = self._share(self._kernel, slots, self._blocks, threads, self._pieces, None, self._openmp.fork, team)
        # OpenMP waits even for a thread that has no core, which takes whole time slices. The pool does not.
        stalled = late > 0 and perf_counter() - start > self._stall_s
        self._pool_calls_left = _POOL_CALLS if stalled and self._has_stalled else 0
        self._has_stalled = stalled
