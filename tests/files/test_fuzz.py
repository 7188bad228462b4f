"""Files that are damaged at random. Each is refused with an `eg.Error`, or gives right results."""

import contextlib
import copy
import json
import math
import random
import re
import signal
import warnings
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest

import egfuse as eg
from egfuse.compiler.program import symbols_of
from egfuse.compiler.random_inputs import make_inputs
from egfuse.compiler.tuning.entries import RATES, Entry, Tuning, fusion_digest
from egfuse.compiler.tuning.file import load_tuning, rate_range, tuning_json
from egfuse.extract.decisions import KernelDecision
from egfuse.ir.extents import values_of
from egfuse.ir.ops import OPS
from egfuse.ir.terms import walk
from egfuse.tune import builds
from tests.files.test_names import BAIT
from tests.files.test_samples import FUSIONS, centred, tuning_for_this_machine
from tests.processes import forget_peak, peak_mb
from tests.tune.subjects import subject_of

MOST_CPU_SECONDS, MOST_MEGABYTES = 30, 500  # of one file; beyond them it is a hang or a blow-up
MOST_ELEMENTS = 100_000  # a larger fusion is compiled, and not run

ODD = [None, True, 0.5, math.nan, math.inf, 1e308, 1e-308, "", BAIT, [], [[]], {}, [0] * 65, 10**400, "9" * 5000]
INTEGERS = [-1, 0, 0, 1, 1, 2, 3, 4, 7, 32, 2**31, 2**32, 2**61, 2**62, 2**63, -(2**63), 2**64]
WORDS = [*OPS, "view", "gather", "scatter", "scatter_add", "select", "reduce", "scan", "scan_max", "cast", "copy"]


def scheduled(fusion, x, picks):
    loops = fusion.schedule(total := eg.sum(x, axis=1))
    loops.split(1, 2)
    loops.rfactor([2]).reorder([1, 0, 2])
    return total


def bound(fusion, x, picks):
    loops = fusion.schedule(grown := eg.exp(x))
    loops.merge(0, 1)
    loops.split(0, 32)
    loops.bind(1, "thread")
    return grown


FUNCTIONS = [
    lambda fusion, x, picks: eg.reshape(x.T, (2, -1))[:, ::-2] + 1,
    lambda fusion, x, picks: eg.take(x, picks, axis=1) * 2,
    lambda fusion, x, picks: eg.max(eg.pad(x, ((1, 0), (0, 2))), axis=0),
    lambda fusion, x, picks: eg.concat([x, eg.roll(x, 1, 0)], axis=1),
    lambda fusion, x, picks: eg.argmax(x, axis=1) + eg.arange(x.shape[0]),
    lambda fusion, x, picks: eg.assign(x, eg.scatter_add(x, picks[None], x[:, 0, None], axis=1)),
    lambda fusion, x, picks: eg.cumulative_sum(eg.astype(x, eg.int32), axis=1),
    lambda fusion, x, picks: x - eg.mean(x, axis=1, keepdims=True),
    scheduled,
    bound,
]


@cache
def fusion_files():
    texts = [FUSIONS[0].read_text(encoding="utf-8")]
    for function in FUNCTIONS:
        for shape in (4, 6), ("m", "n"):
            fusion = eg.Fusion()
            result = function(fusion, fusion.input(shape, eg.float32), fusion.input(3, eg.int64))
            fusion.output(result, strides=(1, result.shape[0]) if result.ndim == 2 else None)
            texts.append(fusion.to_json())
    return texts


def places_in(document):
    places, pending = [], [document]
    for parent in pending:
        for key in list(parent) if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            pending += [parent[key]] * isinstance(parent[key], dict | list)
    return places


def expression(rng, around):
    """One that is near `around`, so that it has a chance to be in range."""
    other = rng.choice(["m", "n", "q", "i0", "i1", "i2", "m*n", "n - m", around, 1, 2, 3, rng.choice(INTEGERS)])
    forms = ["{} + {}", "{} - ({})", "({})*({})", "({}) // ({})", "({}) % ({})", "min({}, {})", "-min(-({}), {})"]
    forms += ["({0})*({1}) % 3", "min(({0})*({1}), {0})", "({0} - ({1})) % n", "{1}"]
    text = rng.choice(forms).format(around, other)
    return expression(rng, text) if rng.random() < 0.2 else text


def mutate_value(rng, document):
    places = places_in(document)
    parent, key = rng.choice(places)
    old, roll = parent[key], rng.random()
    if roll < 0.05:
        del parent[key]
    elif roll < 0.12:
        parent[key] = copy.deepcopy(rng.choice(ODD))
    elif roll < 0.3:  # what the same field holds elsewhere
        parent[key] = copy.deepcopy(rng.choice([other[name] for other, name in places if name == key]))
    elif isinstance(old, list) and old:
        parent[key] = rng.choice([old[::-1], old[1:], old[:-1], [*old, copy.deepcopy(old[-1])], old * 70])
    elif type(old) is int:
        parent[key] = rng.choice([old - 1, old + 1, rng.choice(INTEGERS), expression(rng, old)])
    elif isinstance(old, float):
        parent[key] = old * 10.0 ** rng.randint(-4, 4)
    elif isinstance(old, str):
        parent[key] = rng.choice(WORDS) if key == "op" else expression(rng, old)


def mutate_index(rng, document):
    """Most that are not refused come from here."""
    fields = [(node, key) for node in document["nodes"] for key in ("index", "then", "otherwise", "shape", "strides")]
    places = [(node[key], k) for node, key in fields for k in range(len(node.get(key, ())))]
    places += [(node, key) for node in document["nodes"] for key in ("condition", "extent") if key in node]
    places += [(node, "value") for node in document["nodes"] if node["op"] == "iota"]
    parent, key = rng.choice(places)
    parent[key] = expression(rng, parent[key])


def mutate_everywhere(rng, text):
    """An extent or a dtype, in all the nodes that must agree on it."""
    if rng.random() < 0.3:
        return text.replace(rng.choice(["float32", "int64"]), rng.choice(["bool", "uint8", "float16", "float64"]))
    old, new = rng.choice(["3", "4", "6", '"m"', '"n"']), rng.choice([*INTEGERS, '"q"', '"min(m, n)"'])
    return re.sub(r'"shape": \[.*?\]|"extent": [^,]*', lambda found: found[0].replace(old, str(new)), text)


def mutate_bytes(rng, data):
    start = rng.randrange(len(data))
    end = start + rng.choice([0, 1, 1, 2, 20, len(data)])
    pieces = [b"", rng.randbytes(1), b"%d" % rng.randrange(10), data[start:end] * 2, b"[" * 5000, b"NaN", b"\\ud800"]
    return data[:start] + rng.choice(pieces) + data[end:]


def damaged(rng, text, mutations):
    if rng.random() < 0.15:
        return mutate_bytes(rng, text.encode())
    document = json.loads(text)
    for mutation in rng.choice(mutations):
        mutation(rng, document)
    return json.dumps(document).encode()


@contextlib.contextmanager
def limited():
    def interrupt(*_):
        raise TimeoutError("it hangs")

    forget_peak()
    before, handler = peak_mb(), signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    assert peak_mb() - before < MOST_MEGABYTES


def outcome_of_fusion(rng, path, seen):
    text = rng.choice(fusion_files())
    if rng.random() < 0.1:
        path.write_text(mutate_everywhere(rng, text))
    else:
        mutations = [[mutate_index], [mutate_index, mutate_index], [mutate_value], [mutate_value, mutate_value]]
        path.write_bytes(damaged(rng, text, mutations))
    try:
        fusion = eg.load(path)
    except eg.Error:
        return "refused by load"
    fusion.save(again := path.with_suffix(".again"))
    if (digest := fusion_digest(eg.load(again))) in seen:
        return "like an earlier one"
    seen.add(digest)
    sizes = {name: rng.choice([0, 1, 2, 4, 4, 6, 6, 9, 40]) for name in symbols_of(fusion)}
    try:
        program = eg.compile(fusion, target=rng.choice(["cpu", "sim"])).specialize(**sizes)
        is_slow = program.estimate_us > MOST_ELEMENTS
    except eg.Error:
        return "refused for its sizes or its schedule"
    counts = [
        math.prod(values_of(term.shape, sizes)) for term in walk([*(a.term for a in fusion.arguments), *fusion.roots])
    ]
    layouts = [x for x in (*fusion.arguments, *fusion.results) if x.strides]
    counts += [abs(n) for x in layouts for n in values_of((*x.strides, *x.term.shape), sizes)]
    if is_slow or max(counts, default=0) > MOST_ELEMENTS:
        return "compiled"
    arguments = make_inputs(fusion, sizes, 0)
    try:
        eg.validate(program, *arguments)
    except eg.Mismatch:
        raise
    except eg.Error as error:
        if not any(str(eg.Error(check.message)) in str(error) for check in fusion.checks.values()):
            assert "overlap" in str(error)  # the strides of an argument that is written into
            return "refused at the call"
        with pytest.raises(eg.Error):
            eg.reference(fusion, *arguments)
        return "failed its check"
    eg.reference(fusion, *arguments)
    return "right"


def mutate_rates(rng, document):
    rates = {name: rng.choice(rate_range(name)) for name in rng.sample(RATES, rng.choice([1, 5, 30]))}
    document["machines"] = {entry["device"]: rates for entry in document["entries"]}


def mutate_boundaries(rng, decisions, count):
    """Moves a term into another kernel or a new one, or has it computed again."""
    groups = [(set(group.roots), set(group.recomputed)) for group in decisions.kernels] + [(set(), set())]
    for seed in rng.choices(range(count), k=rng.randint(1, 3)):
        for seeds, _ in groups:
            seeds.discard(seed)
        if rng.random() < 0.9:
            seeds, recomputed = rng.choice(groups)
            seeds.add(seed)
            recomputed.update([seed] * (rng.random() < 0.2))
    return [KernelDecision(tuple(sorted(seeds)), tuple(sorted(seeds & again))) for seeds, again in groups if seeds]


@cache
def tunable(number, target):
    fusion = eg.Fusion()
    fusion.output(FUNCTIONS[number](fusion, fusion.input((40, 70), eg.float32), fusion.input(3, eg.int64)))
    subject = subject_of(fusion, target)
    return fusion, subject.stages(), builds.planner_of(subject)[0].explore()


def redrawn_file(rng, target):
    """With boundaries at random, and where they are legal, schedules that are on offer for them."""
    fusion, (pipeline, request), forms = tunable(rng.randrange(len(FUNCTIONS)), target)
    form = rng.choice(forms)
    groups = mutate_boundaries(rng, decisions := form.decisions(), len(form.boundaries.terms))
    with contextlib.suppress(Exception):  # what is wrong here must show when the file is used
        partition = form.redrawn(groups).partition
        groups = [partition.decision(group, rng.choice(group.search.ranked)) for group in partition.groups]
    key, decisions = pipeline.tuning_key(request), replace(decisions, kernels=tuple(groups))
    entry = Entry(key, "f", "", decisions, 1, 2, 1, 1, "finished", "")
    return fusion, {}, tuning_json(Tuning("", {key: entry})).encode()


def outcome_of_tuning(rng, path, seen):
    target = rng.choice(["cpu", "sim"])
    if rng.random() < 0.25:
        fusion, sizes, data = redrawn_file(rng, target)
    else:
        document = json.loads(tuning_for_this_machine(rng.choice([1, 2])))
        document["entries"] = [entry for entry in document["entries"] if entry["target"] == target]
        document["machines"] = {document["entries"][0]["device"]: {"overlap": 3.0, "launch_us": 2.0}}
        mutations = [[mutate_value]] * 8 + [[mutate_value, mutate_value], [mutate_rates]]
        fusion, sizes, data = centred(), {"m": 200}, damaged(rng, json.dumps(document), mutations)
    path.write_bytes(data)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        try:
            loaded = load_tuning(path)
        except eg.Error:
            return "refused by load"
        used = repr([target, [(key, entry.plan) for key, entry in loaded.entries.items()], loaded.machines])
        if used in seen:
            return "like an earlier one"
        seen.add(used)
        program = eg.compile(fusion, target=target, tuning=path)
        eg.validate(program, *make_inputs(fusion, sizes, 0))
        assert 0 <= program.estimate_us < math.inf
    return "right, with a warning" if told else "right"


def outcomes(outcome_of, seeds, folder):
    found, seen = Counter(), set()
    for seed in seeds:
        try:
            with limited():
                found[outcome_of(random.Random(seed), folder / "file.json", seen)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}, whose file is in {folder}")
            raise
    return found


@pytest.mark.parametrize(
    ("outcome_of", "seeds"),
    [
        (outcome_of_fusion, range(120)),
        (outcome_of_tuning, range(20)),
        pytest.param(outcome_of_fusion, range(120, 8_000), marks=pytest.mark.slow),
        pytest.param(outcome_of_tuning, range(20, 1_200), marks=pytest.mark.slow),
    ],
    ids=["fusions", "tuning", "many fusions", "much tuning"],
)
def test_damage_is_refused_or_harmless(outcome_of, seeds, tmp_path):
    print(found := outcomes(outcome_of, seeds, tmp_path))
    assert found["refused by load"] > len(seeds) / 10 and found["right"] > len(seeds) / 50


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_the_cost_model_holds_at_the_ends_of_every_rate(target, end, tmp_path):
    device = subject_of(centred(), target, m=40).target.device
    rates = {name: rate_range(name)[end ^ ("_per_us" in name or "per_cycle" in name)] for name in RATES}
    (path := tmp_path / "tuned.json").write_text(tuning_json(Tuning(machines={device: rates})))
    program = eg.compile(centred(), target=target, tuning=path)
    assert eg.validate(program, *make_inputs(centred(), {"m": 40}, 0)).verdict == "right"
    assert 0 < program.specialize(m=2**31).estimate_us < math.inf
