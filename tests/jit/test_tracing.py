import copy
import enum
import math
import numbers
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch

import egfuse as eg
from egfuse.compiler.pipeline import Pipeline

X = np.arange(600, dtype=np.float32).reshape(60, 10)
Pair = namedtuple("Pair", "low high")


@pytest.fixture
def compiled(monkeypatch):
    """The fusion of each specialization that is compiled or read from the cache."""
    seen, executable = [], Pipeline.executable
    monkeypatch.setattr(Pipeline, "executable", lambda self, r: (seen.append(self.fusion), executable(self, r))[1])
    return seen


def test_nesting_keywords_and_names():
    @eg.jit(numerics="strict")
    def f(x, bounds, *rest, weights, label="none"):
        """Clips."""
        return {
            "clipped": [eg.clip(x, *bounds) * weights["gain"]],
            "pair": Pair(x + rest[0], len(rest)),
            "label": label,
        }

    arguments, keywords = (X, Pair(2.0, 5.0), X), {"weights": {"gain": X}, "label": "a"}
    for _ in range(2):
        result = f(*arguments, **keywords)
        np.testing.assert_array_equal(result["clipped"][0], X.clip(2, 5) * X)
        np.testing.assert_array_equal(result["pair"].low, 2 * X)
        assert (result["pair"].high, result["label"], f.__doc__) == (1, "a", "Clips.")
    names = [argument.name for argument in f.trace(*arguments, **keywords).arguments]
    assert names == ["x", "bounds_low", "bounds_high", "rest_0", "weights_gain"]


@pytest.mark.parametrize("wrap", [lambda y: (y,), lambda y: [y, y], lambda y: (y, None), lambda y: None])
def test_containers_survive_a_warm_call(wrap):
    f = eg.jit(lambda x: wrap(-x))
    for _ in range(2):
        result = f(X)
        assert type(result) is type(wrap(-X))
        np.testing.assert_equal(result, wrap(-X))


def test_floats_and_numpy_scalars_compile_once(compiled):
    f = eg.jit(lambda x, a, b: x * a + b)
    for n in range(4):
        result = f(X, n / 2, np.int32(n))
        np.testing.assert_array_equal(result, X * (n / 2) + np.int32(n), strict=True)
    assert len(compiled) == 1


@pytest.mark.parametrize(
    "factor",
    [lambda a: a in {1.0, 2.0}, lambda a: {1.0: 5}.get(a, 2), lambda a: (a > 0) + (a > 1), lambda a: True + (a > 1)],
)
@pytest.mark.parametrize("kind", [float, np.float32])
def test_a_scalar_means_what_it_does_in_python(factor, kind):
    f = eg.jit(lambda x, a: x * factor(a))
    for a in map(kind, (1, 3)):
        np.testing.assert_array_equal(f(X, a), X * factor(a))


def swallowing(a):
    try:
        return float(a) * 2
    except Exception:
        return 7


@pytest.mark.parametrize(
    "factor",
    [
        lambda a: 2 if isinstance(a, float) else 3,
        lambda a: 2 if isinstance(a, numbers.Real) and a > 0 else 3,
        lambda a: 2 if np.isscalar(a) and a > 0 else 3,
        lambda a: 2 if isinstance(a + 1, float | np.floating) else 3,
        lambda a: 2 if type(a) in (float, np.float32) else 3,
        lambda a: 2 if isinstance(a, eg.Tensor) else 3,
        lambda a: 2 if hasattr(a, "shape") else 3,
        lambda a: len(f"{a}"),
        swallowing,
    ],
)
def test_a_test_of_a_scalars_type_sees_the_number(factor):
    f = eg.jit(lambda x, a: x * factor(a))
    for a in (0.0, 1.25, np.float32(0), np.float32(1.25)):
        np.testing.assert_array_equal(f(X, a), X * factor(a))


def test_scalars_stay_open_through_isinstance_and_arithmetic(compiled):
    def step(xp, x, rate, beta):
        scale = rate / (1 - beta**3) if isinstance(rate, float) else 0
        return xp.where((x > rate) & (2 * beta != x), x * -scale, beta) / xp.sqrt(beta + 1), 2 * rate

    f = eg.jit(lambda *arguments: step(eg, *arguments))
    for rate, beta in [(1e-3, 0.9), (0.1, 0.999), (0.0, 0.3)]:
        for found, expected in zip(f(X, rate, beta), step(np, X, rate, beta), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert len(compiled) == 1


def test_a_test_of_the_exact_type_is_right_whatever_comes_first(compiled):
    def dropout(x, p):
        return x * (1 - p) if type(p) is float and p > 0.2 else x + p

    f = eg.jit(lambda x, p: dropout(x, p))
    for p in (0.0, 0.5, 0.125, 0.0625, 0.5):
        np.testing.assert_array_equal(f(X, p), dropout(X, p))
    assert len(compiled) == 2


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
def test_a_test_of_an_arrays_type_sees_the_array(make):
    def kinds(x):
        match x:
            case np.ndarray():
                matched = "NumPy"
            case _:
                matched = "other"
        return matched, isinstance(x, np.ndarray), isinstance(x, (list, torch.Tensor)), torch.is_tensor(x)

    def f(x, y):
        return [kinds(each) for each in (x, y, x * 2) * 20]  # so often that Python specialises the calls

    assert eg.jit(f)(make(X), X) == f(make(X), X)


@pytest.mark.filterwarnings("ignore:Using a non-tuple")
@pytest.mark.parametrize("use", [torch.as_tensor, lambda x: torch.ones(3)[x]])
def test_native_code_is_not_told_that_a_tensor_is_its_own(use):
    with pytest.raises((eg.Error, TypeError, RuntimeError)):
        eg.jit(lambda x: isinstance(x, torch.Tensor) and use(x))(torch.ones(3))


Rate = enum.Enum("Rate", {"low": 1.0, "high": 2.0}, type=float)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, how: x + (how == "add"), [np.str_("sub"), np.str_("add")]),
        (lambda x, rate: x + (rate is Rate.high), [Rate.low, Rate.high]),
        (lambda x, table: x + len(repr(*table)), [{1: None}, {True: None}, {1.0: None}, {0.0: None}, {-0.0: None}]),
        (lambda x, a: x + math.isnan(a), [1.0, math.nan, -math.nan]),
    ],
)
def test_values_that_could_be_taken_for_each_other(function, values):
    f = eg.jit(function)
    for value in values:
        np.testing.assert_array_equal(f(X, value), function(X, value))


def test_one_array_may_be_two_arguments():
    f = eg.jit(lambda x, y: x - y[::-1])
    for x, y in [(X, X), (X, X + 1), (X, X)]:
        np.testing.assert_array_equal(f(x, y), x - y[::-1])


def test_a_dtype_equals_that_of_another_library():
    for own, other in [
        (np.float32, np.float16),
        (X.dtype, np.dtype(int)),
        ("float32", None),
        (torch.float32, torch.int8),
    ]:
        assert eg.float32 == own and own == eg.float32
        assert eg.float32 != other and other != eg.float32


def test_dtypes_pass_between_libraries():
    cast = eg.jit(lambda x, dtype, function: eg.astype(function(x), dtype))
    for given, expected in [(torch.float16, np.float16), (torch.int32, np.int32), (copy.deepcopy(eg.int32), np.int32)]:
        np.testing.assert_array_equal(cast(X, given, np.negative), (-X).astype(expected), strict=True)

    def f(x):
        return x * np.finfo(x.dtype).eps * np.issubdtype(x.dtype, np.floating)

    np.testing.assert_array_equal(eg.jit(f)(X), f(X))


def test_len_and_numpys_elementwise_functions():
    def f(x):
        return np.maximum(np.exp(-x), np.float32(0.5) < x) / len(x) + np.power(x, np.ndim(x))

    np.testing.assert_allclose(eg.jit(f)(X), f(X), rtol=1e-6)


def test_a_float_whose_value_is_needed_is_static():
    f = eg.jit(lambda x, a: x * math.copysign(2, a))
    assert [f(X, a)[0, 1] for a in (0.0, -0.0, 0.0)] == [2, -2, 2]


def test_an_int_in_arithmetic_compiles_twice(compiled):
    f = eg.jit(lambda x, step, axis: eg.sum(x * (2 * step + 1), axis=axis))
    for step in range(6):
        np.testing.assert_array_equal(f(X, step, 1), (X * (2 * step + 1)).sum(1))
    assert len(compiled) == 2
    np.testing.assert_array_equal(f(X, 1, 0), (X * 3).sum(0))
    np.testing.assert_array_equal(f.compile(X, 4, 1)(X), (X * 9).sum(1))


def test_static_values_that_are_equal_in_python_stay_apart():
    f = eg.jit(lambda x, how: x + {1: 10, 2: 20}.get(how, 0) if type(how) is int else x - 1)
    assert [f(X, how)[0, 0] for how in (1, True, 2, 3, None, 1)] == [10, -1, 20, 0, -1, 10]


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x - xp.mean(x, axis=0, keepdims=True),
        lambda xp, x: xp.var(x, axis=0, correction=1) * x.shape[0],
        lambda xp, x: xp.reshape(x, (-1, 5))[1:] + 1,
        lambda xp, x: xp.concat([x, xp.flip(x, axis=0)], axis=0),
        lambda xp, x: xp.take(x, xp.argmax(x, axis=1), axis=0),
    ],
)
def test_a_changing_extent_becomes_symbolic(function, compiled):
    f = eg.jit(lambda x: function(eg, x))
    for rows in (60, *range(33, 40)):
        np.testing.assert_allclose(f(X[:rows]), function(np, X[:rows]), rtol=1e-5)
    assert len(compiled) == 2 and compiled[1].inputs[0].shape[1] == 10


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] % 2 == 0 else x * 3,
        lambda x: x * 2 if x.shape[0] > 4 else -x,
        lambda x: x / math.sqrt(x.shape[0]),
        lambda x: (-x, x.shape[0]),
    ],
)
def test_python_code_that_looks_at_a_size_stays_right(function):
    f = eg.jit(function)
    for rows in (3, 5, 4, 7):
        x = np.ones((rows, 2), np.float32)
        np.testing.assert_equal(f(x), function(x))


def test_extents_that_were_equal_may_part_or_broadcast():
    f = eg.jit(lambda x, y: (eg.sum(x) + y, x[:1] * y))
    for m, n in [(3, 3), (5, 5), (5, 6), (6, 1), (6, 6)]:
        np.testing.assert_equal(f(X[:m], X[:n]), (X[:m].sum() + X[:n], X[:1] * X[:n]))


def test_a_jitted_function_fuses_into_another():
    square = eg.jit(lambda x: x * x)
    program = eg.jit(lambda x: square(x) + 1).compile(X)
    assert len(program.kernels) == 1
    np.testing.assert_array_equal(program(X), X * X + 1)


class Scaler:
    def __init__(self):
        self.gain, self.scaled = 2, eg.jit(self.scaled)

    def scaled(self, x):
        return x * self.gain

    @eg.jit
    def decorated(self, x, gain=2):
        return x * gain

    @staticmethod
    @eg.jit
    def negated(x):
        return -x


def test_a_decorated_method_is_refused():
    with pytest.raises(eg.Error, match=r"self\.decorated = jit\(self\.decorated\)"):
        Scaler().decorated(X, 3)
    np.testing.assert_array_equal(Scaler().negated(X), -X)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_jitted_function_can_be_copied_and_sent_to_another_process(copied):
    assert copied(Scaler.negated) is Scaler.negated
    first = Scaler()
    first.scaled(X)
    second = copied(first)
    second.gain = 3
    np.testing.assert_equal((first.scaled(X), second.scaled(X)), (X * 2, X * 3))


def test_out():
    out = {"y": np.empty_like(X)}
    assert eg.jit(lambda x: {"y": -x})(X, out=out)["y"] is out["y"]
    np.testing.assert_array_equal(out["y"], -X)
    f, low, high = eg.jit(lambda x: [{"low": -x, "label": "a", "high": x + 1}]), np.empty_like(X), np.empty_like(X)
    f(X, out=[{"high": high, "low": low}])
    np.testing.assert_equal((low, high), (-X, X + 1))
    with pytest.raises(eg.Error, match="out has the keys"):
        f(X, out=[{"hi": high, "low": low}])
    np.testing.assert_array_equal(eg.jit(lambda x, out: x + out)(X, out=X), 2 * X)


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (lambda x, a: x if eg.sum(x) > a else -x, (X, 1.0), "has no value"),
        (lambda x, y: x + y, (X,), "missing a required argument: 'y'"),
        (lambda x, y: x + y, (X, X.T), "do not broadcast"),
        (lambda x, y: x, (X, {1, 2}), "'y' must be an array, a number.*set"),
        (lambda x: x.unsqueeze(0), (X,), r"\.unsqueeze .* cannot be traced, at test_tracing.py:\d+"),
        (lambda x: eg.sum(x, dim=1), (X,), r"test_tracing.py:\d+: .*'dim'; it takes \(x, /, axis=None, "),
        (lambda x: eg.reshape(x, 10, 60), (X,), r"too many positional arguments; it takes \(x, "),
        (lambda x: torch.exp(x), (X,), "write egfuse.exp.*torch.compile"),
        (lambda x: len(eg.sum(x)), (X,), "first axis"),
        (lambda x: range(eg.argmax(x)), (X,), "has no value"),
        (lambda x, n: x[:n], (X, np.array(3)), "slice's bound.*with a mask"),
        (lambda x: {1}, (X,), "returns a set"),
    ],
)
def test_errors(function, arguments, cause):
    with pytest.raises(eg.Error, match=cause):
        eg.jit(function)(*arguments)


def test_the_reference_of_a_jitted_function_is_that_of_its_trace():
    f = eg.jit(lambda x: -x)
    with pytest.raises(eg.Error, match=r"takes a Fusion.*\.trace"):
        eg.reference(f, X)
    np.testing.assert_array_equal(eg.reference(f.trace(X), X), -X)
