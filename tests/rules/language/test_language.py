import ast
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import egfuse as eg
from egfuse.ir.ops import PUBLIC_OPS
from egfuse.ir.reference import evaluate_term
from egfuse.ir.terms import Input, Pointwise, Term, Type
from egfuse.rules import Axis, Binary, Constant, Extent, positive, used_once
from egfuse.rules.catalog import select_rules
from egfuse.rules.check.values import special_values
from egfuse.rules.language.ranges import kind_of, range_of
from egfuse.rules.language.variables import AnyTensor
from tests.rules.graphs import assert_sound, heads, proves, saturated


@eg.rule(numerics="fast", family="exponentials")
def exp_product(a, b):
    return eg.exp(a) * eg.exp(b), eg.exp(a + b)


def exponentials(x, y):
    return eg.exp(x) * eg.exp(y), eg.exp(x + y)


def test_rule_applies_in_its_mode_and_family():
    options = {"rules": [exp_product], "numerics": "fast"}
    assert proves(exponentials, (3, 4), (3, 4), **options)
    assert not proves(exponentials, (3, 4), (3, 4), rules=[exp_product])
    for name in "exponentials", "exp_product":
        assert not proves(exponentials, (3, 4), (3, 4), without=[name], **options)


@pytest.mark.parametrize("both", [False, True])
def test_direction(both):
    rule = eg.rule(numerics="fast", both=both)(exp_product.function)
    egraph = saturated(lambda x: eg.exp(x + -x), (4,), rules=[rule], numerics="fast")
    assert (Pointwise("multiply") in heads(egraph, Pointwise)) == both


@pytest.mark.parametrize("preferred", [False, True])
def test_preferred(preferred):
    rule = eg.rule(preferred=preferred)(lambda x: (x + x, x * 2))
    egraph = saturated(lambda x: x + x, (4,), rules=[rule])
    assert [node.preferred for node in egraph.classes[egraph.roots[0]].nodes] == [False, preferred]


@eg.rule
def in_fours(x, axis: Axis, n: Extent):
    halves = eg.maximum(eg.max(x[:, : n // 2], axis=axis), eg.max(x[:, n // 2 :], axis=axis))
    return eg.max(x, axis=axis), halves, x.ndim == 2, axis == 1, x.shape[axis] == n, n % 4 == 0, x.dtype == eg.float32


@pytest.mark.parametrize(
    ("x", "fires"),
    [((3, 8), True), ((3, 6), False), ((3, 8, 4), False), ([(3, 8), eg.int32], False), ((3, "n"), False)],
)
def test_conditions(x, fires):
    egraph = saturated(lambda x: eg.max(x, axis=1), x, rules=[in_fours], **({"n": 7} if "n" in x else {}))
    assert ("in_fours" in dict(egraph.fired)) == fires


def test_value_ranges_follow_the_graph():
    rule = eg.rule(lambda x: (abs(x), x, positive(x)))
    for inner, holds in (lambda x: eg.exp(x) + 1e-5, True), (eg.exp, False), (lambda x: x + 1, False):
        assert proves(lambda x, inner=inner: (abs(inner(x)), inner(x)), (4,), rules=[rule]) == holds


@pytest.mark.parametrize("op", [op for op in PUBLIC_OPS if op.monotonic], ids=lambda op: op.name)
def test_value_ranges_hold_every_result(op):
    for dtype in (eg.float32, eg.float16):
        values, type = special_values(dtype), Type((), (dtype,))
        operands = [grid.ravel() for grid in np.meshgrid(*[values] * op.arity)]
        term = Term(Pointwise(op.name), *[Term(Input(0, operands[0].shape, dtype))] * op.arity)
        found = {tuple(map(kind_of, case)) for case in zip(evaluate_term(term, operands, {}), *operands, strict=True)}
        for result, *kinds in found:
            assert result in range_of(term.head, type, [(frozenset([kind]), type) for kind in kinds]), kinds


def test_used_once():
    @eg.rule
    def lone(x):
        return -(size := abs(x)), eg.copysign(x, -1), used_once(size)

    assert "lone" in dict(saturated(lambda x: -abs(x), (4,), rules=[lone]).fired)
    assert "lone" not in dict(saturated(lambda x: -abs(x) + abs(x), (4,), rules=[lone]).fired)


def test_numbers_match_only_their_value():
    rule = eg.rule(lambda x: (x * 0.5, x / 2))
    assert proves(lambda x: (eg.exp(x * 0.5), eg.exp(x / 2)), (4,), rules=[rule], without="arith")
    assert not saturated(lambda x: x * 0, [(4,), eg.int32], rules=[rule]).fired


def test_ufuncs_stand_for_the_array_functions():
    rule = eg.rule(lambda x: (np.float32(2) * np.abs(-x), np.add(np.abs(x), np.abs(x)), x.dtype == eg.float32))
    assert proves(lambda x: (2 * eg.abs(-x), eg.abs(x) + eg.abs(x)), (4,), rules=[rule], without="arith")


def unbound(x, y):
    return -x, y


def unbound_extent(x, n: Extent):
    return -x, -x, n > 2


def tensor_as_axis(x, axis):
    return eg.max(-x, axis=axis), -eg.min(x, axis=axis)


def numpy_function(x):
    return np.max(-x), -np.min(x)


def torch_function(x):
    return torch.abs(-x), torch.abs(x)


def changes_shape(x):
    return eg.sum(x, axis=0), x


def changes_dtype(x):
    return eg.exp(x), eg.exp(x) > 0


def branches(x):
    return -x, (x if x.ndim == 2 else -x)


def bare(x):
    return x, x * 1


def no_op(x):
    return eg.positive(x), x * 1


def never_built(x):
    return eg.permute_dims(x, (0, 0)), x


def hidden_extent(x, n: Extent):
    return eg.roll(-x, n, axis=0), -eg.roll(x, n, axis=0)


def shape_alone(x, y):
    return eg.reshape(x, y.shape), x


def method(x):
    return x.sum(), x


def one_side(x):
    return -x


def wrong_arity(op: Binary, x):
    return op(x), x


def wrong_annotation(x: int):
    return -x, x


def elementwise_condition(x):
    return abs(x), x, x > 0


def writes(x, y):
    return eg.assign(x, y), y


def from_a_fusion(x):
    return -x, eg.clip(-x, eg.Fusion().input((), eg.float32))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unbound, "`y` is unbound"),
        (unbound_extent, "`n` is unbound"),
        (tensor_as_axis, "annotate it with `Axis`"),
        (numpy_function, r"write egfuse.max\("),
        (torch_function, r"write egfuse.abs\("),
        (changes_shape, r"changes the shape .*, where `x` is \[\d"),
        (changes_dtype, "changes the dtype"),
        (branches, "not known until the rule matches"),
        (bare, "must apply an op"),
        (no_op, "holds no op"),
        (never_built, "could not be built"),
        (hidden_extent, "cannot tell what `n` is"),
        (shape_alone, "`y` is unbound"),
        (method, r"write `eg.sum\(x\)`"),
        (one_side, "must return"),
        (wrong_arity, "cannot take 1 operands"),
        (wrong_annotation, "annotation of `x`"),
        (elementwise_condition, "no condition"),
        (writes, "writes to an input"),
        (from_a_fusion, "belongs to a fusion"),
    ],
)
def test_bad_rule_is_an_error_at_its_line(function, message):
    line = function.__code__.co_firstlineno
    with pytest.raises(eg.Error, match=f"rule {function.__name__} at test_language.py:{line}: .*{message}"):
        eg.rule(function)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("default", (), ["peal"]), "'peal'.*peel"),
        (("quick",), "numerics"),
        (("default", [unbound]), "not a rule"),
        (("default", "missing.py"), "no file"),
    ],
)
def test_bad_selection(arguments, message):
    with pytest.raises(eg.Error, match=message):
        select_rules(*arguments)


def doubles(x):
    return eg.exp(x), eg.exp(-(-x - 1) - 1)


def spreads(a, b, c):
    yield a + b, b + a
    yield a + b + c, a + (b + c)


@pytest.mark.parametrize("function", [doubles, spreads])
def test_endless_rule_is_stopped_and_named(function):
    rule = eg.rule(numerics="fast")(function)
    with pytest.warns(RuntimeWarning, match=f"rule {function.__name__} at test_language.py"):
        egraph = saturated(lambda *xs: eg.exp(sum(xs[1:], xs[0])), *[(3,)] * 12, rules=[rule], numerics="fast")
    assert_sound(egraph, np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32), {})


def test_names_never_reach_egglog():
    def function(x):
        return x + x, x * 2

    function.__name__ = 'a") (panic "b'
    twins = [eg.rule(function), eg.rule(function)]
    assert proves(lambda x: (x + x, x * 2), (4,), rules=twins)


def test_fingerprint_follows_meaning():
    def scaled(factor=2, limit=3, **options):
        def function(x, c: Constant):
            return x * c, x * factor, c.value < limit

        return eg.rule(**options)(function).fingerprint

    variants = [scaled(), scaled(factor=3), scaled(limit=4), scaled(preferred=True), scaled(numerics="fast")]
    assert len(set(variants)) == len(variants)
    assert scaled() == scaled()


def test_show_gives_the_equation_and_its_query():
    assert "exp(a) * exp(b) -> exp(a + b)" in exp_product.show()
    assert 'HasPointwise2 class4 "multiply"' in exp_product.show()


@pytest.mark.parametrize(
    "text",
    ["x - (y - x) * 2", "(-x) ** 2 + -x ** -y.size", "(x < y) == (y > 1)", "(x + y)[..., 1:, ::2] / (x.size - 1)"],
)
def test_a_pattern_prints_as_python(text):
    printed = repr(eval(text, {"x": AnyTensor("x"), "y": AnyTensor("y")}))
    assert ast.dump(ast.parse(printed)) == ast.dump(ast.parse(re.sub(r"(.)\.size", r"size(\1.shape)", text)))


SOURCE = "import egfuse as eg\n\n@eg.rule\ndef twice(x: eg.Tensor):\n    return x + x, x * 2\n"


def test_rules_from_a_file(tmp_path):
    (tmp_path / "mine.py").write_bytes(b"\xef\xbb\xbf" + SOURCE.replace("\n", "\r\n").encode())
    assert proves(lambda x: (x + x, x * 2), (4,), rules=[tmp_path / "mine.py"])


def test_rules_from_an_entry_point(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[egfuse.rules]\nmine = mine\n")
    program = "from egfuse.rules.catalog import select_rules; print(select_rules('strict')[-1].name)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "twice\n"


def test_kept_axes_match_through_pointwise_work():
    def normalised(x, axis):
        return x * eg.rsqrt(eg.mean(x * x, axis=axis, keepdims=True) + 0.25)

    @eg.rule
    def negated(x, axis: Axis):
        return normalised(x, axis), -x * -eg.rsqrt(eg.mean(x * x, axis=axis, keepdims=True) + 0.25), x.dtype.is_float

    egraph = saturated(lambda x: normalised(x, 1), (3, 5), rules=[negated])
    assert "negated" in dict(egraph.fired)
    assert_sound(egraph, [np.arange(15, dtype=np.float32).reshape(3, 5)], {})
    eg.check_rule(negated)
