"""Give the programs and iterations that are clear of a ragged edge a copy of their code.

In that copy the counter has tighter bounds, so the builder folds the masks and range checks away.
"""

from collections.abc import Iterator

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Affine, Block, KernelIR, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import Shape

_MOST_OPERATIONS = 120  # Past this, compiling twice costs more than the masks do.


def _limits(block: Block) -> Iterator[tuple[Affine, Shape, int]]:
    """Each test of the kind `affine < limit`, with the shape of its lanes."""
    for op, _ in nodes.walk(block.ops):
        if isinstance(op, nodes.MemoryOp):
            for x, size in zip(ownership.affines(op.place), op.place.buffer.shape, strict=True):
                if x:
                    yield x, op.place.access.shape, size
        elif isinstance(op, nodes.MapOp) and op.fn == "lt":
            x, limit = op.args[0], op.args[1].number
            if x.affine and limit is not None:
                yield x.affine, x.shape, limit.item()


def _interior(block: Block) -> dict[Value, int]:
    """For each parameter of a block, its last value at which the tests near its end all pass."""
    last: dict[Value, int] = {}
    for affine, shape, limit in _limits(block):
        excess = affine.bounds(shape)[1] - (limit - 1)
        for x, step in affine.symbols:
            if x in block.params and step > 0 and 0 < excess <= step and x.bounds[1] >= 2:
                last[x] = x.bounds[1] - 1
    return last


class _Peel(Rewriter):
    def block(self, block: Block, params: Values = ()) -> list[Value]:
        b, last, inside = self.b, _interior(block), super().block
        test, clamped = None, []
        for old, x in zip(block.params, params, strict=True):
            if old in last:
                test, x = b.both(test, b.map("le", x, last[old])), b.map("min", x, last[old])
            clamped.append(x)
        if test is None:
            return inside(block, params)
        edge = self.plain().block
        return list(b.branch(test, lambda: inside(block, clamped), lambda: edge(block, params)))


@compiler_pass
def split_interior(kernel: KernelIR) -> KernelIR:
    count = sum(not isinstance(op, nodes.ConstOp | nodes.ViewOp) for op in kernel.ops)
    if count > _MOST_OPERATIONS or not any(map(_interior, kernel.blocks)):
        return kernel
    return _Peel(kernel).run()
