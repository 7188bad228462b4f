"""The key of AOTAutograd's trace in the disk cache: a hash of Dynamo's graph, the arguments' layouts and the settings.

A graph has no key if its trace could change while all of those stay the same, as it could with a custom op.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._pytree import tree_leaves

from egfuse.compiler.options import Options
from egfuse.runtime import cache
from egfuse.torch.nodes import is_plain, storage_id, traced

# The types whose `repr` identifies a value
_LITERALS = (bool, int, float, complex, str, type(None), type(...), torch.dtype, torch.device, torch.layout)
_LITERALS += (torch.memory_format,)  # type: ignore[assignment]
_OWN_MODULES = ("torch", "_operator", "builtins", "math")


class _Unknown(Exception):
    """The trace could change while the key stays the same."""


def trace_key(module: GraphModule, arguments: Sequence[Any], options: Options) -> str | None:
    if torch.compiler.config.force_disable_caches:
        return None
    context = TracingContext.try_get()
    if context is None or context.fakify_first_call or not all(map(is_plain, arguments)):
        return None
    if torch.is_grad_enabled() and any(argument.requires_grad for argument in arguments):
        return None
    if torch._C._len_torch_function_stack() or torch._C._functorch.peek_interpreter_stack() is not None:
        return None
    storages: dict[int, int] = {}
    try:
        nodes = [_node(node) for node in module.graph.nodes]
        given = [(_value(x), type(x), storages.setdefault(storage_id(x), len(storages))) for x in arguments]
    except _Unknown:
        return None
    devices = sorted({argument.device for argument in arguments}, key=str)
    # The cost model decides whether attention is traced as its terms.
    rules = [rule.fingerprint for rule in options.rules]
    planning = options.numerics, options.target, options.library, options.tuning.machines, rules
    return cache.key("trace", repr(planning), repr(nodes), repr(given), repr(_settings(devices)))


def _node(node: Node) -> object:
    if node.op in ("get_attr", "call_module"):
        raise _Unknown
    target = _target(node) if node.op.startswith("call_") else None
    values = [_value(each) for each in tree_leaves(traced(node))]
    return node.op, node.name, target, _value(node.args), _value(node.kwargs), values, node.stack_trace


def _target(node: Node) -> str:
    """Only PyTorch's and Python's own functions are known by their names. A user's may change under the same name."""
    target = node.target
    if isinstance(target, OpOverload | OpOverloadPacket):
        if not str(target).startswith(("aten.", "prims.")):
            raise _Unknown
        return str(target)
    if isinstance(target, str):
        name, function = target, getattr(torch.Tensor, target, None)
    else:
        owner, own_name = getattr(target, "__module__", None) or "", getattr(target, "__name__", "")
        if owner.partition(".")[0] not in _OWN_MODULES or getattr(sys.modules.get(owner), own_name, None) is not target:
            raise _Unknown
        name, function = f"{owner}.{own_name}", target
    if function is None or (hasattr(function, "__code__") and not _is_in_pytorch(function.__code__.co_filename)):
        raise _Unknown
    return name


def _is_in_pytorch(file: str) -> bool:
    return file.startswith(torch.__path__[0] + os.sep)


def _value(value: Any) -> object:
    match value:
        case Node():
            return f"%{value.name}"
        case list() | tuple():
            return isinstance(value, list), [*map(_value, value)]
        case dict():
            return {key: _value(each) for key, each in value.items()}
        case slice():
            return "slice", _value((value.start, value.stop, value.step))
        # Dynamo takes a float64 of no axes for a float that changes, and tracing then tells it which are constants.
        case torch.Tensor() if is_plain(value) and not has_free_symbols(value) and not _is_one_float(value):
            layout = value.dtype, value.device, tuple(value.shape), value.stride(), value.storage_offset()
            return layout, value.requires_grad, value.is_inference(), value.is_conj(), value.is_neg(), value._is_view()
    if type(value) not in _LITERALS:
        raise _Unknown
    return type(value).__name__, repr(value)


def _is_one_float(tensor: torch.Tensor) -> bool:
    return tensor.dtype is torch.float64 and tensor.is_cpu and not tensor.dim()


def _settings(devices: Sequence[torch.device]) -> list[object]:
    """The release and the state by which PyTorch chooses an op's parts, its kernel, or the strides of its result."""
    cuda, cudnn, state = torch.backends.cuda, torch.backends.cudnn, torch._C._dynamo.guards.GlobalStateGuard()
    gpus = [torch.cuda.get_device_properties(device) for device in devices if device.type == "cuda"]
    attention = (cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.math_sdp_enabled, cuda.cudnn_sdp_enabled)
    attention += (cuda.fp16_bf16_reduction_math_sdp_allowed, torch._C._get_sdp_priority_order)  # type: ignore[assignment]
    configuration = functorch_config.get_config_copy()
    return [
        (torch.__version__, torch.version.git_version, torch.version.cuda, torch.backends.cpu.get_cpu_capability()),
        state.__getstate__(),  # grad mode, the default dtype, determinism, TF32 and more, as Dynamo guards them
        torch.is_inference_mode_enabled(),
        torch.compiler.config.cache_key_tag,
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        [setting() for setting in attention],  # type: ignore[no-untyped-call]
        [(gpu.name, gpu.multi_processor_count, cudnn.version()) for gpu in gpus],  # type: ignore[no-untyped-call]
        (cudnn.enabled, cudnn.deterministic, torch.backends.mkldnn.enabled),
        (torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy),
        sorted((name, repr(value)) for name, value in configuration.items() if type(value) in _LITERALS),
        sorted(item for item in os.environ.items() if item[0].startswith(("TORCH_CUDNN", "PYTORCH_JIT", "ATEN_"))),
    ]
