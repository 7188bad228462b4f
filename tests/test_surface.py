"""What is public is just what the user docs teach, and does not change by accident."""

import ast
import re

import pytest

import egfuse as eg
from egfuse.ir.ops import PUBLIC_OPS
from tests import surface
from tests.test_docs import EXAMPLES, ROOT, WALKTHROUGH, python_of

PINNED = (ROOT / "tests/surface.txt").read_text("utf-8").splitlines()
NAMES = {re.match(r"[\w.]+", line)[0] for line in PINNED}
PAGES = {page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
del PAGES[WALKTHROUGH.name]  # it shows contributors the modules that are not public
TEXTS = PAGES | {example.name: example.read_text("utf-8") for example in EXAMPLES}
# The manual always gives an object of one kind the same name.
OWNERS = "fusion loops program kernel explanation fd.ops fd.sched fd".split()  # noqa: SIM905


def code_in(page):
    return re.findall(r"```.*?```|`[^`]+`", page, re.S)


def test_nothing_is_added_removed_or_changed():
    found = list(surface.lines())
    gone = [line for line in PINNED if line not in found]
    assert gone == [], "break a program only where users gain, and give the upgrade step in CHANGELOG.md"
    new_ops = tuple(f"egfuse.{op.name}(" for op in PUBLIC_OPS)  # a row of the table of ops needs no other edit
    added = [line for line in found if line not in PINNED and not line.startswith(new_ops)]
    assert added == [], "to make it public: python -m tests.surface > tests/surface.txt"


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1] == eg.__version__


def words_to_teach(line):
    if line.startswith("egfuse "):
        return [word for word in line.split() if re.fullmatch(r"-[-\w]+|[a-z]+", word)]
    if line.startswith(("option ", "variable ")):
        return line.split()[1:]
    if line.startswith("name.h"):
        return []
    name = re.match(r"[\w.*]+", line)[0]
    is_nvfusers = name.startswith(("egfuse.nvfuser", "fd.", "tv.", "cache."))  # its own manual has the keywords
    keywords = [] if is_nvfusers else re.findall(r"(\w+)=", line.partition("*")[2])
    return [word for word in [name.rpartition(".")[2], *keywords] if word != "__call__"]


def test_the_manual_teaches_every_pinned_name():
    not_teaching = "performance.md", "architecture.md", "glossary.md"
    code = " ".join(piece for name, page in PAGES.items() if name not in not_teaching for piece in code_in(page))
    taught = set(re.findall(r"\w+", code)) | set(re.findall(r"(?<![\w-])-[-\w]+", code))
    assert [(line, word) for line in PINNED for word in words_to_teach(line) if word not in taught] == []


def names_used(name):
    text = TEXTS[name]
    code = " ".join(code_in(text)) if name in PAGES else text
    for node in ast.walk(ast.parse(python_of(text) if name in PAGES else text)):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "egfuse":
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
    yield from (f"egfuse{path}" for path in re.findall(r"(?<![\w./])(?:eg|egfuse)((?:\.\w+)+)", code))
    yield from re.findall(rf"(?<![\w./])(?:{'|'.join(map(re.escape, OWNERS))})\.\w+", code)
    yield from (f"variable {variable}" for variable in re.findall(r"\bEGFUSE_[A-Z_]+", code))
    for command, rest in re.findall(r"\begfuse (run|explain|tune|export|rules \w+|cache)\b([^`\n#&;]*)", code):
        yield from (f"egfuse {command} {flag}" for flag in re.findall(r" (--?[a-z][-\w]*)", rest))


@pytest.mark.parametrize("name", TEXTS)
def test_the_manual_and_the_examples_use_only_pinned_names(name):
    def is_pinned(used):
        if used.startswith("egfuse "):
            command, _, flag = used.rpartition(" ")
            return any(line.startswith(f"{command} ") and flag in line.split() for line in PINNED)
        return used in NAMES or used in PINNED or used.removesuffix(".__all__") in surface.MODULES or is_member(used)

    def is_member(used):
        owner, _, member = used.rpartition(".")
        return any(line.startswith(f"{owner}:") and member in line.split() for line in PINNED)

    new_ops = {f"egfuse.{op.name}" for op in PUBLIC_OPS}
    assert [used for used in names_used(name) if not is_pinned(used) and used not in new_ops] == []
