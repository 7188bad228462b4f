import json
from pathlib import Path

import numpy as np
import pytest

import egfuse as eg
from egfuse.graph.variants import bind, declared_layouts, specialize

SAMPLE = Path(__file__).with_name("version1.json")
TEXT = SAMPLE.read_text(encoding="utf-8")
X = np.array([[1, 5, 2], [9, 0, 4]], np.float32)
ARGUMENTS = X, np.array([-1, 0]), 2.0


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "fusion.json").write_bytes(content if isinstance(content, bytes) else content.encode())
        return eg.load(tmp_path / "fusion.json")

    return load


def test_the_sample_of_version_1():
    fusion = eg.load(SAMPLE)
    best, total, halves = eg.reference(fusion, *ARGUMENTS)
    assert (best.tolist(), total, halves.tolist()) == ([3, 2], 42, X.tolist())
    assert fusion.to_json() == TEXT
    assert len(specialize(fusion, bind(fusion, declared_layouts(fusion, m=4, n=9))[0]).pins[0].stages) == 2
    with pytest.raises(eg.Error, match="out of range"):
        eg.reference(fusion, X, np.array([2, 0]), 1)
    with pytest.raises(eg.Error, match="do not fill"):
        eg.reference(fusion, X[:1], np.array([0, 0]), 1)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps(json.loads(TEXT), sort_keys=True),
    ],
    ids=["crlf", "bom", "utf-16", "key-order"],
)
def test_other_spellings_read_the_same(load, content):
    assert load(content).to_json() == TEXT


def test_constants_and_names_survive(load):
    fusion, name = eg.Fusion(), 'é"\\\n*/'
    fusion.input((), eg.int8, name=name)
    for dtype in (eg.float8_e4m3fn, eg.float16, eg.bfloat16, eg.float32, eg.float64):
        for value in (0.1, -0.0, 1e-7, np.inf, -np.inf, np.nan, -np.nan):
            fusion.output(eg.full((), value, dtype=dtype))
    fusion.output(eg.full((), -(2**63)))
    loaded = load(fusion.to_json())
    assert loaded.roots == fusion.roots and loaded.arguments[0].name == name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2.*upgrade"),
        ('"version": 1', '"version": 1, "version": 1', "twice"),
        ('"version": 1', '"version": 1, "extra": 1', "'extra' does not belong"),
        ("egfuse fusion", "other", 'lacks "format"'),
        ("\n}", "", "not valid JSON"),
        ('"multiply"', '"unsigned_quotient"', r"nodes\[\d+\]: 'unsigned_quotient' is not an op"),
        ('"multiply"', '"bitwise_and"', "needs one bool or int"),
        ('"id": 1,', '"id": 0,', "taken"),
        ('"args": [0, ', '"args": [99, ', "no earlier node"),
        ('"-inf"', "1e99", "not a value of dtype float32"),
        ('"i1 - 1"', '"__import__(os)"', "not an index expression"),
        ('"i1 - 1"', '"i7"', "no coordinate i7"),
        ('"i1 - 1"', '"i1 // 0"', "not a positive extent"),
        ('"i1 - 1"', f'"{"(" * 500}1"', "nests"),
        ('"split"', '"tile"', "not a step"),
        ('"strides": [1, 2]', '"strides": [0, 2]', "overlap"),
        ('"nodes": [', '"nodes": ' + "[" * 100_000, "nest too deep"),
    ],
    ids=lambda text: text[:24],
)
def test_damage_is_named(load, old, new, message):
    assert old in TEXT
    with pytest.raises(eg.Error, match=f"cannot load .*{message}"):
        load(TEXT.replace(old, new, 1))


def test_a_map_out_of_range_never_runs(load):
    fusion = eg.Fusion()
    fusion.output(fusion.input(4, eg.float32)[1:])
    with pytest.raises(eg.Error, match="from 2 to 4, along an axis of extent 4"):
        load(fusion.to_json().replace("i0 + 1", "i0 + 2"))
    symbolic = load(TEXT.replace('"condition": "i1 - 1"', '"condition": "i1"'))
    with pytest.raises(eg.Error, match="runs from -1"):
        bind(symbolic.copy(), declared_layouts(symbolic, m=2, n=3))


def test_missing_files(tmp_path):
    with pytest.raises(eg.Error, match="cannot load"):
        eg.load(tmp_path / "absent.json")
    with pytest.raises(eg.Error, match="cannot save"):
        eg.Fusion().save(tmp_path / "absent" / "fusion.json")
