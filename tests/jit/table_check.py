"""Draws the variables of a case of `table_cases.py`, and holds the traced call to the library's own."""

import random
import re
import warnings

import numpy as np

import egfuse as eg
from egfuse.ir.reference import evaluate
from egfuse.jit import nesting
from egfuse.jit.arrays import real_part
from egfuse.jit.dialects import dialect_of
from egfuse.jit.traced import Traced
from egfuse.runtime.transfer import to_numpy

DTYPES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f4", "f8", "f8", "c8", "c16"]
TORCH_DTYPES = ["?", "u1", "i1", "i4", "i8", "f2", "f4", "f4", "f8"]
# What egfuse may refuse, with a clear error, although the library does it.
REFUSALS = ("does not select one element for each", "the imaginary part would be lost", "complex numbers")


class Case:
    def __init__(self, source, seed, torch=None):
        self.source, self.seed, self.torch = source, seed, torch
        chance, self.rng = random.Random(seed), np.random.default_rng(seed)
        shape = tuple(chance.choice([1, 2, 3, 3, 4, 5]) for _ in range(chance.randint(1, 3)))
        p, q, axis = chance.randint(1, 5), chance.randint(1, 5), chance.randrange(-len(shape), len(shape))
        floats, has_specials = chance.choice(["f2", "f4", "f8"]), chance.random() < 0.3
        some = tuple(chance.sample(range(len(shape)), chance.randint(1, len(shape))))
        self.names = {"np": np, "torch": torch, "p": p, "q": q, "axis": axis, "axes": chance.choice([None, axis, some])}
        self.names |= {"keep": chance.random() < 0.5, "k": chance.randint(-2, 2), "dtype": chance.choice(["f4", "f8"])}
        own = [extent if chance.random() < 0.5 else 1 for extent in shape[chance.randrange(len(shape)) :]]
        shapes = {"a": shape, "b": shape, "c": own, "m": (p, q), "n": (q, p), "v": (p,), "w": (q,), "mask": shape}
        shapes |= {"x": shape, "y": shape, "z": shape, "s": (p, p), "i": shape, "j": (chance.randint(1, 5),)}
        dtypes = {name: chance.choice(TORCH_DTYPES if torch else DTYPES) for name in "abcmnvw"}
        dtypes |= {"x": floats, "y": floats, "z": chance.choice(["c8", "c16"]), "s": chance.choice(["f4", "f8"])}
        dtypes |= {"mask": "?", "i": "i8", "j": "i8"}
        self.parameters = [name for name in shapes if re.search(rf"(?<![\w.\"]){name}(?![\w\"])", source)]
        is_complex = any("c" in dtypes[name] for name in self.parameters) or re.search(r"\dj|fft", source)
        self.arrays = []
        for name in self.parameters:
            array = self._drawn(shapes[name], np.dtype(dtypes[name]), has_specials and not is_complex and name != "s")
            if name in "ij":
                extent = p if name == "j" else shape[axis]
                array = self.rng.integers(-extent, extent, shapes[name])
            if name == "s":
                array = ((array + array.T) / 4 + 2 * p * np.eye(p)).astype(array.dtype)
            self.arrays.append(np.asarray(array, order=chance.choice("CCCF")))
        self.eps = max(np.finfo(x.dtype).eps for x in (*self.arrays, np.ones(1)) if x.dtype.kind in "fc")

    def _drawn(self, shape, dtype, has_specials):
        """Quarters, whose sums and products are exact in most dtypes."""
        if dtype.kind in "biu":
            return self.rng.integers(-4 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 6, shape).astype(dtype)
        real, imag = self.rng.integers(-9, 10, (2, *shape)) / 4
        for value in (np.nan, np.inf, -np.inf) if has_specials else ():
            real[self.rng.random(shape) < (0.15 if np.isnan(value) else 0.05)] = value
        return (real + 1j * imag if dtype.kind == "c" else real).astype(dtype)

    def function(self):
        choices = np.random.default_rng(self.seed).integers(60, size=self.source.count("one(")).tolist()
        source = re.sub(r"\bone\(", lambda _: f"one({choices.pop()}, ", self.source)
        names = self.names | {"one": lambda n, *options: options[n % len(options)], "__name__": __name__}
        return eval(f"lambda {', '.join(self.parameters)}: ({source})", names)

    def arguments(self):
        return [self.torch.from_numpy(x.copy("K")) if self.torch else x.copy("K") for x in self.arrays]

    def __str__(self):
        given = {name: f"{x.dtype}{list(x.shape)}" for name, x in zip(self.parameters, self.arrays, strict=True)}
        return f"seed {self.seed} of `{self.source}` with {given}"


class Edge(Case):
    """A case on fixed arrays, whose values overflow or wrap in a dtype that is too narrow."""

    ARRAYS = (
        ("x", "f4", [[1.5, -2, 0.25], [4, 0, 7]]),
        ("h", "f2", [[1000, -2000, 300], [60000, 5, -600]]),
        ("u", "u1", [[200, 3, 0], [255, 100, 7]]),
        ("i", "i8", [[2**62 + 1, -2, 3], [2**53 + 1, 0, 5]]),
        ("z", "c8", [[1 + 2j, -1j, 0], [3, -2 + 1j, 4j]]),
    )

    def __init__(self, source, torch=None):
        self.source, self.seed, self.torch, self.names = source, 0, torch, {"np": np, "torch": torch}
        self.parameters = [name for name, _, _ in self.ARRAYS]
        self.arrays = [np.array(values, dtype) for _, dtype, values in self.ARRAYS]
        self.eps = np.finfo("f4").eps


def check(case, compiled):
    """Whether the library takes the case. Raises if egfuse then differs, `compiled` or by the reference."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        expected, found, theirs, ours = [], [], case.arguments(), case.arguments()
        try:
            structure = nesting.flatten(case.function()(*theirs), expected)
        except Exception:
            return False
        jitted = eg.jit(case.function(), pure=True)
        try:
            trace = jitted._plain(nesting.flatten((tuple(ours), {}), []), ours)
            assert nesting.flatten(jitted(*ours) if compiled else _evaluated(trace, ours), found) == structure
        except eg.Error as error:
            if any(words in str(error) for words in REFUSALS):
                return False
            raise
        for mine, other in zip([*found, *ours], [*expected, *theirs], strict=True):
            _compare(mine, other, case.eps)
        for traced, other in zip(trace.returned, expected, strict=True):
            if isinstance(traced, Traced) and hasattr(other, "shape"):
                _compare_memory(real_part(traced), other, theirs)
    return True


def _evaluated(trace, leaves):
    """What the program would give, by the reference and the library's own calls."""
    fusion, given = trace.program.fusion, trace.arguments(leaves)
    inputs, dialect = dict(zip(fusion.given, map(to_numpy, given), strict=True)), dialect_of(leaves[0])

    def values(terms):
        return [dialect.from_numpy(each, "cpu") for each in evaluate(terms, inputs, {})]

    for call, function in zip(fusion.calls, fusion.functions, strict=True):
        results = function(*values([fusion.results[operand.position].term for operand in call.operands]))
        inputs.update(zip(call.results, map(to_numpy, results), strict=True))
    for term, failure in fusion.checks.items():
        if values([term])[0].any():
            raise eg.Error(failure.message)
    outputs = values([output.term for output in fusion.outputs])
    for position, new in zip(fusion.updates, values(fusion.updates.values()), strict=True):
        given[position][...] = new
    return trace.rebuilt(outputs[0] if len(outputs) == 1 else outputs, leaves, leaves)


def _compare(found, expected, eps):
    if not hasattr(expected, "shape") or isinstance(expected, np.dtype):
        assert found == expected
        return
    found, expected = (np.asarray(x.resolve_conj() if hasattr(x, "resolve_conj") else x) for x in (found, expected))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), f"{found!r}, not {expected!r}"
    if expected.dtype.kind not in "fc":
        return np.testing.assert_array_equal(found, expected)
    if expected.dtype.kind == "c":  # which part is infinite, and which is NaN, may differ
        found, expected = (np.where(np.isfinite(x), x, np.nan) for x in (found, expected))
    tolerance = 16 * float(max(eps, np.finfo(expected.dtype).eps))
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
    return np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * min(scale, 50))


def _compare_memory(traced, expected, arguments):
    """A write to the result would reach the same arguments, and its layout is what the trace takes it for."""
    assert traced._kind.is_array != isinstance(expected, np.generic), f"it is a {type(expected).__name__}"
    if not traced._kind.is_array or getattr(expected, "is_conj", bool)() or not (expected := np.asarray(expected)).size:
        return
    for position, argument in enumerate(arguments):
        if not traced._storage.may_alias:
            is_shared = np.shares_memory(expected, np.asarray(argument))
            assert is_shared == (traced._storage.position == position), f"shares with argument {position}: {is_shared}"
    if traced._strides is not None and expected.dtype.kind != "c":
        strides = zip(expected.shape, traced._strides, expected.strides, strict=True)
        assert all(n == 1 or ours * expected.itemsize == theirs for n, ours, theirs in strides), expected.strides
