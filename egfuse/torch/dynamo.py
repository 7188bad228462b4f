"""The backend for `torch.compile`: AOTAutograd gives forward and backward graphs, and each is cut and compiled."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node

from egfuse.graph.errors import Error
from egfuse.options import parse_options
from egfuse.runtime.launchers.threads import thread_count
from egfuse.torch.counts import count
from egfuse.torch.decompositions import decompositions
from egfuse.torch.guards import differentiable_once, guarded
from egfuse.torch.nodes import drop_assertions, examples, is_item, is_library_call, is_tensor_work, op_name, user_line
from egfuse.torch.passes.attention import drop_known_masks
from egfuse.torch.passes.convolutions import multiply_patches
from egfuse.torch.passes.layouts import put_channels_last, reshape_for_as_strided
from egfuse.torch.passes.products import pad_products, widen_products
from egfuse.torch.passes.saving import partition
from egfuse.torch.programs import Batch
from egfuse.torch.regions import Region, cut
from egfuse.torch.seeds import add_seeds, drop_seeds
from egfuse.torch.sizes import Sizes
from egfuse.torch.tangents import expect_zeros, has_subclasses, optional_tangents, without_zeros
from egfuse.torch.translation import Judge
from egfuse.torch.wrapper import wrap
from egfuse.workers import Workers

_FEWEST_WORKERS, _MOST_WORKERS = 3, 16
_NODES_A_WORKER = 12  # of Dynamo's graph


def backend(
    gm: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compiles a graph from Dynamo. `options` are those of `egfuse.compile`, and `fallback`."""
    settings = dict(options or {})
    if not isinstance(fallback := settings.pop("fallback", True), bool):
        raise Error(f"fallback must be True or False, and is {fallback!r}")
    if mode is not None:
        raise Error(f"mode={mode!r} is a setting of Inductor's; egfuse takes only `options`")
    if parse_options(settings).numerics != "strict":
        drop_known_masks(gm.graph)
    multiply_patches(gm.graph)
    gm.recompile()
    with closing(Workers(_worker_count(gm))) as workers:
        compilation = _Compilation(settings, fallback, workers)
        compiler = aot_autograd(
            fw_compiler=compilation.compile_forward,
            bw_compiler=compilation.compile_backward,
            inference_compiler=compilation.compile_inference,
            partition_fn=compilation.partition,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,  # as `copy_` nodes, which become the updates of fusions
        )
        forward: Callable[..., Any] = compiler(gm, example_inputs)
    # Compiled autograd traces the backward graph again, and needs every gradient.
    if compilation.takes_none and not has_subclasses(example_inputs) and not torch._dynamo.config.compiled_autograd:
        forward = without_zeros(forward)
    return guarded(forward, gm, example_inputs, compilation.written(len(example_inputs)), fallback)


def _worker_count(module: GraphModule) -> int:
    """A worker takes about a second of a core to start, which a small graph or a small machine does not win back."""
    count = min(_MOST_WORKERS, thread_count() - 1, len(module.graph.nodes) // _NODES_A_WORKER)
    return count if count >= _FEWEST_WORKERS else 0


@dataclass(frozen=True)
class _Prepared:
    """A graph that is cut, with its fusions under way."""

    sizes: Sizes
    steps: list[Region | Node]
    batch: Batch
    compiled: int
    refused: dict[Node, str]

    def finish(self, module: GraphModule) -> Callable[[list[Any]], Any]:
        programs = self.batch.finish()
        count(self.compiled, [(op_name(node), reason) for node, reason in self.refused.items()])
        return wrap(module, self.steps, programs, self.sizes)


@dataclass
class _Compilation:
    """Of one graph from Dynamo."""

    options: Mapping[str, Any]
    fallback: bool
    workers: Workers
    backward: GraphModule | None = None  # until the forward graph is compiled
    takes_none: bool = False  # for the gradient of an unused output
    changes: Sequence[bool] = ()  # for each argument of the forward graph, whether it is written to

    def partition(self, joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
        forward, backward = partition(joint, inputs, **settings)
        self.backward, self.takes_none = backward, bool(optional_tangents(backward.graph))
        return forward, backward

    def written(self, arguments: int) -> set[int]:
        """The positions of the arguments that may change. AOTAutograd has fewer if it merged some that overlap."""
        if any(self.changes) and len(self.changes) != arguments:
            return set(range(arguments))
        return {position for position, changes in enumerate(self.changes) if changes}

    def compile_inference(self, module: GraphModule, inputs: object) -> Callable[[list[Any]], Any]:
        pad_products(module.graph)
        put_channels_last(module.graph)
        return self.compile_forward(module, inputs)

    def compile_forward(self, module: GraphModule, _: object) -> Callable[[list[Any]], Any]:
        if (context := TracingContext.try_get()) and (metadata := context.fw_metadata):
            self.changes = [argument.mutates_data for argument in metadata.input_info]
            # No saved value is overwritten here. PyTorch would refuse `retain_graph`, in case one were.
            metadata.bw_donated_idxs = []
        prepared = self._prepare(module.graph)
        backward, self.backward = self.backward, None
        if backward is not None and self.workers.count:
            # AOTAutograd asks for the backward graph when it is first run. By then its fusions are in the cache.
            with suppress(Error):
                self._prepare(copy.deepcopy(backward.graph))
        return prepared.finish(module)

    def compile_backward(self, module: GraphModule, _: object) -> Callable[[list[Any]], Any]:
        return differentiable_once(self._prepare(module.graph).finish(module))

    def _prepare(self, graph: Graph) -> _Prepared:
        drop_assertions(graph)
        reshape_for_as_strided(graph)
        expect_zeros(graph)
        if self.options.get("numerics") != "strict":
            widen_products(graph)
        sizes, seeding = Sizes(graph), add_seeds(graph)
        fusible, refused = _classify(graph, Judge(sizes), seeding)
        drop_seeds(refused, seeding)
        if refused and not self.fallback:
            node, reason = next(iter(refused.items()))
            operands = ", ".join(f"{t.dtype}{list(t.shape)}" for each in node.all_input_nodes for t in examples(each))
            raise Error(
                f"fallback=False, and {op_name(node)}({operands}){user_line(node)} must run in PyTorch: {reason}"
            )
        steps = cut(graph, fusible, sizes)
        batch = Batch([step for step in steps if isinstance(step, Region)], sizes, self.options, self.workers)
        return _Prepared(sizes, steps, batch, sum(map(is_tensor_work, fusible)), refused)


def _classify(graph: Graph, judge: Judge, seeding: set[Node]) -> tuple[set[Node], dict[Node, str]]:
    """The nodes that egfuse takes, and those that it should and cannot, with the reason."""
    fusible: set[Node] = set()
    refused: dict[Node, str] = {}
    for node in graph.nodes:
        if is_item(node) and node.args[0] in fusible:
            fusible.add(node)
        elif is_tensor_work(node) and not is_library_call(node) and node not in seeding:
            if (reason := judge.refusal(node)) is None:
                fusible.add(node)
            else:
                refused[node] = reason
    return fusible, refused
