"""Keeps a fork apart from the work that a child could not take up where another thread left it.

Such a thread may hold a lock of the importer, of LLVM or of NVRTC, and the child has no thread to release it. So a fork
waits for that work. Nothing waits for ever: if the work outlasts its patience, the child is refused more of it.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from threading import get_ident

from egfuse.graph.errors import Error

PATIENCE_S = 10.0
_POLL_S = 0.002

_busy: set[int] = set()  # threads
_forking: dict[int, float] = {}  # for each thread that is about to fork, when it will wait no longer
_is_torn = False


@contextmanager
def holding_off_forks(*, is_helper: bool = False) -> Iterator[None]:
    """New work lets a waiting fork go first. A helper's does not, since the fork may be waiting for whom it helps."""
    if _is_torn:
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
    global _is_torn
    _is_torn = _is_torn or bool(_busy - {get_ident()})
    _busy.intersection_update({get_ident()})
    _forking.clear()


# Hooks run before a fork from the last registered to the first. These modules' hooks take locks that the work needs.
import_module("logging")
import_module("egfuse.graph.terms")
os.register_at_fork(
    before=_wait_for_other_threads, after_in_parent=lambda: _forking.pop(get_ident(), None), after_in_child=_in_child
)
