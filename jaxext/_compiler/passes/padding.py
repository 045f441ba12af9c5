"""Pad the arrays that blocks hang over, so that ragged blocks are slices like the others."""

from collections.abc import Sequence

from jaxext._compiler.ir.nodes import Buffer, Kernel, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter, rebuild
from jaxext.primitives.functional import poison_of


def _padded_shape(kernel: Kernel, buffer: Buffer) -> tuple[int, ...]:
    shape = list(buffer.shape)
    for op, _ in kernel.uses[buffer]:
        access = op.place.access
        for d, (dim, size) in enumerate(zip(access.dims, buffer.shape)):
            reach = dim.reach(access.shape)
            if any(dim.strides) and reach and reach[0] >= 0 and reach[1] < 2 * size + 1024:
                shape[d] = max(shape[d], reach[1] + 1)
    return tuple(shape)


class _Pad(Rewriter):
    def __init__(self, kernel: Kernel, wider: dict[Buffer, Buffer]) -> None:
        super().__init__(kernel)
        self.wider = wider

    def visit(self, op: Op) -> Sequence[Value]:
        if op.at is None or op.at.buffer not in self.wider:
            return super().visit(op)
        b, old = self.b, self.place(op.at)
        coordinates = b.coordinates(old)
        valid = b.in_range(coordinates, old.buffer.shape)
        place = b.explicit(
            self.wider[old.buffer], old.access.shape, coordinates, b.both(old.mask, valid)
        )
        results = rebuild(b, op, self.values(op.args), place)
        if not results or valid is None:
            return results
        outside = b.map("not", valid)
        fill = poison_of(old.buffer.dtype) if op.attrs.get("poison", True) else 0
        return [b.select(b.both(old.mask, outside), fill, results[0])]


def pad(kernel: Kernel) -> tuple[Kernel, dict[Buffer, Buffer]]:
    """The kernel on larger buffers, whose added cells it masks off, and those buffers."""
    shapes = {buffer: _padded_shape(kernel, buffer) for buffer in kernel.inputs + kernel.outputs}
    wider = {b: Buffer(b.name, shape, b.dtype) for b, shape in shapes.items() if shape != b.shape}
    if not wider:
        return kernel, wider
    inputs, outputs = (tuple(wider.get(b, b) for b in bs) for bs in (kernel.inputs, kernel.outputs))
    return _Pad(kernel, wider).run(inputs=inputs, outputs=outputs), wider
