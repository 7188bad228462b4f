"""Whether a call of `scaled_dot_product_attention` is better as its terms than as PyTorch's kernel.

The call and the work that prepares its operands are traced and planned both ways, with the backward pass if there is
one. The terms must win by a margin, store no scores, and save no more. Equal calls are tried once, and the answer is
kept in the disk cache.

A short call in inference, as in decoding, is limited by the host: PyTorch issues it from Python, while egfuse's kernels
are launched in a run with their neighbours. There the terms may store scores that are small beside the operands.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._functorch.aot_autograd import aot_function
from torch._guards import tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node

from egfuse.compiler.options import Options
from egfuse.compiler.pipeline import Pipeline
from egfuse.compiler.program import usual_request
from egfuse.extract.plan import Plan
from egfuse.graph.specialization import bind, declared_layouts
from egfuse.ir.index import product, typical
from egfuse.runtime import cache
from egfuse.runtime.interpreter_state import compiling
from egfuse.runtime.memo import Memo
from egfuse.runtime.targets import Target, target_named
from egfuse.support.errors import Error
from egfuse.torch.attention.kernels import MEASURED, Problem
from egfuse.torch.attention.neighbourhood import Neighbourhood, Operand, has_static_operands
from egfuse.torch.attention.sdpa import NAMES, SDPA, sdpa_library, sdpa_terms
from egfuse.torch.attention.stand_in import in_place_of
from egfuse.torch.decompositions import decompositions
from egfuse.torch.nodes import base_of, drop_assertions, op_name, traced
from egfuse.torch.passes.common import named_arguments, uses_tensor_cores
from egfuse.torch.passes.partition import partition
from egfuse.torch.probes import Layout, layout_of
from egfuse.torch.sizes import Sizes, typical_bytes
from egfuse.torch.splitter import Piece, split
from egfuse.torch.support import classify
from egfuse.torch.translation import translate

_MARGIN = 0.05  # of the library's time: its rates are measured, and the terms' time is an estimate
_MORE_SAVED = 1.02  # the terms save two numbers for each row, and the library one
# A call of PyTorch's is charged at least this. It takes the host longer, but a CUDA graph pays none of that. Estimated.
_LEAST_CALL_US = 12
_KNOWN: Memo[str, bool] = Memo(1024)


def terms_win(call: Node, options: Options) -> bool:
    result, given = traced(call), named_arguments(call, NAMES)
    # The terms would save a dropout's mask, and under `strict` no rule keeps the scores out of memory.
    if not uses_tensor_cores(result) or given.get("dropout_p") or options.numerics == "strict":
        return False
    target = target_named(options.target or result.device.type, result.device.index)
    if target.machine.name != MEASURED or not has_static_operands(call):
        return False
    around = Neighbourhood(call)
    settings = options.numerics, options.tuning.calibrated(target), [rule.fingerprint for rule in options.rules]
    versions = torch.__version__, torch.backends.cudnn.version(), torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    signature = repr((around.calling(SDPA).code, around.operands, layout_of(result), result.requires_grad))
    key = cache.key("attention", signature, repr(settings), repr(versions))
    if (known := _KNOWN.get(key)) is not None:
        return known
    if (stored := cache.read_bytes(key)) is not None:
        return _KNOWN.keep(key, stored == b"terms")
    try:
        verdict = _trial(call, around, options, target)
    except (Error, RuntimeError):  # what cannot be traced or planned by itself stays as the user wrote it
        return _KNOWN.keep(key, False)
    cache.write_bytes(key, b"terms" if verdict else b"library")
    return _KNOWN.keep(key, verdict)


def _trial(call: Node, around: Neighbourhood, options: Options, target: Target) -> bool:
    problem, trains = _problem(call), traced(call).requires_grad
    library = _passes(around.calling(in_place_of(call, sdpa_library)), around.operands, trains)
    if not (ops := [name for name in map(op_name, library[0].nodes) if "attention" in name]):
        return True  # PyTorch has no kernel for these arguments, and would store the scores in float32
    passes, rate = range(len(library)), target.machine.memory_bytes_per_us
    distinct = min(problem.bytes, sum(map(_bytes, [layout_of(traced(call)), *(x.layout for x in around.operands)])))
    library_us = sum(problem.library_us(ops[0], bool(position), target.machine) for position in passes)
    if is_short := not trains and library_us < _LEAST_CALL_US:
        library_us = _LEAST_CALL_US
    times_us = [max(problem.least_us(bool(position)), (1 + position) * distinct / rate) for position in passes]
    repeats_us = 2 * len(passes) * (problem.bytes - distinct) / rate  # for the copies of keys that heads share
    if sum(times_us) > (1 - _MARGIN) * (library_us + repeats_us):  # planning takes seconds, and would be in vain
        return False
    library_us += sum(plan.estimate_us for graph in library for plan in _plans(graph, options, target))
    # Nothing is known of what a mask hides, so the estimate must not count on skipping it.
    terms = _passes(around.calling(in_place_of(call, partial(sdpa_terms, skips=False))), around.operands, trains)
    if _returned_bytes(terms[0]) > _MORE_SAVED * _returned_bytes(library[0]):
        return False
    for position, graph in enumerate(terms):
        plans = list(_plans(graph, options, target))
        kernels = [kernel for plan in plans for kernel in plan.kernels]
        times_us[position] = max(times_us[position], sum(kernel.estimate_us for kernel in kernels))
        if is_short and any(kernel.product for kernel in kernels):
            return False
        if sum(times_us) > (1 - _MARGIN) * library_us or any(_stores_much(plan, problem, is_short) for plan in plans):
            return False
    return True


def _problem(call: Node) -> Problem:
    given, result = named_arguments(call, NAMES), traced(call)
    *heads, queries, value_width = result.shape
    operands = [result, *(traced(given[name]) for name in NAMES[:4] if given.get(name) is not None)]
    size = sum(_bytes(replace(layout_of(each), dtype=result.dtype)) for each in operands)
    keys, width = traced(given["key"]).shape[-2:]
    masks = bool(given.get("is_causal")), given.get("attn_mask") is not None
    return Problem(math.prod(heads), queries, keys, width, value_width, *masks, size)


def _bytes(x: Layout) -> int:
    return math.prod(extent for extent, stride in zip(x.shape, x.strides, strict=True) if stride) * x.dtype.itemsize


class _Traced(BaseException):
    """Ends AOTAutograd's work once it has given the graphs."""


def _passes(module: GraphModule, operands: Sequence[Operand], trains: bool) -> list[Graph]:
    """The forward graph, and the backward graph if it `trains`."""
    graphs: list[Graph] = []

    def cut(joint: GraphModule, inputs: Any, **settings: Any) -> None:
        graphs.extend(each.graph for each in partition(joint, inputs, False, **settings))
        raise _Traced

    def stop(gm: GraphModule, example_inputs: object) -> None:
        graphs.append(gm.graph)
        raise _Traced

    with tracing(None), FakeTensorMode(), torch.set_grad_enabled(trains), suppress(_Traced):
        tensors = [
            torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device, requires_grad=trains and needs)
            for x, needs in operands
        ]
        aot_function(module.forward, stop, partition_fn=cut, decompositions=decompositions())(*tensors)
    return graphs


@compiling()
def _plan(piece: Piece, sizes: Sizes, options: Options, target: Target) -> Plan:
    fusion = translate(piece, sizes).fusion
    specialization, _ = bind(fusion, declared_layouts(fusion))
    return Pipeline(fusion, options).plan(usual_request(specialization, target, options))


def _plans(graph: Graph, options: Options, target: Target) -> Iterator[Plan]:
    drop_assertions(graph)
    fusible, _ = classify(graph, sizes := Sizes(graph), set(), may_fall_back=False)
    return (_plan(step, sizes, options, target) for step in split(graph, fusible, sizes) if isinstance(step, Piece))


def _returned_bytes(forward: Graph) -> int:
    """Of the result, and of what is saved for the backward pass."""
    return sum(map(typical_bytes, {*map(base_of, forward.output_node().all_input_nodes)}))


def _stores_much(plan: Plan, problem: Problem, may_store_scores: bool) -> bool:
    """Whether a temporary could hold the scores, or all of them are larger than the library's operands."""
    scratch = [(typical(product(each.shape)), each.dtype.itemsize) for each in plan.buffers if each.role == "scratch"]
    has_scores = any(count >= problem.scores for count, _ in scratch)
    return (has_scores and not may_store_scores) or sum(map(math.prod, scratch)) > problem.bytes
