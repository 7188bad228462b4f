"""nvFuser's Python front end, in both its `nvfuser` and its `nvfuser_direct` spelling."""

from egfuse.nvfuser import pytorch_utils
from egfuse.nvfuser.absent import ABSENT
from egfuse.nvfuser.caches import FusionCache, LRUCache, LruFusionCache, enable_automatic_serialization
from egfuse.nvfuser.definition import FusionDefinition, clone
from egfuse.nvfuser.enums import CacheOp, DataType, LoadStoreOpType, MemoryType, ParallelType
from egfuse.nvfuser.layouts import compute_contiguity, compute_tensor_descriptor
from egfuse.nvfuser.nvfuser_version import __version__
from egfuse.nvfuser.scheduler import Scheduler
from egfuse.nvfuser.values import Scalar, TensorView, Val

__all__ = [
    "CacheOp",
    "DataType",
    "FusionCache",
    "FusionDefinition",
    "LRUCache",
    "LoadStoreOpType",
    "LruFusionCache",
    "MemoryType",
    "ParallelType",
    "Scalar",
    "Tensor",
    "TensorView",
    "Val",
    "clone",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "enable_automatic_serialization",
    "pytorch_utils",
    "schedule",
    "version",
]

Tensor = TensorView
schedule = Scheduler()


def version() -> str:
    """Of the nvFuser whose behaviour is followed."""
    return __version__


def __getattr__(name: str) -> type:
    if name in ABSENT:
        return ABSENT[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
