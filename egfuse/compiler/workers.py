"""Processes that fill the disk cache. Planning is pure Python, so threads cannot share it.

A worker only saves time: whoever needs a program still compiles it, and finds it in the cache. If a worker fails, that
compilation is done in full, and raises what there is to raise. A worker imports no array library, and does not
touch the GPU.
"""

import ctypes
import os
import sys
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from egfuse.compiler.options import parse_options
from egfuse.compiler.pipeline import Pipeline
from egfuse.compiler.program import Request, usual_request
from egfuse.graph.files import from_json
from egfuse.graph.fusion import Fusion
from egfuse.graph.specialization import bind, declared_layouts
from egfuse.runtime import cache
from egfuse.runtime.parallel import thread_count
from egfuse.runtime.targets import Target, nvrtc_path, target_named
from egfuse.support.processes import Pool

_under_way: dict[str, Future[None]] = {}  # by the name of the cache's entry
os.register_at_fork(after_in_child=_under_way.clear)


@dataclass(frozen=True)
class Job:
    """A fusion with its inputs as they were declared, at these sizes of its symbols."""

    fusion: Fusion
    options: Mapping[str, Any]
    target: Target
    sizes: Mapping[str, int]

    def stages(self) -> tuple[Pipeline, Request]:
        specialization, _ = bind(self.fusion, declared_layouts(self.fusion, **self.sizes))
        options = parse_options(self.options)
        return Pipeline(self.fusion, options), usual_request(specialization, self.target, options)

    def entry(self) -> str:
        pipeline, request = self.stages()
        return pipeline.cache_key(request)

    def wait(self) -> None:
        """Until no worker has this job."""
        if _under_way and (done := _under_way.get(self.entry())):
            wait([done])


class Workers:
    """They start at once, so as to be ready when jobs come. After `close` they finish their jobs, and end."""

    def __init__(self, count: int) -> None:
        self.count = 0 if getattr(sys, "frozen", False) else count  # there, `sys.executable` is the user's program
        self._pool = Pool(self.count, None, _warm_up, is_quiet=True)

    def submit(self, job: Job) -> None:
        # A user's rule is a function, which another process could get only by running the user's script.
        if not self.count or job.target.simulated or job.options.get("rules"):
            return
        if (entry := job.entry()) not in _under_way and cache.read(entry) is None:
            nvrtc = nvrtc_path(job.target, parse_options(job.options).emit)
            rest = dict(job.options), job.target, dict(job.sizes)
            done = _under_way[entry] = self._pool.submit(_compile, nvrtc, *job.fusion.portable(), *rest)
            done.add_done_callback(lambda _: _under_way.pop(entry, None))

    def close(self) -> None:
        self.count = 0
        self._pool.finish()


def _compile(nvrtc: str | None, text: str, fields: dict[str, Any], *rest: Any) -> None:
    if nvrtc:  # this process must use its parent's, which looks for its built-in functions by name alone
        for path in (*Path(nvrtc).parent.glob("libnvrtc-builtins.so.*"), nvrtc):
            ctypes.CDLL(str(path))
    fusion = from_json(text)
    vars(fusion).update(fields)
    pipeline, request = Job(fusion, *rest).stages()
    replace(pipeline, processes=thread_count()).executable(request)


def _warm_up() -> None:
    """Imports the stages and declares the rules, while the first job is being traced."""
    fusion = Fusion()
    fusion.output(-fusion.input((8,), "float32"))
    pipeline, request = Job(fusion, {}, target_named("sim"), {}).stages()
    pipeline.compile(request)
