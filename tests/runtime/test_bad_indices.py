import pickle
import tempfile

import numpy as np
import pytest
import torch

import egfuse as eg
from egfuse.support.errors import OutOfRange, located, within
from tests.runtime.bad_indices import UPDATES, check_out, check_update


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize("name", UPDATES)
def test_no_argument_is_changed(name, target):
    check_update(name, target=target)


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_out_is_not_changed(target):
    check_out(target=target)


@pytest.mark.parametrize("scatter", [eg.scatter, eg.scatter_add])
def test_no_memory_is_touched_by_extreme_indices(scatter):
    memory = np.zeros(24, np.float32)
    with pytest.raises(IndexError, match="out of range for axis 0"):
        eg.jit(lambda x, i: eg.assign(x, scatter(x, i, 1)))(memory[8:16], np.array([8, -9, 2**40, -(2**63), 3]))
    assert not memory.any()


def test_a_write_into_a_cache_is_one_kernel_that_does_not_copy_it():
    fusion = eg.Fusion()
    cache, row = fusion.input((4096, 1024), eg.float32), fusion.input((1, 1024), eg.float32)
    fusion.output(eg.scatter(cache, fusion.input((1, 1), eg.int64), row, axis=0), into=cache)
    (kernel,) = eg.compile(fusion, target="sim").kernels
    assert kernel.traffic_bytes < 20_000


def test_the_error_keeps_its_class():
    with pytest.raises(IndexError, match=r"file: take at .*: index") as caught, within("file"), located("take"):
        raise OutOfRange("index")
    assert type(pickle.loads(pickle.dumps(caught.value))) is OutOfRange


def test_a_compiled_function_keeps_its_state_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    state, accumulate = torch.zeros(1), torch.compile(lambda state, table, i: state.add_(table[i]), backend="egfuse")
    with pytest.raises(IndexError):
        accumulate(state, torch.arange(4.0) + 10, torch.tensor([7]))
    assert state == 0 and not list(tmp_path.glob("egfuse*"))
