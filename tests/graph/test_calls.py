"""Calls of functions that egfuse cannot see into, between its kernels."""

import random
import tracemalloc
import weakref

import numpy as np
import pytest

import egfuse as eg
from egfuse.compiler.pipeline import compile_at_random
from egfuse.compiler.workers import Job, _compile
from egfuse.extract.random_choices import RandomChoices
from egfuse.graph.calls import OPAQUE, Array, Operand, call, opaque_input, opaque_output, stored, without_calls
from egfuse.runtime import cache
from egfuse.runtime.targets import target_named

X = np.random.default_rng(0).standard_normal((6, 8)).astype(np.float32)


def like(fusion, function, x, *others, **options):
    operands = [Operand(each) for each in (x, *others)]
    return call(fusion, function, operands, Array(x.shape, x.dtype), name="f", **options)


def started(shape=X.shape):
    fusion = eg.Fusion()
    return fusion, fusion.input(shape, "float32")


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_kernels_on_both_sides_of_a_call_stay_apart(target):
    fusion, x = started(("rows", 8))
    centred = x - eg.mean(x, axis=1, keepdims=True)
    fusion.output(x + like(fusion, np.sort, centred) * centred)
    program = eg.compile(fusion, target=target)
    for x in (X, X[:5], X[::-1], X[:1], X[:0]):
        centred = x - x.mean(1, keepdims=True)
        np.testing.assert_allclose(program(x), x + np.sort(centred) * centred, atol=1e-6)
    assert "call f, after kernel 1" in str(program.specialize(rows=6).explain())


def test_every_call_runs_once_and_in_order():
    fusion, x = started()
    log = []
    first, second = (like(fusion, lambda x, n=n: log.append(n) or x + n, x) for n in (1, 2))
    call(fusion, lambda: log.append(3), [], [], name="unused")
    fusion.output(second * 2)
    fusion.output(first * 2)
    np.testing.assert_array_equal(eg.compile(fusion)(X), [(X + 2) * 2, (X + 1) * 2])
    assert log == [1, 2, 3]


def test_sizes_opaque_values_and_several_results():
    fusion = eg.Fusion()
    token, x = opaque_input(fusion), fusion.input(("n", 8), "float32")
    results = [Array((2 * x.shape[0],), "float32"), OPAQUE]
    ones, note = call(fusion, lambda t, n: (np.ones(n, "f"), [t, n]), [token, 2 * x.shape[0]], results, name="f")
    late = fusion.scalar("float32")
    fusion.output(ones * late)
    opaque_output(fusion, note)
    program = eg.compile(fusion)
    for token, rows in (("a", 6), (None, 5), (X, 6)):
        scaled, note = program(token, X[:rows], 3.0)
        assert scaled.tolist() == [3] * 2 * rows and note[0] is token and note[1] == 2 * rows


def test_what_is_in_memory_is_passed_and_returned_with_no_kernel():
    fusion, x = started()
    seen = []
    made = like(fusion, lambda *x: seen.extend(x) or seen.append(X + 1) or seen[-1], x)
    call(fusion, seen.append, [Operand(made.T, (1, 8))], [], name="g")
    fusion.output(made, strides=(8, 1))
    fusion.output(made[1:, 2])
    program = eg.compile(fusion)
    whole, column = program(X)
    assert not program.kernels and seen[0] is X and whole is seen[1]
    assert np.shares_memory(column, whole) and np.shares_memory(seen[2], whole)
    np.testing.assert_array_equal(seen[2], X.T + 1)


def test_a_view_of_another_output_costs_no_kernel():
    fusion, x = started()
    fusion.output(base := stored(fusion, -x, (8, 1)))
    fusion.output(base.T[1:])
    program = eg.compile(fusion)
    whole, view = program(X)
    assert len(program.kernels) == 1 and np.shares_memory(whole, view)
    np.testing.assert_array_equal(view, -X.T[1:])


def test_operands_have_the_strides_that_were_asked_for():
    fusion, x = started()
    seen = []
    call(fusion, lambda *x: seen.extend(x), [Operand(x, (1, 6)), Operand(-x, (9, 1)), Operand(-x)], [], name="f")
    eg.compile(fusion)(X)
    assert [x.strides for x in seen] == [(4, 24), (36, 4), (32, 4)]
    np.testing.assert_array_equal(seen, [X, -X, -X])


@pytest.mark.parametrize("make", [lambda x: x, eg.exp, lambda x: eg.cumulative_sum(x, axis=0)])
def test_a_callee_may_write_into_an_operand_of_its_own(make):
    fusion, x = started()
    value = make(x)
    filled = call(fusion, lambda x: x.fill(7) or x, [Operand(value, own=True)], Array(x.shape, x.dtype), name="fill")
    fusion.output(filled + value)
    given = X.copy()
    np.testing.assert_allclose(eg.compile(fusion)(given), 7 + np.asarray(make(X)), rtol=1e-6)
    np.testing.assert_array_equal(given, X)


def test_a_result_of_another_layout_is_copied_and_one_of_another_shape_refused():
    fusion, x = started()
    answers = [X, np.asfortranarray(X), np.concatenate([[np.float32(0)], X.ravel()])[1:].reshape(6, 8), X, X.T, None]
    fusion.output(-like(fusion, lambda _: answers.pop(0), x))
    program = eg.compile(fusion)
    for _ in range(4):
        np.testing.assert_array_equal(program(X), -X)
    with pytest.raises(eg.Error, match=r"f.out0 must be a NumPy array of float32\[6, 8\].*\[8, 6\]"):
        program(X)
    with pytest.raises(eg.Error, match="out0 must be an array"):
        program(X)
    with pytest.raises(IndexError):  # the callee's own error
        program(X)


@pytest.mark.parametrize("aliases", [False, True])
def test_an_update_waits_for_whatever_reads_the_old_value(aliases):
    fusion, x = started()
    old = like(fusion, (lambda x: x) if aliases else np.copy, x, aliases=aliases)
    fusion.output(x + 1, into=x)
    fusion.output(like(fusion, np.negative, old * 2))
    np.testing.assert_array_equal(eg.compile(fusion)(given := X.copy()), -2 * X)
    np.testing.assert_array_equal(given, X + 1)


def test_a_call_reads_a_cache_where_it_is_updated():
    fusion, table = started()
    row, seen = fusion.input((1,), "int64"), []
    new = eg.scatter(table, row[:, None], 1.0, axis=0)
    fusion.output(new, into=table)
    picks = call(fusion, lambda x: seen.append(x) or np.int64([2]), [Operand(new)], Array((1,), "int64"), name="f")
    fusion.output(eg.take(new, picks, axis=0))  # whose check cannot hold the scatter back
    program, given = eg.compile(fusion), X.copy()
    assert program(given, np.int64([2])).tolist() == [[1] * 8] and seen[0] is given
    with pytest.raises(eg.Error, match="out of range"):
        program(given, np.int64([6]))
    np.testing.assert_array_equal(given, np.where(np.arange(6)[:, None] == 2, 1, X))


def test_a_boxed_call_lets_go_of_each_argument_after_its_last_use():
    fusion, x = started()
    y, alive = fusion.input(X.shape, "float32"), []
    fusion.output(like(fusion, lambda x: alive.append([each() is not None for each in held]) or x.copy(), -x) + y)
    program = eg.compile(fusion)
    for _ in range(2):
        arguments = [X.copy(), X.copy()]
        held = list(map(weakref.ref, arguments))
        (result,) = program.boxed(arguments)
        assert not arguments and not result.any()
    assert alive == [[False, True]] * 2


@pytest.mark.parametrize("through_calls", [False, True])
def test_a_backward_pass_holds_few_gradients_at_once(through_calls):
    """Each layer computes a value again from a saved one, and gives a weight's gradient. Two weights are tied."""
    fusion, g = started((4096, 32))
    w, gradients = fusion.input((32, 32), "float32"), []
    for _ in range(12):
        saved = eg.tanh(fusion.input(g.shape, "float32"))
        if through_calls:
            gradients.append(eg.sum(saved * g, axis=0))
            g = like(fusion, np.multiply, g, saved) * 2
        else:
            gradients.append(saved.T @ g)
            g = g @ w
    for gradient in (gradients.pop() + gradients.pop(1), *reversed(gradients)):
        fusion.output(gradient)
    program = eg.compile(fusion)
    arguments = [np.zeros(x.shape, "f") for x in fusion.inputs]
    program(*arguments)
    tracemalloc.start()
    program(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4.5 * arguments[0].nbytes


def test_the_cache_and_the_workers_know_a_call_by_its_signature():
    def built(function):
        fusion, x = started((6, "n"))
        fusion.output(like(fusion, function, x * 3.25) + 1)
        return fusion

    job = Job(fusion := built(None), {}, target_named("cpu"), {"n": 8})
    _compile(None, *fusion.portable(), job.options, job.target, job.sizes)
    assert cache.read(job.entry()) is not None
    assert Job(without_calls(fusion), {}, job.target, job.sizes).entry() != job.entry()
    for function in (np.abs, np.negative):
        np.testing.assert_allclose(eg.compile(built(function))(X), function(X * 3.25) + 1, rtol=1e-6)


def test_what_cannot_hold_a_call_says_so(tmp_path):
    fusion, x = started()
    fusion.output(like(fusion, np.sort, x))
    program = eg.compile(fusion)
    for attempt in (
        lambda: fusion.save(tmp_path / "f.json"),
        lambda: eg.reference(fusion, X),
        lambda: eg.validate(program, X),
        lambda: program(X, out=X.copy()),
    ):
        with pytest.raises(eg.Error, match="calls a function which egfuse lacks: f"):
            attempt()
    assert not list(tmp_path.iterdir())


def random_program(seed, xp, arguments, called):
    """New values of the first two arguments, and some results. `called` applies a NumPy function to its operands."""
    rng, values = random.Random(seed), list(arguments)
    steps = [
        lambda a, b: xp.tanh(a) * b,
        lambda a, b: a.T + b,
        lambda a, b: a - xp.mean(b, axis=rng.randrange(2), keepdims=True),
        lambda a, b: a @ b / 48,
        lambda a, b: xp.flip(a, axis=0),
        lambda a, b: called(lambda a, b: np.sort(a) - b, [a, b], rng.choice([None, (48, 1), (1, 48), (50, 1)])),
        lambda a, b: called(lambda a: a, [a], None, aliases=True),
        lambda a, b: called(lambda a: np.negative(a, out=a), [a], (48, 1), own=True),
    ]
    for _ in range(14):
        values.append(rng.choice(steps)(rng.choice(values[-4:]), rng.choice(values)))
    return [rng.choice(values) for _ in range(2)], [values[-1] + 0.5, rng.choice(values) + 0.25]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 90))])
def test_random_graphs_of_calls_products_and_updates(seed):
    fusion = eg.Fusion()

    def called(function, operands, strides, own=False, aliases=False):
        passed = [Operand(x, strides, own) for x in operands]
        return call(fusion, function, passed, Array((48, 48), "float64"), name="f", aliases=aliases)

    inputs = [fusion.input((48, 48), "float64") for _ in range(3)]
    updates, results = random_program(seed, eg, inputs, called)
    for target, update, result in zip(inputs, updates, results, strict=False):
        fusion.output(update, into=target)
        fusion.output(result)
    arrays = np.random.default_rng(seed).standard_normal((3, 48, 48))
    expected = random_program(seed, np, arrays.copy(), lambda f, operands, *_, **__: f(*map(np.copy, operands)))
    choices = RandomChoices(seed, terms=True, schedules=True) if seed % 2 else None
    results = compile_at_random(fusion, choices).boxed(list(arrays))
    np.testing.assert_allclose((arrays[:2], results), expected, atol=1e-9)
