"""`debug_print` from a GPU: programs fill a log in memory, and the host prints it afterwards.

Triton's own print cannot format, and shows a tile's padding. This way the lines are those of every
other back end, and the user's text never enters the generated code.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxext._compiler.ir.nodes import I32, Buffer, Kernel, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext.primitives import debug

#: The room for the lines of one `debug_print` in one call of a kernel.
MAX_LINES, MAX_BYTES = 2**16, 2**24


class Log(NamedTuple):
    """The record of one print. A row of `order` holds the program's ids, and then a ticket."""

    fmt: str
    pairs: tuple[bool, ...]
    lines: Buffer
    order: Buffer
    values: tuple[Buffer, ...]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.lines, self.order, *self.values


class _Record(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.tickets = Buffer("tickets", (), I32)
        self.logs: dict[Op, Log] = {}
        for op, parents in kernel.body.walk():
            if op.kind == "print":
                trips = [max(p.args[0].bounds[1], 1) for p in parents if p.kind == "loop"]
                room = MAX_BYTES // max(sum(x.nbytes for x in op.args), 1)
                rows = max(min(kernel.programs * math.prod(trips), MAX_LINES, room), 1)
                self.logs[op] = Log(
                    op.attrs["fmt"],
                    op.attrs.get("pairs", (False,) * len(op.args)),
                    Buffer("lines", (), I32),
                    Buffer("order", (rows, len(kernel.grid) + 1), I32),
                    tuple(Buffer("printed", (rows, *x.shape), x.dtype) for x in op.args),
                )

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind != "print":
            return super().visit(op)
        b, log = self.b, self.logs[op]
        row, ticket = (
            b.atomic("add", b.whole(counter), b.const(1, I32))
            for counter in (log.lines, self.tickets)
        )
        for column, x in enumerate([*b.program_ids, ticket]):
            b.store(b.row(log.order, [row, b.const(column, I32)]), x)
        for buffer, x in zip(log.values, self.values(op.args)):
            b.store(b.row(buffer, [row]), x)
        return ()


def record(kernel: Kernel) -> tuple[Kernel, list[Log]]:
    """The kernel that writes its prints to further outputs."""
    if not kernel.prints:
        return kernel, []
    rewriter = _Record(kernel)
    logs = list(rewriter.logs.values())
    added = rewriter.tickets, *(buffer for log in logs for buffer in log.buffers)
    return rewriter.run(outputs=kernel.outputs + added), logs


def show(logs: Sequence[Log], arrays: Mapping[Buffer, Any]) -> None:
    """Print the lines on the host, in the order of the programs."""

    def callback(*records: Any) -> None:
        lines, lost = [], 0
        for log, record in zip(logs, records):
            count, order, *values = map(np.asarray, record)
            lost += max(int(count) - len(order), 0)
            for row, key in enumerate(order[: int(count)].tolist()):
                parts = (x[row] for x in values)
                shown = [next(parts) + 1j * next(parts) if p else next(parts) for p in log.pairs]
                lines.append((key, log.fmt, shown))
        for _, fmt, shown in sorted(lines, key=lambda line: line[0]):
            debug.emit(fmt, *shown)
        if lost:
            sys.stdout.write(f"debug_print: {lost:,} more lines did not fit in the GPU's log.\n")

    jax.debug.callback(callback, *([arrays[buffer] for buffer in log.buffers] for log in logs))
