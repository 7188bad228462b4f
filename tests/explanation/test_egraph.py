import os
import subprocess
import sys
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pytest
from egglog import bindings

import egfuse as eg
from egfuse.cli import main
from egfuse.rules import Axis, positive, present
from tests.fuzz.generate import generate

NAME = 'é</text></svg><script>")\\\n(panic "ran") ; &amp;\x1b\udc80'
SVG = "{http://www.w3.org/2000/svg}"


def traced(function, shape=(4, 6), dtype=eg.float32, names=("x", "y")):
    fusion = eg.Fusion()
    inputs = [fusion.input(shape, dtype, name=name) for name in names]
    fusion.output(function(*inputs), name="result")
    return fusion


def why_not(rule, function, **options):
    return eg.saturate(traced(function), rules=[rule], **options).why_not(rule)


def run_egglog(text):
    egraph = bindings.EGraph()
    return egraph.run_program(*egraph.parse_program(text))


@pytest.mark.parametrize("shape", [(4, 6), ("m", "n"), (0, 6)])
def test_any_two_tensors_can_be_compared(shape):
    fusion = eg.Fusion()
    x, y = fusion.input(shape, eg.float32), fusion.input(shape, eg.float32)
    fusion.output(eg.exp(x / 8) + y)
    saved, egraph = fusion.to_json(), eg.saturate(fusion)
    assert egraph.equal(x, x) and egraph.equal(x / 8, x * 0.125) and egraph.equal(y.T.T, y)
    assert egraph.equal(eg.tanh(y / 4), eg.tanh(y * 0.25))  # no output needs either
    assert not egraph.equal(x, y) and not egraph.equal(x, x.T)
    assert 0 in shape or not egraph.equal(x / 8, x * 0.25)
    assert fusion.to_json() == saved


def test_options_and_sizes_decide_what_is_equal():
    fusion = traced(lambda x, y: eg.exp(x / 3), ("n",))
    x, _ = fusion.inputs
    assert eg.saturate(fusion).equal(x / 3, x * (1 / 3))
    assert not eg.saturate(fusion, numerics="strict").equal(x / 3, x * (1 / 3))
    assert not eg.saturate(fusion, without=["arith"]).equal(x / 3, x * (1 / 3))
    assert not eg.saturate(exact := traced(lambda x, y: x / 3)).equal(*exact.outputs, exact.inputs[0] * (1 / 3))
    assert eg.saturate(fusion, sizes={"n": 1}).equal(eg.flip(x), x) and not eg.saturate(fusion).equal(eg.flip(x), x)


def test_tensors_beside_a_checked_update_are_found():
    fusion = eg.Fusion()
    state, table = fusion.input((3,), eg.float32), fusion.input((9,), eg.float32)
    fusion.output(new := state + table[fusion.input((3,), eg.int64)] * 1, into=state)
    egraph = eg.saturate(fusion)
    assert egraph.equal(new, state + table[fusion.inputs[2]]) and not egraph.equal(new, state)


def test_forms_are_expressions_with_the_value_of_the_tensor():
    fusion = traced(lambda x, y: eg.exp(x / 8) - (y * 1 - x) ** 2)
    forms = eg.saturate(fusion).forms(fusion.outputs[0])
    assert any("exp(x / 8)" in form for form in forms) and any("exp(x * 0.125)" in form for form in forms)
    x, y = np.random.default_rng(0).standard_normal((2, 4, 6), np.float32)
    for form in forms:
        np.testing.assert_allclose(eval(form, vars(np) | {"x": x, "y": y}), eg.reference(fusion, x, y), rtol=1e-5)


def test_a_long_chain_that_shares_every_value_stays_short(tmp_path):
    def chain(x, y):
        for _ in range(600):
            x = eg.sin(x) * x
        return x

    fusion = traced(chain)
    egraph = eg.saturate(fusion)
    assert all(len(form) < 400 and "#" in form for form in egraph.forms(fusion.outputs[0]))
    egraph.save(tmp_path / "chain.svg")
    assert (tmp_path / "chain.svg").stat().st_size < 2000 * 1200


@eg.rule(numerics="fast")
def exp_product(a, b):
    return eg.exp(a) * eg.exp(b), eg.exp(a + b)


@eg.rule
def halves(a):
    return a + a, a * 2, a.ndim == 2, a.dtype == eg.float64


@eg.rule(check=False)
def absolute(a):
    return abs(a), a, positive(a), a.dtype.is_float


@eg.rule
def with_context(a, axis: Axis):
    return eg.min(a, axis=axis), -eg.max(-a, axis=axis), present(eg.sin(a)), a.dtype.is_float


@pytest.mark.parametrize(
    ("rule", "function", "words"),
    [
        (exp_product, lambda x, y: eg.exp(x) * eg.tanh(y), ["`exp(x) * tanh(y)`", "needs `exp`", "has `tanh(y)`"]),
        (exp_product, lambda x, y: eg.tanh(x) * eg.exp(y), ["needs `exp`", "has `tanh(x)`"]),
        (exp_product, lambda x, y: eg.exp(x) + eg.exp(y), ["needs `multiply`", "has `exp(x) + exp(y)`"]),
        (exp_product, lambda x, y: x - y, ["needs `multiply`", "does not have"]),
        (halves, lambda x, y: x + y, ["one tensor where the graph has two"]),
        (halves, lambda x, y: x + x, ["`x + x`", "a: float32[4, 6]", "float64"]),
        (absolute, lambda x, y: abs(x), ["`abs(x)`", "positive(a)"]),
        (with_context, lambda x, y: eg.min(x, axis=0), ["`min(x, axis=0)`", "present"]),
    ],
)
def test_why_not_names_the_op_or_the_condition(rule, function, words):
    why = why_not(rule, function, numerics="fast")
    assert "did not fire" in why and "ndim" not in why and all(word in why for word in words), why


def test_why_not_takes_the_nearest_match():
    why = why_not(halves, lambda x, y: (y[0] + y[0]) * (x + x) + x)
    assert "`x + x`" in why and "float64" in why


def test_why_not_names_the_mode_and_what_was_left_out():
    def product(x, y):
        return eg.exp(x) * eg.exp(y)

    assert "numerics='fast'" in why_not(exp_product, product)
    assert "without=" in why_not(exp_product, product, numerics="fast", without="user")
    assert "fired once, at `exp(x) * exp(y)`" in why_not(exp_product, product, numerics="fast")
    assert "numerics='default'" in eg.saturate(traced(product), numerics="strict").why_not("online_softmax")


def test_why_not_names_a_limit():
    @eg.rule(check=False)
    def growing(a):
        return eg.sin(a), eg.sin(eg.cos(a))

    assert "the limit of 8 rewrites of one class" in why_not(growing, lambda x, y: eg.sin(x))


def test_a_rule_that_fired_says_where_it_did_not():
    why = why_not(absolute, lambda x, y: abs(eg.exp(x) + 1) + abs(y))
    assert "fired once, at `abs(exp(x) + 1)`" in why and "did not: at `abs(y)`" in why


@pytest.mark.parametrize("seed", range(6))
def test_every_question_has_an_answer_on_a_random_fusion(seed, tmp_path):
    fusion = generate(seed).fusion
    egraph = eg.saturate(fusion)
    assert all(egraph.forms(output) for output in fusion.outputs)
    assert all(egraph.why_not(family).startswith("rule ") for family in ("view", "gather", "reduce", "arith"))
    egraph.save(tmp_path / "e.egg"), egraph.save(tmp_path / "e.svg")
    assert len(run_egglog((tmp_path / "e.egg").read_text("utf-8"))) == len(fusion.outputs)
    assert ElementTree.parse(tmp_path / "e.svg").getroot().tag == f"{SVG}svg"


def test_egglog_builds_the_same_classes(tmp_path):
    fusion = traced(lambda x, y: eg.floor(x / 3) + eg.exp(y / 8), names=(NAME, "y"))
    fusion.output(fusion.inputs[0] * 1, name=NAME)
    eg.saturate(fusion).save(tmp_path / "e.egg")
    text = (tmp_path / "e.egg").read_text("utf-8")
    _, second = run_egglog(text)
    assert str(second).startswith('(Input "0"')
    y, eighth = '(Input "1" "y")', '(Full "0.125" "float32[4, 6]")'
    run_egglog(f'{text} (check (= (Divide {y} (Full "8.0" "float32[4, 6]")) (Multiply {y} {eighth})))')
    classes = [line.split()[1] for line in text.splitlines() if line.startswith("(let")]
    run_egglog(text + "".join(f"(check (!= {a} {b}))" for a in classes for b in classes if a < b))


@pytest.mark.parametrize("suffix", ["svg", "html"])
def test_the_picture_has_each_node_and_keeps_text_as_text(suffix, tmp_path):
    fusion = traced(lambda x, y: x / 8 + y, names=("x", NAME))
    fusion.output(fusion.inputs[0] / 8, name=NAME)
    eg.saturate(fusion).save(path := tmp_path / f"e.{suffix}")
    text = path.read_text("utf-8")
    root = ElementTree.fromstring(text[text.index("<svg") :])
    tags = {element.tag.removeprefix(SVG) for element in root.iter()}
    assert tags == {"svg", "style", "path", "g", "title", "rect", "text", "tspan"} and "<script>" in unescape(text)
    boxes = [["".join(line.itertext()) for line in box.iter(f"{SVG}text")] for box in root.iter(f"{SVG}g")]
    assert ["x / 8", "x * 0.125  divide_by_power_of_two"] in [lines[1:] for lines in boxes]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    egraph = eg.saturate(traced(lambda x, y: x + y))
    (path := tmp_path / "e.svg").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(eg.Error, match="No space"):
        egraph.save(path)
    assert path.read_text() == "old" and list(tmp_path.glob("*e*.*")) == [path]


def test_bad_input(tmp_path):
    fusion = traced(lambda x, y: x + y, ("n",))
    egraph, x, foreign = eg.saturate(fusion), fusion.inputs[0], traced(lambda x, y: x + y, ("n",)).inputs[0]
    for call, words in [
        (lambda: egraph.equal(x, foreign), "another fusion"),
        (lambda: egraph.forms(foreign), "another fusion"),
        (lambda: egraph.equal(x, 3), "not int"),
        (lambda: egraph.why_not("online_softmx"), "did you mean 'online_softmax'"),
        (lambda: egraph.why_not(halves), "no rule 'halves'.* rules="),
        (lambda: egraph.why_not(abs), "a rule or the name of one"),
        (lambda: egraph.save(tmp_path / "e.png"), r"\.svg .* \.egg"),
        (lambda: egraph.save(None), r"\.svg"),
        (lambda: egraph.save(tmp_path / "missing" / "e.svg"), "No such file"),
        (lambda: eg.saturate(abs), "takes a Fusion"),
        (lambda: eg.saturate(fusion, numeric="fast"), "no option 'numeric'"),
        (lambda: eg.saturate(fusion, sizes={"m": 3}), "'m'"),
        (lambda: eg.saturate(fusion, sizes={"n": -1}), "cannot be -1"),
        (lambda: eg.saturate(fusion, sizes=3), "sizes must be"),
    ]:
        with pytest.raises(eg.Error, match=words):
            call()
    assert not list(tmp_path.glob("e.*"))


def test_an_explanation_tells_what_came_of_each_rule():
    @eg.rule(check=False)
    def merging(a):  # it makes no node
        return eg.asinh(eg.sinh(a)), a

    @eg.rule(check=False)
    def costly(a):
        return eg.tan(a), eg.sin(eg.sin(a)) / eg.cos(eg.cos(a))

    fusion = traced(lambda x, y: eg.exp(x) * eg.exp(y) + eg.asinh(eg.sinh(y)) * eg.tan(x + x))
    rules = [exp_product, merging, costly, halves, absolute]
    explanation = eg.compile(fusion, target="sim", numerics="fast", rules=rules, without="absolute").explain()
    for text in str(explanation), explanation.html():
        assert "exp_product: fired and chosen" in text and "merging: fired and chosen" in text
        assert "costly: fired and not chosen" in text
        assert "halves: not fired: at `x + x`" in text and "absolute: not fired: without=" in text
    assert "your rules" not in str(eg.compile(fusion, target="sim").explain())


def test_the_command_line_reaches_all_of_it(tmp_path, monkeypatch, capsys):
    def explain(line, status=0):
        assert main(["explain", *line.split()]) == status
        return capsys.readouterr()[status]

    monkeypatch.chdir(tmp_path)
    fusion = traced(lambda x, y: x / 8, ("n",))
    fusion.output(eg.flip(fusion.inputs[0]), name="flipped")
    fusion.save("f.json")
    (tmp_path / "f.py").write_text(
        "import numpy as np, egfuse as eg\n"
        "f = eg.jit(lambda x, s: (x + x) * s)\n"
        "def example_arguments(n=8): return np.ones(n, np.float32), 0.5\n"
        "@eg.rule\ndef halves(a): return a + a, a * 2, a.dtype == eg.float64\n"
    )
    assert explain("f.json --forms result") == "x / 8\nx * 0.125\n"
    assert explain("f.json --equal x flipped") == "not shown to be equal\n"
    assert explain("f.json --equal x flipped --size n=1") == "equal\n"
    assert "float64" in explain("f.py --rules f.py --why-not halves --size n=5")
    assert explain("f.json --egraph e.egg") == "wrote e.egg\n" and run_egglog((tmp_path / "e.egg").read_text())
    assert "it has x, y, result, flipped" in explain("f.json --forms z", 1)
    assert "no rule 'nothing'" in explain("f.json --why-not nothing", 1)
    assert "--html" in explain("f.json --forms x --html p.html", 1)


def test_compiling_imports_none_of_it():
    script = (
        "import sys, egfuse as eg; f = eg.Fusion(); f.output(f.input((8,), eg.float32) / 8);"
        "eg.compile(f, target='sim'); assert not [name for name in sys.modules if 'explanation.' in name]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_nearest_op_may_have_another_number_of_operands():
    @eg.rule(numerics="fast")
    def logistic(x):
        return 1 / (1 + eg.exp(-x)), eg.sigmoid(x)

    fusion = eg.Fusion()
    fusion.output(eg.reciprocal(eg.exp(fusion.input((4,), eg.float32, name="x") * -1) + 1))
    said = eg.saturate(fusion, numerics="fast", rules=[logistic]).why_not(logistic)
    assert said.endswith("needs `divide` where the graph has `reciprocal(exp(x * -1) + 1)`")
