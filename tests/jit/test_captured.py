"""A jitted function sees the state that it captures as it is at each call, and has its effects once for each."""

import dataclasses
import enum
import functools
import itertools
import math
import operator
import os
import pickle
import random
import sys
import types
import warnings
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest

import egfuse as eg
from egfuse.compiler.pipeline import Pipeline
from egfuse.jit.tracing import Tracer

X = np.arange(1.0, 7.0)
GAIN = 2
Pair = namedtuple("Pair", "low high")
Mode = enum.Enum("Mode", "up down")


def counting(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (calls.append(args), method(*args, **kwargs))[1])
    return calls


@pytest.fixture
def traces(monkeypatch):
    return counting(monkeypatch, Tracer, "trace")


@pytest.fixture
def compiled(monkeypatch):
    return counting(monkeypatch, Pipeline, "executable")


def amplified(x):
    return x * GAIN


@dataclasses.dataclass
class Config:
    gain: float = 2
    steps: list = dataclasses.field(default_factory=lambda: [2])


@dataclasses.dataclass(frozen=True)
class Boost:
    def __add__(self, other):
        return GAIN + other


class Level(enum.Enum):
    high = 1

    def gain(self):
        return GAIN


class Span(namedtuple("Span", "start")):
    def gain(self):
        return GAIN


Marked = enum.Enum("Marked", "only")


class Loose(Pair):
    pass


class Slotted:
    __slots__ = ("gain",)


class Layer:
    shared = 2

    def __call__(self, x):
        return self.forward(x)

    def forward(self, x):
        if x.ndim != 1:
            raise ValueError(f"{self.__class__.__name__} got {type(x)} in {os.getpid()}")
        return x * self.gain

    @staticmethod
    def louder(x):
        return amplified(x)

    @classmethod
    def of_class(cls, x):
        return x * cls.shared

    def by_type(self, x):
        return x * type(self).shared


class Derived(Layer):
    def forward(self, x):
        return super().forward(x) * 1


class Computed:
    gain = 2
    rate = property(lambda self: self.gain)

    def __getattr__(self, name):
        return self.gain


def scaled(x, settings):
    return x * settings.gain


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def cases(monkeypatch):
    """Functions whose state is watched, functions whose state is not, and a way to set all of it to a number."""
    scale, config, space, slotted = 2, Config(), types.SimpleNamespace(), Slotted()
    layer, derived, computed, module = Layer(), Derived(), Computed(), types.ModuleType("settings")
    table, ordered, counts, steps, long = {}, OrderedDict(), defaultdict(int), [2], [2] * 100
    array, chosen, inner, wrapped, layers, pair = (
        np.ones(2),
        set(),
        eg.jit(amplified),
        decorated(amplified),
        (layer,),
        None,
    )
    loose = Loose(0, 0)
    boost, presets = Boost(), tuple((n, Config(n, [n])) for n in range(2, 6))
    get, from_python = table.get, np.frompyfunc(lambda _: scale, 1, 1)

    def marked():
        pass

    def change(number):
        nonlocal scale, pair
        scale, pair = number, Pair(0, number)
        for holder in (config, space, slotted, layer, derived, computed, module, marked, Marked.only, loose):
            holder.gain = number
        table["gain"] = ordered["gain"] = counts["gain"] = steps[0] = long[70] = array[1] = config.steps[0] = number
        chosen.add(number)
        monkeypatch.setitem(globals(), "GAIN", number)
        monkeypatch.setattr(Layer, "shared", number)
        monkeypatch.setenv("GAIN", str(number))

    def matched(x):
        match config:
            case Config(gain):
                return x * gain

    def raising():
        raise ValueError(scale)

    def catching(x):
        try:
            raising()
        except ValueError as error:
            return x * error.args[0]

    def with_import(x):
        from math import cos

        return x * scale * cos(0)

    def imported(x):
        import os

        return x * int(os.environ["GAIN"])

    watched = {
        "global": amplified,
        "closure": lambda x: x * scale,
        "generator": lambda x: sum(x * scale for _ in range(1)),
        "path": lambda x: x * config.steps[0],
        "slot": lambda x: x * slotted.gain,
        "module": lambda x: x * module.gain,
        "field": lambda x: x * pair.high,
        "attribute of a function": lambda x: x * marked.gain,
        "item of a long list": lambda x: x * long[70],
        "list": lambda x: x * max(steps),
        "dict": lambda x: x * table.get("gain"),
        "ordered dict": lambda x: x * ordered["gain"],
        "mutable default": lambda x, given=steps: x * given[0],
        "keyword default": lambda x, *, given=space: x * given.gain,
        "record handed on": lambda x: scaled(x, config),
        "slots handed on": lambda x: scaled(x, slotted),
        "module handed on": lambda x: scaled(x, module),
        "either object": lambda x: x * (space if x.ndim else config).gain,
        "getattr": lambda x: x * getattr(space, "".join(["ga", "in"])),
        "error that is caught": catching,
        "partial": functools.partial(scaled, settings=space),
        "decorated": lambda x: wrapped(x),
        "jitted": lambda x: inner(x),
        "method": layer.forward,
        "callable": layer,
        "loop over layers": lambda x: sum(each(x) for each in layers),
        "static method": lambda x: layer.louder(x),
        "class method": lambda x: Layer.of_class(x),
        "enum": lambda x: x * scale * Mode.up.value if Mode(1) is Mode.up else x,
        "libraries": lambda x: np.abs(eg.astype(x, np.float64)) * operator.mul(math.floor(math.pi) - 2, scale),
        "attribute of a member": lambda x: x * Marked.only.gain,
        "attribute of a named tuple": lambda x: x * loose.gain,
        "new named tuple": lambda x: x * Pair(0, scale).high,
        "equality of records": lambda x: x * next(n for n, other in presets if other == config),
        "operator of a record": lambda x: x * (boost + 0),
        "import of math": with_import,
    }
    unwatched = {
        "default dict": lambda x: x * counts["gain"] if "gain" in counts else x,
        "pattern": matched,
        "super": derived.forward,
        "class of self": layer.by_type,
        "new object": lambda x: Layer().of_class(x),
        "new records": lambda x: x * Pair(0, Config(scale).gain).high,
        "method of an enum": lambda x: x * Level(1).gain(),
        "method of a named tuple": lambda x: x * Span(0).gain(),
        "element": lambda x: x * float(array[1]),
        "property": lambda x: x * computed.rate,
        "__getattr__": lambda x: x * computed.anything,
        "long list": lambda x: x * long[60 + 10 * x.ndim],
        "set": lambda x: x * max(chosen),
        "environment": lambda x: x * int(os.getenv("GAIN")),
        "import": imported,
        "globals": lambda x: x * globals()["GAIN"],
        "vars": lambda x: x * vars(space)["gain"],
        "__dict__": lambda x: x * space.__dict__["gain"],
        "attrgetter": lambda x: x * operator.attrgetter("gain")(space),
        "bound built-in": lambda x: x * get("gain"),
        "frompyfunc": lambda x: x * from_python(0),
        "eval": lambda x: x * eval("GAIN"),
        "sys.modules": lambda x: x * sys._getframe().f_globals["GAIN"],
    }
    return watched, unwatched, change


WATCHED, UNWATCHED, _ = cases(None)


@pytest.mark.parametrize("name", [*WATCHED, *UNWATCHED])
def test_no_value_is_stale(name, monkeypatch, traces, compiled):
    watched, unwatched, change = cases(monkeypatch)
    f = eg.jit((watched | unwatched)[name])
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for number in (2, 3, 4, 5):
            change(number)
            np.testing.assert_array_equal(f(X), X * number)
            traces.clear()
            np.testing.assert_array_equal([f(X), f(X)], [X * number] * 2)
            assert len(traces) == (0 if name in watched else 2)
    assert len(warned) == (name in unwatched) and all("test_captured.py:" in str(w.message) for w in warned)
    assert len(compiled) <= 2


def test_what_was_absent_may_appear(monkeypatch):
    layer, table, space = Layer(), {}, types.SimpleNamespace()
    layer.gain = 2

    def guessed(x):
        try:
            return x * space.gain
        except AttributeError:
            return x

    functions = [
        layer,
        lambda x: layer.of_class(x),
        lambda x: x * table.get("gain", 1),
        guessed,
        lambda x: x * round(2.2),
    ]
    jitted = [eg.jit(function) for function in functions]
    for f in jitted:
        f(X), f(X)
    layer.forward = layer.of_class = lambda x: x * 7
    table["gain"] = space.gain = 7
    monkeypatch.setitem(globals(), "round", lambda _: 7)
    np.testing.assert_array_equal([f(X) for f in jitted], [X * 7] * len(jitted))


def test_a_function_that_is_an_argument_and_one_whose_code_is_replaced():
    def gain():
        return scale

    scale, f = 2, eg.jit(lambda x, function: x * function())
    assert f(X, gain)[0] == 2
    scale = 3
    assert f(X, gain)[0] == 3
    gain.__code__ = (lambda: scale + 1).__code__
    assert f(X, gain)[0] == 4


def with_effects():
    count, log, counter, rng, generator = 0, [], itertools.count(1), random.Random(0), np.random.default_rng(0)
    layer, table, numbers = Layer(), {"n": 0}, (n for n in range(1, 100))
    layer.gain = 0

    def variable():
        nonlocal count
        return (count := count + 1)

    def attribute():
        layer.gain += 1
        return layer.gain

    def item():
        table["n"] += 1
        return table["n"]

    def through_an_alias():
        alias = log
        alias += [1]
        return len(alias)

    return {
        "variable": variable,
        "attribute": attribute,
        "item": item,
        "append": lambda: log.append(1) or len(log),
        "getattr": lambda: getattr(log, "".join(["app", "end"]))(1) or len(log),
        "alias": through_an_alias,
        "counter": lambda: next(counter),
        "generator": lambda: next(numbers),
        "random": lambda: rng.random(),
        "NumPy's random": lambda: generator.random(),
    }


@pytest.mark.parametrize("name", with_effects())
def test_an_effect_happens_once_at_each_call_and_compiles_at_most_twice(name, compiled):
    ours, theirs = with_effects()[name], with_effects()[name]
    f = eg.jit(lambda x, a: x * (ours() + 1) - a)
    with pytest.warns(UserWarning, match=r"traced at each call.*test_captured.py:\d+.*pure=True") as warned:
        for _ in range(5):
            np.testing.assert_allclose(f(X, 0.5), X * (theirs() + 1) - 0.5, rtol=1e-15)
    assert len(warned) == 1 and len(compiled) == 2


@pytest.mark.filterwarnings("ignore:.*traced at each call")
def test_an_attribute_that_the_function_sets_once():
    class Lazy:
        scale = None

        def step(self, x):
            if self.scale is None:
                self.scale = 2.0
            return x * self.scale

    step = eg.jit((lazy := Lazy()).step)
    assert step(X)[0] == step(X)[0] == 2
    lazy.scale = 3.0
    assert step(X)[0] == step.compile(X)(X)[0] == 3


def test_a_rate_and_a_size_that_change_at_each_call(compiled):
    f = eg.jit(lambda x: x * rate)
    for size in range(33, 53, 2):
        rate = 1 / size
        np.testing.assert_array_equal(f(np.ones(size)), np.full(size, rate))
    assert len(compiled) <= 3


@pytest.mark.filterwarnings("error")
def test_pure_is_a_promise(traces):
    array = np.array([2.0])
    f = eg.jit(lambda x: x * float(array[0]), pure=True)
    outer = eg.jit(lambda x: f(x) + 1)
    assert [(f(X)[0], outer(X)[0]) for _ in range(3)] == [(2, 3)] * 3 and len(traces) == 2
    assert pickle.loads(pickle.dumps(eg.jit(amplified, pure=True)))._is_pure
    with pytest.raises(eg.Error, match="pure must be True or False"):
        eg.jit(amplified, pure="yes")


def test_a_module_of_pytorch(traces):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.eps, self.drop = 2.0, torch.nn.Dropout(0.25)

        def own(self, x):
            return x * self.eps if self.training and x.dtype == torch.float32 else x

        def child(self, x):
            return x * self.drop.p

    net, x = Net(), torch.ones(1)
    own, child = eg.jit(net.own), eg.jit(net.child)
    assert own(x) == own(x) == 2 and len(traces) == 1
    with pytest.warns(UserWarning, match="`self.drop.p`"):
        assert child(x) == 0.25
    net.eps, net.drop.p = 3.0, 0.5
    assert (own(x), child(x)) == (3, 0.5)
    net.eval()
    assert own(x) == 1


@pytest.mark.parametrize(
    "same", [lambda x, y: x is y, lambda x, y: not operator.is_not(x, y), lambda x, y: id(x) == id(y)]
)
@pytest.mark.filterwarnings("ignore:.*traced at each call", "error:.*uncompiled")
def test_two_arguments_that_are_one_array(same, compiled):
    f, out = eg.jit(lambda x, y: x * 2 if same(x, y) else x + y + 1), np.empty_like(X)
    for y in (X.copy(), X.copy(), X, X, X.copy()):
        np.testing.assert_array_equal(f(X, y), X * 2 + (y is not X))
    assert f(X, X, out=out) is out and out[0] == 2
    assert {len(pipeline.fusion.inputs) for pipeline, _ in compiled} >= {1, 2}
    np.testing.assert_array_equal(f.compile(X, X.copy())(X, X), X * 2 + 1)


def test_a_part_of_numpy_that_is_imported_on_first_use(monkeypatch):
    monkeypatch.setattr(np, "__getattr__", {"random": np.random}.get)
    monkeypatch.delattr(np, "random")
    f = eg.jit(lambda x: x * np.random.random())
    with pytest.warns(UserWarning, match="np.random.random"):
        assert f(X)[0] != f(X)[0]


def test_a_test_of_an_arrays_exact_type():
    with pytest.warns(UserWarning, match="isinstance"):
        assert eg.jit(lambda x: x * 2 if type(x) is np.ndarray else x)(X)[0] == 2


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
def test_a_changing_number_beside_views_updates_and_indices(dtype, compiled):
    def step(x, i):
        x[1:] += number
        y = x[i] * number
        return x, y, y[1:], eg.sum(x * number)

    f, index = eg.jit(step), np.array([2, 0, 5])
    for number in (2, 3, 4, 5):  # noqa: B007
        ours, theirs = X.astype(dtype), X.astype(dtype)
        found = f(ours, index)
        np.testing.assert_equal(found, step(theirs, index))
        assert found[0] is ours and np.shares_memory(found[1], found[2])
    assert len([pipeline for pipeline, _ in compiled if pipeline.fusion.updates]) == 2


@pytest.mark.parametrize("name", ["integers", "mask", "where", "zeros", "full", "finfo", "made", "floats"])
def test_the_default_dtype_of_pytorch(name):
    torch = pytest.importorskip("torch")
    function = {
        "integers": lambda x: eg.astype(x, torch.int32) / 4,
        "mask": lambda x: (x > 1) * 0.5,
        "where": lambda x: eg.where(x > 1, 1.0, 0.0),
        "zeros": lambda x: x + eg.zeros(3),
        "full": lambda x: x + eg.full((3,), 0.5),
        "finfo": lambda x: x * torch.finfo().bits,
        "made": lambda x: x.to(torch.zeros(1).dtype) * 2,
        "floats": lambda x: eg.where(x > 1, eg.mean(x), 0.5) / 2,
    }[name]
    f, x = eg.jit(function), torch.arange(3.0)
    assert f(x).dtype == f(x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(f(x), function(x), rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_array_in_a_captured_slice():
    start = np.array(1)
    window = slice(start, None)
    f = eg.jit(lambda x: x[window] * 2)
    with pytest.warns(UserWarning, match="traced at each call"):
        assert len(f(X)) == len(X) - 1
    start[...] = 2
    assert len(f(X)) == len(X) - 2


@pytest.mark.parametrize("spelling", ["classmethod", "staticmethod", "mixin"])
def test_a_tensor_with_functions_of_its_own_runs_the_plain_function(spelling):
    torch = pytest.importorskip("torch")

    def doubling(function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return result * 2 if function is torch.exp else result

    method = staticmethod(doubling) if spelling == "staticmethod" else classmethod(lambda _, *rest: doubling(*rest))
    own = {"__torch_function__": method}
    bases, own = ((type("Mixin", (), own), torch.Tensor), {}) if spelling == "mixin" else ((torch.Tensor,), own)
    subclass = type("Doubling", bases, own)
    f, x = eg.jit(lambda x: torch.exp(x)), torch.zeros(3)
    with warnings.catch_warnings(action="error"):
        assert f(torch.nn.Parameter(x, requires_grad=False)).tolist() == f(x).tolist() == f(x).tolist() == [1] * 3
    with pytest.warns(UserWarning, match="uncompiled"):
        assert f(x.as_subclass(subclass)).tolist() == [2] * 3


VIEWS = {
    "apart": lambda a: (a[:3], a[3:]),
    "interleaved": lambda a: (a[::2], a[1::2]),
    "shifted": lambda a: (a[:3], a[1:4]),
    "twice": lambda a: (a[:3],) * 2,
}


@pytest.mark.parametrize("effect", ["none", "watched", "unwatched"])
def test_arguments_that_overlap_one_that_changes(effect):
    def bump(a, b):
        a += 1
        b *= 2
        return a + b

    calls = deque() if effect == "unwatched" else []
    f = eg.jit(bump if effect == "none" else lambda a, b: calls.append(1) or bump(a, b))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for name in ["apart", "apart", *VIEWS, *VIEWS]:
            ours, theirs = X.copy(), X.copy()
            np.testing.assert_equal((f(*VIEWS[name](ours)), ours), (bump(*VIEWS[name](theirs)), theirs))
    assert len(calls) == (0 if effect == "none" else 10)
    assert sum("uncompiled" in str(w.message) for w in warned) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", VIEWS)
def test_arguments_that_overlap_and_are_only_read_are_compiled(name, compiled):
    def blend(a, b):
        total = 0
        for weight, x in zip(weights, (a, b), strict=True):
            total += weight * x
        return {"total": total}

    weights = [2, 3]
    np.testing.assert_equal(eg.jit(blend)(*VIEWS[name](X)), blend(*VIEWS[name](X)))
    assert compiled


@pytest.mark.filterwarnings("error")
def test_a_function_that_changes_only_its_arguments_is_not_traced_again(traces):
    def step(state, x):
        state["w"] = state["w"] + max(gains)
        x[0] += 1
        return x * 2

    gains, state, x, f = [2], {"w": X}, X.copy(), eg.jit(step)
    f(state, x)
    traces.clear()
    assert f(state, x)[0] == 6 and state["w"][0] == 5 and not traces
