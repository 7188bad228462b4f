"""Array code as people write it: arrays from outside, complex numbers, other libraries, and what cannot be traced."""

import functools
import types
import warnings

import numpy as np
import pytest
import torch

import egfuse as eg
from egfuse.compiler.pipeline import Pipeline
from egfuse.jit import recorder
from egfuse.jit.table import dispatch, entries
from egfuse.jit.tracing import Tracer
from tests.jit.test_captured import counting

X = np.arange(1.0, 7.0)
TABLE = np.ones(6)

pytestmark = pytest.mark.filterwarnings("error")


def looked_up(x):
    return TABLE[x.astype(int) - 1] * x


class Model:
    shared = TABLE

    def __init__(self):
        self.weights = [TABLE]

    def __call__(self, x):
        return sum(x * (w + 0) for w in self.weights)

    def by_class(self, x):
        return x * self.shared


class Forgetful(Model):
    def __getstate__(self):
        return {"weights": []}


class Owner(Model):
    def __del__(self):
        self.weights.clear()


class Operator:
    def __mul__(self, x):
        return x * (TABLE + 0)


def ways_to_capture():
    table, settings, inner, operator = (
        TABLE,
        types.SimpleNamespace(arrays={"t": (TABLE,)}),
        eg.jit(looked_up),
        Operator(),
    )
    return {
        "global": lambda x: x * (TABLE * 2).T / 2,
        "closure": lambda x: np.sqrt(table**2) * x,
        "element": lambda x: x * table[0],
        "helper": lambda x: looked_up(x),
        "jitted": lambda x: inner(x),
        "default": lambda x, t=TABLE: x * t.mean(),
        "path": lambda x: x * settings.arrays["t"][0].copy(),
        "partial": functools.partial(lambda t, x: x * abs(-t), TABLE),
        "callable": Model(),
        "method": Model().by_class,
        "state that is not pickled": Forgetful(),
        "traced: an owner": Owner(),
        "traced: a value": lambda x: x * float(TABLE[0]),
        "traced: a class": lambda x: x * (Model.shared + 0),
        "traced: an operator": lambda x: operator * x,
    }


@pytest.mark.parametrize("name", ways_to_capture())
def test_a_captured_array_is_an_input(name, monkeypatch):
    f, compiled = eg.jit(ways_to_capture()[name]), counting(monkeypatch, Pipeline, "executable")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for number in (2, 3, 4):
            TABLE[:] = number
            np.testing.assert_allclose(f(X), X * number)
            traces = counting(monkeypatch, Tracer, "trace") if number == 2 else traces  # noqa: F821
    is_traced = name.startswith("traced")
    assert (bool(warned), bool(traces)) == (is_traced, is_traced) and len(compiled) <= 1 + is_traced


def test_a_captured_array_may_be_rebound_changed_and_returned(monkeypatch):
    def step(x):
        total[1:] += x[1:]
        return total

    f, compiled = eg.jit(step), counting(monkeypatch, Pipeline, "executable")
    for _ in range(3):
        total = np.zeros(6)
        assert f(X) is f(X) is total and total.tolist() == [0, *2 * X[1:]]
    assert len(compiled) <= 2
    total = np.zeros(6, np.float32)
    assert f(X).dtype == np.float32


def test_a_captured_array_that_is_also_an_argument():
    def bump(x):
        x += 1
        return x + weights

    weights = X.copy()
    same = eg.jit(lambda x: x * 2 if x is weights else x * 3)
    assert same(X)[0] == 3
    with pytest.warns(UserWarning, match="uncompiled"):
        assert same(weights)[0] == 2 and eg.jit(bump)(weights)[0] == 4


def test_a_list_of_captured_arrays_that_the_function_changes():
    def step(x):
        weights.append(weights[0])
        return x * weights[0] * len(weights)

    weights, f = [X], eg.jit(step)
    with pytest.warns(UserWarning, match="traced at each call"):
        assert [f(X)[0], f(X)[0]] == [2, 3] and len(weights) == 3


@pytest.mark.parametrize("xp", [np, torch])
def test_an_array_that_the_function_makes_is_read_when_it_is_used(xp):
    def f(x):
        made = xp.arange(6)
        first = x * made
        made[0] = 9
        return first + x * made, made

    jitted, x = eg.jit(f), xp.asarray(X)
    for _ in range(2):
        found = jitted(x)
        np.testing.assert_equal([*map(np.asarray, found)], [*map(np.asarray, f(x))])
        found[1][...] = -1
    np.testing.assert_array_equal(jitted.compile(x)(x)[0], f(x)[0])


def test_numpys_conversions_take_a_traced_array():
    def f(x, scale):
        x = np.asarray(x, dtype=float)
        x[0] = 7
        return np.array([x.sum(), 1, x[1] * scale]) * np.asarray([1, 2, 3])

    ours, theirs = X.copy(), X.copy()
    np.testing.assert_equal((eg.jit(f)(ours, 0.5), ours), (f(theirs, 0.5), theirs))


def test_sizes_that_change_share_a_program(monkeypatch):
    def f(x):
        return np.where(x > x.mean(), np.diff(x, prepend=0), 0).cumsum().reshape(-1, 1) * X

    jitted, fusions = eg.jit(f), counting(monkeypatch, Pipeline, "executable")
    for n in (33, 35, 37, 39):
        np.testing.assert_allclose(jitted(x := np.arange(n) ** 2.0), f(x))
    assert len({pipeline.fusion for pipeline, _ in fusions}) == 2


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
def test_complex_arrays(make):
    def step(z, x):
        z *= 1j
        z[abs(z) > 3] = 0
        return z, (z.conj() * x / (z + 9)).sum(0), z.imag

    f = eg.jit(step)
    for _ in range(2):
        ours, theirs = (make(np.outer(X, [1 + 2j, 0.5j]).astype("c8")) for _ in range(2))
        found, expected = f(ours, make(X[:2])), step(theirs, make(X[:2]))
        assert found[0] is ours and np.shares_memory(found[2], ours)
        for mine, other in zip(found, expected, strict=True):
            np.testing.assert_allclose(np.asarray(mine), np.asarray(other), rtol=1e-6, strict=True)


def test_a_real_tensor_viewed_as_complex():
    def f(x):
        return torch.view_as_complex(x), torch.view_as_complex(x[1:]), torch.view_as_complex(x * 2)

    x = torch.arange(6.0).reshape(3, 2)
    torch.testing.assert_close(eg.jit(f)(x), f(x))


def test_a_complex_number_is_static():
    f = eg.jit(lambda x, c: x * c)
    for c in (1j, 2j, np.complex64(3j), np.complex64(4j)):
        np.testing.assert_array_equal(f(X, c), X * c, strict=True)
    np.testing.assert_allclose(eg.exp(X * 1j), np.exp(X * 1j))


def test_calls_of_the_library_between_kernels():
    def f(a, b, scale):
        solution = np.linalg.solve(a + np.eye(6), b * scale)
        return a, np.fft.irfft(np.fft.rfft(solution) * 1j, 6) + np.median(solution)

    jitted, a = eg.jit(f), np.outer(X, X)
    for scale in (1.0, 2.0):
        np.testing.assert_allclose(jitted(a, X, scale)[1], f(a, X, scale)[1])
    assert jitted(a, X, 2.0)[0] is a
    with pytest.raises(np.linalg.LinAlgError):
        jitted(-np.eye(6), X, 2.0)
    assert eg.jit(lambda x: np.sort(-x))(X, out=(out := np.empty(6))) is out and out[0] == -6


def test_calls_that_differ_in_a_keyword_do_not_share_a_program():
    f = eg.jit(lambda x: np.quantile(x, level))
    for level in (0.0, 0.5, 1.0):
        assert f(X) == np.quantile(X, level)


def test_a_predicate_of_a_tensor_is_bool():
    x = torch.ones(2)
    assert {y.dtype for y in eg.jit(lambda x: (eg.isnan(x), eg.less(x, 2)))(x)} == {torch.bool}


STANDARD = """
    arange asarray empty empty_like eye from_dlpack full full_like linspace meshgrid ones ones_like tril triu zeros
    zeros_like astype can_cast result_type clip imag real round take take_along_axis matrix_transpose tensordot
    broadcast_arrays broadcast_to concat expand_dims flip moveaxis permute_dims repeat reshape roll squeeze stack tile
    unstack argmax argmin count_nonzero searchsorted where argsort sort cumulative_prod cumulative_sum max mean min prod
    std sum var all any diff linalg.cholesky linalg.cross linalg.det linalg.diagonal linalg.eigh linalg.eigvalsh
    linalg.inv linalg.matmul linalg.matrix_norm linalg.matrix_power linalg.matrix_rank linalg.matrix_transpose
    linalg.outer linalg.pinv linalg.qr linalg.slogdet linalg.solve linalg.svd linalg.svdvals linalg.tensordot
    linalg.trace linalg.vecdot linalg.vector_norm fft.fft fft.ifft fft.fftn fft.ifftn fft.rfft fft.irfft fft.rfftn
    fft.irfftn fft.hfft fft.ihfft fft.fftshift fft.ifftshift
"""


def test_the_namespace_has_the_standard():
    functions = [functools.reduce(getattr, name.split("."), np) for name in STANDARD.split()]
    assert {*map(dispatch.name_of, functions)} <= {*entries.ENTRIES, *dispatch.CALLED}

    def f(x):
        xp = x.__array_namespace__(api_version="2023.12")
        made = xp.zeros(x.shape, dtype=xp.float32, device=x.device)
        made[1:] = xp.linalg.vector_norm(x) + xp.fft.fftfreq(5)
        if xp.isdtype(x.dtype, "real floating") and xp.all(xp.asarray([1, 2]) > 0):
            made += xp.finfo(x.dtype).eps + xp.sqrt(xp.pi)
        return made

    np.testing.assert_allclose(eg.jit(f)(X), f(X), strict=True)


def test_einops():
    einops = pytest.importorskip("einops.array_api")

    def f(x):
        return einops.reduce(einops.rearrange(x, "(a b) -> b a", a=2) * 2, "b a -> a", "max")

    np.testing.assert_array_equal(eg.jit(f, pure=True)(X), f(X))


def test_inside_jax():
    jax = pytest.importorskip("jax")

    def loss(x):
        xp = x.__array_namespace__()
        return (xp.tanh(x).var() + xp.linalg.vector_norm(x) + xp.linspace(0, 1, len(x)) @ x).sum()

    def own(x):
        return eg.sum(eg.sigmoid(x) * eg.arange(len(x)) * eg.rsqrt(eg.cumulative_sum(x)))

    x = jax.numpy.asarray(X, "float32")
    for function in (loss, own):
        jitted = eg.jit(function)
        np.testing.assert_allclose(jax.jit(jax.vmap(jitted))(x[None])[0], jitted(x), rtol=1e-5)
        slopes = [(jitted(x.at[n].add(0.01)) - jitted(x.at[n].add(-0.01))) / 0.02 for n in range(6)]
        np.testing.assert_allclose(jax.grad(jitted)(x), slopes, atol=1e-3)
        np.testing.assert_allclose(jax.jit(lambda y: y + jitted(x))(0.0), jitted(x), rtol=1e-5)  # noqa: B023
    assert jax.grad(lambda w: eg.jit(lambda x: (x * w).sum())(x))(2.0) == X.sum()


def branching(x):
    if np.asarray(x).sum() > 0:
        return x


def into_an_element(x):
    np.zeros(3)[0] = x[0]


def into_a_slice(x):
    np.zeros(9)[:6] = x


def accumulating(x):
    total = np.zeros(6)
    total += x


def forgiving(x):
    try:
        return x if x.sum() > 0 else 0
    except Exception:
        return -x


def element_by_element(x):
    for n in range(10**9):
        x[n % 6] += 1


@pytest.mark.parametrize(
    ("function", "line", "advice"),
    [
        (branching, 1, "np.where"),
        (into_an_element, 1, "np.zeros_like"),
        (into_a_slice, 1, "np.zeros_like"),
        (accumulating, 2, "a = a \\+ x"),
        (lambda x: np.arange(9)[x.astype(int)], 0, "np.take"),
        (lambda x: np.unique(x), 0, "depends on the data"),
        (lambda x: np.where(x > 0), 0, "depends on the data"),
        (lambda x: x[x > 0], 0, "depends on the data"),
        (lambda x: np.bincount(x.astype(int)), 0, "minlength"),
        (lambda x: f"{x.sum():.3f}", 0, "has no value"),
        (lambda x: np.array_equal([x[0]], [x[0]]), 0, "np.stack"),  # NumPy catches the error, and answers False
        (forgiving, 2, "np.where"),
        (lambda x: np.histogram(x**9, "fd")[0].size, 0, "depends on the data"),
        (lambda x: np.delete(x, x > 1).mean(), 0, "depends on the data"),
        (lambda x: np.apply_over_axes(np.sum, x, 0), 0, "outside the jitted function"),
        (element_by_element, 2, "jit the body of the loop"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_traced_is_named(function, line, advice, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_STEPS", 300)
    with pytest.raises(eg.Error, match=advice) as raised:
        eg.jit(function)(X.copy())
    assert "test_unedited.py:" in str(raised.value)
    assert f"py:{function.__code__.co_firstlineno + line}" in str(raised.value) or "x[mask]" in str(raised.value)


@pytest.mark.parametrize(
    "function",
    [lambda x: x[x > 9].max(), lambda x: np.bincount(x.astype(int), minlength=3), lambda x: x[[0], None] + x[[6]]],
)
def test_what_only_the_data_shows_is_raised_by_the_call(function):
    with pytest.raises(eg.Error, match=r"test_unedited.py:\d+"):
        eg.jit(function)(X)


def test_an_error_under_pytorchs_own_python_names_the_users_line():
    with pytest.raises(eg.Error, match=r"test_unedited.py:\d+"):
        eg.jit(lambda x: torch.nn.functional.dropout(x))(torch.ones(2))


def test_assigning_to_the_shape_is_refused():
    with pytest.raises(eg.Error, match=r"x\.reshape"):
        eg.jit(lambda x: setattr(x, "shape", (2, 3)), pure=True)(X)


def test_a_traced_index_of_a_plain_tensor():
    assert eg.jit(lambda i: torch.arange(4)[i])(torch.tensor([[3, 1]])).tolist() == [[3, 1]]


def test_a_computed_scalar_is_no_sequence():
    def f(x):
        return [(hasattr(y, "__len__"), hasattr(y, "__iter__"), np.iterable(y)) for y in (x, x.sum(), x[0, ...])]

    assert eg.jit(f, pure=True)(X) == f(X)


@pytest.mark.parametrize(
    ("x", "view"),
    [
        (X, lambda x, plain: np.broadcast_arrays(x, plain)[1]),
        (X, lambda x, plain: x.__array_namespace__().asarray(plain)[::-1]),
        (torch.tensor(X), lambda x, plain: plain.expand_as(x)),
    ],
)
def test_a_traced_view_of_a_plain_array_sees_writes_to_it(x, view):
    def f(x):
        plain = (np if isinstance(x, np.ndarray) else torch).arange(6)
        seen = view(x, plain)
        before = seen + x
        plain[0] = 9
        return before, seen + x, seen

    np.testing.assert_array_equal(np.stack(eg.jit(f, pure=True)(x)), np.stack(f(x)))


def test_assigning_to_the_parts_of_a_complex_array():
    def f(z):
        z.real = 1
        z.imag *= 2

    eg.jit(f, pure=True)(z := X * 1j)
    np.testing.assert_array_equal(z, 1 + X * 2j)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4"])
def test_a_float_wraps_on_its_way_to_a_narrow_integer(dtype):
    def f(x):
        assigned = np.zeros_like(x, dtype)
        assigned[:] = x
        return x.astype(dtype), np.asarray(x, dtype), assigned, eg.astype(x, np.dtype(dtype))

    x, limits = np.array([-70000.5, -300.5, -1, 0.9, 255.9, 300, 70000]), np.iinfo(dtype)
    *wrapped, saturated = eg.jit(f)(x)
    for found in wrapped:
        np.testing.assert_array_equal(found, x.astype(np.int64).astype(dtype), strict=True)
    np.testing.assert_array_equal(saturated, x.clip(limits.min, limits.max).astype(dtype), strict=True)


def test_numpys_mark_for_a_keyword_that_was_not_given():
    def f(x, unset=np._NoValue):
        return np.sum(x, None, None, None, unset, unset), np.var(x, keepdims=unset, where=unset)

    np.testing.assert_allclose(eg.jit(f, pure=True)(X), f(X), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda m: torch.mm(m[None], m),
        lambda m: m.mv(m),
        lambda m: m.dot(m[0]),
        lambda m: m[None].bmm(m.expand(3, 2, 2)),
        lambda m: torch.outer(m, m[0]),
        lambda m: m.repeat(2),
        lambda m: torch.nn.functional.gelu(m, approximate="exact"),
    ],
)
def test_what_pytorch_refuses_is_refused(function):
    with pytest.raises(RuntimeError):
        function(torch.ones(2, 2))
    with pytest.raises(eg.Error, match=r"test_unedited.py:\d+"):
        eg.jit(function)(torch.ones(2, 2))


def test_a_function_that_cannot_be_traced_gives_an_error_and_no_warning():
    with pytest.raises(eg.Error, match="hardshrink"):
        eg.jit(lambda x: torch.nn.functional.hardshrink(x))(torch.ones(2))
