"""Run a loop forwards if it counts down for no reason, as the backward pass of a sum does.

The processor predicts rising addresses, but not short falling runs that start ever higher.
"""

from jaxext._compiler.analysis.recurrences import Recurrences
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, LoopOp, MapOp, Op, Value, walk
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops


def _counts_down_freely(kernel: KernelIR, loop: Op) -> bool:
    """The order of the terms changes how floats round, so a loop that the user wrote keeps it."""
    if not kernel.is_backward or kernel.prints or not isinstance(loop, LoopOp) or loop.conditional:
        return False
    users = [op for op, _ in walk(loop.body.ops) if loop.counter in op.operands]

    def subtracts(op: Op) -> bool:
        if not isinstance(op, MapOp) or op.fn not in ("sub", "mul"):
            return False
        return op.args[1] is loop.counter if op.fn == "sub" else op.args[1].number == -1

    if not users or not all(map(subtracts, users)):
        return False
    return not any(unit.is_recurrence for unit in Recurrences(kernel, loop).units)


@compiler_pass
def run_forwards(kernel: KernelIR) -> KernelIR:
    def turn(rewriter: Rewriter, op: LoopOp) -> Values:
        b = rewriter.b
        last = b.map("sub", rewriter.env[op.count], 1)

        def step(i: Value, state: Values) -> Values:
            return rewriter.block(op.body, [b.map("sub", last, i), *state])

        return rewriter.loop(op, rewriter.values(op.carries), step)

    return replace_ops(
        kernel, (x for x in kernel.find(LoopOp) if _counts_down_freely(kernel, x)), turn
    )
