"""egfuse works when installed, away from the checkout. It borrows this environment's dependencies."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = sys.executable, "-m", "pip", "--disable-pip-version-check"
OFFLINE = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
FUSION = """
import importlib.metadata
import sys
import numpy as np
import egfuse as eg

x = np.arange(12, dtype=np.float32).reshape(3, 4)
np.testing.assert_array_equal(eg.jit(lambda x: eg.sum(x * x, axis=1))(x), (x * x).sum(axis=1))
assert "torch" not in sys.modules
assert eg.__version__ == importlib.metadata.version("egfuse")
print(eg.__file__)
"""


def run(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The working tree as a new repository, so that uncommitted changes count and the build leaves nothing here."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)  # in a git hook they would point these commands at the checkout
    copy = tmp_path / "repository"
    skipped = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "build", "*.egg-info")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=skipped)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    run("git", *identity, "commit", "--message=Snapshot", cwd=copy)
    return copy


def wheel(repository):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", repository / "dist", repository)
    (built,) = repository.glob("dist/*.whl")
    return built


def git_url(repository):
    return f"git+{repository.as_uri()}"


def package_files(folder):
    files = (path for path in (folder / "egfuse").rglob("*") if path.is_file() and path.suffix != ".pyc")
    return sorted(path.relative_to(folder) for path in files)


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_a_fusion(source, repository, tmp_path):
    installed = tmp_path / "installed"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", installed, source(repository))
    assert package_files(installed) == package_files(repository)
    assert (installed / "bin" / "egfuse").exists()

    # With -S no .pth file is read, so an editable install of the checkout cannot supply what the copy lacks.
    path = os.pathsep.join([str(installed), *site.getsitepackages()])
    environment = {**os.environ, "PYTHONPATH": path, "EGFUSE_CACHE_DIR": str(tmp_path / "cache")}
    imported = run(sys.executable, "-S", "-c", FUSION, cwd=tmp_path, env=environment)
    assert Path(imported.strip()).is_relative_to(installed)
