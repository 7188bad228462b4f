"""What each row of the op table says of its op is true of its NumPy meaning, and reaches the manual."""

import itertools

import numpy as np
import pytest

from egfuse.ir.ops import PUBLIC_OPS
from tests.ir import op_reference

OF_FLOATS = [op for op in PUBLIC_OPS if "float" in op.kinds and op.arity < 3]
SIZES = np.concatenate([np.geomspace(1e-30, 0.01, 15), np.arange(0.02, 8, 0.02), np.geomspace(8, 1e30, 15)])


def each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@each([op for op in OF_FLOATS if op.monotonic])
def test_monotonic(op):
    for signs in itertools.product((-1, 1), repeat=op.arity):
        values = op.numpy(*np.meshgrid(*(sign * SIZES for sign in signs)))
        for axis in range(op.arity):
            steps = np.diff(values, axis=axis)
            assert not ((steps > 0).any(axis) & (steps < 0).any(axis)).any()


@each([op for op in OF_FLOATS if not op.predicate])
def test_the_ends_of_an_interval_bound_it_unless_it_is_singular(op):
    chance = np.random.default_rng(0)
    values, doubts = chance.uniform(-6, 6, (op.arity, 500)), 10 ** chance.uniform(-3, 1, (op.arity, 500))
    centre = op.numpy(*values)

    def furthest(steps):
        moves = np.array(list(itertools.product(steps, repeat=op.arity)))[..., None]
        return np.array([abs(op.numpy(*(values + move * doubts)) - centre) for move in moves])

    excused = op.singular(*values, *doubts) if op.singular else False
    # A smooth extreme between the ends is of the second order in the doubt.
    beyond = np.fmax.reduce(furthest(np.linspace(-1, 1, 9))) > 1.01 * furthest((-1, 1)).max(0) + (doubts**2).sum(0)
    assert not (beyond & np.logical_not(excused)).any(), "its row needs `singular`"


@each(OF_FLOATS)
def test_sees_sign(op):
    pairs = np.array(list(itertools.product([0.0, np.nan, -2.0, 3.0], repeat=op.arity))).T
    flipped = np.where((pairs == 0) | np.isnan(pairs), -pairs, pairs)
    a, b = op.numpy(*pairs), op.numpy(*flipped)
    assert op.sees_sign or not (np.isfinite(a) & (a != b)).any()


def test_the_manual_is_current():
    assert op_reference.PAGE.read_text("utf-8") == op_reference.current_page(), "python -m tests.ir.op_reference"
