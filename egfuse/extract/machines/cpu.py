"""The CPU."""

from egfuse.extract.machines.description import Machine


def host_cpu() -> Machine:
    """One description for every CPU, so that plans, and with them results, do not depend on the number of cores.

    The rates are round numbers for a server core with AVX2.
    """
    return Machine(
        "cpu",
        multiprocessors=8,
        warp=1,
        vector_bytes=256,
        aligns_vectors=False,
        # On the stack, of which glibc gives a thread 2 MB under `ulimit -s unlimited`.
        shared_bytes_per_block=1792 << 10,
        memory_bytes_per_us=6e4,
        cache_bytes=32 << 20,
        cache_bytes_per_us=3e5,
        multiprocessor_bytes_per_us=1.2e4,
        l1_bytes=256 << 10,
        burst_bytes=600,
        write_burst_bytes=600,
        line_bytes=64,
        cycles_per_us=3000,
        instructions_per_cycle=2.5,
        simd_width=8,
        instructions_per_op=2.5,
        instructions_per_byte=2.5,
        thread_instructions=12,
        code_instructions=1024,
        has_tight_floor=False,
        launch_us=4,
        overlap=2,
    )
