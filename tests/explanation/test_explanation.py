import html
import json
import os
import re
import shutil
import subprocess
from itertools import combinations, pairwise
from pathlib import Path

import pytest

import egfuse as eg
from tests.founding import compiled, example
from tests.fuzz.generate import generate
from tests.tune.subjects import centre, entry_for, saved

NAME = "é</style></title></pre></svg><img src=x onerror=alert(1)><script>\"'&amp; */ é"
CHROMIUM = shutil.which("chromium")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
# The page may run no script, so one outside its frame uses it and measures it.
PROBE = """
<script>onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect().toJSON();
  const style = element => frames[0].getComputedStyle(element);
  const hidden = all(".source pre").map(source => !source.checkVisibility());
  all("summary").forEach(summary => summary.click());
  document.body.textContent = JSON.stringify({
    hidden, text: page.body.innerText, tags: all("*").map(element => element.localName),
    sources: all(".source pre").filter(source => source.checkVisibility()).map(source => source.textContent),
    cards: all("article").map(card => style(card).borderLeftColor), drawing: box(all("svg")[0]),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    nodes: all(".node").map(node => ({
      title: node.querySelector("title").textContent, box: box(node.querySelector("rect")),
      colour: style(node.querySelector("rect")).stroke, labels: [...node.querySelectorAll("text")].map(box),
    })),
  });
}</script>
"""


@pytest.fixture(scope="module")
def backward():
    return compiled("layer_norm_backward", {"m": 2048, "n": 1024}, target="sm_90")[0]


def named(name):
    fusion = eg.Fusion()
    x = fusion.input((8, 8), eg.float32, name=name)
    fusion.output(x + 1, name=name)
    fusion.output(x.T, name=name)
    return eg.compile(fusion, target="sm_90")


def test_the_text_has_each_decision(backward):
    text = str(backward.explain())
    assert text.startswith("2 kernels for sm_90") and "__global__" not in text
    for kernel, part in zip(backward.kernels, re.split(r"\nkernel \d:", text)[1:], strict=True):
        costs = re.match(r" about (\S+) us, (\S+) x its floor of (\S+) us, (\S+) MB of memory traffic", part)
        us, ratio, floor_us, traffic = map(float, costs.groups())
        assert us == round(kernel.estimate_us, 1) and ratio == pytest.approx(us / floor_us, rel=0.05)
        assert traffic == pytest.approx(kernel.traffic_bytes / 1e6, rel=0.01)
        assert re.findall(r"  schedule: (.*)", part) == kernel.schedule.splitlines()
        assert "runner-up" in part and "sum(" in part
    assert re.search(r"kernel 1 and kernel 2 are not one: \w", text)
    name = re.search(r"without reduce_in_parts .*? at (%\d+)", text)
    assert re.search(rf"{name[1]}: float32\[1024\] = sum\(", text)
    differences = re.findall(r"another variant of the graph: about .* us, .* MB of memory traffic\n  (.*)", text)
    assert len(set(differences)) == len(differences) > 1
    assert all(re.match(r"\d kernels?, with(out)? \w+ for \[", difference) for difference in differences)
    assert "  reduce_in_parts (rfactor)\n    fold(a)\n      -> reduce(" in text and "fold(a, b)" not in text


def explained(function, shape=(6, 8), **options):
    fusion = eg.Fusion()
    fusion.output(function(fusion.input(shape, eg.float32, name="x")), name="y")
    return eg.compile(fusion, **{"target": "sim"} | options).explain()


def test_the_manual_shows_real_output():
    page = (Path(__file__).parents[2] / "docs/explain.md").read_text("utf-8")
    shown = re.search(r"```text\n(.*?)\n```", page, re.S)[1]
    exec(re.search(r"```python\n(.*?)\nprint", page, re.S)[1], names := {})
    pattern = ".*".join(map(re.escape, shown.split("...")))
    assert re.fullmatch(pattern, str(names["explanation"]), re.S), names["explanation"]


def test_sizes_are_in_megabytes_unless_tiny():
    text = str(explained(lambda x: eg.sum(x, axis=1), (1000, 500)))
    assert "input x: float32[1000, 500], 2.00 MB" in text and "reads x (2.00 MB); writes y (4,000 bytes)" in text


VIEWS = {
    "transpose": lambda x: x.T,
    "reshape": lambda x: eg.reshape(x, (4, 12)),
    "unsqueeze": lambda x: x[:, None],
    "squeeze": lambda x: eg.squeeze(x, 1),
    "broadcast": lambda x: eg.broadcast_to(x, (3, 6, 8)),
    "slice": lambda x: x[2, 1::2],
    "flip": lambda x: x[::-1],
    "roll": lambda x: eg.roll(x, 1, axis=0),
    "pad": lambda x: eg.pad(x, ((1, 0), (0, 0))),
    "concat": lambda x: eg.concat([x, x]),
    "slice + transpose": lambda x: x[:, ::2].T,
    "reshape + transpose": lambda x: eg.reshape(x, (8, 6)).T,
    "reshape + slice": lambda x: eg.reshape(x[1:5], (32,)),
    "flip + reshape": lambda x: eg.reshape(x, (48,))[::-1],
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_is_named_by_its_kind(kind):
    explanation = explained(VIEWS[kind], (6, 1) if kind == "squeeze" else (6, 8))
    assert f" = {kind} x[" in str(explanation) and f'<text y="16">{kind}' in explanation.html()


def test_a_users_rule_is_shown_by_its_equation_as_text():
    @eg.rule(numerics="fast")
    def exp_product(a, b):
        return eg.exp(a) * eg.exp(b), eg.exp(a + b), a.ndim < 3

    explanation = explained(lambda x: eg.exp(x) * eg.exp(-x * x), numerics="fast", rules=[exp_product])
    equation = str(exp_product.equations[0])
    assert "<" in equation and f"exp_product (user)\n    {equation}" in str(explanation)
    assert f"<code>{html.escape(equation)}</code>" in explanation.html()


def test_the_title_says_when_tuning_applied_in_part(tmp_path):
    changed = centre()
    changed.output(eg.max(changed.input((7, 9), eg.float64), axis=1))
    explanation = eg.compile(changed, target="cpu", tuning=saved(tmp_path, entry_for(centre()))).explain()
    assert re.match(r"\d kernels? for .*, tuned in part: ", str(explanation))
    assert ", tuned in part</h1>" in explanation.html()


def test_equal_layers_are_shown_once():
    def layers(x):
        for _ in range(12):
            x = eg.tanh(x - eg.mean(x, axis=0))
            x = x - eg.mean(x, axis=1, keepdims=True)
        return x

    explanation = explained(layers, (2048, 768), target="sm_90")
    text, page = explanation.text(source=True), explanation.html()
    kernels, repeats = int(text.split()[0]), len(re.findall(r"\nkernel \d+: the code of kernel \d, for %", text))
    assert kernels >= 12 and kernels - repeats == text.count("__global__") == page.count("__global__") <= 6
    assert text.count("are not one") <= 12 and "more like these" in page


def test_the_text_says_which_sizes_a_plan_is_for():
    text = str(eg.compile(example("rfactor")["fusion"], target="sim").specialize(m=1, n=1024).explain())
    assert "for m = 1\n" in text and "for n from 528 to 1,024 in steps of 16, which it writes as 16*n" in text


def test_a_name_cannot_drive_the_terminal():
    text = named("a\x1b[2J\nb\ud800").explain().text(source=True)
    assert "a\\x1b[2J\\nb\\ud800" in text and "\x1b" not in text


@pytest.mark.parametrize("seed", range(6, 18))
def test_any_fusion_is_explained_with_a_reason_for_each_boundary(seed):
    case = generate(seed)
    program = eg.compile(case.fusion, target="sim").specialize(**case.sizes)
    explanation = program.explain()
    codes = [(kernel.source, kernel.schedule) for kernel in program.kernels]
    pairs = re.findall(r"kernel (\d+) and kernel (\d+) are not one: \w", str(explanation))
    assert set(pairwise(codes)) <= {(codes[int(a) - 1], codes[int(b) - 1]) for a, b in pairs}
    assert explanation.html().count("<article") == len(set(codes))
    assert explanation.html().count('class="node output') == len(case.fusion.results)


def test_a_notebook_gets_the_page_in_a_frame():
    explanation = named(NAME).explain()
    (page,) = re.fullmatch(r'<iframe sandbox [^<>]* srcdoc="([^"<>]*)"></iframe>', explanation._repr_html_()).groups()
    assert html.unescape(page) == explanation.html()


@pytest.fixture
def browse(tmp_path):
    if CHROMIUM is None:
        pytest.skip("needs chromium")

    def seen(program, width):
        program.explain().save(tmp_path / "plan.html")
        page = html.escape((tmp_path / "plan.html").read_text("utf-8"))
        (tmp_path / "probe.html").write_text(f'{PROBE}<iframe width={width} height=900 srcdoc="{page}"></iframe>')
        flags = [*FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
        command = [CHROMIUM, *flags, (tmp_path / "probe.html").as_uri()]
        shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
        return json.loads(html.unescape(re.search(r"<body>(.*)</body>", shown, re.S)[1]))

    return seen


def is_inside(inner, outer):
    return all(outer[a] <= inner[a] and inner[b] <= outer[b] for a, b in (("left", "right"), ("top", "bottom")))


def test_the_page_in_a_browser(browse, backward):
    seen = browse(backward, 1300)
    assert seen["hidden"] == [True, True] and seen["sources"] == [kernel.source for kernel in backward.kernels]
    assert all(kernel.schedule in seen["text"] for kernel in backward.kernels)
    assert "reduce_in_parts" in seen["text"] and "WHY KERNELS ARE NOT ONE" in seen["text"]
    assert len(set(seen["cards"])) == 2 and seen["overflow"] == 0
    for number, colour in enumerate(seen["cards"], 1):
        assert {node["colour"] for node in seen["nodes"] if f"\nin kernel {number}" in node["title"]} == {colour}
    for node in seen["nodes"]:
        assert is_inside(node["box"], seen["drawing"]) and all(is_inside(x, node["box"]) for x in node["labels"])
    for a, b in combinations([node["box"] for node in seen["nodes"]], 2):
        assert a["right"] < b["left"] or b["right"] < a["left"] or a["bottom"] < b["top"] or b["bottom"] < a["top"]


def test_names_stay_text_in_a_narrow_browser(browse):
    seen = browse(named(NAME), 400)
    assert not {"script", "img", "link", "iframe"} & set(seen["tags"]) and seen["overflow"] == 0
    assert f"output {NAME} is a view of {NAME} (transpose)" in seen["text"] and seen["nodes"][0]["title"].startswith(
        NAME
    )
