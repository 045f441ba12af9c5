"""Run a loop forwards if it counts down for no reason, as the backward pass of a sum does.

The processor predicts rising addresses, but not short falling runs that start ever higher.
"""

from jaxext._compiler.ir.builder import LoopBody, Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, LoopOp, MapOp, MemoryOp, Op, PrintOp, WriteOp, walk
from jaxext._compiler.ir.rewrite import Rewriter


def _counts_down_freely(loop: Op) -> bool:
    """Whether a loop's iterations only add to memory, and so may come in any order."""
    if not isinstance(loop, LoopOp) or loop.conditional or loop.body.results != loop.params:
        return False
    ops = [op for op, _ in walk(loop.body.ops)]
    users = [op for op in ops if loop.counter in op.operands]

    def subtracts(op: Op) -> bool:
        if not isinstance(op, MapOp) or op.fn not in ("sub", "mul"):
            return False
        return op.args[1] is loop.counter if op.fn == "sub" else op.args[1].number == -1

    if not users or not all(map(subtracts, users)) or any(isinstance(op, PrintOp) for op in ops):
        return False
    read = {op.place.buffer for op in ops if isinstance(op, MemoryOp) and op.results}
    writes = [op for op in ops if isinstance(op, WriteOp)]
    return all(op.fn == "add" and op.place.buffer not in read for op in writes)


class _Turn(Rewriter):
    def loop(self, op: LoopOp, carries: Values, body: LoopBody) -> Values:
        if not _counts_down_freely(op):
            return super().loop(op, carries, body)
        b = self.b
        last = b.map("sub", self.env[op.count], 1)
        super().loop(op, (), lambda i, _: body(b.map("sub", last, i), carries)[:0])
        return carries


@compiler_pass
def run_forwards(kernel: KernelIR) -> KernelIR:
    """The order of the terms changes how floats round, so a loop that the user wrote keeps it."""
    if kernel.is_backward and any(map(_counts_down_freely, kernel.ops)):
        return _Turn(kernel).run()
    return kernel
