"""Merges the states of combines: along a thread's own elements, and across threads."""

from collections.abc import Sequence
from functools import partial

from egfuse.codegen import ir
from egfuse.codegen.builder import constant
from egfuse.codegen.lower.context import Context
from egfuse.codegen.lower.exchange import Peers, exchange, fold, fold_lanes
from egfuse.codegen.lower.places import Slot
from egfuse.codegen.math import Accuracy, Emitter, compute, processor
from egfuse.codegen.math.expression import Expression
from egfuse.extract.body import Body, Combine, Field, Scalar
from egfuse.graph.dtypes import Number
from egfuse.graph.monoids import MONOIDS, Monoid

LONGEST_CHAIN = 512  # chunks added into one accumulator; a longer sweep gets a second level, to keep sums accurate

State = Sequence[ir.Operand]


def monoid_of(combine: Scalar) -> Monoid:
    assert isinstance(combine.kind, Combine)
    return MONOIDS[combine.kind.monoid]


def identity(combine: Scalar, lanes: int = 1) -> State:
    dtypes = [operand.dtype for operand in combine.operands]
    return [constant(value, d, lanes) for value, d in zip(monoid_of(combine).identity(dtypes), dtypes, strict=True)]


def publish(body: Body, combine: Scalar, state: State, slot: Slot) -> None:
    """Makes the values of a combine that has ended known at `slot`."""
    for scalar in body.scalars:
        if isinstance(scalar.kind, Field) and scalar.operands[0] is combine:
            slot.values[scalar] = state[scalar.kind.position]


def masked(context: Context, combine: Scalar, state: State, mask: ir.Operand | None) -> State:
    if mask is None:
        return state
    return [context.builder.apply("where", mask, a, b) for a, b in zip(state, identity(combine), strict=True)]


def merge(context: Context, combine: Scalar, states: Sequence[State], widths: Sequence[int] | None = None) -> State:
    """One state for all `states`: lane by lane, or given how many lanes each stands for, across those too."""
    builder = context.builder

    def across(op: str, values: Sequence[ir.Operand]) -> ir.Operand:
        if widths is None:
            if op in ("maximum", "minimum") and values[0].dtype.is_float and not context.machine.is_gpu:
                emitter = Emitter(builder, "exact", gpu=False)
                return processor.extreme(op, [Expression(value, emitter) for value in values]).operand
            return fold(builder, op, values)
        totals = []
        for width in dict.fromkeys(widths):
            alike = [value for value, lanes in zip(values, widths, strict=True) if lanes == width]
            totals.append(fold_lanes(builder, op, builder.widen(fold(builder, op, alike), width)))
        return fold(builder, op, totals)

    return monoid_of(combine).merge(partial(_apply, context, combine), states, across)


def merge_across(context: Context, peers: Peers, states: Sequence[tuple[Scalar, State]]) -> list[State]:
    """Each state merged with those of the peers. The same stage of all goes in one exchange."""
    if peers.count == peers.cluster == 1:
        return [state for _, state in states]
    totals: list[list[ir.Operand]] = [[] for _ in states]
    for number in range(max((len(state) for _, state in states), default=0)):
        going = [
            (combine, state, known)
            for (combine, state), known in zip(states, totals, strict=True)
            if number < len(state)
        ]
        items = []
        for combine, state, known in going:
            stage = monoid_of(combine).stages[number]
            items.append((stage.op, stage.value(partial(_apply, context, combine), state, known)))
        for (_, _, known), value in zip(going, exchange(context, peers, items), strict=True):
            known.append(value)
    return [
        monoid_of(combine).finish(partial(_apply, context, combine), known)
        for (combine, _), known in zip(states, totals, strict=True)
    ]


def _apply(context: Context, combine: Scalar, op: str, /, *operands: ir.Operand | Number) -> ir.Operand:
    assert isinstance(combine.kind, Combine)
    # A monoid's exponentials are weights of at most 1 in a sum of at least 1, where the cheap form loses nothing.
    accuracy: Accuracy = "weight" if op == "exp" and combine.kind.accuracy != "exact" else combine.kind.accuracy
    return compute(context.builder, op, operands, accuracy, context.machine.is_gpu)
