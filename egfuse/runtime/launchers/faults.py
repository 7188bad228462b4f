"""The flags that GPU kernels set when a check fails, such as that of an index. Each is one 32-bit word.

They lie side by side in pinned host memory, so one comparison, with no call to the driver, tells whether any check of
any program has failed. Each thread has its own flags, so that the thread whose results are wrong gets the error.
"""

import atexit
import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from egfuse.runtime import driver
from egfuse.support.errors import Error, OutOfRange

_WORD_BYTES = 4
_WORDS = 1 << 16
_CLEAR = bytes(_WORD_BYTES * _WORDS)
is_clear = _CLEAR.startswith


class _Check(NamedTuple):
    thread: int
    message: str


class Faults:
    def __init__(self) -> None:
        self.watched: Any = b""  # the words in use: a failure shows as `not is_clear(watched)`
        self._host = 0
        self._starts: dict[tuple[int, tuple[str, ...]], int] = {}
        self._checks: dict[int, list[_Check]] = {}  # by word
        self._next = 0
        self._undelivered: defaultdict[int, dict[str, None]] = defaultdict(dict)  # by thread: failures that another saw
        self._lock = threading.Lock()

    def address(self, checks: tuple[str, ...], gpu: int) -> int:
        """Where this thread's kernels on `gpu` find a word for each check. A captured graph may use it for ever."""
        if len(checks) > _WORDS:
            raise Error(f"a fusion may check at most {_WORDS} gathers, and this one has {len(checks)}")
        thread = threading.get_ident()
        # In the primary context, since the caller may destroy any other, and with it this memory.
        with driver.setting_up(driver.primary_context(gpu)), self._lock:
            if not self._host:
                flags = driver.api().CU_MEMHOSTALLOC_PORTABLE | driver.api().CU_MEMHOSTALLOC_DEVICEMAP
                host = int(driver.call("cuMemHostAlloc", len(_CLEAR), flags))
                self._host = ctypes.memset(host, 0, len(_CLEAR))
            if (start := self._starts.get((thread, checks))) is None:
                # When the words run out they are shared, and a failure names each check that it may be.
                start = self._next if self._next + len(checks) <= _WORDS else 0
                self._next = start + len(checks)
                for word, message in enumerate(checks, start):
                    self._checks.setdefault(word, []).append(_Check(thread, message))
                self.watched = (ctypes.c_int32 * len(self._checks)).from_address(self._host)
                self._starts[thread, checks] = start
            return int(driver.call("cuMemHostGetDevicePointer", self._host, 0)) + _WORD_BYTES * start

    def raise_failed(self) -> None:
        """Raises for the failures of this thread, and of threads that have ended or that Python did not start."""
        if not is_clear(self.watched):
            others = {thread.ident for thread in threading.enumerate() if not _is_foreign(thread)}
            others.discard(threading.get_ident())
            _raise(check.message for check in self._take(lambda check: check.thread not in others))

    def raise_all_failed(self) -> None:
        """Raises for the failures of all threads. Another thread's are kept, and raised again when it calls this."""
        thread = threading.get_ident()
        living = {each.ident for each in threading.enumerate()} - {thread}
        failed = [] if is_clear(self.watched) else self._take(lambda _: True, also_for=living)
        with self._lock:
            undelivered = self._undelivered.pop(thread, {})
        _raise([*undelivered, *(check.message for check in failed)])

    def _take(self, is_wanted: Callable[[_Check], bool], also_for: Container[int | None] = ()) -> list[_Check]:
        driver.api()  # raises in a forked child
        taken: list[_Check] = []
        with self._lock:
            for word in np.flatnonzero(self.watched).tolist():
                if any(map(is_wanted, self._checks[word])):
                    self.watched[word] = 0
                    taken += self._checks[word]
            for check in taken:
                if check.thread in also_for:
                    self._undelivered[check.thread][check.message] = None
        return taken

    def after_fork(self) -> None:
        """A child cannot read the flags. A flag that seems set makes its calls raise before they reach the driver."""
        self._lock = threading.Lock()
        if driver.is_inherited():
            self.watched = b"\1"


class ThreadFlags(threading.local):
    """The address of the calling thread's words for some checks."""

    def __init__(self, faults: Faults, checks: tuple[str, ...], gpu: int) -> None:
        self.address = faults.address(checks, gpu)


def _is_foreign(thread: threading.Thread) -> bool:
    """Whether Python did not start it, as for PyTorch's backward pass. Python cannot tell when such a thread ends."""
    return thread.name.startswith("Dummy-")


def _raise(messages: Iterable[str]) -> None:
    if distinct := dict.fromkeys(messages):
        raise OutOfRange(f"in an earlier call on the GPU: {'; '.join(distinct)}")


FAULTS = Faults()
os.register_at_fork(after_in_child=FAULTS.after_fork)


@atexit.register
def _report_at_exit() -> None:
    """The last call's failure has no later call to raise it."""
    if not driver.is_inherited() and not is_clear(FAULTS.watched):
        FAULTS.raise_all_failed()
