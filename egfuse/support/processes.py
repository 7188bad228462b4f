"""Calls functions in other processes: to use more cores, or so that a crash or a hang costs only that call.

A process is a new interpreter, since neither egglog nor CUDA survives a fork. It has the parent's `sys.path`, does not
import the user's script, and ends when the parent does. Functions, arguments and results travel as pickles.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from egfuse.support.errors import Error

Result = TypeVar("Result")
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from egfuse.support.processes import _serve; _serve(int(sys.argv[1]))"
)
_CALLER: list[Connection] = []  # in a child, the pipe to its parent


class Failure(Error):
    """A call in another process raised, crashed or hung. `step` is the last that it announced."""

    def __init__(self, reason: str, step: Any = None) -> None:
        super().__init__(reason)
        self.step = step


def announce(step: object, seconds: float) -> None:
    """Tells the calling process, if there is one, what this one does next and how long that may take."""
    for pipe in _CALLER:
        pipe.send(("step", (step, seconds)))


class Process:
    """It starts when it is needed, and again after it has been lost."""

    def __init__(self, prepare: Callable[[], object] | None = None, is_quiet: bool = False) -> None:
        """What it prints goes to stderr, or nowhere if it `is_quiet`."""
        self._prepare, self._output = prepare, subprocess.DEVNULL if is_quiet else 2
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._starting, self._is_closed = threading.Lock(), False

    def call(self, seconds: float | None, function: Callable[..., Result], *arguments: object) -> Result:
        process, pipe = self.start()
        kind, step = "step", None
        answer: Any = step, seconds
        try:
            pipe.send((function, arguments))
            while kind == "step":
                step, seconds = answer
                if not pipe.poll(seconds):
                    self.stop()
                    raise Failure(f"it hung, with no answer in {seconds:.0f} s", step)
                kind, answer = pipe.recv()
        except (EOFError, OSError):
            self.stop()
            raise Failure(f"it crashed, with the status {process.wait()}", step) from None
        if kind == "error":
            raise Failure(answer, step)
        result: Result = answer
        return result

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            with running[0] as process:  # closes its input, and waits
                process.kill()

    def close(self) -> None:
        with self._starting:
            self._is_closed = True
        self.stop()

    def start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        with self._starting:
            if self._is_closed:
                raise Failure("the process has been closed")
            if (running := self._running) is None:
                ours, theirs = Pipe()
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                        stdin=subprocess.PIPE,
                        stdout=self._output,
                        stderr=self._output,
                        pass_fds=[theirs.fileno()],
                        start_new_session=True,  # Ctrl-C is for the parent to handle
                    )
                    ours.send(self._prepare)
                running = self._running = process, ours
            return running


def _serve(descriptor: int) -> None:
    _CALLER.append(pipe := Connection(descriptor))
    threading.Thread(target=_exit_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with suppress(EOFError, ConnectionError):
        if prepare := pipe.recv():
            prepare()
        while True:
            function, arguments = pipe.recv()
            try:
                answer = "result", function(*arguments)
            except Exception as error:
                answer = "error", str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            pipe.send(answer)


def _exit_with_parent(standard_input: int) -> None:
    os.read(standard_input, 1)  # the parent writes nothing, so this returns when it has gone
    os._exit(1)


class Pool:
    """Its processes start at once. Each prefers a task on a topic that it has met, having done part of that work."""

    def __init__(
        self, count: int, seconds: float | None, prepare: Callable[[], object], is_quiet: bool = False
    ) -> None:
        self.count, self._seconds, self._is_open = count, seconds, True
        self._tasks: list[tuple[Hashable, Future[Any], tuple[Any, ...]]] = []
        self._changed = threading.Condition()
        self._processes = [Process(prepare, is_quiet) for _ in range(count)]
        for process in self._processes:
            threading.Thread(target=self._feed, args=(process,), name="egfuse-pool", daemon=True).start()

    def submit(self, function: Callable[..., Result], topic: Hashable, *arguments: object) -> Future[Result]:
        """Calls `function(topic, *arguments)`."""
        future: Future[Result] = Future()
        with self._changed:
            self._tasks.append((topic, future, (function, topic, *arguments)))
            self._changed.notify()
        return future

    def finish(self) -> None:
        """Lets the processes end once they have done the tasks submitted so far. It does not wait for that."""
        with self._changed:
            self._is_open = False
            self._changed.notify_all()

    def close(self) -> None:
        """Ends the processes now. Tasks that are not done fail."""
        self.finish()
        for process in self._processes:
            process.close()

    def _feed(self, process: Process) -> None:
        met: set[Hashable] = set()
        with suppress(Exception):  # each task will fail with the same error
            process.start()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._tasks or not self._is_open)
                if not self._tasks:
                    break
                known = (n for n, task in enumerate(self._tasks[: 4 * self.count]) if task[0] in met)
                topic, future, call = self._tasks.pop(next(known, 0))
            if future.set_running_or_notify_cancel():
                met.add(topic)
                try:
                    future.set_result(process.call(self._seconds, *call))
                except Exception as error:
                    future.set_exception(error)
        process.close()
