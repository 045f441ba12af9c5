"""Take a small kernel into the fused code that calls it."""

import functools

from jaxext._compiler.analysis.lanes import Lanes
from jaxext._compiler.analysis.work import program_work
from jaxext._compiler.backends.cpu.pipeline import CPU_PROGRAMS
from jaxext._compiler.costs import rates
from jaxext._compiler.costs.lanes import choose_lanes
from jaxext._compiler.cutting.blocks import joined_blocks
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.nodes import KernelIR, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.machine import GENERIC
from jaxext._compiler.passes.vectorize import vectorize

#: A longer axis of the grid stays a loop over groups, so that the tiles stay in cache.
_MOST_LANES = 1024


def inline_kernel(b: Builder, kernel: KernelIR, args: Values) -> Values:
    """Its programs run in order, or as the lanes of tiles, along which a cut can then go.

    A large kernel keeps its own call, where it has its threads and private accumulators.
    """
    is_small = program_work(kernel) * kernel.programs <= 4 * rates.THREAD * GENERIC.lanes
    is_real = all(x.dtype.kind != "c" for x in kernel.arguments)
    if not (is_small and is_real and kernel.programs and kernel.backend in (None, "cpu")):
        raise Unsupported("a call of another kernel", b.source)
    kernel = CPU_PROGRAMS(kernel)
    kernel = joined_blocks(kernel) or kernel
    if lanes := choose_lanes(kernel, GENERIC)[0]:
        length = kernel.grid[lanes.axis]
        width = length if length <= _MOST_LANES else lanes.width
        kernel = vectorize(kernel, Lanes(lanes.axis, width, lanes.varying))
    rewriter, source = Rewriter(kernel), b.source
    rewriter.b = b
    for old, x in zip(kernel.inputs, args, strict=True):
        rewriter.buffers[old] = b.copy(old.name, x) if old in kernel.outputs else b.snapshot(x)
    for old in kernel.outputs:
        if old not in kernel.inputs:
            rewriter.buffers[old] = b.alloc(old.name, *old.type)

    def programs(ids: Values, i: Value | None = None, _: Values = ()) -> Values:
        ids = ids if i is None else [*ids, i]
        if len(ids) == len(kernel.grid):
            return rewriter.block(kernel.body, ids)
        return b.loop(kernel.grid[len(ids)], (), functools.partial(programs, ids))

    programs([])
    b.source = source
    return [b.load(b.whole(rewriter.buffers[x])) for x in kernel.outputs]
