"""Plans for real GPUs, at sizes that are only compiled here."""

import math
import runpy
from pathlib import Path

import pytest
import torch

import egfuse as eg
import egfuse.torch
from tests.codegen.resources import resources

SUITE = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "workloads.py"))["SUITE"]


def compiled(name, target="sm_90", shapes=None):
    (workload,) = (w for w in SUITE if w.name == name)
    given = zip(shapes or [a.shape for a in workload.args], workload.args, strict=True)
    args = [torch.empty(shape, dtype=torch.int64 if a.below else a.dtype, device="meta") for shape, a in given]
    return eg.compile(egfuse.torch.capture(workload.fn, *args), target=target), args, workload.fn(*args)


@pytest.mark.parametrize("name", [workload.name for workload in SUITE])
def test_a_workload_moves_little_more_than_its_tensors_and_does_not_spill(name):
    program, args, results = compiled(name)
    inputs = sum(a.nbytes for a in args)
    tensors = inputs + sum(r.nbytes for r in (results if isinstance(results, tuple) else [results]))
    read_twice = inputs * (name == "batchnorm_relu_nhwc")  # no channel's statistics are known before all is read
    assert sum(kernel.traffic_bytes for kernel in program.kernels) <= 1.05 * (tensors + read_twice)
    buffers = program._executable(program._request_shown()).buffers
    assert sum(math.prod(b.shape) * b.dtype.itemsize for b in buffers if b.role == "scratch") <= 0.05 * inputs
    assert not any(resources(kernel.source, 90).spill_bytes for kernel in program.kernels)


def test_the_plans_of_the_workloads_are_those_that_were_measured(snapshot):
    lines = []
    for workload in SUITE:
        lines.append(workload.name)
        for kernel in compiled(workload.name)[0].kernels:
            lines += [f"  {kernel.estimate_us:.0f} us", *(f"    {body}" for body in kernel.schedule.splitlines())]
    snapshot("plans.txt", "\n".join(lines) + "\n")


@pytest.mark.parametrize(("name", "shapes"), [("rmsnorm_4096", [(4096, 1024), (1024,)]), ("row_sum_12", None)])
def test_a_kernel_reads_as_it_did(name, shapes, snapshot):
    (kernel,) = compiled(name, shapes=shapes)[0].kernels
    snapshot(f"{name.rpartition('_')[0]}.cu", kernel.source)


def test_long_rows_take_clusters_only_where_there_are_any():
    (with_clusters,), without = (compiled("softmax_262144", target)[0].kernels for target in ("sm_90", "sm_80"))
    assert "clusters of" in with_clusters.schedule and "held in" in with_clusters.schedule
    assert not any("clusters of" in kernel.schedule for kernel in without)


def test_a_square_norm_backward_splits_its_column_sums_alone():
    shapes = [(4096, 4096), (4096, 4096), (4096,), (4096, 1), (4096, 1)]
    first, _ = compiled("layernorm_bwd_768", shapes=shapes)[0].kernels
    assert "persistent" in first.schedule


def test_indices_are_32_bits_wide_where_they_fit():
    small, large = (compiled("adamw", shapes=[(n,)] * 4)[0].kernels[0].source for n in (1 << 25, 1 << 32))
    assert "long long" not in small.partition("__global__")[2] and "long long" in large.partition("__global__")[2]


def traffic_of(fusion):
    return sum(kernel.traffic_bytes for kernel in eg.compile(fusion, target="sm_90").kernels)


def test_each_of_several_norms_in_one_fusion_reads_its_input_only_twice():
    """The best form takes two rules for each norm, and a third that gains at first must be given up."""
    fusion, moved = eg.Fusion(), 0
    for channels in (128, 512):
        x = fusion.input((256, 28, 28, channels), eg.bfloat16)
        wide, axes = eg.astype(x, eg.float32), (0, 1, 2)
        fusion.output(eg.astype((wide - eg.mean(wide, axis=axes)) / eg.sqrt(eg.var(wide, axis=axes)), eg.bfloat16))
        moved += 3 * 2 * math.prod(x.shape)
    assert traffic_of(fusion) <= 1.03 * moved


def test_an_input_that_is_also_an_output_does_not_stop_the_search_for_boundaries():
    fusion = eg.Fusion()
    x = fusion.input((4096, 4096), eg.float32)
    for result in x, eg.sum(x, axis=0), eg.sum(x, axis=1):
        fusion.output(result)
    assert traffic_of(fusion) <= 3.1 * 4 * 4096**2


def test_short_odd_rows_are_staged_and_the_stores_of_an_odd_transpose_aligned():
    (rows,) = compiled("softmax_197")[0].kernels
    fusion = eg.Fusion()
    fusion.output(-fusion.input((5003, 7001), eg.bfloat16).T)
    assert "rows staged as one span" in rows.schedule
    assert "stores aligned" in eg.compile(fusion, target="sm_90").kernels[0].schedule


def test_a_sum_of_a_slice_is_planned_as_well_as_that_of_a_whole_argument():
    def estimate_us(rows):
        fusion = eg.Fusion()
        fusion.output(eg.sum(fusion.input((rows, 1 << 24), eg.float32)[0]))
        return eg.compile(fusion, target="sm_90").estimate_us

    assert estimate_us(16) < 1.05 * estimate_us(1)
