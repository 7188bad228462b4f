"""Scenarios that need a process of their own: they fork, take signals, die, or measure their memory."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start(function, *arguments, **environment):
    """Calls `function`, which is at the top of a module of the tests, in a new interpreter."""
    module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    program = f"from {module} import {function.__name__} as scenario; scenario(*{arguments!r})"
    return subprocess.Popen(
        [sys.executable, "-c", program],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0, seconds=600):
    """What it printed. It must complain of nothing."""
    try:
        printed, complaints = process.communicate(timeout=seconds)
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert (process.returncode, complaints) == (status, ""), complaints
    return printed


def run(function, *arguments, **environment):
    return finish(start(function, *arguments, **environment))


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def peak_mb():
    """The most that has been resident. Unlike `ru_maxrss`, it does not start from the peak of the parent process."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")
