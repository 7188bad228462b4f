"""Whether a fusion with symbolic sizes is, at given sizes, the fusion that was traced with just those.

`x[n, 8] / n`, at `n = 4`, is `x[4, 8] / 4`. But Python code can tell a symbol from a number without any error:
`n % 2 == 0` is simply false. So `jit` trusts a symbolic trace only for sizes at which it agrees with the plain one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from egfuse.graph.fusion import Fusion
from egfuse.graph.sizes import measure
from egfuse.ir.extents import values_of
from egfuse.ir.index import Index, Loop, Symbol, substitute, variables
from egfuse.ir.reference import evaluate_term
from egfuse.ir.terms import Cast, Full, IndexMap, Iota, Pointwise, Term, View, at, full, map_indices, walk
from egfuse.support.errors import Error

_MIRRORED = {
    "less": "greater", "less_equal": "greater_equal", "greater": "less", "greater_equal": "less_equal",
    "equal": "equal", "not_equal": "not_equal",
}  # fmt: skip


def specializes_to(general: Fusion, inputs: Sequence[Term], plain: Fusion) -> bool:
    """Whether `general`, with `inputs` in place of its own, is term for term `plain`. Their shapes give the sizes."""
    if [argument.term.dtype for argument in general.arguments] != [term.dtype for term in inputs]:
        return False
    try:
        sizes = measure(general, [values_of(inputs[position].shape, {}) for position in general.given])
    except Error:
        return False
    replaced = {argument.term: term for argument, term in zip(general.arguments, inputs, strict=True)}
    is_alike = len(general.results) == len(plain.results) and list(general.updates) == list(plain.updates)
    is_alike &= general.functions == plain.functions and len(general.calls) == len(plain.calls)
    return is_alike and _roots(general, replaced, sizes) == _roots(plain, {}, {})


def _roots(fusion: Fusion, inputs: Mapping[Term, Term], sizes: Mapping[str, int]) -> list[Term]:
    @cache
    def sized(index: Index) -> Index:
        return substitute(index, {v: sizes[v.name] for v in variables(index) if isinstance(v, Symbol)})

    new: dict[Term, Term] = {}
    for term in walk(fusion.roots):
        operands = (new[operand] for operand in term.operands)
        new[term] = inputs.get(term) or _normal(Term(map_indices(term.head, sized), *operands))
    return [new[root] for root in fusion.roots]


def _normal(term: Term) -> Term:
    """A normal form, since the array functions build other terms for a known extent. It is never compiled."""
    constants = [replace(head, shape=()) for operand in term.operands if isinstance(head := operand.head, Full)]
    match term.head:
        case Iota(shape, int(value)):
            return full(shape, value, term.dtype)
        case View() if constants:
            return Term(replace(constants[0], shape=term.shape))
        case Cast() | Pointwise() if len(constants) == len(term.operands):
            operands = [Term(constant) for constant in constants]
            value = evaluate_term(Term(term.head, *operands), [evaluate_term(o, [], {}) for o in operands], {})
            return Term(Full(term.shape, term.dtype, int(np.asarray(value).view(f"u{term.dtype.itemsize}"))))
        case Pointwise("where") if isinstance(condition := term.operands[0].head, Full):
            return term.operands[1 if condition.bits else 2]
        case Pointwise(op) if op in _MIRRORED and isinstance(term.operands[0].head, Full):  # Python turns `1 < x` round
            return Term(Pointwise(_MIRRORED[op]), *reversed(term.operands))
        case View(mapping):
            loops = tuple(0 if extent == 1 else Loop(f"i{axis}", extent).expr for axis, extent in enumerate(term.shape))
            index, (source,) = tuple(at(i, loops) for i in mapping.index), term.operands
            return (
                source
                if (index, term.shape) == (loops, source.shape)
                else Term(View(IndexMap(term.shape, index)), source)
            )
    return term
