"""Turn the local buffers that are only ever touched whole into values."""

from collections.abc import Sequence

from jaxext._compiler.ir.nodes import WRITES, Block, Buffer, Kernel, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter


class _Promote(Rewriter):
    def __init__(self, kernel: Kernel, chosen: set[Buffer]) -> None:
        super().__init__(kernel)
        self.chosen = chosen
        self.state: dict[Buffer, Value] = {}

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind == "alloc" and (buffer := op.attrs["buffer"]) in self.chosen:
            self.state[buffer] = self.env[op.args[0]] if op.args else self.b.zeros(buffer)
            return ()
        if op.at and op.kind != "check" and (buffer := op.at.buffer) in self.chosen:
            old = self.state[buffer]
            if op.kind != "load":
                new, fn = self.env[op.args[0]], op.attrs.get("fn", "xchg")
                self.state[buffer] = new if fn == "xchg" else self.b.map(fn, old, new)
            return [old]
        return self._control(op) if op.blocks else super().visit(op)

    def _control(self, op: Op) -> Sequence[Value]:
        written = {o.place.buffer for o, _ in Block((), [op]).walk() if o.kind in WRITES}
        before = dict(self.state)
        carried = [buffer for buffer in before if buffer in written]

        def run(block: Block, params: Sequence[Value], state: Sequence[Value]) -> list[Value]:
            self.state = before | dict(zip(carried, state))
            return self.block(block, params) + [self.state[buffer] for buffer in carried]

        n, start = len(op.results), [before[buffer] for buffer in carried]
        if op.kind == "if":
            then, otherwise = (lambda block=block: run(block, (), start) for block in op.blocks)
            results = self.b.branch(self.env[op.args[0]], then, otherwise)
        else:
            body = lambda i, state: run(op.blocks[0], [i, *state[:n]], state[n:])
            results = self.loop(op, self.values(op.args[1:]) + start, body)
        self.state = before | dict(zip(carried, results[n:]))
        return results[:n]


def promote(kernel: Kernel) -> Kernel:
    chosen = {
        buffer
        for buffer, uses in kernel.uses.items()
        if buffer not in kernel.inputs + kernel.outputs
        and all(op.place.is_whole and op.kind != "cas" for op, _ in uses)
    }
    return _Promote(kernel, chosen).run() if chosen else kernel
