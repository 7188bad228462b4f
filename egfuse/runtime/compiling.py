"""The state of the interpreter while a compilation runs."""

import _thread
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from egfuse.runtime.forks import holding_off_forks

_pausing: set[int] = set()  # the threads that have turned the collector off


@contextmanager
def compiling() -> Iterator[None]:
    with holding_off_forks(), keeping_interrupts(), _collector_paused():
        yield


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Python drops an exception that is raised in a finalizer, and one runs for each term that dies."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, _thread.interrupt_main).start()  # at once, it would be dropped here
        else:
            usual(dropped)

    try:
        sys.unraisablehook = hook
        yield
    finally:
        sys.unraisablehook = usual


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A compilation's many small objects set off full collections, each of which, beside PyTorch, outlasts it.

    Only a thread that finds the collector on touches it: another might turn it off just after it was turned on again.
    """
    if not gc.isenabled():
        yield
        return
    try:
        _pausing.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.discard(threading.get_ident())


def _in_child() -> None:
    if _pausing:
        _pausing.clear()
        gc.enable()


os.register_at_fork(after_in_child=_in_child)
