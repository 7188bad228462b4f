"""Lets benchmarks run side by side: each compiles while another has the GPU, and no two use the GPU at once."""

import fcntl
import time
from collections.abc import Callable

import torch
from torch._dynamo.callback import callback_handler

LOCK = "/tmp/egfuse-benchmarks.lock"  # not in TMPDIR, of which each process has its own


class Turn:
    """A lock between processes that its holder may take again."""

    def __init__(self) -> None:
        self._depth, self.waited_s = 0, 0.0

    def __enter__(self) -> None:
        if not self._depth:
            self._take()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._leave()

    def _take(self, *_: object) -> None:
        start, self._file = time.perf_counter(), open(LOCK, "w")  # noqa: SIM115 - `_leave` closes it
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.waited_s += time.perf_counter() - start

    def _leave(self, *_: object) -> None:
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # closing is not enough if a fork shares the file
            self._file.close()

    def first_call_s(self, call: Callable[[], object], share: bool = True) -> float:
        """The time of a call, less the waits for the GPU. With `share`, others have the GPU while Dynamo compiles.

        Inductor times kernels as it compiles, and so must not share.
        """
        with self:
            start, waited_s = time.perf_counter(), self.waited_s
            if share:
                callback_handler.register_start_callback(self._leave)
                callback_handler.register_end_callback(self._take)
            try:
                call()
            finally:
                if share:
                    callback_handler.remove_start_callback(self._leave)
                    callback_handler.remove_end_callback(self._take)
            return time.perf_counter() - start - (self.waited_s - waited_s)


turn = Turn()
