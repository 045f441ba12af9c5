"""Read a rolled or padded tile from its source, with masks, and never build it."""

from jaxext._compiler.analysis.parts import boxes, shifted_tiles
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext._compiler.ir.types import I32


def _read_parts(rewriter: Rewriter, op: nodes.MemoryOp) -> Values:
    """The stores are dropped, and the load reads each part where that came from."""
    if not op.results:
        return ()
    b, shape = rewriter.b, op.result.shape
    result = b.zeros(op.result)
    for store in boxes(rewriter.kernel, op.place.buffer):
        (source, view), box = store.x.as_view(), store.place.access
        x, inside = rewriter.env[source], None
        for a, (dim, n) in enumerate(zip(box.dims, box.shape, strict=True)):
            at, start = b.iota(I32, shape, a), dim.offset
            inside = b.both(inside, b.both(b.map("ge", at, start), b.map("lt", at, start + n)))
        if x.shape:
            shifted = nodes.moved(view, [-dim.offset for dim in box.dims], shape)
            result = b.load(b.place(b.snapshot(x), shifted, (), inside), result, poison=False)
        else:
            result = b.broadcast(b.select(inside, x, result), shape)
    return [result]


@compiler_pass
def read_shifted(kernel: KernelIR) -> KernelIR:
    uses = (op for buffer in shifted_tiles(kernel) for op, _ in kernel.uses[buffer])
    return replace_ops(kernel, uses, _read_parts)
