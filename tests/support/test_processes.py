import os
import subprocess
import sys
import time
from contextlib import closing

import pytest

from egfuse.support.processes import Failure, Process
from tests.processes import ROOT


def test_a_process_is_replaced_after_a_crash_or_a_hang():
    with closing(Process()) as process:
        with pytest.raises(Failure, match="crashed, with the status 3"):
            process.call(60, os._exit, 3)
        with pytest.raises(Failure, match="ValueError"):
            process.call(60, int, "x")
        assert process.call(60, os.getpgrp) != os.getpgrp()  # so Ctrl-C does not reach it
        with pytest.raises(Failure, match="hung"):
            process.call(0.1, time.sleep, 60)


def test_a_busy_process_ends_with_its_parent():
    script = (
        "import os; from egfuse.support.processes import Process\n"
        "Process().call(600, exec, f'import os, time; os.kill({os.getpid()}, 9); time.sleep(600)')"
    )
    # The child holds the same stderr, so this returns only when it has ended too.
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, timeout=60).returncode == -9
