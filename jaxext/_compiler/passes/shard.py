"""One device's part of a kernel: an equal run of the programs along a grid axis."""

from jaxext._compiler.analysis.shards import splits
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Place
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import I32


class _Shard(Rewriter):
    def __init__(self, kernel: KernelIR, parts: dict[int, int]) -> None:
        super().__init__(kernel)
        self.parts, found = parts, splits(kernel)
        self.dims = {axis: found[axis] for axis in parts}
        self.numbers = {axis: Buffer("shard", (), I32) for axis in parts}
        self.b.constant.update(self.numbers.values())
        for old in kernel.arguments:
            shape = list(old.shape)
            for axis, dims in self.dims.items():
                if old in dims:
                    shape[dims[old]] //= parts[axis]
            self.replace_buffer(old, Buffer(old.name, shape, old.dtype))

    def program(self, ids: Values) -> None:
        b, ids, self.shards = self.b, list(ids), {}
        for axis, buffer in self.numbers.items():
            # The clamp changes nothing, but gives the bounds that the ids had in the whole grid.
            shard = b.map("min", b.map("max", b.load(b.whole(buffer)), 0), self.parts[axis] - 1)
            ids[axis] = b.map("add", ids[axis], b.map("mul", shard, b.grid[axis]))
            self.shards[axis] = shard
        self.block(self.kernel.body, ids)

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        b, new = self.b, self.buffer(old.buffer)
        indices = old.access.spread(self.values(old.indices))
        for axis, dims in self.dims.items():
            if (dim := dims.get(old.buffer)) is not None:
                # The shard's number cancels in the affine formula, so the access is as it was.
                shard = b.convert(self.shards[axis], indices[dim].dtype)
                indices[dim] = b.map("sub", indices[dim], b.map("mul", shard, new.shape[dim]))
        mask = old.mask and self.env[old.mask]
        return b.place(new, old.access, list(filter(None, indices)), mask)


@compiler_pass
def shard(kernel: KernelIR, parts: tuple[tuple[int, int], ...]) -> KernelIR:
    """`parts` pairs some axes of `splits` with their numbers of shards.

    The program ids stay those of the whole grid. For that, each axis adds an input at the end: the
    number of the shard.
    """
    rewriter = _Shard(kernel, dict(parts))
    grid = [n // rewriter.parts.get(axis, 1) for axis, n in enumerate(kernel.grid)]
    return rewriter.run(grid, [*map(rewriter.buffer, kernel.inputs), *rewriter.numbers.values()])
