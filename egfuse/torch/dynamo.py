"""The backend for `torch.compile`: AOTAutograd gives forward and backward graphs, and each becomes a program."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException, exceptions_allowed_to_be_fallback
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node

from egfuse.compiler.options import parse_options
from egfuse.compiler.workers import Workers
from egfuse.runtime import cache
from egfuse.runtime.parallel import thread_count
from egfuse.support.errors import Error
from egfuse.torch.attention.calls import attention_as_terms
from egfuse.torch.attention.known_masks import drop_known_masks
from egfuse.torch.bodies import compile_bodies
from egfuse.torch.corrections import Untraceable, check_changed_arguments, corrected
from egfuse.torch.counts import count
from egfuse.torch.decompositions import decompositions
from egfuse.torch.guards import differentiable_once, guarded, uncompiled
from egfuse.torch.index_checks import guard_writes
from egfuse.torch.modes import Mode, mode_named
from egfuse.torch.nodes import (
    drop_assertions,
    examples,
    is_library_call,
    is_plain,
    is_tensor_work,
    op_name,
    user_line,
    writes_in_place,
)
from egfuse.torch.passes.convolutions import multiply_patches
from egfuse.torch.passes.layouts import put_channels_last, reshape_for_as_strided
from egfuse.torch.passes.partition import partition
from egfuse.torch.passes.products import pad_products
from egfuse.torch.programs import Batch, dump_ops
from egfuse.torch.replay.nodes import outside_graphs
from egfuse.torch.replay.policy import replayers
from egfuse.torch.seeds import add_seeds, drop_seeds
from egfuse.torch.sizes import Sizes, check_assumed_extents
from egfuse.torch.splitter import Piece, split
from egfuse.torch.streams import run_on_streams, uses_streams
from egfuse.torch.support import classify
from egfuse.torch.tangents import (
    Boxed,
    by_pattern,
    likely_pattern,
    pruned,
    pruning_refusal,
    require_gradients,
    without_zeros,
)
from egfuse.torch.traces.keys import trace_key
from egfuse.torch.traces.stored import from_json, to_json, unboxed
from egfuse.torch.wrapper import wrap

_FEWEST_CORES, _FEWEST_NODES = 4, 36  # for workers to pay; the nodes are those of Dynamo's graph


def backend(
    gm: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compiles a graph from Dynamo. `options` are those of `egfuse.compile`, `fallback` and `mode`."""
    settings = dict(options or {})
    if not isinstance(fallback := settings.pop("fallback", True), bool):
        raise Error(f"fallback must be True or False, and is {fallback!r}")
    chosen = mode_named(settings.pop("mode", mode or "default"))
    parsed = parse_options(settings, ("mode", "fallback"))
    if uses_streams(gm):
        return uncompiled(partial(run_on_streams, gm), "it uses streams or events", fallback)
    if any(is_plain(each) and each._is_zerotensor() for each in example_inputs):
        return uncompiled(gm, "an argument is a gradient of zeros that has no memory", fallback)
    key = trace_key(gm, example_inputs, parsed)
    if key and (stored := cache.read_bytes(key)):
        with closing(Workers(0)) as workers:
            compilation = _Compilation(settings, fallback, chosen, workers, example_inputs, gives_none=True)
            return guarded(compilation.compile_stored(stored), gm, example_inputs, compilation.written(), fallback)
    if parsed.numerics != "strict":
        drop_known_masks(gm.graph)
    multiply_patches(gm.graph)
    try:
        with closing(Workers(_worker_count(gm))) as workers, attention_as_terms(gm, parsed), corrected(gm):
            are_plain = all(is_plain(each) for each in example_inputs if isinstance(each, torch.Tensor))
            compilation = _Compilation(settings, fallback, chosen, workers, list(example_inputs), are_plain, bool(key))
            compiler = aot_autograd(
                fw_compiler=compilation.compile_forward,
                bw_compiler=compilation.compile_backward,
                inference_compiler=compilation.compile_inference,
                partition_fn=compilation.partition,
                decompositions=decompositions(),
                keep_inference_input_mutations=True,  # as `copy_` nodes, which become the updates of fusions
            )
            forward: Callable[..., Any] = compiler(gm, example_inputs)
    except (Error, TorchDynamoException, *exceptions_allowed_to_be_fallback):
        raise  # Dynamo answers its own by tracing again, or with a graph break
    except Exception as error:
        cause = str(error).partition("\n")[0]
        reason = cause if isinstance(error, Untraceable) else f"tracing it raised {type(error).__name__}: {cause}"
        return uncompiled(gm, reason, fallback)
    if key and compilation.trace:
        cache.write_bytes(key, compilation.trace)
    written = compilation.written()
    compilation.arguments = ()  # the backward pass keeps the compilation, and must not keep these tensors
    if compilation.trains:
        forward = without_zeros(forward, sorted(written), are_plain)
    return guarded(forward, gm, example_inputs, written, fallback)


def _worker_count(module: GraphModule) -> int:
    """One for each pass. It takes a second of a core to start, which a small graph or machine does not win back."""
    return 2 if thread_count() >= _FEWEST_CORES and len(module.graph.nodes) >= _FEWEST_NODES else 0


@dataclass(frozen=True)
class _Prepared:
    """A graph that is split into pieces, whose fusions may still be compiling."""

    sizes: Sizes
    steps: list[Piece | Node]
    batch: Batch
    compiled: int
    refused: dict[Node, str]
    library: list[str]
    mode: Mode

    def finish(self, module: GraphModule, first_saved: int | None = None) -> Boxed:
        """The results from `first_saved` on are for the backward pass alone."""
        programs = self.batch.finish()
        count(self.compiled, refused := [(op_name(node), reason) for node, reason in self.refused.items()])
        dump_ops(programs, self.library, refused)
        replaying = replayers(self.steps, programs, first_saved) if self.mode.replays else {}
        return wrap(module, self.steps, programs, self.sizes, replaying)


@dataclass
class _Compilation:
    """The callbacks that AOTAutograd makes for one graph from Dynamo, and what they learn of it."""

    options: Mapping[str, Any]
    fallback: bool
    mode: Mode
    workers: Workers
    arguments: Sequence[Any]  # of the call that is traced
    gives_none: bool  # whether an absent gradient may be None, which it may not for a tensor subclass
    keeps_trace: bool = False
    trace: bytes | None = None  # of an inference graph, for the disk cache
    backward: GraphModule | None = None  # until the forward graph is compiled
    trains: bool = False
    changes: Sequence[bool] = ()  # for each argument of the forward graph, whether it is written to

    def partition(self, joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
        forward, backward = partition(joint, inputs, self.options.get("numerics") == "strict", **settings)
        if reason := pruning_refusal(backward.graph):
            raise Untraceable(reason)
        require_gradients(backward.graph)
        self.backward, self.trains = backward, True
        return forward, backward

    def written(self) -> set[int]:
        """The positions of the arguments that may change. AOTAutograd has fewer if it merged some that overlap."""
        if any(self.changes) and len(self.changes) != len(self.arguments):
            return set(range(len(self.arguments)))
        return {position for position, changes in enumerate(self.changes) if changes}

    def compile_stored(self, data: bytes) -> Callable[..., Any]:
        """Calls `compile_inference` in the state in which AOTAutograd would."""
        fake_mode = TracingContext.get().fake_mode
        assert fake_mode is not None
        module, self.changes = from_json(data, fake_mode)
        with fake_mode, torch.no_grad(), torch._C._DisableAutocast():
            return unboxed(self.compile_inference(module, None), self.changes)

    def compile_inference(self, module: GraphModule, inputs: object) -> Boxed:
        if self.keeps_trace:
            self.trace = to_json(module, TracingContext.get().fw_metadata, len(self.arguments))
        pad_products(module.graph)
        put_channels_last(module.graph)
        return self.compile_forward(module, inputs)

    def compile_forward(self, module: GraphModule, _: object) -> Boxed:
        copied: dict[int, Node] = {}
        first_saved = None
        if (context := TracingContext.try_get()) and (metadata := context.fw_metadata):
            self.changes = [argument.mutates_data for argument in metadata.input_info]
            copied = _copied_results(module.graph, metadata)
            check_changed_arguments(self.arguments, metadata)
            first_saved = metadata.num_forward if self.trains else None
            if self.backward is not None and not self.mode.replays:  # a CUDA graph holds on to its arguments
                arguments = self.backward.graph.find_nodes(op="placeholder")
                for position in metadata.bw_donated_idxs or ():
                    arguments[position].meta["donated"] = True
            # PyTorch would refuse `retain_graph`. A program finds out by itself whether a value is still held.
            if metadata.bw_donated_idxs:
                metadata.bw_donated_idxs.clear()  # with tensor subclasses, a second description shares this list
        compile_bodies(module, self._compile_body, any(self.changes))
        prepared = self._prepare(module.graph, copied)
        backward, self.backward = self.backward, None
        if backward is not None and self.workers.count:
            # AOTAutograd asks for the backward graph when it is first run. By then its fusions are in the cache.
            with suppress(Error):
                self._prepare(pruned(backward.graph, likely_pattern(backward.graph), self.gives_none))
        return prepared.finish(module, first_saved)

    def compile_backward(self, module: GraphModule, _: object) -> Boxed:
        def compile_pruned(graph: Graph) -> Boxed:
            return self._prepare(graph).finish(GraphModule(module, graph))

        compile_bodies(module, self._compile_body, any(map(writes_in_place, module.graph.nodes)))
        return differentiable_once(by_pattern(module.graph, compile_pruned, self.gives_none))

    def _compile_body(self, module: GraphModule) -> Boxed:
        return self._prepare(module.graph).finish(module)

    def _prepare(self, graph: Graph, copied: Mapping[int, Node] | None = None) -> _Prepared:
        drop_assertions(graph)
        reshape_for_as_strided(graph)
        sizes, seeding = Sizes(graph), add_seeds(graph)
        check_assumed_extents(graph, sizes)
        fusible, refused = classify(graph, sizes, seeding, self.fallback)
        drop_seeds(refused, seeding)
        if refused and not self.fallback:
            node, reason = next(iter(refused.items()))
            operands = ", ".join(f"{t.dtype}{list(t.shape)}" for each in node.all_input_nodes for t in examples(each))
            raise Error(
                f"fallback=False, and {op_name(node)}({operands}){user_line(node)} must run in PyTorch: {reason}"
            )
        outside = partial(outside_graphs, graph) if self.mode.replays else lambda _: ()
        steps = split(graph, fusible, sizes, outside(fusible))
        if guard_writes(graph, steps, fusible, copied or {}):
            graph.eliminate_dead_code()
            steps = split(graph, fusible := fusible.intersection(graph.nodes), sizes, outside(fusible))
        batch = Batch(
            [step for step in steps if isinstance(step, Piece)], sizes, self.options, self.workers, self.mode.tunes
        )
        library = [op_name(node) for node in graph.nodes if node not in fusible and is_library_call(node)]
        return _Prepared(sizes, steps, batch, sum(map(is_tensor_work, fusible)), refused, library, self.mode)


def _copied_results(graph: Graph, metadata: Any) -> dict[int, Node]:
    """The results that AOTAutograd copies into arguments, by position. They come first, after any tokens of effects."""
    tokens, arguments = len(metadata.tokens), graph.find_nodes(op="placeholder")
    return {
        tokens + position: arguments[tokens + index]
        for position, index in enumerate(metadata.mutated_inp_runtime_indices)
        if not metadata.input_info[index].mutates_metadata
    }
