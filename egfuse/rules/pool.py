"""Gives each thread an engine that it may use, in a forked process too."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from egfuse.rules.engine import Engine, Query, Row, Step


class RemoteEngine:
    """An `Engine` in a fresh process. egglog waits for ever in a forked one, for threads that the fork left behind."""

    def __init__(self) -> None:
        program = "import sys; sys.path[:] = sys.argv[1:]; from egfuse.rules.pool import serve; serve()"
        command = [sys.executable, "-c", program, *sys.path]
        # A session of its own keeps Ctrl-C from it.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)

    def _call(self, *request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def start(self, queries: Sequence[Query]) -> None:
        self._call("start", queries)

    def step(self, rows: Sequence[Row], search: bool) -> Step:
        return Step(*self._call("step", rows, search))

    def finish(self) -> None:
        self._call("finish")


def serve() -> None:
    """Answers a `RemoteEngine` until its process ends."""
    engine, requests, replies = Engine(), sys.stdin.buffer, sys.stdout.buffer
    while True:
        try:
            method, *arguments = pickle.load(requests)
        except EOFError:
            return
        pickle.dump(getattr(engine, method)(*arguments), replies)
        replies.flush()


class _Idle(threading.local):
    """An egglog e-graph may be used only by the thread that made it."""

    engine: Engine | RemoteEngine | None = None


_idle = _Idle()
_forked_after_egglog = False


def acquire() -> Engine | RemoteEngine:
    """This thread's engine. One that is not released, after an error or an interrupt, is never used again."""
    engine, _idle.engine = _idle.engine, None
    if engine is None:
        return RemoteEngine() if _forked_after_egglog else Engine()
    return engine


def release(engine: Engine | RemoteEngine) -> None:
    engine.finish()
    _idle.engine = engine


def _after_fork() -> None:
    global _forked_after_egglog
    _forked_after_egglog = "egglog" in sys.modules
    _idle.engine = None


os.register_at_fork(after_in_child=_after_fork)
