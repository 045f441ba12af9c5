"""Recompute a block for the backward pass, so that it sees what the forward pass saw.

A replay performs the memory operations on the buffers that it allocates itself, and the outermost
replay does so for the kernel's own. A later replay of an inner block must not write those buffers
again, and may find that they have moved on. So a read that a write may follow goes to a tape, with
a row for each iteration of the loops around it. The tapes that nothing needs are dead code.

Each level of a nest replays all the levels inside it. To keep the code linear in the depth, the
results of every few levels go to tapes too.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter

TAPE_BYTES = 2**28
_RESULT_BYTES = 2**22
_LEVELS = 3


def tape_rows(loops: Sequence[nodes.LoopOp]) -> list[int]:
    return [loop.count.bounds[1] for loop in loops]


def fits_a_tape(op: Op, loops: Sequence[nodes.LoopOp], room: int = TAPE_BYTES) -> bool:
    """Whether there is room for an operation's results in every iteration of these loops."""
    return math.prod(tape_rows(loops)) * sum(x.nbytes for x in op.results) <= room


def unstable_reads(kernel: KernelIR, buffer: Buffer) -> dict[Op, list[nodes.LoopOp]]:
    """The reads in inner blocks that a write may follow, with the loops around each."""
    uses, found = kernel.uses[buffer], {}
    writes = [k for k, use in enumerate(uses) if isinstance(use.op, nodes.WriteOp)]
    for k, (op, parents) in enumerate(uses if writes else ()):
        inner = parents[buffer.level :]
        loops = nodes.loops_among(inner)
        if op.results and inner and (k <= writes[-1] or (loops and loops[0].touches[buffer])):
            found[op] = loops
    return found


class Replay(Rewriter):
    """`missing` maps a stand-in for each read with no room for a tape to the buffer it reads."""

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.unstable = {buffer: unstable_reads(kernel, buffer) for buffer in kernel.uses}
        self.parents = dict(kernel.sites)
        self.own: set[Buffer] = set()
        self.is_first = True
        self.tapes: dict[Value, Buffer] = {}
        self.missing: dict[Buffer, Buffer] = {}

    def start(self) -> None:
        """Begin the outermost replay."""
        for buffer in self.kernel.inputs + self.kernel.outputs:
            self._adopt(buffer)
        for op, parents in self.kernel.sites:
            if isinstance(op, nodes.ControlOp) and parents and len(parents) % _LEVELS == 0:
                if fits_a_tape(op, nodes.loops_among(parents), _RESULT_BYTES):
                    self._allocate(op, nodes.loops_among(parents))

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Begin a replay of an inner block."""
        outer = self.own, self.is_first
        self.own, self.is_first = set(), False
        yield
        self.own, self.is_first = outer

    def _adopt(self, buffer: Buffer) -> None:
        """Make this replay the one that writes a buffer."""
        self.own.add(buffer)
        for op, loops in self.unstable[buffer].items():
            if fits_a_tape(op, loops):
                self._allocate(op, loops)

    def _allocate(self, op: Op, loops: Sequence[nodes.LoopOp]) -> None:
        for x in op.results:
            self.tapes[x] = self.b.alloc("tape", (*tape_rows(loops), *x.shape), x.dtype, False)

    def _rows(self, op: Op, loops: Sequence[nodes.LoopOp]) -> list[Place] | None:
        if not all(x in self.tapes for x in op.results):
            return None
        at = [self.env[loop.counter] for loop in loops]
        return [self.b.row(self.tapes[x], at) for x in op.results]

    def visit(self, op: Op) -> Values:
        if isinstance(op, nodes.LocalOp):
            self._adopt(op.buffer)
        if isinstance(op, nodes.ControlOp):
            rows = self._rows(op, nodes.loops_among(self.parents[op]))
            if self.is_first:
                return self._taped(op, rows)
            if rows is not None and self.own.isdisjoint(op.touches):
                return [self.b.load(row, poison=False) for row in rows]
        if not isinstance(op, nodes.MemoryOp):
            return super().visit(op)
        buffer = op.place.buffer
        if (loops := self.unstable[buffer].get(op)) is None:
            return super().visit(op) if buffer in self.own or isinstance(op, nodes.LoadOp) else ()
        rows = self._rows(op, loops)
        if buffer in self.own:
            return self._taped(op, rows)
        if rows is None:
            stand_in = self.b.alloc("missing", *op.result.type)
            self.missing[stand_in], rows = buffer, [self.b.whole(stand_in)]
        return [self.b.load(row) for row in rows]

    def _taped(self, op: Op, rows: Sequence[Place] | None) -> Values:
        results = super().visit(op)
        for row, x in zip(rows, results, strict=True) if rows else ():
            self.b.store(row, x)
        return results
