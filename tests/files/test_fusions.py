"""Fusion files: what they hold, and what is refused."""

import json
import time
from pathlib import Path

import numpy as np
import pytest

import egfuse as eg
from egfuse.graph.specialization import bind, declared_layouts
from egfuse.ir import limits

SAMPLE = Path(__file__).with_name("fusion_v1.json")
TEXT = SAMPLE.read_text(encoding="utf-8")


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "fusion.json").write_bytes(content if isinstance(content, bytes) else content.encode())
        return eg.load(tmp_path / "fusion.json")

    return load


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
        ('"i1 - 1"', '"i0 // (i1 + 1)"', "not a positive extent"),
        ('"i1 - 1"', '"n ** 99"', "not an index expression"),
        ('"i1 - 1"', '"0x10"', "not an index expression"),
        ('"i1 - 1"', '"4611686018427387904 * 4"', "does not fit 64 bits"),
        ('"argmax"', '"exp_sum"', "not a monoid"),
        ('"float32", "shape": [], "value"', '"float8_e4m3fn", "shape": [], "value"', "'-inf' is not a value"),
        ('"args": [0, 3]', '"args": [4, 3]', "no earlier node has the id 4"),
        ('"outputs": [', '"outputs": [' + "[" * 900 + "]" * 900 + ",", "an object is needed|nest too deep"),
        ('"split"', '"tile"', "not a step"),
        ('"strides": [1, 2]', '"strides": [0, 2]', "overlap"),
        ('"nodes": [', '"nodes": ' + "[" * 100_000, "nest too deep"),
    ],
    ids=lambda text: text[:24],
)
def test_damage_is_named(load, old, new, message):
    assert old in TEXT
    with pytest.raises(eg.Error, match=f"cannot load .*({message})"):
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
    for path in (0, None, "a\0b"):
        for use in (eg.load, eg.Fusion().save):
            with pytest.raises(eg.Error, match="not a path"):
                use(path)


def with_extent(text):
    return TEXT.replace('"nonnegative": "m*n - 2*((m*n) // 2)"', f'"nonnegative": "{text}"')


def with_steps(*steps):
    document = json.loads(TEXT)
    document["schedules"][0]["steps"] = [{"stage": 0, "action": action, "args": args} for action, *args in steps]
    return json.dumps(document)


BEYOND = {
    "at most 32 MiB": lambda: TEXT + " " * limits.MAX_FILE_BYTES,
    "'nodes' has at most 200,000": lambda: TEXT.replace('"nodes": [', '"nodes": [' + "0," * limits.MAX_ENTRIES),
    "'outputs' has at most 200,000": lambda: TEXT.replace('"outputs": [', '"outputs": [' + "0," * limits.MAX_ENTRIES),
    "at most 64 axes": lambda: TEXT.replace('"shape": [2],', f'"shape": {[1] * 65},'),
    r"at most 2\*\*62 elements": lambda: TEXT.replace('"shape": [], "value"', f'"shape": {[2**32] * 2}, "value"'),
    "at most 10,000 names": lambda: with_extent("n + " * 5_000_000 + "n"),
    "at most 50 deep": lambda: with_extent("min(m, 3*" * 51 + "n" + ")" * 51),
    "grows too much": lambda: with_extent("*".join(f"(a{k} + b{k})" for k in range(60))),
    "an expression has grown too intricate": lambda: with_extent("(" * 40 + "n" + " // 3)*(m + n)" * 40),
    "at most 64 steps": lambda: with_steps(*[("reorder", 1, 0)] * 65),
    "extents have grown too intricate": lambda: with_steps(*[("split", 1, 3), ("merge", 2, 1)] * 32),
    r"more than 2\*\*62 steps": lambda: with_steps(*[("split", 0, 2**31)] * 3),
}


@pytest.mark.parametrize("message", BEYOND)
def test_past_a_limit_the_refusal_is_quick(load, message):
    text, start = BEYOND[message](), time.process_time()
    with pytest.raises(eg.Error, match=message) as refusal:
        load(text)
    assert time.process_time() - start < 2 and len(str(refusal.value)) < 1000


def test_a_file_with_no_end_is_refused():
    with pytest.raises(eg.Error, match="at most 32 MiB"):
        eg.load("/dev/zero")
    with pytest.raises(eg.Error, match="at most 32 MiB"):
        eg.jit(abs, tuning="/dev/zero")


def test_the_manual_has_the_limits():
    page = (Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
    rows = {cells[1].strip(): cells[2] for line in page.splitlines() if len(cells := line.split("|")) == 4}
    for row, limit in {
        "a file": f"{limits.MAX_FILE_BYTES >> 20} MiB",
        "nodes, or entries of any other list": f"{limits.MAX_ENTRIES:,}",
        "axes of a tensor": limits.MAX_RANK,
        "an expression, multiplied out": f"{limits.MAX_LENGTH:,}",
        "`//`, `%` and `min` in one another": limits.MAX_DEPTH,
        "steps of a hand schedule": limits.MAX_STEPS,
    }.items():
        assert rows[row].startswith(f" {limit}")


def test_what_is_saved_at_the_limits_loads(tmp_path):
    fusion = eg.Fusion()
    fusion.output(eg.reshape(fusion.input([f"axis{k}" for k in range(limits.MAX_RANK)], eg.int8), -1))
    fusion.output(eg.concat([fusion.input(f"part{k}", eg.int8) for k in range(300)]))
    x = fusion.input("n", eg.int8)
    for _ in range(limits.MAX_DEPTH):
        x = x[1:]
    fusion.output(x)
    fusion.save(tmp_path / "f.json")
    assert eg.load(tmp_path / "f.json").roots == fusion.roots
    with pytest.raises(eg.Error, match=r"getitem.*test_fusions\.py.*at most 50 deep"):
        x[1:]


def test_what_would_not_load_is_not_saved(tmp_path):
    (path := tmp_path / "f.json").write_text(TEXT)
    fusion = eg.Fusion()
    fusion.input((), eg.int8, name="x" * limits.MAX_FILE_BYTES)
    with pytest.raises(eg.Error, match=r"cannot save .*at most 32 MiB"):
        fusion.save(path)
    assert path.read_text() == TEXT


def test_sizes_that_overflow_are_refused():
    fusion = eg.Fusion()
    x = fusion.input("n", eg.int8)
    with pytest.raises(eg.Error, match=r"at most 2\*\*62 elements"):
        eg.broadcast_to(x[0], (2**32, 2**32))
    fusion.output(eg.sum(eg.broadcast_to(x, x.shape * 4)))
    with pytest.raises(eg.Error, match=r"at most 2\*\*62 elements"):
        eg.compile(fusion)(np.ones(2**16, np.int8))


@pytest.mark.parametrize(
    "value", ["4611686018427387904*n", "4611686018427387904*n*i0", "i0 // (4611686018427387904*n)"]
)
def test_an_index_that_overflows_is_refused_unless_there_is_no_element(load, value):
    fusion = eg.Fusion()
    fusion.output(eg.arange(fusion.input(("m", "n"), eg.int8).shape[0]))
    loaded = load(fusion.to_json().replace('"value": "i0"', f'"value": "{value}"'))
    for run in (eg.compile(loaded), lambda x: eg.reference(loaded, x)):
        assert run(np.ones((0, 2), np.int8)).shape == (0,)
        with pytest.raises(eg.Error, match="may overflow"):
            run(np.ones((1, 2), np.int8))
