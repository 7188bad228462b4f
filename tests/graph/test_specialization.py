import numpy as np
import pytest

import egfuse as eg
from egfuse.graph.specialization import Layout, bind, declared_layouts, specialize
from egfuse.ir.index import exact_quotient, interval


def fusion_of(shape, function=eg.exp):
    fusion = eg.Fusion()
    fusion.output(function(fusion.input(shape, eg.float32)))
    return fusion


def argument(fusion, shape, strides, alignment=16):
    specialization, sizes = bind(fusion, [Layout(shape, strides, alignment)])
    return specialize(fusion, specialization).arguments[0], sizes


def test_a_layer_norm_needs_few_specializations():
    fusion = eg.Fusion()
    x = fusion.input(("rows", 768), eg.float32)
    mean, rstd = eg.mean(x, axis=1), eg.rsqrt(eg.var(x, axis=1, keepdims=True))
    for output in ((x - mean[:, None]) * rstd, mean, rstd):
        fusion.output(output)
    counts = np.concatenate([np.geomspace(1, 1e6, 500), np.linspace(1, 1e6, 500)]).astype(int)
    assert len({bind(fusion, declared_layouts(fusion, rows=rows))[0] for rows in counts}) <= 8


def test_classes_follow_the_role_of_each_symbol():
    fusion = fusion_of(("a", "b", "c"), lambda x: eg.sum(x, axis=1))
    x, sizes = argument(fusion, (100, 100, 200), (20000, 200, 1))
    assert [interval(extent) for extent in x.term.shape] == [(17, 256), (65, 256), (136, 256)]
    assert sizes == {"a": 100, "b": 100, "c": 25}
    assert x.strides == (x.term.shape[1] * x.term.shape[2], x.term.shape[2], 1)


def test_static_layouts_stay_static():
    x, sizes = argument(fusion_of((3, 1, 5)), (3, 1, 5), (-1, 77, 7), alignment=8)
    assert (x.strides, x.alignment, sizes) == ((-1, 0, 7), 4, {})


def test_a_gapped_stride_becomes_a_symbol_with_its_sign_and_multiple():
    x, sizes = argument(fusion_of(("m", "n")), (100, 50), (-2304, 1))
    assert x.strides[0].evaluate(**sizes) == -2304 and exact_quotient(x.strides[0], 4) is not None
    assert argument(fusion_of(("m", "n")), (100, 50), (-2308, 1))[0] == x


def test_units_and_empty_tensors_are_constants():
    assert argument(fusion_of(("m", "n")), (1, 50), (50, 1))[0].term.shape[0] == 1
    x, sizes = argument(fusion_of(("m", "n"), lambda x: x[9:]), (7, 50), (50, 1))
    assert (x.term.shape, sizes) == ((7, 50), {})


def test_the_repr_tells_specializations_apart():
    fusion = fusion_of(("m", "n"))
    specializations = {bind(fusion, declared_layouts(fusion, m=m, n=n))[0] for m in (1, 5, 50) for n in range(40)}
    assert len(set(map(repr, specializations))) == len(specializations)


def test_bad_calls():
    fusion = eg.Fusion()
    fusion.output(fusion.input(("m", "n"), eg.float32), strides=(64, 1))
    bind(fusion, declared_layouts(fusion, m=3, n=64))
    with pytest.raises(eg.Error, match="overlap"):
        bind(fusion, declared_layouts(fusion, m=3, n=65))
    with pytest.raises(eg.Error, match="not aligned"):
        bind(fusion, [Layout((3, 4), (4, 1), 2)])
    with pytest.raises(eg.Error, match="sizes are needed"):
        declared_layouts(fusion, m=3)
