import numpy as np
import pytest

import egfuse as eg
from egfuse.compiler.pipeline import compile_at_random
from egfuse.extract.random_choices import RandomChoices
from egfuse.graph.functions.products import unrounded
from egfuse.ir.terms import Contract, Term
from egfuse.rules import Product, contract
from tests.rules.graphs import assert_sound, first_terms, heads, proves, saturated

F16, BF16, F32 = eg.float16, eg.bfloat16, eg.float32


def wide(x):
    return eg.astype(x, F32)


def fires(name, function, *shapes, dtype=BF16, **options):
    """Whether the rule adds to the e-graph, all of which must be right."""
    inputs = [shape if isinstance(shape, list) else [shape, dtype] for shape in shapes]
    egraph, rng = saturated(function, *inputs, **options), np.random.default_rng(0)
    arrays = [(rng.standard_normal(shape) * (1 if kind.is_float else 9)).astype(kind.numpy) for shape, kind in inputs]
    assert_sound(egraph, arrays, {}, 1e-4 if dtype is F32 else 2e-2)
    return name in dict(egraph.fired)


@pytest.mark.parametrize(
    ("sides", "shapes"),
    [
        (lambda a, b: (a @ b.T, eg.einsum("ik,jk->ij", a, b)), [(4, 6), (5, 6)]),
        (lambda a, b: (a.T @ b.T, eg.einsum("ki,jk->ij", a, b)), [(6, 4), (5, 6)]),
        (lambda a, b: (a @ eg.broadcast_to(b, (3, 6, 5)), a @ b), [(3, 4, 6), (6, 5)]),
        (lambda a, b: (eg.sum(a[:, :, None] * b, axis=1), a @ b), [(4, 6), (6, 5)]),
        (lambda a, b: (eg.sum(b * a[:, None], axis=-1), eg.einsum("ik,jk->ij", a, b)), [(4, 6), (5, 6)]),
        (lambda a, b: (eg.sum(a[:, :, None] * b[:, None], axis=-1), a @ b.mT), [(2, 4, 6), (2, 5, 6)]),
    ],
)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_spellings_of_a_product_meet(sides, shapes, dtype):
    assert proves(sides, *([shape, dtype] for shape in shapes))
    assert not proves(sides, *([shape, dtype] for shape in shapes), without="product")


def test_a_sum_that_is_bound_by_memory_is_no_product():
    assert not heads(saturated(lambda x, v: eg.sum(x * v, axis=1), (4, 6), (6,)), Contract)
    assert not heads(saturated(lambda x, v: eg.sum(x[:, None] * v[:, None], axis=(0, 1)), (4, 6), (5,)), Contract)


def test_a_respelled_rewrite_keeps_its_name():
    """Or extraction would take it without a trial."""
    egraph = saturated(lambda a, b: wide(a) @ wide(b.T), [(4, 6), BF16], [(5, 6), BF16])
    nodes = egraph.classes[egraph.roots[0]].nodes
    narrow = [n for n in nodes if isinstance(n.head, Contract) and egraph.classes[n.operands[0]].type.dtypes == (BF16,)]
    assert len(narrow) == 2 and {node.rule for node in narrow} == {"narrow_operands"}


def test_only_long_sums_are_split():
    assert fires("reduce_in_parts", eg.matmul, (4, 64), (64, 4))
    assert not fires("reduce_in_parts", eg.matmul, (64, 2), (2, 64))


SQUARES = [(8, 8)] * 3


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, a, b: x @ a + x @ b, True),
        (lambda x, a, b: x @ a - x @ b, True),
        (lambda x, a, b: eg.reshape(x @ a, (2, 4, 8)) + 2 * eg.reshape(x @ b, (2, 4, 8)), True),
        (lambda x, a, b: (x @ a + x @ b, x @ a), False),
        (lambda x, a, b: (x @ a + x @ b) * (x @ b), False),
        (lambda x, a, b: ((x @ a).T + (x @ b).T, (x @ a).T), False),
        (lambda x, a, b: eg.floor(x @ a + x @ b), False),
        (lambda x, a, b: eg.rounding_barrier(x @ a + x @ b), False),
        (lambda x, a, b: eg.astype(wide(x) @ wide(a), BF16) + x @ b, False),
    ],
)
def test_a_sum_is_unrounded_in_all_its_uses_or_in_none(function, expected):
    assert fires("sum_of_products", function, *SQUARES) == expected
    assert not fires("sum_of_products", function, *SQUARES, numerics="strict")


def test_three_products_are_rounded_once():
    def sides(x, a, b):
        return x @ a + x @ b + a @ b

    egraph = saturated(sides, *([shape, BF16] for shape in SQUARES))
    terms = first_terms(egraph)
    forms = [Term(node.head, *(terms[i] for i in node.operands)) for node in egraph.classes[egraph.roots[0]].nodes]
    fusion = eg.Fusion()
    x, a, b = (fusion.input(shape, BF16) for shape in SQUARES)
    assert eg.astype(unrounded(x @ a) + unrounded(x @ b) + unrounded(a @ b), BF16).term in forms


def test_the_factor_of_a_low_rank_update_joins_its_operand():
    def lora(x, w, down, up):
        return x @ w.T + 3 * (x @ down.T @ up.T)

    assert fires("scaled_sum_of_products", lora, (8, 16), (12, 16), (2, 16), (12, 2))
    assert not fires("scaled_sum_of_products", lora, (8, 16), (12, 16), (2, 16), (12, 2), dtype=F16)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b: wide(a @ b), True),
        (lambda a, b: wide((a @ b).T).T, True),
        (lambda a, b: (wide(a @ b), a @ b), False),
        (lambda a, b: eg.exp(wide(a @ b)), False),
    ],
)
def test_a_product_that_is_only_returned_wide_is_not_rounded(function, expected):
    assert fires("widened_product", function, (4, 6), (6, 5)) == expected


def scale_of(x, epsilon=1e-6):
    return eg.rsqrt(eg.mean(wide(x) * wide(x), axis=-1, keepdims=True) + epsilon)


@pytest.mark.parametrize(
    ("operand", "dtypes"),
    [
        (lambda x, gain: x * eg.astype(eg.sigmoid(x[:, :1]), x.dtype), [BF16, F16]),
        (lambda x, gain: eg.astype(wide(x) * scale_of(x), x.dtype), [BF16, F16]),
        (lambda x, gain: eg.astype(wide(x) * scale_of(x), x.dtype) * gain, [BF16]),
        (lambda x, gain: eg.astype(wide(x) * scale_of(x) * wide(gain), x.dtype), [BF16]),
        (lambda x, gain: eg.astype(eg.exp(wide(x)) * scale_of(x), x.dtype), [BF16]),
        (lambda x, gain: eg.astype(wide(x) * scale_of(x, 0), x.dtype), []),  # infinite for a row of zeros
        (lambda x, gain: x * x[:, :1], []),
        (lambda x, gain: x * eg.sigmoid(gain), []),  # it varies along the sum
    ],
)
def test_a_finite_scale_leaves_where_the_operand_stays_in_range(operand, dtypes):
    def function(x, gain, w):
        return operand(x, gain) @ w.T

    shapes = (4, 16), (16,), (8, 16)
    assert [dtype for dtype in (BF16, F16) if fires("scale_leaves_product", function, *shapes, dtype=dtype)] == dtypes


def test_a_scale_leaves_either_side_and_through_a_reshape_but_not_before_a_barrier():
    def normed(x):
        return eg.astype(wide(x) * scale_of(x), x.dtype)

    name = "scale_leaves_product"
    assert fires(name, lambda x, w: w @ normed(x).T, (4, 16), (8, 16))
    assert fires(name, lambda x, w: eg.reshape(normed(x), (12, 16)) @ w, (3, 4, 16), (16, 8))
    assert not fires(name, lambda x, w: eg.rounding_barrier(normed(x) @ w), (4, 16), (16, 8))
    assert not fires(name, lambda x, w: normed(x) @ w, (4, 16), (16, 8), numerics="strict")


def test_a_scale_leaves_once_and_not_from_an_operand_that_is_stored_anyway():
    def layer(x, gain, w):
        normed = eg.reshape(eg.astype(wide(x) * scale_of(x), x.dtype) * gain, (12, 16))
        return normed @ w.T, normed

    inputs = [(3, 4, 16), BF16], [(16,), BF16], [(8, 16), BF16]
    assert dict(saturated(lambda *x: layer(*x)[0], *inputs).fired)["scale_leaves_product"] == 1
    assert "scale_leaves_product" not in dict(saturated(layer, *inputs).fired)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_pick_from_each_row_of_a_product_is_a_masked_sum(dtype):
    def logits(h, w, labels):
        return eg.take_along_axis(h @ w, labels, axis=1)

    name, picks = "gather_as_masked_sum", [(12, 1), eg.int32]
    assert fires(name, logits, (12, 6), (6, 9), picks, dtype=dtype)
    assert not fires(name, logits, (12, 6), (6, 9), [(12, 2), eg.int32], dtype=dtype)
    assert not fires(name, lambda x, labels: eg.take_along_axis(x, labels, axis=1), (12, 9), picks, dtype=dtype)


@pytest.mark.parametrize("after", [lambda x: x, lambda x: x * 2])
def test_a_quotient_that_is_picked_for_a_floor_stays_exact(after):
    """41 * (1 / 41) is less than 1."""

    def buckets(h, w, labels):
        return eg.floor(eg.take_along_axis(after(wide(h @ w) / 41), labels, axis=1))

    arrays = np.eye(8, 16).astype(BF16.numpy), np.full((16, 16), 41, BF16.numpy), np.arange(8)[:, None]
    assert not fires("gather_as_masked_sum", buckets, (8, 16), (16, 16), [(8, 1), eg.int64])
    program = compile_at_random(eg.jit(buckets).trace(*arrays), RandomChoices(0), target="sim")
    assert (program(*arrays) == after(1)).all()


def test_a_pick_is_a_masked_sum_beside_an_argmax():
    def evaluate(h, w, labels):
        return eg.take_along_axis(logits := wide(h @ w) / 41, labels, axis=1), eg.argmax(logits, axis=1)

    assert fires("gather_as_masked_sum", evaluate, (8, 16), (16, 16), [(8, 1), eg.int64])


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_products_associate_towards_less_work(dtype):
    shapes = (16, 2), (2, 16), (16, 16)
    assert fires("products_associate", lambda a, b, c: a @ b @ c, *shapes, dtype=dtype, numerics="fast")
    assert not fires("products_associate", lambda a, b, c: a @ (b @ c), *shapes, dtype=dtype, numerics="fast")
    assert not fires("products_associate", lambda a, b, c: a @ b @ c, *shapes, dtype=dtype)


def test_unaligned_rows_are_padded():
    assert fires("pad_product", eg.matmul, (40, 43), (43, 45), numerics="strict")
    assert not fires("pad_product", eg.matmul, (43, 40), (40, 48))
    assert not fires("pad_product", eg.matmul, (2, 43), (43, 45))


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_confident_logits_give_no_negative_loss(target):
    def losses(h, w, labels):
        logits = wide(h @ w.T)
        shifted = logits - eg.max(logits, axis=1, keepdims=True)
        log_p = shifted - eg.log(eg.sum(eg.exp(shifted), axis=1, keepdims=True))
        return -eg.take_along_axis(log_p, labels[:, None], axis=1)

    w = np.random.default_rng(0).standard_normal((40, 64))
    w, labels = (w / np.linalg.norm(w, axis=1, keepdims=True)).astype(BF16.numpy), np.arange(24)
    h = (w[labels] * 29).astype(BF16.numpy)
    assert abs(eg.jit(losses, target=target, without=["library"])(h, w, labels)).max() < 1e-4


# Users' rules


def test_a_users_rule_may_have_products_on_both_sides():
    @eg.rule(numerics="fast")
    def distributes(a, b, c):
        return a @ b + a @ c, a @ (b + c), a.dtype.is_float, b.shape == c.shape

    @eg.rule(numerics="fast")
    def trace_of_product(a, b):
        return eg.einsum("ii", eg.einsum("ik,kj->ij", a, b)), eg.einsum("ik,ki->", a, b), a.dtype.is_float

    options = {"numerics": "fast", "rules": [distributes, trace_of_product]}
    for dtype in F32, BF16:
        inputs = [(2, 400, 600), dtype], [(600, 50), dtype], [(600, 50), dtype]
        assert proves(lambda a, b, c: (a @ b + a @ c, a @ (b + c)), *inputs, **options)
    assert proves(lambda a, b: (eg.einsum("ii", a @ b), eg.einsum("ik,ki->", a, b)), (4, 6), (6, 4), **options)


def commutes(a, b):
    return a @ b, b @ a


def forgets_a_transpose(a, b):
    return eg.einsum("ik,jk->ij", a, b), a @ b


def swaps_labels(dot: Product, a, b):
    return dot(a, b), contract(dot.right, dot.left, dot.rank, a, b), a.shape == b.shape


def drops_a_rounding(a, b):
    return wide(a @ b), wide(a) @ wide(b), a.dtype == BF16


@pytest.mark.parametrize("function", [commutes, forgets_a_transpose, swaps_labels, drops_a_rounding])
def test_the_checker_refuses(function):
    with pytest.raises(eg.UnsoundRule, match="does not hold"):
        eg.check_rule(eg.rule(numerics="default")(function))
