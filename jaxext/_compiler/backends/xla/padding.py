"""Pad the arrays that blocks hang over, so that ragged blocks are slices like the others."""

from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, MemoryOp, Op
from jaxext._compiler.ir.rewrite import Rewriter, rebuild_at
from jaxext._compiler.ir.types import Shape
from jaxext.primitives.functional import poison_of


def _padded_shape(kernel: KernelIR, buffer: Buffer) -> Shape:
    shape = list(buffer.shape)
    for op, _ in kernel.uses[buffer]:
        access = op.place.access
        for d, (dim, size) in enumerate(zip(access.dims, buffer.shape, strict=True)):
            reach = dim.reach(access.shape)
            if any(dim.strides) and reach and reach[0] >= 0 and reach[1] < 2 * size + 1024:
                shape[d] = max(shape[d], reach[1] + 1)
    return tuple(shape)


class _Pad(Rewriter):
    def visit(self, op: Op) -> Values:
        if not isinstance(op, MemoryOp):
            return super().visit(op)
        b, old, wider = self.b, op.place.buffer, self.buffer(op.place.buffer)
        if wider.shape == old.shape:
            return super().visit(op)
        place = self.place(op.place, old)
        coordinates = b.coordinates(place)
        valid = b.in_range(coordinates, old.shape)
        inside = b.explicit(wider, place.access.shape, coordinates, b.both(place.mask, valid))
        results = rebuild_at(b, op, self.values(op.args), inside)
        if not results or valid is None:
            return results
        fill = poison_of(old.dtype) if op.poison else 0
        return [b.select(b.both(place.mask, b.map("not", valid)), fill, results[0])]


@compiler_pass
def pad_ragged(kernel: KernelIR) -> KernelIR:
    """The kernel on inputs and outputs that may be larger. It masks their added cells off."""
    rewriter = _Pad(kernel)
    for old in kernel.arguments:
        if (shape := _padded_shape(kernel, old)) != old.shape:
            rewriter.replace_buffer(old, Buffer(old.name, shape, old.dtype))
    return rewriter.run() if rewriter.buffers else kernel
