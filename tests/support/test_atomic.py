import os
import resource
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

import egfuse as eg
from egfuse.support.atomic import append_lines, write_files
from egfuse.tune import records


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def increment():
    fusion = eg.Fusion()
    fusion.output(fusion.input((4,), eg.float32) + 1)
    return fusion


WRITERS = {
    "fusion": lambda: increment().save,
    "explanation": lambda: eg.compile(increment(), target="cpu").explain().save,
    "tuning": lambda: lambda path: records.update(path, machines={"cpu": {}}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_replaced_whole_or_not_at_all_and_keeps_its_mode(name, tmp_path):
    save, path = WRITERS[name](), tmp_path / "file"
    save(path)
    path.chmod(0o640)
    before = contents(tmp_path)
    with pytest.raises(eg.Error, match="too large"), files_of_at_most(20):
        save(path)
    assert contents(tmp_path) == before
    save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_several_files_are_replaced_together(tmp_path):
    write_files({tmp_path / "a": b"old"})
    with pytest.raises(OSError, match="too large"), files_of_at_most(20):
        write_files({tmp_path / "a": b"new", tmp_path / "b": bytes(30)})
    assert contents(tmp_path) == {"a": b"old"}


def test_a_new_file_obeys_the_umask_and_may_have_the_longest_name(tmp_path):
    path, umask = tmp_path / ("n" * 255), os.umask(0o027)
    try:
        write_files({path: b"new"})
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_link_is_followed(tmp_path):
    (link := tmp_path / "link").symlink_to("file")
    for data in (b"first", b"second"):
        write_files({link: data})
        assert link.is_symlink() and (tmp_path / "file").read_bytes() == data


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_read_only_file_is_refused(tmp_path):
    (tmp_path / "file").touch(0o444)
    with pytest.raises(PermissionError):
        write_files({tmp_path / "file": b"new"})
    assert contents(tmp_path) == {"file": b""}


def test_a_pipe_and_an_open_file_are_written_to(tmp_path):
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb"), (tmp_path / "log").open("w+b") as log:
        write_files({Path(f"/dev/fd/{writing}"): b"piped", Path(f"/dev/fd/{log.fileno()}"): b"logged"})
        assert (pipe.read(5), log.read()) == (b"piped", b"logged")


def test_lines_are_appended_whole_or_not_at_all(tmp_path):
    (path := tmp_path / "log").write_text("torn")
    with pytest.raises(OSError, match="too large"), files_of_at_most(20):
        append_lines(path, ["short", "long" * 10])
    append_lines(path, ["one", "two"])
    assert path.read_text() == "torn\none\ntwo\n"
