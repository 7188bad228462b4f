"""Processes that fill the disk cache. Planning is pure Python, so threads cannot share it.

A worker only saves time: whoever needs a program still compiles it, and finds it in the cache. If a worker fails, that
compilation is done in full, and raises what there is to raise. A worker is a new interpreter, not a fork, which egglog
and CUDA would not survive. It imports neither the user's script nor an array library, and does not touch the GPU.
"""

import ctypes
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any

from egfuse.graph.files import from_json
from egfuse.graph.fusion import Fusion
from egfuse.graph.variants import bind, declared_layouts
from egfuse.options import parse_options
from egfuse.pipeline import Pipeline
from egfuse.program import Request
from egfuse.runtime import cache
from egfuse.runtime.targets import Target, nvrtc_path, target_named

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from egfuse.workers import serve; serve()"

_under_way: dict[str, Event] = {}  # by the name of the cache's entry
os.register_at_fork(after_in_child=_under_way.clear)


@dataclass(frozen=True)
class Job:
    """A fusion with its inputs as they were declared, at these sizes of its symbols."""

    fusion: Fusion
    options: Mapping[str, Any]
    target: Target
    sizes: Mapping[str, int]

    def stages(self) -> tuple[Pipeline, Request]:
        variant, _ = bind(self.fusion, declared_layouts(self.fusion, **self.sizes))
        return Pipeline(self.fusion, parse_options(self.options)), Request(variant, self.target)

    def entry(self) -> str:
        pipeline, request = self.stages()
        return pipeline.cache_key(request)

    def wait(self) -> None:
        """Until no worker has this job."""
        if _under_way and (done := _under_way.get(self.entry())):
            done.wait()


class Workers:
    """They start at once, so as to be ready when jobs come. After `close` they finish their jobs, and end."""

    def __init__(self, count: int) -> None:
        self.count = 0 if getattr(sys, "frozen", False) else count  # there, `sys.executable` is the user's program
        self._queue: SimpleQueue[tuple[str, bytes] | None] = SimpleQueue()
        for _ in range(self.count):
            Thread(target=self._feed, name="egfuse-worker", daemon=True).start()

    def submit(self, job: Job) -> None:
        # A user's rule is a function, which another process could get only by running the user's script.
        if not self.count or job.target.simulated or job.options.get("rules"):
            return
        if (entry := job.entry()) not in _under_way and cache.read(entry) is None:
            nvrtc = nvrtc_path(job.target, parse_options(job.options).emit)
            message = pickle.dumps((nvrtc, job.fusion.to_json(), dict(job.options), job.target, dict(job.sizes)))
            _under_way[entry] = Event()
            self._queue.put((entry, message))

    def close(self) -> None:
        count, self.count = self.count, 0
        for _ in range(count):
            self._queue.put(None)

    def _feed(self) -> None:
        command, pipe = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)], subprocess.PIPE
        process = None
        with suppress(Exception):  # an embedded Python may have no interpreter to start, and jobs are waited for
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        for entry, message in iter(self._queue.get, None):
            with suppress(OSError):
                if process and process.stdin and process.stdout:
                    process.stdin.write(message)
                    process.stdin.flush()
                    process.stdout.read(1)
            _under_way.pop(entry, Event()).set()
        if process:
            process.kill()
            with suppress(OSError), process:  # closes the pipes, and waits
                pass


def serve() -> None:
    """Does the jobs that come on standard input, and answers each with a byte."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    _warm_up()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        nvrtc, text, *rest = pickle.load(sys.stdin.buffer)
        with suppress(Exception):
            ctypes.CDLL(nvrtc)  # so that this process takes the same NVRTC as its parent
            pipeline, request = Job(from_json(text), *rest).stages()
            pipeline.executable(request)
        replies.write(b".")
        replies.flush()


def _warm_up() -> None:
    """Imports the stages and declares the rules, while the first job is being traced."""
    fusion = Fusion()
    fusion.output(-fusion.input((8,), "float32"))
    pipeline, request = Job(fusion, {}, target_named("sim"), {}).stages()
    pipeline.compile(request)
