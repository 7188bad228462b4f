"""A sample of each version of each format. Users have such files, so a sample is never changed: add another."""

import json
import math
import warnings
from pathlib import Path

import numpy as np
import pytest

import egfuse as eg
from egfuse.compiler.tuning.file import load_tuning, tuning_json
from egfuse.runtime.targets import target_named
from egfuse.tune.builds import planner_of
from tests.tune.subjects import subject_of

FOLDER = Path(__file__).parent
FUSIONS = [FOLDER / "fusion_v1.json", FOLDER / "fusion_v1_ops.json"]
TUNINGS = [FOLDER / "tuning_v1.json", FOLDER / "tuning_v2.json"]


def run(fusion, how, *arguments):
    return eg.reference(fusion, *arguments) if how == "reference" else eg.compile(fusion, target=how)(*arguments)


@pytest.mark.parametrize("how", ["reference", "cpu"])
def test_views_gathers_checks_and_constraints_of_version_1(how):
    fusion, x = eg.load(FUSIONS[0]), np.array([[1, 5, 2], [9, 0, 4]], np.float32)
    best, total, halves = run(fusion, how, x, np.array([-1, 0]), 2.0)
    assert (best.tolist(), total, halves.tolist()) == ([3, 2], 42, x.tolist())
    with pytest.raises(eg.Error, match=r"sample\.py:3: an index is out of range"):
        run(fusion, how, x, np.array([2, 0]), 1.0)
    with pytest.raises(eg.Error, match=r"sample\.py:4: the elements do not fill"):
        run(fusion, how, x[:1], np.array([0, 0]), 1.0)


@pytest.mark.parametrize("how", ["reference", "sim"])
def test_ops_dtypes_updates_and_schedules_of_version_1(how):
    x = np.asfortranarray(np.random.default_rng(0).integers(1, 4, (3, 5)), np.float32)
    a, b = np.array([0.25, 0.5, 0.875, 0.125]), np.array([1.5, 2.0, 3.5, 7.0])
    i, j, state = np.array([12, -7, 0, 9], np.int32), np.array([3, 1, 1, 2], np.int32), np.ones(4)
    expected = {
        **{name: [getattr(math, name)(value) for value in a] for name in ("erf", "erfc", "lgamma")},
        "rsqrt": a**-0.5,
        "sigmoid": 1 / (1 + np.exp(-a)),
        "acosh": np.acosh(b),
        "where": np.where(i > j, a, b),
        "round": [0, 0, 1, 0],
        "random_bits": [1163252635, 1225528201, -1655329702, -897478595],  # a seed must always draw the same
        "true": True,
        "least": -(2**63),
        "tenth": np.float32(0.1),
        "minus_zero": -0.0,
        "inf": np.inf,
        "minus_inf": -np.inf,
        "nan": np.nan,
        "minus_nan": np.nan,
        **{f"reduce_{name}": getattr(x, name)(0) for name in ("sum", "prod", "max", "min", "argmax", "argmin")},
        "scan_sum": x.cumsum(1),
        "scan_prod": x.cumprod(1),
        "scan_max": np.maximum.accumulate(x, 1),
        "scan_min": np.minimum.accumulate(x, 1),
        "scatter": [0.25, 2.0, 0.875, 1.5],
        "scatter_add": [0.25, 6.0, 7.875, 1.625],
        "head": x[:2] + 1,
        "scheduled": (x * x).sum(1),
    }
    fusion = eg.load(FUSIONS[1])
    found = dict(zip((result.name for result in fusion.results), run(fusion, how, x, a, b, i, j, state), strict=True))
    for name, actual in found.items():
        if name.startswith("to_"):
            assert actual.dtype.name == name[3:] and actual.tolist() == b.astype(actual.dtype).tolist()
            continue
        if name not in expected:
            function = getattr(np, name)
            expected[name] = function(*((i, j) if name.startswith(("bitwise", "gcd")) else (a, b))[: function.nin])
        np.testing.assert_allclose(actual, expected[name], rtol=1e-12, err_msg=name)
    assert len(found) == 102 and state.tolist() == (1 + a).tolist()
    assert [np.signbit(found[name]) for name in ("minus_zero", "nan", "minus_nan")] == [True, False, True]


def centred():
    """What the sample of a tuning file was made for."""
    fusion = eg.Fusion()
    grown = eg.exp(fusion.input(("m", 256), eg.float32))
    fusion.output(grown)
    fusion.output(grown - eg.mean(grown, axis=0))
    return fusion


def tuning_for_this_machine(version=2):
    return TUNINGS[version - 1].read_text(encoding="utf-8").replace("znver3", target_named("cpu").device)


def sentence(schedule):
    """A schedule as version 1 wrote it, but for the techniques that the sample does not use."""
    f = {"parts": "1", "hold": "", "prefetch": 0, "across_rows": False} | dict(schedule.fields())
    rows, row = " x ".join(f["parallel_extents"]), " x ".join(f["reduction_extents"])
    facts = [
        f"tiles {rows}, owns {row}; {f['blocks']} blocks of {f['teams']} x {f['team_threads']} threads",
        f"vectors of {f['vector']} along the {'tiled' if f['across_rows'] else 'owned'} loops",
        f"{f['chunks']} x {f['unroll']} steps",
    ]
    optional = {
        f"{f['parts']} parts": f["parts"] != "1",
        "held in registers": f["hold"] == "registers",
        f"prefetching {f['prefetch']}": f["prefetch"],
    }
    return "; ".join([*facts, *(fact for fact, holds in optional.items() if holds)])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("target", "rows"), [("cpu", 200), ("sim", 200), ("sm_90", 100_000)])
def test_the_plans_of_each_version_are_followed(tmp_path, target, rows, version):
    """Both samples hold the same plans. Were a digest, a rate or a field spelled anew, users would tune again."""
    (path := tmp_path / "tuned.json").write_text(tuning_for_this_machine(version))
    (entry,) = (entry for entry in json.loads(tuning_for_this_machine(1))["entries"] if entry["target"] == target)
    with warnings.catch_warnings(action="error"):
        program = eg.compile(centred(), target=target, tuning=path).specialize(m=rows)
        plan = program._stages.plan(program._request_shown())
        assert [kernel.schedule for kernel in program.kernels] == [kernel.description for kernel in plan.kernels]
    chosen = [sentence(candidate.schedule) for kernel in plan.kernels for _, candidate in kernel.bodies]
    assert chosen == [kernel["schedule"] for kernel in entry["plan"]["kernels"]]
    assert (program.estimate_us > 2000) == (target == "cpu")  # for which a launch is calibrated at 1,000 us
    if target != "sm_90":
        grown = np.exp(x := np.random.default_rng(0).random((rows, 256), np.float32))
        np.testing.assert_allclose(program(x), (grown, grown - grown.mean(0)), atol=1e-5)


def test_the_keys_of_version_2_are_still_those_of_its_plans(tmp_path):
    (path := tmp_path / "tuned.json").write_text(tuning_for_this_machine())
    (entry,) = (entry for entry in load_tuning(path).entries.values() if entry.key.target == "sim")
    found = planner_of(subject_of(centred(), "sim", m=200))[0].exactly(entry.plan).decisions()
    assert found.neighbourhoods == entry.plan.neighbourhoods
    assert [kernel.key for kernel in found.kernels] == [kernel.key for kernel in entry.plan.kernels]


def test_version_1_keeps_every_measurement_and_rate_when_it_is_saved_again(tmp_path):
    old, new = json.loads(TUNINGS[0].read_bytes()), json.loads(text := tuning_json(load_tuning(TUNINGS[0])))
    assert new["version"] == 2 and new["machines"] == old["machines"]
    assert [entry | {"plan": None} for entry in new["entries"]] == [entry | {"plan": None} for entry in old["entries"]]
    (path := tmp_path / "tuned.json").write_text(text)
    assert load_tuning(path).entries == load_tuning(TUNINGS[0]).entries


def test_a_schedule_of_version_1_that_names_none_is_kept_and_reported(tmp_path):
    (path := tmp_path / "tuned.json").write_text(tuning_for_this_machine(1).replace("1 x 1 steps", "edited by hand"))
    assert "edited by hand" in tuning_json(load_tuning(path))
    with pytest.warns(UserWarning, match="schedule of its kernel 2 is no longer on offer"):
        assert eg.compile(centred(), target="sim", tuning=path).specialize(m=200).kernels


def reordered(text):
    return json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs))), indent="\t")


SPELLINGS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "key order": lambda text: reordered(text).encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("sample", [*FUSIONS, *TUNINGS], ids=lambda path: path.stem)
def test_every_spelling_reads_whole(tmp_path, sample, spelling):
    (path := tmp_path / "file.json").write_bytes(SPELLINGS[spelling](text := sample.read_text(encoding="utf-8")))
    written = tuning_json(load_tuning(path)) if sample in TUNINGS else eg.load(path).to_json()
    is_migrated = sample == TUNINGS[0]
    assert json.loads(written) == json.loads(tuning_json(load_tuning(sample)) if is_migrated else text)


@pytest.mark.parametrize("sample", [FUSIONS[0], TUNINGS[1]], ids=lambda path: path.stem)
def test_a_newer_version_is_refused_before_its_fields_are_judged(tmp_path, sample):
    document = {"format": json.loads(sample.read_bytes())["format"], "version": 3, "anything": []}
    (path := tmp_path / "file.json").write_text(json.dumps(document))
    with pytest.raises(eg.Error, match=r"version 3, and this egfuse reads (version 1|versions 1 to 2): upgrade egfuse"):
        load_tuning(path) if sample in TUNINGS else eg.load(path)
