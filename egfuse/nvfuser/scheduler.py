"""`fd.sched`, the older spelling of a hand schedule's steps, which are methods of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from egfuse.nvfuser.enums import ParallelType
from egfuse.nvfuser.errors import Unsupported
from egfuse.nvfuser.values import TensorView


class Scheduler:
    def split(self, arg: TensorView, dim: int, factor: int, inner_split: bool = True) -> None:
        arg.split(dim, factor, inner_split)

    def merge(self, arg: TensorView, dim: int) -> None:
        arg.merge(dim)

    def reorder(self, arg: TensorView, old2new: Mapping[int, int]) -> None:
        arg.reorder(old2new)

    def rfactor(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        return arg.rfactor(dims)

    reduction_factor = rfactor

    def parallelize(self, arg: TensorView, axis: int, parallel_type: ParallelType) -> None:
        arg.axis(axis).parallelize(parallel_type)

    def cache_after(self, arg: TensorView, *_: Any, **__: Any) -> TensorView:
        return arg.cache_after()

    cache_before = cache_after

    def inline_most(self, *_: Any, **__: Any) -> None:
        """Other work always takes the loops of the kernel that it joins, so there is nothing to pass on."""

    inline_at = transform_like = parallelize_like = bounded_transform_backward = set_memory_type = inline_most

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") and "mesh" not in name:
            raise AttributeError(name)
        raise Unsupported(f"fd.sched.{name} is not supported: egfuse has no device meshes, nor nvFuser's schedulers")
