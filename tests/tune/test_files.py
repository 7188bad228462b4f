"""Tuning files: what applies, what is skipped, and what is refused."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest

import egfuse as eg
from egfuse.cli import main
from egfuse.compiler.tuning.advice import local_decisions
from egfuse.compiler.tuning.file import load_tuning, tuning_json
from egfuse.extract.decisions import Reductions, Rewrite
from egfuse.tune import builds, records
from tests.tune.subjects import centre, entry_for, saved, subject_of


@pytest.fixture(scope="module")
def entry():
    return entry_for(centre())


def schedules(program):
    return [kernel.schedule for kernel in program.kernels]


def described(entry):
    plan = builds.planner_of(subject_of(centre()))[0].exactly(entry.plan).plan()
    found = [chosen.schedule.fields() for kernel in plan.kernels for _, chosen in kernel.bodies]
    assert found == [kernel.schedule for kernel in entry.plan.kernels]
    return [kernel.description for kernel in plan.kernels]


def test_an_entry_gives_its_plan(entry, tmp_path, monkeypatch):
    path, x = saved(tmp_path, entry), np.random.default_rng(0).standard_normal((64, 256), np.float32)
    default, wanted = eg.compile(centre(), target="cpu"), described(entry)
    assert schedules(default) != wanted and "tuned" not in str(default.explain())
    program = eg.compile(centre(), target="cpu", tuning=path)
    assert schedules(program) == wanted
    assert "tuned" in str(program.explain()) and "the default plan took 9.0 us" in program.explain().html()
    np.testing.assert_allclose(program(x), x - x.mean(0), atol=1e-5)
    monkeypatch.setenv("EGFUSE_TUNING", str(path))
    monkeypatch.setattr("egfuse.rules.egraph.saturate.saturate", None)  # it must come from the disk cache now
    assert schedules(eg.compile(centre(), target="cpu")) == wanted


def test_jit_keeps_the_sizes_that_were_tuned(entry, tmp_path):
    function = eg.jit(lambda other_name: other_name - eg.mean(other_name, axis=0), tuning=saved(tmp_path, entry))
    function.compile(np.ones((3, 256), np.float32))
    assert schedules(function.compile(np.ones((64, 256), np.float32))) == described(entry)


def changed_group(entry, **changes):
    return replace(entry.plan, kernels=(replace(entry.plan.kernels[0], **changes), *entry.plan.kernels[1:]))


GONE = Rewrite("gone", Reductions("", ("3",), ()))
STALE = {
    "other terms": lambda e: replace(e, plan=replace(e.plan, terms="0")),
    "no rule gives": lambda e: replace(e, plan=replace(e.plan, rewrites=(GONE,))),
    "no longer on offer": lambda e: replace(e, plan=changed_group(e, schedule=(("vector", 7),))),
    "terms of its own": lambda e: replace(e, plan=changed_group(e, roots=(1, 999))),
    "it is for another, and not": lambda e: replace(e, key=e.key._replace(device="another")),
    "it is for fast, and not for default": lambda e: replace(e, key=e.key._replace(numerics="fast")),
}


@pytest.mark.parametrize("reason", STALE)
def test_a_stale_entry_is_skipped_with_a_warning(entry, tmp_path, reason):
    path, default = saved(tmp_path, STALE[reason](entry)), schedules(eg.compile(centre(), target="cpu"))
    for _ in range(2):  # the cache must not hide it
        with pytest.warns(UserWarning, match=f"centre is skipped, since .*{reason}"):
            program = eg.compile(centre(), target="cpu", tuning=path)
        assert schedules(program) == default


def test_other_fusions_are_left_alone(entry, tmp_path):
    with warnings.catch_warnings(action="error"):
        assert "tuned" not in str(eg.compile(centre(65), target="cpu", tuning=saved(tmp_path, entry)).explain())


def test_decisions_outlive_a_change_elsewhere_in_the_graph(tmp_path):
    """The entry takes a rewrite and a schedule that the cost model would not."""
    entry, planner = entry_for(centre()), builds.planner_of(subject_of(centre()))[0]
    variant = next(variant for variant in planner.explore()[1:] if variant.choice.taken)
    slowest = [variant.partition.decision(group, group.search.ranked[-1]) for group in variant.partition.groups[:1]]
    tuned = variant.redrawn([*slowest, *map(variant.partition.decision, variant.partition.groups[1:])])
    path = saved(tmp_path, replace(entry, plan=tuned.decisions()))
    changed = eg.Fusion()
    changed.output(eg.max(eg.exp(changed.input((7, 9), eg.float64)), axis=1))
    x = changed.input((64, 256), eg.float32)
    changed.output(x - eg.mean(x, axis=0))
    wanted = {kernel.description for kernel in tuned.plan().kernels}
    for tuning_file, applies in (None, False), (path, True):
        program = eg.compile(changed, target="cpu", **({"tuning": tuning_file} if applies else {}))
        assert (wanted <= set("\n".join(schedules(program)).splitlines())) == applies
    assert eg.validate(program, np.ones((7, 9)), np.random.default_rng(0).random((64, 256), np.float32))


def test_a_file_reads_the_same_as_editors_save_it(entry, tmp_path):
    path = saved(tmp_path, entry)
    text = path.read_text()
    document = json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    path.write_bytes(json.dumps(document, indent=4).replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_tuning(path).entries == {entry.key: entry} and tuning_json(load_tuning(path)) == text


DAMAGE = {
    "not valid JSON": lambda text: text[: len(text) // 2],
    'lacks "format"': lambda _: centre().to_json(),
    "version 3": lambda text: text.replace('"version": 2', '"version": 3'),
    "'terms' is missing": lambda text: text.replace('"terms"', '"germs"'),
    "'tuned_us' needs a number above 0, not nan": lambda text: text.replace('"tuned_us": 5.0', '"tuned_us": NaN'),
    "'tuned_us' needs a number above 0, not 0": lambda text: text.replace('"tuned_us": 5.0', '"tuned_us": 0'),
    "'computes' needs an integer, not '1'": lambda text: text.replace('"computes": [', '"computes": ["1", '),
    "'unroll' needs an integer, a bool": lambda text: text.replace('"unroll": ', '"unroll": 0.'),
    "'overlap' needs a number from": lambda text: text.replace('"machines": {}', '"machines": {"a": {"overlap": 0}}'),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_file_is_an_error_and_is_not_overwritten(entry, tmp_path, capsys, reason):
    path = saved(tmp_path, entry)
    path.write_text(damaged := DAMAGE[reason](path.read_text()))
    with pytest.raises(eg.Error, match=f"tuning file {path}: .*{reason}"):
        eg.compile(centre(), tuning=path)
    centre().save(tmp_path / "f.json")
    assert main(["tune", str(tmp_path / "f.json"), "-o", str(path)]) == 1
    assert reason in capsys.readouterr().err and path.read_text() == damaged


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(eg.Error, match="No such file"):
        eg.jit(abs, tuning=tmp_path / "none.json")
    with pytest.raises(eg.Error, match="tuning must be the path"):
        eg.jit(abs, tuning=3)


def test_merging_keeps_the_greater_gain_in_any_order(entry, tmp_path, capsys):
    elsewhere, better = replace(entry, key=entry.key._replace(device="b")), replace(entry, default_us=20, tuned_us=6)
    files = [str(saved(tmp_path, each, name=f"{n}.json")) for n, each in enumerate([entry, better, elsewhere])]
    for name, order in (("a", files), ("b", files[::-1])):
        assert main(["tune", "--merge", *order, "-o", str(tmp_path / name), "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == {"version": 1, "output": str(tmp_path / name), "entries": 2}
    assert load_tuning(tmp_path / "a").entries == {better.key: better, elsewhere.key: elsewhere}
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()


@pytest.mark.parametrize("outdated", ["terms", "default_plan"])
def test_merging_replaces_an_outdated_entry_of_the_output(entry, tmp_path, capsys, outdated):
    other = replace(entry, key=entry.key._replace(device="b"))
    changes = {"plan": replace(entry.plan, terms="stale")} if outdated == "terms" else {"default_plan": "another"}
    path = saved(tmp_path, replace(entry, default_us=99, **changes), other)
    assert records.merge(path, [saved(tmp_path, entry, name="part.json")]).entries == {e.key: e for e in (entry, other)}
    assert "centre: replaced" in capsys.readouterr().out


def test_merging_keeps_the_better_of_the_output_s_entry_and_a_new_one(entry, tmp_path, capsys):
    path = saved(tmp_path, entry)
    for tuned_us, kept_us in (8, 5), (3, 3):
        part = saved(tmp_path, replace(entry, tuned_us=tuned_us), name="part.json")
        assert main(["tune", "--merge", str(part), "-o", str(path)]) == 0
        assert load_tuning(path).entries[entry.key].tuned_us == kept_us
        assert ("centre: kept" in capsys.readouterr().err) == (kept_us != tuned_us)


def test_local_decisions_are_gathered_once_for_a_file(entry, tmp_path):
    path, before = saved(tmp_path, entry), local_decisions.cache_info().misses
    for rows in (3, 5):
        eg.compile(centre(rows), target="cpu", tuning=path)
    assert local_decisions.cache_info().misses == before + 1


def test_the_order_of_repeated_entries_makes_no_difference(entry, tmp_path):
    document = json.loads((path := saved(tmp_path, entry)).read_text())
    both = [*document["entries"], document["entries"][0] | {"tuned_us": 8}]  # as a merge in git may leave
    for entries in (both, both[::-1]):
        path.write_text(json.dumps(document | {"entries": entries}))
        assert load_tuning(path).entries == {entry.key: entry}


def test_keys_stay_as_users_files_have_them():
    """Were one to change, its entries would be passed over in silence. That takes a new version of the format."""
    for fusion, sizes, digests in (
        (centre(), {}, ("f3c0137884dba72d", "a4037ec5edf5571f")),
        (centre("m"), {"m": 1000}, ("563262fbe8cfb95b", "58797c54bc3857bc")),
    ):
        pipeline, request = subject_of(fusion, "sm_90", **sizes).stages()
        assert pipeline.tuning_key(request)[:4] == (*digests, "sm_90", "")


def test_calibrated_rates_change_the_estimates(entry, tmp_path):
    records.update(path := tmp_path / "t.json", machines={entry.key.device: {"launch_us": 1000}})
    assert eg.compile(centre(), target="cpu", tuning=path).estimate_us > 1000 > eg.compile(centre()).estimate_us


def test_a_log_outlives_a_torn_line_and_another_version(tmp_path):
    (log := tmp_path / "log").write_text('{"a": 0}\n{"a": 1, "version": 2}\n{"a": ')
    records.append(log, [{"a": 3}])
    assert [row["a"] for row in records.read(log)] == [1, 3]
