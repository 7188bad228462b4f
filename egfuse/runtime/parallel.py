"""Runs work on helper threads: to compile kernels in parallel, and to let Ctrl-C interrupt a native call.

Python sees a signal only when its main thread runs Python code, and a compiler's call may take seconds. After an
interrupt that call finishes on its helper thread, which then starts no other.
"""

import atexit
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

from egfuse.runtime.forks import holding_off_forks
from egfuse.support.errors import Error

Item = TypeVar("Item", bound=Hashable)
Made = TypeVar("Made")
Parameters = ParamSpec("Parameters")

_HELPER = "egfuse-compile"
_POLL_S = 0.1  # a signal that another thread has received does not end a wait
_abandoned: ContextVar[tuple[threading.Event, ...]] = ContextVar("abandoned", default=())  # set when a caller leaves


class _Abandoned(BaseException):
    """Ends a helper thread whose caller has stopped waiting."""


def thread_count() -> int:
    """How many threads egfuse may use: `EGFUSE_THREADS`, or else one for each core that the process may run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("EGFUSE_THREADS") or str(allowed)
    if not wanted.isdecimal() or int(wanted) < 1:
        raise Error(f"EGFUSE_THREADS must be a positive integer, and is {wanted!r}")
    return int(wanted)


def stop_if_abandoned() -> None:
    if any(event.is_set() for event in _abandoned.get()):
        raise _Abandoned


def map_distinct(function: Callable[[Item], Made], items: Sequence[Item]) -> list[Made]:
    """`function` of each item. It runs once for equal items, and on threads for different ones."""
    distinct = list(dict.fromkeys(items))
    tasks = [functools.partial(function, item) for item in distinct]
    threads = min(len(tasks), thread_count())
    made = dict(zip(distinct, _on_helpers(tasks, threads) if threads > 1 else [task() for task in tasks], strict=True))
    return [made[item] for item in items]


def interruptible(function: Callable[Parameters, Made]) -> Callable[Parameters, Made]:
    """For a function that spends long in native code, or that an interrupt could leave half done."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Made:
        stop_if_abandoned()
        with holding_off_forks():
            if threading.current_thread() is not threading.main_thread():
                return function(*args, **kwargs)
            return _on_helpers([functools.partial(function, *args, **kwargs)], 1)[0]

    return call


def _on_helpers(tasks: Sequence[Callable[[], Made]], threads: int) -> list[Made]:
    """Of several errors it raises the first task's, so that which one does not depend on timing."""
    waiting, outcomes = deque(enumerate(tasks)), SimpleQueue[tuple[int, Any, BaseException | None]]()
    abandoned = (*_abandoned.get(), threading.Event())

    def work() -> None:
        with suppress(IndexError):
            while True:
                position, task = waiting.popleft()
                try:
                    with holding_off_forks(is_helper=True):
                        outcomes.put((position, task(), None))
                except BaseException as error:
                    outcomes.put((position, None, error))

    def help_() -> None:
        _abandoned.set(abandoned)
        work()

    helpers = [threading.Thread(target=help_, name=_HELPER, daemon=True) for _ in range(threads)]
    made: dict[int, tuple[Made, BaseException | None]] = {}
    try:
        try:
            for helper in helpers:
                helper.start()
        except RuntimeError:  # the system has no thread to give, or the interpreter is ending
            work()
        for position in range(len(tasks)):
            while position not in made:
                with suppress(Empty):
                    finished, value, error = outcomes.get(timeout=_POLL_S)
                    made[finished] = value, error
            if (error := made[position][1]) is not None:
                raise error
    finally:
        waiting.clear()
        abandoned[-1].set()
    for helper in filter(threading.Thread.is_alive, helpers):
        helper.join()
    return [made[position][0] for position in range(len(tasks))]


@atexit.register
def _wait_for_helpers() -> None:
    """C's `exit` would destroy a compiler that a helper is using. After an uncaught Ctrl-C, Python skips `exit`."""
    if getattr(sys, "last_type", None) is not KeyboardInterrupt or hasattr(sys, "ps1"):
        for thread in threading.enumerate():
            if thread.name == _HELPER and thread.is_alive():
                thread.join()
