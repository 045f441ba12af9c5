"""Use what the forward pass saved in place of the values themselves. No derivative may follow."""

from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import CallOp, DotOp, KernelIR, MapOp, Op, ReduceOp
from jaxext._compiler.ir.rewrite import Rewriter


def _is_marker(op: Op) -> bool:
    return isinstance(op, MapOp) and op.fn in ("keep", "recall")


class _Resolve(Rewriter):
    def visit(self, op: Op) -> Values:
        if not _is_marker(op):
            return super().visit(op)
        x, saved = op.args[0], op.args[-1]
        # A derivative's rule may compute `x` again, and has then been given the same value.
        is_computed = isinstance(x.op, MapOp | ReduceOp | DotOp | CallOp)
        if is_computed and x.shape == saved.shape and x.level == saved.level:
            self.env[x] = self.env[saved]
        return [self.b.broadcast(self.env[saved], op.result.shape)]


@compiler_pass
def resolve_recalls(kernel: KernelIR) -> KernelIR:
    return _Resolve(kernel).run() if any(map(_is_marker, kernel.ops)) else kernel
