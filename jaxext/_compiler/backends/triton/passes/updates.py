"""An atomic on cells that only one lane of one program can touch is a load and a store."""

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import AtomicOp, KernelIR, Op
from jaxext._compiler.ir.rewrite import Rewriter


def _is_private(kernel: KernelIR, op: Op) -> bool:
    return isinstance(op, AtomicOp) and ownership.is_exclusive(kernel, op.place)


class _Update(Rewriter):
    def visit(self, op: Op) -> Values:
        if not (isinstance(op, AtomicOp) and _is_private(self.kernel, op)):
            return super().visit(op)
        b, place, x = self.b, self.place(op.place), self.env[op.x]
        old = b.load(place, poison=op.poison)
        b.store(place, x if op.fn == "xchg" else b.map(op.fn, old, x))
        return [old]


@compiler_pass
def update_plainly(kernel: KernelIR) -> KernelIR:
    return _Update(kernel).run() if any(_is_private(kernel, op) for op in kernel.ops) else kernel
