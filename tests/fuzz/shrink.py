"""Makes a failing case smaller, one change at a time, for as long as it fails in the same way."""

from dataclasses import replace

import numpy as np

import egfuse as eg
from egfuse.graph.files import from_json
from egfuse.graph.sizes import measure
from egfuse.ir.extents import values_of
from egfuse.ir.graph import Argument
from egfuse.ir.index import row_major
from egfuse.ir.reference import evaluate
from egfuse.ir.terms import Input, Term, map_indices, walk
from tests.fuzz.case import Call, Place, Settings
from tests.fuzz.oracle import inputs_of


def shrink(case, fails):
    """Gives each smaller case that `fails`, so the caller may stop at any time."""
    has_shrunk = True
    while has_shrunk:
        has_shrunk = False
        for changes in (_fewer_calls, _fewer_roots, _plainer_settings, _fewer_terms, _plainer_layouts, _smaller_sizes):
            tried = 0  # those that come before a change that worked are not tried again until the next round
            while (found := _first(changes(case)[tried:], fails)) is not None:
                tried, case, has_shrunk = tried + found[0], found[1], True
                yield case


def _first(changes, fails):
    for number, change in enumerate(changes):
        try:
            smaller = _tidied(change())
        except eg.Error:
            continue  # it is no fusion, or does not fit its calls
        if fails(smaller):
            return number, smaller
    return None


# Each function below gives a list of changes, and a change is a function that makes the changed case.


def _each(function, items):
    return [lambda item=item: function(item) for item in items]


def _without(items, position):
    return (*items[:position], *items[position + 1 :])


def _with(case, **fields):
    fusion = case.fusion.copy()
    vars(fusion).update(fields)
    return replace(case, fusion=fusion)


def _fewer_calls(case):
    count = len(case.calls)
    return _each(lambda k: replace(case, calls=_without(case.calls, k)), range(count) if count > 1 else ())


def _fewer_roots(case):
    fusion, results = case.fusion, case.fusion.results

    def without_entries(name):
        entries = getattr(fusion, name)
        return _each(lambda key: _with(case, **{name: {k: v for k, v in entries.items() if k != key}}), entries)

    def with_result(position, **fields):
        return _with(case, results=[replace(r, **fields) if k == position else r for k, r in enumerate(results)])

    steps = fusion.schedules
    return [
        *_each(lambda k: _with(case, results=list(_without(results, k))), range(len(results))),
        *(change for name in ("updates", "checks", "schedules", "constraints") for change in without_entries(name)),
        *_each(lambda term: _with(case, schedules=steps | {term: steps[term][:-1]}), filter(steps.get, steps)),
        *_each(lambda k: with_result(k, strides=None), [k for k, r in enumerate(results) if r.strides is not None]),
        *_each(
            lambda pair: with_result(pair[0], term=pair[1], strides=None),
            [(k, term) for k, result in enumerate(results) for term in walk([result.term])[:-1] if _is_inner(term)],
        ),
    ]


def _plainer_settings(case):
    settings, plain = case.settings, Settings()
    others = [replace(settings, **{name: getattr(plain, name)}) for name in vars(plain) if name != "choice_seed"]
    others += [replace(settings, without=_without(settings.without, k)) for k in range(len(settings.without))]
    return _each(lambda other: replace(case, settings=other), [other for other in others if other != settings])


def _is_inner(term):
    return bool(term.operands) and len(term.type.dtypes) == 1


def _fewer_terms(case):
    """A term gives way to one of its operands, or to a new input that holds its values."""
    terms = [term for term in reversed(walk(case.fusion.roots)) if _is_inner(term)]
    bypasses = [{term: operand} for term in terms for operand in term.operands if operand.type == term.type]
    return [*_each(lambda term: _as_input(case, term), terms), *_each(lambda new: _rebuilt(case, new), bypasses)]


def _as_input(case, term):
    fusion, calls = case.fusion, []
    for call in case.calls:
        (value,) = evaluate([term], inputs_of(fusion, call.arrays()), measure(fusion, call.shapes))
        alone = Call.of(value)
        place = replace(alone.arguments[0], memory=len(call.memories))
        calls.append(Call((*call.memories, *alone.memories), (*call.arguments, place)))
    new = Term(Input(len(fusion.arguments), term.shape, term.dtype))
    wider = _with(case, arguments=[*fusion.arguments, Argument("new", new, row_major(term.shape), 16)])
    return replace(_rebuilt(wider, {term: new}), calls=tuple(calls))


def _plainer_layouts(case):
    def plain(number):
        return Call.of(*case.calls[number].arrays())

    def with_call(number):
        return replace(case, calls=(*case.calls[:number], plain(number), *case.calls[number + 1 :]))

    return _each(with_call, [k for k, call in enumerate(case.calls) if call.arguments != plain(k).arguments])


def _smaller_sizes(case):
    """A symbol or a constant extent shrinks, and each array keeps its first corner."""
    extents = dict.fromkeys(extent for argument in case.fusion.arguments for extent in argument.term.shape)
    constants = [(old, new) for old in extents if isinstance(old, int) for new in _below(old)]
    sizes = _sizes(case)
    symbols = [(k, name, new) for k in sizes for name, size in sizes[k].items() for new in _below(size)]

    def with_constant(change):
        old, new = change
        smaller = _rebuilt(case, {}, lambda index: new if index == old else index)
        return replace(smaller, calls=tuple(_cropped(smaller.fusion, case.calls[k], sizes[k]) for k in sizes))

    def with_symbol(change):
        k, name, new = change
        call = _cropped(case.fusion, case.calls[k], sizes[k] | {name: new})
        return replace(case, calls=(*case.calls[:k], call, *case.calls[k + 1 :]))

    return [*_each(with_constant, constants), *_each(with_symbol, symbols)]


def _sizes(case):
    """Of each call that the fusion does not refuse."""
    sizes = {}
    for number, call in enumerate(case.calls):
        try:
            sizes[number] = measure(case.fusion, call.shapes)
        except eg.Error:
            continue
    return sizes


def _below(size):
    return [smaller for smaller in dict.fromkeys([1, 2, size // 8, size // 2]) if 0 < smaller < size]


def _cropped(fusion, call, sizes):
    def cropped(given, argument):
        if not isinstance(given, Place):
            return given
        shape = tuple(np.minimum(given.shape, values_of(argument.term.shape, sizes)).tolist())
        return replace(given, shape=tuple(max(0, int(size)) for size in shape))

    return replace(call, arguments=tuple(map(cropped, call.arguments, fusion.arguments)))


def _rebuilt(case, replacements, change=lambda index: index):
    """With some terms replaced, and `change` applied to every extent and index."""
    fusion, new = case.fusion, {}
    for term in walk([*(argument.term for argument in fusion.arguments), *fusion.roots]):
        if term in replacements:
            new[term] = new.get(replacements[term], replacements[term])
        else:
            new[term] = Term(map_indices(term.head, change), *(new[operand] for operand in term.operands))
    return _with(
        case,
        arguments=[replace(a, term=new[a.term], strides=row_major(new[a.term].shape)) for a in fusion.arguments],
        results=[replace(result, term=new[result.term]) for result in fusion.results],
        updates={position: new[term] for position, term in fusion.updates.items()},
        checks={new[term]: replace(check, failed=new[term]) for term, check in fusion.checks.items()},
        schedules={new[t]: steps for t, steps in fusion.schedules.items() if t in new and t not in replacements},
    )


def _tidied(case):
    """Without the arguments that nothing reads. Raises unless it could be saved, loaded and called."""
    fusion, used = case.fusion, set(walk(case.fusion.roots))
    if not fusion.roots:
        raise eg.Error("nothing is left")
    kept = [k for k, argument in enumerate(fusion.arguments) if argument.term in used or k in fusion.updates]
    terms = [fusion.arguments[old].term for old in kept]
    moved = {term: Term(replace(term.head, position=new)) for new, term in enumerate(terms)}
    fewer = _with(
        case,
        arguments=[replace(fusion.arguments[old], name=f"in{new}") for new, old in enumerate(kept)],
        updates={kept.index(position): term for position, term in fusion.updates.items()},
    )
    loaded = from_json(_rebuilt(fewer, moved).fusion.to_json())
    calls = tuple(_with_arguments(call, kept) for call in case.calls)
    if not _sizes(tidied := replace(case, fusion=loaded, calls=calls)) and _sizes(case):
        raise eg.Error("an extent has lost the argument that gave its size")
    return tidied


def _with_arguments(call, kept):
    arguments = [call.arguments[position] for position in kept]
    used = list(dict.fromkeys(each.memory for each in arguments if isinstance(each, Place)))
    moved = [replace(each, memory=used.index(each.memory)) if isinstance(each, Place) else each for each in arguments]
    return Call(tuple(call.memories[memory] for memory in used), tuple(moved))
