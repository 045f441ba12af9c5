"""Turn the local buffers that are only ever touched whole into values.

One that is filled once and then only read becomes a snapshot, which may need no copy at all.
"""

import functools

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Use, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import is_inexact


class _Promote(Rewriter):
    def __init__(self, kernel: KernelIR, chosen: set[Buffer], copies: set[Buffer]) -> None:
        super().__init__(kernel)
        self.chosen, self.copies = chosen, copies
        self.state: dict[Buffer, Value] = {}

    def visit(self, op: Op) -> Values:
        if isinstance(op, nodes.LocalOp) and op.buffer in self.copies:
            return ()
        if isinstance(op, nodes.StoreOp) and op.place.buffer in self.copies:
            self.buffers[op.place.buffer] = self.b.snapshot(self.env[op.x])
            return ()
        if isinstance(op, nodes.LocalOp) and op.buffer in self.chosen:
            is_copy = isinstance(op, nodes.SnapshotOp)
            self.state[op.buffer] = self.env[op.x] if is_copy else self.b.zeros(op.buffer)
            return ()
        if isinstance(op, nodes.MemoryOp) and (buffer := op.place.buffer) in self.chosen:
            old = self.state[buffer]
            if not isinstance(op, nodes.LoadOp):
                new = self.env[op.x]
                self.state[buffer] = new if op.fn == "xchg" else self.b.map(op.fn, old, new)
            return [old]
        return self._control(op) if isinstance(op, nodes.ControlOp) else super().visit(op)

    def _control(self, op: nodes.ControlOp) -> Values:
        carried = [
            buffer for buffer, writes in op.touches.items() if writes and buffer in self.state
        ]
        n, start = len(op.results), [self.state[buffer] for buffer in carried]

        def run(block: Block, params: Values, state: Values) -> Values:
            self.state.update(zip(carried, state, strict=True))
            results = self.block(block, params) + [self.state[buffer] for buffer in carried]
            for inner in block.ops:
                if isinstance(inner, nodes.LocalOp):
                    self.state.pop(inner.buffer, None)
            return results

        if isinstance(op, nodes.IfOp):
            then, otherwise = (functools.partial(run, block, (), start) for block in op.blocks)
            results = self.b.branch(self.env[op.predicate], then, otherwise)
        else:
            body = lambda i, state: run(op.body, [i, *state[:n]], state[n:])
            results = self.loop(op, self.values(op.carries) + start, body)
        self.state.update(zip(carried, results[n:], strict=True))
        return results[:n]


def _is_plain(op: nodes.MemoryOp) -> bool:
    if isinstance(op, nodes.AtomicOp) and op.fn in ("max", "min") and is_inexact(op.x.dtype):
        return False  # `maximum` halves a tie, but three tying atomics get a third each.
    return op.place.is_whole and not isinstance(op, nodes.CasOp)


def _is_copy(buffer: Buffer, uses: list[Use]) -> bool:
    first, parents = uses[0]
    fills = (
        isinstance(first, nodes.StoreOp) and first.place.is_whole and len(parents) == buffer.level
    )
    return fills and all(isinstance(op, nodes.LoadOp) for op, _ in uses[1:])


@compiler_pass
def mem2reg(kernel: KernelIR) -> KernelIR:
    chosen = {
        buffer
        for buffer, uses in kernel.uses.items()
        if buffer not in kernel.arguments and all(_is_plain(op) for op, _ in uses)
    }
    others = kernel.uses.keys() - kernel.arguments - chosen
    copies = {buffer for buffer in others if _is_copy(buffer, kernel.uses[buffer])}
    return _Promote(kernel, chosen, copies).run() if chosen or copies else kernel
