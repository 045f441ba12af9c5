"""The memory and the time of a compiled function."""

import statistics
import time

import jax


def temporary_bytes(compiled):
    """What XLA sets aside for a call, beside its arguments and results."""
    return compiled.memory_analysis().temp_size_in_bytes


def seconds(function, *args, rounds=5):
    """The median time of a call, after one that warms up."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
