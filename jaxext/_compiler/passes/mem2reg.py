"""Turn the local buffers that are only ever touched whole into values.

One that is filled once and then only read becomes a snapshot, which may need no copy at all.
"""

from jaxext._compiler.analysis.updates import first_stores
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Value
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
        """The buffers that it writes become further carries and results."""
        carried = [x for x, writes in op.touches.items() if writes and x in self.state]
        n, start = len(op.results), [self.state[buffer] for buffer in carried]

        def run(block: Block, params: Values) -> Values:
            own = len(block.params)
            self.state.update(zip(carried, params[own:] if params else start, strict=True))
            results = self.block(block, params[:own]) + [self.state[buffer] for buffer in carried]
            for inner in block.ops:
                if isinstance(inner, nodes.LocalOp):
                    self.state.pop(inner.buffer, None)
            return results

        results = self.control(op, self.values(op.args[1:]) + start, run)
        self.state.update(zip(carried, results[n:], strict=True))
        return results[:n]


def _is_plain(op: nodes.MemoryOp) -> bool:
    if isinstance(op, nodes.AtomicOp) and op.fn in ("max", "min") and is_inexact(op.x.dtype):
        return False  # `maximum` halves a tie, but three tying atomics get a third each.
    return op.place.is_whole and not isinstance(op, nodes.CasOp)


@compiler_pass
def mem2reg(kernel: KernelIR) -> KernelIR:
    uses = kernel.uses
    chosen = {x for x in uses.keys() - kernel.arguments if all(_is_plain(op) for op, _ in uses[x])}
    filled = first_stores(kernel).keys() - chosen
    copies = {x for x in filled if all(isinstance(op, nodes.LoadOp) for op, _ in uses[x][1:])}
    return _Promote(kernel, chosen, copies).run() if chosen or copies else kernel
