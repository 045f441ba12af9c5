"""`vmap` of a kernel: one more axis of the grid."""

from collections.abc import Mapping

from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Place
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext.primitives._access import Access, Dim


class _Batch(Rewriter):
    def __init__(self, kernel: KernelIR, size: int, axes: Mapping[Buffer, int]) -> None:
        super().__init__(kernel)
        self.axes = axes
        for old, axis in axes.items():
            shape = (*old.shape[:axis], size, *old.shape[axis:])
            self.replace_buffer(old, Buffer(old.name, shape, old.dtype))

    def program(self, ids: Values) -> None:
        self.element, *rest = ids
        self.block(self.kernel.body, rest)

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        if old.buffer not in self.axes:
            return super().place(old)
        axis, access = self.axes[old.buffer], old.access
        dims, indices = list(access.dims), access.spread(self.values(old.indices))
        dims.insert(axis, Dim(0, (0,) * len(access.shape), dynamic=True))
        indices.insert(axis, self.element)
        access, mask = Access(access.shape, tuple(dims)), old.mask and self.env[old.mask]
        return self.b.place(self.buffer(old.buffer), access, list(filter(None, indices)), mask)


@compiler_pass
def batch(kernel: KernelIR, size: int, axes: Mapping[Buffer, int]) -> KernelIR:
    """The kernel over a batch that lies on these axes of its buffers, which hold every output."""
    return _Batch(kernel, size, axes).run((size, *kernel.grid))
