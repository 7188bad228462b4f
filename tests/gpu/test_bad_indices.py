import numpy as np
import pytest
import torch

import egfuse as eg
from egfuse.runtime.transfer import to_gpu, to_numpy
from tests.processes import start
from tests.runtime.bad_indices import UPDATES, check_out, check_update

ON_GPU = {"place": lambda x: torch.tensor(x, device="cuda"), "fetch": lambda x: x.cpu().numpy()}


@pytest.mark.parametrize("emit", ["cuda", "ptx"])
@pytest.mark.parametrize("name", UPDATES)
def test_no_argument_is_changed(name, emit):
    check_update(name, emit=emit, **ON_GPU)


def test_out_is_not_changed():
    check_out(**ON_GPU)


def a_last_call_with_a_bad_index():
    to_numpy(eg.jit(lambda x, i: eg.take(x, i))(to_gpu(np.ones(4), 0), to_gpu(np.array([4]), 0)))


def test_a_failure_that_no_call_has_raised_is_printed_at_exit():
    assert "out of range" in start(a_last_call_with_a_bad_index).communicate()[1]


def test_one_bad_index_among_millions_stops_every_block_and_the_call_does_not_wait():
    add = torch.compile(lambda state, i, values: state.index_add_(0, i, values), backend="egfuse")
    state, values = torch.zeros(1000, device="cuda"), torch.ones(4_000_000, device="cuda")
    index = torch.arange(4_000_000, device="cuda") % 1000
    add(state, index, values)
    index[-1] = 1000
    torch.cuda._sleep(10**9)
    add(state, index, values)
    assert not torch.cuda.current_stream().query()
    with pytest.raises(IndexError):
        eg.synchronize()
    assert (state == 4000).all()
