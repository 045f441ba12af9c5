"""Apply the NaN of a lane out of range to the sum that it goes into, and not to the lane.

XLA fuses a bare gather into its reduction. With a `select` between them it stores the rows.
"""

import numpy as np

from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, LoadOp, Op, ReduceOp
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import is_inexact


def _gather_under(kernel: KernelIR, op: Op) -> LoadOp | None:
    if isinstance(op, ReduceOp) and op.fn == "add" and isinstance(load := op.x.op, LoadOp):
        place = load.place
        is_constant = place.buffer in kernel.inputs and place.buffer not in kernel.outputs
        is_poisoned = load.poison and is_inexact(op.x.dtype) and not place.is_inside
        if is_constant and is_poisoned and not place.mask and any(x.shape for x in place.indices):
            return load
    return None


class _PoisonLate(Rewriter):
    def visit(self, op: Op) -> Values:
        if not isinstance(op, ReduceOp) or not (load := _gather_under(self.kernel, op)):
            return super().visit(op)
        b, place = self.b, self.place(load.place)
        at, sizes = b.coordinates(place), place.buffer.shape
        if not (valid := b.in_range(at, sizes)):
            return super().visit(op)
        at = [b.map("min", b.map("max", x, 0), n - 1) for x, n in zip(at, sizes, strict=True)]
        total = b.reduce("add", b.load(b.explicit(place.buffer, op.x.shape, at, None)), op.axes)
        valid = b.shrink(b.broadcast(valid, op.x.shape))
        valid = b.reduce("and", valid, op.axes) if valid.shape else valid
        return [b.select(valid, total, np.nan)]


@compiler_pass
def poison_sums(kernel: KernelIR) -> KernelIR:
    found = any(_gather_under(kernel, op) for op in kernel.ops)
    return _PoisonLate(kernel).run() if found else kernel
