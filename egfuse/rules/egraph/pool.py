"""Gives each thread an engine that it may use, in a forked process too."""

import os
import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from egfuse.rules.egraph.engine import Engine, Row, Step
from egfuse.rules.language.equation import Query
from egfuse.support.processes import Process


class RemoteEngine:
    """An `Engine` in a fresh process. egglog waits for ever in a forked one, for threads that the fork left behind."""

    def __init__(self) -> None:
        self._process = Process()

    def start(self, queries: Sequence[Query]) -> None:
        self._process.call(None, _in_child, "start", queries)

    def step(self, rows: Sequence[Row], search: bool) -> Step:
        return Step(*self._process.call(None, _in_child, "step", rows, search))

    def finish(self) -> None:
        self._process.call(None, _in_child, "finish")


_child_engine = cache(Engine)


def _in_child(method: str, *arguments: object) -> Any:
    return getattr(_child_engine(), method)(*arguments)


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
