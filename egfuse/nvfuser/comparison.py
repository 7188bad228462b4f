"""Holds results against those that a script expects."""

import math
from collections.abc import Sequence

import torch

from egfuse.graph.fusion import Fusion
from egfuse.ir.index import product, typical
from egfuse.ir.terms import Reduce, walk
from egfuse.nvfuser.errors import Differs


def longest_reduction(fusions: Sequence[Fusion]) -> int:
    reductions = [(t.operands[0], t.head) for f in fusions for t in walk(f.roots) if isinstance(t.head, Reduce)]
    return max((typical(product(x.shape[axis] for axis in head.axes)) for x, head in reductions), default=1)


def require_near(results: Sequence[torch.Tensor], references: Sequence[torch.Tensor], terms: int) -> None:
    """A reference has errors of its own. So, as in nvFuser, a sum of `terms` values near 1 is allowed its rounding."""
    if len(results) != len(references):
        raise Differs("wrong", f"there are {len(results)} outputs, and {len(references)} references")
    for number, (result, reference) in enumerate(zip(results, references, strict=True)):
        if result.shape != reference.shape:
            raise Differs("wrong", f"output {number} has the shape {list(result.shape)}, not {list(reference.shape)}")
        reference = reference.detach().to(result.device)
        if result.is_floating_point():
            stored = torch.finfo(result.dtype).eps
            computed = min(stored, torch.finfo(torch.float32).eps)
            relative = 256 * computed + 2 * stored
            absolute = relative + 8 * computed * math.sqrt(terms)
            near = torch.isclose(result.double(), reference.double(), relative, absolute, equal_nan=True)
        else:
            near = result == reference
        if not near.all():
            at = tuple(int(i) for i in (~near).nonzero()[0])
            found = f"at {list(at)} it is {result[at].item()}, and the reference is {reference[at].item()}"
            raise Differs("wrong", f"output {number} differs in {int((~near).sum()):,} elements: {found}")
