"""A user's rule, by each way in, as far as the kernels and their results."""

import os
import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest

import egfuse as eg
from egfuse.rules import computed
from egfuse.runtime import cache

# It is false, so that a result shows whether it was used.
FALSE_RULE = "import egfuse as eg\n\n@eg.rule(check=False)\ndef no_tangent(x):\n    return eg.tan(x), -x\n"
X = np.linspace(-1, 1, 64, dtype=np.float32)


def covariance(x, y):
    return eg.mean((x - eg.mean(x)) * (y - eg.mean(y)))


@eg.rule(numerics="fast")
def one_pass_covariance(x, y):
    return covariance(x, y), eg.mean(x * y) - eg.mean(x) * eg.mean(y)


@pytest.mark.parametrize("shape", [(1 << 22,), ("n",), ("n", 8)])
def test_a_rule_removes_a_pass(shape):
    fusion = eg.Fusion()
    fusion.output(covariance(fusion.input(shape, eg.float32), fusion.input(shape, eg.float32)))
    sizes = {"n": 1 << 22} if "n" in shape else {}
    programs = (eg.compile(fusion, target="cpu", numerics="fast", rules=rules) for rules in ([], [one_pass_covariance]))
    before, after = (sum(k.traffic_bytes for k in program.specialize(**sizes).kernels) for program in programs)
    assert after < 0.55 * before


def test_the_checker_sees_a_reduction_beside_its_source():
    with pytest.raises(eg.UnsoundRule, match=r"x - mean\(x\) -> x - x"):
        eg.check_rule(eg.rule(lambda x: (x - eg.mean(x), x - x)))


@pytest.mark.parametrize(("cheaper", "preferred"), [(True, False), (False, False), (False, True)])
def test_a_rule_wins_only_if_cheaper_or_preferred(cheaper, preferred):
    left, right = (eg.tan, eg.negative) if cheaper else (eg.negative, eg.tan)
    rule = eg.rule(preferred=preferred, check=False)(lambda x: (left(x), right(x), x.dtype.is_float))
    winner = right if cheaper or preferred else left
    got = eg.jit(lambda x: left(x), rules=[rule])(X)
    np.testing.assert_allclose(got, np.tan(X) if winner is eg.tan else -X, rtol=1e-5)


def by_computed(settings):
    factor = computed(lambda _: settings.factor)
    return lambda x: (eg.tan(x), x * factor(x.ndim))


def by_tensor(settings):
    return lambda x: (eg.tan(x), x * eg.clip(x, *[eg.full((), settings.factor)] * 2), x.dtype == eg.float32)


@pytest.mark.parametrize("make", [by_computed, by_tensor])
def test_the_cache_tells_apart_rules_that_read_alike(make, tmp_path, monkeypatch):
    monkeypatch.setenv("EGFUSE_CACHE_DIR", str(tmp_path))
    settings = ModuleType("settings")
    for settings.factor in (2.0, 3.0, 2.0):
        got = eg.jit(lambda x: eg.tan(x), rules=[eg.rule(preferred=True, check=False)(make(settings))])(X)
        np.testing.assert_array_equal(got, X * np.float32(settings.factor))
    assert len(cache.entries()) == 2


def test_a_growing_rule_is_named_and_the_result_is_right():
    @eg.rule
    def ever_longer(x):
        return eg.cos(x), eg.cos(eg.abs(x))

    with pytest.warns(RuntimeWarning, match="rule ever_longer at test_users_rules.py"):
        np.testing.assert_allclose(eg.jit(lambda x: eg.cos(x), rules=[ever_longer])(X), np.cos(X), rtol=1e-5)


@pytest.mark.parametrize("way", ["--rules", "entry point"])
def test_the_command_line_uses_a_rule(way, tmp_path):
    (tmp_path / "mine.py").write_text(FALSE_RULE)
    fusion = eg.Fusion()
    fusion.output(eg.tan(fusion.input((64,), eg.float32)))
    fusion.save(tmp_path / "fusion.json")
    if way == "entry point":
        (tmp_path / "mine-1.dist-info").mkdir()
        (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
        (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[egfuse.rules]\nmine = mine\n")
    command = [sys.executable, "-m", "egfuse", "explain", "fusion.json", "--target", "cpu"]
    command += ["--rules", "mine.py"] * (way == "--rules")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert "no_tangent" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
