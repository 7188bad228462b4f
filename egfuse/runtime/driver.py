"""The CUDA driver: its errors, its devices and their primary contexts."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

from egfuse.extract.machine import Machine, gpu
from egfuse.graph.errors import Error
from egfuse.runtime.forks import holding_off_forks

_FORKED = "CUDA cannot be used in a child forked after its parent used it: start processes with 'spawn'"
_is_inherited = False


def api() -> Any:
    """`cuda.bindings.driver`, initialised."""
    if _is_inherited:
        raise Error(_FORKED)
    return _initialised()


def is_inherited() -> bool:
    return _is_inherited


def _in_child() -> None:
    global _is_inherited
    _is_inherited = _initialised.cache_info().currsize > 0


os.register_at_fork(after_in_child=_in_child)


@cache
@holding_off_forks()
def _initialised() -> Any:
    try:
        driver = import_module("cuda.bindings.driver")
    except ImportError as error:
        raise Error("running on a GPU needs cuda-python: install egfuse[cuda]") from error
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise Error(f"there is no GPU to run on: the CUDA driver did not load ({error})") from error
    if status:
        raise Error(f"there is no GPU to run on: {failure('cuInit', status)}")
    return driver


def failure(function: str, status: Any) -> Error:
    forked = f" ({_FORKED})" * (status.name == "CUDA_ERROR_NOT_INITIALIZED")
    return Error(f"{function} failed with {status.name}{forked}")


def call(function: str, *arguments: object) -> Any:
    """Calls the driver, checks its status, and gives its one result, if it has one."""
    status, *results = getattr(api(), function)(*arguments)
    if status:
        raise failure(function, status)
    return results[0] if results else None


def current_gpu() -> int:
    """The device of this thread's context, else the first. Raises if there is none."""
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0


def has_gpu() -> bool:
    try:
        api()
    except Error:
        return False
    return True


@cache
def attribute(ordinal: int, name: str) -> int:
    which = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", which, call("cuDeviceGet", ordinal)))


def name(ordinal: int) -> str:
    return bytes(call("cuDeviceGetName", 256, call("cuDeviceGet", ordinal))).partition(b"\0")[0].decode()


def capability(ordinal: int) -> int:
    return 10 * attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR") + attribute(ordinal, "COMPUTE_CAPABILITY_MINOR")


@cache
def machine(ordinal: int) -> Machine:
    shared_bytes = attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    return gpu(capability(ordinal), attribute(ordinal, "MULTIPROCESSOR_COUNT"), shared_bytes)


@cache
def primary_context(ordinal: int) -> Any:
    """The context that PyTorch, CuPy and JAX use too. It is never released."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


@contextmanager
def on_gpu(ordinal: int) -> Iterator[None]:
    call("cuCtxPushCurrent", primary_context(ordinal))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def on_device(gpu: int | None) -> AbstractContextManager[None]:
    return nullcontext() if gpu is None else on_gpu(gpu)


@contextmanager
def setting_up(ordinal: int) -> Iterator[None]:
    """For work that belongs to no stream, and must not break a CUDA graph that is being captured."""
    with on_gpu(ordinal):
        mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", mode)
