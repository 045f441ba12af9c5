"""End a program's loops once it has recorded a failure.

The code after a failed check was written for values that pass it, and might never end on others.
Code that is sure to end soon runs on: it has no effects, and its results are never used.
"""

from collections.abc import Collection

from jaxext._compiler.analysis.work import is_counted, work
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import BOOL

#: The work of a few milliseconds.
_BRIEF = 2**24


class _Halt(Rewriter):
    def __init__(self, kernel: KernelIR, records: Collection[Buffer]) -> None:
        super().__init__(kernel)
        self.records, self.may_have_failed = records, False

    def program(self, ids: Values) -> None:
        self.failed = self.b.alloc("failed", (), BOOL)
        super().program(ids)

    def _is_well(self) -> Value:
        return self.b.map("not", self.b.load(self.b.whole(self.failed)))

    def _is_long(self, op: nodes.LoopOp) -> bool:
        # The other programs would run to their ends anyway, and threads are chosen by the counts.
        is_alone = self.kernel.programs == 1
        return not is_counted([op]) or (is_alone and work(Block((), [op])) > _BRIEF)

    def visit(self, op: Op) -> Values:
        b = self.b
        if isinstance(op, nodes.WriteOp) and op.place.buffer in self.records:
            self.may_have_failed = True
            b.store(b.whole(self.failed), b.const(True, BOOL))
        elif isinstance(op, nodes.AllocOp) and op.buffer.name == "stack":
            # A scan that ends early leaves rows unwritten.
            self.buffers[op.buffer] = b.alloc(op.buffer.name, *op.buffer.type)
            return ()
        elif isinstance(op, nodes.LoopOp) and self._is_long(op):
            fails = any(buffer in op.touches for buffer in self.records)
            if fails or self.may_have_failed:
                return self._loop(op, fails)
        return super().visit(op)

    def _loop(self, op: nodes.LoopOp, fails: bool) -> Values:
        b, count, start = self.b, self.env[op.count], self.values(op.carries)
        if not fails and not op.conditional:
            count = b.select(self._is_well(), count, 0)
            return b.loop(count, start, lambda i, state: self.block(op.body, [i, *state]))

        def flagged(done: Value, state: Values) -> Values:
            goes_on = state[0] if op.conditional else b.map("lt", done, count)
            return [b.both(goes_on, self._is_well()), *state]

        def step(i: Value, state: Values) -> Values:
            return flagged(b.map("add", i, 1), self.block(op.body, [i, *state[1:]]))

        return b.loop(count, flagged(b.zeros(count), start), step, conditional=True)[1:]


@compiler_pass
def halt_on_failure(kernel: KernelIR, records: Collection[Buffer]) -> KernelIR:
    """A program has failed once it writes to one of the `records`."""
    return _Halt(kernel, records).run() if records else kernel
