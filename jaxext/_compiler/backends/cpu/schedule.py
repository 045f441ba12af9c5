"""Share the programs among threads, with no atomic instruction and the same bits on every run.

Programs whose order can show run in one thread, in order. Programs that accumulate into the same
cells either do too, or accumulate into private copies that are merged in a fixed order.
"""

import dataclasses
import math

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.costs import work
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.passes.serialize import serialize

#: All the private copies of one call together stay under this.
PRIVATE_BYTES = 2**28
_WORK_PER_THREAD = 2**19


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The programs run in `parts` equal ranges. Each but the first has a copy of `private`."""

    kernel: KernelIR
    threads: int
    parts: int
    private: dict[Buffer, str]


def schedule(kernel: KernelIR, cores: int) -> Schedule:
    total = work(kernel.body) * kernel.programs
    threads = max(min(cores, kernel.programs, total // _WORK_PER_THREAD), 1)
    private = {
        buffer: fn
        for buffer in kernel.outputs
        if (fn := ownership.accumulation(kernel, buffer)) and not ownership.is_owned(kernel, buffer)
    }
    if private and threads > 1:
        every = set(range(len(kernel.grid)))
        shared = every - every.intersection(*(ownership.owned_axes(kernel, b) for b in private))
        apart = math.prod(kernel.grid[axis] for axis in every - shared)
        nbytes = sum(buffer.nbytes for buffer in private)
        copies = min(threads, 1 + PRIVATE_BYTES // nbytes, total // (2 * nbytes))
        if copies > 1.2 * apart / -(-apart // threads):
            return Schedule(kernel, copies, copies, private)
        kernel = serialize(kernel, shared)
        threads = min(threads, apart)
    return Schedule(kernel, threads, min(kernel.programs, 32 * threads) if threads > 1 else 1, {})
