"""Recompute a block for the backward pass, so that it sees what the forward pass saw.

A replay performs the memory operations on the buffers that it allocates itself, and the outermost
replay does so for the kernel's own. A later replay of an inner block must not write those buffers
again, and may find that they have moved on. So a read that a write may follow goes to a tape, with
a row for each iteration of the loops around it. Pruning removes the tapes that nothing needs.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

from jaxext._compiler.ir.nodes import WRITES, Buffer, Kernel, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter

_TAPE_BYTES = 2**28


def fits_a_tape(read: Op, loops: Sequence[Op]) -> bool:
    """Whether there is room for what a read finds in every iteration of these loops."""
    rows = math.prod(loop.args[0].bounds[1] for loop in loops)
    return rows * read.results[0].nbytes <= _TAPE_BYTES


def _unstable_reads(kernel: Kernel, buffer: Buffer) -> Iterator[tuple[Op, list[Op]]]:
    """The reads in inner blocks that a write may follow, with the loops around each."""
    uses = kernel.uses[buffer]
    for k, (op, parents) in enumerate(uses):
        inner = parents[buffer.level :]
        loops = [parent for parent in inner if parent.kind == "loop"]
        if op.reads and inner:
            later = (
                o for j, (o, around) in enumerate(uses) if j >= k or (loops and loops[0] in around)
            )
            if any(o.kind in WRITES for o in later):
                yield op, loops


class Replay(Rewriter):
    """A read with no room for a tape becomes a `missing` operation."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.unstable = {buffer: dict(_unstable_reads(kernel, buffer)) for buffer in kernel.uses}
        self.own: set[Buffer] = set()

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Start a replay of an inner block."""
        outer, self.own = self.own, set()
        with self.scope():
            yield
        self.own = outer

    def adopt(self, buffer: Buffer) -> None:
        """Make this replay the one that writes a buffer."""
        self.own.add(buffer)
        for op, loops in self.unstable[buffer].items():
            rows, (result,) = [loop.args[0].bounds[1] for loop in loops], op.results
            fits = fits_a_tape(op, loops)
            tape = fits and self.b.alloc("tape", (*rows, *result.shape), result.dtype, zeroed=False)
            self.env["tape", op] = tape

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind == "alloc":
            self.adopt(op.attrs["buffer"])
        if op.at is None:
            return super().visit(op)
        b, buffer = self.b, op.at.buffer
        loops = self.unstable[buffer].get(op)
        if loops is None:
            return super().visit(op) if buffer in self.own or op.kind == "load" else ()
        tape = self.env["tape", op]
        row = tape and b.row(tape, [self.env[loop.blocks[0].params[0]] for loop in loops])
        if buffer not in self.own:
            return (
                [b.load(row)] if row else b.append("missing", (), [op.results[0].type], of=buffer)
            )
        results = super().visit(op)
        if row:
            b.store(row, results[0])
        return results
