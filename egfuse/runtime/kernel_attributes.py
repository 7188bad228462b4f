"""What the CUDA driver must be told of a kernel before it is launched, by egfuse or by an exported launcher."""

from collections.abc import Callable

_SHARED_BYTES_WITHOUT_ASKING = 48 << 10
_PORTABLE_CLUSTER = 8


def function_attributes(
    threads: int, cluster: int, resident: int, shared_bytes: int, device: Callable[[str], int]
) -> dict[str, int]:
    """Each is a `CU_FUNC_ATTRIBUTE_`. `device` gives the value of a `CU_DEVICE_ATTRIBUTE_`."""
    attributes = {}
    if shared_bytes > _SHARED_BYTES_WITHOUT_ASKING:
        attributes["MAX_DYNAMIC_SHARED_SIZE_BYTES"] = shared_bytes
    if shared_bytes * resident > _SHARED_BYTES_WITHOUT_ASKING:
        # Room for as many blocks as the threads allow, in percent. The rest stays L1.
        blocks = device("MAX_THREADS_PER_MULTIPROCESSOR") // threads
        needed = blocks * (shared_bytes + device("RESERVED_SHARED_MEMORY_PER_BLOCK"))
        share = -(-100 * needed // device("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"))
        attributes["PREFERRED_SHARED_MEMORY_CARVEOUT"] = min(100, share)
    if cluster > _PORTABLE_CLUSTER:
        attributes["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
    return attributes
