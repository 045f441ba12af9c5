"""Read a rolled or padded tile from its source, with masks, and never build it."""

from jaxext._compiler.analysis.updates import final_loads
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import I32
from jaxext.primitives.access import Access, Dim, unit

#: A smaller tile is built in registers. With more parts, the masks cost more than a copy.
_LEAST, _MOST_PARTS = 256, 3


def _source(x: Value) -> tuple[Value, Access]:
    return (x.op.x, x.op.access) if isinstance(x.op, nodes.ViewOp) else (x, Access.whole(x.shape))


def _is_box(op: Op) -> bool:
    if not isinstance(op, nodes.StoreOp) or op.place.operands:
        return False
    shape, dims = op.place.access.shape, op.place.access.dims
    runs = [unit(len(shape), a, int(n > 1)) for a, n in enumerate(shape)]
    return [dim.strides for dim in dims] == runs


def _parts(kernel: KernelIR, buffer: Buffer) -> list[nodes.StoreOp]:
    """The stores that fill a buffer, if each puts a number or a part of one tile into a box."""
    *writes, _ = kernel.uses[buffer]
    if not all(_is_box(op) and len(parents) == buffer.level for op, parents in writes):
        return []
    stores = [op for op, _ in writes if isinstance(op, nodes.StoreOp)]
    tiles = {source for op in stores if (source := _source(op.x)[0]).shape}
    # A view that drops or turns an axis would be gathered.
    is_plain = lambda x: x.shape[-1:] == buffer.shape[-1:] or len(x.shape) == len(buffer.shape)
    is_turned = any(any(d.strides[-1] for d in _source(op.x)[1].dims[:-1]) for op in stores)
    is_shift = len(tiles) == 1 and all(
        is_plain(x) and buffer.size <= 2 * x.size <= 4 * buffer.size for x in tiles
    )
    return stores if is_shift and not is_turned and len(stores) <= _MOST_PARTS else []


class _Shift(Rewriter):
    def __init__(self, kernel: KernelIR, parts: dict[Buffer, list[nodes.StoreOp]]) -> None:
        super().__init__(kernel)
        self.parts = parts

    def visit(self, op: Op) -> Values:
        if not isinstance(op, nodes.MemoryOp) or op.place.buffer not in self.parts:
            return super().visit(op)
        if not op.results:
            return ()
        b, shape = self.b, op.result.shape
        result = b.zeros(op.result)
        for store in self.parts[op.place.buffer]:
            (source, view), box = _source(store.x), store.place.access
            inside = None
            for a, (dim, n) in enumerate(zip(box.dims, box.shape, strict=True)):
                at = b.iota(I32, shape, a)
                inside = b.both(
                    inside, b.both(b.map("ge", at, dim.offset), b.map("lt", at, dim.offset + n))
                )
            if not source.shape:
                result = b.broadcast(b.select(inside, self.env[source], result), shape)
                continue
            back = lambda dim, box=box: sum(
                s * d.offset for s, d in zip(dim.strides, box.dims, strict=True)
            )
            dims = tuple(Dim(dim.offset - back(dim), dim.strides) for dim in view.dims)
            place = b.place(b.snapshot(self.env[source]), Access(shape, dims), (), inside)
            result = b.load(place, result, poison=False)
        return [result]


@compiler_pass
def read_shifted(kernel: KernelIR) -> KernelIR:
    """Only a tile in a loop is worth it."""
    large = (b for b in final_loads(kernel).values() if b.size >= _LEAST and b.level)
    parts = {buffer: found for buffer in large if (found := _parts(kernel, buffer))}
    return _Shift(kernel, parts).run() if parts else kernel
