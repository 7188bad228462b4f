import html
import json
import os
import re
import shutil
import subprocess
from itertools import combinations, pairwise

import pytest

import egfuse as eg
from tests.founding import compiled, example
from tests.fuzz.generate import generate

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
        assert f"{kernel.estimate_us:,.1f} us, {kernel.traffic_bytes:,} bytes" in part
        assert re.findall(r"  schedule: (.*)", part) == kernel.schedule.splitlines()
        assert "runner-up" in part and "sum(" in part
    assert re.search(r"kernel 1 and kernel 2 are not one: \w", text)
    assert re.search(r"another form, .* without reduce_in_parts", text) and "reduce_in_parts (rfactor)" in text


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
    for first, second in pairwise(range(1, len(program.kernels) + 1)):
        assert f"kernel {first} and kernel {second} are not one: " in str(explanation)
    assert explanation.html().count("<article") == len(program.kernels)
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
    assert f"output {NAME} is a view of {NAME}" in seen["text"] and seen["nodes"][0]["title"].startswith(NAME)
