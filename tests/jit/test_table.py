"""Every function in the table gives what its library gives, over dtypes, shapes and keywords."""

import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import egfuse as eg
from egfuse.jit.table import dispatch, entries, methods, pytorch, ufuncs
from tests.jit import table_cases
from tests.jit.table_check import Case, Edge, check

GROUPS = ["NUMPY", "UFUNCS", "METHODS", "INDEXING", "TORCH"]
MANUAL = Path(__file__).parents[2] / "docs" / "numpy.md"


def run(group, first, count, compiled):
    """Draws until the library has taken `count` cases of each call, or has refused ten times as many."""
    for name, sources in getattr(table_cases, group).items():
        taken = 0
        for source in sources:
            start, goal = zlib.crc32(source.encode()) % 1000 * 1000 + first, taken + count
            for seed in range(start, start + 10 * count + 10):
                case = Case(source, seed, torch if group == "TORCH" else None)
                try:
                    taken += check(case, compiled)
                except Exception as error:
                    error.add_note(str(case))
                    raise
                if taken == goal:
                    break
        assert taken, f"the library refuses every case of {name}"


@pytest.mark.parametrize("group", GROUPS)
def test_traces(group):
    run(group, 0, 1 if group == "TORCH" else 2, compiled=False)


@pytest.mark.parametrize("source", table_cases.EDGES)
def test_edges(source):
    assert check(Edge(source, None if source.startswith("np.") else torch), compiled=False)


@pytest.mark.parametrize(
    "source",
    [
        "torch.embedding(u.long() % 2, u.long() % 2)",
        "torch.nn.functional.elu_(x, 2.0, 3.0)",
        "np.ravel(x).flat.__setitem__(np.array([[0, 1], [2, 3]]), [[8], [9]])",
    ],
)
def test_a_call_that_only_looks_like_an_entry_is_refused(source):
    with pytest.raises(eg.Error):
        check(Edge(source, None if source.startswith("np.") else torch), compiled=False)


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_power_of_one_half_is_a_root_whatever_the_earlier_exponents(library, dtype):
    power, x = eg.jit(lambda x, p: x**p), library.asarray(np.array([-np.inf, 4], dtype))
    for p in 2.0, 0.5, -0.5, 3.0:
        assert len(power.trace(x, p).inputs) == 2  # so all exponents share one program
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(power(x, p), x**p)


def test_joining_by_index_takes_any_rank():
    def join(m):
        return np.r_[m, m], np.c_[m[None], m[None]], np.c_[m, m[:, 0]], np.r_[m[0], 1]

    m = np.arange(6.0).reshape(2, 3)
    np.testing.assert_equal(eg.jit(join)(m), join(m))


def test_indexing_compiles():
    run("INDEXING", 0, 1, compiled=True)


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(("count", "compiled"), [(50, False), (2, True)])
def test_at_length(group, count, compiled):
    run(group, 100, count, compiled)


def test_every_function_has_a_case():
    assert {*entries.ENTRIES, *dispatch.CALLED} == {*table_cases.NUMPY}
    assert {*methods.METHODS, *methods.NAMESAKES} - {*table_cases.METHODS} == {"compress", "tolist"}
    assert {*table_cases.TORCH} == pytorch.NAMES
    assert {name for name in ufuncs.COMPOSED if hasattr(np, name)} <= {*table_cases.UFUNCS}


def listed(title):
    """The names in the rows of the manual that start with `title`."""
    rows = [line for line in MANUAL.read_text().splitlines() if line.startswith(f"| {title}")]
    return {name for row in rows for name in re.findall(r"`([\w.]+)`", row.split("|")[2])}


def dotted(names):
    return {re.sub(r"^(fft|linalg)_", r"\1.", name) for name in names}


def test_the_manual_lists_the_table():
    assert listed("compiled:") == {*entries.ENTRIES} - {"linalg.lstsq"}
    assert listed("run by NumPy") == {*dispatch.CALLED, "linalg.lstsq"}
    assert listed("refused") == {*dispatch.SHAPED_BY_DATA}
    assert listed("methods") == {*methods.METHODS, *methods.NAMESAKES} - {"compress", "tolist"}
    assert listed("tensors:") == dotted(pytorch.NAMES - {*pytorch.CALLED})
    assert listed("run by PyTorch") == dotted(pytorch.CALLED)
