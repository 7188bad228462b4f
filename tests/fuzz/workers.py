"""A process that checks cases, and whose crash or hang is one more kind of failure."""

import gc
import multiprocessing
import signal
import traceback
from typing import NamedTuple

from tests.fuzz.case import Case
from tests.fuzz.census import features
from tests.fuzz.check import check
from tests.fuzz.generate import draw
from tests.fuzz.oracle import Failure

# A process keeps every kernel that it has loaded onto a GPU.
_CASES_PER_PROCESS = 5000


class Outcome(NamedTuple):
    failure: Failure | None = None
    features: frozenset = frozenset()  # of a case that passed


def outcome(case, target, routes, **drawing):
    """Of a case, or of the case that `draw` gives for a seed."""
    try:
        case = case if isinstance(case, Case) else draw(case, target, **drawing)
        return Outcome(features=frozenset(features(case, check(case, target, routes))))
    except Failure as failure:
        return Outcome(Failure(failure.kind, " ".join([failure.detail, *getattr(failure, "__notes__", ())])))
    except Exception as error:
        place, text = traceback.extract_tb(error.__traceback__)[-1], "".join(traceback.format_exception(error))
        return Outcome(Failure(f"{type(error).__name__} in {place.name}", text.strip()))


def on_endings(handler):
    for ending in signal.SIGINT, signal.SIGTERM:
        signal.signal(ending, handler)


def _serve(connection, function, arguments):
    on_endings(signal.SIG_IGN)  # they reach the whole group, and would look like a crash
    gc.set_threshold(50_000)  # a compilation makes very many small objects
    try:
        while True:
            connection.send(function(connection.recv(), *arguments))
    except (EOFError, BrokenPipeError):
        return  # the campaign is over


class Worker:
    """Gives the `Outcome` of `function(case, *arguments)` from another process."""

    def __init__(self, patience, function, *arguments):
        self._patience, self._function, self._arguments = patience, function, arguments
        self._process, self._served = None, 0

    def run(self, case):
        if self._process is None:
            self._start()
        try:
            self._connection.send(case)
            if not self._connection.poll(self._patience):
                self.close()
                return Outcome(Failure("hang", f"there was no answer in {self._patience} s"))
            found = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(self._patience)
            return Outcome(Failure("crash", f"the process ended with the status {self.close()}"))
        self._served += 1
        # After an error of CUDA's, its context cannot be used again.
        if self._served >= _CASES_PER_PROCESS or (found.failure and "CUDA_ERROR" in found.failure.detail):
            self.close()
        return found

    def _start(self):
        context = multiprocessing.get_context("spawn")  # neither CUDA nor egglog survives a fork
        self._connection, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._function, self._arguments), daemon=True)
        process.start()
        theirs.close()
        self._process, self._served = process, 0

    def kill(self):
        """May be called from another thread, to end the wait in `run`."""
        if (process := self._process) is not None:
            process.kill()

    def close(self):
        self.kill()
        process, self._process = self._process, None
        if process is None:
            return None
        process.join()
        self._connection.close()
        return process.exitcode
