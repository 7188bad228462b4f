import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import egfuse as eg
from egfuse.cli import main
from egfuse.compiler.random_inputs import make_inputs
from egfuse.rules.catalog import all_rules
from tests.founding import EXAMPLES

FUSIONS = """
import numpy as np
import egfuse as eg
from neighbour import SCALE

@eg.jit(numerics="strict", without="peel")
def scaled(x, weights, power):
    return {"y": x**power * weights["gain"] * weights["bias"] * SCALE}

def scaled_arguments(n=8):
    return np.ones(n, np.float32), {"gain": np.ones(n, np.float32), "bias": 0.5}, 2

@eg.jit
def bare(x):
    return -x

rows = eg.Fusion()
x = rows.input(("m", "n"), eg.float32)
rows.output(eg.sum(eg.exp(x) * eg.exp(-x * x), axis=1))
"""
RULES = '''
import egfuse as eg

@eg.rule(numerics="fast")
def exp_product(a, b):
    """One exp for two."""
    return eg.exp(a) * eg.exp(b), eg.exp(a + b)

@eg.rule
def plus_zero(x):
    return x + 0, x
'''


@pytest.fixture
def egfuse(tmp_path, monkeypatch, capsys):
    """Runs a command line among a few files, and gives what it printed: to stderr, if it `fails`."""
    monkeypatch.chdir(tmp_path)
    Path("f.py").write_text(FUSIONS.replace("\n", "\r\n"), "utf-8-sig")
    Path("neighbour.py").write_text("SCALE = 3")
    Path("mine.py").write_text(RULES)

    def command(line, fails=False):
        status = main(line.split())
        printed = capsys.readouterr()
        assert status == fails, printed.err
        return printed.err if fails else printed.out

    return command


def test_run_checks_and_times(egfuse):
    printed = egfuse("run f.py:rows --size m=100,n=3 --size n=50 --target cpu")
    assert printed.startswith("f.py:rows m=100 n=50 on cpu\n  kernel 1 of 1") and "  right: " in printed
    us, rate = (float(x.replace(",", "")) for x in re.search(r"(\S+) us a call, 20,400 bytes, (\S+)", printed).groups())
    assert rate == pytest.approx(20.4 / us, abs=0.06, rel=0.05)


def test_a_jitted_function_keeps_its_options_unless_they_are_given(egfuse):
    assert "12 of 12 elements" in egfuse("run f.py:scaled --size n=12 --target sim --validate")
    sources = [
        egfuse(f"explain f.py:scaled --target sm_90 --source {options}")
        for options in ("", "--numerics strict --without peel,view --without gather")
    ]
    assert sources[0] == sources[1] and "__global__" in sources[0]
    Path("g.py").write_text(FUSIONS.replace("x**power", "eg.exp(x) / (x + 1)"))
    strict, fast = (egfuse(f"explain g.py:scaled --target sm_90 --source {o}") for o in ("", "--numerics fast"))
    assert strict == egfuse("explain g.py:scaled --target sm_90 --source --numerics strict") != fast


def test_an_architecture_is_only_compiled_for(egfuse):
    printed = egfuse("run f.py:rows --target sm_80 --emit ptx --source")
    assert ".target sm_80" in printed and "not run" in printed


def test_rules_come_from_a_file_and_can_be_left_out(egfuse):
    line = "explain f.py:rows --target sm_90 --numerics fast --rules mine.py"
    assert "exp_product (user)\n    exp(a) * exp(b) -> exp(a + b)" in egfuse(line)
    assert "exp_product: not fired: without=" in egfuse(f"{line} --without exp_product")


def test_explain_writes_a_page(egfuse):
    assert egfuse("explain f.py:rows --target cpu --html plan.html") == "wrote plan.html\n"
    assert "<svg" in Path("plan.html").read_text()


def test_explain_tells_of_the_layout_that_the_arguments_have(egfuse):
    arguments = "def rows_arguments():\n    return np.ones((300, 64), np.float32).T"
    Path("g.py").write_text(FUSIONS + arguments)
    schedules = [line.strip() for line in egfuse("run g.py:rows --target cpu").splitlines() if line.startswith("    ")]
    explained = egfuse("explain g.py:rows --target cpu")
    assert schedules and all(f"schedule: {schedule}" in explained for schedule in schedules)


def test_inputs_have_their_strides_and_pick_in_range(egfuse):
    fusion = eg.Fusion()
    table, short = fusion.input(("m", 6), eg.bfloat16, strides=(1, "m")), fusion.input((3,), eg.int8, strides=(-2,))
    tokens, both = fusion.input((500,), eg.int32), fusion.input((500,), eg.uint8)
    fusion.output(eg.take(table, eg.astype(tokens, eg.int64)[::-1], axis=0) * fusion.scalar(eg.float32))
    fusion.output(eg.where(fusion.input((500,), eg.bool), table[both][:, 0], short[both]))
    table, short, tokens, both, scale, flags = make_inputs(fusion, {"m": 40}, 0)
    assert (table.strides, short.strides, type(scale)) == ((2, 80), (-2,), float)
    assert (set(tokens), set(both), set(flags)) == (set(range(40)), {0, 1, 2}, {False, True})
    fusion.save("f.json")
    assert "right" in egfuse("run f.json --size m=1000 --target cpu --seed 4")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run f.py", "as f.py:NAME; it has scaled, bare, rows"),
        ("run f.py:other", "it has scaled, bare, rows"),
        ("run f.py:bare", "needs a function example_arguments() or bare_arguments()"),
        ("run neighbour.py", "has no Fusion"),
        ("run none.py", "there is no file none.py"),
        ("run none.json", "cannot load none.json: No such file"),
        ("run .", "Is a directory"),
        ("run broken.py", "broken.py:2: ZeroDivisionError"),
        ("run exits.py", "exits.py:1: SystemExit"),
        ("run syntax.py", "syntax.py, line 1"),
        ("run shapes.py", "shapes.py:3"),
        ("run f.py:rows --size k=3", "--size names 'k', and the fusion's sizes are: m, n"),
        ("run f.py:rows --size m=1000000000,n=1000000 --target cpu", "memory"),
        ("run f.py:rows --size m=100000000000,n=100000000000 --target cpu", "memory"),
        ("run f.py:rows --target tpu", "target must be"),
        ("run f.py:rows --target sm_", "target must be"),
        ("run f.py:rows --without nothing", "no rule and no family"),
        ("run f.py:rows --rules broken.py", "broken.py:2"),
        ("run f.py:rows --seed -1", "seed"),
        ("explain f.py:rows --target cpu --html no/plan.html", "cannot save to no/plan.html"),
        ("rules show nothing", "no rule or family 'nothing'"),
        ("rules check none.py", "no file of rules"),
    ],
)
def test_an_error_is_one_line(egfuse, line, message):
    Path("broken.py").write_text("\n1 / 0")
    Path("exits.py").write_text("raise SystemExit")
    Path("syntax.py").write_text("def")
    Path("shapes.py").write_text("import egfuse as eg\nf = eg.Fusion()\nf.input(2, 'int8') + f.input(3, 'int8')")
    (printed,) = egfuse(line, fails=True).splitlines()
    assert printed.startswith("egfuse: ") and message in printed


@pytest.mark.parametrize(
    "line", ["", "rules", "run f.py --size m", "run f.py --size m=-1", "cache drop", "run f --val"]
)
def test_bad_usage(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert "usage: egfuse" in capsys.readouterr().err


def test_rules_are_listed_and_shown(egfuse):
    listed = [line.split()[:3] for line in egfuse("rules list").splitlines()]
    assert listed == [[rule.family, rule.name, rule.numerics] for rule in all_rules()]
    shown = egfuse("rules show exp_product mine.py")
    assert "mine.py:4" in shown and "-> exp(a + b)" in shown and "(rule (" in shown and "plus_zero" not in shown
    assert egfuse("rules show gather").count("family gather") == sum(rule.family == "gather" for rule in all_rules())


def test_rules_are_checked(egfuse, capsys):
    checked = egfuse("rules check mine.py --only exp_product")
    assert "exp_product holds under fast" in checked and "\n  proved over the reals" in checked
    assert "\n  tested, not proved: " in egfuse("rules check --only simplify_iota")
    assert main(["rules", "check", "mine.py"]) == 1
    printed = capsys.readouterr()
    assert "-0.0" in printed.out and printed.err == "egfuse: 1 of 2 rules failed: plus_zero\n"


def test_clearing_the_cache_leaves_other_files(egfuse, monkeypatch):
    monkeypatch.setenv("EGFUSE_CACHE_DIR", ".")
    assert egfuse("cache") == ".: 0 entries, 0 bytes\n"
    eg.jit(lambda x: x + 1)(np.ones(3))
    assert ": 1 entry" in egfuse("cache show") and "removed 1 entry" in egfuse("cache clear")
    assert ": 0 entries" in egfuse("cache") and Path("f.py").exists()


def test_as_a_module():
    command = [sys.executable, "-m", "egfuse", "run", "examples/rfactor.py", "--size", "q=1"]
    finished = subprocess.run(command, cwd=EXAMPLES.parent, capture_output=True, text=True)
    assert finished.returncode == 1 and finished.stderr.count("\n") == 1
