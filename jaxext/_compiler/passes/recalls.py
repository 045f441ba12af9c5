"""Use what the forward pass saved in place of the values themselves. No derivative may follow."""

from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import DotOp, KernelIR, MapOp, PrimitiveOp, ReduceOp
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops


def _resolve(rewriter: Rewriter, op: MapOp) -> Values:
    x, saved = op.args[0], op.args[-1]
    # A derivative's rule may compute `x` again, and has then been given the same value.
    is_computed = isinstance(x.op, MapOp | ReduceOp | DotOp | PrimitiveOp)
    if is_computed and x.shape == saved.shape and x.level == saved.level:
        rewriter.env[x] = rewriter.env[saved]
    return [rewriter.b.broadcast(rewriter.env[saved], op.result.shape)]


@compiler_pass
def resolve_recalls(kernel: KernelIR) -> KernelIR:
    markers = (op for op in kernel.find(MapOp) if op.fn in ("keep", "recall", "untransposed"))
    return replace_ops(kernel, markers, _resolve)
