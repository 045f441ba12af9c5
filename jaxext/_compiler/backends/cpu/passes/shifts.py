"""Read a rolled or padded tile from its source, with masks, and never build it."""

from jaxext._compiler.analysis.updates import final_loads
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext._compiler.ir.types import I32
from jaxext.primitives._access import unit

#: A smaller tile is built in registers. With more parts, the masks cost more than a copy.
_LEAST, _MOST_PARTS = 256, 3


def _is_box(op: Op) -> bool:
    if not isinstance(op, nodes.StoreOp) or op.place.operands:
        return False
    shape, dims = op.place.access.shape, op.place.access.dims
    runs = [unit(len(shape), a, int(n > 1)) for a, n in enumerate(shape)]
    return [dim.strides for dim in dims] == runs


def boxes(kernel: KernelIR, buffer: Buffer) -> list[nodes.StoreOp]:
    """The stores that fill a buffer before its one load, if each fills a box at a fixed place."""
    *writes, _ = kernel.uses[buffer]
    if not all(_is_box(op) and len(parents) == buffer.level for op, parents in writes):
        return []
    return [op for op, _ in writes if isinstance(op, nodes.StoreOp)]


def _parts(kernel: KernelIR, buffer: Buffer) -> list[nodes.StoreOp]:
    """Those `boxes`, if each takes a number or a part of one tile."""
    stores = boxes(kernel, buffer)
    views = [op.x.as_view() for op in stores]
    tiles = {x for x, _ in views if x.shape}
    if len(tiles) != 1 or len(stores) > _MOST_PARTS:
        return []
    (tile,) = tiles
    # A view that drops or turns an axis would be gathered.
    is_plain = tile.shape[-1:] == buffer.shape[-1:] or len(tile.shape) == len(buffer.shape)
    is_turned = any(dim.strides[-1] for _, view in views for dim in view.dims[:-1])
    is_shift = is_plain and not is_turned and buffer.size < 2 * tile.size <= 4 * buffer.size
    return stores if is_shift else []


def _read_parts(rewriter: Rewriter, op: nodes.MemoryOp) -> Values:
    """The stores are dropped, and the load reads each part where that came from."""
    if not op.results:
        return ()
    b, shape = rewriter.b, op.result.shape
    result = b.zeros(op.result)
    for store in _parts(rewriter.kernel, op.place.buffer):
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
    """Only a tile in a loop is worth it."""
    large = (b for b in final_loads(kernel).values() if b.size >= _LEAST and b.level)
    uses = (op for buffer in large if _parts(kernel, buffer) for op, _ in kernel.uses[buffer])
    return replace_ops(kernel, uses, _read_parts)
