"""Join the blocks of a kernel whose rows never mix, so that a cut can go along all the rows."""

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.nodes import Affine, Buffer, KernelIR, Op, Place
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import I32, Shape
from jaxext.primitives._access import Access, Dim, unit


class _Join(Rewriter):
    """Each axis of `block` positions gets all `rows`, and the one program has the id 0."""

    def __init__(self, kernel: KernelIR, block: int, rows: int) -> None:
        super().__init__(kernel)
        self.block_rows, self.rows, (self.id,) = block, rows, kernel.body.params

    def _axis(self, shape: Shape) -> int:
        return shape.index(self.block_rows) if self.block_rows in shape else -1

    def _is_by_row(self, affine: Affine | None, shape: Shape) -> bool:
        """Whether it takes the id and the position in the block only as the number of a row."""
        if affine is None:
            return True
        step = affine.stride(self._axis(shape))
        return dict(affine.symbols).get(self.id, 0) == self.block_rows * step

    def _keeps_rows(self, place: Place) -> bool:
        axis, rank = self._axis(place.access.shape), len(place.access.shape)
        pairs = zip(ownership.affines(place), place.buffer.shape, strict=True)
        along = [(x, n) for x, n in pairs if not x or x.stride(axis) or x.symbols]
        if not along:
            return place.buffer not in self.kernel.outputs
        row = Affine(0, ((self.id, self.block_rows),)) + Affine.along(0, unit(rank, axis))
        return along == [(row, self.rows)]

    def _shows_rows(self, view: nodes.ViewOp) -> bool:
        shape, dims = view.result.shape, view.access.dims
        own, source = self._axis(shape), self._axis(view.x.shape)
        moving = [(d, dim) for d, dim in enumerate(dims) if own >= 0 and dim.strides[own]]
        return moving == ([(source, Dim(0, unit(len(shape), own)))] if source >= 0 else [])

    def allows(self, op: Op) -> bool:
        if any(x.shape.count(self.block_rows) > 1 for x in (*op.operands, *op.results)):
            return False
        is_formula = any(x.affine and x not in dict(x.affine.symbols) for x in op.results)
        mask = op.place.mask if isinstance(op, nodes.MemoryOp) else None
        operands = filter(None, (*op.args, mask))
        if not is_formula and not all(self._is_by_row(x.affine, x.shape) for x in operands):
            return False
        match op:
            case nodes.ViewOp():
                return self._shows_rows(op)
            case nodes.ReduceOp():
                return self._axis(op.x.shape) not in op.axes
            case nodes.DotOp():
                return op.a.shape[-1] != self.block_rows
            case nodes.ConstOp():
                return self._axis(op.result.shape) < 0
            case nodes.StoreOp() if op.results:
                return False
            case nodes.LoadOp() | nodes.StoreOp():
                return self._keeps_rows(op.place)
        return isinstance(op, nodes.MapOp | nodes.IotaOp)

    def _widened(self, access: Access) -> Access:
        shape = tuple(self.rows if n == self.block_rows else n for n in access.shape)
        return Access(shape, access.dims)

    def program(self, ids: Values) -> None:
        self.block(self.kernel.body, [self.b.const(0, I32)])

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        mask = old.mask and self.env[old.mask]
        return self.b.place(old.buffer, self._widened(old.access), self.values(old.indices), mask)

    def visit(self, op: Op) -> Values:
        if isinstance(op, nodes.ViewOp):
            return [self.b.view(self.env[op.x], self._widened(op.access))]
        if isinstance(op, nodes.IotaOp) and op.result.size == self.block_rows:
            return [self.b.iota(I32, [self.rows], 0)]
        return super().visit(op)


def joined_blocks(kernel: KernelIR) -> KernelIR | None:
    """A kernel with no grid, for one whose programs each take a block of rows, one by one."""
    if len(kernel.grid) != 1 or not (stores := kernel.find(nodes.StoreOp)):
        return None
    place = stores[0].place
    for affine, rows in zip(ownership.affines(place), place.buffer.shape, strict=True):
        block = dict(affine.symbols if affine else ()).get(kernel.body.params[0], 0)
        if block > 1 and block * kernel.programs >= rows:
            join = _Join(kernel, block, rows)
            return join.run(()) if all(map(join.allows, kernel.ops)) else None
    return None
