"""Writes files whole or not at all: a full disk or an interrupt leaves what was there before.

Both functions raise `OSError`, which each caller puts in its own words.
"""

import fcntl
import os
import stat
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")  # names of files that are open already


def write_files(contents: Mapping[Path, bytes], *, private: bool = False) -> None:
    """Writes a draft beside each file, and renames the drafts once all are complete.

    As with `open`, a link is followed, a read-only file is refused, an old file keeps its mode, a new one obeys the
    umask, and a pipe or a device is simply written to. A `private` file is for a cache: it takes the place of
    whatever has its name, is its owner's alone, and need not outlast a power cut.
    """
    drafts: dict[Path, Path] = {}
    with ExitStack() as cleanup:
        for path, data in contents.items():
            old = path.stat() if not private and path.exists() else None
            if old and (not stat.S_ISREG(old.st_mode) or os.path.abspath(path).startswith(_DESCRIPTORS)):
                path.write_bytes(data)
                continue
            target = path if private else Path(os.path.realpath(path))
            if not private:
                with suppress(FileNotFoundError):  # a rename would ask for the folder's permission only
                    os.close(os.open(target, os.O_WRONLY))
            draft = drafts[target] = target.with_name(f".{os.urandom(8).hex()}.draft.egfuse")
            cleanup.callback(draft.unlink, missing_ok=True)
            with open(draft, "xb", opener=partial(os.open, mode=0o600 if private or old else 0o666)) as file:
                file.write(data)
                file.flush()
                if old:
                    _copy_permissions(old, file.fileno())
                if not private:
                    os.fsync(file.fileno())
        for target, draft in drafts.items():
            os.replace(draft, target)


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    with suppress(OSError):  # a member of a group may give a file to it; only root may give one to another user
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
    with suppress(PermissionError):  # some file systems have no modes
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def append_lines(path: Path, lines: list[str]) -> None:
    """Adds all of them to a log that several processes may share, or none."""
    with path.open("a+b", buffering=0) as file:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"  # its last writer was killed
        data = (b"\n" if is_torn else b"") + "".join(f"{line}\n" for line in lines).encode()
        try:
            while data:
                data = data[file.write(data) :]
        except BaseException:
            file.truncate(size)
            raise
