"""Makes a fork wait while other threads compile.

A compiling thread may hold a lock of the importer, of LLVM or of NVRTC, which nothing would release in the child. The
fork waits for at most `PATIENCE_S` seconds. If that is not enough, compiling in the child raises an error.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from threading import get_ident

from egfuse.support.errors import Error

PATIENCE_S = 10.0
_POLL_S = 0.002

_busy: set[int] = set()  # threads
_forking: dict[int, float] = {}  # for each thread that is about to fork, when it will wait no longer
_was_forked_mid_compilation = False


@contextmanager
def holding_off_forks(*, is_helper: bool = False) -> Iterator[None]:
    """Forks wait until this ends. It first lets a waiting fork happen, except on a helper thread.

    That fork may be waiting for the thread that started the helper, so the helper must go on.
    """
    if _was_forked_mid_compilation:
        raise Error(
            "this process was forked while another thread was compiling, so it can only repeat calls made before "
            "the fork: fork earlier, or start processes with 'spawn'"
        )
    if (thread := get_ident()) in _busy:
        yield
        return
    while not is_helper and time.monotonic() < max(_forking.copy().values(), default=0):
        time.sleep(_POLL_S)
    try:
        _busy.add(thread)
        yield
    finally:
        _busy.discard(thread)


def _wait_for_other_threads() -> None:
    deadline = _forking[get_ident()] = time.monotonic() + PATIENCE_S
    while _busy - {get_ident()} and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _in_child() -> None:
    global _was_forked_mid_compilation
    _was_forked_mid_compilation = _was_forked_mid_compilation or bool(_busy - {get_ident()})
    _busy.intersection_update({get_ident()})
    _forking.clear()


# Hooks run before a fork from the last registered to the first. These modules' hooks take locks that the work needs.
import_module("logging")
import_module("egfuse.ir.terms")
os.register_at_fork(
    before=_wait_for_other_threads, after_in_parent=lambda: _forking.pop(get_ident(), None), after_in_child=_in_child
)
