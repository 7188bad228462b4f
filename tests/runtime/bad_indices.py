"""Fusions that update an argument and check an index, and the test that each must pass on every target."""

import numpy as np
import pytest

import egfuse as eg


def _scatter_then_read(state, other, table, i):
    new = eg.scatter(state, i, table[:6], axis=0)
    return [(new, state), (eg.sum(new, axis=0), None)]


def _index_from_a_scatter(state, other, table, i):
    new = eg.scatter_add(state, i, 1, axis=0)
    return [(new, state), (eg.take(table, eg.astype(new[:, 0], eg.int64) % 8, axis=0), None)]


def _rows(table, i):
    return eg.take(table, i[:, 0], axis=0)


# Each gives pairs of a value and the argument that it goes into.
UPDATES = {
    "accumulate": lambda state, other, table, i: [(other + _rows(table, i), other)],
    "overwrite": lambda state, other, table, i: [(_rows(table, i), other)],
    "after a reduction": lambda state, other, table, i: [(state * eg.sum(_rows(table, i)), state)],
    "unrelated": lambda state, other, table, i: [(state + 1, state), (_rows(table, i), None)],
    "scatter": lambda state, other, table, i: [(eg.scatter(state, i, 1, axis=0), state)],
    "two scatters": lambda state, other, table, i: [
        (eg.scatter_add(eg.scatter(state, i % 8, 1, axis=0), i, _rows(table, i), axis=0), state)
    ],
    "scatter into another": lambda state, other, table, i: [(eg.scatter_add(table, i, other, axis=0), state)],
    "scatter, then read": _scatter_then_read,
    "index from a scatter": _index_from_a_scatter,
}


def _arguments(rows=(5, -1, 0, 2, 1, 3)):
    floats = [np.arange(n * 40, dtype=np.float32).reshape(n, 40) % 7 + n for n in (8, 6, 8)]
    return [*floats, np.array(rows, np.int32)[:, None]]


def _require_refused(call, arrays, expected, fetch):
    with pytest.raises(IndexError, match="out of range") as caught:
        call()
        eg.synchronize()
    assert isinstance(caught.value, eg.Error)
    for array, before in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(fetch(array), before)


def check_update(name, place=np.array, fetch=np.asarray, **options):
    fusion = eg.Fusion()
    for value, into in UPDATES[name](*(fusion.input(x.shape, x.dtype) for x in _arguments())):
        fusion.output(value, into=into)
    program = eg.compile(fusion, **options)
    for bad in (8, -9):
        given = _arguments((5, -1, 0, 2, bad, 3))
        placed = [place(x) for x in given]
        _require_refused(lambda placed=placed: program(*placed), placed, given, fetch)
        with pytest.raises(IndexError):
            eg.reference(fusion, *given)
    given = _arguments()
    placed = [place(x) for x in given]
    result, expected = program(*placed), eg.reference(fusion, *given)
    for found, wanted in zip(placed, given, strict=True):
        np.testing.assert_array_equal(fetch(found), wanted)
    if fusion.outputs:
        np.testing.assert_array_equal(fetch(result), expected)


def check_out(place=np.array, fetch=np.asarray, **options):
    """Into an array of its own, a strided one, and an argument."""
    fusion, table = eg.Fusion(), _arguments()[0]
    fusion.output(eg.take(fusion.input(("n", 40), eg.float32), fusion.input("n", eg.int64), axis=0))
    program, good, bad = eg.compile(fusion, **options), np.arange(8)[::-1].copy(), np.arange(8) + 1
    source = place(table)
    for out in (place(-table), place(-table.T.copy()).T, source):
        before = fetch(out).copy()
        for _ in range(2):
            _require_refused(lambda out=out: program(source, place(bad), out=out), [out], [before], fetch)
        for _ in range(2):
            expected = fetch(source)[good]
            assert program(source, place(good), out=out) is out
            np.testing.assert_array_equal(fetch(out), expected)
    with pytest.raises(eg.Error, match=r"out\[0\] must be float32\[8, 40\]"):
        program(source, place(good), out=place(table[:4]))
