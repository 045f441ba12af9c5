"""Reduce an array in its own shape, where `vdot` or `norm` would copy it to a flat one first."""

from jaxext._compiler.analysis.work import LONG_ROW
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import DotOp, KernelIR, MapOp, Op, ReduceOp, ReshapeOp, Value, ViewOp
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext._compiler.ir.types import Shape

#: A smaller copy stays in the first cache.
_LEAST = 2**12
#: What may lie between the copy and the reduction, and how many of them in a chain.
_BETWEEN, _DEEPEST = ("abs", "add", "conj", "div", "imag", "mul", "neg", "real", "sub"), 4


def _is_stood_up(view: ViewOp) -> bool:
    """Whether it only gives a vector more axes of length 1."""
    (dim, *others), shape = view.access.dims, view.result.shape
    return not others and view.x.size == view.result.size == max(shape) and 1 in dim.strides


def _operands(kernel: KernelIR, x: Value, depth: int) -> Values:
    """Those of a flat value that can as well be computed in another shape."""
    op = x.op
    if isinstance(op, ViewOp) and op.x.size > 1 and _is_stood_up(op):
        return op.args
    is_own = isinstance(op, MapOp) and op.fn in _BETWEEN and kernel.readers[x] == 1
    return op.args if op and is_own and depth < _DEEPEST and x.size > 1 else ()


def _old_shape(kernel: KernelIR, values: Values, depth: int = 0) -> Shape | None:
    """That from which one of some values was flattened, if its rows fill vectors."""
    for x in values:
        if isinstance(x.op, ReshapeOp) and x.op.x.shape[-1] >= 2 * LONG_ROW:
            return x.op.x.shape
        if found := _old_shape(kernel, _operands(kernel, x, depth), depth + 1):
            return found
    return None


def _is_total(op: Op) -> bool:
    if isinstance(op, DotOp) and not (op.a.dtype == op.result.dtype and op.a.dtype.itemsize >= 4):
        return False
    is_one = isinstance(op, ReduceOp | DotOp) and op.result.size == 1
    return is_one and max(op.args[0].shape, default=0) == op.args[0].size >= _LEAST


def _reduce(rewriter: Rewriter, op: Op) -> Values:
    b, kernel = rewriter.b, rewriter.kernel
    shape = _old_shape(kernel, op.args) or ()

    def shaped(x: Value, depth: int = 0) -> Value:
        if not (found := [shaped(y, depth + 1) for y in _operands(kernel, x, depth)]):
            own = b.shrink(rewriter.env[x])
            return b.reshape(own, shape) if own.shape else own
        return b.map(x.op.fn, *found) if isinstance(x.op, MapOp) else found[0]

    terms = [b.broadcast(shaped(x), shape) for x in op.args]
    fn, x = (op.fn, terms[0]) if isinstance(op, ReduceOp) else ("add", b.map("mul", *terms))
    return [b.reshape(b.reduce(fn, x, range(len(shape))), op.result.shape)]


@compiler_pass
def reduce_unflattened(kernel: KernelIR) -> KernelIR:
    chosen = (op for op in kernel.ops if _is_total(op) and _old_shape(kernel, op.args))
    return replace_ops(kernel, chosen, _reduce)
