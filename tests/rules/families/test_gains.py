"""For each rule that shapes no plan in `benchmarks/rule_census.py`: a program whose plan is worse without it.

`square_as_power` has none, since it only lets a user's rule match.
"""

import pytest

import egfuse as eg
from egfuse.compiler.workers import Job
from egfuse.ir.index import product, typical
from egfuse.ir.ops import OPS
from egfuse.ir.terms import Pointwise, walk
from egfuse.rules.catalog import all_rules
from egfuse.runtime.targets import target_named

SQUARE, LONG = (4096, 4096), (8, 1 << 22)


def narrow(*shape):
    return [shape, eg.bfloat16]


def picks(*shape):
    return [shape, eg.int64]


def wide(x):
    return eg.astype(x, eg.float32)


def least(x):
    return eg.min(x, axis=1, keepdims=True)


def total(x):
    return eg.sum(x, axis=1, keepdims=True)


def softmax(x):
    return (powers := eg.exp(x - eg.max(x, axis=1, keepdims=True))) / total(powers)


def flat_exponentials(x):
    return eg.sum(eg.exp(x - eg.max(eg.reshape(x, (8, -1)), axis=1)[:, None, None]), axis=(1, 2))


def low_rank_update(x, w, down, up):
    return x @ w.T + 2 * (x @ down.T @ up.T)


# A function and its inputs, as `tests.rules.graphs.graph_of` takes them.
FASTER = {
    "sink_broadcast_past_extent": (lambda x: total(eg.square(x - total(x) / x.shape[1])), ("m", "n")),
    "reduction_of_rearrangement": (flat_exponentials, (8, 2048, 2048)),
    "nested_reductions_join": (lambda x: eg.max(eg.max(x, axis=1), axis=1), (64, 4, 65536)),
    "slice_meets_reduction": (lambda x, y: y * eg.mean(x, axis=1)[:64, None], SQUARE, (64, 1 << 20)),
    "slice_of_reduction": (lambda x: eg.sum(x, axis=1)[0], (2, 1 << 24)),
    "reduction_of_concat": (lambda x, y: eg.sum(eg.concat([x, y], axis=1), axis=1), (4096, 4001), (4096, 1)),
    "distance_from_maximum": (lambda x: total(eg.exp(least(x) - x)), LONG),
    "constant_leaves_sum": (lambda a, b: eg.sum(a[:, None] * b * 2, axis=-1), (4096, 256), (4096, 256)),
    "factor_leaves_sum": (lambda x, v: total(v * x / total(x)), LONG, LONG),
    "product_in_sum": (lambda a, b: eg.sum(a[:, None] * b, axis=-1), (4096, 256), (4096, 256)),
    "narrow_operands": (lambda a, b: wide(a) @ wide(b), narrow(*SQUARE), narrow(*SQUARE)),
    "widened_product": (lambda a, b: wide(a @ b), narrow(*SQUARE), narrow(*SQUARE)),
    "scaled_sum_of_products": (
        low_rank_update, narrow(32768, 768), narrow(3072, 768), narrow(128, 768), narrow(3072, 128)
    ),
    "products_associate": (lambda a, b, v: a @ b @ v, SQUARE, SQUARE, (4096, 1)),
    "pad_product": (eg.matmul, narrow(4096, 768), narrow(768, 50257)),
    "negated_exponent": (lambda x: total(eg.exp(-(x - least(x)))), LONG),
    "reciprocal_root": (lambda a, b: total(1 / eg.sqrt(eg.square(a[:, None] - b) + 1e-6)), (16384,), (16384,)),
    "zero_element": (lambda x, y: x + 0 * y, SQUARE, SQUARE),
    "inverse_functions": (lambda x: eg.log(eg.exp(x)) * 2, SQUARE),
}  # fmt: skip
LESS_WORK = {
    "gather_of_view": (lambda x, i: eg.take(softmax(x).T, i, axis=0), (4096, 32000), picks(16)),
    "view_of_gather": (lambda x, i: eg.take(x * 2, i, axis=0)[:, -1], (32000, 1024), picks(64, 1024)),
    "gather_of_constant": (lambda x, i: eg.take(total(x) / 3, i, axis=0), (32000, 1024), picks(24000)),
    "double_negation": (lambda x: eg.exp(eg.negative(-x)), SQUARE),
    "plain_negation": (lambda x, y: y + -1 * x, SQUARE, SQUARE),
    "merge_constants": (lambda x: x * 3 * 5, SQUARE),
    "simplify_iota": (lambda x: x * eg.cos(wide(eg.arange(1))), (4096, 64, 1)),
}


def with_and_without(name, function, *inputs):
    fusion = eg.Fusion()
    fusion.output(function(*(fusion.input(*(i if isinstance(i, list) else [i, eg.float32])) for i in inputs)))
    is_fast = any(rule.name == name and rule.numerics == "fast" for rule in all_rules())
    sizes = {"m": 8, "n": 1 << 22} if ("m", "n") in inputs else {}
    for without in [], [name]:
        options = {"numerics": "fast" if is_fast else "default", "without": without}
        pipeline, request = Job(fusion, options, target_named("sm_90"), sizes).stages()
        yield pipeline.variant(request)


def instructions(roots):
    return sum(typical(product(t.shape)) * OPS[t.head.op].cost for t in walk(roots) if isinstance(t.head, Pointwise))


@pytest.mark.parametrize("name", FASTER)
def test_rule_lowers_the_estimate(name):
    ours, other = (variant.plan().estimate_us for variant in with_and_without(name, *FASTER[name]))
    assert ours < other


@pytest.mark.parametrize("name", LESS_WORK)
def test_rule_saves_instructions(name):
    ours, other = (instructions(variant.roots) for variant in with_and_without(name, *LESS_WORK[name]))
    assert ours < other
