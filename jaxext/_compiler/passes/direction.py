"""Run a loop forwards if it counts down for no reason, as the backward pass of a sum does.

The processor predicts rising addresses, but not short falling runs that start ever higher.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jaxext._compiler.ir.nodes import WRITES, Kernel, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter


def _counts_down_freely(loop: Op) -> bool:
    """Whether a loop's iterations only add to memory, and so may come in any order."""
    (block,) = loop.blocks
    counter, *carries = block.params
    ops = [op for op, _ in block.walk()]
    users = [op for op in ops if counter in op.operands]
    if loop.attrs["conditional"] or list(block.results) != carries or not users:
        return False
    if not all(op.attrs.get("fn") == "sub" and op.args[1] is counter for op in users):
        return False
    read = {op.place.buffer for op in ops if op.reads}
    adds = lambda op: op.attrs.get("fn") == "add" and op.place.buffer not in read
    return all(adds(op) if op.kind in WRITES else op.kind != "print" for op in ops)


class _Turn(Rewriter):
    def loop(self, op: Op, carries: Sequence[Value], body: Callable[..., Any]) -> Sequence[Value]:
        if not _counts_down_freely(op):
            return super().loop(op, carries, body)
        b = self.b
        last = b.map("sub", self.env[op.args[0]], 1)
        super().loop(op, (), lambda i, _: body(b.map("sub", last, i), carries)[:0])
        return carries


def run_forwards(kernel: Kernel) -> Kernel:
    loops = (op for op, _ in kernel.body.walk() if op.kind == "loop")
    return _Turn(kernel).run() if any(map(_counts_down_freely, loops)) else kernel
