"""Random cases, each a pure function of its seed."""

import random
from contextlib import suppress
from dataclasses import replace

import egfuse as eg
from egfuse.graph.fusion import is_scalar
from egfuse.ir.index import row_major
from egfuse.ir.terms import Contract, Reduce, Scan, Scatter, walk
from egfuse.rules.catalog import select_rules
from tests.fuzz import computing, mixing, moving, multiplying
from tests.fuzz.calls import first_call, later_calls
from tests.fuzz.case import Case, Settings
from tests.fuzz.draft import SMALL, Draft, Traits
from tests.fuzz.schedules import random_bindings, random_steps

# By target: the share of cases that are large, and the most elements in them. The simulated machine is tiny.
LARGE = {"cpu": (0.02, 400_000), "sim": (0.02, 60_000), "cuda": (0.08, 1_500_000)}
_LARGE_WEIGHTS = {computing.reduce: 10, computing.normalise: 14, computing.both_ways: 8, moving.cross: 8}
# By target: the most elements in a tensor of a case with products. A large case has four times as many.
PRODUCT_ELEMENTS = {"cpu": 30_000, "sim": 30_000, "cuda": 500_000}
# Of every five seeds, one gives a case that is built around products, and one a case that mixes them with all else.
_EVERY, KINDS = 5, {"products": (4,), "mixed": (2,), "plain": (0, 1, 3)}
# `x + a + b` as `x + (a + b)` is outside the bounds of the sums as they were written, where `x + a` cancels.
# So is `a @ (b @ c)`, where `a @ b` does.
_NOT_JUDGED = ("merge_constants", "products_associate")


def generate(seed, updates=False):
    """A small case with one call, which neither compiling nor calling refuses."""
    rng = random.Random(seed)
    draft = _draft(rng, Traits(SMALL, rng.choice(["plain"] * 7 + ["special"]), **_common(rng), updates=updates))
    return Case(draft.fusion, (first_call(draft, seed),))


def seeds_of(kind, first, count):
    """The seeds from `first` on whose cases are of one of the `KINDS`."""
    return [seed for seed in range(first, first + count * _EVERY) if seed % _EVERY in KINDS[kind]][:count]


def draw(seed, target, quick=False, cores=False):
    """Any case. The target decides only how often it is large, and how large.

    A `quick` case has few steps and one call. All its choices are random, which spares most of the planner's search.
    With `cores`, a case with products has 16-bit operands, and gives the tensor cores all that they can run.
    """
    rng = random.Random(seed)
    share, most = LARGE.get(target, LARGE["cuda"])
    traits = Traits(
        most if rng.random() < share and not quick else SMALL,
        rng.choices(["plain", "special", "extreme"], [7, 2, 1])[0],
        **_common(rng),
        updates=(updates := rng.random() < 0.3),
        aliased=rng.random() < (0.6 if updates else 0.15),
        bad_index=rng.random() < 0.06,
        bindings=rng.random() < 0.5,
        short=quick,
    )
    if seed % _EVERY not in KINDS["plain"]:
        elements = PRODUCT_ELEMENTS.get(target, PRODUCT_ELEMENTS["cuda"]) * (4 if rng.random() < 0.08 else 1)
        elements //= 4 if quick else 1
        # The copy engine takes only aligned rows, so most cases leave them so.
        strided, ragged = rng.random() < 0.25, rng.random() < 0.35
        traits = replace(traits, elements=elements, products=True, strided=strided, ragged=ragged, cores=cores)
    if seed % _EVERY in KINDS["mixed"]:
        calls = not traits.bad_index and rng.random() < 0.35
        traits = replace(traits, mixed=True, calls=calls, updates=traits.updates or rng.random() < 0.3)
    draft = _draft(rng, traits)
    calls = first_call(draft, seed), *(() if quick else later_calls(draft, seed))
    settings = _settings(draft, seed)
    if quick:
        settings = replace(settings, random_terms=True, random_schedules=True, few_schedules=True, reloaded=False)
    return Case(draft.fusion, calls, settings)


def _common(rng):
    return {"symbolic": rng.random() < 0.35, "strided": rng.random() < 0.5, "hand_schedule": rng.random() < 0.18}


def _draft(rng, traits):
    draft, is_large = Draft(rng, traits), traits.elements > SMALL
    pool, weights = draft.pool, computing.WEIGHTS | moving.WEIGHTS | (_LARGE_WEIGHTS if is_large else {})
    if traits.bad_index:
        weights |= {moving.gather: 12, moving.scatter: 8}
    pool.append(multiplying.first_operand(draft) if traits.products else draft.input(draft.first_shape()))
    if traits.aliased:  # only arguments of one dtype share memory
        pool.append(draft.input(pool[0].shape, pool[0].dtype))
        draft.used.update(x.term for x in pool)
    count = rng.choice([1, 2, 3, 4] if is_large or traits.short else [1, 2, 2, 3, 3, 4, 5, 6, 8, 12])
    if traits.products:
        steps = (mixing if traits.mixed else multiplying).steps(draft)
    else:
        steps = rng.choices(list(weights), list(weights.values()), k=count)
    for step in steps:
        x = pool[-1] if draft.chance(0.9 if traits.products else 0.6) else rng.choice(pool)
        if (result := step(draft, x)) is not None:
            draft.used.add(x.term)
            pool.append(result)
    others = [x for x in pool[:-1] if x.term not in draft.used or draft.chance(0.15)]
    for x in [pool[-1], *others[-3:]]:
        draft.fusion.output(x, strides=_strides(rng, x) if draft.chance(0.2) else None)
    if traits.updates:
        _update(draft)
    if traits.hand_schedule:
        _schedule(draft)
    return draft


def _strides(rng, x):
    order = rng.sample(range(x.ndim), x.ndim)
    strides = row_major(tuple(x.shape[axis] + rng.choice([0, 0, 0, 1]) for axis in order))
    return [strides[order.index(axis)] for axis in range(x.ndim)]


def _update(draft):
    for argument, target in zip(draft.fusion.arguments, draft.fusion.inputs, strict=True):
        alike = [x for x in draft.pool if x.shape == target.shape and (x.dtype is target.dtype or draft.chance(0.3))]
        if alike and not is_scalar(argument) and draft.chance(0.6):
            eg.assign(target, draft.rng.choice([*alike, alike[-1]]))


def _schedule(draft):
    for x in draft.rng.sample(draft.pool, len(draft.pool)):
        with suppress(eg.Error):  # a view or an input has no loops
            loops = draft.fusion.schedule(x)
            most = 2 if draft.traits.bindings or draft.count(x.shape) > 2000 else 5
            for stage in random_steps(draft.rng, loops, draft.rng.randint(0, most)):
                if draft.traits.bindings:
                    random_bindings(draft.rng, stage)
            return


def _settings(draft, seed):
    rng, numerics = draft.rng, draft.rng.choices(["default", "strict", "fast"], [6, 3, 1])[0]
    folds = (term for term in walk(draft.fusion.roots) if isinstance(term.head, Reduce | Contract | Scan | Scatter))
    if draft.traits.values == "extreme" and (numerics == "fast" or any(term.dtype.is_float for term in folds)):
        numerics = "strict"  # the other modes may move an overflow, by taking work out of a reduction
    rules = select_rules(numerics)
    names, families = [rule.name for rule in rules], list(dict.fromkeys(rule.family for rule in rules))
    subsets = [
        [],
        [],
        [],
        families,
        [rng.choice(families)],
        rng.sample(families, 3),
        rng.sample(names, len(names) // 3),
    ]
    without = (*rng.choice(subsets), *_NOT_JUDGED * (numerics == "fast"))
    settings = Settings(
        numerics=numerics,
        without=without,
        random_terms=draft.chance(0.3),
        random_schedules=draft.chance(0.45),
        choice_seed=seed,
        reloaded=draft.chance(0.15),
    )
    settings = replace(settings, donated=seed % 3 == 0, wide_indices=seed % 7 == 0)
    if draft.traits.cores or (draft.traits.products and draft.chance(0.75)):  # most are for egfuse's own kernels
        return replace(
            settings,
            without=tuple(dict.fromkeys([*without, "library"])),
            random_schedules=draft.chance(0.7),
            tensor_cores=draft.traits.cores or draft.chance(0.85),
        )
    return settings
