import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import egfuse as eg
from egfuse.extract.buffers import Buffer, Result
from egfuse.ir.index import Symbol, minimum
from egfuse.runtime import cache, targets
from egfuse.runtime.compilers import llvm
from egfuse.runtime.executable import Binary, Executable, Kernel, encode
from tests.processes import finish, run, start
from tests.runtime import scenarios


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EGFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


N, M = Symbol("n", 5, 80, 20).expr, Symbol("m").expr
OUT = Buffer("é", "output", eg.bfloat16, (N, 3), (3, 1), position=1)
BLOCKS = minimum((N * M + 6) // 7, 132) - N % 3
KERNEL = Kernel("source", "schedule", 1.5, 64, Binary("k", bytes(range(256)), 128, 2, 3, 1024), BLOCKS, (OUT, N, 4))
EXECUTABLE = Executable((OUT,), (KERNEL,), (Result(OUT, (N, 3), (3, 1), M - 1),), ("a check",))
KEY = "ab" * 32


def test_an_executable_comes_back_whole(folder):
    cache.write(KEY, EXECUTABLE)
    read = cache.read(KEY)
    (buffer,), (kernel,), (result,) = read.buffers, read.kernels, read.results
    assert vars(buffer) == vars(OUT) and vars(kernel) == vars(KERNEL) | {"arguments": (buffer, N, 4)}
    assert result == Result(buffer, (N, 3), (3, 1), M - 1) and read.checks == ("a check",)
    assert all(not path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*")))


def test_an_entry_that_was_renamed_or_that_others_may_write_is_a_miss():
    cache.write(KEY, EXECUTABLE)
    (path,) = cache.entries()
    path.chmod(0o666)
    assert cache.read(KEY) is None
    path.chmod(0o600)
    path.rename(path.with_stem("cd" * 31))
    assert cache.read("ab" + "cd" * 31) is None


def test_a_program_is_right_after_any_change_to_its_entry():
    scenarios.compile_and_check(2)
    (path,) = cache.entries()
    whole, name = path.read_bytes(), path.parent.name + path.stem
    for position in range(0, len(whole), 97):
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]):
            path.write_bytes(damaged)
            assert cache.read(name) is None
    path.unlink()
    os.mkfifo(path, 0o600)
    scenarios.compile_and_check(2)
    assert path.read_bytes() == whole and json.loads(whole[32:])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_an_entry_of_another_user_is_a_miss():
    cache.write(KEY, EXECUTABLE)
    os.chown(*cache.entries(), 12345, -1)
    assert cache.read(KEY) is None


def test_a_kill_in_the_middle_of_a_write_leaves_a_draft_that_is_never_read(monkeypatch):
    finish(start(scenarios.die_while_writing), status=-signal.SIGKILL)
    (draft,) = cache.entries()
    assert draft.stat().st_size == 1000
    scenarios.compile_and_check(2)
    assert len(cache.entries()) == 2
    monkeypatch.setattr(cache, "SHARD_BYTES", 0)
    cache.write(draft.parent.name * 32, EXECUTABLE)
    assert not draft.exists()


def test_programs_run_on_a_full_disk_and_leave_nothing_behind(tmp_path):
    run(scenarios.with_no_room, TMPDIR=str(tmp_path))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_read_only_folder_is_read_and_programs_run(folder):
    scenarios.compile_and_check(2)
    for path in (*folder.iterdir(), folder):
        path.chmod(0o500)
    assert run(scenarios.with_no_right_to_write) == "right\n" and len(cache.entries()) == 1


@pytest.mark.parametrize(("processes", "programs"), [(2, 3), pytest.param(8, 40, marks=pytest.mark.slow)])
def test_processes_fill_one_cache_at_once(processes, programs):
    for process in [start(scenarios.fill_the_cache, number // 2, programs) for number in range(processes)]:
        finish(process)
    assert len(cache.entries()) == programs
    assert all(cache.read(path.parent.name + path.stem) for path in cache.entries())


def test_every_file_of_the_package_and_each_library_is_in_the_key(tmp_path, monkeypatch):
    def change(name, text):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return cache._compiler.__wrapped__()

    monkeypatch.setattr(cache, "_PACKAGE", tmp_path / "package")
    keys = [change("package/a.py", "1"), change("package/a.py", "2"), change("package/deep/b.ll", "3")]
    for library in ("llvmlite", "nvidia_cuda_nvrtc"):
        monkeypatch.syspath_prepend(tmp_path / library)
        keys.append(change(f"{library}/{library}-99.dist-info/METADATA", "Version: 99"))
    assert len(set(keys)) == len(keys) and change("package/__pycache__/a.pyc", "4") == keys[-1]


def test_code_of_one_nvrtc_is_not_given_to_a_process_that_has_loaded_another(tmp_path, monkeypatch):
    def compile_anew():
        assert eg.jit(lambda x: -x, target="sm_90").compile(scenarios.X).kernels
        return len(cache.entries())

    before = compile_anew()
    assert compile_anew() == before
    (other := tmp_path / "libnvrtc.so.12").touch()
    monkeypatch.setattr(targets, "nvrtc_path", lambda *_: str(other))
    assert compile_anew() == before + 1


def test_code_for_one_processor_is_not_given_to_another(monkeypatch):
    scenarios.compile_and_check(2)
    here = targets._host()
    assert llvm.host().name in here.processor and llvm.host().features in here.processor
    monkeypatch.setattr(targets, "_host", lambda: replace(here, processor=here.processor + "+newer"))
    scenarios.compile_and_check(2)
    assert len(cache.entries()) == 2


def test_programs_run_where_the_folder_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert eg.jit(lambda x: x + 1)(np.zeros(2, np.int32)).tolist() == [1, 1]


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setattr(cache, "SHARD_BYTES", 3 * (len(encode(EXECUTABLE)) + 32))
    keys = [f"ab{n:062}" for n in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.write(key, EXECUTABLE)
        os.utime(cache.entries()[-1], (age, age))
    cache.read(keys[0])
    cache.write(keys[3], EXECUTABLE)
    assert [cache.read(key) is not None for key in keys] == [True, False, True, True]


def test_what_changes_a_program_changes_its_key():
    x = np.ones((4, 4), np.float32)
    calls = [({}, x), ({}, x.T), ({"numerics": "strict"}, x), ({"without": "peel"}, x), ({"target": "sm_80"}, x)]
    calls += [({"target": "sm_80", "emit": "ptx"}, x), ({"target": "sm_90", "emit": "ptx"}, x)]
    for count, (options, array) in enumerate(calls, 1):
        for _ in range(2):
            eg.jit(lambda x: x * 2, **options).compile(array)
            assert len(cache.entries()) == count


def test_what_a_rule_closes_over_is_in_the_key():
    def function_with(factor):
        @eg.rule(numerics="fast", preferred=True, check=False)
        def unsound(a):
            return eg.sin(a), a * factor

        return eg.jit(lambda x: eg.sin(x), rules=[unsound], numerics="fast")

    factors = [2.0, 2.0 + 2**-40, 2.0]
    assert [function_with(factor)(np.ones(1)).item() for factor in factors] == factors and len(cache.entries()) == 2


SCRIPT = """
import sys, numpy as np, egfuse as eg
fusion = eg.Fusion()
fusion.output(eg.sum(fusion.input(("m", 8), eg.int32), axis=1))
for emit in ("cuda", "ptx"):
    assert eg.compile(fusion, target="sm_90", emit=emit).kernels[0].source
print(*(name in sys.modules for name in ("egglog", "llvmlite", "cuda.bindings.nvrtc", "torch")))
print(eg.compile(fusion)(np.ones((3, 8), np.int32)).tolist(), "egglog" in sys.modules)
"""


def test_a_hit_imports_no_compiler():
    def printed():
        root = Path(eg.__file__).parents[1]
        return subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, capture_output=True, text=True, check=True)

    assert printed().stdout == "True True True False\n[8, 8, 8] True\n"
    assert printed().stdout == "False False False False\n[8, 8, 8] False\n"
