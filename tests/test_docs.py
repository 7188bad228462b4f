"""The code in the manual runs, each page in its own process as for a reader, and what the manual points to exists."""

import doctest
import multiprocessing
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
WALKTHROUGH = ROOT / "docs/walkthrough.md"
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8") and page != WALKTHROUGH
]
EVERY_PAGE = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))


def python_of(page):
    """The python blocks of a page, each on the lines where it stands, so that a traceback points into the page."""
    lines, indent = [], None
    for line in page.splitlines():
        if fence := re.match(r"( *)```(\w*)", line):
            indent = len(fence[1]) if fence[2] == "python" else None
        lines.append("" if fence or indent is None else line[indent:])
    return "\n".join(lines)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    monkeypatch.chdir(tmp_path)

    def run_script(script):
        if re.search(r"^import torch$", script.read_text("utf-8"), re.M):
            context = multiprocessing.get_context("forkserver")
            process = context.Process(target=runpy.run_path, args=(str(script), None, "__main__"))
            process.start()
            process.join()
            assert process.exitcode == 0
            return
        finished = subprocess.run([sys.executable, script], capture_output=True, text=True)
        assert finished.returncode == 0, finished.stdout + finished.stderr

    return run_script


def test_only_python_blocks_are_taken():
    page = "text\n```python\na = 1\n```\n```sh\nmake\n```\n- item\n  ```python\n  if a:\n      b = 2\n  ```\n"
    assert python_of(page).split("\n") == ["", "", "a = 1", *[""] * 6, "if a:", "    b = 2", ""]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, run, tmp_path):
    script = tmp_path / f"{page.name}.py"
    script.write_text(python_of(page.read_text("utf-8")), "utf-8")
    run(script)


def test_the_walkthrough_prints_what_it_shows(capsys):
    stages = re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", WALKTHROUGH.read_text("utf-8"), re.S)
    assert len(stages) > 7
    names = {}
    for code, shown in stages:
        exec(code, names)
        printed = capsys.readouterr().out
        assert doctest.OutputChecker().check_output(shown.rstrip(), printed.rstrip(), doctest.ELLIPSIS), printed


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_source_files_and_packages_that_are_named_exist():
    """A page may leave out the start of a path."""
    sources = [path for top in ("egfuse", "tests", "examples", "benchmarks") for path in ROOT.glob(f"{top}/**/*.py")]
    known = "\n".join(f"{path}\n{path.parent}/" for path in sources) + "\n"
    others = "file.py", "script.py", "docs/", "benchmarks/results/", "build/fuzz/"
    named = [(page.name, path) for page in EVERY_PAGE for path in re.findall(r"`(\w[\w/]*(?:\.py|/))`", prose_of(page))]
    assert len(named) > 100
    assert [(page, path) for page, path in named if f"/{path}\n" not in known and path not in others] == []


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, run):
    run(example)
