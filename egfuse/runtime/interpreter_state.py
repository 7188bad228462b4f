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
    """Forks wait, Ctrl-C is not lost, and the garbage collector is off."""
    with holding_off_forks(), keeping_interrupts(), _collector_paused():
        yield


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Raises a Ctrl-C again if it landed in a finalizer, where Python drops it. Each freed term runs a finalizer."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, _thread.interrupt_main).start()  # delayed, or this hook would drop it too
        else:
            usual(dropped)

    try:
        sys.unraisablehook = hook
        yield
    finally:
        sys.unraisablehook = usual


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A compilation's many small objects trigger full collections, which are very slow once PyTorch is imported.

    Only the thread that turned the collector off turns it on again, so that overlapping threads cannot leave it off.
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
