"""Join the last dimensions of an argument that is only taken a small matrix at a time.

As one row, a matrix moves whole. For lanes it is then transposed in registers, and not gathered.
"""

import dataclasses
import math

from jaxext._compiler.analysis.work import LONG_ROW, is_small_tile
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, MemoryOp, Op, Place
from jaxext._compiler.ir.rewrite import Rewriter, rebuild_at
from jaxext.primitives._access import Access, Dim, unit


def _whole_dimensions(op: MemoryOp) -> int:
    """How many last dimensions an operation runs through in order, if that is all it does."""
    place = op.place
    shape, count = place.access.shape, 0
    if any(x.size > 1 for x in place.operands) or (op.results and op.args[0].size > 1):
        return 0
    axes = [a for a, n in enumerate(shape) if n > 1]
    for dim, size in zip(place.access.dims[::-1], place.buffer.shape[::-1], strict=True):
        if not axes:
            break
        axis = axes.pop() if size > 1 else -1
        if dim != Dim(0, unit(len(shape), axis)) or (size > 1 and shape[axis] != size):
            return 0
        count += 1
    rest = place.access.dims[: len(place.access.dims) - count]
    return 0 if axes or any(any(dim.strides) for dim in rest) else count


def _joined(kernel: KernelIR, buffer: Buffer) -> int:
    """How many of its dimensions become one, or 0."""
    counts = {_whole_dimensions(op) for op, _ in kernel.uses[buffer]}
    if len(counts) != 1 or not 1 < (count := counts.pop()) < len(buffer.shape):
        return 0
    sides = [n for n in buffer.shape[-count:] if n > 1]
    is_small = len(sides) > 1 and max(sides) < LONG_ROW and is_small_tile(tuple(sides))
    return count if is_small and all(op.place.indices for op, _ in kernel.uses[buffer]) else 0


class _JoinRows(Rewriter):
    def __init__(self, kernel: KernelIR, counts: dict[Buffer, int]) -> None:
        super().__init__(kernel)
        self.counts = counts
        for old, count in counts.items():
            shape = *old.shape[:-count], math.prod(old.shape[-count:])
            self.replace_buffer(old, Buffer(old.name, shape, old.dtype))

    def _row(self, old: Place, count: int) -> Place:
        b, size = self.b, old.access.size
        dims = (dataclasses.replace(dim, strides=(0,)) for dim in old.access.dims[:-count])
        indices = [b.reshape(x, ()) for x in self.values(old.indices)]
        mask = old.mask and b.reshape(self.env[old.mask], ())
        return b.place(
            self.buffer(old.buffer), Access((size,), (*dims, Dim(0, (1,)))), indices, mask
        )

    def visit(self, op: Op) -> Values:
        if not isinstance(op, nodes.MemoryOp) or not (count := self.counts.get(op.place.buffer)):
            return super().visit(op)
        b = self.b
        args = [b.reshape(x, [x.size]) if x.shape else x for x in self.values(op.args)]
        found = rebuild_at(b, op, args, self._row(op.place, count))
        return [b.reshape(x, op.place.access.shape) for x in found]


@compiler_pass
def join_matrix_rows(kernel: KernelIR) -> KernelIR:
    counts = {buffer: count for buffer in kernel.arguments if (count := _joined(kernel, buffer))}
    return _JoinRows(kernel, counts).run() if counts else kernel
