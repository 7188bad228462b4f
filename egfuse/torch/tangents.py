"""The gradients of outputs that the loss does not use, such as a language model's logits.

Autograd would fill a tensor with zeros for each, and the backward pass would read it. Here autograd is told to pass
None, and the backward pass takes one zero, broadcast.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, Node

from egfuse.torch.nodes import example, examples, is_plain
from egfuse.torch.sizes import Sizes


def optional_tangents(graph: Graph) -> list[Node]:
    """The arguments of a backward graph that may be None: all its gradients, or none if one could not be made up."""
    placeholders = graph.find_nodes(op="placeholder")
    tangents = [node for node in placeholders if node.name.removeprefix("tangents_").isdigit() and examples(node)]
    if len(tangents) < 2:
        return []
    sizes = Sizes(graph)
    gives_sizes = any(node in tangents for node, _ in sizes.sources.values())
    is_known = all(
        example(t).layout is torch.strided and sizes.convert_all((*example(t).shape, *example(t).stride())) is not None
        for t in tangents
    )
    return tangents if is_known and not gives_sizes else []


def expect_zeros(graph: Graph) -> None:
    """Beside a scalar, which is likely the loss, other outputs are likely unused. It decides what is compiled first."""
    tangents = optional_tangents(graph)
    if any(example(node).dim() == 0 for node in tangents):
        for node in tangents:
            node.meta["likely_broadcast"] = True


def has_subclasses(tensors: Sequence[Any]) -> bool:
    """AOTAutograd takes a subclass apart, and its gradient too, which therefore must exist."""
    return any(isinstance(each, torch.Tensor) and not is_plain(each) for each in tensors)


def without_zeros(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        first = torch._C._autograd._get_sequence_nr()
        outputs = forward(*arguments)
        if not has_subclasses(outputs):
            for output in outputs:
                # An older node belongs to an argument that is passed through.
                if (
                    isinstance(node := getattr(output, "grad_fn", None), BackwardCFunction)
                    and node._sequence_nr() >= first
                ):
                    node.set_materialize_grads(False)
                    break
        return outputs

    return run
