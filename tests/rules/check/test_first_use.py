"""A user's rule is checked before it is used, and never reads outside a tensor."""

import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import egfuse as eg
from egfuse.compiler.workers import Job
from egfuse.rules import Axis, Constant, Expression, Extent, Map, computed, gather, positive, select, view
from egfuse.rules.check import first_use
from egfuse.runtime.targets import target_named

pytestmark = pytest.mark.filterwarnings("error")
X = np.linspace(-1, 1, 64, dtype=np.float32)
WISHFUL = "import egfuse as eg\n\n@eg.rule\ndef wishful(x):\n    return eg.tan(x), -x\n"


def fired(function, rule, *inputs, **sizes):
    """Whether `rule` adds a term. An input is a shape, for float32, or a list of a shape and a dtype."""
    fusion = eg.Fusion()
    fusion.output(function(*(fusion.input(*(i if isinstance(i, list) else [i, eg.float32])) for i in inputs)))
    options = {"rules": [rule], "numerics": rule.numerics}
    pipeline, request = Job(fusion, options, target_named("sim"), sizes).stages()
    return rule.name in dict(pipeline.egraph(request).fired)


@pytest.mark.parametrize("way", ["rule", "path", "module"])
def test_a_false_rule_raises_each_time(way, tmp_path):
    (tmp_path / "mine.py").write_text(WISHFUL)
    exec(WISHFUL, vars(module := type(sys)("mine")))
    rules = {"rule": [module.wishful], "path": tmp_path / "mine.py", "module": module}[way]
    for _ in range(2):
        with pytest.raises(eg.UnsoundRule, match=r"(?s)rule wishful .*the left side is"):
            eg.jit(lambda x: eg.tan(x), rules=rules)(X)
    np.testing.assert_array_equal(eg.jit(lambda x: x + 1, rules=rules)(X), X + 1)  # here it matches nothing


@pytest.mark.parametrize(
    "command",
    [["explain"], *(pytest.param([name, "--rules", "mine.py"], marks=pytest.mark.slow) for name in ("run", "tune"))],
)
def test_the_command_line_refuses_a_false_rule(command, tmp_path):
    (tmp_path / "mine.py").write_text(WISHFUL)
    fusion = eg.Fusion()
    fusion.output(eg.tan(fusion.input((64,), eg.float32)))
    fusion.save(tmp_path / "fusion.json")
    if "--rules" not in command:
        (tmp_path / "mine-1.dist-info").mkdir()
        (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
        (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[egfuse.rules]\nmine = mine\n")
    command = [sys.executable, "-m", "egfuse", *command, "fusion.json", "--target", "cpu"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, text=True, capture_output=True)
    assert done.returncode and "does not hold under strict numerics" in done.stdout + done.stderr


def test_a_cached_program_of_an_unchecked_rule_is_not_taken_for_the_checked_one():
    def tangent(check):
        return eg.jit(lambda x: eg.tan(x), rules=[eg.rule(check=check)(lambda x: (eg.tan(x), -x))])(X)

    np.testing.assert_array_equal(tangent(check=False), -X)
    with pytest.raises(eg.UnsoundRule):
        tangent(check=True)


def test_the_verdict_is_kept_until_the_rule_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("EGFUSE_CACHE_DIR", str(tmp_path))
    checks, try_generated = [], first_use.try_generated
    monkeypatch.setattr(first_use, "try_generated", lambda *given: checks.append(try_generated(*given)))

    def doubled(factor, shape):
        return fired(lambda x: x + x, eg.rule(lambda x: (x + x, x * factor, x.dtype.is_float)), shape)

    assert doubled(2, (3,)) and doubled(2, (4,)) and len(checks) == 1
    monkeypatch.setattr(first_use, "_passed", set())  # as in a new process
    assert doubled(2, (5,)) and len(checks) == 1
    with pytest.raises(eg.UnsoundRule):
        doubled(3, (5,))


def test_a_rule_that_reads_changed_state_is_checked_at_its_next_match():
    settings = SimpleNamespace(factor=2)
    factor = computed(lambda _: settings.factor)
    rule = eg.rule(lambda x: (x + x, x * factor(x.ndim), x.dtype.is_float))
    assert fired(lambda x: x + x, rule, (3,))
    settings.factor = 3
    with pytest.raises(eg.UnsoundRule):
        fired(lambda x: x + x, rule, (3,))


is_rare = computed(lambda number: number in (1234, 1 << 27))


def first_hundred(x, axis: Axis):
    return eg.sum(x, axis=axis), eg.sum(x[:, :100], axis=axis), x.ndim == 2, axis == 1


def rare_constant(x, c: Constant):
    return x * c, eg.where(is_rare(c.value), x, x * c), x.dtype == eg.float32


def rare_shape(x):
    return eg.sum(x), eg.max(x), is_rare(x.size)


def rare_mean(x):
    return eg.mean(x), eg.sum(x) * 0.5, is_rare(x.size)


def rare_rank(x):
    return -x, x, computed(lambda rank: rank == 9)(x.ndim)


@pytest.mark.parametrize("numerics", ["strict", "fast"])
@pytest.mark.parametrize(
    ("equation", "function", "shape"),
    [
        (first_hundred, lambda x: eg.sum(x, axis=1), (1 << 30, 4096)),
        (rare_constant, lambda x: x * 1234, ()),
        (rare_shape, eg.sum, (1234,)),
        (rare_mean, eg.mean, (1234,)),
        (rare_rank, eg.negative, (1,) * 9),
    ],
)
def test_a_rule_that_is_wrong_only_where_it_matches_raises(equation, function, shape, numerics):
    with pytest.raises(eg.UnsoundRule, match="the left side is"):
        fired(function, eg.rule(numerics=numerics)(equation), shape)


def test_every_size_of_a_symbolic_extent_counts():
    rule = eg.rule(lambda x: (eg.sum(x), eg.sum(x[: x.size // 2 * 2]), x.ndim == 1, x.size > 1000))
    with pytest.raises(eg.UnsoundRule):
        fired(eg.sum, rule, ("n",), n=3001)


def test_a_true_rule_with_no_generated_case_is_used():
    rule = eg.rule(lambda x: (abs(x), x, positive(x), is_rare(x.size)))
    assert fired(lambda x: abs(eg.exp(x) + 1), rule, (1234,)) and fired(lambda x: abs(eg.exp(x) + 1), rule, (1 << 27,))


def test_a_match_that_is_too_large_to_check_is_left_alone():
    rule = eg.rule(lambda x: (eg.max(x), eg.max(x[1:]), is_rare(x.size)))
    with pytest.warns(RuntimeWarning, match="too many to check"):
        assert not fired(eg.max, rule, (1 << 27,))


def halves(x, n: Extent):
    return -eg.max(x), eg.min(-eg.concat([x[n // 2 :], x[: n // 2]])), x.shape == (n,), x.dtype.is_float


def in_fours(x, n: Extent):
    return -eg.max(x), eg.min(-eg.reshape(x, (n // 4, 4))), x.shape == (n,), n % 4 == 0, x.dtype.is_float


def padded(x):
    return -eg.max(x), eg.min(-eg.pad(eg.roll(eg.flip(x), 1, 0), (2, 3))[2:-3]), x.ndim == 1, x.dtype.is_float


@pytest.mark.parametrize("equation", [halves, in_fours, padded])
@pytest.mark.parametrize("sizes", [{}, {"n": 4096}])
def test_views_that_stay_inside_are_used(equation, sizes):
    assert fired(lambda x: -eg.max(x), eg.rule(equation), ("n" if sizes else 4096,), **sizes)


shifted = computed(lambda m, by: dataclasses.replace(m, index=(m.index[0] + by,)))


def past_the_end(x, m: Map):
    return view(x, m), view(x, shifted(m, 1))


def before_the_start(x, m: Map):
    return view(x, m), view(x, shifted(m, -2))


def wraps_too_late(x, m: Map):
    return view(x, m), view(x, shifted(m, m.index[0] % 7))


def shorter_source(x, m: Map):
    return view(x, m), view(x[:3], m)


def wider_clamp(x, picks, m: Map, n: Extent):
    return gather(x, picks, m, n), gather(x, picks, m, n + 1)


def moved_border(test: Expression, a, then: Map, b, otherwise: Map):
    return select(test, a, then, b, otherwise), select(test + 1, a, then, b, otherwise)


def swapped_sides(test: Expression, a, then: Map, b, otherwise: Map):
    return select(test, a, then, b, otherwise), view(b, otherwise)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("sizes", [{}, {"n": 1000}])
@pytest.mark.parametrize(
    ("equation", "function"),
    [
        *(
            (equation, lambda x, i: x[1:])
            for equation in (wraps_too_late, past_the_end, before_the_start, shorter_source)
        ),
        (wider_clamp, lambda x, i: eg.take(x, i)),
        *((equation, lambda x, i: eg.concat([x, -x])) for equation in (moved_border, swapped_sides)),
    ],
)
def test_no_rule_reads_outside_a_tensor(equation, function, sizes, check):
    with pytest.raises(eg.UnsoundRule, match="reads outside a tensor"):
        fired(function, eg.rule(check=check)(equation), ("n" if sizes else 1000,), [(5,), eg.int64], **sizes)


def test_a_read_that_leaves_only_between_the_ends_of_a_size_class_is_not_made():
    def sometimes(x, m: Map):
        n = x.shape[0]
        return view(x, m), view(x, shifted(m, (n - 600) % 512 // 511))

    with pytest.warns(RuntimeWarning, match="may read outside"):
        assert not fired(lambda x: x[1:], eg.rule(check=False)(sometimes), ("n",), n=599)


@pytest.mark.parametrize("extent", [lambda n: -n, lambda n: 7.5, lambda n: eg.Fusion().input("k", eg.int8).shape[0]])
def test_an_extent_must_be_a_size_of_the_match(extent):
    def equation(x, picks, m: Map, n: Extent):
        return gather(x, picks, m, n), gather(x, picks, m, computed(extent)(n))

    with pytest.raises(eg.UnsoundRule, match="extent"):
        fired(eg.take, eg.rule(check=False)(equation), (8,), [(5,), eg.int64])
