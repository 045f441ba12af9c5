"""Split scatters by destination, so that threads need no private accumulators.

A new first axis of the grid runs every program once for each partition of the rows. A mask keeps
each run to its own, so every cell still meets its updates in their order.
"""

import math
from collections.abc import Mapping

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Place
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import I32

#: A partition is made of stripes of about this size, which a hash deals out. So two threads seldom
#: share a cache line, and popular cells that lie together still go to many threads.
_STRIPE_BYTES = 2**10
_STRIPES_IN_A_PARTITION = 8
_GOLDEN = 0x9E3779B9 - 2**32


def _stripe_bits(buffer: Buffer, dim: int) -> int:
    row = math.prod(buffer.shape[dim + 1 :]) * buffer.dtype.itemsize
    return (max(_STRIPE_BYTES // max(row, 1), 1) - 1).bit_length()


def scattered_dimensions(kernel: KernelIR) -> Mapping[Buffer, int]:
    """For each output, a dimension along which the data picks the cells.

    It is empty unless all that the kernel does is to accumulate in that way.
    """
    found = {}
    for buffer in kernel.outputs:
        affines = zip(*(ownership.affines(op.place) for op, _ in kernel.uses[buffer]), strict=True)
        dims = [dim for dim, column in enumerate(affines) if not any(column)]
        if kernel.prints or not dims or not ownership.accumulation(kernel, buffer):
            return {}
        found[buffer] = max(dims, key=lambda dim, b=buffer: b.shape[dim] >> _stripe_bits(b, dim))
    return found


def most_partitions(kernel: KernelIR) -> int:
    stripes = (b.shape[d] >> _stripe_bits(b, d) for b, d in scattered_dimensions(kernel).items())
    return max(min(stripes, default=0) // _STRIPES_IN_A_PARTITION, 1)


class _Split(Rewriter):
    def __init__(self, kernel: KernelIR, partitions: int) -> None:
        super().__init__(kernel)
        self.dims, self.width = scattered_dimensions(kernel), -(-(2**31) // partitions)

    def program(self, ids: Values) -> None:
        self.first = self.b.map("mul", ids[0], self.width)
        self.block(self.kernel.body, ids[1:])

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        b, place = self.b, super().place(old, buffer)
        if (dim := self.dims.get(old.buffer)) is None:
            return place
        at = b.convert(b.shrink(b.coordinates(place)[dim]), I32)
        stripe = b.map("shift_right_logical", at, _stripe_bits(old.buffer, dim))
        lot = b.map("shift_right_logical", b.map("mul", stripe, _GOLDEN), 1)
        past = b.map("sub", lot, self.first)
        mine = b.both(b.map("ge", past, 0), b.map("lt", past, self.width))
        return b.masked(place, mine)


@compiler_pass
def split_destinations(kernel: KernelIR, partitions: int) -> KernelIR:
    """`partitions` is at least 2, and the kernel has `scattered_dimensions`."""
    return _Split(kernel, partitions).run([partitions, *kernel.grid])
