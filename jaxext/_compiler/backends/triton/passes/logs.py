"""`debug_print` from a GPU: programs fill a log in memory, and the host prints it afterwards.

Triton's own print cannot format, and shows a tile's padding. This way the lines are those of every
other back end, and the user's text never enters the generated code.
"""

import math
from collections.abc import Sequence

from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, PrintOp, Value, loops_among
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import I32

#: The room for the lines of one `debug_print` in one call of a kernel.
MAX_LINES, MAX_BYTES = 2**16, 2**24


class Log(Buffer):
    """An output that counts the lines of one print. The outputs `order` and `values` have a row
    for each line: the program's ids and then a ticket, and what it printed."""

    def __init__(self, op: PrintOp, rows: int, rank: int) -> None:
        super().__init__("lines", (), I32)
        self.fmt, self.pairs = op.fmt, op.pairs
        self.order = Buffer("order", (rows, rank + 1), I32)
        self.values = tuple(Buffer("printed", (rows, *x.shape), x.dtype) for x in op.args)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self, self.order, *self.values


class _Record(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.tickets = Buffer("tickets", (), I32)
        self.logs: dict[Op, Log] = {}
        for op, parents in kernel.sites:
            if isinstance(op, PrintOp):
                trips = [max(loop.count.bounds[1], 1) for loop in loops_among(parents)]
                room = MAX_BYTES // max(sum(x.nbytes for x in op.args), 1)
                rows = max(min(kernel.programs * math.prod(trips), MAX_LINES, room), 1)
                self.logs[op] = Log(op, rows, len(kernel.grid))

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, PrintOp):
            return super().visit(op)
        b, log = self.b, self.logs[op]
        row, ticket = (
            b.atomic("add", b.whole(counter), b.const(1, I32)) for counter in (log, self.tickets)
        )
        for column, x in enumerate([*b.program_ids, ticket]):
            b.store(b.row(log.order, [row, b.const(column, I32)]), x)
        for buffer, x in zip(log.values, self.values(op.args), strict=True):
            b.store(b.row(buffer, [row]), x)
        return ()


@compiler_pass
def log_prints(kernel: KernelIR) -> KernelIR:
    """The kernel that writes its prints to further outputs."""
    if not kernel.prints:
        return kernel
    rewriter = _Record(kernel)
    added = (buffer for log in rewriter.logs.values() for buffer in log.buffers)
    return rewriter.run(outputs=(*kernel.outputs, rewriter.tickets, *added))
