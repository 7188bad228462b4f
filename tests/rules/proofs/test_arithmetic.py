"""A proof is only as good as what the solver is told of each op, so that is compared with the reference."""

import numpy as np
import pytest
import z3

import egfuse as eg
from egfuse.ir.ops import PUBLIC_OPS
from egfuse.ir.reference import evaluate
from egfuse.ir.terms import Cast, Input, Pointwise, Term
from egfuse.rules.check.values import special_values
from egfuse.rules.proofs.arithmetic import Bits, Value

DTYPES = [eg.bool, eg.uint8, eg.int8, eg.int64, eg.float8_e5m2, eg.float16, eg.bfloat16, eg.float32, eg.float64]


def agreements(head, dtype, arity, meaning):
    """How many values were compared: none, if the solver is told nothing of the op."""
    bits, rng = Bits(), np.random.default_rng(0)
    values = special_values(dtype)
    arrays = [np.concatenate([rng.choice(values, 12), rng.choice(values[:5], 8)]) for _ in range(arity)]
    term = Term(head, *(Term(Input(position, (20,), dtype)) for position in range(arity)))
    [expected] = evaluate([term], arrays, {})
    for count, (wanted, *operands) in enumerate(zip(expected.tolist(), *(x.tolist() for x in arrays), strict=True)):
        result = z3.simplify(meaning(bits, *(bits.constant(x, dtype) for x in operands)).expr)
        if "some " in result.sexpr():
            return count
        assert repr(bits.number(Value(result, term.dtype))) == repr(wanted), (head, operands)
    return len(expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ops_and_casts_mean_what_the_reference_computes(dtype):
    ops = [
        op
        for op in PUBLIC_OPS
        if dtype.number_kind in op.kinds and not op.sees_sign and op.name not in ("where", "pow")
    ]
    total = sum(
        agreements(Pointwise(op.name), dtype, op.arity, lambda b, *x, op=op: b.apply(op.name, *x)) for op in ops
    )
    total += sum(agreements(Cast(to), dtype, 1, lambda b, x, to=to: b.cast(x, to)) for to in DTYPES)
    assert total >= 400
