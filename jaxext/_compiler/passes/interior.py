"""Give the programs and iterations that are clear of a ragged edge a copy of their code.

In that copy the counter has tighter bounds, so the builder folds the masks and range checks away.
"""

from collections.abc import Iterator, Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir.affine import Form
from jaxext._compiler.ir.nodes import Block, Kernel, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.values import scalar_of
from jaxext._compiler.passes.dce import prune

_MOST_OPERATIONS = 120  # Past this, compiling twice costs more than the masks do.


def _limits(block: Block) -> Iterator[tuple[Form, tuple[int, ...], int]]:
    """Each test of the kind `form < limit`, with the shape of its lanes."""
    for op, _ in block.walk():
        if op.at:
            for form, size in zip(ownership.forms(op.at), op.at.buffer.shape):
                yield from [(form, op.at.access.shape, size)] if form else ()
        elif op.kind == "map" and op.attrs["fn"] == "lt":
            x, limit = op.args[0], scalar_of(op.args[1])
            yield from [(x.form, x.shape, int(limit))] if x.form and limit is not None else ()


def _interior(block: Block) -> dict[Value, int]:
    """For each parameter of a block, its last value at which the tests near its end all pass."""
    last: dict[Value, int] = {}
    for form, shape, limit in _limits(block):
        excess = form.bounds(shape)[1] - (limit - 1)
        for x, step in form.symbols:
            if x in block.params and step > 0 and 0 < excess <= step and x.bounds[1] >= 2:
                last[x] = x.bounds[1] - 1
    return last


class _Split(Rewriter):
    def block(self, block: Block, params: Sequence[Value]) -> list[Value]:
        b, last, plain = self.b, _interior(block), super().block
        test, clamped = None, []
        for old, x in zip(block.params, params):
            if old in last:
                test, x = b.both(test, b.map("le", x, last[old])), b.map("min", x, last[old])
            clamped.append(x)
        if test is None:
            return plain(block, params)
        edge = Rewriter(self.kernel)
        edge.b, edge.env = b, self.env
        return list(
            b.branch(test, lambda: plain(block, clamped), lambda: edge.block(block, params))
        )


def split_interior(kernel: Kernel) -> Kernel:
    ops = [op for op, _ in kernel.body.walk() if op.kind not in ("const", "view")]
    blocks = [kernel.body, *(block for op in ops for block in op.blocks)]
    if len(ops) > _MOST_OPERATIONS or not any(map(_interior, blocks)):
        return kernel
    return prune(_Split(kernel).run()).replace(inputs=kernel.inputs)
