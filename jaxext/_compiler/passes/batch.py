"""`vmap` of a kernel: one more axis of the grid."""

from collections.abc import Mapping, Sequence

from jaxext._compiler.ir.nodes import Buffer, Kernel, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext.primitives.access import Access, Dim


class _Batch(Rewriter):
    def __init__(self, kernel: Kernel, size: int, axes: Mapping[Buffer, int]) -> None:
        super().__init__(kernel)
        self.axes = axes
        self.batched = {
            old: Buffer(old.name, (*old.shape[:axis], size, *old.shape[axis:]), old.dtype)
            for old, axis in axes.items()
        }
        self.b.constant |= {new for old, new in self.batched.items() if old in self.b.constant}

    def program(self, ids: Sequence[Value]) -> None:
        self.element, *rest = self.known_ids(ids)
        self.block(self.kernel.body, rest)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind == "check":
            place = Rewriter.place(self, op.place)
            return self.b.append("check", self.values(op.args), (), place)
        return super().visit(op)

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        if old.buffer not in self.axes:
            return super().place(old)
        axis, access = self.axes[old.buffer], old.access
        dims, indices = list(access.dims), access.spread(self.values(old.indices))
        dims.insert(axis, Dim(0, (0,) * len(access.shape), dynamic=True))
        indices.insert(axis, self.element)
        access, mask = Access(access.shape, tuple(dims)), old.mask and self.env[old.mask]
        return self.b.place(self.batched[old.buffer], access, list(filter(None, indices)), mask)


def batch(kernel: Kernel, size: int, axes: Mapping[Buffer, int]) -> Kernel:
    """The kernel over a batch that lies on these axes of its buffers, which hold every output."""
    rewriter = _Batch(kernel, size, axes)
    inputs, outputs = (
        tuple(rewriter.batched.get(buffer, buffer) for buffer in group)
        for group in (kernel.inputs, kernel.outputs)
    )
    return rewriter.run(grid=(size, *kernel.grid), inputs=inputs, outputs=outputs)
