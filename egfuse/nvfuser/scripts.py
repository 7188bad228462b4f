"""Runs a script that was written for nvFuser, with no edit."""

import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

import egfuse.nvfuser
from egfuse.compiler.program import Program
from egfuse.nvfuser import nvfuser_version, pytorch_utils
from egfuse.nvfuser.caches import FusionCache
from egfuse.nvfuser.runner import WATCHERS
from egfuse.support.errors import Error

_MODULES = (
    dict.fromkeys(["nvfuser", "nvfuser._C", "nvfuser_direct", "nvfuser_direct._C_DIRECT"], egfuse.nvfuser)
    | dict.fromkeys(["nvfuser.pytorch_utils", "nvfuser_direct.pytorch_utils"], pytorch_utils)
    | dict.fromkeys(["nvfuser.nvfuser_version", "nvfuser_direct.nvfuser_direct_version"], nvfuser_version)
)
_PROFILER_CALLS = ("nvtx.range_push", "nvtx.range_pop", "nvtx.mark", "profiler.start", "profiler.stop", "cudart")


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda" else value


class _WithoutGpu(TorchFunctionMode):
    """Whatever is to be made on a GPU, or moved to one, stays on the CPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items()}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        return func(*map(_on_cpu, args), **kwargs)


@contextmanager
def as_nvfuser() -> Iterator[None]:
    """Lets `egfuse.nvfuser` be imported by nvFuser's names, and the CPU serve for a GPU that is not there."""
    with ExitStack() as stack:
        for key, module in _MODULES.items():
            stack.callback(_restore, key, sys.modules.get(key))
            sys.modules[key] = module
        if not torch.cuda.is_available():
            stack.enter_context(_WithoutGpu())
            for name in ("synchronize", "set_device", "current_device"):
                # Dynamo refuses to be imported while one function goes by two of the names in its tables.
                stack.enter_context(patch.object(torch.cuda, name, partial(getattr(torch.cpu, name))))
            for name in _PROFILER_CALLS:
                stack.enter_context(patch(f"torch.cuda.{name}"))
        yield


def _restore(name: str, module: Any) -> None:
    del sys.modules[name]
    if module is not None:
        sys.modules[name] = module


def programs_run_by(path: str) -> dict[Program, tuple[Mapping[str, Any], Sequence[Any]]]:
    """Runs the script as `python` would. The result has the options and first arguments of each program that ran."""
    found: dict[Program, tuple[Mapping[str, Any], Sequence[Any]]] = {}
    FusionCache.reset()  # a warm call is not watched
    WATCHERS.append(lambda program, options, arguments: found.setdefault(program, (options, arguments)))
    try:
        with as_nvfuser(), patch.object(sys, "argv", [path]):
            runpy.run_path(path, run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise Error(f"{path} exited with {exit.code!r}") from None
    finally:
        WATCHERS.pop()
    return found
