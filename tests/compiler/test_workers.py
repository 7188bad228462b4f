"""Worker processes leave in the disk cache what a compilation here would have made."""

import sys
from contextlib import closing

import numpy as np
import pytest

import egfuse as eg
from egfuse.compiler.workers import Job, Workers
from egfuse.runtime import cache
from egfuse.runtime.executable import encode
from egfuse.runtime.targets import target_named


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EGFUSE_CACHE_DIR", str(tmp_path))


def centred(rows, target, **sizes):
    fusion = eg.Fusion()
    x = fusion.input((rows, 96), eg.float32)
    fusion.output(x - eg.mean(x, axis=1, keepdims=True))
    return Job(fusion, {"target": target}, target_named(target), sizes)


def test_a_worker_makes_the_same_executable():
    jobs = [centred(40, "sm_90"), centred("n", "cpu", n=40)]
    with closing(Workers(1)) as workers:
        for job in jobs:
            workers.submit(job)
    for job in jobs:
        job.wait()
        pipeline, request = job.stages()
        assert encode(cache.read(job.entry())) == encode(pipeline.compile(request))
    x = np.random.default_rng(0).standard_normal((40, 96), np.float32)
    np.testing.assert_allclose(eg.compile(jobs[1].fusion)(x), x - x.mean(1, keepdims=True), atol=1e-5)
    assert len(cache.entries()) == len(jobs)


@pytest.mark.parametrize("interpreter", ["false", "no-such-program", "no\0name", None])
def test_nothing_waits_for_a_worker_that_failed(interpreter, monkeypatch):
    monkeypatch.setattr(sys, "executable", interpreter)
    job = centred(40, "cpu")
    with closing(Workers(1)) as workers:
        workers.submit(job)
    job.wait()
    assert not cache.entries()


def test_a_frozen_application_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    job = centred(40, "cpu")
    with closing(Workers(1)) as workers:
        workers.submit(job)
    job.wait()
    assert not cache.entries()
