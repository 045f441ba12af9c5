"""Give the grid an axis for the remainder, where programs take a flat index apart.

A kernel for a GPU often has `row, column = divmod(i, width)`, with `i` a program's id or the
position in its block. As an axis of the grid, the columns are a run of memory and not a gather.
"""

from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.flows import value_flows
from jaxext._compiler.analysis.work import LONG_ROW
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Affine, KernelIR, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter, rebuild_at
from jaxext._compiler.ordering.dependence import dependent_axes
from jaxext._compiler.passes.quotients import simplify_quotients
from jaxext.primitives._access import Access, Dim


class _Index(NamedTuple):
    """`block * program_id(axis) + arange(block)`, which is divided by `width`."""

    width: int
    axis: int
    block: int


def _division(op: Op) -> tuple[Affine, int] | None:
    if isinstance(op, nodes.MapOp) and op.fn in ("div", "rem"):
        x, n = op.args
        if x.affine and x.bounds[0] >= 0 and n.number is not None and n.number.item() > 0:
            return x.affine, n.number.item()
    return None


def _is_elementwise(kernel: KernelIR, block: int) -> bool:
    """Whether the positions in a block meet only in memory."""
    for op in kernel.ops:
        if any(x.shape not in ((), (block,)) for x in (*op.operands, *op.results)):
            return False
        if isinstance(op, nodes.WriteOp):
            is_free = isinstance(op, nodes.StoreOp) or ownership.accumulation(
                kernel, op.place.buffer
            )
            if op.place.access.shape != (block,) or not is_free:
                return False
        elif isinstance(op, nodes.ViewOp | nodes.ConstOp):
            if (op.x if isinstance(op, nodes.ViewOp) else op.result).shape:
                return False
        elif not isinstance(op, nodes.MapOp | nodes.IotaOp | nodes.LoadOp):
            return False
    return True


def _flat_index(kernel: KernelIR) -> _Index | None:
    """The one with the least divisor whose remainder picks cells, if that can fill a vector."""
    found, ids = [], kernel.body.params
    for op in kernel.find(nodes.MapOp):
        if (division := _division(op)) and op.fn == "rem":
            for axis, id_ in enumerate(ids):
                block = op.result.size
                if division[0] == Affine(0, ((id_, block),), ((0, 1),) * (block > 1)):
                    found.append((_Index(division[1], axis, block), op.result))
    if not found:
        return None
    index, rest = min(found, key=lambda pair: pair[0])
    total, reached = kernel.grid[index.axis] * index.block, value_flows(kernel, False).reach([rest])
    places = (op.place for op in kernel.ops if isinstance(op, nodes.MemoryOp))
    if not LONG_ROW <= index.width <= total < 2**30 or all(
        reached.isdisjoint(x.indices) for x in places
    ):
        return None
    is_whole = index.block == 1 and total % index.width == 0
    return index if is_whole or _is_elementwise(kernel, index.block) else None


class _Unflatten(Rewriter):
    """It builds scalars in place of the tiles of a block."""

    def __init__(self, kernel: KernelIR, index: _Index) -> None:
        super().__init__(kernel)
        self.width, self.axis, self.block_size = index
        self.id, self.total = kernel.body.params[self.axis], kernel.grid[self.axis] * index.block

    def program(self, ids: Values) -> None:
        b, (self.row, self.column) = self.b, ids[self.axis :][:2]
        self.flat = b.map("add", b.map("mul", self.row, self.width), self.column)
        self.exists = b.map("lt", self.flat, self.total)
        id_ = b.map("div", self.flat, self.block_size)
        self.block(self.kernel.body, [*ids[: self.axis], id_, *ids[self.axis + 2 :]])

    def _formula(self, old: Affine, like: Value) -> Value:
        """With the flat index in place of a multiple of the id and the position."""
        b, stride, symbols = self.b, old.stride(0), dict(old.symbols)
        terms = [(b.map("rem", self.flat, self.block_size), stride)]
        if stride and symbols.get(self.id) == stride * self.block_size:
            terms = [(self.flat, stride)]
            del symbols[self.id]
        terms += [(self.env[x], c) for x, c in symbols.items()]
        return b.from_affine(Affine(old.const, tuple(x for x in terms if x[1])), like.dtype)

    def _divided(self, op: nodes.MapOp, n: int) -> Value:
        b, rows = self.b, n // self.width
        if op.fn == "div":
            return b.map("div", self.row, rows)
        above = b.map("mul", b.map("rem", self.row, rows), self.width)
        return b.map("add", above, self.column)

    def _cell(self, op: nodes.MemoryOp) -> Place:
        """The place of one position."""
        old, dims, indices = op.place, [], []
        for dim, x in zip(old.access.dims, old.access.spread(old.indices), strict=True):
            own = Affine.along(dim.offset, dim.strides)
            if x and not x.affine:
                at = self.b.map("add", self.env[x], self._formula(own, x))
            else:
                at = self._formula(own + x.affine if x and x.affine else own, x or self.flat)
            dims.append(Dim(0, (), True, dim.wraps))
            indices.append(at)
        mask = old.mask and self.env[old.mask]
        mask = mask if isinstance(op, nodes.LoadOp) else self.b.both(mask, self.exists)
        return self.b.place(old.buffer, Access((), tuple(dims)), indices, mask)

    def visit(self, op: Op) -> Values:
        if isinstance(op, nodes.MapOp) and (division := _division(op)):
            x, n = self.env[op.args[0]], division[1]
            if x.affine == self.flat.affine and n % self.width == 0:
                return [self.b.convert(self._divided(op, n), x.dtype)]
        if (less := op.results and op.results[0].args_of("lt")) and less[1].number is not None:
            rows, rest = divmod(less[1].number.item(), self.width)
            if self.env[less[0]].affine == self.flat.affine and not rest:
                return [self.b.map("lt", self.b.convert(self.row, less[0].dtype), rows)]
        if self.block_size == 1 and self.exists.number:
            return super().visit(op)
        if isinstance(op, nodes.MemoryOp):
            return rebuild_at(self.b, op, self.values(op.args), self._cell(op))
        if op.result.shape and op.result.affine:
            return [self._formula(op.result.affine, op.result)]
        return [self.env[op.x]] if isinstance(op, nodes.ViewOp) else super().visit(op)


@compiler_pass
def unflatten_grid(kernel: KernelIR) -> KernelIR:
    """The programs keep their order."""
    if not _flat_index(kernel) or not (index := _flat_index(simple := simplify_quotients(kernel))):
        return kernel
    grid = list(kernel.grid)
    grid[index.axis : index.axis + 1] = (
        -(-grid[index.axis] * index.block // index.width),
        index.width,
    )
    found, axes = _Unflatten(simple, index).run(grid), (index.axis, index.axis + 1)
    # The positions of a block ran in step, and those that share a cell may not become programs.
    collide = index.block > 1 and any(dependent_axes(found, x, axes) for x in found.outputs)
    return kernel if collide else found
