"""Checks a range of seeds on several workers, and shrinks and saves what fails."""

import shlex
import sys
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Event, Lock

from egfuse.ir.terms import walk
from tests.fuzz.check import ROUTES
from tests.fuzz.generate import draw
from tests.fuzz.shrink import shrink
from tests.fuzz.workers import Worker, outcome

_PROGRESS_S = 60


@dataclass
class Campaign:
    target: str
    folder: Path  # for the failures
    routes: tuple = ROUTES
    patience: float = 120  # seconds until a case counts as hung
    shrinking: float = 60  # seconds for each failure
    function: object = outcome  # what the workers call
    drawing: dict = field(default_factory=dict)  # options of `draw`
    ran: int = 0  # only the cases that came to a verdict
    failed: list = field(default_factory=list)
    census: Counter = field(default_factory=Counter)  # how many cases that passed had each feature

    def __post_init__(self):
        self._over, self._lock = Event(), Lock()

    def run(self, seeds, jobs, seconds):
        """Ends early after `seconds`, or at Ctrl-C."""
        seeds, end = iter(seeds), time.monotonic() + seconds
        workers = [self.worker() for _ in range(jobs)]
        with ThreadPoolExecutor(jobs) as threads:
            futures = [threads.submit(self._work, worker, seeds) for worker in workers]
            with suppress(KeyboardInterrupt):
                while (left := end - time.monotonic()) > 0:
                    done, running = wait(futures, min(left, _PROGRESS_S), FIRST_EXCEPTION)
                    if not running or any(future.exception() for future in done):
                        break
                    self._say(f"so far, {self}")
            self._over.set()
            while wait(futures, 0.05).not_done:  # a thread may be starting its process just now
                for worker in workers:
                    worker.kill()
        for future in futures:
            future.result()

    def worker(self):
        return Worker(self.patience, partial(self.function, **self.drawing), self.target, self.routes)

    def __str__(self):
        routes = "" if self.target in ("cpu", "sim") else f" through {' and '.join(self.routes)}"
        seeds = f": seeds {', '.join(map(str, sorted(self.failed)))}" if self.failed else ""
        return f"{self.ran} graphs ran on {self.target}{routes}, and {len(self.failed)} failed{seeds}"

    def _work(self, worker, seeds):
        try:
            for seed in seeds:
                failure, features = worker.run(seed)
                with self._lock:
                    if self._over.is_set():
                        return
                    self.ran += 1
                    self.census.update(features)
                    self.failed += [seed] * (failure is not None)
                if failure is not None:
                    self._say(f"seed {seed} failed: {failure}")
                    self._keep(worker, seed, failure)
        finally:
            worker.close()

    def _keep(self, worker, seed, failure):
        try:
            case = draw(seed, self.target, **self.drawing)
        except Exception:
            return  # the failure was in drawing it, and has been shown
        self.reduce(worker, case, failure, self.folder / f"{self.target}-{seed}")

    def reduce(self, worker, case, failure, folder):
        """Shrinks a failing case and saves it."""
        case.save(folder)
        end, kind = time.monotonic() + self.shrinking, failure.kind

        def fails(smaller):
            nonlocal failure
            if time.monotonic() > end or self._over.is_set():
                raise TimeoutError
            found = worker.run(smaller).failure
            is_alike = found is not None and found.kind == kind and not self._over.is_set()
            failure = found if is_alike else failure
            return is_alike

        with suppress(TimeoutError):
            for case in shrink(case, fails):  # noqa: B020 - the last one is wanted
                case.save(folder)
        (folder / "failure.txt").write_text(f"{failure}\n")
        words = [sys.executable, "-m", "tests.fuzz", "--target", self.target, "--replay", str(folder)]
        self._say(f"{folder} has {len(walk(case.fusion.roots))} terms. To see it again:\n  {shlex.join(words)}")

    def _say(self, text):
        with self._lock:
            print(text, flush=True)
